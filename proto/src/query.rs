//! Queries as clients state them, and as keepers are asked to run their part.

use std::cmp::Ordering;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Id, Key, Live, Prefix, Rank, Scalar, TableName, Version,
    codec::list,
    cursor::parse_cursor,
    index::Ticket,
    report::{Explain, Json},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Query {
    pub table: TableName,
    /// A SQL condition that rows must meet.
    pub filter: Option<String>,
    /// Answer without the shards that cannot be reached, and name them.
    pub allow_partial: bool,
    pub kind: QueryKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum QueryKind {
    Range(Range),
    TopK(TopK),
}

/// Records in the order of their keys, or of a column and then their keys.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Range {
    /// A column's exact name, or else a SQL expression. The bounds and the prefix apply to it.
    pub by: Option<String>,
    pub from: Option<Bytes>,
    pub to: Option<Bytes>,
    pub prefix: Option<Bytes>,
    /// Bounds on a column are text even if they spell numbers.
    pub text: bool,
    /// In the order of keys: start behind this key.
    pub after: Option<Key>,
    /// In the order of a column: start behind the place that this [cursor](crate::cursor) names.
    pub cursor: Option<String>,
    pub limit: Option<u64>,
    pub reverse: bool,
}

impl Range {
    /// What a bound stands for in the order of a column.
    pub fn bound_value(&self, bound: &Bytes) -> Scalar {
        if self.text { Scalar::Text(bound.clone()) } else { Scalar::number_or_text(bound.clone()) }
    }

    /// The place behind which it starts. Fails if it has a setting that its order would ignore.
    pub fn start(&self) -> Result<Option<Place>, Error> {
        match &self.by {
            Some(_) if self.after.is_some() => Err(Error::invalid(
                "a key does not tell where a range by a column left off, since its row may have \
                 changed; in place of `after`, give the last record's `cursor`",
            )),
            Some(by) => self.cursor.as_ref().map(|cursor| parse_cursor(by, cursor)).transpose(),
            None if self.cursor.is_some() => {
                Err(Error::invalid("`cursor` needs `by`; a range of keys goes on with `after`"))
            }
            None if self.text => Err(Error::invalid("`text` needs `by`; keys are always text")),
            None => {
                let key = self.after.as_ref().map(|key| key.bytes().clone());
                Ok(key.map(|key| Place { value: Scalar::Text(key.clone()), key }))
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TopK {
    pub k: u32,
    /// A column's exact name, or else a SQL expression.
    pub by: String,
    pub ascending: bool,
    pub algorithm: Algorithm,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    Auto,
    Fd,
    Ta,
    Bpa,
    Tput,
}

/// Where a row stands in a query's order. In the order of keys, `value` is null.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub value: Scalar,
    pub key: Bytes,
}

impl Place {
    pub fn size(&self) -> usize {
        self.value.size() + self.key.len()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub values_descend: bool,
    pub keys_descend: bool,
}

impl Order {
    /// `Less` if `left` is returned first.
    pub fn compare(self, left: &Place, right: &Place) -> Ordering {
        self.compare_values(&left.value, &right.value)
            .then_with(|| directed(left.key.cmp(&right.key), self.keys_descend))
    }

    pub fn compare_values(self, left: &Scalar, right: &Scalar) -> Ordering {
        directed(left.cmp(right), self.values_descend)
    }
}

fn directed(ordering: Ordering, descends: bool) -> Ordering {
    if descends { ordering.reverse() } else { ordering }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub place: Place,
    pub value: Bytes,
    pub version: Version,
    pub expires_ms: Option<u64>,
}

impl Row {
    pub fn new(place: Place, Live { version, value, expires_ms }: Live) -> Self {
        Self { place, value, version, expires_ms }
    }

    pub fn size(&self) -> usize {
        self.place.size() + self.value.len()
    }
}

/// One page of a query's answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Page {
    #[serde(deserialize_with = "list")]
    pub rows: Vec<Row>,
    /// What to send, to any node, for the next page. Only nodes can read it.
    pub cursor: Option<Bytes>,
    /// The parts of the ring that the answer lacks so far.
    #[serde(deserialize_with = "list")]
    pub missing: Vec<Prefix>,
    /// The work for this page alone.
    pub explain: Json<Explain>,
}

/// Inclusive bounds, and a prefix that text must have.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Bounds<T> {
    pub from: Option<T>,
    pub to: Option<T>,
    pub prefix: Option<Bytes>,
}

/// Asks a keeper for the next records in the order of keys.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Scan {
    pub table: TableName,
    pub keys: Bounds<Bytes>,
    pub after: Option<Bytes>,
    pub reverse: bool,
    pub filter: Option<String>,
    pub quota: Quota,
}

/// Where a keeper closes a batch. It returns at least one row if there is one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub rows: u32,
    pub bytes: u32,
}

