//! Where a running query meets its client: rows go in on one side, and pages out on the other.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use kruh_proto::{
    Error, Prefix,
    report::{Explain, Json},
    select::{Cursor, Page, Tuple},
};
use kruh_types::text::format_duration;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use crate::{engine::Readers, platform::Env, sync::Signal};

/// The first page arrives soon, and later ones cost few round trips.
pub(super) const PAGE_ROWS: usize = 4096;
const PAGE_BYTES: usize = 1 << 20;
/// A page goes out after this long with whatever there is, so that the client sees progress.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// How long a client that was given rows may take to ask for more. Enough for a person.
pub(crate) const READING_TIME: Duration = Duration::from_secs(600);
/// How long one may take that has nothing to read, or has lost its connection or its last page.
pub(crate) const RETURN_TIME: Duration = Duration::from_secs(5);
/// How long the work goes on for a client that is reading.
const READ_AHEAD: Duration = Duration::from_secs(1);

pub(crate) struct Session {
    env: Env,
    readers: Arc<Readers>,
    /// How long the query may keep its client waiting, in all.
    deadline: Duration,
    state: Mutex<State>,
    changed: Signal,
}

#[derive(Default)]
struct State {
    columns: Vec<String>,
    rows: VecDeque<Tuple>,
    bytes: usize,
    missing: Vec<Prefix>,
    explain: Explain,
    outcome: Option<Result<(), Error>>,
    /// How many pages have gone out, and the last of them.
    pages: u64,
    last_page: Option<Page>,
    /// Requests that are waiting for a page.
    readers: usize,
    /// When the last one stopped waiting, and how long all have.
    read_at: Duration,
    waited: Duration,
    /// Without a reader, the work pauses at the first of these times and is given up at the second.
    pauses_at: Duration,
    expires_at: Duration,
    is_closed: bool,
    /// The turn is held until the last page has gone out.
    turn: Option<OwnedSemaphorePermit>,
}

/// A request that waits for a page. It is dropped early if its client leaves.
struct Reader<'a> {
    session: &'a Session,
    since: Duration,
    read_ahead: Duration,
    lease: Duration,
}

pub(crate) fn gone() -> Error {
    Error::unavailable(
        "the query no longer runs: the node that ran it has stopped or restarted, or has given it \
         up as unread; run it again",
    )
}

impl Session {
    pub fn new(
        env: Env,
        readers: Arc<Readers>,
        deadline: Duration,
        turn: OwnedSemaphorePermit,
    ) -> Self {
        let read_at = env.now();
        let expires_at = env.after(RETURN_TIME);
        let state = Mutex::new(State { read_at, expires_at, turn: Some(turn), ..State::default() });

        Self { env, readers, deadline, state, changed: Signal::default() }
    }

    pub async fn page(&self, cursor: Cursor, request_deadline: Duration) -> Result<Page, Error> {
        let since = self.env.now();
        let time_left = self.change(|state| {
            state.readers += 1;
            self.deadline.saturating_sub(state.waited)
        });
        let mut reader =
            Reader { session: self, since, read_ahead: Duration::ZERO, lease: RETURN_TIME };
        let wait = (request_deadline.saturating_sub(since) / 3).min(PROGRESS_INTERVAL);
        let is_ready = |state: &State| {
            state.pages != cursor.page
                || state.is_full(self.page_bytes())
                || state.outcome.is_some()
        };
        let ready = self.changed.until(|| is_ready(&self.state.lock()));
        self.env.before(since + wait.min(time_left), ready).await;

        let mut state = self.state.lock();
        if state.outcome.is_none() && self.env.now().saturating_sub(since) >= time_left {
            state.outcome = Some(Err(Error::unavailable(format!(
                "the statement did not end within its deadline of {}",
                format_duration(self.deadline)
            ))));
        }
        let page = state.page(cursor, self.page_bytes());
        // A first page that is lost starts the query again, so it need not be kept.
        state.is_closed |=
            page.as_ref().map_or(true, |page| page.next.is_none() && cursor.page == 0);
        drop(state);
        if let Ok(Page { next: Some(_), rows, .. }) = &page {
            reader.read_ahead = READ_AHEAD;
            reader.lease = if rows.is_empty() { RETURN_TIME } else { READING_TIME };
        }
        page
    }

