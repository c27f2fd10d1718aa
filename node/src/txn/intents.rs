//! Where a shard keeps its intents.
//!
//! A small intent takes one of the shard's few **slots**, which are records that are used again and again. Once its
//! row is chosen, such an intent is **spent**. The next one overwrites it, which saves a delete and a purge. Any other
//! intent is a record of its own.
//!
//! A takeover goes by the row's version, and never applies a spent intent again. So the spent ones are deleted before
//! any tombstone is purged.

use kruh_messages::{Record, txn::TxnId};
use kruh_proto::{Prefix, RecordKey, Version};

use super::forms::{intent_key, slot_key};

pub(super) const SLOTS: u8 = 8;
/// A split copies all the slots in one proposal, and a large intent would gain little from one.
const SLOT_BYTES: usize = 4 << 10;

/// The record of a locked key, by which the lock outlasts its keeper.
pub(crate) struct Intent {
    pub(super) txn: TxnId,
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

    /// The key for a new intent of this size.
    pub fn take(&mut self, row: &RecordKey, bytes: usize) -> RecordKey {
        let first = |wanted| self.0.iter().position(|(_, used)| *used == wanted);
        match first(Use::Spent).or_else(|| first(Use::Empty)) {
            Some(slot) if bytes <= SLOT_BYTES => {
                let (key, used) = &mut self.0[slot];
                *used = Use::Taken;
                key.clone()
            }
            _ => intent_key(row),
        }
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

    fn set(&mut self, key: &RecordKey, next: Use) {
        if let Some((_, used)) = self.0.iter_mut().find(|(slot, _)| slot == key) {
            *used = next;
        }
    }
}

#[test]
fn a_spent_slot_is_used_first_and_a_taken_one_never() {
    let row = RecordKey::new(&"t".parse().unwrap(), &kruh_proto::Key::new(b"k").unwrap());
    let slot = |number| slot_key(Prefix::RING, number);
    let mut slots = Slots::new(Prefix::RING);
    assert_eq!(slots.take(&row, SLOT_BYTES + 1), intent_key(&row));
    slots.note_inherited(&slot(0));
    for number in 1..SLOTS {
        assert_eq!(slots.take(&row, SLOT_BYTES), slot(number));
    }
    assert_eq!(slots.take(&row, 1), intent_key(&row));

    slots.note_deleted(&slot(2));
    slots.note_spent(&slot(5));
    assert_eq!(slots.spent(), [slot(5)]);
    assert_eq!([slots.take(&row, 1), slots.take(&row, 1)], [slot(5), slot(2)]);
    assert_eq!(slots.spent(), []);
}
