//! Rows in the order of an index. Each page starts afresh from what is left of the index.

use std::{collections::VecDeque, ops::ControlFlow};

use kruh_messages::{engine::Fetched, index::Index};
use kruh_proto::{Error, Key, Place, limits, query::Row};
use kruh_sql::{
    order::{Entry, Span},
    plan::Order,
};
use serde::{Deserialize, Serialize};

use super::{Found, Rest, WHOLE_ANSWER_BYTES, gather::Gathering, reader::IndexReader};

/// How much one page may take.
#[derive(Clone, Copy)]
struct Allowance {
    rows: u64,
    /// The bytes of rows and entries.
    bytes: usize,
    /// The entries, whether their rows match or not.
    steps: usize,
}

impl Allowance {
    /// A page ends after so many steps even if no row matched, so that the client sees progress.
    const PAGE: Self = Self { rows: 4096, bytes: limits::BATCH_BYTES, steps: 32_768 };
    const WHOLE_ANSWER: Self = Self {
        rows: limits::TOP_K as u64,
        bytes: WHOLE_ANSWER_BYTES,
        steps: 2 * limits::TOP_K as usize,
    };
}

/// What is left of an answer.
#[derive(Serialize, Deserialize)]
pub(crate) struct OrderedRest {
    pub index: Index,
    #[serde(deserialize_with = "kruh_proto::codec::list")]
    spans: Vec<Span>,
}

impl OrderedRest {
    pub fn start(index: &Index, spans: Vec<Span>) -> Self {
        Self { index: index.clone(), spans }
    }

    pub async fn read_page(self, reader: &mut IndexReader<'_>) -> Result<Found, Error> {
        let Self { index, spans } = self;
        let (order, limit) = reader.leading();
        // The spans may come from a client's cursor.
        let mut spans = Span::unite(spans);
        if let Some(after) = reader.after() {
            spans = Span::intersect(&spans, &behind_place(after, order)?);
        }
        let allowance =
            Allowance { bytes: reader.services.readers.share_bytes(), ..Allowance::PAGE };
        let mut gathering = Gathering::new(reader, Allowance::PAGE.bytes);
        let Gathered { rows, left, .. } =
            gather(reader, &index, spans, allowance, &mut gathering).await?;
        if left.is_empty() || limit == Some(rows.len() as u64) {
            return Ok(Found::whole("index", rows));
        }
        let reached = rows.last().map(|row| row.place.clone());
        let rest = Rest::Ordered(Self { index, spans: left });
        Ok(Found { method: "index", rows, reached, rest: Some(rest) })
    }
}

/// All the rows at once. `None` if they are too large, or finding them takes more than `max_steps` entries.
pub(crate) async fn read_whole(
    reader: &mut IndexReader<'_>,
    index: &Index,
    spans: Vec<Span>,
    max_steps: u64,
) -> Result<Option<Vec<Row>>, Error> {
    let mut allowance = Allowance::WHOLE_ANSWER;
    allowance.steps = max_steps.min(allowance.steps as u64) as usize;
    let mut gathering = Gathering::new(reader, allowance.bytes);
    let gathered = gather(reader, index, spans, allowance, &mut gathering).await?;
    Ok((gathered.left.is_empty() || gathered.has_all_wanted).then_some(gathered.rows))
}

/// How far a page has come.
struct Progress {
    allowance: Allowance,
    wanted: usize,
    /// The rows that tie with the last wanted one are wanted too.
    takes_ties: bool,
    rows: usize,
    is_out_of_room: bool,
    row_bytes: usize,
    entry_bytes: usize,
    steps: usize,
    last: Option<Entry>,
}

impl Progress {
    /// Whether the page takes the next entry, which may not be known yet.
    fn takes(&self, next: Option<&Entry>) -> bool {
        let tied =
            self.last.as_ref().filter(|last| next.is_none_or(|next| next.ties() == last.ties()));
        // Long texts that start alike are in no order until all are fetched, so a page cannot end among them.
        if tied.is_some_and(Entry::is_cut) {
            return true;
        }
        !self.is_spent() && (self.rows < self.wanted || (self.takes_ties && tied.is_some()))
    }

    fn is_spent(&self) -> bool {
        self.is_out_of_room
            || self.row_bytes + self.entry_bytes >= self.allowance.bytes
            || self.steps >= self.allowance.steps
    }

    /// How many entries to read next: those that are still wanted, and as many more as the filter has
    /// rejected, so that it takes few rounds. Among ties past the wanted rows, the batches double.
    fn batch(&self) -> usize {
        let rejected = self.steps - self.rows;
        (self.wanted.abs_diff(self.rows) + rejected).clamp(1, limits::KEYS_IN_REQUEST)
    }
}

struct Gathered {
    rows: Vec<Row>,
    /// The spans in which the later rows lie.
    left: Vec<Span>,
    has_all_wanted: bool,
}

