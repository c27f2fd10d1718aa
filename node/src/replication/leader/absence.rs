//! Tells whether a key that has no value has had one meanwhile. Its tombstone shows that until it is purged, and
//! then the keeper assumes the latest delete that it may have forgotten.

use std::collections::BTreeMap;

use kruh_proto::{Content, Epoch, RecordKey, Version, client::Absence};
use parking_lot::Mutex;

use super::Keeper;
use crate::platform::Failure;

/// Bounds the versions of the tombstones that have been purged from a shard.
pub(crate) struct PurgeHorizon {
    /// Earlier keepers may have purged any delete of theirs.
    term_start: Version,
    /// The latest purged delete in each of 256 groups of keys, so that few keys pay for another's.
    latest: Mutex<BTreeMap<u8, Version>>,
}

impl PurgeHorizon {
    pub(super) fn new(epoch: Epoch) -> Self {
        Self { term_start: Version::new(epoch, 0), latest: Mutex::default() }
    }

    /// No purged delete of the key has had a later version.
    pub fn of(&self, key: &RecordKey) -> Version {
        self.latest.lock().get(&group(key)).copied().unwrap_or(self.term_start)
    }

    /// Must be called before the tombstone is dropped.
    pub fn raise(&self, key: &RecordKey, tombstone: Version) {
        let mut latest = self.latest.lock();
        let latest = latest.entry(group(key)).or_insert(self.term_start);
        *latest = tombstone.max(*latest);
    }
}

/// A shard's keys share their leading bits, so the trailing ones are taken.
fn group(key: &RecordKey) -> u8 {
    key.coarse_position().top() as u8
}

/// `None` if the key has a value. This is as current as a read.
pub(crate) async fn absence(keeper: &Keeper, key: RecordKey) -> Result<Option<Absence>, Failure> {
    if let Some(draft) = keeper.drafts.get(&key) {
        keeper.pass(vec![draft.gate]).await?;
    }
    let latest = keeper.latest([&key])?;
    let horizon = keeper.purge_horizon.of(&key);
    let until = keeper.next_version();
    keeper.confirm().await?;
    let since = match keeper.term.env.blocking(move || latest.record(&key)).await? {
        Some(record) if record.content != Content::Tombstone => return Ok(None),
        Some(tombstone) => tombstone.rank.version,
        None => horizon,
    };
    Ok(Some(Absence { since, until }))
}
