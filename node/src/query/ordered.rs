//! Rows in the order of an index. Each page starts afresh from what is left of the index, so it
//! outlasts moves and crashes.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::ControlFlow,
};

use kruh_proto::{
    Error, Key,
    index::{Entry, Index, Span},
    limits,
    query::{Fetched, Order, Place, Row, Sort},
};
use serde::{Deserialize, Serialize};

use super::{
    Queries, Work, gather::Gathering, merge::PAGE_ROWS, narrow::WHOLE_ANSWER_BYTES,
    returned::Returned, trail::Trail,
};

/// How much one page may take.
#[derive(Clone, Copy)]
struct Room {
    rows: u64,
    /// Of rows and entries.
    bytes: usize,
    /// The entries, whether their rows match or not.
    steps: usize,
}

impl Room {
    /// It ends after so many steps even if no row matched, so that the client sees progress.
    const PAGE: Self = Self { rows: PAGE_ROWS, bytes: limits::BATCH_BYTES, steps: 32_768 };
    const WHOLE_ANSWER: Self = Self {
        rows: limits::TOP_K as u64,
        bytes: WHOLE_ANSWER_BYTES,
        steps: 2 * limits::TOP_K as usize,
    };
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ordered {
    index: Index,
    /// Its `by` is the index's column, and its `after` and `limit` follow the pages.
    sort: Sort,
    /// What is left to read.
    #[serde(deserialize_with = "kruh_proto::codec::list")]
    spans: Vec<Span>,
    returned: Returned,
}

impl Ordered {
    pub fn new(index: &Index, sort: Sort, mut spans: Vec<Span>) -> Result<Self, Error> {
        if let Some(after) = &sort.after {
            spans = Span::intersect(&spans, &behind_place(after, sort.order)?);
        }
        Ok(Self { index: index.clone(), sort, spans, returned: Returned::default() })
    }
}

/// How far a page has come.
struct Progress {
    room: Room,
    wanted: usize,
    rows: usize,
    row_bytes: usize,
    entry_bytes: usize,
    steps: usize,
    last: Option<Entry>,
}

impl Progress {
    fn new(room: Room, limit: Option<u64>) -> Self {
        let wanted = limit.unwrap_or(u64::MAX).min(room.rows) as usize;
        Self { room, wanted, rows: 0, row_bytes: 0, entry_bytes: 0, steps: 0, last: None }
    }

    /// Whether it takes the next entry, which may not be known yet. Long texts that start alike are
    /// in no order until all are fetched, so a page cannot end among them.
    fn takes(&self, next: Option<&Entry>) -> bool {
        let is_alike =
            |last: &Entry| last.is_cut() && next.is_none_or(|next| next.ties() == last.ties());
        let has_room = self.rows < self.wanted
            && self.row_bytes + self.entry_bytes < self.room.bytes
            && self.steps < self.room.steps;
        has_room || self.last.as_ref().is_some_and(is_alike)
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
        let Ordered { index, sort, spans, returned } = ordered;
        // They may come from a client's cursor.
        let spans = Span::unite(spans);
        let mut gathering = Gathering::new(&sort, Room::PAGE.bytes, returned);
        let (rows, left) =
            self.gather_in_order(&index, spans, Room::PAGE, &mut gathering, work).await?;
        let after = rows.last().map(|row| row.place.clone()).or(sort.after.clone());
        let rows = self.without_repeats(&index, rows, &gathering, work).await?;
        let limit = sort.limit.map(|limit| limit - rows.len() as u64);
        if left.is_empty() || limit == Some(0) {
            return Ok((rows, None));
        }

        let Gathering { mut returned, sightings, .. } = gathering;
        // No write changes a row's key, so in that order none can come again.
        if !index.column.eq_ignore_ascii_case("_key") {
            let last = after.as_ref().map(entry_at).transpose()?;
            let mut sighted = Vec::new();
            for row in &rows {
                let (entry, mut sighting) = (entry_at(&row.place)?, sightings[&row.place.key]);
                // A long text can move past the page's end and keep its entry, with the old ticket.
                sighting.may_move_unmarked |=
                    entry.is_cut() && last.as_ref().is_some_and(|last| last.ties() == entry.ties());
                sighted.push((row.place.key.clone(), sighting));
            }
            returned.add_rows(sighted)?;
        }
        let sort = Sort { after, limit, ..sort };
        Ok((rows, Some(Ordered { index, sort, spans: left, returned })))
    }

    /// All the rows at once, so that none can move past the end of a page. `None` if they are too
    /// large, or finding them takes more than `most_steps` entries.
    pub(super) async fn read_whole(
        &self,
        ordered: Ordered,
        most_steps: usize,
        work: &mut Work,
    ) -> Result<Option<Vec<Row>>, Error> {
        let Ordered { index, sort, spans, returned } = ordered;
        let room = Room { steps: most_steps.min(Room::WHOLE_ANSWER.steps), ..Room::WHOLE_ANSWER };
        let mut gathering = Gathering::new(&sort, room.bytes, returned);
        // SQL orders nulls too, and top-k takes only numbers.
        gathering.takes_nulls = !sort.scored;
        let (rows, left) = self.gather_in_order(&index, spans, room, &mut gathering, work).await?;
        let is_whole = left.is_empty() || sort.limit == Some(rows.len() as u64);
        Ok(is_whole.then_some(rows))
    }

