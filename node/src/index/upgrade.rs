//! The stored forms of the catalog and of its copies, which tell by what rules the indexes' entries were made.
//!
//! An index that was built by other rules lacks the entries that today's rules give to some rows.
//! So reading its catalog replaces it with a new index that is yet to be built. Every node does
//! that alike, and from the record alone. No query can therefore use the old index, whether or not
//! the new catalog has been written, and a crash at any point leaves nothing to mend.

use std::io;

use bytes::Bytes;
use kruh_messages::index::Catalog;
use kruh_proto::codec;

use super::shard::Registration;
use crate::storage::{Stored, damaged};

/// Raise this with any change that gives a stored row another entry. The number is stored as a byte
/// after the fields that the first rules had. Those had no such byte, and nothing after it.
///
/// | Rules | Differ from those before in |
/// |---|---|
/// | 2 | exact integers past 63 bits, infinite reals, and the fields of rows that are not strict JSON |
const ENTRY_RULES: u8 = 2;

pub(crate) fn encode_catalog(catalog: &Catalog) -> Bytes {
    codec::encode(&(catalog.to_form(), ENTRY_RULES, catalog.dropping.to_form()))
}

/// The catalog as it is stored, and whether its indexes were built by other rules than today's.
pub(crate) fn decode_catalog(stored: Option<&Bytes>) -> io::Result<(Catalog, bool)> {
    let Some(stored) = stored else { return Ok((Catalog::default(), false)) };
    let (catalog, dropping) = decode_with_rules(stored)?;
    let is_outdated = dropping.is_none();
    Ok((Catalog { dropping: dropping.unwrap_or_default(), ..catalog }, is_outdated))
}

pub(crate) fn encode_registration(registration: &Registration) -> Bytes {
    codec::encode(&(registration.to_form(), ENTRY_RULES, registration.ready.to_form()))
}

/// An index that was built by other rules is not ready.
pub(crate) fn decode_registration(stored: &[u8]) -> io::Result<Registration> {
    let (registration, ready) = decode_with_rules(stored)?;
    Ok(Registration { ready: ready.unwrap_or_default(), ..registration })
}

/// What comes before the number of the rules, and what comes after it if those are today's.
fn decode_with_rules<F: Stored, B: Stored>(stored: &[u8]) -> io::Result<(F, Option<B>)> {
    let (form, length) = codec::decode_front(stored).map_err(damaged)?;
    let back = stored[length..].strip_prefix(&[ENTRY_RULES]).map(B::from_stored).transpose()?;
    Ok((F::from_form(form)?, back))
}

/// Drops every index, and adds one on the same column under a new id.
pub(crate) fn replace_indexes(catalog: &mut Catalog) {
    for index in &mut catalog.indexes {
        catalog.revision = catalog.revision.saturating_add(1);
        index.id = catalog.revision;
    }
    catalog.building = catalog.indexes.iter().map(|index| index.id).collect();
    catalog.dropping.clear();
}
