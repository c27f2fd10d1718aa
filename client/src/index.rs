//! Creating, dropping and listing indexes.

use std::time::Duration;

use kruh_proto::client::{Answer, IndexOperation, Operation};
use kruh_types::text::format_duration;
use tokio::time::{Instant, sleep};

use crate::{
    Client, Error, IndexStatus, Table,
    session::{Session, unexpected_answer},
};

/// A small index is ready at once, and a large one is not worth asking about often.
const MIN_POLL_PAUSE: Duration = Duration::from_millis(10);
const MAX_POLL_PAUSE: Duration = Duration::from_millis(250);

impl Client {
    /// The indexes of all tables, in the order in which they were created.
    pub async fn indexes(&self) -> Result<Vec<IndexStatus>, Error> {
        ask(&self.session, IndexOperation::List).await
    }
}

impl Table {
    /// Indexes a column, `_key` or `_value`, and returns when queries use the index. `progress` is
    /// told how far it is meanwhile. If there is such an index already, it only waits for that.
    ///
    /// Once begun, the index is built even if this call fails or is dropped.
    pub async fn create_index(
        &self,
        column: &str,
        progress: impl FnMut(&IndexStatus),
    ) -> Result<IndexStatus, Error> {
        self.build_index(column, false, progress).await
    }

    /// Like [`Self::create_index`], which refuses a column that none of the table's rows has.
    pub async fn force_create_index(
        &self,
        column: &str,
        progress: impl FnMut(&IndexStatus),
    ) -> Result<IndexStatus, Error> {
        self.build_index(column, true, progress).await
    }

    /// Removes the index on a column. Its space is freed in the background.
    pub async fn drop_index(&self, column: &str) -> Result<(), Error> {
        let operation =
            IndexOperation::Drop { table: self.name.clone(), column: column.to_owned() };
        ask(&self.session, operation).await.map(drop)
    }

    /// This table's indexes, in the order in which they were created.
    pub async fn indexes(&self) -> Result<Vec<IndexStatus>, Error> {
        let mut indexes = ask(&self.session, IndexOperation::List).await?;
        let name = self.name.to_string();
        indexes.retain(|index| index.table == name);
        Ok(indexes)
    }

    async fn build_index(
        &self,
        column: &str,
        force: bool,
        mut progress: impl FnMut(&IndexStatus),
    ) -> Result<IndexStatus, Error> {
        let operation =
            IndexOperation::Create { table: self.name.clone(), column: column.to_owned(), force };
        let mut previous = Vec::new();
        let mut last_progress = Instant::now();
        let began = Instant::now();
        let table = self.name.to_string();
        let mut all = ask(&self.session, operation).await?;
        loop {
            let is_wanted = |index: &&IndexStatus| {
                index.table == table && index.column.eq_ignore_ascii_case(column)
            };
            let Some(index) = all.iter().find(is_wanted).cloned() else {
                return Err(Error::unavailable("the index was dropped while it was being built"));
            };
            if index.is_ready() {
                return Ok(index);
            }
            progress(&index);
            // Nodes build one index at a time, so the progress of any counts.
            if all != previous {
                previous = all;
                last_progress = Instant::now();
            } else if last_progress.elapsed() > self.session.timeout {
                return Err(Error::unavailable(format!(
                    "no progress for {}, with {:.0}% of the index built. The cluster keeps trying, \
                     and its status shows what is wrong",
                    format_duration(self.session.timeout),
                    100.0 * index.progress
                )));
            }
            // So the wait ends at most a sixteenth later than the work.
            sleep((began.elapsed() / 16).clamp(MIN_POLL_PAUSE, MAX_POLL_PAUSE)).await;
            all = ask(&self.session, IndexOperation::List).await.map_err(|error| {
                Error::new(
                    error.kind(),
                    format!("{error}. The index is begun, and the cluster will finish it"),
                )
            })?;
        }
    }
}

async fn ask(session: &Session, operation: IndexOperation) -> Result<Vec<IndexStatus>, Error> {
    match session.request(Operation::Index(operation), None).await? {
        Answer::Indexes(indexes) => Ok(indexes.0),
        _ => Err(unexpected_answer()),
    }
}
