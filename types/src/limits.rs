//! The limits that users and peers are held to.

use crate::{Error, ErrorKind};

/// Bytes in a key.
pub const KEY_BYTES: usize = 1024;
/// Bytes in a value.
pub const VALUE_BYTES: usize = 4 << 20;
/// Steps in a transaction.
pub const TXN_STEPS: usize = 10_000;
/// Bytes in a transaction's keys and values. The values that its steps read have as many again.
pub const TXN_BYTES: usize = 16 << 20;
/// Bytes in a transaction's JSON text, which leaves room for base64 and escapes.
pub const TXN_JSON_BYTES: usize = 2 * TXN_BYTES;
/// Steps in a transaction that check a prefix. Each takes a pass at every keeper.
pub const TXN_PREFIXES: usize = 16;
/// Bytes in an idempotency key.
pub const REQUEST_ID_BYTES: usize = 256;
/// Bytes in one of Kruh's own records. The largest has the answers of some transactions.
pub const OWN_RECORD_BYTES: usize = 24 << 20;
/// Characters in the name of a table or zone.
pub const NAME_CHARS: usize = 64;
/// Bytes in one SQL statement or expression.
pub const SQL_BYTES: usize = 64 << 10;
/// Levels of nesting in one SQL expression.
pub const SQL_DEPTH: usize = 64;
/// Different columns in the filter or the order of a range or top-k query.
pub const SQL_COLUMNS: usize = 256;
/// The parameters of a statement, and the bytes of their values.
pub const SQL_PARAMETERS: usize = 10_000;
pub const SQL_PARAMETER_BYTES: usize = 8 << 20;
/// The rounds of a recursive table of `WITH`, and its rows.
pub const RECURSION_ROUNDS: usize = 1_000_000;
pub const RECURSION_ROWS: usize = 10_000_000;
/// Columns in a statement's answer, and also the terms, aggregates and columns that the statement
/// uses.
pub const SELECT_COLUMNS: usize = 2000;
/// Tables in a statement.
pub const SELECT_TABLES: usize = 64;
/// Bytes in one row of a statement's answer or on the way there, with what it is sorted by.
pub const SELECT_ROW_BYTES: usize = 20 << 20;
/// The most memory that a statement may hold at any one node.
pub const SELECT_MEMORY_BYTES: usize = 256 << 20;
/// Bytes of text that the expressions of a query may look at in one row. Text counts each time that
/// it is looked at.
pub const SQL_ROW_BYTES: usize = 256 << 20;
/// The `k` of a top-k query.
pub const TOP_K: u32 = 100_000;
/// Members of a shard. Placement chooses among 16 nodes, so this leaves it a choice.
pub const REPLICAS: u8 = 9;
/// The last moment of the year 9999. Nothing expires later, since dates end there.
pub const LATEST_UNIX_MS: u64 = 253_402_300_799_999;

/// A batch or page is closed once it has this many bytes, so it can exceed them by one record.
pub const BATCH_BYTES: usize = 4 << 20;
/// Records in a batch or page.
pub const BATCH_RECORDS: usize = 8192;
/// Records in one request of a bulk write. The more there are, the more share each write of an index's leaf.
pub const BULK_RECORDS: usize = 20_480;
/// Keys in a request that has no values. This many of the longest fit a frame.
pub const KEYS_IN_REQUEST: usize = 4096;
/// Tables in one page of their list.
pub const TABLES_IN_PAGE: usize = 4096;
/// Bytes in a frame. A full page may end with a largest value, which is also the page's sort
/// value and its cursor.
pub const FRAME_BYTES: usize = 32 << 20;
/// Frames up to this size have a lane of their own, where no large one delays them.
pub const SMALL_FRAME_BYTES: usize = 32 << 10;
/// Elements in any list of a message, so that a small frame cannot decode into a huge one.
pub const LIST_ELEMENTS: usize = 1 << 18;

/// The gets or puts that a client may join into one request.
pub const JOINED_REQUESTS: usize = 128;

/// The error for a value of more than [`VALUE_BYTES`].
pub fn value_too_large() -> Error {
    Error::new(ErrorKind::TooLarge, format!("a value has at most {} MiB", VALUE_BYTES >> 20))
}

/// Refuses more than [`SQL_PARAMETERS`] or [`SQL_PARAMETER_BYTES`].
pub fn check_parameters(count: usize, bytes: usize) -> Result<(), Error> {
    if count > SQL_PARAMETERS || bytes > SQL_PARAMETER_BYTES {
        let most = SQL_PARAMETER_BYTES >> 20;
        return Err(Error::invalid(format!(
            "a statement has at most {SQL_PARAMETERS} parameters, with {most} MiB in all"
        )));
    }
    Ok(())
}

/// The error for SQL of more than [`SQL_BYTES`].
pub fn sql_too_long() -> Error {
    Error::invalid(format!("SQL has at most {} KiB", SQL_BYTES >> 10))
}

pub fn check_sql_length(sql: &[u8]) -> Result<(), Error> {
    if sql.len() > SQL_BYTES { Err(sql_too_long()) } else { Ok(()) }
}

/// Cuts `items` into consecutive batches within [`BATCH_BYTES`] and [`BATCH_RECORDS`].
pub fn batches<T>(
    items: impl IntoIterator<Item = T>,
    size: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    batches_of(BATCH_RECORDS, items, size)
}

/// [`batches`] of up to `max_records`.
pub fn batches_of<T>(
    max_records: usize,
    items: impl IntoIterator<Item = T>,
    size: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter();
    std::iter::from_fn(move || {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while bytes < BATCH_BYTES && batch.len() < max_records {
            let Some(item) = items.next() else { break };
            bytes += size(&item);
            batch.push(item);
        }
        (!batch.is_empty()).then_some(batch)
    })
}
