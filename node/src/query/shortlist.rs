//! Finds the few rows that a query needs, by keys or through an index.

use kruh_proto::{Error, Scalar, TableName, query::Row};

use super::{Queries, Work};

/// Only the first `rows` by this expression are wanted, in SQL's order.
pub(crate) struct Leading<'a> {
    pub by: &'a str,
    pub descends: bool,
    pub rows: u64,
}

impl Queries {
    /// The rows for which `filter` holds, in any order and each once. With `leading`, it may leave
    /// out those that come after its last row and do not tie with it. `None` if a scan is better.
    pub async fn shortlist(
        &self,
        _table: &TableName,
        _filter: Option<&str>,
        _leading: Option<Leading<'_>>,
        _work: &mut Work,
    ) -> Result<Option<Vec<Row>>, Error> {
        Ok(None)
    }

    /// The rows whose `column` equals one of `values` and for which `filter` holds, in any order and
    /// each once. `None` if a scan is better, or the column is neither `_key` nor indexed.
    pub async fn matches(
        &self,
        _table: &TableName,
        _column: &str,
        _values: &[Scalar],
        _filter: Option<&str>,
        _work: &mut Work,
    ) -> Result<Option<Vec<Row>>, Error> {
        Ok(None)
    }
}
