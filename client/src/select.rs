//! SQL statements, and their answers.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use kruh_proto::{
    Scalar,
    client::{Answer, Operation},
    query::Isolation,
    select::{self, Page, Request, Tuple},
};

use kruh_types::{
    limits,
    text::{cell_text, row_json},
};
use tokio::time::Instant;

use crate::{
    Bytes, Client, Error, Explain, Parameter,
    server_cursor::ServerCursor,
    session::{Session, unexpected_answer},
};

/// Longer than any node lets a transaction wait, and short enough to add to a clock.
const LONGEST_CHANGE: Duration = Duration::from_secs(600);

/// A SQL statement with its settings, for [`Client::query`].
#[derive(Debug, Clone)]
#[must_use]
pub struct Select(select::Select);

/// How tables are joined. All ways give the same rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Join {
    /// The cluster chooses, and fetches matches by key or index where that reads less.
    Auto,
    /// All tables but one are sent to every keeper. The statement fails if they are too large for
    /// that.
    Broadcast,
    /// Both sides are spread over the nodes by what they are joined on.
    Rehash,
}

impl Select {
    /// The statement, with the default settings.
    pub fn new(sql: impl Into<String>) -> Self {
        Self(select::Select { sql: sql.into(), ..Default::default() })
    }

    /// Gives the next parameter by number its value: the first call is for the first `?`, or for `?1`.
    pub fn parameter(mut self, value: impl Into<Parameter>) -> Self {
        self.0.parameters.push((None, value.into().0));
        self
    }

    /// Gives the parameter `:name` its value.
    pub fn named_parameter(mut self, name: impl Into<String>, value: impl Into<Parameter>) -> Self {
        self.0.parameters.push((Some(name.into()), value.into().0));
        self
    }

    /// Joins in this way.
    pub fn join(mut self, join: Join) -> Self {
        self.0.join = match join {
            Join::Auto => select::Join::Auto,
            Join::Broadcast => select::Join::Broadcast,
            Join::Rehash => select::Join::Rehash,
        };
        self
    }

    /// Holds at most this much at any one node. The default, which is also the most, is 256 MiB.
    pub fn memory_bytes(mut self, bytes: u64) -> Self {
        self.0.memory_bytes = Some(bytes);
        self
    }

    /// Fails once it has kept its reader waiting for this long in all. The default is 10 minutes, and
    /// the client's timeout for a statement that changes rows.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.0.deadline_ms = Some(deadline.as_millis().try_into().unwrap_or(u64::MAX));
        self
    }

    /// Reads each record as it is when its turn comes, and uses no index. A scan then goes on through
    /// crashes, but may show a transaction in part.
    pub fn no_snapshot(mut self) -> Self {
        self.0.isolation = Isolation::Current;
        self
    }

    /// Goes on without shards that cannot be reached, and takes no snapshot. See [`Selection::missing`].
    pub fn allow_partial(mut self) -> Self {
        self.0.allow_partial = true;
        self
    }
}

impl<T: Into<String>> From<T> for Select {
    fn from(sql: T) -> Self {
        Self::new(sql)
    }
}

/// A value in the answer to a [`Select`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// No value.
    Null,
    /// An exact integer.
    Integer(i64),
    /// An exact integer that does not fit an `i64`, in decimal. An unsigned 64-bit id is
    /// `digits.parse::<u64>()`.
    BigInteger(String),
    /// Any other number, which may be infinite, and is never NaN.
    Real(f64),
    /// Text, which is UTF-8 unless it comes from a key or value that is not.
    Text(Bytes),
}

/// One row of the answer to a [`Select`].
#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    columns: Arc<[String]>,
    values: Vec<Value>,
    /// The same values, with booleans and JSON told apart from numbers and text.
    scalars: Vec<Scalar>,
}

impl Row {
    /// The row as a JSON object, in which objects, arrays and booleans are as they were stored.
    pub fn to_json(&self) -> String {
        row_json(&self.columns, self.scalars.iter().cloned())
    }

    /// Each value as text, as the command line shows it. `None` stands for null.
    pub fn to_cells(&self) -> Vec<Option<Bytes>> {
        self.scalars.iter().cloned().map(cell_text).collect()
    }

    /// The row's values, in the order selected. A boolean is 1 or 0, and an object or array is text.
    pub fn values(&self) -> &[Value] {
        &self.values
    }

    /// The value in the column of this name, or else of one that differs only in ASCII case.
    pub fn get(&self, column: &str) -> Option<&Value> {
        let names = || self.columns.iter();
        let index = names()
            .position(|name| name == column)
            .or_else(|| names().position(|name| name.eq_ignore_ascii_case(column)))?;
        self.values.get(index)
    }
}

