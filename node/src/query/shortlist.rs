//! Finds the few rows that a SQL query needs, by keys or through an index.

use std::collections::BTreeSet;

use kruh_proto::{
    Error, Key, Scalar, TableName,
    index::{Index, Span},
    query::{Algorithm, Bounds, By, Order, Row, Sort},
};

use super::{
    Queries, Work,
    gather::Gathering,
    indexed::{index_on, spans_of},
    lists::{Halt, MODERATE, Scoring},
    narrow::{WHOLE_ANSWER_BYTES, leads, worthwhile},
    ordered::{Ordered, behind_place},
    returned::Returned,
};
use crate::sql::Expression;

/// An order is followed for this many rows even in a small table.
const ROWS_ALWAYS_ALLOWED: u64 = 1024;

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
        table: &TableName,
        filter: Option<&str>,
        leading: Option<Leading<'_>>,
        work: &mut Work,
    ) -> Result<Option<Vec<Row>>, Error> {
        let all = all_rows(table, By::Expression("0".to_owned()), filter);
        let filter = filter.map(Expression::parse).transpose()?;
        if work.allow_partial || (filter.is_none() && leading.is_none()) {
            return Ok(None);
        }
        if let Some(keys) = filter.as_ref().and_then(Expression::keys) {
            return self.rows_among(&all, keys, work).await;
        }
        let indexes = self.ready_indexes(&all, work).await?;
        if indexes.is_empty() {
            return Ok(None);
        }
        let rows = self.estimate_rows(table).await?;
        let by = leading.as_ref().map(|leading| Expression::parse(leading.by)).transpose()?;
        let is_indexed = |by: &Expression| {
            by.columns().iter().all(|column| index_on(&indexes, column).is_some())
        };
        let leading = leading
            .zip(by)
            .filter(|(leading, by)| is_indexed(by) && leading.rows <= worthwhile(rows, None));

        let most = worthwhile(rows, leading.as_ref().map(|(leading, _)| leading.rows));
        if let Some(keys) =
            self.narrowest_keys(&leads(filter.as_ref(), &indexes), most, work).await?
        {
            return self.rows_among(&all, keys, work).await;
        }
        let Some((leading, by)) = leading else { return Ok(None) };
        let order = Order { values_descend: leading.descends, keys_descend: leading.descends };
        let sort = Sort { by: By::Expression(leading.by.to_owned()), order, ..all };
        let most_rows =
            work.explain.rows_read + 2 * worthwhile(rows, None).max(ROWS_ALWAYS_ALLOWED);
        match by.as_column().and_then(|column| Some((column, index_on(&indexes, column)?))) {
            Some((column, index)) => {
                let spans = spans_of(filter.as_ref(), column, &[Span::all()]);
                self.first_with_ties(index, sort, spans, (leading.rows, most_rows), work).await
            }
            None => self.best_with_ties(&indexes, &by, sort, (leading.rows, most_rows), work).await,
        }
    }

    /// The rows whose `column` equals one of `values` and for which `filter` holds, in any order and
    /// each once. `None` if a scan is better, or the column is neither `_key` nor indexed.
    pub async fn matches(
        &self,
        table: &TableName,
        column: &str,
        values: &[Scalar],
        filter: Option<&str>,
        work: &mut Work,
    ) -> Result<Option<Vec<Row>>, Error> {
        let (sort, most) = (
            all_rows(table, By::Column(column.to_owned()), filter),
            worthwhile(self.estimate_rows(table).await?, None),
        );
        let values: BTreeSet<_> = values.iter().filter(|value| **value != Scalar::Null).collect();
        if work.allow_partial || values.len() as u64 > most {
            return Ok(None);
        }
        let keys = if column.eq_ignore_ascii_case("_key") {
            let key = |value: &&Scalar| {
                if let Scalar::Text(key) = value { Key::try_from(key.clone()).ok() } else { None }
            };
            Some(values.iter().filter_map(key).collect())
        } else {
            let indexes = self.ready_indexes(&sort, work).await?;
            let spans = values.iter().map(|&value| Span::between(Some(value), Some(value)));
            let lead = index_on(&indexes, column).map(|index| (index, spans.collect()));
            // A row that moves has another partner, so the index needs no second walk.
            self.narrowest(lead.as_slice(), most, work).await?.map(|trail| trail.keys())
        };
        let Some(keys) = keys else { return Ok(None) };
        let mut rows = self.rows_among(&sort, keys, work).await?;
        rows.iter_mut().for_each(|rows| rows.retain(|row| values.contains(&row.place.value)));
        Ok(rows)
    }

    async fn first_with_ties(
        &self,
        index: &Index,
        sort: Sort,
        spans: Vec<Span>,
        (wanted, most_rows): (u64, u64),
        work: &mut Work,
    ) -> Result<Option<Vec<Row>>, Error> {
        let most_steps = most_rows.saturating_sub(work.explain.rows_read) as usize;
        let first = Ordered::new(index, Sort { limit: Some(wanted), ..sort.clone() }, spans)?;
        let Some(mut rows) = self.read_whole(first, most_steps, work).await? else {
            return Ok(None);
        };
        let Some(last) = rows.last().filter(|_| rows.len() as u64 == wanted) else {
            return Ok(Some(rows));
        };
        let ties = match &last.place.value {
            Scalar::Null => Span::nulls(),
            value => Span::between(Some(value), Some(value)),
        };
        // Only the spans start behind the last row, so that a tie that moves up is still taken.
        let spans = Span::intersect(&[ties], &behind_place(&last.place, sort.order)?);
        let ties = Ordered::new(index, sort, spans)?;
        let Some(ties) = self.read_whole(ties, most_steps, work).await? else { return Ok(None) };
        let keys: BTreeSet<_> = rows.iter().map(|row| row.place.key.clone()).collect();
        rows.extend(ties.into_iter().filter(|row| !keys.contains(&row.place.key)));
        Ok(Some(rows))
    }

    async fn best_with_ties(
        &self,
        indexes: &[Index],
        by: &Expression,
        sort: Sort,
        (wanted, most_rows): (u64, u64),
        work: &mut Work,
    ) -> Result<Option<Vec<Row>>, Error> {
        let descends = sort.order.values_descend;
        // Any other score can be text, or null where its columns are not.
        let scoring = Scoring::new(by, descends, indexes)
            .ok()
            .filter(|scoring| scoring.score.is_linear && scoring.score.is_finite_within(MODERATE));
        let Some(scoring) = scoring else { return Ok(None) };
        let mut gathering = Gathering::new(&sort, WHOLE_ANSWER_BYTES, Returned::default());
        gathering.takes_nulls = !descends;
        match self
            .gather_top(
                (Algorithm::Bpa, wanted as usize),
                &scoring,
                Some(most_rows),
                &mut gathering,
                work,
            )
            .await
        {
            Ok(()) => {}
            Err(Halt::Spent) => return Ok(None),
            Err(Halt::Failed(error)) => return Err(error),
        }
        // Behind too few scores come the nulls, which it has not looked for.
        let (rows, is_short) = gathering.finish();
        Ok((!is_short && (gathering.takes_nulls || rows.len() as u64 >= wanted)).then_some(rows))
    }
}

fn all_rows(table: &TableName, by: By, filter: Option<&str>) -> Sort {
    Sort {
        table: table.clone(),
        by,
        values: Bounds { from: None, to: None, prefix: None },
        filter: filter.map(str::to_owned),
        order: Order { values_descend: false, keys_descend: false },
        after: None,
        limit: None,
        scored: false,
        timeout_ms: 0,
    }
}
