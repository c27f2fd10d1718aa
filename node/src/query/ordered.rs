//! Rows in the order of an index. Each page starts afresh from what is left of the index, so it
//! outlasts moves and crashes.

use std::{collections::VecDeque, ops::ControlFlow};

use kruh_proto::{
    Error, Key,
    index::{Entry, Index, Span},
    limits,
    query::{Fetched, Order, Place, Row, Sort},
};
use serde::{Deserialize, Serialize};

use super::{
    Queries, Work,
    gather::{Gathering, Returned},
    merge::PAGE_ROWS,
};

/// A page ends after this many entries even if no row matched, so that the client sees progress.
const MOST_STEPS: usize = 32_768;

#[derive(Serialize, Deserialize)]
pub(super) struct Ordered {
    index: Index,
    /// Its `by` is the index's column, and its `after` and `limit` follow the pages.
    sort: Sort,
    /// What is left to read.
    #[serde(deserialize_with = "kruh_proto::codec::list")]
    spans: Vec<Span>,
    pub takes_nulls: bool,
    returned: Returned,
}

impl Ordered {
    pub fn new(index: &Index, sort: Sort, mut spans: Vec<Span>) -> Result<Self, Error> {
        if let Some(after) = &sort.after {
            spans = Span::intersect(&spans, &behind_place(after, sort.order)?);
        }
        Ok(Self {
            index: index.clone(),
            sort,
            spans,
            takes_nulls: false,
            returned: Returned::default(),
        })
    }
}

/// How far a page has come.
struct Progress {
    wanted: usize,
    rows: usize,
    bytes: usize,
    steps: usize,
    last: Option<Entry>,
}

impl Progress {
    fn new(limit: Option<u64>) -> Self {
        let wanted = limit.unwrap_or(u64::MAX).min(PAGE_ROWS) as usize;
        Self { wanted, rows: 0, bytes: 0, steps: 0, last: None }
    }

    /// Whether it takes the next entry, which may not be known yet. Long texts that start alike are
    /// in no order until all are fetched, so a page cannot end among them.
    fn takes(&self, next: Option<&Entry>) -> bool {
        let is_alike =
            |last: &Entry| last.is_cut() && next.is_none_or(|next| next.ties() == last.ties());
        (self.rows < self.wanted && self.bytes < limits::BATCH_BYTES && self.steps < MOST_STEPS)
            || self.last.as_ref().is_some_and(is_alike)
    }

    /// What is still wanted, and as many more as were in vain, so that a filter takes few rounds.
    fn batch(&self) -> usize {
        (self.wanted.abs_diff(self.rows) + self.steps - self.rows).clamp(1, limits::KEYS_IN_REQUEST)
    }
}

impl Queries {
    /// One page, and what is left.
    pub(super) async fn read_ordered(
        &self,
        ordered: Ordered,
        work: &mut Work,
    ) -> Result<(Vec<Row>, Option<Ordered>), Error> {
        let Ordered { index, sort, spans, takes_nulls, returned } = ordered;
        // They may come from a client's cursor.
        let spans = Span::unite(spans);
        let mut gathering = Gathering::new(&sort, limits::BATCH_BYTES, returned);
        gathering.takes_nulls = takes_nulls;
        let unread = self.gather_in_order(&index, spans.clone(), &mut gathering, work).await?;
        let (rows, is_short) = gathering.finish();
        let (limit, last) =
            (sort.limit.map(|limit| limit - rows.len() as u64), rows.last().map(|row| &row.place));
        let spans = match last.filter(|_| is_short) {
            Some(last) => Span::intersect(&spans, &behind_place(last, sort.order)?),
            None => unread,
        };
        if spans.is_empty() || limit == Some(0) {
            return Ok((rows, None));
        }
        let (returned, after) = (gathering.remember(&rows), last.cloned().or(sort.after.clone()));
        Ok((
            rows,
            Some(Ordered {
                index,
                sort: Sort { after, limit, ..sort },
                spans,
                takes_nulls,
                returned,
            }),
        ))
    }

