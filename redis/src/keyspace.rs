//! Databases as tables, and the commands that concern a whole one.

use bytes::Bytes;
use kruh_proto::{
    Error, Key, TableName,
    client::{Answer, KeyPage, Operation},
    limits,
    query::{Isolation, Query, QueryKind, Range, Row},
    report::TableSize,
    select,
};

use crate::{
    commands::{integer, is, type_name},
    draft::{Access, Draft, MAX_BYTES, Needs},
    glob::Glob,
    misfit,
    reply::{Fault, Outcome, REPLY_BYTES, Reply},
};

const DEFAULT_COUNT: i64 = 10;
/// A step that passes over a whole table may take so many times as long as a command.
const PATIENCE: u32 = 4;

pub(crate) fn table_of_database(number: u32) -> TableName {
    let name = if number == 0 { "default".to_owned() } else { format!("db{number}") };
    name.try_into().expect("it has only letters and digits")
}

/// The table that `SELECT` means by a number or a name.
pub(crate) fn table_named(name: &[u8]) -> Result<TableName, Fault> {
    match integer(name).map(u32::try_from) {
        Ok(Ok(number)) => Ok(table_of_database(number)),
        Ok(Err(_)) => Err(Fault::new("DB index is out of range")),
        // Whoever writes `01` means a number.
        Err(fault) if name.iter().all(u8::is_ascii_digit) => Err(fault),
        Err(_) => Ok(String::from_utf8_lossy(name).parse::<TableName>()?),
    }
}

pub(crate) async fn ask_patiently(access: &Access, operation: Operation) -> Result<Answer, Error> {
    access.backend.ask(operation, access.server.timeout.saturating_mul(PATIENCE)).await
}

/// The records under a prefix, from one snapshot.
pub(crate) struct Pages {
    access: Access,
    query: Query,
    /// `None` after the last page.
    cursor: Option<Option<Bytes>>,
    session: Option<select::Cursor>,
}

impl Pages {
    pub fn new(access: Access, table: &TableName, prefix: Bytes) -> Self {
        let prefix = Some(prefix).filter(|prefix| !prefix.is_empty());
        let query = Query {
            table: table.clone(),
            filter: None,
            allow_partial: false,
            isolation: Isolation::Snapshot,
            kind: QueryKind::Range(Range { prefix, ..Range::default() }),
        };
        Self { access, query, cursor: Some(None), session: None }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Row>>, Error> {
        let Some(cursor) = self.cursor.take() else { return Ok(None) };
        let operation = Operation::Query { query: self.query.clone().into(), cursor };
        let Answer::Page(page) = self.access.ask(operation).await? else { return Err(misfit()) };
        self.session = page.session;
        let page = page.unpack()?;
        self.cursor = page.cursor.map(Some);
        Ok(Some(page.rows))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(cursor) = self.session {
            self.access.tell(Operation::Select(select::Request::Close(cursor)));
        }
    }
}

pub(crate) async fn keys(access: &Access, table: &TableName, pattern: &Bytes) -> Outcome {
    let glob = Glob::new(pattern)?;
    let mut pages = Pages::new(access.clone(), table, glob.prefix());
    let mut keys = Vec::new();
    let mut shares = Vec::new();
    let mut bytes = 0;
    while let Some(rows) = pages.next().await? {
        let before = bytes;
        for row in rows {
            tokio::task::consume_budget().await;
            if glob.matches(&row.place.key) {
                bytes += REPLY_BYTES + row.place.key.len();
                // A copy, so that the page's values are freed.
                keys.push(Bytes::copy_from_slice(&row.place.key));
            }
        }
        if bytes > MAX_BYTES {
            let most = MAX_BYTES >> 20;
            return Err(Fault::new(format_args!("KEYS answers with at most {most} MiB; use SCAN")));
        }
        shares.push(access.take_share(bytes - before)?);
        pages.access = Access::new(access.server.clone(), access.backend.clone());
    }
    Ok(Reply::strings(keys))
}

/// The cursor is a position on the ring, so it needs no state and holds at any node.
pub(crate) async fn scan(
    access: &Access,
    table: &TableName,
    cursor: &[u8],
    options: &[Bytes],
) -> Outcome {
    let from = parse_cursor(cursor)?;
    let ScanOptions { glob, count, kind } = ScanOptions::parse(options)?;
    let list = Operation::ListKeys { table: table.clone(), from, count };
    let Answer::Keys(KeyPage { keys, next }) = access.ask(list).await? else {
        return Err(misfit().into());
    };
    let mut wanted = Vec::new();
    for key in keys {
        tokio::task::consume_budget().await;
        if glob.as_ref().is_some_and(|glob| !glob.matches(&key)) {
            continue;
        }
        match &kind {
            Some(kind) if !is(kind, type_of(access, table, &key).await?) => {}
            _ => wanted.push(key),
        }
    }
    Ok(Reply::Array(vec![Reply::text(next.unwrap_or(0).to_string()), Reply::strings(wanted)]))
}

async fn type_of(access: &Access, table: &TableName, key: &Bytes) -> Result<&'static str, Error> {
    let name = (table.clone(), Key::try_from(key.clone())?);
    let mut needs = Needs::default();
    needs.add(name.clone(), true);
    let mut draft = Draft::new(Access::new(access.server.clone(), access.backend.clone()));
    draft.load(&needs).await?;
    Ok(type_name(draft.get(&name)))
}

pub(crate) fn parse_cursor(cursor: &[u8]) -> Result<u64, Fault> {
    let number = std::str::from_utf8(cursor).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| Fault::new("invalid cursor"))
}

/// The options of `SCAN` and `HSCAN`.
pub(crate) struct ScanOptions {
    pub glob: Option<Glob>,
    count: u32,
    pub kind: Option<Bytes>,
}

impl ScanOptions {
    pub fn parse(options: &[Bytes]) -> Result<Self, Fault> {
        let (mut glob, mut count, mut kind) = (None, DEFAULT_COUNT, None);
        for option in options.chunks(2) {
            match option {
                [name, pattern] if is(name, "match") => glob = Some(Glob::new(pattern)?),
                [name, number] if is(name, "count") => count = integer(number)?,
                [name, given] if is(name, "type") => kind = Some(given.clone()),
                _ => return Err(Fault::syntax()),
            }
        }
        if count < 1 {
            return Err(Fault::syntax());
        }
        Ok(Self { glob, count: count.try_into().unwrap_or(u32::MAX), kind })
    }
}

pub(crate) async fn size(access: &Access, table: &TableName) -> Outcome {
    let tables = tables(access).await?;
    let own = tables.iter().find(|size| size.table == table.as_str());
    Ok(Reply::Integer(own.map_or(0, |size| size.rows as i64)))
}

pub(crate) async fn tables(access: &Access) -> Result<Vec<TableSize>, Error> {
    let mut tables = Vec::<TableSize>::new();
    loop {
        let after = tables.last().map(|last| last.table.parse()).transpose()?;
        let list = Operation::Tables { after, isolation: Isolation::Snapshot };
        let Answer::Tables(page) = ask_patiently(access, list).await? else { return Err(misfit()) };
        let is_last = page.0.len() < limits::TABLES_IN_PAGE;
        tables.extend(page.0);
        if is_last {
            return Ok(tables);
        }
    }
}
