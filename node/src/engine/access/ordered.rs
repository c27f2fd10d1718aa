//! Rows in the order of an index. Each page starts afresh from what is left of the index, so it
//! outlasts moves and crashes.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::ControlFlow,
};

use kruh_messages::{engine::Fetched, index::Index};
use kruh_proto::{Error, Key, Place, limits, query::Row};
use kruh_sql::{
    order::{Entry, Span},
    plan::Order,
};
use serde::{Deserialize, Serialize};

use super::{
    Found, Rest, WHOLE_ANSWER_BYTES, gather::Gathering, reader::IndexReader, returned::Returned,
    visited::Visited,
};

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
    index: Index,
    #[serde(deserialize_with = "kruh_proto::codec::list")]
    spans: Vec<Span>,
    returned: Returned,
}

impl OrderedRest {
    pub fn start(index: &Index, spans: Vec<Span>) -> Self {
        Self { index: index.clone(), spans, returned: Returned::default() }
    }

    pub async fn read_page(self, reader: &mut IndexReader<'_>) -> Result<Found, Error> {
        let Self { index, spans, returned } = self;
        let (order, limit) = reader.leading();
        // The spans may come from a client's cursor.
        let mut spans = Span::unite(spans);
        if let Some(after) = reader.after() {
            spans = Span::intersect(&spans, &behind_place(after, order)?);
        }
        let allowance =
            Allowance { bytes: reader.services.readers.share_bytes(), ..Allowance::PAGE };
        let mut gathering = Gathering::new(reader, Allowance::PAGE.bytes, returned);
        let Gathered { rows, left, .. } =
            gather(reader, &index, spans, allowance, &mut gathering).await?;
        // The page ends here even if this row turns out to be a repeat.
        let reached = rows.last().map(|row| row.place.clone());
        let last = reached.as_ref().map(entry_at).transpose()?;
        let rows = without_repeats(reader, &index, rows, &gathering).await?;
        if left.is_empty() || limit == Some(rows.len() as u64) {
            return Ok(Found::whole("index", rows));
        }

        let Gathering { mut returned, sightings, .. } = gathering;
        // No write changes a row's key, so in that order none can come again.
        if !index.column.eq_ignore_ascii_case("_key") {
            let mut sighted = Vec::new();
            for row in &rows {
                let entry = entry_at(&row.place)?;
                let mut sighting = sightings[&row.place.key];
                // A long text can move past the page's end and keep its entry, with the old token.
                sighting.may_move_unmarked |=
                    entry.is_cut() && last.as_ref().is_some_and(|last| last.ties() == entry.ties());
                sighted.push((row.place.key.clone(), sighting));
            }
            returned.add_rows(sighted)?;
        }
        let rest = Rest::Ordered(Self { index, spans: left, returned });
        Ok(Found { method: "index", rows, reached, rest: Some(rest) })
    }
}

/// All the rows at once, so that none can move past the end of a page. `None` if they are too large, or
/// finding them takes more than `max_steps` entries.
pub(crate) async fn read_whole(
    reader: &mut IndexReader<'_>,
    index: &Index,
    spans: Vec<Span>,
    max_steps: u64,
) -> Result<Option<Vec<Row>>, Error> {
    let mut allowance = Allowance::WHOLE_ANSWER;
    allowance.steps = max_steps.min(allowance.steps as u64) as usize;
    let mut gathering = Gathering::new(reader, allowance.bytes, Returned::default());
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
    let mut visited = Visited::new(index.id, spans.clone(), order.values_descend);
    let unread = follow(reader, index, &mut visited, &mut page, gathering).await?;
    let has_enough = limit.is_some_and(|limit| page.rows as u64 >= limit);
    // Where pages follow, rows can slip behind between them anyway.
    if unread.is_empty() || has_enough {
        let moved = visited.retrace(reader).await?;
        let take = |at: usize, fetched| {
            gathering.offer(&moved[at], fetched);
            ControlFlow::Continue(())
        };
        reader.fetch(&moved, take).await?;
    }

    let (mut rows, has_dropped_rows) = gathering.finish()?;
    let may_be_trimmed =
        has_dropped_rows || gathering.sorter.window.rows == Some(rows.len() as u64);
    // A row that has moved into the unread spans must wait for the rows before it.
    while let Some(last) = rows.last() {
        let entry = entry_at(&last.place)?;
        if !unread.iter().any(|span| span.contains(entry.bytes())) {
            break;
        }
        rows.pop();
    }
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

/// Fetches the row of each entry until the page is full. Cuts `visited` down to what it has passed,
/// and returns the rest.
async fn follow(
    reader: &mut IndexReader<'_>,
    index: &Index,
    visited: &mut Visited,
    page: &mut Progress,
    gathering: &mut Gathering,
) -> Result<Vec<Span>, Error> {
    let order = gathering.order;
    let mut unread = visited.spans.clone();
    let mut queue = VecDeque::new();
    let mut is_last = false;
    let mut stale = Vec::new();
    // The entries of the rows that the walk has met too early, as it does while they are rewritten.
    let mut awaited = BTreeSet::new();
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
            if current.as_ref() != Some(&entry) && stale.len() < limits::KEYS_IN_REQUEST {
                stale.push(entry.clone());
            }
            // A row is ranked by the value that it has. If that lies further on, others may come before
            // it, so it fills the page only when the walk is there.
            let is_taken = gathering.offer(key, fetched).is_some();
            match current.filter(|_| is_taken) {
                Some(current) if is_behind(&current, &entry, order) => {
                    awaited.insert(current);
                }
                Some(_) => page.rows += 1,
                None => page.rows += usize::from(awaited.remove(&entry)),
            }
            page.steps += 1;
            page.row_bytes = gathering.sorter.buffer.bytes();
            page.is_out_of_room = gathering.sorter.has_dropped_rows;
            page.entry_bytes += entry.bytes().len();
            visited.entries.insert(entry.clone());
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
    if !unread.is_empty() {
        let passed = page.last.as_ref().map(|last| behind(last, order.reversed()));
        visited.spans = Span::intersect(&visited.spans, &passed.unwrap_or_default());
    }
    Ok(unread)
}

/// Leaves out the rows that may have come on an earlier page, at another place. Their tokens are
/// read after the rows were, so each is at least that of the write that put its row here.
async fn without_repeats(
    reader: &mut IndexReader<'_>,
    index: &Index,
    rows: Vec<Row>,
    gathering: &Gathering,
) -> Result<Vec<Row>, Error> {
    let mut rewritten = BTreeMap::new();
    let mut spans = Vec::new();
    for row in &rows {
        let sighting = gathering.sightings[&row.place.key];
        if let Some(highest) = gathering.returned.token_to_check(sighting)? {
            let entry = entry_at(&row.place)?;
            spans.push(Span { start: entry.bytes().clone(), end: entry.successor() });
            rewritten.insert(row.place.key.clone(), highest);
        }
    }
    let mut walk = reader.walk(index.id, spans, false);
    for (entry, token) in walk.next_with_tokens(usize::MAX).await? {
        let key = entry.key();
        if rewritten.get(key.bytes()).is_some_and(|highest| token <= *highest) {
            rewritten.remove(key.bytes());
        }
    }
    reader.report.spent([walk.take_traffic()]);
    Ok(rows.into_iter().filter(|row| !rewritten.contains_key(&row.place.key)).collect())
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

fn is_behind(entry: &Entry, other: &Entry, order: Order) -> bool {
    entry != other && behind(other, order).iter().any(|span| span.contains(entry.bytes()))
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
