//! Which proposals a member with a nearly full disk accepts. It must never fill up, since it could then
//! merge no more, and no delete would give it room again.

use kruh_messages::{Record, Refusal, replication::Proposal};
use kruh_proto::{Content, OwnRecord, RecordKey};
use kruh_store::Store;

use super::rules::Decision;
use crate::{
    platform::{Room, disk_refusal},
    storage::Transaction,
};

/// What a record takes until it is merged, besides its value and three copies of its key.
const OVERHEAD_BYTES: usize = 64;

/// The cluster's other records are few, and one of them may move a shard away.
const NUMEROUS: [OwnRecord; 4] =
    [OwnRecord::TrieNode, OwnRecord::Intent, OwnRecord::Decision, OwnRecord::Receipt];

/// In the last of its space, a member still takes a proposal of this size for a takeover. That is a few writes in doubt, and far
/// below the space that is kept for merges.
const TAKEOVER_BYTES: usize = 32 << 10;

pub(super) fn stored_bytes(key: &RecordKey, record: &Record) -> usize {
    OVERHEAD_BYTES + 3 * key.bytes().len() + record.content.size()
}

/// Without enough room, a member takes only what a majority needs it for, and the deletes of what it has.
pub(super) fn admit(
    room: Room,
    store: &Store,
    transaction: &Transaction,
    proposal: &Proposal,
) -> Decision {
    if room == Room::Enough || is_needed_for_takeover(proposal) {
        return Ok(());
    }
    for (key, record) in &proposal.records {
        if !key.is_users() && !NUMEROUS.into_iter().any(|kind| key.is(kind)) {
            continue;
        }
        let is_delete = record.content == Content::Tombstone;
        let is_admitted = if room == Room::None {
            // A delete takes room before it frees any, so it waits for the merges of those before it.
            is_delete && proposal.is_needed && !store.has_merges_due()
        } else {
            proposal.is_needed
                || (is_delete
                    && transaction.stamp(key.position(), key).map_err(disk_refusal)?.is_some())
        };
        if !is_admitted {
            return Err(Refusal::NoRoom);
        }
    }
    Ok(())
}

/// Until the earlier keeper's last writes are accepted again, the shard serves no read, and takes no delete.
fn is_needed_for_takeover(proposal: &Proposal) -> bool {
    let sizes = proposal.records.iter().map(|(key, record)| stored_bytes(key, record));
    proposal.is_for_takeover && proposal.is_needed && sizes.sum::<usize>() <= TAKEOVER_BYTES
}
