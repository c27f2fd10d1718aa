//! The takeover: Paxos's first phase, for all the keys of a shard at once. In UMS it is the
//! indirect initialisation of the counter. Once a takeover has ended, no earlier keeper can have a
//! write chosen, and the new keeper has every write that was chosen.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_messages::{
    Digest, List, Rank, ShardPlan,
    replication::{GetRecords, Promise, Proposal},
};
use kruh_proto::{Id, Peer, RecordKey, limits};

use super::{proposer::Proposer, term::Term};
use crate::{
    platform::Failure,
    replication::{
        reconfig::stored_plan,
        repair::{Comparison, Listing, OtherCopy},
    },
};

/// On success every record on this node's disk is chosen, and none that was chosen is missing.
/// Returns the plan, if the generation has one.
pub(crate) async fn take_over(
    term: &Arc<Term>,
    proposer: &Arc<Proposer>,
) -> Result<Option<ShardPlan>, Failure> {
    let promisers = gather_promises(term).await?;
    for (holder, keys) in find_disputes(term, &promisers).await?.into_values() {
        accept_again(term, proposer, holder, &keys).await?;
    }
    let prefix = term.shard.id.prefix;
    Ok(term
        .acceptor
        .reads
        .run(&term.own_snapshot()?, move |snapshot| stored_plan(snapshot, prefix))
        .await?)
}

/// The other members that make a majority with this one, each with the digest of its replica.
async fn gather_promises(term: &Term) -> Result<Vec<(&Peer, Digest)>, Failure> {
    let mut answers = FuturesUnordered::new();
    for member in term.shard.members.iter() {
        answers.push(async move { (member, term.ask(member, Promise(term.id())).await) });
    }
    let members = &term.shard.members;
    let mut needed = members.majority();
    // Each survivor of a recovery may be alone with an acknowledged write.
    if term.shard.id.is_rebuilt() {
        let up = members.iter().filter(|member| !term.peers.is_down(member.id));
        needed = needed.max(up.count());
    }
    let mut others = Vec::new();
    // A full or damaged member has missed writes or cannot list them, so it counts only if it must.
    let mut unfit = Vec::new();
    let mut has_own = false;
    while !has_own || others.len() + 1 < needed {
        let Some((member, promise)) = answers.next().await else {
            others.append(&mut unfit);
            if others.len() + 1 >= needed {
                break;
            }
            return Err(Failure::unavailable("no majority promised"));
        };
        if member.id == term.me() {
            promise?;
            has_own = true;
        } else if let Ok(digest) = promise {
            let promisers = if term.peers.is_fit(member.id) { &mut others } else { &mut unfit };
            promisers.push((member, digest));
        }
    }
    others.truncate(needed - 1);
    Ok(others)
}

/// The keys on which this node and the promisers do not all agree, grouped by the member that holds
/// the highest-ranked record.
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
        let mut comparison =
            Comparison::new(&term.env, &ours, OtherCopy::Member(term, member)).await?;
        while let Some(differences) = comparison.next().await? {
            for difference in differences {
                let own = (difference.ours.map(|stamp| stamp.rank), &term.peers.me);
                let (best_rank, holder) = highest.entry(difference.key).or_insert(own);
                let theirs = difference.theirs.map(|stamp| stamp.rank);
                if theirs > *best_rank {
                    *best_rank = theirs;
                    *holder = member;
                }
            }
        }
    }
    let mut by_holder = BTreeMap::new();
    for (key, (_, holder)) in highest {
        let (_, keys) = by_holder.entry(holder.id).or_insert((holder, Vec::new()));
        keys.push(key);
    }
    Ok(by_holder)
}

/// Has a majority accept the holder's records under this epoch, with their versions unchanged.
/// Otherwise a rival write in doubt could still outrank one that readers have seen.
async fn accept_again(
    term: &Arc<Term>,
    proposer: &Arc<Proposer>,
    holder: &Peer,
    mut keys: &[RecordKey],
) -> Result<(), Failure> {
    while !keys.is_empty() {
        let asked = keys[..keys.len().min(limits::KEYS_IN_REQUEST)].to_vec();
        let List(fetched) = term.ask(holder, GetRecords { term: term.id(), keys: asked }).await?;
        let mut records = Vec::new();
        for (wanted, (key, record)) in keys.iter().zip(fetched) {
            match record {
                Some(record) if key == *wanted => {
                    records.push((key, record.accepted_in(term.epoch())));
                }
                _ => return Err(vanished()),
            }
        }
        if records.is_empty() {
            return Err(vanished());
        }
        keys = &keys[records.len()..];
        proposer.choose(term, Proposal { is_for_takeover: true, ..term.proposal(records) }).await?;
    }
    Ok(())
}

fn vanished() -> Failure {
    Failure::unavailable("a member lacks a record that it listed")
}
