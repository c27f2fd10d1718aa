//! What a node keeps on disk, as typed values over the seam's ordered map.
//!
//! Readers get an immutable [`Snapshot`], in which records, promises and digests agree with each
//! other. A [`Transaction`] leads from one snapshot to the next in one atomic, durable step.
//! Storage knows nothing of what makes a change safe.

mod history;
mod layout;
mod profile;
mod snapshot;
mod tally;
mod trail;
mod transaction;

pub(crate) use history::History;
pub use layout::is_record;
pub(crate) use profile::{Membership, Profile};
pub use profile::{Rejoin, identity};
pub(crate) use snapshot::{Replica, Snapshot};
pub(crate) use tally::Tally;
pub(crate) use transaction::Transaction;