    /// Returns the spans that it has not come to.
    async fn gather_in_order(
        &self,
        index: &Index,
        mut spans: Vec<Span>,
        gathering: &mut Gathering<'_>,
        work: &mut Work,
    ) -> Result<Vec<Span>, Error> {
        let sort = gathering.sort;
        let mut page = Progress::new(sort.limit);
        let (mut queue, mut is_last, mut stale) = (VecDeque::new(), false, Vec::new());
        while !spans.is_empty() && page.takes(queue.front()) {
            if queue.is_empty() {
                (queue, is_last) =
                    self.next_entries(index, &spans, sort.order, page.batch(), work).await?;
            }
            let keys: Vec<_> = queue.iter().take(page.batch()).map(Entry::key).collect();
            let take = |at: usize, fetched: Fetched| {
                let Some(entry) = queue.pop_front_if(|next| page.takes(Some(next))) else {
                    return Ok(ControlFlow::Break(()));
                };
                let key = &keys[at];
                if fetched.found.as_ref().is_some_and(|(_, value)| Entry::new(value, key) == entry)
                {
                    page.rows += usize::from(gathering.offer(key, fetched)?.is_some());
                } else if stale.len() < limits::KEYS_IN_REQUEST {
                    stale.push(entry.clone());
                }
                (page.steps, page.bytes, page.last) =
                    (page.steps + 1, gathering.best.bytes, Some(entry));
                Ok(if page.takes(queue.front()) {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                })
            };
            self.fetch(sort, &keys, work, take).await?;
            if is_last && queue.is_empty() {
                spans.clear();
            } else if let Some(last) = &page.last {
                spans = Span::intersect(&spans, &behind(last, sort.order));
            }
        }
        self.indexes.report_stale(index, stale);
        Ok(spans)
    }

    /// The first entries of `spans` in `order`, and whether they are all.
    async fn next_entries(
        &self,
        index: &Index,
        spans: &[Span],
        order: Order,
        wanted: usize,
        work: &mut Work,
    ) -> Result<(VecDeque<Entry>, bool), Error> {
        let mut walk =
            self.indexes.walk(index.id, spans.to_vec(), order.values_descend, work.deadline);
        let (mut entries, is_last) = (walk.next(wanted).await?, walk.is_over());
        work.spent([walk.take_traffic()]);
        if order.values_descend == order.keys_descend {
            return Ok((entries.into(), is_last));
        }
        // Ties go against the walk, so of the last value it has only the end.
        if let Some(ties) = entries.last().map(Entry::ties).filter(|_| !is_last) {
            entries.retain(|entry| !ties.contains(entry.bytes()));
            if entries.is_empty() {
                let spans = Span::intersect(spans, &[ties]);
                let mut walk =
                    self.indexes.walk(index.id, spans, order.keys_descend, work.deadline);
                let entries = walk.next(wanted).await?;
                work.spent([walk.take_traffic()]);
                return Ok((entries.into(), false));
            }
        }
        entries.chunk_by_mut(|entry, next| entry.ties() == next.ties()).for_each(<[_]>::reverse);
        Ok((entries.into(), is_last))
    }
}

/// The entries that come after `entry`.
fn behind(entry: &Entry, order: Order) -> Vec<Span> {
    let (all, ties) = (Span::all(), entry.ties());
    let tied = if order.keys_descend {
        Span { start: ties.start.clone(), end: entry.bytes().clone() }
    } else {
        Span { start: entry.successor(), end: ties.end.clone() }
    };
    let others = if order.values_descend {
        Span { end: ties.start, ..all }
    } else {
        Span { start: ties.end, ..all }
    };
    Span::unite(vec![tied, others])
}

/// The entries whose rows may come after `place`.
fn behind_place(place: &Place, order: Order) -> Result<Vec<Span>, Error> {
    let entry = Entry::new(&place.value, &Key::try_from(place.key.clone())?);
    let mut spans = behind(&entry, order);
    spans.extend(entry.is_cut().then(|| entry.ties()));
    Ok(Span::unite(spans))
}