    /// The first rows in `spans`, and the spans in which the later ones lie.
    async fn gather_in_order(
        &self,
        index: &Index,
        spans: Vec<Span>,
        room: Room,
        gathering: &mut Gathering<'_>,
        work: &mut Work,
    ) -> Result<(Vec<Row>, Vec<Span>), Error> {
        let sort = gathering.sort;
        let mut page = Progress::new(room, sort.limit);
        let mut trail = Trail::new(index.id, spans.clone(), sort.order.values_descend);
        let unread = self.follow(index, &mut trail, &mut page, gathering, work).await?;
        // Where pages follow, rows can slip behind between them anyway.
        if unread.is_empty() || sort.limit.is_some_and(|limit| page.rows as u64 >= limit) {
            let moved = self.retrace(&trail, work).await?;
            let take = |at: usize, fetched| {
                gathering.offer(&moved[at], fetched);
                ControlFlow::Continue(())
            };
            self.fetch(sort, &moved, work, take).await?;
        }

        let (mut rows, is_short) = gathering.finish();
        let may_be_trimmed = is_short || sort.limit == Some(rows.len() as u64);
        // A row that has moved into the unread spans must wait for the rows before it.
        while let Some(last) = rows.last() {
            let entry = entry_at(&last.place)?;
            if !unread.iter().any(|span| span.contains(entry.bytes())) {
                break;
            }
            rows.pop();
        }
        let left = match rows.last() {
            Some(last) if may_be_trimmed => {
                Span::intersect(&spans, &behind_place(&last.place, sort.order)?)
            }
            _ => unread,
        };
        Ok((rows, left))
    }

    /// Fetches the row of each entry until the page is full. Cuts `trail` down to what it has passed,
    /// and returns the rest.
    async fn follow(
        &self,
        index: &Index,
        trail: &mut Trail,
        page: &mut Progress,
        gathering: &mut Gathering<'_>,
        work: &mut Work,
    ) -> Result<Vec<Span>, Error> {
        let (sort, mut unread) = (gathering.sort, trail.spans.clone());
        let (mut queue, mut is_last, mut stale) = (VecDeque::new(), false, Vec::new());
        while !unread.is_empty() && page.takes(queue.front()) {
            if queue.is_empty() {
                (queue, is_last) =
                    self.next_entries(index, &unread, sort.order, page.batch(), work).await?;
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
                // A row whose value has changed is ranked by the new one. If that lies further on,
                // others may come before it, so it does not fill the page.
                let is_taken = gathering.offer(key, fetched).is_some();
                if is_taken && current.is_some_and(|it| !is_behind(&it, &entry, sort.order)) {
                    page.rows += 1;
                }
                page.steps += 1;
                page.row_bytes = gathering.best.bytes;
                page.entry_bytes += entry.bytes().len();
                trail.entries.insert(entry.clone());
                page.last = Some(entry);
                if page.takes(queue.front()) {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            };
            self.fetch(sort, &keys, work, take).await?;
            if is_last && queue.is_empty() {
                unread.clear();
            } else if let Some(last) = &page.last {
                unread = Span::intersect(&unread, &behind(last, sort.order));
            }
        }
        self.indexes.report_stale(index, stale);
        if !unread.is_empty() {
            let Order { values_descend, keys_descend } = sort.order;
            let reversed = Order { values_descend: !values_descend, keys_descend: !keys_descend };
            let passed = page.last.as_ref().map(|last| behind(last, reversed));
            trail.spans = Span::intersect(&trail.spans, &passed.unwrap_or_default());
        }
        Ok(unread)
    }

    /// Leaves out the rows that may have come on an earlier page, at another place. Their tickets are
    /// read after the rows were, so each is at least that of the write that put its row here.
    async fn without_repeats(
        &self,
        index: &Index,
        rows: Vec<Row>,
        gathering: &Gathering<'_>,
        work: &mut Work,
    ) -> Result<Vec<Row>, Error> {
        let mut rewritten = BTreeMap::new();
        let mut spans = Vec::new();
        for row in &rows {
            let sighting = gathering.sightings[&row.place.key];
            if let Some(highest) = gathering.returned.ticket_to_check(sighting)? {
                let entry = entry_at(&row.place)?;
                spans.push(Span { start: entry.bytes().clone(), end: entry.successor() });
                rewritten.insert(row.place.key.clone(), highest);
            }
        }
        let mut walk = self.indexes.walk(index.id, spans, false, work.deadline);
        for (entry, ticket) in walk.next_with_tickets(usize::MAX).await? {
            let key = entry.key();
            if rewritten.get(key.bytes()).is_some_and(|highest| ticket <= *highest) {
                rewritten.remove(key.bytes());
            }
        }
        work.spent([walk.take_traffic()]);
        Ok(rows.into_iter().filter(|row| !rewritten.contains_key(&row.place.key)).collect())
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

fn is_behind(entry: &Entry, other: &Entry, order: Order) -> bool {
    entry != other && behind(other, order).iter().any(|span| span.contains(entry.bytes()))
}

/// The entries whose rows may come after `place`.
pub(super) fn behind_place(place: &Place, order: Order) -> Result<Vec<Span>, Error> {
    let entry = entry_at(place)?;
    let mut spans = behind(&entry, order);
    spans.extend(entry.is_cut().then(|| entry.ties()));
    Ok(Span::unite(spans))
}

fn entry_at(place: &Place) -> Result<Entry, Error> {
    Ok(Entry::new(&place.value, &Key::try_from(place.key.clone())?))
}
