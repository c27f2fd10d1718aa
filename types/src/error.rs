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
}
