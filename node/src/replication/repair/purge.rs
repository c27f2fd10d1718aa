//! Drops the tombstones that every member holds. The keeper serves on, in the same term.

use std::{collections::BTreeMap, io};

use futures::future::try_join_all;
use kruh_messages::{
    List, Stamp,
    replication::{GetStamps, Purge},
};
use kruh_proto::{RecordKey, limits};

use crate::{
    platform::Failure,
    replication::{Keeper, acceptor::rules, leader::Term},
};

type Tombstones = Vec<(RecordKey, Stamp)>;

pub(crate) async fn purge(keeper: &Keeper) -> Result<(), Failure> {
    let term = &keeper.term;
    // Each value that one of the snapshot's tombstones deleted was proposed before the purge begins.
    let snapshot = keeper.chosen_snapshot().await?;
    keeper.stamp_deferred_deletes()?;
    let number = term.begin_purge();
    // Members are about to refuse all earlier proposals, so none may still need their votes.
    keeper.until_chosen().await?;
    let spans =
        rules::replica(&snapshot, term.shard.id)?.digests.spans_where(|sums| sums.tombstones > 0);
    let stamps = spans.into_iter().flat_map(move |span| snapshot.stamps(span, None));
    let mut stamps = stamps.map(|entry| entry.map(|(_, key, stamp)| (key, stamp)));
    loop {
        let batch;
        (batch, stamps) = term.env.blocking(move || (next_tombstones(&mut stamps), stamps)).await;
        let batch = batch?;
        if batch.is_empty() {
            return Ok(());
        }
        for (key, tombstone) in batch.iter().filter(|(key, _)| key.is_users()) {
            keeper.purge_horizon.raise(key, tombstone.rank.version);
        }
        // The keeper drops them last. Whatever fails, it then still has all that a member may have kept.
        let purge = Purge { term: term.id(), number, tombstones: held_by_all(term, batch).await? };
        let purges: Vec<_> = term.others().map(|member| term.ask(member, purge.clone())).collect();
        try_join_all(purges).await?;
        term.ask(&term.peers.me, purge).await?;
    }
}

/// As many as fit one request.
fn next_tombstones(
    stamps: &mut impl Iterator<Item = io::Result<(RecordKey, Stamp)>>,
) -> io::Result<Tombstones> {
    let mut tombstones = Vec::new();
    while tombstones.len() < limits::KEYS_IN_REQUEST
        && let Some((key, stamp)) = stamps.next().transpose()?
    {
        if stamp.value_bytes.is_none() {
            tombstones.push((key, stamp));
        }
    }
    Ok(tombstones)
}

async fn held_by_all(term: &Term, mut tombstones: Tombstones) -> Result<Tombstones, Failure> {
    for member in term.others() {
        let keys = tombstones.iter().map(|(key, _)| key.clone()).collect();
        let List(held) = term.ask(member, GetStamps { term: term.id(), keys }).await?;
        let held: BTreeMap<_, _> = held.iter().map(|(key, stamp)| (key, stamp.rank)).collect();
        for (key, tombstone) in
            tombstones.extract_if(.., |(key, stamp)| held.get(key) != Some(&stamp.rank))
        {
            // A higher rank is that of a later write.
            if held.get(&key) < Some(&tombstone.rank) {
                term.mark_lagging(member.id);
            }
        }
    }
    Ok(tombstones)
}
