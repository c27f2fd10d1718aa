//! Copies of hot keys, as in CAN (Ratnasamy and others, "A scalable content-addressable network",
//! 2001), at a node that passes reads on and has no replica. A current read still asks the keeper,
//! but gets no value back while the version is the same. A stale read is answered from a copy that
//! is recent enough.

use std::{collections::BTreeMap, time::Duration};

use kruh_proto::{Live, RecordKey};
use parking_lot::Mutex;

/// How much older than its source a stale read from a copy can be.
const FRESH: Duration = Duration::from_secs(1);
/// A key is hot if it is read again in the same period or the next. A period ends only at a read,
/// since there is no timer.
const PERIOD: Duration = Duration::from_secs(5);
const ENTRY_OVERHEAD_BYTES: usize = 200;

pub(crate) struct HotKeys {
    max_bytes: usize,
    periods: Mutex<Periods>,
}

/// The keys that were read in this period and in the last. A period also ends when it has used half
/// the cache.
#[derive(Default)]
struct Periods {
    current: Period,
    last: Period,
    started: Duration,
}

#[derive(Default)]
struct Period {
    /// A key that has been read only once has no copy yet.
    keys: BTreeMap<RecordKey, Option<HotCopy>>,
    bytes: usize,
}

#[derive(Clone)]
pub(crate) struct HotCopy {
    pub record: Live,
    /// When the read that gave or confirmed the copy began.
    as_of: Duration,
}

impl HotCopy {
    pub fn is_fresh(&self, now: Duration) -> bool {
        now.saturating_sub(self.as_of) < FRESH
    }
}

impl HotKeys {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, periods: Mutex::default() }
    }

    pub fn get(&self, key: &RecordKey) -> Option<HotCopy> {
        let periods = self.periods.lock();
        periods.current.keys.get(key).or_else(|| periods.last.keys.get(key))?.clone()
    }

    /// Notes the answer to a read that began at `as_of`.
    pub fn note(&self, key: &RecordKey, found: &Option<Live>, as_of: Duration) {
        let mut periods = self.periods.lock();
        let is_hot = periods.remove(key);
        let copy = match found {
            Some(record) if is_hot => Some(HotCopy { record: record.clone(), as_of }),
            _ => None,
        };
        let bytes = size(key, &copy);
        let room = self.max_bytes / 2;
        if bytes > room {
            return;
        }
        if periods.current.bytes + bytes > room || as_of > periods.started + PERIOD {
            let last = std::mem::take(&mut periods.current);
            periods.last = last;
            periods.started = as_of;
        }
        periods.current.bytes += bytes;
        periods.current.keys.insert(key.clone(), copy);
    }

    /// A write has passed through this node, so the copy is most likely out of date.
    pub fn forget(&self, key: &RecordKey) {
        self.periods.lock().remove(key);
    }
}

impl Periods {
    fn remove(&mut self, key: &RecordKey) -> bool {
        for period in [&mut self.current, &mut self.last] {
            if let Some(copy) = period.keys.remove(key) {
                period.bytes -= size(key, &copy);
                return true;
            }
        }
        false
    }
}

fn size(key: &RecordKey, copy: &Option<HotCopy>) -> usize {
    ENTRY_OVERHEAD_BYTES
        + key.bytes().len()
        + copy.as_ref().map_or(0, |copy| copy.record.value.len())
}

#[test]
fn a_key_is_copied_at_its_second_read_and_makes_room_when_it_cools() {
    use bytes::Bytes;
    use kruh_proto::Version;

    let found =
        Some(Live { version: Version::ZERO, value: vec![0; 4000].into(), expires_ms: None });
    let copies = HotKeys::new(30_000);
    let key = |number: u8| RecordKey::try_from(Bytes::from(vec![b't', 0, number])).unwrap();
    let read = |number| copies.note(&key(number), &found, Duration::ZERO);
    read(0);
    assert!(copies.get(&key(0)).is_none());
    for number in 1..100 {
        read(0);
        read(number);
        read(number);
        let Periods { current, last, .. } = &*copies.periods.lock();
        assert!(current.bytes + last.bytes <= 30_000);
    }
    assert_eq!([0, 1, 99].map(|number| copies.get(&key(number)).is_some()), [true, false, true]);
    copies.note(&key(0), &None, Duration::ZERO);
    assert!(copies.get(&key(0)).is_none());
}
