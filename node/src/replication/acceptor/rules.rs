//! The decisions of an acceptor on which safety rests. Each takes effect in one synchronous step, so an
//! epoch is checked in the same atomic commit as the write that it guards.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kruh_messages::{
    Digest, Record, Refusal, Shard, ShardId, Stamp, TermId,
    replication::{Proposal, Purge},
};
use kruh_proto::{Error, Id, Prefix, RecordKey};
use kruh_store::{Staged, Store};
use smallvec::SmallVec;

use crate::{
    platform::disk_refusal,
    storage::{Digests, Offered, RecordWriter, Replica, Snapshot, Transaction},
};

pub(crate) type Decision = Result<(), Refusal>;

/// The replica of `shard`. Only a replica of that very generation may answer for the shard.
pub(crate) fn replica(snapshot: &Snapshot, shard: ShardId) -> Result<&Replica, Refusal> {
    snapshot.replica(shard).ok_or_else(|| Refusal::Mark(snapshot.mark(shard.prefix)))
}

/// The replica, if `round` is what it has promised. Then no later keeper has written to it.
pub(crate) fn promised_to(
    snapshot: &Snapshot,
    shard: ShardId,
    round: u64,
) -> Result<&Replica, Refusal> {
    let replica = replica(snapshot, shard)?;
    if replica.promised_round == round {
        Ok(replica)
    } else {
        Err(Refusal::Promised(replica.shard.epoch(replica.promised_round)))
    }
}

/// Promises only a round strictly above the last, so that a round has at most one winner.
pub(crate) fn promise(transaction: &mut Transaction, shard: ShardId, round: u64) -> Decision {
    raise_promise(transaction, shard, round, |promised| round > promised)
}

/// The fence in front of every request of a keeper.
pub(crate) fn fence(transaction: &mut Transaction, shard: ShardId, round: u64) -> Decision {
    raise_promise(transaction, shard, round, |promised| round >= promised)
}

fn raise_promise(
    transaction: &mut Transaction,
    shard: ShardId,
    round: u64,
    is_allowed: impl Fn(u64) -> bool,
) -> Decision {
    let replica =
        transaction.replica(shard).ok_or_else(|| Refusal::Mark(transaction.mark(shard.prefix)))?;
    if !is_allowed(replica.promised_round) {
        return Err(Refusal::Promised(replica.shard.epoch(replica.promised_round)));
    }
    if round > replica.promised_round {
        transaction.set_promised_round(shard.prefix, round);
    }
    Ok(())
}

/// A proposal whose keys are hashed already, since the commits of a node run one at a time.
pub(crate) struct Placed {
    pub proposal: Arc<Proposal>,
    /// For each record, its position and whether the member may have stored its key.
    places: SmallVec<[(Id, bool); 2]>,
}

impl Placed {
    pub fn new(proposal: Arc<Proposal>) -> Self {
        let place = |(key, _): &(RecordKey, Record)| (key.coarse_position(), true);
        Self { places: proposal.records.iter().map(place).collect(), proposal }
    }

    /// Finds the keys that are new to this member, and so need no lookup. Only `transaction` may then accept them.
    pub fn find_new_keys(proposals: &mut [Self], transaction: &Transaction) {
        let records = proposals.iter().flat_map(Self::records);
        let found = transaction.may_be_stored(records.map(|record| (record.position, record.key)));
        let places = proposals.iter_mut().flat_map(|placed| &mut placed.places);
        for ((_, may_be_stored), found) in places.zip(found) {
            *may_be_stored = found;
        }
    }

    fn records(&self) -> impl Iterator<Item = Offered<'_>> + Clone {
        let pairs = self.places.iter().zip(&self.proposal.records);
        pairs.map(|(&(position, may_be_stored), (key, record))| Offered {
            position,
            key,
            record,
            may_be_stored,
        })
    }
}

/// Stores each record that outranks this member's own. A refusal may follow some of them, which is
/// no different from a lost answer.
pub(crate) fn accept(transaction: &mut Transaction, placed: &Placed) -> Decision {
    let proposal = &placed.proposal;
    let TermId { shard, round } = proposal.term;
    fence(transaction, shard, round)?;
    // The tombstone that would outrank one of its records may be gone.
    if proposal.purges < purge_floor(transaction, shard) {
        return Err(Refusal::Failed(Error::unavailable("the proposal is older than a purge")));
    }
    for record in placed.records() {
        check_within(shard.prefix, record.position)?;
    }
    let outranks =
        |record: &Record, own: Option<Stamp>| own.is_none_or(|own| own.rank < record.rank);
    transaction.replace_where(shard.prefix, placed.records(), outranks).map_err(disk_refusal)
}

/// Drops exactly these tombstones. A late copy of a value that one of them deleted is either from
/// an earlier round, which the fence stops, or from before this purge, which the floor stops.
pub(crate) fn purge(transaction: &mut Transaction, purge: &Purge) -> Decision {
    let TermId { shard, round } = purge.term;
    fence(transaction, shard, round)?;
    if purge.number > purge_floor(transaction, shard) {
        transaction.set_purge_floor(shard.prefix, purge.number);
    }
    for (key, tombstone) in &purge.tombstones {
        let position = key.position();
        check_within(shard.prefix, position)?;
        let own = transaction.stamp(position, key).map_err(disk_refusal)?;
        if tombstone.value_bytes.is_none() && own == Some(*tombstone) {
            transaction.replace(shard.prefix, position, key, own, None).map_err(disk_refusal)?;
        }
    }
    Ok(())
}

