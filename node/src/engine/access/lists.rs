//! DHTop (Akbarinia, Pacitti and Valduriez, "Processing top-k queries in distributed hash tables", 2007):
//! the indexes on a score's columns are the sorted lists of TA, BPA or TPUT, and the rows' keepers answer
//! their random accesses.

use std::ops::ControlFlow;

use futures::future::try_join_all;
use kruh_messages::index::Index;
use kruh_proto::{
    Error, Key, Scalar, limits,
    query::{Algorithm, Row},
};
use kruh_sql::{
    Monotone,
    order::{Entry, Span},
    plan::{Leading, misfit},
};
use tokio::sync::SemaphorePermit;

use super::{Found, Rest, WHOLE_ANSWER_BYTES, gather::Gathering, index_on, reader::IndexReader};
use crate::{
    engine::top::{Item, Lists, Reader, bpa, ta, tput},
    index::Walk,
};

const ITEM_OVERHEAD_BYTES: usize = 128;
const UNSORTED_PAGE: usize = 1024;
/// No sensible score overflows while its columns are within this.
const MODERATE: f64 = 1e100;

/// A score, and the index on each of its columns.
pub(crate) struct Scoring<'a> {
    score: Monotone,
    indexes: Vec<&'a Index>,
}

impl<'a> Scoring<'a> {
    /// The error says why the indexes are no lists for this score.
    pub fn new(leading: &Leading, indexes: &'a [Index]) -> Result<Self, String> {
        let score = leading.by.monotone(leading.order.values_descend).ok_or(
            "the score is not monotone. It may add and subtract columns, multiply and divide them \
             by constants, and use min, max and sqrt",
        )?;
        let index = |(column, _): &(String, f64)| {
            index_on(indexes, column)
                .ok_or_else(|| format!("there is no index on {column:?} that is ready"))
        };
        Ok(Self { indexes: score.columns.iter().map(index).collect::<Result<_, _>>()?, score })
    }

    pub fn lists(&self) -> usize {
        self.indexes.len()
    }

    /// Any other score can be text, or null where its columns are not.
    pub fn is_always_a_number(&self) -> bool {
        self.score.is_linear && self.score.is_finite_within(MODERATE)
    }
}

enum Halt {
    /// The algorithm has read as many rows as it was given, or holds too many.
    Spent,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) fn name_of(algorithm: Algorithm) -> &'static str {
    match algorithm {
        Algorithm::Ta => "ta",
        Algorithm::Tput => "tput",
        _ => "bpa",
    }
}

/// The next page by the algorithm that the user has chosen. That runs again for each page.
pub(crate) async fn rank_page(
    reader: &mut IndexReader<'_>,
    indexes: &[Index],
    algorithm: Algorithm,
) -> Result<Found, Error> {
    let method = name_of(algorithm);
    let cannot = |cause: &str| Error::invalid(format!("{method} cannot be used: {cause}"));
    let leading = reader.physical.leading().ok_or_else(misfit)?;
    let scoring = Scoring::new(&leading, indexes).map_err(|cause| cannot(&cause))?;
    if algorithm == Algorithm::Tput && !scoring.score.is_linear {
        return Err(cannot("the score is not a weighted sum; ta and bpa take it"));
    }
    let mut gathering = Gathering::new(reader, WHOLE_ANSWER_BYTES);
    match gather_top(reader, algorithm, &scoring, None, &mut gathering).await {
        Ok(()) => {}
        Err(Halt::Spent) => {
            return Err(cannot("the node has no memory for so much of the table; fd needs none"));
        }
        Err(Halt::Failed(error)) => return Err(error),
    }
    let (rows, has_dropped_rows) = gathering.finish()?;
    if !has_dropped_rows {
        return Ok(Found::whole(method, rows));
    }
    let reached = rows.last().map(|row| row.place.clone());
    Ok(Found { method, rows, reached, rest: Some(Rest::Ranked) })
}

/// All the wanted rows by BPA, unless they are too large or that takes more than `allowed` reads.
pub(crate) async fn read_whole(
    reader: &mut IndexReader<'_>,
    scoring: &Scoring<'_>,
    allowed: u64,
) -> Result<Option<Vec<Row>>, Error> {
    let mut gathering = Gathering::new(reader, WHOLE_ANSWER_BYTES);
    let max_rows = reader.report.totals.rows_read.saturating_add(allowed);
    let is_done =
        match gather_top(reader, Algorithm::Bpa, scoring, Some(max_rows), &mut gathering).await {
            Ok(()) => true,
            Err(Halt::Spent) => false,
            Err(Halt::Failed(error)) => return Err(error),
        };
    let (rows, has_dropped_rows) = gathering.finish()?;
    // In a statement that descends, the nulls come behind too few scores, and were not looked for.
    let (order, wanted) = reader.leading();
    let scored = rows.iter().filter(|row| row.place.value != Scalar::Null).count() as u64;
    let lacks_nulls = !reader.physical.plan.returns_records
        && order.values_descend
        && wanted.is_some_and(|wanted| scored < wanted);
    if is_done && !has_dropped_rows && !lacks_nulls {
        return Ok(Some(rows));
    }
    let totals = &mut reader.report.totals;
    totals.steps.push(format!("bpa gave up after reading {} rows", totals.rows_read));
    Ok(None)
}

