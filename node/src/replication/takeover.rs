//! Becoming the keeper: UMS's indirect initialisation of the counter, behind a majority's promises.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_proto::{
    Content, Id, Peer, Plan, Rank, RecordKey, ShardId, codec, limits,
    peer::{Digest, Fenced},
};

use super::{compare::Listing, term::Term};
use crate::{
    seam::{Failure, answer},
    storage::Snapshot,
};

/// On success every record on this node's disk is chosen, and none that was chosen is missing.
/// Returns the plan, if the generation has one.
pub(super) async fn take_over(term: &Arc<Term>) -> Result<Option<Plan>, Failure> {
    let promisers = gather_promises(term).await?;
    for (holder, keys) in find_disputes(term, &promisers).await?.into_values() {
        accept_again(term, holder, &keys).await?;
    }
    plan_in(&term.own_snapshot()?, term.shard.id)
}

pub(super) fn plan_in(snapshot: &Snapshot, shard: ShardId) -> Result<Option<Plan>, Failure> {
    match snapshot.record(&RecordKey::plan(shard.prefix))?.map(|record| record.content) {
        Some(Content::Value(plan)) => Ok(Some(codec::decode(&plan).map_err(Failure::unavailable)?)),
        _ => Ok(None),
    }
}

/// The other members that make a majority with this one, each with the digest of its replica.
async fn gather_promises(term: &Term) -> Result<Vec<(&Peer, Digest)>, Failure> {
    let mut answers = FuturesUnordered::new();
    for member in term.shard.members.iter() {
        answers.push(
            async move { (member, answer!(term.ask(member, Fenced::Promise).await, Digest)) },
        );
    }
    let (mut others, mut has_own) = (Vec::new(), false);
    let (members, is_up) = (&term.shard.members, |member: &&Peer| !term.overlay.is_down(member.id));
    // Each survivor of a recovery may be alone with an acknowledged write.
    let all_up = term.shard.id.is_rebuilt().then(|| members.iter().filter(is_up).count());
    let needed = members.majority().max(all_up.unwrap_or(0));
    while !has_own || others.len() + 1 < needed {
        match answers.next().await.ok_or_else(|| Failure::unavailable("no majority promised"))? {
            (member, promise) if member.id == term.me() => has_own = promise.map(|_| true)?,
            (member, Ok(digest)) => others.push((member, digest)),
            (_, Err(_)) => {}
        }
    }
    others.truncate(needed - 1);
    Ok(others)
}

/// The keys on which the promisers do not all agree, by the one that has the highest-ranked record.
async fn find_disputes<'a>(
    term: &'a Term,
    promisers: &[(&'a Peer, Digest)],
) -> Result<BTreeMap<Id, (&'a Peer, Vec<RecordKey>)>, Failure> {
    let ours = Listing::of_replica(term.own_snapshot()?, term.shard.id)?;
    let mut highest: BTreeMap<RecordKey, (Option<Rank>, &Peer)> = BTreeMap::new();
    for &(member, digest) in promisers {
        if digest == ours.digest() {
            continue;
        }
        let ask = |compare| term.ask(member, Fenced::Compare(compare));
        for difference in ours.differences(&term.env, ask).await? {
            let own = (difference.ours.map(|stamp| stamp.rank), &term.overlay.me);
            let best = highest.entry(difference.key).or_insert(own);
            let theirs = difference.theirs.map(|stamp| stamp.rank);
            if theirs > best.0 {
                *best = (theirs, member);
            }
        }
    }
    let mut by_holder = BTreeMap::new();
    for (key, (_, holder)) in highest {
        by_holder.entry(holder.id).or_insert((holder, Vec::new())).1.push(key);
    }
    Ok(by_holder)
}

/// Has a majority accept the holder's records under this epoch, with their versions unchanged.
/// Otherwise a rival write in doubt could still outrank one that readers have seen.
async fn accept_again(
    term: &Arc<Term>,
    holder: &Peer,
    mut keys: &[RecordKey],
) -> Result<(), Failure> {
    while !keys.is_empty() {
        let asked = keys[..keys.len().min(limits::KEYS_IN_REQUEST)].to_vec();
        let fetched = answer!(term.ask(holder, Fenced::Fetch(asked)).await, Records)?;
        let mut records = Vec::new();
        for (wanted, (key, record)) in keys.iter().zip(fetched) {
            let record = record.filter(|_| key == *wanted).ok_or_else(vanished)?;
            records.push((key, record.accepted_in(term.epoch())));
        }
        if records.is_empty() {
            return Err(vanished());
        }
        keys = &keys[records.len()..];
        term.choose(records).await?;
    }
    Ok(())
}

fn vanished() -> Failure {
    Failure::unavailable("a member lacks a record that it listed")
}
