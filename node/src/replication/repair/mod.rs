//! Anti-entropy (Demers and others, "Epidemic algorithms for replicated database maintenance",
//! 1987): makes a member's replica equal to the keeper's, and purges the tombstones that all
//! members hold. Both run only while the keeper serves, and neither ever stamps a record.

mod batches;
mod compare;
mod listing;
mod purge;

use kruh_messages::{Refusal, replication::GetDigest};
use kruh_proto::{Peer, RecordKey};

use self::compare::Difference;
pub(crate) use self::{
    batches::Batches,
    compare::{Comparison, OtherCopy},
    listing::Listing,
    purge::purge,
};
use super::{Keeper, leader::Term};
use crate::{platform::Failure, storage::Snapshot};

/// Copies the keeper's chosen records over the lower-ranked ones of `member`. Where the member
/// holds a higher-ranked write that was never chosen, the keeper's record is accepted again to
/// outrank it.
pub(crate) async fn repair(keeper: &Keeper, member: &Peer) -> Result<(), Failure> {
    let term = &keeper.term;
    let ours = Listing::of_replica(keeper.chosen_snapshot().await?, term.shard.id)?;
    if term.ask(member, GetDigest(term.id())).await? == ours.digest() {
        return Ok(());
    }
    let mut comparison = Comparison::new(&term.env, &ours, OtherCopy::Member(term, member)).await?;
    let mut repaired = 0;
    let mut lacks_room = false;
    while let Some(differences) = comparison.next().await? {
        let Faults { missed_deletes, missed_others, never_chosen } =
            Faults::among(differences, term);
        repaired += (missed_deletes.len() + missed_others.len() + never_chosen.len()) as u64;
        send(term, member, Batches::new(&ours.snapshot, missed_deletes)).await?;
        outrank(keeper, &ours.snapshot, never_chosen).await?;
        // A full member goes on getting the deletes, since those give it room for the rest.
        lacks_room |= !missed_others.is_empty() && !term.peers.has_room(member.id);
        if !lacks_room {
            match send(term, member, Batches::new(&ours.snapshot, missed_others)).await {
                Err(Failure::Refused(Refusal::NoRoom)) => lacks_room = true,
                outcome => outcome?,
            }
        }
    }
    term.mark_settled(member.id);
    if lacks_room {
        return Err(Refusal::NoRoom.into());
    }

    if repaired > 0 {
        term.env.metrics.repairs.inc();
    }
    term.env.metrics.repaired_records.inc_by(repaired);
    Ok(())
}

/// The keys whose records are wrong at a member.
#[derive(Default)]
struct Faults {
    /// Deletes of records that the member has.
    missed_deletes: Vec<RecordKey>,
    missed_others: Vec<RecordKey>,
    /// Writes of earlier keepers.
    never_chosen: Vec<RecordKey>,
}

impl Faults {
    fn among(differences: Vec<Difference>, term: &Term) -> Self {
        let mut faults = Self::default();
        for Difference { key, ours, theirs } in differences {
            let frees_room =
                theirs.is_some() && ours.is_some_and(|stamp| stamp.value_bytes.is_none());
            match (ours.map(|stamp| stamp.rank), theirs.map(|stamp| stamp.rank)) {
                (ours, theirs) if ours > theirs && frees_room => faults.missed_deletes.push(key),
                (ours, theirs) if ours > theirs => faults.missed_others.push(key),
                (_, Some(theirs)) if theirs.accepted < term.epoch() => {
                    faults.never_chosen.push(key)
                }
                // A write of this term that came after the snapshot.
                _ => {}
            }
        }
        faults
    }
}

/// Has the keeper's records of `keys` chosen again in this epoch.
async fn outrank(
    keeper: &Keeper,
    snapshot: &Snapshot,
    keys: Vec<RecordKey>,
) -> Result<(), Failure> {
    let term = &keeper.term;
    let mut batches = Batches::new(snapshot, keys);
    while let Some(records) = batches.next_accepted_in(term).await? {
        keeper.context.proposer.choose(term, term.proposal(records)).await?;
    }
    Ok(())
}

async fn send(term: &Term, member: &Peer, mut batches: Batches) -> Result<(), Failure> {
    while let Some(batch) = batches.next(&term.env).await? {
        let records = batch.into_iter().filter_map(|(key, record)| Some((key, record?)));
        term.propose_to(member, term.proposal(records.collect()).into()).await?;
    }
    Ok(())
}
