//! Range and top-k queries, and their answers.

use std::{collections::VecDeque, sync::Arc};

use kruh_proto::{
    Key, Scalar, TableName,
    client::{Answer, Operation},
    query::{self, Isolation, Page, Query, QueryKind},
};

use crate::{
    Bytes, Error, Explain, Record, Snapshot, Table, server_cursor::ServerCursor,
    session::unexpected_answer,
};

/// Which records [`Table::range`] returns. Both bounds are included, and an empty one is open.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Range {
    range: query::Range,
    after: Option<Bytes>,
    filter: Option<String>,
    allow_partial: bool,
    isolation: Isolation,
}

fn unless_empty(bytes: impl AsRef<[u8]>) -> Option<Bytes> {
    let bytes = bytes.as_ref();
    (!bytes.is_empty()).then(|| Bytes::copy_from_slice(bytes))
}

impl Range {
    /// The whole table, in byte order of keys.
    pub fn all() -> Self {
        Self::default()
    }

    /// Starts at this key, or at this value of the [`by`](Self::by) column.
    pub fn start(mut self, bound: impl AsRef<[u8]>) -> Self {
        self.range.from = unless_empty(bound);
        self
    }

    /// Ends at this key, or at this value of the [`by`](Self::by) column.
    pub fn end(mut self, bound: impl AsRef<[u8]>) -> Self {
        self.range.to = unless_empty(bound);
        self
    }

    /// Takes only keys, or texts in the [`by`](Self::by) column, that start with `prefix`.
    pub fn prefix(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.range.prefix = unless_empty(prefix);
        self
    }

    /// Orders by a column, given by its exact name, or else by a SQL expression; then by key. Rows
    /// where that is null are left out. Bounds that spell numbers are numbers.
    pub fn by(mut self, column: impl Into<String>) -> Self {
        self.range.by = Some(column.into());
        self
    }

    /// Takes the bounds on a column as text, even if they spell numbers.
    pub fn text(mut self) -> Self {
        self.range.text = true;
        self
    }

    /// Starts behind this key, to go on from an earlier answer. A range [`by`](Self::by) a column
    /// refuses it, and takes a [`cursor`](Self::cursor).
    pub fn after(mut self, key: impl AsRef<[u8]>) -> Self {
        self.after = unless_empty(key);
        self
    }

    /// Starts behind the place that [`Record::cursor`] gave in a range [`by`](Self::by) the same
    /// column, whatever has become of that record. An empty cursor starts at the beginning.
    pub fn cursor(mut self, cursor: impl Into<String>) -> Self {
        self.range.cursor = Some(cursor.into()).filter(|cursor| !cursor.is_empty());
        self
    }

    /// Returns at most this many records.
    pub fn limit(mut self, records: u64) -> Self {
        self.range.limit = Some(records);
        self
    }

    /// Goes from the upper bound to the lower.
    pub fn reverse(mut self) -> Self {
        self.range.reverse = true;
        self
    }

    /// Takes only rows for which this SQL condition holds.
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.filter = Some(condition.into());
        self
    }

    /// Goes on without shards that cannot be reached, and takes no snapshot. See [`Rows::missing`].
    pub fn allow_partial(mut self) -> Self {
        self.allow_partial = true;
        self
    }

    /// Reads each record as it is when its turn comes, and uses no index. A scan then goes on through
    /// crashes, but may show a transaction in part.
    pub fn no_snapshot(mut self) -> Self {
        self.isolation = Isolation::Current;
        self
    }

    pub(crate) fn into_query(self, table: &TableName) -> Result<Query, Error> {
        let Self { range, after, filter, allow_partial, isolation } = self;
        let range = query::Range { after: after.map(Key::try_from).transpose()?, ..range };
        Ok(Query {
            table: table.clone(),
            filter,
            allow_partial,
            isolation,
            kind: QueryKind::Range(range),
        })
    }
}

/// How a top-k query finds its answer. All ways give the same one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// The cluster chooses.
    Auto,
    /// Each keeper ranks its own rows, and only the winners are fetched.
    Fd,
    /// The Threshold Algorithm, which needs a monotone score, and an index on each of its columns.
    Ta,
    /// The Best Position Algorithm, which needs what `Ta` does, and never reads deeper.
    Bpa,
    /// The Three-Phase Uniform Threshold algorithm, which needs a weighted sum of indexed columns.
    Tput,
}

/// Which records [`Table::top_k`] returns: highest scores first, and ties by key. Rows whose score
/// is not a number are left out.
#[derive(Debug, Clone)]
#[must_use]
pub struct TopK {
    top_k: query::TopK,
    filter: Option<String>,
    allow_partial: bool,
    isolation: Isolation,
}

impl TopK {
    /// The `k` records, up to 100,000, whose values are the highest numbers.
    pub fn new(k: u32) -> Self {
        let algorithm = query::Algorithm::Auto;
        let top_k = query::TopK { k, by: "_value".to_owned(), ascending: false, algorithm };
        Self { top_k, filter: None, allow_partial: false, isolation: Isolation::Snapshot }
    }

    /// Scores by a column, given by its exact name, or else by a SQL expression.
    pub fn by(mut self, score: impl Into<String>) -> Self {
        self.top_k.by = score.into();
        self
    }

    /// Takes the lowest scores, lowest first.
    pub fn ascending(mut self) -> Self {
        self.top_k.ascending = true;
        self
    }

