//! The watcher's side of a watch, without any I/O.
//!
//! The follower remembers the version of each key that it has passed on. That is how it drops what
//! comes twice, and how it finds the deletes whose tombstones were purged while it was away.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cursor, Entry, Poll, State, Topic, Update};
use crate::{Key, Live, Prefix, RecordKey, Version};

/// What remembering a key is taken to cost besides its bytes.
const KEY_OVERHEAD_BYTES: usize = 128;

/// The leading bits of a key's position and then the key, so that keys sort in ring order.
type PlacedKey = (u64, Box<[u8]>);

#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    Put(Key, Live),
    Delete(Key, Version),
}

impl Change {
    pub fn key(&self) -> &Key {
        let (Self::Put(key, _) | Self::Delete(key, _)) = self;
        key
    }
}

#[derive(Debug)]
pub struct Follower {
    poll: Poll,
    live: BTreeMap<PlacedKey, Version>,
    /// The deletes that are ahead of their cursor, and so may come again.
    deleted: BTreeMap<PlacedKey, Version>,
    bytes: usize,
}

impl Follower {
    pub fn new(watch: u64, topic: Topic) -> Self {
        let start = Cursor {
            part: Prefix::RING,
            known: None,
            listing: None,
            wants_values: false,
            is_behind: true,
        };
        let poll = Poll { watch, topic, cursors: vec![start] };
        Self { poll, live: BTreeMap::new(), deleted: BTreeMap::new(), bytes: 0 }
    }

    pub fn poll(&self) -> Poll {
        self.poll.clone()
    }

    /// Whether the follower has passed on all the records that there were when it began.
    pub fn has_caught_up(&self) -> bool {
        self.poll.cursors.iter().all(|cursor| cursor.known.is_some())
    }

    /// About how much memory the follower holds.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes the answer to the last poll, and gives what is new in it, by key.
    pub fn take(&mut self, updates: Vec<Update>) -> Vec<Change> {
        let mut changes = Vec::new();
        for update in updates {
            let Some(cursor) = self.poll.cursor(update.next.part) else { continue };
            // A write that was in doubt can be chosen late, with its old version.
            if update.entries.iter().any(|entry| self.lacks_value(entry)) {
                self.move_to(Cursor { wants_values: true, is_behind: true, ..cursor });
            } else {
                self.apply(update, &mut changes);
            }
        }
        changes.sort_by(|left, right| left.key().cmp(right.key()));
        changes
    }

    fn lacks_value(&self, entry: &Entry) -> bool {
        entry.state == State::Known
            && self.live.get(&self.place(&entry.key)) != Some(&entry.version)
    }

    fn apply(&mut self, Update { next, listed, entries }: Update, changes: &mut Vec<Change>) {
        let mut named = BTreeSet::new();
        for Entry { key, version, state } in entries {
            let placed = self.place(&key);
            named.insert(placed.clone());
            match state {
                State::Known => {}
                State::Deleted => {
                    self.forget(&placed);
                    if self.deleted.insert(placed, version) != Some(version) {
                        changes.push(Change::Delete(key, version));
                    }
                }
                State::Value { value, expires_ms } => {
                    let bytes = KEY_OVERHEAD_BYTES + placed.1.len();
                    let before = self.live.insert(placed, version);
                    if before.is_none() {
                        self.bytes += bytes;
                    }
                    if before != Some(version) {
                        changes.push(Change::Put(key, Live { version, value, expires_ms }));
                    }
                }
            }
        }
        if let Some((first, last)) = listed {
            // A key that the listing does not name has been deleted.
            let unnamed = within(&self.live, first, last).filter(|(key, _)| !named.contains(key));
            for (placed, version) in unnamed.map(owned).collect::<Vec<_>>() {
                self.forget(&placed);
                // The delete's own version is gone, but was at least the next one.
                let (epoch, counter) = version.parts();
                let version = Version::new(epoch, counter.saturating_add(1));
                if let Ok(key) = Key::new(&placed.1) {
                    changes.push(Change::Delete(key, version));
                }
            }
        }
        let span = next.part.span();
        let passed = within(&self.deleted, *span.start(), *span.end())
            .filter(|(_, version)| Some(**version) <= next.known);
        for (placed, _) in passed.map(owned).collect::<Vec<_>>() {
            self.deleted.remove(&placed);
        }
        self.move_to(next);
    }

    fn forget(&mut self, placed: &PlacedKey) {
        if self.live.remove(placed).is_some() {
            self.bytes -= KEY_OVERHEAD_BYTES + placed.1.len();
        }
    }

    /// Puts `next` in place. If it covers only a piece of a part, the rest keeps the old cursor.
    fn move_to(&mut self, next: Cursor) {
        let cursors = &mut self.poll.cursors;
        let start = |cursor: &Cursor| *cursor.part.span().start();
        let at = cursors.partition_point(|cursor| start(cursor) <= start(&next)) - 1;
        let old = cursors[at];
        let rest = old.part.without(&[next.part]).into_iter().map(|part| Cursor { part, ..old });
        let mut pieces: Vec<_> = rest.chain([next]).collect();
        pieces.sort_by_key(start);
        cursors.splice(at..=at, pieces);
    }

    fn place(&self, key: &Key) -> PlacedKey {
        let position = RecordKey::position_in(&self.poll.topic.table, key);
        (position.top(), key.bytes()[..].into())
    }
}

fn within(
    keys: &BTreeMap<PlacedKey, Version>,
    first: u64,
    last: u64,
) -> impl Iterator<Item = (&PlacedKey, &Version)> {
    keys.range((first, Box::default())..).take_while(move |((position, _), _)| *position <= last)
}

fn owned((placed, version): (&PlacedKey, &Version)) -> (PlacedKey, Version) {
    (placed.clone(), *version)
}
