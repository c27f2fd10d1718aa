//! Brings the coordinator's own replicas to the state of a cut, so that its queries need no other node.
//!
//! Under a light load of writes, a replica is only a few records behind or ahead of its keeper's pin. The keeper
//! sends its last few, and they are laid over the replica. Whether that was enough is left to the digests.

use std::time::Duration;

use kruh_messages::{Digest, Record};
use kruh_proto::{Prefix, RecordKey};

use crate::{platform::Env, replication::Replicas, storage::Snapshot};

/// With more shards than this to catch up, reading them at their keepers costs less.
pub(super) const MAX_SHARDS: usize = 16;
const MAX_VALUE_BYTES: u32 = 4 << 10;
/// A cut can do without catching up, so it does not wait for a slow disk.
const MAX_WAIT: Duration = Duration::from_millis(20);

/// Whether `own` has a replica of exactly this shard, with the digest of its pin.
pub(super) fn is_equal(own: &Snapshot, shard: Prefix, pinned: Option<Digest>) -> bool {
    let replica = own.replica_covering(shard).filter(|replica| replica.shard.id.prefix == shard);
    replica.is_some_and(|replica| Some(replica.digests.total().digest) == pinned)
}

pub(super) fn recent_keys(replicas: &Replicas, shards: &[Prefix]) -> Vec<RecordKey> {
    let keepers =
        shards.iter().take(MAX_SHARDS).filter_map(|shard| replicas.keeper_at(shard.start()));
    keepers.flat_map(|keeper| keeper.recent_keys()).collect()
}

/// A read that fails gives nothing, and leaves the error to the query that needs the record.
pub(super) async fn small_records(
    env: &Env,
    replicas: &Replicas,
    pinned: &Snapshot,
    keys: Vec<RecordKey>,
) -> Vec<(RecordKey, Option<Record>)> {
    let read = move |pinned: &Snapshot| {
        let mut records = Vec::new();
        for key in &keys {
            if pinned.stamp(key)?.and_then(|stamp| stamp.value_bytes) <= Some(MAX_VALUE_BYTES) {
                records.push((key.clone(), pinned.record(key)?));
            }
        }
        Ok(records)
    };
    let records = env.before(env.after(MAX_WAIT), replicas.read_stored(pinned, read)).await;
    records.and_then(Result::ok).unwrap_or_default()
}

/// `own` with the keepers' records laid over it, or as it is if that fails.
pub(super) async fn apply(
    env: &Env,
    own: Snapshot,
    recent: Vec<(RecordKey, Option<Record>)>,
) -> Snapshot {
    if recent.is_empty() {
        return own;
    }
    let (base, disk) = (own.clone(), env.disk.clone());
    let overlaid =
        env.before(env.after(MAX_WAIT), env.blocking(move || base.overlaid(&*disk, &recent))).await;
    overlaid.and_then(Result::ok).unwrap_or(own)
}