    /// Uses this algorithm.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.top_k.algorithm = match algorithm {
            Algorithm::Auto => query::Algorithm::Auto,
            Algorithm::Fd => query::Algorithm::Fd,
            Algorithm::Ta => query::Algorithm::Ta,
            Algorithm::Bpa => query::Algorithm::Bpa,
            Algorithm::Tput => query::Algorithm::Tput,
        };
        self
    }

    /// Takes only rows for which this SQL condition holds.
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.filter = Some(condition.into());
        self
    }

    /// Goes on without shards that cannot be reached, and takes no snapshot. See [`Rows::missing`]. An algorithm that
    /// needs indexes refuses it.
    pub fn allow_partial(mut self) -> Self {
        self.allow_partial = true;
        self
    }

    /// Reads each record as it is when its turn comes, and uses no index. A scan then goes on through
    /// crashes, but may show a transaction in part.
    pub fn no_snapshot(mut self) -> Self {
        self.isolation = Isolation::Current;
        self
    }

    pub(crate) fn into_query(self, table: &TableName) -> Query {
        let Self { top_k, filter, allow_partial, isolation } = self;
        Query {
            table: table.clone(),
            filter,
            allow_partial,
            isolation,
            kind: QueryKind::TopK(top_k),
        }
    }
}

/// A record's score in a top-k query.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Score {
    /// An exact integer.
    Integer(i64),
    /// An exact integer that does not fit an `i64`.
    BigInteger(i128),
    /// Any other number, which may be infinite. An integer that does not fit an `i128` is rounded.
    Real(f64),
}

impl Score {
    fn from_scalar(scalar: &Scalar) -> Option<Self> {
        match scalar {
            Scalar::Integer(score) => Some(Self::Integer(*score)),
            Scalar::BigInteger(score) => match score.value().try_into() {
                Ok(exact) => Some(Self::BigInteger(exact)),
                Err(_) => Some(Self::Real(score.nearest_real())),
            },
            Scalar::Real(score) => Some(Self::Real(*score)),
            Scalar::Null | Scalar::Text(_) | Scalar::Boolean(_) | Scalar::Json(_) => None,
        }
    }
}

/// The answer to a query, fetched a page at a time as it is read.
///
/// The answer is a snapshot: the records as they were at one moment before the first page. It fails if a
/// node that holds a part of it crashes after that page.
#[derive(Debug)]
#[must_use = "a query runs only when its rows are read"]
pub struct Rows {
    table: Table,
    query: Result<Query, Error>,
    page: VecDeque<Record>,
    cursor: Option<Bytes>,
    server_cursor: ServerCursor,
    snapshot: Option<Snapshot>,
    ended: bool,
    missing: Vec<String>,
    explain: Explain,
}

impl Rows {
    pub(crate) fn new(table: &Table, query: Result<Query, Error>) -> Self {
        Self {
            table: table.clone(),
            query,
            page: VecDeque::new(),
            cursor: None,
            server_cursor: ServerCursor::new(table.session.clone()),
            snapshot: None,
            ended: false,
            missing: Vec::new(),
            explain: Explain::default(),
        }
    }

    pub(crate) fn within(self, snapshot: Snapshot) -> Self {
        Self { snapshot: Some(snapshot), ..self }
    }

    /// The next record, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Record>, Error> {
        while self.page.is_empty() && !self.ended {
            let query = Box::new(self.query.clone()?);
            let (scored, by) = match &query.kind {
                QueryKind::TopK(_) => (true, None),
                QueryKind::Range(range) => (false, range.by.as_deref().map(Arc::from)),
            };
            let operation = Operation::Query { query, cursor: self.cursor.clone() };
            let holder =
                self.snapshot.as_ref().map_or(&self.server_cursor, |snapshot| &snapshot.held);
            let (answer, node) = self.table.session.request_at(holder.node(), operation).await?;
            let Answer::Page(page) = answer else { return Err(unexpected_answer()) };
            self.server_cursor.update(node, page.session);
            self.add_page(page.unpack()?, scored, by);
            if self.ended {
                self.server_cursor.close().await;
            }
        }
        Ok(self.page.pop_front())
    }

    /// All the records that are left.
    pub async fn collect(&mut self) -> Result<Vec<Record>, Error> {
        let mut records = Vec::new();
        while let Some(record) = self.next().await? {
            records.reserve(1 + self.page.len());
            records.push(record);
            records.extend(self.page.drain(..));
        }
        Ok(records)
    }

    /// The shards that the answer lacks so far. There are none unless a partial one was allowed.
    pub fn missing(&self) -> &[String] {
        &self.missing
    }

    /// How the query has run so far.
    pub fn explain(&self) -> &Explain {
        &self.explain
    }

    /// Ends the query before its last record, and waits briefly until the node has heard of that.
    /// Dropping the rows does the same in the background, which may not finish if the program is
    /// about to exit.
    pub async fn close(mut self) {
        self.server_cursor.close().await;
    }

    fn add_page(&mut self, page: Page<Vec<query::Row>>, scored: bool, by: Option<Arc<str>>) {
        self.page.extend(page.rows.into_iter().map(|row| Record {
            key: row.place.key,
            value: row.value,
            version: row.version,
            expires: row.expires_ms.map(kruh_types::text::time_at),
            score: if scored { Score::from_scalar(&row.place.value) } else { None },
            sorted_by: row.place.value,
            by: by.clone(),
        }));
        self.ended = page.cursor.is_none();
        self.cursor = page.cursor;
        self.missing = page.missing.iter().map(ToString::to_string).collect();
        let total = &mut self.explain;
        let more = page.explain.0;
        total.plan = more.plan;
        total.nodes = total.nodes.max(more.nodes);
        total.rounds += more.rounds;
        total.rows_read += more.rows_read;
        total.bytes += more.bytes;
        total.depth = total.depth.max(more.depth);
        total.steps.extend(more.steps);
        total.warnings.extend(more.warnings);
    }
}
