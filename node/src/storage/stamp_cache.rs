//! The stamps of the keys that were overwritten lately. Each write first needs its key's old stamp, which
//! takes a dozen misses of the processor's cache in the store, and one here.
//!
//! The cache is exact, and includes the changes that are not committed yet. So every transaction that
//! changes the node's records must go through it, and nobody else may read it.

use kruh_messages::Stamp;
use kruh_proto::{Id, RecordKey, codec::Short};
use xxhash_rust::xxh3::xxh3_64;

use super::Stored;

/// A slot has the lengths of a key and of its stored stamp, and then those two. Longer ones are not cached.
const SLOT_BYTES: usize = 64;
const LENGTHS_BYTES: usize = 2;
/// The slots among which a key may lie.
const WAYS: usize = 2;
const MIN_SETS: usize = 1 << 5;
/// Growing forgets all, so the steps are few.
const GROWTH: usize = 1 << 6;
/// These take 16 MiB.
const MAX_SETS: usize = 1 << 17;

#[derive(Clone, Copy)]
struct Slot([u8; SLOT_BYTES]);

/// The slot that was filled last comes first.
#[derive(Clone, Copy)]
#[repr(align(128))]
struct Set([Slot; WAYS]);

/// The cache starts empty, and grows with the number of keys that it has had to take in.
#[derive(Default)]
pub(crate) struct StampCache {
    sets: Vec<Set>,
    admitted: usize,
}

impl StampCache {
    /// `None` means only that the store must be asked.
    pub(super) fn get(&self, position: Id, key: &RecordKey) -> Option<Stamp> {
        Stamp::from_stored(self.stored(position, key)?).ok()
    }

    pub(super) fn has(&self, position: Id, key: &RecordKey) -> bool {
        self.stored(position, key).is_some()
    }

    fn stored(&self, position: Id, key: &RecordKey) -> Option<&[u8]> {
        let Set(slots) = &self.sets[self.place(position, key)?];
        slots.iter().find_map(|slot| slot.stamp_of(key))
    }

    /// Has the processor fetch the sets of these keys side by side, which lookups would do one by one.
    pub(super) fn warm<'a>(&self, keys: impl Iterator<Item = (Id, &'a RecordKey)>) {
        for place in keys.filter_map(|(position, key)| self.place(position, key)) {
            let Set(slots) = &self.sets[place];
            std::hint::black_box(slots.each_ref().map(|slot| slot.0[0]));
        }
    }

    /// Notes a change of a key's record. Most new keys are not written again soon, so those are left out.
    pub(super) fn replace(
        &mut self,
        position: Id,
        key: &RecordKey,
        old: Option<Stamp>,
        new: Option<Stamp>,
    ) {
        if old.is_none() {
            return;
        }
        if self.admitted >= self.sets.len() && self.sets.len() < MAX_SETS {
            let sets = vec![Set([Slot::EMPTY; WAYS]); (GROWTH * self.sets.len()).max(MIN_SETS)];
            *self = Self { sets, admitted: 0 };
        }
        let place = self.place(position, key).expect("the cache has a set by now");
        let Set(slots) = &mut self.sets[place];
        let filled = new.and_then(|stamp| Slot::new(key, stamp));
        if let Some(slot) = slots.iter_mut().find(|slot| slot.stamp_of(key).is_some()) {
            *slot = filled.unwrap_or(Slot::EMPTY);
        } else if let Some(filled) = filled {
            slots.rotate_right(1);
            slots[0] = filled;
            self.admitted += 1;
        }
    }

    /// A node's shards share their leading bits, so the trailing ones choose the set. Those are zeros in the records
    /// that lie at the start of a shard, which are told apart by their keys.
    fn place(&self, position: Id, key: &RecordKey) -> Option<usize> {
        let mask = self.sets.len().checked_sub(1)?;
        let hash = if key.is_users() { position.top() } else { xxh3_64(key.bytes()) };
        Some(hash as usize & mask)
    }
}

impl Slot {
    /// No record has an empty key.
    const EMPTY: Self = Self([0; SLOT_BYTES]);

    fn new(key: &RecordKey, stamp: Stamp) -> Option<Self> {
        let (key, stamp) = (key.bytes(), Short::of(&stamp.to_form()));
        let mut slot = Self::EMPTY;
        let (lengths, rest) = slot.0.split_at_mut(LENGTHS_BYTES);
        let (for_key, for_stamp) = rest.get_mut(..key.len() + stamp.len())?.split_at_mut(key.len());
        lengths.copy_from_slice(&[key.len() as u8, stamp.len() as u8]);
        for_key.copy_from_slice(key);
        for_stamp.copy_from_slice(&stamp);
        Some(slot)
    }

    /// The stored stamp, if this is the key's slot.
    fn stamp_of(&self, key: &RecordKey) -> Option<&[u8]> {
        let [key_bytes, stamp_bytes, rest @ ..] = &self.0;
        let (own_key, rest) = rest.split_at(usize::from(*key_bytes));
        (own_key == key.bytes()).then(|| &rest[..usize::from(*stamp_bytes)])
    }
}

#[test]
fn a_hit_is_always_the_last_stamp_and_a_steady_set_of_keys_mostly_hits() {
    use std::collections::BTreeMap;

    use kruh_messages::Rank;
    use kruh_proto::{Epoch, Key, Version};
    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

    let table = "t".parse().unwrap();
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut cache = StampCache::default();
    let mut stored = BTreeMap::new();
    let mut hits = 0;
    for counter in 0..20_000 {
        // The longest keys fit a slot only with a stamp that has no expiry.
        let name = format!("{:0>1$}", rng.random_range(0..50), [1, 10, 45][rng.random_range(0..3)]);
        let key = RecordKey::new(&table, &Key::new(name.as_bytes()).unwrap());
        let old = stored.remove(&key);
        let found = cache.get(key.position(), &key);
        assert!(found.is_none() || found == old, "{name} at {counter}");
        hits += usize::from(found.is_some());

        let epoch = Epoch { generation: 1, round: 1 };
        let rank = Rank { accepted: epoch, version: Version::new(epoch, counter) };
        let expires_ms = rng.random_ratio(1, 10).then_some(u64::MAX);
        let new =
            rng.random_ratio(19, 20).then_some(Stamp { rank, value_bytes: Some(1), expires_ms });
        cache.replace(key.position(), &key, old, new);
        stored.extend(new.map(|stamp| (key, stamp)));
    }
    assert!(hits > 10_000, "{hits}");
}
