//! How a command ends when it does not succeed.

use std::process::ExitCode;

use kruh_client::{Error, ErrorKind};

use crate::output::note;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exit {
    /// Nobody reads the output any more, as after `| head`.
    Unread = 0,
    NoSuchKey = 1,
    BadInput = 2,
    ConditionFailed = 3,
    Unavailable = 4,
    OutcomeUnknown = 5,
    NotAllowed = 6,
    /// The cluster gave a wrong answer, which only `bench` can detect.
    WrongAnswer = 7,
    /// The code by which a shell reports SIGINT.
    Interrupted = 130,
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Failure {
    pub fn new(exit: Exit, message: impl ToString) -> Self {
        Self { exit, message: message.to_string() }
    }

    pub fn input(message: impl ToString) -> Self {
        Self::new(Exit::BadInput, message)
    }

    /// Fails if an answer lacks any shard, as `--allow-partial` lets it.
    pub fn if_incomplete(missing_shards: &[String]) -> Result<(), Self> {
        if missing_shards.is_empty() {
            return Ok(());
        }
        let message = format!("the answer lacks the shards {}", missing_shards.join(", "));
        Err(Self::new(Exit::Unavailable, message))
    }

    pub fn report(self) -> ExitCode {
        if self.exit != Exit::Unread {
            note(format_args!("kruh: {}", self.message));
        }
        ExitCode::from(self.exit as u8)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let exit = match error.kind() {
            ErrorKind::ConditionFailed => Exit::ConditionFailed,
            ErrorKind::Unavailable => Exit::Unavailable,
            ErrorKind::OutcomeUnknown => Exit::OutcomeUnknown,
            ErrorKind::Denied => Exit::NotAllowed,
            _ => Exit::BadInput,
        };
        Self::new(exit, error)
    }
}

impl From<kruh_import::FileError> for Failure {
    fn from(error: kruh_import::FileError) -> Self {
        Self::input(error)
    }
}