/// One keeper's next rows.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    #[serde(deserialize_with = "list")]
    pub rows: Vec<Row>,
    /// The batch has every row up to this place. `None` if there are no more at all.
    pub frontier: Option<Place>,
    pub examined: Examined,
}

/// What keepers came across while they read. Tables have no schema, so this is how a misspelt
/// column is noticed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Examined {
    pub rows: u64,
    /// Those of the names that the query uses which some row has as a column, and that row's spelling.
    #[serde(deserialize_with = "list")]
    pub columns_found: Vec<String>,
    /// Some of the table's columns, to suggest in place of an unknown one.
    #[serde(deserialize_with = "list")]
    pub columns_sampled: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum By {
    Column(String),
    Expression(String),
}

/// Asks a keeper to sort its rows into a run, which it holds until it has been read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sort {
    pub table: TableName,
    pub by: By,
    pub values: Bounds<Scalar>,
    pub filter: Option<String>,
    pub order: Order,
    pub after: Option<Place>,
    /// No more rows than this will be read.
    pub limit: Option<u64>,
    /// Top-k: only numbers count, and each run reports its best ones.
    pub scored: bool,
    pub timeout_ms: u64,
}

/// A run that a keeper holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub holder: Id,
    pub id: u64,
    /// How many of its rows can be part of the answer.
    pub rows: u64,
    /// Top-k: its best scores in order, each with how many rows have it.
    #[serde(deserialize_with = "list")]
    pub scores: Vec<(Scalar, u32)>,
}

/// The answer to a [`Sort`], from one keeper or merged from many.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sorted {
    #[serde(deserialize_with = "list")]
    pub runs: Vec<Run>,
    #[serde(deserialize_with = "list")]
    pub covered: Vec<Prefix>,
    #[serde(deserialize_with = "list")]
    pub nodes: Vec<Id>,
    pub examined: Examined,
}

/// Asks a keeper for some rows by their keys.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fetch {
    pub table: TableName,
    #[serde(deserialize_with = "list")]
    pub keys: Vec<Key>,
    pub by: By,
    pub filter: Option<String>,
    /// The keeper stops once its answer has this size.
    pub bytes: u32,
}

/// What a keeper has under one key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fetched {
    pub shard: Prefix,
    /// The last version that the keeper had given out. Any later write in the shard is above it.
    pub issued: Version,
    /// The last ticket that it had given out for index entries.
    pub ticket: Ticket,
    pub stability: Stability,
    /// The row's rank, and what `by` is for it.
    pub found: Option<(Rank, Scalar)>,
    /// The row, if it passes the filter.
    pub value: Option<Bytes>,
    pub expires_ms: Option<u64>,
}

/// Whether a row can come to another place in an index through an entry that has an earlier ticket
/// than [`Fetched::ticket`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stability {
    Stable,
    /// A write to it is under way, or it has an entry for another spelling of the column.
    Movable,
    /// Only if a later keeper chooses a write that an earlier one left in doubt.
    InDoubt,
}
