//! The catalog's stored form, which tells by what rules the indexes' entries were made.
//!
//! An index that was built by other rules lacks the entries that today's rules give to some rows.
//! So reading its catalog replaces it with a new index that is yet to be built. Every node does
//! that alike, and from the record alone. No query can therefore use the old index, whether or not
//! the new catalog has been written, and a crash at any point leaves nothing to mend.

use bytes::Bytes;
use kruh_messages::index::Catalog;
use kruh_proto::{Error, codec};

use crate::storage::Stored;

/// Raise this with any change that gives a stored row another entry. The number is stored as a byte
/// after the catalog. The first rules had no such byte.
///
/// | Rules | Differ from those before in |
/// |---|---|
/// | 2 | exact integers past 63 bits, infinite reals, and the fields of rows that are not strict JSON |
const ENTRY_RULES: u8 = 2;

pub(crate) fn encode_catalog(catalog: &Catalog) -> Bytes {
    codec::encode(&(catalog.to_form(), ENTRY_RULES))
}

/// The catalog as it is stored, and whether its indexes were built by other rules than today's.
pub(crate) fn decode_catalog(stored: Option<&Bytes>) -> Result<(Catalog, bool), Error> {
    let Some(stored) = stored else { return Ok((Catalog::default(), false)) };
    let (form, length) = codec::decode_front(stored).map_err(Error::unavailable)?;
    let catalog = Catalog::from_form(form).map_err(Error::unavailable)?;
    Ok((catalog, stored[length..] != [ENTRY_RULES]))
}

/// Drops every index, and adds one on the same column under a new id.
pub(crate) fn replace_indexes(catalog: &mut Catalog) {
    for index in &mut catalog.indexes {
        catalog.revision = catalog.revision.saturating_add(1);
        index.id = catalog.revision;
    }
    catalog.building = catalog.indexes.iter().map(|index| index.id).collect();
}
