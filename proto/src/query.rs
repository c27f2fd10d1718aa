//! Ranges and top-k queries as clients state them, and their answers.

use bytes::Bytes;
use kruh_types::Place;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Key, PackedRows, Prefix, Scalar, TableName, Version,
    codec::list,
    cursor::parse_cursor,
    report::{Explain, Json},
    select,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Query {
    pub table: TableName,
    /// A SQL condition that rows must meet.
    pub filter: Option<String>,
    /// Answer without the shards that cannot be reached, and name them.
    pub allow_partial: bool,
    pub isolation: Isolation,
    pub kind: QueryKind,
}

/// Which state of the records a query reads. One that allows a partial answer reads the current records.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Isolation {
    /// A snapshot of its own.
    #[default]
    Snapshot,
    /// The snapshot that the node holds for this session.
    Within(u64),
    /// Each record as it is when the query comes to it.
    Current,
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

    /// The place behind which the range starts. Fails if the range has a setting that its order
    /// would ignore.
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

/// A record in an answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub place: Place,
    pub value: Bytes,
    pub version: Version,
    pub expires_ms: Option<u64>,
}

/// One page of a query's answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Page<Rows = PackedRows> {
    pub rows: Rows,
    /// What to send for the next page. Only nodes can read it.
    pub cursor: Option<Bytes>,
    /// If this is set, the node that answered holds the rest of the answer. The next page must be
    /// asked of the same node, and the client should close the session when it stops or ends.
    pub session: Option<select::Cursor>,
    /// The parts of the ring that the answer lacks so far.
    #[serde(deserialize_with = "list")]
    pub missing: Vec<Prefix>,
    /// The work for this page alone.
    pub explain: Json<Explain>,
}

impl Page {
    pub fn unpack(self) -> Result<Page<Vec<Row>>, Error> {
        let Self { rows, cursor, session, missing, explain } = self;
        Ok(Page { rows: rows.unpack()?, cursor, session, missing, explain })
    }
}
