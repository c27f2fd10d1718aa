//! Deletes the nodes of dropped indexes, in the shards that this node keeps.

use std::{io, sync::Arc, time::Duration};

use kruh_messages::Write;
use kruh_proto::{Content, Prefix, RecordKey, limits};

use super::{
    forms::trie_prefix,
    shard::{IndexedShards, Registration},
};
use crate::{
    background::Job,
    platform::{Env, Failure},
    replication::Versions,
    storage::Snapshot,
};

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn keep_deleting(env: Env, kept: Arc<IndexedShards>, job: Job) {
    loop {
        env.tick(INTERVAL).await;
        kept.forget_ended_terms();
        job.record(&delete_dropped(&env, &kept).await);
    }
}

/// Clears the shards that have the same revision as the first one that is due, so that they share
/// one pass over the store.
async fn delete_dropped(env: &Env, kept: &IndexedShards) -> Result<(), Failure> {
    let mut shards = kept.all();
    shards.retain(|shard| {
        let state = shard.state.lock();
        state.cleared != state.registration.revision && shard.keeper.has_settled_doubts()
    });
    let Some(registration) = shards.first().map(|shard| shard.registration()) else {
        return Ok(());
    };
    let revision = registration.revision;
    shards.retain(|shard| shard.registration().revision == revision);
    // After this no step reaches the dropped nodes, and all earlier steps are on this node's disk.
    for shard in &shards {
        shard.keeper.confirm().await?;
    }
    let snapshot = kept.replicas.own_snapshot();
    let prefixes: Vec<_> = shards.iter().map(|shard| shard.keeper.shard().id.prefix).collect();
    let dropped = env.blocking(move || dropped_nodes(&snapshot, &prefixes, &registration)).await?;
    for (shard, keys) in shards.iter().zip(dropped) {
        for keys in keys.chunks(limits::KEYS_IN_REQUEST) {
            let delete = |key: &RecordKey| Write::new(key.clone(), Content::Tombstone);
            shard.keeper.issue(keys.iter().map(delete).collect(), &Versions::default())?.await;
        }
        shard.state.lock().cleared = revision;
    }
    Ok(())
}

/// The keys of the nodes to delete, for each of `shards`, which are in order.
fn dropped_nodes(
    snapshot: &Snapshot,
    shards: &[Prefix],
    registration: &Registration,
) -> io::Result<Vec<Vec<RecordKey>>> {
    let mut live: Vec<_> = registration.indexes.iter().map(|index| index.id).collect();
    live.sort();
    let mut keys = vec![Vec::new(); shards.len()];
    let mut first = 0;
    // The dropped indexes are the gaps between the live ids, up to the registration's revision.
    for end in live.into_iter().chain([registration.revision.saturating_add(1)]) {
        for node in snapshot
            .live_keys(trie_prefix(first).bytes().to_vec()..trie_prefix(end).bytes().to_vec())
        {
            let (position, key) = node?;
            let place = shards.partition_point(|shard| *shard.span().end() < position.top());
            if shards.get(place).is_some_and(|shard| shard.contains(position)) {
                keys[place].push(key);
            }
        }
        first = end.saturating_add(1);
    }
    Ok(keys)
}
