//! Why a call to a peer can fail.

use std::io;

use kruh_messages::Refusal;
use kruh_proto::{
    Error, ErrorKind, Peer,
    link::{CallError, DialError},
};

/// Why a request to a peer did not get the answer that it asked for.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Failure {
    pub(crate) fn lost(cause: &str) -> Self {
        CallError::Lost(cause.to_owned()).into()
    }

    pub(crate) fn no_answer() -> Self {
        Self::lost("it does not answer")
    }

    /// The peer's answer has the wrong type or shape for the request.
    pub(crate) fn misfit() -> Self {
        Self::lost("its answer does not fit the request")
    }

    pub(crate) fn unavailable(cause: impl ToString) -> Self {
        Error::unavailable(cause).into()
    }

    /// Whether the peer may have acted on the request.
    pub(crate) fn is_in_doubt(&self) -> bool {
        matches!(self, Self::Call(CallError::Lost(_)))
    }

    /// The error for a client. The error names `node` if the failure is that node's own.
    pub(crate) fn at(self, node: &Peer) -> Error {
        let error = Error::from(self);
        let name = format!("{}: ", node.address);
        // A node that passes a request on to itself has been named already.
        if error.kind() == ErrorKind::Unavailable && !error.to_string().starts_with(&name) {
            return Error::unavailable(format!("{name}{error}"));
        }
        error
    }

    /// What to tell the node on whose behalf the request was made.
    pub(crate) fn into_refusal(self) -> Refusal {
        match self {
            Self::Refused(refusal) => refusal,
            other => Refusal::Failed(other.into()),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Refusal::Failed(error).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        disk_refusal(error).into()
    }
}

/// A read has failed, or the staging of a large batch.
pub(crate) fn disk_refusal(error: io::Error) -> Refusal {
    if kruh_store::is_damage(&error) {
        return Refusal::Damaged(error.to_string());
    }
    tracing::error!("the data directory failed: {error}");
    Refusal::Failed(Error::unavailable(format!("its disk failed: {error}")))
}

/// This conversion is only for requests that had no effect.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(Refusal::Failed(error)) => error,
            other => Error::unavailable(other),
        }
    }
}
