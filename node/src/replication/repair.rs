//! Makes a member's replica equal to the keeper's, and purges tombstones that all members hold.
//! Both run only while the keeper serves, and neither ever stamps a record.

use std::{collections::BTreeSet, io};

use futures::future::try_join_all;
use kruh_proto::{Content, Peer, Rank, Record, RecordKey, Stamp, Version, limits, peer::Fenced};

use super::{
    compare::{Difference, Listing},
    keeper::Keeper,
    member::Batches,
    rules,
};
use crate::seam::{Failure, answer};

pub(super) async fn repair(keeper: &Keeper, member: &Peer) -> Result<(), Failure> {
    let term = &keeper.term;
    let ours = Listing::of_replica(keeper.chosen_snapshot().await?, term.shard.id)?;
    if answer!(term.ask(member, Fenced::Digest).await, Digest)? == ours.digest() {
        return Ok(());
    }
    let (mut behind, mut astray) = (Vec::new(), Vec::new());
    let ask = |compare| term.ask(member, Fenced::Compare(compare));
    for Difference { key, ours, theirs } in ours.differences(&term.env, ask).await? {
        match (ours.map(|stamp| stamp.rank), theirs.map(|stamp| stamp.rank)) {
            (ours, theirs) if ours > theirs => behind.push(key),
            // A write of an earlier keeper that was never chosen.
            (_, Some(theirs)) if theirs.accepted < term.epoch() => astray.push(key),
            // A write of this term that came after the snapshot.
            _ => {}
        }
    }

    let mended = (behind.len() + astray.len()) as u64;
    let mut batches = Batches::new(&ours.snapshot, behind);
    while let Some(batch) = batches.next(&term.env).await? {
        let records = batch.into_iter().filter_map(|(key, record)| Some((key, record?)));
        term.ask(member, Fenced::Accept(records.collect())).await?;
    }

    // Version zero, so that it cannot outrank a write that is in flight.
    let absent = Record {
        rank: Rank { accepted: term.epoch(), version: Version::ZERO },
        content: Content::Tombstone,
        expires_ms: None,
    };
    let mut batches = Batches::new(&ours.snapshot, astray);
    while let Some(batch) = batches.next(&term.env).await? {
        let again = |(key, record): (_, Option<Record>)| {
            (key, record.unwrap_or_else(|| absent.clone()).accepted_in(term.epoch()))
        };
        term.choose(batch.into_iter().map(again).collect()).await?;
    }
    term.env.metrics.repairs.inc_by((mended > 0).into());
    term.env.metrics.repaired_records.inc_by(mended);
    Ok(())
}

/// Drops the tombstones from earlier epochs that every member holds.
pub(super) async fn purge(keeper: &Keeper) -> Result<(), Failure> {
    let term = &keeper.term;
    let (snapshot, shard, round) = (keeper.chosen_snapshot().await?, term.shard.id, term.round);
    let list = move || {
        let stamps = snapshot.stamps(shard.prefix.span(), None);
        stamps
            .map(|entry| entry.map(|(_, key, stamp)| (key, stamp)))
            .filter(|entry| {
                entry.as_ref().map_or(true, |(_, stamp)| rules::is_purgeable(*stamp, shard, round))
            })
            .collect::<io::Result<Vec<(RecordKey, Stamp)>>>()
    };
    for batch in term.env.blocking(list).await?.chunks(limits::KEYS_IN_REQUEST) {
        let mut everywhere = batch.to_vec();
        for member in term.others() {
            let keys = everywhere.iter().map(|(key, _)| key.clone()).collect();
            let held = answer!(term.ask(member, Fenced::Stamps(keys)).await, Stamps)?;
            let held: BTreeSet<_> = held.iter().map(|(key, stamp)| (key, stamp.rank)).collect();
            everywhere.retain(|(key, stamp)| held.contains(&(key, stamp.rank)));
        }
        let purges = term
            .shard
            .members
            .iter()
            .map(|member| term.ask(member, Fenced::Purge(everywhere.clone())));
        let purged = try_join_all(purges.collect::<Vec<_>>()).await;
        purged.inspect_err(|_| term.others().for_each(|member| term.mark_lagging(member.id)))?;
    }
    Ok(())
}
