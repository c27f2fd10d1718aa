//! A keeper's part of a query that is ordered by value: its matching rows, sorted into a run.
//!
//! A run holds the snapshot that it was made from, so it outlasts a change of keeper, and a row that
//! is rewritten meanwhile cannot come twice. Only a window of its places is in memory; the next
//! window takes another pass over the same snapshot.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_proto::{
    Error, Id, Key, Prefix, Record, RecordKey, Scalar, limits,
    query::{Batch, Bounds, By, Examined, Place, Quota, Row, Run, Sort},
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{best::Best, columns::Notes, merge::is_full};
use crate::{
    seam::{Env, Failure},
    sql::{Expression, Fields},
    storage::Snapshot,
};

/// About 200,000 places with short keys. Top-k needs none: its `k` is bounded.
const WINDOW_BYTES: usize = 16 << 20;
/// Past either of these, the runs that have been idle longest are dropped.
const HELD_BYTES: usize = 256 << 20;
const MOST_RUNS: usize = 1024;
/// Long enough for a person paging through an answer.
const IDLE_LIFETIME: Duration = Duration::from_secs(600);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
const CONCURRENT_SORTS: usize = 4;

/// What a run is made from.
struct Source {
    snapshot: Snapshot,
    covered: Vec<Prefix>,
    sort: Sort,
    by: Expression,
    filter: Option<Expression>,
}

/// The places that follow `after`, in order.
struct Window {
    after: Option<Place>,
    places: Vec<Place>,
    bytes: usize,
    /// Places were left out for lack of room.
    has_more: bool,
}

struct Held {
    source: Arc<Source>,
    window: Arc<Window>,
    used_at: Duration,
}

pub(super) struct Runs {
    env: Env,
    held: Mutex<BTreeMap<u64, Held>>,
    sorting: Arc<Semaphore>,
}

pub(super) fn by_expression(by: &By) -> Result<Expression, Error> {
    match by {
        By::Column(name) => Ok(Expression::column(name)),
        By::Expression(text) => Expression::parse(text),
    }
}

/// Whether a row with this value can be part of the answer.
pub(super) fn counts(sort: &Sort, value: &Scalar) -> bool {
    let Bounds { from, to, prefix } = &sort.values;
    let is_of_kind = match value {
        Scalar::Null => false,
        Scalar::Text(text) => {
            !sort.scored && prefix.as_ref().is_none_or(|prefix| text.starts_with(prefix))
        }
        Scalar::Integer(_) | Scalar::BigInteger(_) | Scalar::Real(_) => prefix.is_none(),
    };
    is_of_kind
        && from.as_ref().is_none_or(|from| from <= value)
        && to.as_ref().is_none_or(|to| value <= to)
}

impl Runs {
    pub fn new(env: Env) -> Self {
        Self { env, held: Mutex::default(), sorting: Arc::new(Semaphore::new(CONCURRENT_SORTS)) }
    }

    /// Sorts the rows in `covered`. There is no run if none matches.
    pub async fn create(
        &self,
        holder: Id,
        snapshot: Snapshot,
        covered: Vec<Prefix>,
        sort: Sort,
    ) -> Result<(Option<Run>, Examined), Failure> {
        if sort.scored && sort.limit.is_none_or(|k| k > limits::TOP_K.into()) {
            return Err(Error::invalid("k is too large").into());
        }
        let by = by_expression(&sort.by)?;
        let filter = sort.filter.as_deref().map(Expression::parse).transpose()?;
        let source = Arc::new(Source { snapshot, covered, sort, by, filter });
        let (window, matches, examined) = self.fill(&source, source.sort.after.clone()).await?;
        if window.places.is_empty() {
            return Ok((None, examined));
        }
        let ties = window.places.chunk_by(|place, next| place.value == next.value);
        let scores = ties
            .filter(|_| source.sort.scored)
            .map(|tied| (tied[0].value.clone(), tied.len() as u32));
        let rows = matches.min(source.sort.limit.unwrap_or(u64::MAX));
        let run = Run { holder, id: self.env.random(), rows, scores: scores.collect() };
        self.hold(run.id, source, window.into());
        Ok((Some(run), examined))
    }

    /// The run's rows behind `after`.
    pub async fn read(
        &self,
        run: u64,
        after: Option<Place>,
        quota: Quota,
    ) -> Result<Batch, Failure> {
        let (source, mut window) = {
            let mut held = self.held.lock();
            let held = held
                .get_mut(&run)
                .ok_or_else(|| Failure::unavailable("it no longer holds this query's rows"))?;
            held.used_at = self.env.now();
            (held.source.clone(), held.window.clone())
        };
        let (order, mut rows_read) = (source.sort.order, 0);
        let is_passed =
            |place: &Place| after.as_ref().is_some_and(|after| order.compare(place, after).is_le());
        let is_before_window = !window.after.as_ref().is_none_or(is_passed);
        if is_before_window || (window.has_more && window.places.last().is_none_or(is_passed)) {
            let (next, _, examined) = self.fill(&source, after.clone()).await?;
            (window, rows_read) = (next.into(), examined.rows);
            self.hold(run, source.clone(), window.clone());
        }
        let start = window.places.partition_point(is_passed);
        let mut batch = self.env.blocking(move || source.fetch(&window, start, quota)).await?;
        batch.examined.rows = rows_read;
        Ok(batch)
    }

