//! Anti-entropy (Demers and others, "Epidemic algorithms for replicated database maintenance",
//! 1987): makes a member's replica equal to the keeper's, and purges the tombstones that all
//! members hold. Both run only while the keeper serves, and neither ever stamps a record.

mod batches;
mod compare;

use std::{collections::BTreeMap, io};

use futures::future::try_join_all;
use kruh_messages::{
    List, Rank, Record, Refusal,
    replication::{GetDigest, GetStamps, Purge},
};
use kruh_proto::{Content, Peer, Version, limits};

use self::compare::Difference;
pub(crate) use self::{
    batches::Batches,
    compare::{Listing, OtherCopy},
};
use super::{Keeper, acceptor::rules, leader::Term};
use crate::platform::Failure;

/// Copies the keeper's chosen records over the lower-ranked ones of `member`. Where the member
/// holds a higher-ranked write that was never chosen, the keeper's record is accepted again to
/// outrank it.
pub(crate) async fn repair(keeper: &Keeper, member: &Peer) -> Result<(), Failure> {
    let term = &keeper.term;
    let ours = Listing::of_replica(keeper.chosen_snapshot().await?, term.shard.id)?;
    if term.ask(member, GetDigest(term.id())).await? == ours.digest() {
        return Ok(());
    }
    let mut missed_deletes = Vec::new();
    let mut missed_values = Vec::new();
    let mut never_chosen = Vec::new();
    let differences = ours.differences(&term.env, OtherCopy::Member(term, member)).await?;
    for Difference { key, ours, theirs } in differences {
        let has_value = ours.is_some_and(|stamp| stamp.value_bytes.is_some());
        match (ours.map(|stamp| stamp.rank), theirs.map(|stamp| stamp.rank)) {
            (ours, theirs) if ours > theirs && has_value => missed_values.push(key),
            (ours, theirs) if ours > theirs => missed_deletes.push(key),
            // A write of an earlier keeper that was never chosen.
            (_, Some(theirs)) if theirs.accepted < term.epoch() => never_chosen.push(key),
            // A write of this term that came after the snapshot.
            _ => {}
        }
    }

    let repaired = (missed_deletes.len() + missed_values.len() + never_chosen.len()) as u64;
    // Deletes go first, since they are what gives a full member room for the values.
    send(term, member, Batches::new(&ours.snapshot, missed_deletes)).await?;

    // The tombstone has version zero, so that it cannot outrank a write that is in flight.
    let absent = Record {
        rank: Rank { accepted: term.epoch(), version: Version::ZERO },
        content: Content::Tombstone,
        expires_ms: None,
    };
    let mut batches = Batches::new(&ours.snapshot, never_chosen);
    while let Some(batch) = batches.next(&term.env).await? {
        let mut records = Vec::with_capacity(batch.len());
        for (key, record) in batch {
            let record = record.unwrap_or_else(|| absent.clone());
            records.push((key, record.accepted_in(term.epoch())));
        }
        keeper.context.proposer.choose(term, records).await?;
    }
    term.mark_settled(member.id);
    if !missed_values.is_empty() && !term.peers.has_room(member.id) {
        return Err(Refusal::NoRoom.into());
    }
    send(term, member, Batches::new(&ours.snapshot, missed_values)).await?;

    if repaired > 0 {
        term.env.metrics.repairs.inc();
    }
    term.env.metrics.repaired_records.inc_by(repaired);
    Ok(())
}

async fn send(term: &Term, member: &Peer, mut batches: Batches) -> Result<(), Failure> {
    while let Some(batch) = batches.next(&term.env).await? {
        let records = batch.into_iter().filter_map(|(key, record)| Some((key, record?)));
        term.propose_to(member, term.proposal(records.collect()).into()).await?;
    }
    Ok(())
}

/// Drops the tombstones that every member holds. The keeper serves on, in the same term.
pub(crate) async fn purge(keeper: &Keeper) -> Result<(), Failure> {
    let term = &keeper.term;
    // Each value that one of the snapshot's tombstones deleted was proposed before the purge begins.
    let snapshot = keeper.chosen_snapshot().await?;
    let number = term.begin_purge();
    // Members are about to refuse all earlier proposals, so none may still need their votes.
    keeper.until_chosen().await?;
    let spans =
        rules::replica(&snapshot, term.shard.id)?.digests.spans_where(|sums| sums.tombstones > 0);
    let list = move || {
        let mut tombstones = Vec::new();
        for entry in spans.into_iter().flat_map(|span| snapshot.stamps(span, None)) {
            let (_, key, stamp) = entry?;
            if stamp.value_bytes.is_none() {
                tombstones.push((key, stamp));
            }
        }
        io::Result::Ok(tombstones)
    };
    for batch in term.env.blocking(list).await?.chunks(limits::KEYS_IN_REQUEST) {
        let mut held_by_all = batch.to_vec();
        for member in term.others() {
            let keys = held_by_all.iter().map(|(key, _)| key.clone()).collect();
            let List(held) = term.ask(member, GetStamps { term: term.id(), keys }).await?;
            let held: BTreeMap<_, _> = held.iter().map(|(key, stamp)| (key, stamp.rank)).collect();
            for (key, tombstone) in
                held_by_all.extract_if(.., |(key, stamp)| held.get(key) != Some(&stamp.rank))
            {
                // A higher rank is that of a later write.
                if held.get(&key) < Some(&tombstone.rank) {
                    term.mark_lagging(member.id);
                }
            }
        }
        // The keeper drops them last. Whatever fails, it then still has all that a member may have kept.
        let purge = Purge { term: term.id(), number, tombstones: held_by_all };
        let purges: Vec<_> = term.others().map(|member| term.ask(member, purge.clone())).collect();
        try_join_all(purges).await?;
        term.ask(&term.peers.me, purge).await?;
    }
    Ok(())
}
