//! Anti-entropy (Demers and others, "Epidemic algorithms for replicated database maintenance", 1987):
//! makes a member's replica equal to the keeper's, and purges the tombstones that all members hold.
//! Both run only while the keeper serves, and neither ever stamps a record.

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

pub(crate) async fn repair(keeper: &Keeper, member: &Peer) -> Result<(), Failure> {
    let term = &keeper.term;
    let ours = Listing::of_replica(keeper.chosen_snapshot().await?, term.shard.id)?;
    if term.ask(member, GetDigest(term.id())).await? == ours.digest() {
        return Ok(());
    }
    let (mut behind, mut astray) = (Vec::new(), Vec::new());
    let differences = ours.differences(&term.env, OtherCopy::Member(term, member)).await?;
    for Difference { key, ours, theirs } in differences {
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
        let proposal = Proposal { term: term.id(), records: records.collect() };
        term.propose_to(member, proposal.into()).await?;
    }

    // The tombstone has version zero, so that it cannot outrank a write that is in flight.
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
        keeper.context.proposer.choose(term, batch.into_iter().map(again).collect()).await?;
    }
    term.env.metrics.repairs.inc_by((mended > 0).into());
    term.env.metrics.repaired_records.inc_by(mended);
    Ok(())
}

/// Drops the tombstones from earlier epochs that every member holds.
pub(crate) async fn purge(keeper: &Keeper) -> Result<(), Failure> {
    let term = &keeper.term;
    let (snapshot, shard, round) = (keeper.chosen_snapshot().await?, term.shard.id, term.round);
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
        let mut everywhere = batch.to_vec();
        for member in term.others() {
            let keys = everywhere.iter().map(|(key, _)| key.clone()).collect();
            let List(held) = term.ask(member, GetStamps { term: term.id(), keys }).await?;
            let held: BTreeSet<_> = held.iter().map(|(key, stamp)| (key, stamp.rank)).collect();
            everywhere.retain(|(key, stamp)| held.contains(&(key, stamp.rank)));
        }
        let purges = term.shard.members.iter().map(|member| {
            term.ask(member, Purge { term: term.id(), tombstones: everywhere.clone() })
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
