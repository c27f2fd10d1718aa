//! Reads the records of many keys from a snapshot, one message's worth at a time.

use std::io;

use kruh_messages::{Rank, Record};
use kruh_proto::{Content, RecordKey, Version, limits};

use crate::{platform::Env, replication::leader::Term, storage::Snapshot};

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

    /// The next records, as the keeper of `term` has them accepted again. An absent one becomes a
    /// tombstone of version zero, which cannot outrank a write that is in flight.
    pub async fn next_accepted_in(
        &mut self,
        term: &Term,
    ) -> io::Result<Option<Vec<(RecordKey, Record)>>> {
        let Some(batch) = self.next(&term.env).await? else { return Ok(None) };
        let rank = Rank { accepted: term.epoch(), version: Version::ZERO };
        let mut records = Vec::with_capacity(batch.len());
        for (key, record) in batch {
            let absent = Record { rank, content: Content::Tombstone, expires_ms: None };
            records.push((key, record.unwrap_or(absent).accepted_in(term.epoch())));
        }
        Ok(Some(records))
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
