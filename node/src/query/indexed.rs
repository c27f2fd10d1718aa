//! Chooses how indexes serve a range or a top-k query, if they help.

use kruh_proto::{
    Error, ErrorKind, Scalar,
    index::{Index, Span},
    query::{Algorithm, Bounds, By, Page, Row, Sort},
};

use super::{
    Cursor, Queries, Work,
    by_value::resolve,
    lists::Scoring,
    narrow::{LOOKUP_COST, leads, worthwhile},
    ordered::Ordered,
    ranked::Rest,
    runs::by_expression,
};
use crate::{replication::Traffic, sql::Expression};

/// A range with bounds is taken to be about this long, for want of knowing.
const ROWS_IN_BOUNDS: u64 = 64;
/// What BPA may read of even a small table before `auto` gives up on it.
const FEWEST_ROWS_ALLOWED: u64 = 4096;

pub(super) struct Answer {
    pub plan: &'static str,
    pub rows: Vec<Row>,
    pub cursor: Option<Cursor>,
}

impl Answer {
    pub fn into_page(self, work: Work) -> Page {
        work.into_page(self.plan, self.rows, self.cursor, Vec::new())
    }
}

pub(super) fn index_on<'a>(indexes: &'a [Index], column: &str) -> Option<&'a Index> {
    indexes.iter().find(|index| index.column.eq_ignore_ascii_case(column))
}

/// The parts of `spans`, in an index on `column`, for which `filter` can hold.
pub(super) fn spans_of(filter: Option<&Expression>, column: &str, spans: &[Span]) -> Vec<Span> {
    filter
        .and_then(|filter| filter.spans(column))
        .map_or_else(|| spans.to_vec(), |allowed| Span::intersect(spans, &allowed))
}

impl Queries {
    pub(super) async fn ready_indexes(
        &self,
        sort: &Sort,
        work: &mut Work,
    ) -> Result<Vec<Index>, Error> {
        let mut traffic = Traffic::default();
        let indexes = self.indexes.ready(&sort.table, work.deadline, &mut traffic).await;
        work.spent([traffic]);
        indexes
            .map_err(|cause| Error::unavailable(format!("the answer would be incomplete: {cause}")))
    }

    /// The first page, or `None` if the keepers had better read the table. They are also the ones to
    /// report an unknown table or column. `is_by_key` says that they can do so in order.
    pub(super) async fn through_indexes(
        &self,
        sort: &Sort,
        is_by_key: bool,
        algorithm: Algorithm,
        work: &mut Work,
    ) -> Result<Option<Answer>, Error> {
        // An index is spread over all shards, so it cannot do without one.
        if algorithm == Algorithm::Fd || work.allow_partial {
            return Ok(None);
        }
        let filter = sort.filter.as_deref().map(Expression::parse).transpose()?;
        let (By::Column(text) | By::Expression(text)) = &sort.by;
        let indexes = self.ready_indexes(sort, work).await?;
        let by = index_on(&indexes, text)
            .map_or_else(|| resolve(text), |_| Ok(By::Column(text.clone())))?;
        let sort = Sort { by, ..sort.clone() };
        let answer = match algorithm {
            Algorithm::Auto
                if indexes.is_empty() && filter.as_ref().and_then(Expression::keys).is_none() =>
            {
                None
            }
            Algorithm::Auto => {
                match self.choose(&sort, is_by_key, filter.as_ref(), &indexes, work).await {
                    // The index may have been dropped just now.
                    Err(error)
                        if error.kind() == ErrorKind::Unavailable
                            && self.env.now() < work.deadline =>
                    {
                        None
                    }
                    answer => answer?,
                }
            }
            _ if self.awaits_index(&sort, &indexes, work).await? => None,
            _ => Some(self.run_forced(Rest::all(&sort, algorithm), &indexes, work).await?),
        };
        Ok(if answer.is_some() && self.has_columns(&sort, filter.as_ref(), work).await? {
            answer
        } else {
            None
        })
    }