/// The answer to a [`Select`], fetched a page at a time as it is read. Dropping it stops the work.
///
/// The answer comes from one snapshot of all its tables.
#[derive(Debug)]
#[must_use = "a statement runs only when its rows are read"]
pub struct Selection {
    session: Arc<Session>,
    /// Where the statement runs. The client may turn to another node meanwhile.
    server_cursor: ServerCursor,
    /// What to send for the next page.
    next: Option<Request>,
    /// Why the statement's change has failed, which each later call tells again.
    failure: Option<Error>,
    columns: Arc<[String]>,
    page: VecDeque<Tuple>,
    missing: Vec<String>,
    explain: Explain,
}

impl Client {
    /// Runs a SQL statement, given as text or as a [`Select`]. Even one that changes rows runs only when its
    /// answer is read.
    ///
    /// ```no_run
    /// # async fn example(client: kruh_client::Client) -> Result<(), kruh_client::Error> {
    /// let mut rows = client.query("SELECT range, max(metres) AS top FROM summits GROUP BY range");
    /// while let Some(row) = rows.next().await? {
    ///     println!("{:?}: {:?}", row.values()[0], row.get("top"));
    /// }
    /// # Ok(()) }
    /// ```
    pub fn query(&self, select: impl Into<Select>) -> Selection {
        Selection {
            session: self.session.clone(),
            server_cursor: ServerCursor::new(self.session.clone()),
            next: Some(Request::Start(select.into().0)),
            failure: None,
            columns: Arc::default(),
            page: VecDeque::new(),
            missing: Vec::new(),
            explain: Explain::default(),
        }
    }
}

impl Selection {
    /// The names of the columns, no two of which are the same. This waits for the first rows.
    pub async fn columns(&mut self) -> Result<&[String], Error> {
        while self.columns.is_empty() && self.fetch().await? {}
        Ok(&self.columns)
    }

    /// The next row, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Row>, Error> {
        while self.page.is_empty() && self.fetch().await? {}
        let Some(Tuple(packed)) = self.page.pop_front() else { return Ok(None) };
        let scalars = Tuple::unpack(&packed)?;
        let values: Vec<_> = scalars.iter().cloned().map(value).collect();
        if values.len() != self.columns.len() {
            return Err(unexpected_answer());
        }
        Ok(Some(Row { columns: self.columns.clone(), values, scalars }))
    }

    /// All the rows that are left.
    pub async fn collect(&mut self) -> Result<Vec<Row>, Error> {
        let mut rows = Vec::new();
        while let Some(row) = self.next().await? {
            rows.push(row);
        }
        Ok(rows)
    }

    /// The shards that the answer lacks so far. There are none unless a partial one was allowed.
    pub fn missing(&self) -> &[String] {
        &self.missing
    }

    /// How the statement has run so far.
    pub fn explain(&self) -> &Explain {
        &self.explain
    }

    /// Stops the work, and waits until the node has been told. A program that is about to exit
    /// needs this, since dropping tells it in the background.
    pub async fn close(mut self) {
        self.server_cursor.close().await;
    }

    /// Fetches the next page. Returns `false` if there is none.
    async fn fetch(&mut self) -> Result<bool, Error> {
        let Some(request) = self.next.clone() else {
            return self.failure.clone().map_or(Ok(false), Err);
        };
        if let Request::Start(select) = &request {
            limits::check_sql_length(select.sql.as_bytes())?;
            limits::check_parameters(
                select.parameters.len(),
                select.parameters.iter().map(|(_, value)| value.size()).sum(),
            )?;
        }
        let (answer, node) =
            self.session.request_at(self.server_cursor.node(), Operation::Select(request)).await?;
        let Answer::Selected(mut page) = answer else { return Err(unexpected_answer()) };
        // A change is never sent twice, even if this is called again after an error.
        if page.changes_rows
            && let Some(Request::Start(select)) = self.next.take()
        {
            page = self
                .change(select)
                .await
                .inspect_err(|error| self.failure = Some(error.clone()))?;
        }
        self.server_cursor.update(node, page.next);
        let Page { columns, rows, next, missing, explain, .. } = page;
        self.page.extend(rows);
        self.columns = columns.into();
        self.next = next.map(Request::Next);
        self.explain = explain.0;
        self.missing = missing.iter().map(ToString::to_string).collect();
        Ok(true)
    }

    async fn change(&self, select: select::Select) -> Result<Page, Error> {
        let allowed = select.deadline_ms.map_or(self.session.timeout, Duration::from_millis);
        let deadline = Instant::now() + allowed.min(LONGEST_CHANGE);
        match self
            .session
            .exchange(Operation::Select(Request::Change(select)), None, None, deadline)
            .await?
        {
            (Answer::Selected(page), _) => Ok(page),
            _ => Err(Error::outcome_unknown(unexpected_answer())),
        }
    }
}

fn value(scalar: Scalar) -> Value {
    match scalar {
        Scalar::Null => Value::Null,
        Scalar::Integer(integer) => Value::Integer(integer),
        Scalar::BigInteger(integer) => Value::BigInteger(integer.to_string()),
        Scalar::Real(real) => Value::Real(real),
        Scalar::Boolean(truth) => Value::Integer(truth.into()),
        Scalar::Text(text) | Scalar::Json(text) => Value::Text(text),
    }
}