    /// The connection over which the client got `cursor` has ended. It may have gone on over another.
    pub fn lose_reader(&self, cursor: Cursor) {
        let deadline = self.env.after(RETURN_TIME);
        self.change(|state| {
            if state.pages == cursor.page {
                state.expires_at = state.expires_at.min(deadline);
            }
        });
    }

    pub fn close(&self) {
        self.change(|state| state.is_closed = true);
    }

    /// For how long nobody has waited for a page.
    pub fn pause(&self) -> Duration {
        let state = self.state.lock();
        if state.readers > 0 {
            Duration::ZERO
        } else {
            self.env.now().saturating_sub(state.read_at)
        }
    }

    pub async fn until_abandoned(&self) {
        let look = || {
            let state = self.state.lock();
            (state.is_closed, (state.readers == 0).then_some(state.expires_at))
        };
        loop {
            let seen = look();
            let change = self.changed.until(|| look() != seen);
            match seen {
                (true, _) => return,
                (_, None) => change.await,
                (_, Some(expiry)) if self.env.before(expiry, change).await.is_none() => return,
                _ => {}
            }
        }
    }

    /// Returns when more work is of use to the client.
    pub async fn until_wanted(&self) {
        let is_wanted = |state: &State| {
            !state.is_full(self.page_bytes())
                && (state.readers > 0 || self.env.now() < state.pauses_at)
        };
        self.changed.until(|| is_wanted(&self.state.lock())).await;
    }

    pub fn push(&self, columns: &[String], rows: Vec<Tuple>) {
        self.change(|state| {
            if state.columns.is_empty() {
                state.columns = columns.to_vec();
            }
            state.bytes += rows.iter().map(|row| row.0.len()).sum::<usize>();
            state.rows.extend(rows);
        });
    }

    pub fn report(&self, explain: Explain, missing: &[Prefix]) {
        let mut state = self.state.lock();
        state.explain = explain;
        state.missing = missing.to_vec();
    }

    pub fn end(&self, outcome: Result<(), Error>) {
        self.change(|state| {
            state.outcome.get_or_insert(outcome);
        });
    }

    fn page_bytes(&self) -> usize {
        self.readers.share_bytes().min(PAGE_BYTES)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify();
        result
    }
}

impl State {
    fn is_full(&self, page_bytes: usize) -> bool {
        self.rows.len() >= PAGE_ROWS || self.bytes >= page_bytes
    }

    fn page(&mut self, cursor: Cursor, page_bytes: usize) -> Result<Page, Error> {
        if cursor.page != self.pages {
            let repeated = self.last_page.as_ref().filter(|_| cursor.page == self.pages - 1);
            return repeated.cloned().ok_or_else(|| Error::invalid("the cursor is out of step"));
        }
        self.outcome.clone().transpose()?;
        let mut rows = Vec::new();
        let mut bytes = 0;
        while rows.len() < PAGE_ROWS && bytes < page_bytes {
            let Some(row) = self.rows.pop_front() else { break };
            bytes += row.0.len();
            rows.push(row);
        }
        self.bytes -= bytes;
        self.pages += 1;
        let is_last = self.rows.is_empty() && self.outcome.is_some();
        if is_last {
            self.turn = None;
        }
        let page = Page {
            columns: self.columns.clone(),
            rows,
            next: (!is_last).then_some(Cursor { page: self.pages, ..cursor }),
            missing: self.missing.clone(),
            explain: Json(self.explain.clone()),
            changes_rows: false,
        };
        self.last_page = Some(page.clone());
        Ok(page)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        let now = self.session.env.now();
        self.session.change(|state| {
            state.readers -= 1;
            // A client that has left before its first page has no cursor to come back with.
            state.is_closed |= state.pages == 0;
            state.waited += now.saturating_sub(self.since);
            state.read_at = now;
            state.pauses_at = now + self.read_ahead;
            state.expires_at = now + self.lease;
        });
    }
}
