//! The error that clients see, and its kinds.

use serde::{Deserialize, Serialize};

/// What became of a request that did not succeed.
// Older clients cannot decode a new kind, so one needs a new version of the protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is wrong. Sending it again will not help.
    Invalid,
    /// A value is past its limit.
    TooLarge,
    /// A write's condition did not hold, so nothing was written.
    ConditionFailed,
    /// The cluster could not serve the request. Nothing was written, so it is safe to retry.
    Unavailable,
    /// A write may have taken effect, or may still. Send it again only if it has an idempotency key.
    /// Otherwise, read the key first.
    OutcomeUnknown,
    /// The caller is not allowed in.
    Denied,
}

/// A failed request: a kind for programs, and a message that names the cause for people.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    step: Option<u32>,
}

impl Error {
    /// What became of the request.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The step at which a transaction failed, counted from 0.
    pub fn step(&self) -> Option<usize> {
        self.step.map(|step| step as usize)
    }

    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), step: None }
    }

    #[doc(hidden)]
    pub fn in_step(self, step: u32) -> Self {
        Self { step: Some(step), ..self }
    }

    #[doc(hidden)]
    pub fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    #[doc(hidden)]
    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    #[doc(hidden)]
    pub fn denied(message: impl ToString) -> Self {
        Self::new(ErrorKind::Denied, message)
    }

    #[doc(hidden)]
    pub fn outcome_unknown(cause: impl std::fmt::Display) -> Self {
        let message = format!("the write may or may not have taken effect: {cause}");
        Self::new(ErrorKind::OutcomeUnknown, message)
    }

    /// The same error for a batch of which some records are written, and so must not say that none is.
    #[doc(hidden)]
    pub fn after_some_writes(self) -> Self {
        if self.kind == ErrorKind::OutcomeUnknown {
            return self;
        }
        Self::new(ErrorKind::OutcomeUnknown, format!("only some records were written: {self}"))
    }

    /// The outcome of a batch whose parts had these.
    #[doc(hidden)]
    pub fn of_batch<T>(outcomes: &[Result<T, Self>]) -> Result<(), Self> {
        let errors = || outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        let in_doubt = errors().find(|error| error.kind == ErrorKind::OutcomeUnknown);
        let Some(error) = in_doubt.or(errors().next()).cloned() else { return Ok(()) };
        Err(if outcomes.iter().any(Result::is_ok) { error.after_some_writes() } else { error })
    }
}
