//! Writes to many keys in one request. Each write is atomic, and the whole is not.

use std::time::Duration;

use bytes::Bytes;
use kruh_messages::Write;
use kruh_proto::{
    Condition, Content, Error, ErrorKind, Expiry, Key, RecordKey, TableName, Version,
    client::Answer,
    limits,
    query::{Isolation, Query, QueryKind, Range, Row},
};

use crate::{engine::Engine, router::Writer};

pub(crate) async fn put_many(
    writer: &Writer,
    table: &TableName,
    records: Vec<(Key, Bytes, Option<Expiry>)>,
    deadline: Duration,
) -> Result<(), Error> {
    let put = |(key, value, expiry)| Write {
        expiry,
        ..Write::new(RecordKey::new(table, &key), Content::Value(value))
    };
    let writes: Vec<_> = records.into_iter().map(put).collect();
    for write in &writes {
        write.content.check_size()?;
    }
    // What a keeper sends on is larger than what came in, and must still fit a frame.
    let bytes: usize =
        writes.iter().map(|write| write.key.bytes().len() + write.content.size()).sum();
    if writes.len() > limits::BATCH_RECORDS || bytes > limits::FRAME_BYTES / 2 {
        return Err(Error::new(ErrorKind::TooLarge, "the batch is too large"));
    }
    batch_outcome(&writer.write(writes, deadline).await)
}

/// A key is deleted only at the version that the scan found, so a late or repeated request
/// does nothing that an earlier one could not have done.
pub(crate) async fn delete_prefix(
    engine: &Engine,
    writer: &Writer,
    table: TableName,
    prefix: Bytes,
    cursor: Option<Bytes>,
    deadline: Duration,
) -> Result<Answer, Error> {
    let range =
        Range { prefix: Some(prefix).filter(|prefix| !prefix.is_empty()), ..Range::default() };
    let query = Query {
        table,
        filter: None,
        allow_partial: false,
        isolation: Isolation::Current,
        kind: QueryKind::Range(range),
    };
    let page = engine.records_page(&query, cursor, deadline).await?;
    let delete = |row: Row| {
        let key = RecordKey::new(&query.table, &row.place.key.try_into()?);
        Ok(Write::new(key, Content::Tombstone).only_if(Condition::Version(row.version)))
    };
    let deletes = page.rows.into_iter().map(delete).collect::<Result<_, Error>>()?;
    let mut outcomes = writer.write(deletes, deadline).await;
    outcomes.retain(
        |outcome| !matches!(outcome, Err(error) if error.kind() == ErrorKind::ConditionFailed),
    );
    batch_outcome(&outcomes)?;
    Ok(Answer::Deleted { keys: outcomes.len() as u64, cursor: page.cursor })
}

/// A batch that was written only in part has an unknown outcome.
fn batch_outcome(outcomes: &[Result<Version, Error>]) -> Result<(), Error> {
    let errors = || outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    if let Some(in_doubt) = errors().find(|error| error.kind() == ErrorKind::OutcomeUnknown) {
        return Err(in_doubt.clone());
    }
    let Some(error) = errors().next() else { return Ok(()) };
    if outcomes.iter().all(Result::is_err) {
        return Err(error.clone());
    }
    Err(Error::new(ErrorKind::OutcomeUnknown, format!("only some records were written: {error}")))
}
