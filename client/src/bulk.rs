//! Writes to many keys. Each is atomic, and the whole is not.

use std::time::Duration;

use kruh_proto::{
    Content, Expiry, Key,
    client::{Answer, Operation},
    codec::SharedBuffer,
    limits,
};
use tokio::time::{Instant, sleep};

use crate::{
    Bytes, Error, ErrorKind, Table,
    put_batch::{put_batch, put_bytes},
    session::unexpected_answer,
};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// So many of the largest batches still fit the bytes that a client may have in flight.
const MAX_PARALLEL_BATCHES: usize = 4;
/// The keys of many puts share allocations of this size.
const KEY_BUFFER_BYTES: usize = 4 << 10;

impl Table {
    /// Puts many records, much faster than one by one. Each is atomic, but the whole is not: after
    /// [`ErrorKind::OutcomeUnknown`], any of them may have been written.
    pub async fn put_many<K, V>(
        &self,
        records: impl IntoIterator<Item = (K, V)>,
    ) -> Result<(), Error>
    where
        K: AsRef<[u8]>,
        V: Into<Bytes>,
    {
        let mut keys = SharedBuffer::with_capacity(KEY_BUFFER_BYTES);
        let checked = |(key, value): (K, V)| {
            Ok((keys.copy(key.as_ref()).try_into()?, value.into(), self.expiry))
        };
        let records = records.into_iter().map(checked).collect::<Result<_, Error>>()?;
        self.put_each(records).await
    }

    /// For Kruh's own CLI: like [`Self::put_many`], with an expiry for each record.
    #[doc(hidden)]
    pub async fn put_each(&self, records: Vec<(Key, Bytes, Option<Expiry>)>) -> Result<(), Error> {
        self.check_has_no_id()?;
        for (_, value, _) in &records {
            Content::check_value(value)?;
        }
        let mut unsent = records.into_iter().peekable();
        let mut has_begun = false;
        while unsent.peek().is_some() {
            // Each keeper gets about a full batch, so that rows share the edits of their indexes' leaves.
            let keepers = self.session.keeper_cache.open_links().clamp(1, MAX_PARALLEL_BATCHES);
            let batch_records = self.session.batch_sizer.next_records(keepers, unsent.len());
            let batches = limits::batches_of(batch_records, &mut unsent, put_bytes);
            let records = batches.take(keepers).flatten().collect();
            let outcome = put_batch(&self.session, &self.name, records).await;
            outcome.map_err(|error| if has_begun { error.after_some_writes() } else { error })?;
            has_begun = true;
        }
        Ok(())
    }

    /// For Kruh's own CLI: makes the table exist, even with no rows.
    #[doc(hidden)]
    pub async fn mark(&self) -> Result<(), Error> {
        self.session.request(Operation::MarkTable(self.name.clone()), None).await.map(drop)
    }

    /// Deletes the keys that start with `prefix`, or all keys if that is empty, and tells how many.
    /// `progress` is told the count so far.
    ///
    /// A key that is written meanwhile may stay. After [`ErrorKind::OutcomeUnknown`] some keys may
    /// be gone, and calling it again does the rest.
    pub async fn delete_prefix(
        &self,
        prefix: impl AsRef<[u8]>,
        mut progress: impl FnMut(u64),
    ) -> Result<u64, Error> {
        self.check_has_no_id()?;
        let prefix = Bytes::copy_from_slice(prefix.as_ref());
        let mut deleted = 0;
        let mut cursor = None;
        let mut last_progress = Instant::now();
        let mut has_begun = false;
        loop {
            let operation = Operation::DeletePrefix {
                table: self.name.clone(),
                prefix: prefix.clone(),
                cursor: cursor.clone(),
                even_if_changed: false,
            };
            match self.session.request(operation, None).await {
                Ok(Answer::Deleted { keys, cursor: None }) => return Ok(deleted + keys),
                Ok(Answer::Deleted { keys, cursor: next }) => {
                    deleted += keys;
                    cursor = next;
                    last_progress = Instant::now();
                    progress(deleted);
                }
                Ok(_) => return Err(Error::outcome_unknown(unexpected_answer())),
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                    if last_progress.elapsed() >= self.session.timeout {
                        return Err(error);
                    }
                    sleep(RETRY_PAUSE).await;
                }
                Err(error) => return Err(after_partial_removal(has_begun, error)),
            }
            has_begun = true;
        }
    }

    /// Removes the table's indexes and then its records, as [`Self::delete_prefix`] does.
    pub async fn drop_table(&self, progress: impl FnMut(u64)) -> Result<u64, Error> {
        self.check_has_no_id()?;
        let indexes = self.indexes().await?;
        let mut has_begun = false;
        for index in indexes {
            self.drop_index(&index.column)
                .await
                .map_err(|error| after_partial_removal(has_begun, error))?;
            has_begun = true;
        }
        self.delete_prefix("", progress)
            .await
            .map_err(|error| after_partial_removal(has_begun, error))
    }

    fn check_has_no_id(&self) -> Result<(), Error> {
        if self.id.is_some() {
            return Err(Error::invalid(
                "a write to many keys takes no idempotency key; a transaction does",
            ));
        }
        Ok(())
    }
}

/// Once something has been removed, no error may say that nothing was.
fn after_partial_removal(has_begun: bool, error: Error) -> Error {
    if has_begun && error.kind() != ErrorKind::OutcomeUnknown {
        Error::new(ErrorKind::OutcomeUnknown, format!("only a part was removed: {error}"))
    } else {
        error
    }
}