fn purge_floor(transaction: &Transaction, shard: ShardId) -> u64 {
    transaction.replica(shard).map_or(0, |replica| replica.purge_floor)
}

/// Copies of some shards, as changes to what the node held.
pub(crate) struct Install {
    pub parts: Vec<InstallPart>,
    pub changes: BTreeMap<RecordKey, Option<Record>>,
}

pub(crate) struct InstallPart {
    shard: Shard,
    digests: Digests,
    /// The older replicas that the changes were worked out against.
    base: Vec<(ShardId, Digest)>,
}

impl InstallPart {
    pub fn new(shard: Shard, digests: Digests, base: &Snapshot) -> Self {
        Self { base: base.overlapping(shard.id.prefix).map(base_of).collect(), shard, digests }
    }

    /// `mark` and `held` are what the node has of the part's prefix now.
    fn check<'a>(&self, mark: u64, held: impl Iterator<Item = &'a Replica>) -> Decision {
        let has_same_base = held.map(base_of).eq(self.base.iter().copied());
        if may_install(mark, self.shard.id) && has_same_base { Ok(()) } else { Err(has_changed()) }
    }
}

fn base_of(replica: &Replica) -> (ShardId, Digest) {
    (replica.shard.id, replica.digests.total().digest)
}

/// Marks outlive replicas, so a late install cannot bring a dead generation back.
pub(crate) fn may_install(mark: u64, shard: ShardId) -> bool {
    shard.generation > mark
}

/// A change of which replicas the node holds. Its records are staged ahead, against a snapshot, so
/// that its commit is small and holds up no write.
pub(crate) struct Reshaping {
    parts: Vec<InstallPart>,
    /// The replicas that go, as they were in that snapshot.
    removed: BTreeSet<(ShardId, Digest)>,
    records: Staged,
}

/// Replaces the node's older replicas with the new generation. An older replica goes entirely, even
/// if only half of it is installed anew.
pub(crate) fn stage_install(
    snapshot: Snapshot,
    install: Install,
    store: &Store,
) -> Result<Reshaping, Refusal> {
    let Install { parts, changes } = install;
    for part in &parts {
        part.check(
            snapshot.mark(part.shard.id.prefix),
            snapshot.overlapping(part.shard.id.prefix),
        )?;
    }
    let reused: Vec<_> = parts.iter().map(|part| part.shard.id.prefix).collect();
    let removed: BTreeSet<_> = parts.iter().flat_map(|part| part.base.clone()).collect();
    let stage = || {
        let mut writer = RecordWriter::new(snapshot);
        for part in removed.iter().flat_map(|(old, _)| old.prefix.without(&reused)) {
            writer.remove_all(part)?;
        }
        for (key, record) in changes {
            let position = key.position();
            let old = if removed.is_empty() { None } else { writer.stamp(position, &key)? };
            writer.write(position, &key, old, record.as_ref())?;
        }
        store.stage(writer.into_batch())
    };
    Ok(Reshaping { records: stage().map_err(disk_refusal)?, parts, removed })
}

/// Deletes the replica that `successor` descends from. A majority of `successor` is installed. The
/// notice may come late, so a replica of the same or a later generation stays.
pub(crate) fn stage_retirement(
    snapshot: Snapshot,
    successor: ShardId,
    store: &Store,
) -> Result<Option<Reshaping>, Refusal> {
    let held = snapshot.replica_covering(successor.prefix).map(base_of);
    let Some(old) = held.filter(|(held, _)| held.generation < successor.generation) else {
        return Ok(None);
    };
    let mut writer = RecordWriter::new(snapshot);
    writer.remove_all(old.0.prefix).map_err(disk_refusal)?;
    let records = store.stage(writer.into_batch()).map_err(disk_refusal)?;
    Ok(Some(Reshaping { parts: Vec::new(), removed: [old].into(), records }))
}

/// Takes effect only if the replicas are still as they were when it was staged.
pub(crate) fn reshape(transaction: &mut Transaction, reshaping: Reshaping) -> Decision {
    let Reshaping { parts, removed, records } = reshaping;
    for part in &parts {
        part.check(
            transaction.mark(part.shard.id.prefix),
            transaction.overlapping(part.shard.id.prefix),
        )?;
    }
    if removed.iter().any(|old| transaction.replica(old.0).map(base_of) != Some(*old)) {
        return Err(has_changed());
    }
    transaction.include(records);
    for (old, _) in removed {
        transaction.remove_replica(old.prefix);
    }
    for part in parts {
        transaction.create_replica(part.shard, part.digests);
    }
    Ok(())
}

fn has_changed() -> Refusal {
    Refusal::Failed(Error::unavailable("its replica changed during the transfer"))
}

fn check_within(prefix: Prefix, position: Id) -> Decision {
    if !prefix.contains(position) {
        return Err(Refusal::Failed(Error::invalid("a record lies outside its shard")));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
