//! What a node keeps on disk, as typed values over the store's ordered maps.
//!
//! Readers get an immutable [`Snapshot`], in which records, promises and digests agree with each
//! other. A [`Transaction`] leads from one snapshot to the next in one atomic, durable step.
//! Storage knows nothing of what makes a change safe.

mod digests;
pub mod format_1;
mod forms;
mod history;
mod layout;
mod profile;
mod record_writer;
mod scan;
mod snapshot;
mod stamp_cache;
mod trail;
mod transaction;

pub(crate) use self::{
    digests::{Digests, Sums},
    forms::{Form, Stored},
    history::History,
    layout::{Changes, damaged},
    profile::{Membership, Profile},
    record_writer::RecordWriter,
    scan::LiveInPlace,
    snapshot::{Replica, Snapshot},
    stamp_cache::StampCache,
    transaction::{Offered, Transaction},
};
pub use self::{
    profile::{Rejoin, identity},
    snapshot::stored_keys,
};
