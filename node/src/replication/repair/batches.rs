//! Reads the records of many keys from a snapshot, one message's worth at a time.

use std::io;

use kruh_messages::Record;
use kruh_proto::{RecordKey, limits};

use crate::{platform::Env, storage::Snapshot};

pub(crate) struct Batches {
    snapshot: Snapshot,
    keys: std::vec::IntoIter<RecordKey>,
}

impl Batches {
    pub fn new(snapshot: &Snapshot, keys: Vec<RecordKey>) -> Self {
        Self { snapshot: snapshot.clone(), keys: keys.into_iter() }
    }

    pub async fn next(
        &mut self,
        env: &Env,
    ) -> io::Result<Option<Vec<(RecordKey, Option<Record>)>>> {
        if self.keys.len() == 0 {
            return Ok(None);
        }
        let snapshot = self.snapshot.clone();
        let mut keys = std::mem::take(&mut self.keys);
        let (batch, left) = env.blocking(move || (read_batch(&snapshot, &mut keys), keys)).await;
        self.keys = left;
        batch.map(Some)
    }
}

/// The records of as many of the first `keys` as fit one batch.
fn read_batch(
    snapshot: &Snapshot,
    keys: &mut impl Iterator<Item = RecordKey>,
) -> io::Result<Vec<(RecordKey, Option<Record>)>> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    while bytes < limits::BATCH_BYTES
        && batch.len() < limits::BATCH_RECORDS
        && let Some(key) = keys.next()
    {
        let record = snapshot.record(&key)?;
        bytes += key.bytes().len() + record.as_ref().map_or(0, |record| record.content.size());
        batch.push((key, record));
    }
    Ok(batch)
}
