//! How the layers above replication follow what happens at a keeper.

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{self, BoxFuture},
};
use kruh_messages::{Record, TermId};
use kruh_proto::{Prefix, RecordKey};

use super::{Deposed, Keeper, Latest};
use crate::platform::Failure;

/// Observers are called on the protocol's thread, so they must not wait.
pub(crate) trait ShardObserver: Send + Sync {
    /// The keeper has taken the shard over, and serves only once this has succeeded.
    fn took_over(self: Arc<Self>, _keeper: Arc<Keeper>) -> BoxFuture<'static, Result<(), Failure>> {
        future::ok(()).boxed()
    }

    /// The keeper of `term` has stamped these records, which are not chosen yet. Each has raised the
    /// term's counter by one, up to `counter`. The keeper is locked, so the observer must not call it.
    fn stamped(&self, _term: TermId, _records: &[(RecordKey, Record)], _counter: u64) {}

    /// The keeper has deleted `keys` at their expiry. `before` has their records as they were.
    fn expired(self: Arc<Self>, _keeper: &Arc<Keeper>, _keys: &[RecordKey], _before: &Latest) {}

    /// The keeper is about to purge tombstones, or to stop. What the observer stamps now is chosen before that.
    fn stamp_deferred_deletes(&self, _keeper: &Keeper) -> Result<(), Deposed> {
        Ok(())
    }

    fn term_ended(&self, _term: TermId) {}

    /// The keys of the records that the observer keeps in each shard. They must be the same for a
    /// shard and its first half. A split copies the records to the second half.
    fn shard_records(&self, _shard: Prefix) -> Vec<RecordKey> {
        Vec::new()
    }
}
