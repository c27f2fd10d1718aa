//! Anti-entropy (Demers and others, "Epidemic algorithms for replicated database maintenance",
//! 1987): makes a member's replica equal to the keeper's, and purges the tombstones that all
//! members hold. Both run only while the keeper serves, and neither ever stamps a record.

mod batches;
mod compare;

use std::{collections::BTreeSet, io};

use futures::future::try_join_all;
use kruh_messages::{
    List, Rank, Record,
    replication::{GetDigest, GetStamps, Proposal, Purge},
};
use kruh_proto::{Content, Peer, Version, limits};

use self::compare::Difference;
pub(crate) use self::{
    batches::Batches,
    compare::{Listing, OtherCopy},
};
use super::{Keeper, acceptor::rules};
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
    let mut outdated = Vec::new();
    let mut never_chosen = Vec::new();
    let differences = ours.differences(&term.env, OtherCopy::Member(term, member)).await?;
    for Difference { key, ours, theirs } in differences {
        match (ours.map(|stamp| stamp.rank), theirs.map(|stamp| stamp.rank)) {
            (ours, theirs) if ours > theirs => outdated.push(key),
            // A write of an earlier keeper that was never chosen.
            (_, Some(theirs)) if theirs.accepted < term.epoch() => never_chosen.push(key),
            // A write of this term that came after the snapshot.
            _ => {}
        }
    }

    let repaired = (outdated.len() + never_chosen.len()) as u64;
    let mut batches = Batches::new(&ours.snapshot, outdated);
    while let Some(batch) = batches.next(&term.env).await? {
        let records = batch.into_iter().filter_map(|(key, record)| Some((key, record?)));
        let proposal = Proposal { term: term.id(), records: records.collect() };
        term.propose_to(member, proposal.into()).await?;
    }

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
    if repaired > 0 {
        term.env.metrics.repairs.inc();
    }
    term.env.metrics.repaired_records.inc_by(repaired);
    Ok(())
}

/// Drops the tombstones from earlier epochs that every member holds.
pub(crate) async fn purge(keeper: &Keeper) -> Result<(), Failure> {
    let term = &keeper.term;
    let snapshot = keeper.chosen_snapshot().await?;
    let shard = term.shard.id;
    let round = term.round;
    let list = move || {
        let mut tombstones = Vec::new();
        for entry in snapshot.stamps(shard.prefix.span(), None) {
            let (_, key, stamp) = entry?;
            if rules::is_purgeable(stamp, shard, round) {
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
            let held: BTreeSet<_> = held.iter().map(|(key, stamp)| (key, stamp.rank)).collect();
            held_by_all.retain(|(key, stamp)| held.contains(&(key, stamp.rank)));
        }
        let purges = term.shard.members.iter().map(|member| {
            term.ask(member, Purge { term: term.id(), tombstones: held_by_all.clone() })
        });
        if let Err(failure) = try_join_all(purges.collect::<Vec<_>>()).await {
            for member in term.others() {
                term.mark_lagging(member.id);
            }
            return Err(failure);
        }
    }
    Ok(())
}
