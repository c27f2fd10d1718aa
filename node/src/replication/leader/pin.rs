//! How a keeper reads its disk before it stamps, though the read may wait and other writes go on.

use std::{collections::BTreeMap, io, sync::Arc};

use kruh_messages::{Record, Stamp, Write};
use kruh_proto::{RecordKey, Version};

use super::Keeper;
use crate::{platform::Failure, storage::Snapshot};

/// While some keys are pinned, the keeper remembers their latest writes. So each key's current record is
/// the one that [`KeyPin::written`] gives, or else the one in the snapshot.
pub(crate) struct KeyPin {
    pub snapshot: Snapshot,
    pub(super) keeper: Arc<Keeper>,
    pub(super) keys: Arc<[RecordKey]>,
}

impl KeyPin {
    /// The key's latest record, if the snapshot may lack it. That may not be chosen yet.
    pub fn written(&self, key: &RecordKey) -> Option<Record> {
        self.keeper.issued(key)
    }

    /// What `read` makes of each key in the snapshot.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl Fn(&Snapshot, &RecordKey) -> io::Result<T> + Send + 'static,
    ) -> io::Result<BTreeMap<RecordKey, T>> {
        let keys = self.keys.clone();
        let read_all = move |snapshot: &Snapshot| {
            keys.iter().map(|key| Ok((key.clone(), read(snapshot, key)?))).collect()
        };
        self.keeper.term.acceptor.reads.run(&self.snapshot, read_all).await
    }
}

impl Drop for KeyPin {
    fn drop(&mut self) {
        self.keeper.unpin(&self.keys);
    }
}

/// The stored versions that the conditions of some writes are about. The default is for writes that
/// have no condition.
#[derive(Default)]
pub(crate) struct Versions {
    pub(super) stored: BTreeMap<RecordKey, Option<Version>>,
    _pin: Option<KeyPin>,
}

impl Versions {
    pub async fn read(keeper: &Arc<Keeper>, writes: &[Write]) -> Result<Self, Failure> {
        let conditional = writes.iter().filter(|write| write.condition.is_some());
        let keys: Vec<_> = conditional.map(|write| write.key.clone()).collect();
        if keys.is_empty() {
            return Ok(Self::default());
        }
        let pin = keeper.pin(keys)?;
        let stored = Box::pin(
            pin.read(|snapshot, key| Ok(snapshot.stamp(key)?.and_then(Stamp::live_version))),
        )
        .await?;
        Ok(Self { stored, _pin: Some(pin) })
    }
}
