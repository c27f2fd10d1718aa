//! The decisions of an acceptor on which safety rests. Each is one synchronous step, so an epoch is
//! checked in the same atomic commit as the write that it guards.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use kruh_messages::{Digest, Record, Refusal, Shard, ShardId, Stamp};
use kruh_proto::{Error, Id, Prefix, RecordKey};

use crate::storage::{Digests, Replica, Snapshot, Transaction};

pub(crate) enum Denial {
    Refused(Refusal),
    /// The transaction may be half done, and must not be committed.
    Disk(io::Error),
}

impl From<Refusal> for Denial {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Denial {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

pub(crate) type Decision = Result<(), Denial>;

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
        return Err(Refusal::Promised(replica.shard.epoch(replica.promised_round)).into());
    }
    if round > replica.promised_round {
        transaction.set_promised_round(shard.prefix, round);
    }
    Ok(())
}

/// Stores each record that outranks this member's own.
pub(crate) fn accept(
    transaction: &mut Transaction,
    shard: ShardId,
    round: u64,
    records: &[(RecordKey, Record)],
) -> Decision {
    fence(transaction, shard, round)?;
    for (key, record) in records {
        let position = position_in(shard.prefix, key)?;
        let own = transaction.stamp(position, key)?;
        if own.is_none_or(|own| own.rank < record.rank) {
            transaction.replace(shard.prefix, position, key, own, Some(record));
        }
    }
    Ok(())
}

/// Drops exactly these tombstones. Each must be from an earlier epoch: only then does the fence
/// stop every late copy of the value that it deleted.
pub(crate) fn purge(
    transaction: &mut Transaction,
    shard: ShardId,
    round: u64,
    tombstones: &[(RecordKey, Stamp)],
) -> Decision {
    fence(transaction, shard, round)?;
    for (key, tombstone) in tombstones {
        let position = position_in(shard.prefix, key)?;
        if is_purgeable(*tombstone, shard, round)
            && transaction.stamp(position, key)? == Some(*tombstone)
        {
            transaction.replace(shard.prefix, position, key, Some(*tombstone), None);
        }
    }
    Ok(())
}

pub(crate) fn is_purgeable(stamp: Stamp, shard: ShardId, round: u64) -> bool {
    let accepted = stamp.rank.accepted;
    stamp.value_bytes.is_none() && (accepted.generation, accepted.round) < (shard.generation, round)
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
}

fn base_of(replica: &Replica) -> (ShardId, Digest) {
    (replica.shard.id, replica.digests.total().digest)
}

/// Marks outlive replicas, so a late install cannot bring a dead generation back.
pub(crate) fn may_install(mark: u64, shard: ShardId) -> bool {
    shard.generation > mark
}

/// Replaces the node's older replicas with the new generation. An older replica goes entirely, even
/// if only half of it is installed anew.
pub(crate) fn install(transaction: &mut Transaction, install: Install) -> Decision {
    for InstallPart { shard, base, .. } in &install.parts {
        let prefix = shard.id.prefix;
        let has_same_base = transaction.overlapping(prefix).map(base_of).eq(base.iter().copied());
        if !may_install(transaction.mark(prefix), shard.id) || !has_same_base {
            let cause = Error::unavailable("its replica changed during the transfer");
            return Err(Refusal::Failed(cause).into());
        }
    }
    let reused: Vec<_> = install.parts.iter().map(|part| part.shard.id.prefix).collect();
    let bases = install.parts.iter().flat_map(|part| &part.base);
    let replaced: BTreeSet<_> = bases.map(|(old, _)| old.prefix).collect();
    for old in replaced {
        transaction.remove_replica(old, &reused)?;
    }
    for (key, record) in &install.changes {
        transaction.write_record(key.position(), key, record.as_ref());
    }
    for part in install.parts {
        transaction.create_replica(part.shard, part.digests);
    }
    Ok(())
}

/// Deletes the replica that `successor` descends from. A majority of `successor` is installed. The
/// notice may come late, so a replica of the same or a later generation stays.
pub(crate) fn retire(transaction: &mut Transaction, successor: ShardId) -> Decision {
    let held = transaction.replica_covering(successor.prefix).map(|replica| replica.shard.id);
    if let Some(old) = held.filter(|held| held.generation < successor.generation) {
        transaction.remove_replica(old.prefix, &[])?;
    }
    Ok(())
}

fn position_in(prefix: Prefix, key: &RecordKey) -> Result<Id, Refusal> {
    let position = key.position();
    if !prefix.contains(position) {
        return Err(Refusal::Failed(Error::invalid("a record lies outside its shard")));
    }
    Ok(position)
}

#[cfg(test)]
mod tests;
