//! What a node keeps on disk, as typed values over the platform's ordered map.
//!
//! Readers get an immutable [`Snapshot`], in which records, promises and digests agree with each
//! other. A [`Transaction`] leads from one snapshot to the next in one atomic, durable step.
//! Storage knows nothing of what makes a change safe.

mod digest_log;
mod digests;
mod forms;
mod history;
mod layout;
mod profile;
mod snapshot;
mod transaction;

pub(crate) use digests::{Digests, Sums};
pub(crate) use forms::{Form, Stored};
pub(crate) use history::History;
pub(crate) use layout::damaged;
pub use layout::is_record;
pub(crate) use profile::{Membership, Profile};
pub use profile::{Rejoin, identity};
pub(crate) use snapshot::{LiveInPlace, Replica, Snapshot};
pub(crate) use transaction::Transaction;