    pub fn release(&self, run: u64) {
        self.held.lock().remove(&run);
    }

    /// Drops the runs that their clients have abandoned.
    pub async fn expire(&self) {
        loop {
            self.env.tick(EXPIRY_INTERVAL).await;
            let now = self.env.now();
            self.held.lock().retain(|_, held| now < held.used_at + IDLE_LIFETIME);
        }
    }

    async fn fill(
        &self,
        source: &Arc<Source>,
        after: Option<Place>,
    ) -> Result<(Window, u64, Examined), Failure> {
        let deadline = self.env.after(Duration::from_millis(source.sort.timeout_ms));
        let permit = self.sorting.clone().acquire_owned().await;
        let (source, env) = (source.clone(), self.env.clone());
        let pass = move || {
            let _permit = permit;
            source.window(after, || env.now() > deadline)
        };
        self.env.blocking(pass).await
    }

    fn hold(&self, run: u64, source: Arc<Source>, window: Arc<Window>) {
        let mut held = self.held.lock();
        held.remove(&run);
        while held.len() >= MOST_RUNS
            || held.values().map(|held| held.window.bytes).sum::<usize>() + window.bytes
                > HELD_BYTES
        {
            let Some((&idlest, _)) = held.iter().min_by_key(|(_, held)| held.used_at) else {
                break;
            };
            held.remove(&idlest);
        }
        held.insert(run, Held { source, window, used_at: self.env.now() });
    }
}

impl Source {
    /// One pass over the table. Also gives the number of all matches behind `after`.
    fn window(
        &self,
        after: Option<Place>,
        is_late: impl Fn() -> bool,
    ) -> Result<(Window, u64, Examined), Failure> {
        let Sort { table, order, by: By::Column(by) | By::Expression(by), .. } = &self.sort;
        let mut names = self.by.columns();
        names.extend(self.filter.iter().flat_map(Expression::columns).chain([by.clone()]));
        let (mut notes, mut matches) = (Notes::new(names), 0);
        let most_bytes = if self.sort.scored { usize::MAX } else { WINDOW_BYTES };
        let mut best = Best::new(*order, self.sort.limit, most_bytes);
        let everything = Bounds { from: None, to: None, prefix: None };
        let records = self.snapshot.scan(table, &everything, None, false);
        for scanned in records.take_while(|_| !self.covered.is_empty()) {
            if is_late() {
                return Err(Failure::unavailable("sorting its rows takes longer than the timeout"));
            }
            let Some((key, value)) = scanned?.to_row(&self.covered)? else { continue };
            let row = Fields::new(&key, &value);
            notes.take(&row);
            let place = self.sort_value(&row).map(|value| Place { value, key: key.clone() });
            row.work()?;
            let is_ahead = |place: &Place| {
                after.as_ref().is_none_or(|after| order.compare(place, after).is_gt())
            };
            if let Some(place) = place.filter(is_ahead) {
                matches += 1;
                best.offer(place);
            }
        }
        best.trim();
        let window =
            Window { after, places: best.items, bytes: best.bytes, has_more: best.is_short };
        Ok((window, matches, notes.examined))
    }

    fn sort_value(&self, row: &Fields) -> Option<Scalar> {
        let value = self.by.evaluate(row);
        (counts(&self.sort, &value) && self.filter.as_ref().is_none_or(|filter| filter.holds(row)))
            .then_some(value)
    }

    fn fetch(&self, window: &Window, start: usize, quota: Quota) -> Result<Batch, Failure> {
        let (mut batch, mut bytes) = (Batch::default(), 0);
        for place in &window.places[start..] {
            let key = RecordKey::new(&self.sort.table, &Key::try_from(place.key.clone())?);
            let Some(live) = self.snapshot.record(&key)?.and_then(Record::into_live) else {
                return Err(Failure::unavailable("a row is gone from its snapshot"));
            };
            bytes += place.size() + live.value.len();
            batch.rows.push(Row::new(place.clone(), live));
            if is_full(quota, batch.rows.len(), bytes) {
                break;
            }
        }
        if window.has_more || start + batch.rows.len() < window.places.len() {
            batch.frontier = batch.rows.last().map(|row| row.place.clone());
        }
        Ok(batch)
    }
}
