//! DHTop (Akbarinia, Pacitti and Valduriez 2007): the indexes on a score's columns are the sorted
//! lists of a top-k algorithm, and the rows' keepers answer its lookups.

use std::ops::ControlFlow;

use futures::future::try_join_all;
use kruh_proto::{
    Error, Key, Scalar,
    index::{Entry, Index, Span},
    query::Algorithm,
};
use tokio::sync::SemaphorePermit;

use super::{
    Queries, Work,
    gather::Gathering,
    indexed::{index_on, spans_of},
    top::{Item, Lists, Reader, bpa, ta, tput},
    trail::Trail,
};
use crate::{
    index::Walk,
    sql::{Expression, Monotone},
};

const ITEM_OVERHEAD_BYTES: usize = 128;
const UNSORTED_PAGE: usize = 1024;
/// No sensible score overflows while its columns are within this.
pub(super) const MODERATE: f64 = 1e100;

/// A score, and the index on each of its columns.
pub(super) struct Scoring<'a> {
    pub score: Monotone,
    indexes: Vec<&'a Index>,
}

pub(super) enum Halt {
    /// It has read as many rows as it was given, or holds too many.
    Spent,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct IndexLists<'a, 'b> {
    queries: &'a Queries,
    walks: Vec<(Walk<'a>, Trail)>,
    gathering: &'a mut Gathering<'b>,
    work: &'a mut Work,
    most_rows: Option<u64>,
    held_bytes: Vec<SemaphorePermit<'a>>,
}

impl<'a> Scoring<'a> {
    /// The error says why the indexes are no lists for this score.
    pub fn new(by: &Expression, descends: bool, indexes: &'a [Index]) -> Result<Self, String> {
        let score = by.monotone(descends).ok_or(
            "the score is not monotone. It may add and subtract columns, multiply and divide them \
             by constants, and use min, max and sqrt",
        )?;
        let index = |(column, _): &(String, f64)| {
            index_on(indexes, column)
                .ok_or_else(|| format!("there is no index on {column:?} that is ready"))
        };
        Ok(Self { indexes: score.columns.iter().map(index).collect::<Result<_, _>>()?, score })
    }
}

impl Queries {
    /// Gathers every row that can be among the best `k`, unless `work` comes to `most_rows` first.
    /// With such a limit it also gives up once the rows are too large for one page.
    pub(super) async fn gather_top(
        &self,
        (algorithm, k): (Algorithm, usize),
        Scoring { score, indexes }: &Scoring<'_>,
        most_rows: Option<u64>,
        gathering: &mut Gathering<'_>,
        work: &mut Work,
    ) -> Result<(), Halt> {
        let filter = gathering.sort.filter.as_deref().map(Expression::parse).transpose()?;
        // Text counts as the number that it starts with, so its order says nothing of its score.
        let mut unsorted = vec![Span::texts(b"")];
        if gathering.takes_nulls {
            // A score that overflows is null too.
            let ([low, _], [_, high]) =
                (Span::around(&Scalar::Real(-MODERATE)), Span::around(&Scalar::Real(MODERATE)));
            unsorted = Span::unite(vec![Span::nulls(), low, high]);
        }
        let walks = |spans: &[Span]| -> Vec<_> {
            let walk = |((column, weight), index): (&(String, f64), &&Index)| {
                let (spans, rises) =
                    (spans_of(filter.as_ref(), column, spans), weight.is_sign_positive());
                let walk = self.indexes.walk(index.id, spans.clone(), rises, work.deadline);
                (walk, Trail::new(index.id, spans, rises))
            };
            score.columns.iter().zip(indexes).map(walk).collect()
        };
        let (sorted, walks) = (walks(&[Span::numbers()]), walks(&unsorted));
        let lists =
            IndexLists { queries: self, walks, gathering, work, most_rows, held_bytes: Vec::new() };
        let mut reader = Reader::new(lists, k);
        while !reader.lists.walks.iter().all(|(walk, _)| walk.is_over()) {
            let pages = reader.lists.entries(&vec![UNSORTED_PAGE; indexes.len()]).await?;
            reader.see(pages.iter().flatten().map(Entry::key).collect()).await?;
        }

        let mut walked = std::mem::replace(&mut reader.lists.walks, sorted);
        let ceiling = |values: &[f64]| score.ceiling(values);
        let depth = match algorithm {
            Algorithm::Ta => Some(ta::run(&mut reader, &ceiling).await?),
            Algorithm::Tput => {
                let weights: Vec<_> =
                    score.columns.iter().map(|(_, weight)| weight.abs()).collect();
                let tput::Phases { top, candidates, looked_up } =
                    tput::run(&mut reader, &ceiling, &weights).await?;
                reader.lists.work.explain.steps = vec![
                    format!("phase 1: the top {top} of each list"),
                    format!("phase 2: {candidates} more rows above the threshold"),
                    format!("phase 3: {looked_up} of them looked up"),
                ];
                None
            }
            _ => Some(bpa::run(&mut reader, &ceiling).await?),
        };
        reader.lists.work.explain.depth = depth.map(|depth| depth as u64);

        walked.append(&mut reader.lists.walks);
        for (walk, mut trail) in walked {
            if !walk.is_over() {
                trail.end_at_last_entry();
            }
            let moved = self.retrace(&trail, reader.lists.work).await?;
            reader.see(moved).await?;
        }
        Ok(())
    }
}

impl IndexLists<'_, '_> {
    async fn entries(&mut self, wanted: &[usize]) -> Result<Vec<Vec<Entry>>, Halt> {
        let reads: Vec<_> = self
            .walks
            .iter_mut()
            .zip(wanted)
            .map(|((walk, _), &wanted)| walk.next(wanted))
            .collect();
        let pages = try_join_all(reads).await?;
        self.work.spent(self.walks.iter_mut().map(|(walk, _)| walk.take_traffic()));
        self.spend(
            0,
            pages.iter().flatten().map(|entry| ITEM_OVERHEAD_BYTES + entry.bytes().len()).sum(),
        )?;
        for ((_, trail), page) in self.walks.iter_mut().zip(&pages) {
            trail.entries.extend(page.iter().cloned());
        }
        Ok(pages)
    }

    fn spend(&mut self, rows: usize, bytes: usize) -> Result<(), Halt> {
        let permit =
            self.queries.listed_bytes.try_acquire_many(bytes.try_into().unwrap_or(u32::MAX));
        self.held_bytes.push(permit.map_err(|_| Halt::Spent)?);
        let rows = self.work.explain.rows_read.saturating_add(rows as u64);
        if self.most_rows.is_some_and(|most| rows > most) { Err(Halt::Spent) } else { Ok(()) }
    }
}

impl Lists for IndexLists<'_, '_> {
    type Error = Halt;

    fn count(&self) -> usize {
        self.walks.len()
    }

    async fn read(&mut self, wanted: &[usize]) -> Result<Vec<Vec<Item>>, Halt> {
        let pages = self.entries(wanted).await?;
        let items = |(page, (_, trail)): (Vec<Entry>, &(Walk, Trail))| {
            let rises = trail.was_backward;
            let item = |entry: &Entry| {
                let (floor, ceiling) = entry.number()?;
                Some(Item { key: entry.key(), value: if rises { ceiling } else { -floor } })
            };
            page.iter().filter_map(item).collect()
        };
        Ok(pages.into_iter().zip(&self.walks).map(items).collect())
    }

    async fn look_up(&mut self, keys: &[Key]) -> Result<Vec<Option<f64>>, Halt> {
        self.spend(
            keys.len(),
            keys.iter().map(|key| ITEM_OVERHEAD_BYTES + key.bytes().len()).sum(),
        )?;
        let (sort, mut scores) = (self.gathering.sort, Vec::new());
        let take = |at: usize, fetched| {
            let score = self.gathering.offer(&keys[at], fetched);
            scores.push(score.and_then(|score| at_least(&score, sort.order.values_descend)));
            let is_in_vain = self.most_rows.is_some() && self.gathering.best.is_short;
            if is_in_vain { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        self.queries.fetch(sort, keys, self.work, take).await?;
        if scores.len() < keys.len() { Err(Halt::Spent) } else { Ok(scores) }
    }
}

/// A real that is no better than `score`, turned so that higher is better.
fn at_least(score: &Scalar, descends: bool) -> Option<f64> {
    let (floor, ceiling) = score.enclosure()?;
    Some(if descends { floor } else { -ceiling })
}
