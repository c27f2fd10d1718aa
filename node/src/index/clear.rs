//! Deletes the nodes of dropped indexes, in the shards that this node keeps.

use std::io;

use kruh_proto::{Content, Prefix, RecordKey, Write, limits};

use super::{Indexes, ward::Registration};
use crate::{seam::Failure, storage::Snapshot};

impl Indexes {
    /// Those shards that have the same registration share one pass over the store.
    pub(super) async fn clear(&self) -> Result<(), Failure> {
        let mut wards = self.all_wards();
        wards.retain(|ward| {
            let state = ward.state.lock();
            state.cleared != state.registration.revision && ward.keeper.has_settled_doubts()
        });
        let Some(registration) = wards.first().map(|ward| ward.registration()) else {
            return Ok(());
        };
        let revision = registration.revision;
        wards.retain(|ward| ward.registration().revision == revision);
        // From here on no step reaches those nodes, and earlier ones are on this node's disk.
        for ward in &wards {
            ward.keeper.confirm().await?;
        }
        let (snapshot, shards): (_, Vec<_>) = (
            self.replication.own_snapshot(),
            wards.iter().map(|ward| ward.keeper.shard().id.prefix).collect(),
        );
        let dropped =
            self.env.blocking(move || dropped_nodes(&snapshot, &shards, &registration)).await?;
        for (ward, keys) in wards.iter().zip(dropped) {
            for keys in keys.chunks(limits::KEYS_IN_REQUEST) {
                let delete = |key: &RecordKey| Write::new(key.clone(), Content::Tombstone);
                ward.keeper.issue(keys.iter().map(delete).collect())?.await;
            }
            ward.state.lock().cleared = revision;
        }
        Ok(())
    }
}

/// By shard. `shards` are in order.
fn dropped_nodes(
    snapshot: &Snapshot,
    shards: &[Prefix],
    registration: &Registration,
) -> io::Result<Vec<Vec<RecordKey>>> {
    let mut live: Vec<_> = registration.indexes.iter().map(|index| index.id).collect();
    live.sort();
    let (mut keys, mut first) = (vec![Vec::new(); shards.len()], 0);
    for end in live.into_iter().chain([registration.revision.saturating_add(1)]) {
        for node in snapshot.live_keys(&RecordKey::trie(first), &RecordKey::trie(end)) {
            let (position, key) = node?;
            let at = shards.partition_point(|shard| *shard.span().end() < position.top());
            if shards.get(at).is_some_and(|shard| shard.contains(position)) {
                keys[at].push(key);
            }
        }
        first = end.saturating_add(1);
    }
    Ok(keys)
}
