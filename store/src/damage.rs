//! The error of a read that has met damage.

use std::{fmt::Display, io, ops::RangeInclusive};

use bytes::Bytes;

/// A file does not hold what was written to it.
#[derive(Debug, thiserror::Error)]
#[error("the file {file} {how}")]
pub(crate) struct Damage {
    file: String,
    how: String,
    pub keys: Option<RangeInclusive<Bytes>>,
}

impl Damage {
    pub fn within(error: &mut io::Error) -> Option<&mut Self> {
        error.get_mut()?.downcast_mut()
    }
}

/// Whether `error` is about damage, and not a failure that may pass.
pub fn is_damage(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Damage>())
}

/// If `error` is about damage to entries: the keys among which those are. Reads of others do not need them.
pub fn damaged_keys(error: &io::Error) -> Option<&RangeInclusive<Bytes>> {
    error.get_ref()?.downcast_ref::<Damage>()?.keys.as_ref()
}

/// Adds `more` to the message of an error about damage, and leaves any other as it is.
pub fn describe_damage(mut error: io::Error, more: impl Display) -> io::Error {
    if let Some(damage) = Damage::within(&mut error) {
        damage.how = format!("{}, {more}", damage.how);
    }
    error
}

pub fn damaged(file: &str, how: impl Display) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        Damage { file: file.to_owned(), how: how.to_string(), keys: None },
    )
}