/// The first rows in `spans`.
async fn gather(
    reader: &mut IndexReader<'_>,
    index: &Index,
    spans: Vec<Span>,
    allowance: Allowance,
    gathering: &mut Gathering,
) -> Result<Gathered, Error> {
    let (order, limit) = reader.leading();
    let mut page = Progress {
        allowance,
        wanted: limit.unwrap_or(u64::MAX).min(allowance.rows) as usize,
        takes_ties: !reader.physical.plan.returns_records,
        rows: 0,
        is_out_of_room: false,
        row_bytes: 0,
        entry_bytes: 0,
        steps: 0,
        last: None,
    };
    let unread = follow(reader, index, spans.clone(), &mut page, gathering).await?;
    let has_enough = limit.is_some_and(|limit| page.rows as u64 >= limit);
    let (rows, has_dropped_rows) = gathering.finish()?;
    let may_be_trimmed =
        has_dropped_rows || gathering.sorter.window.rows == Some(rows.len() as u64);
    let left = match rows.last() {
        Some(last) if may_be_trimmed => Span::intersect(&spans, &behind_place(&last.place, order)?),
        _ => unread,
    };
    let has_all_wanted = if page.takes_ties {
        has_enough && !has_dropped_rows && !page.is_spent()
    } else {
        limit == Some(rows.len() as u64)
    };
    Ok(Gathered { rows, left, has_all_wanted })
}

/// Fetches the row of each entry in `unread` until the page is full, and returns the spans that are left.
async fn follow(
    reader: &mut IndexReader<'_>,
    index: &Index,
    mut unread: Vec<Span>,
    page: &mut Progress,
    gathering: &mut Gathering,
) -> Result<Vec<Span>, Error> {
    let order = gathering.order;
    let mut queue = VecDeque::new();
    let mut is_last = false;
    let mut stale = Vec::new();
    while !unread.is_empty() && page.takes(queue.front()) {
        if queue.is_empty() {
            (queue, is_last) = next_entries(reader, index, &unread, order, page.batch()).await?;
            if !page.takes(queue.front()) {
                break;
            }
        }
        let keys: Vec<_> = queue.iter().take(page.batch()).map(Entry::key).collect();
        let take = |at: usize, fetched: Fetched| {
            let Some(entry) = queue.pop_front_if(|next| page.takes(Some(next))) else {
                return ControlFlow::Break(());
            };
            let key = &keys[at];
            let current = fetched.found.as_ref().map(|(_, value)| Entry::new(value, key));
            // A row is taken at the entry of the value that it has, and so only once.
            if current.as_ref() == Some(&entry) {
                page.rows += usize::from(gathering.offer(key, fetched).is_some());
            } else if stale.len() < limits::KEYS_IN_REQUEST {
                stale.push(entry.clone());
            }
            page.steps += 1;
            page.row_bytes = gathering.sorter.buffer.bytes();
            page.is_out_of_room = gathering.sorter.has_dropped_rows;
            page.entry_bytes += entry.bytes().len();
            page.last = Some(entry);
            if page.takes(queue.front()) {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        reader.fetch(&keys, take).await?;
        if is_last && queue.is_empty() {
            unread.clear();
        } else if let Some(last) = &page.last {
            unread = Span::intersect(&unread, &behind(last, order));
        }
    }
    reader.services.collector.report_stale(index, stale);
    Ok(unread)
}

/// The first entries of `spans` in `order`, and whether they are all.
async fn next_entries(
    reader: &mut IndexReader<'_>,
    index: &Index,
    spans: &[Span],
    order: Order,
    wanted: usize,
) -> Result<(VecDeque<Entry>, bool), Error> {
    let mut walk = reader.walk(index.id, spans.to_vec(), order.values_descend);
    let mut entries = walk.next(wanted).await?;
    let is_last = walk.is_over();
    reader.report.spent([walk.take_traffic()]);
    if order.values_descend == order.keys_descend {
        return Ok((entries.into(), is_last));
    }
    // Ties go against the walk, so of the last value it has only the end.
    if let Some(ties) = entries.last().map(Entry::ties).filter(|_| !is_last) {
        entries.retain(|entry| !ties.contains(entry.bytes()));
        if entries.is_empty() {
            let spans = Span::intersect(spans, &[ties]);
            let mut walk = reader.walk(index.id, spans, order.keys_descend);
            let entries = walk.next(wanted).await?;
            reader.report.spent([walk.take_traffic()]);
            return Ok((entries.into(), false));
        }
    }
    entries.chunk_by_mut(|entry, next| entry.ties() == next.ties()).for_each(<[_]>::reverse);
    Ok((entries.into(), is_last))
}

/// The entries that come after `entry`.
fn behind(entry: &Entry, order: Order) -> Vec<Span> {
    let all = Span::all();
    let ties = entry.ties();
    let tied = if order.keys_descend {
        Span { start: ties.start.clone(), end: entry.bytes().to_vec().into() }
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
    let entry = entry_at(place)?;
    let mut spans = behind(&entry, order);
    spans.extend(entry.is_cut().then(|| entry.ties()));
    Ok(Span::unite(spans))
}

fn entry_at(place: &Place) -> Result<Entry, Error> {
    Ok(Entry::new(&place.value, &Key::try_from(place.key.clone())?))
}
