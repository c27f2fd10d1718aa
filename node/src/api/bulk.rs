//! Writes to many keys in one request. Each write is atomic, and the whole is not.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures::future::join;
use kruh_messages::Write;
use kruh_proto::{
    Condition, Content, Error, ErrorKind, RecordKey, TableName,
    client::{Answer, Put, Shortcut},
    limits,
    query::{Isolation, Query, QueryKind, Range, Row},
};

use super::joined::{Joined, Stamped, writes_of};
use crate::{
    engine::Engine,
    router::{Routers, Writer},
};

/// So many shards are named in one answer. The client learns of the others from later ones.
const MAX_SHORTCUTS: usize = 256;

/// Returns the keepers of the records that could not be stamped here at once.
pub(crate) async fn put_many(
    routers: &Routers,
    joined: &Joined,
    table: &TableName,
    records: Vec<Put>,
    deadline: Duration,
) -> Result<Vec<Shortcut>, Error> {
    let writes = writes_of(table, records);
    for write in &writes {
        write.content.check_size()?;
    }
    // What a keeper sends on is larger than what came in, and must still fit a frame.
    let bytes: usize =
        writes.iter().map(|write| write.key.bytes().len() + write.content.size()).sum();
    if writes.len() > limits::BULK_RECORDS || bytes > limits::FRAME_BYTES / 2 {
        return Err(Error::new(ErrorKind::TooLarge, "the batch is too large"));
    }
    let Stamped { outcomes, left } = joined.stamp(table, writes, deadline);
    let mut shortcuts = BTreeMap::new();
    for position in left.iter().map(|write| write.key.coarse_position()) {
        if shortcuts.len() < MAX_SHORTCUTS {
            shortcuts.entry(routers.router.group(position)).or_insert(position);
        }
    }
    let (own, mut outcomes) = join(outcomes, routers.writer.write(left, deadline)).await;
    outcomes.extend(own.into_iter().flatten());
    Error::of_batch(&outcomes)?;
    Ok(shortcuts.into_values().filter_map(|position| routers.router.shortcut(position)).collect())
}

/// Unless `even_if_changed`, a key is deleted only at the version that the scan found, so a late or repeated request
/// does nothing that an earlier one could not have done. With no prefix, the table itself ends.
pub(crate) async fn delete_prefix(
    engine: &Engine,
    writer: &Writer,
    table: TableName,
    prefix: Bytes,
    cursor: Option<Bytes>,
    even_if_changed: bool,
    deadline: Duration,
) -> Result<Answer, Error> {
    let is_drop = prefix.is_empty();
    let range =
        Range { prefix: Some(prefix).filter(|prefix| !prefix.is_empty()), ..Range::default() };
    let query = Query {
        table,
        filter: None,
        allow_partial: false,
        isolation: Isolation::Current,
        kind: QueryKind::Range(range),
    };
    let page = engine.records_page(&query, cursor, deadline).await?.unpack()?;
    let delete = |row: Row| {
        let key = RecordKey::new(&query.table, &row.place.key.try_into()?);
        let condition = (!even_if_changed).then_some(Condition::Version(row.version));
        Ok(Write { condition, ..Write::new(key, Content::Tombstone) })
    };
    let deletes = page.rows.into_iter().map(delete).collect::<Result<_, Error>>()?;
    let mut outcomes = writer.write(deletes, deadline).await;
    outcomes.retain(
        |outcome| !matches!(outcome, Err(error) if error.kind() == ErrorKind::ConditionFailed),
    );
    Error::of_batch(&outcomes)?;
    if is_drop && page.cursor.is_none() {
        engine.forget_table(&query.table, deadline).await.map_err(Error::outcome_unknown)?;
    }
    Ok(Answer::Deleted { keys: outcomes.len() as u64, cursor: page.cursor })
}
