//! Where a shard keeps its intents.
//!
//! Small intents take one of the shard's few **slots**, which are records that are used again and again. Those of one
//! request share a slot. Once all their rows are chosen, the slot is **spent**. The next intents overwrite it, which saves
//! a delete and a purge. Any other intent is a record of its own.
//!
//! A takeover goes by the row's version, and never applies a spent intent again. So the spent ones are deleted before
//! any tombstone is purged.

use kruh_messages::{Record, txn::TxnId};
use kruh_proto::{Prefix, RecordKey, Version};

use super::forms::{intent_key, slot_key, stored_bytes};

pub(super) const SLOTS: u8 = 8;
/// A split copies all the slots in one proposal, and a large intent would gain little from one.
const SLOT_BYTES: usize = 8 << 10;

/// The record of some locked keys, by which their locks outlast their keeper. They are all freed together.
pub(crate) struct Intents {
    pub(super) txn: TxnId,
    pub(super) rows: Vec<Intent>,
}

pub(crate) struct Intent {
    pub(super) row: RecordKey,
    pub(super) purpose: Purpose,
}

pub(crate) enum Purpose {
    Read,
    /// The row becomes this draft if the transaction commits.
    Write(Record),
    /// The transaction has committed if this [primary](super::primary)'s row has the version. Its other keys are
    /// in `others`.
    Primary {
        version: Version,
        others: Vec<Prefix>,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Empty,
    Taken,
    Spent,
}

pub(super) struct Slots([(RecordKey, Use); SLOTS as usize]);

impl Slots {
    pub fn new(shard: Prefix) -> Self {
        Self(std::array::from_fn(|slot| (slot_key(shard, slot as u8), Use::Empty)))
    }

    /// Shares `intents` out among records, in order. Each comes with its key.
    pub fn place(&mut self, intents: Vec<Intent>) -> Vec<(RecordKey, Vec<Intent>)> {
        let mut records: Vec<(RecordKey, Vec<Intent>)> = Vec::new();
        // What is left of the last record, if that is a slot.
        let mut free_bytes = 0;
        for intent in intents {
            let bytes = stored_bytes(&intent);
            if bytes <= free_bytes
                && let Some((_, sharing)) = records.last_mut()
            {
                free_bytes -= bytes;
                sharing.push(intent);
            } else if bytes <= SLOT_BYTES
                && let Some(slot) = self.take()
            {
                free_bytes = SLOT_BYTES - bytes;
                records.push((slot, vec![intent]));
            } else {
                free_bytes = 0;
                records.push((intent_key(&intent.row), vec![intent]));
            }
        }
        records
    }

    pub fn note_inherited(&mut self, key: &RecordKey) {
        self.set(key, Use::Taken);
    }

    pub fn note_deleted(&mut self, key: &RecordKey) {
        self.set(key, Use::Empty);
    }

    pub fn note_spent(&mut self, key: &RecordKey) {
        self.set(key, Use::Spent);
    }

    pub fn spent(&self) -> Vec<RecordKey> {
        let spent = self.0.iter().filter(|(_, used)| *used == Use::Spent);
        spent.map(|(key, _)| key.clone()).collect()
    }

    fn take(&mut self) -> Option<RecordKey> {
        let first = |wanted| self.0.iter().position(|(_, used)| *used == wanted);
        let slot = first(Use::Spent).or_else(|| first(Use::Empty))?;
        let (key, used) = &mut self.0[slot];
        *used = Use::Taken;
        Some(key.clone())
    }

    fn set(&mut self, key: &RecordKey, next: Use) {
        if let Some((_, used)) = self.0.iter_mut().find(|(slot, _)| slot == key) {
            *used = next;
        }
    }
}

#[cfg(test)]
mod tests {
    use kruh_messages::Rank;
    use kruh_proto::{Content, Epoch, Key};

    use super::*;

    fn row() -> RecordKey {
        RecordKey::new(&"t".parse().unwrap(), &Key::new(b"k").unwrap())
    }

    fn slot(number: u8) -> RecordKey {
        slot_key(Prefix::RING, number)
    }

    /// The key of each record, and how many intents it has, for values of these sizes.
    fn place(slots: &mut Slots, sizes: &[usize]) -> Vec<(RecordKey, usize)> {
        let intent = |&bytes: &usize| {
            let accepted = Epoch { generation: 1, round: 1 };
            let rank = Rank { accepted, version: Version::ZERO };
            let content = Content::Value(vec![0; bytes].into());
            Intent {
                row: row(),
                purpose: Purpose::Write(Record { rank, content, expires_ms: None }),
            }
        };
        let records = slots.place(sizes.iter().map(intent).collect());
        records.into_iter().map(|(key, intents)| (key, intents.len())).collect()
    }

    #[test]
    fn a_spent_slot_is_used_first_and_a_taken_one_never() {
        let mut slots = Slots::new(Prefix::RING);
        slots.note_inherited(&slot(0));
        for number in 1..SLOTS {
            assert_eq!(place(&mut slots, &[1]), [(slot(number), 1)]);
        }
        assert_eq!(place(&mut slots, &[1, 1]), [(intent_key(&row()), 1), (intent_key(&row()), 1)]);

        slots.note_deleted(&slot(2));
        slots.note_spent(&slot(5));
        assert_eq!(slots.spent(), [slot(5)]);
        assert_eq!(place(&mut slots, &[1]), [(slot(5), 1)]);
        assert_eq!(place(&mut slots, &[1]), [(slot(2), 1)]);
        assert_eq!(slots.spent(), []);
    }

    #[test]
    fn intents_share_a_slot_while_they_fit_and_never_a_record_at_a_rows_position() {
        let third = SLOT_BYTES / 3;
        assert_eq!(
            place(&mut Slots::new(Prefix::RING), &[third, third, third, SLOT_BYTES, 1, 1]),
            [(slot(0), 2), (slot(1), 1), (intent_key(&row()), 1), (slot(2), 2)]
        );
    }
}
