//! A key's value as commands see it.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use kruh_proto::{Expiry, Live};

use crate::{hash::Hash, reply::Fault};

/// A string is any value, and a hash is a value that is a JSON object. Each form is made from the other when it is first
/// needed, so many commands on one hash parse it once. A copy is cheap.
#[derive(Clone)]
pub(crate) struct Entry {
    bytes: OnceLock<Bytes>,
    hash: OnceLock<Option<Arc<Hash>>>,
    pub expiry: Option<Expiry>,
}

impl Entry {
    pub fn string(bytes: Bytes, expiry: Option<Expiry>) -> Self {
        Self { bytes: bytes.into(), hash: OnceLock::new(), expiry }
    }

    pub fn stored(live: &Live) -> Self {
        Self::string(live.value.clone(), live.expires_ms.map(Expiry::AtMs))
    }

    pub fn bytes(&self) -> &Bytes {
        self.bytes.get_or_init(|| self.hash().expect("it has one form or the other").to_row())
    }

    pub fn hash(&self) -> Result<&Hash, Fault> {
        let parse = || Hash::parse(self.bytes()).map(Arc::new);
        self.hash.get_or_init(parse).as_deref().ok_or_else(wrong_type)
    }

    /// The value, for a command that edits a string. A hash is stored with no mark of its type, so a value counts as
    /// one if it is spelt just as the hash commands would have written it. Other JSON, as in a log of lines, is a string.
    pub fn editable_string(&self) -> Result<&Bytes, Fault> {
        match self.hash() {
            Ok(hash) if hash.len() > 0 && hash.to_row() == self.bytes() => Err(wrong_type()),
            _ => Ok(self.bytes()),
        }
    }

    /// The entry after `edit`, unless no field is left. `entry` must be a hash, if there is one.
    pub fn edit_hash(entry: Option<Self>, edit: impl FnOnce(&mut Hash)) -> Option<Self> {
        let expiry = entry.as_ref().and_then(|entry| entry.expiry);
        let parsed = entry.filter(|entry| entry.hash().is_ok());
        let mut hash = parsed.and_then(|entry| entry.hash.into_inner()?).unwrap_or_default();
        edit(Arc::make_mut(&mut hash));
        (hash.len() > 0).then(|| Self { bytes: OnceLock::new(), hash: Some(hash).into(), expiry })
    }

    /// About the memory that it takes, in the form in which it was written.
    pub fn footprint(&self) -> usize {
        match (self.bytes.get(), self.hash.get()) {
            (None, Some(Some(hash))) => hash.footprint(),
            _ => self.bytes().len(),
        }
    }
}

fn wrong_type() -> Fault {
    Fault("WRONGTYPE Operation against a key holding the wrong kind of value".to_owned())
}