/// Gathers every row that can be among the best, unless the query comes to `max_rows` first. With such a
/// limit it also gives up once the rows are too large for one page.
async fn gather_top(
    table: &mut IndexReader<'_>,
    algorithm: Algorithm,
    Scoring { score, indexes }: &Scoring<'_>,
    max_rows: Option<u64>,
    gathering: &mut Gathering,
) -> Result<(), Halt> {
    let (order, wanted) = table.leading();
    let k = wanted.unwrap_or(0).min(limits::TOP_K.into()) as usize;
    // Text counts as the number that it starts with, so its order says nothing of its score.
    let mut unsorted = vec![Span::texts(b"")];
    if !table.physical.plan.returns_records && !order.values_descend {
        // Nulls come first in a statement, and a score that overflows is null too.
        let [low, _] = Span::around(&Scalar::Real(-MODERATE));
        let [_, high] = Span::around(&Scalar::Real(MODERATE));
        unsorted = Span::unite(vec![Span::nulls(), low, high]);
    }
    let start_walks = |kind: &[Span]| {
        let mut walks = Vec::new();
        for ((column, weight), index) in score.columns.iter().zip(indexes) {
            let spans =
                Span::intersect(kind, &table.source().spans(column).unwrap_or(vec![Span::all()]));
            let rises = weight.is_sign_positive();
            walks.push((table.walk(index.id, spans, rises), rises));
        }
        walks
    };
    let sorted = start_walks(&[Span::numbers()]);
    let walks = start_walks(&unsorted);
    let mut reader =
        Reader::new(IndexLists { table, walks, gathering, max_rows, held_bytes: Vec::new() }, k);
    while !reader.lists.walks.iter().all(|(walk, _)| walk.is_over()) {
        let pages = reader.lists.entries(&vec![UNSORTED_PAGE; indexes.len()]).await?;
        reader.see(pages.iter().flatten().map(Entry::key).collect()).await?;
    }

    reader.lists.walks = sorted;
    let ceiling = |values: &[f64]| score.ceiling(values);
    let depth = match algorithm {
        Algorithm::Ta => Some(ta::run(&mut reader, &ceiling).await?),
        Algorithm::Tput => {
            let weights: Vec<_> = score.columns.iter().map(|(_, weight)| weight.abs()).collect();
            let tput::Phases { top, candidates, looked_up } =
                tput::run(&mut reader, &ceiling, &weights).await?;
            reader.lists.table.report.totals.steps = vec![
                format!("phase 1: the top {top} of each list"),
                format!("phase 2: {candidates} more rows above the threshold"),
                format!("phase 3: {looked_up} of them looked up"),
            ];
            None
        }
        _ => Some(bpa::run(&mut reader, &ceiling).await?),
    };
    reader.lists.table.report.totals.depth = depth.map(|depth| depth as u64);

    Ok(())
}

struct IndexLists<'r, 'a> {
    table: &'r mut IndexReader<'a>,
    /// Each with whether the score rises with its column.
    walks: Vec<(Walk<'a>, bool)>,
    gathering: &'r mut Gathering,
    max_rows: Option<u64>,
    held_bytes: Vec<SemaphorePermit<'a>>,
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
        self.table.report.spent(self.walks.iter_mut().map(|(walk, _)| walk.take_traffic()));
        self.spend(
            0,
            pages.iter().flatten().map(|entry| ITEM_OVERHEAD_BYTES + entry.bytes().len()).sum(),
        )?;
        Ok(pages)
    }

    fn spend(&mut self, rows: usize, bytes: usize) -> Result<(), Halt> {
        let permit = self
            .table
            .services
            .worker
            .listed_bytes
            .try_acquire_many(bytes.try_into().unwrap_or(u32::MAX));
        self.held_bytes.push(permit.map_err(|_| Halt::Spent)?);
        let rows = self.table.report.totals.rows_read.saturating_add(rows as u64);
        if self.max_rows.is_some_and(|max_rows| rows > max_rows) {
            Err(Halt::Spent)
        } else {
            Ok(())
        }
    }
}

impl Lists for IndexLists<'_, '_> {
    type Error = Halt;

    fn count(&self) -> usize {
        self.walks.len()
    }

    async fn read(&mut self, wanted: &[usize]) -> Result<Vec<Vec<Item>>, Halt> {
        let pages = self.entries(wanted).await?;
        let items = |(page, &(_, rises)): (Vec<Entry>, &(Walk, bool))| {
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
        let descends = self.gathering.order.values_descend;
        let mut scores = Vec::new();
        let take = |at: usize, fetched| {
            let score = self.gathering.offer(&keys[at], fetched);
            scores.push(score.and_then(|score| at_least(&score, descends)));
            let is_in_vain = self.max_rows.is_some() && self.gathering.sorter.has_dropped_rows;
            if is_in_vain { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        self.table.fetch(keys, take).await?;
        if scores.len() < keys.len() { Err(Halt::Spent) } else { Ok(scores) }
    }
}

/// A real that is no better than `score`, turned so that higher is better.
fn at_least(score: &Scalar, descends: bool) -> Option<f64> {
    let (floor, ceiling) = score.enclosure()?;
    Some(if descends { floor } else { -ceiling })
}