    /// Whether an index on one of the score's columns is being built, as all are after an upgrade
    /// or a recovery. A forced algorithm then gives way to a scan, so that scripts go on working.
    async fn awaits_index(&self, sort: &Sort, ready: &[Index], work: &Work) -> Result<bool, Error> {
        let Some(score) = by_expression(&sort.by)?.monotone(true) else { return Ok(false) };
        for (column, _) in &score.columns {
            if index_on(ready, column).is_none()
                && self.indexes.find(&sort.table, column, work.deadline).await?.is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn choose(
        &self,
        sort: &Sort,
        is_by_key: bool,
        filter: Option<&Expression>,
        indexes: &[Index],
        work: &mut Work,
    ) -> Result<Option<Answer>, Error> {
        let by = by_expression(&sort.by)?;
        let own = by.as_column().and_then(|column| {
            Some((index_on(indexes, column)?, spans_of(filter, column, &spans(sort))))
        });
        let scoring =
            Scoring::new(&by, sort.order.values_descend, indexes).ok().filter(|_| sort.scored);
        let Bounds { from, to, prefix } = &sort.values;
        let is_bounded = from.is_some() || to.is_some() || prefix.is_some();

        let mut others = leads(filter, indexes);
        others.retain(|(index, _)| own.as_ref().is_none_or(|(own, _)| own.id != index.id));
        let mut keys = filter.and_then(Expression::keys);
        if keys.is_none() && !others.is_empty() {
            let in_bounds = Some(ROWS_IN_BOUNDS).filter(|_| is_by_key && is_bounded);
            let k = sort
                .limit
                .into_iter()
                .chain(in_bounds)
                .min()
                .filter(|_| is_by_key || own.is_some() || scoring.is_some());
            others.extend(own.clone().filter(|_| is_bounded));
            keys = self
                .narrowest_keys(
                    &others,
                    worthwhile(self.estimate_rows(&sort.table).await?, k),
                    work,
                )
                .await?;
        }
        if let Some(keys) = keys
            && let Some(rows) = self.rows_among(sort, keys, work).await?
        {
            return Ok(Some(Answer { plan: "index", rows, cursor: None }));
        }

        match (own, scoring) {
            // Where the keepers are few, asking them all costs less than the index.
            (Some(_), _) if is_by_key && self.overlay.whole_ring().is_some() => Ok(None),
            (Some((index, spans)), _) if sort.scored => {
                let ordered = Ordered::new(index, sort.clone(), spans)?;
                let rows = self.read_whole(ordered, usize::MAX, work).await?;
                Ok(rows.map(|rows| Answer { plan: "index", rows, cursor: None }))
            }
            (Some((index, spans)), _) => {
                self.next_in_order(Ordered::new(index, sort.clone(), spans)?, work).await.map(Some)
            }
            (None, Some(scoring)) => {
                let (rows, k) =
                    (self.estimate_rows(&sort.table).await?, sort.limit.unwrap_or(u64::MAX));
                let allowed = (rows / LOOKUP_COST).max(FEWEST_ROWS_ALLOWED);
                if k.saturating_mul(scoring.score.columns.len() as u64 + 1) > allowed {
                    return Ok(None);
                }
                let rest = Rest::all(sort, Algorithm::Bpa);
                let answer =
                    self.rank(rest, &scoring, Some(work.explain.rows_read + allowed), work).await?;
                if answer.is_none() {
                    work.explain
                        .steps
                        .push(format!("bpa gave up after reading {} rows", work.explain.rows_read));
                }
                Ok(answer)
            }
            (None, None) => Ok(None),
        }
    }

    pub(super) async fn next_in_order(
        &self,
        ordered: Ordered,
        work: &mut Work,
    ) -> Result<Answer, Error> {
        let (rows, left) = self.read_ordered(ordered, work).await?;
        Ok(Answer { plan: "index", rows, cursor: left.map(|left| Cursor::Ordered(Box::new(left))) })
    }

    /// Whether the table has the columns that were taken for granted, and `by` is not the name of one
    /// that was taken for an expression.
    async fn has_columns(
        &self,
        sort: &Sort,
        filter: Option<&Expression>,
        work: &mut Work,
    ) -> Result<bool, Error> {
        let found = &work.fetched.columns_found;
        if let By::Expression(text) = &sort.by {
            if found.contains(text) {
                return Ok(false);
            }
            // A column that few rows have may be in none of those that were fetched.
            if is_one_word(text) {
                let examined = self.describe(&sort.table, std::slice::from_ref(text), work).await?;
                if examined.columns_found.contains(text) {
                    return Ok(false);
                }
            }
        }
        let found = &work.fetched.columns_found;
        let mut names = by_expression(&sort.by)?.columns();
        names.extend(filter.into_iter().flat_map(Expression::columns));
        names.retain(|name| !found.contains(name));
        if names.is_empty() && (work.fetched.rows > 0 || !sort.scored) {
            return Ok(true);
        }
        let examined = self.describe(&sort.table, &names, work).await?;
        Ok(examined.rows > 0 && names.iter().all(|name| examined.columns_found.contains(name)))
    }
}

/// Whether an expression is spelt as the names of columns often are, such as `check-in` or `km/h`.
fn is_one_word(text: &str) -> bool {
    let is_name =
        |part: &str| !part.is_empty() && part.chars().all(|it| it.is_alphanumeric() || it == '_');
    text.contains(['-', '/']) && text.split(['-', '/']).all(is_name)
}

/// Where the values that `sort` wants lie in an index on its column.
fn spans(sort: &Sort) -> Vec<Span> {
    let Bounds::<Scalar> { from, to, prefix } = &sort.values;
    let kind = match prefix {
        _ if sort.scored => Span::numbers(),
        Some(prefix) => Span::texts(prefix),
        None => Span::all(),
    };
    Span::intersect(&Span::unite(vec![Span::between(from.as_ref(), to.as_ref())]), &[kind])
}
