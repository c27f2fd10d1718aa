//! Joins the gets, or the puts, that wait for the same keeper into one request.
//!
//! The requests that are made before the runtime next gets round to sending travel together, and so do those
//! that come while the keeper is busy with earlier ones. One that finds no other under way leaves at once.
//! One that the keeper declines costs a second round trip.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kruh_proto::{
    Id, Key, Live, TableName,
    client::{Answer, Operation, Put},
    limits,
};
use parking_lot::Mutex;
use tokio::{
    runtime::{self, Handle},
    sync::{Semaphore, oneshot},
    time::{Instant, timeout},
};

use crate::{
    Error, Version,
    open_requests::OpenRequests,
    session::{Node, Session, unexpected_answer},
};

/// A joined request of this size still takes the link's lane for small frames.
const REQUEST_BYTES: usize = limits::SMALL_FRAME_BYTES - 256;
/// What a request takes besides its key and its value.
const OVERHEAD_BYTES: usize = 16;
/// A larger request gains nothing by being joined.
const MAX_JOINED_BYTES: usize = REQUEST_BYTES / 4;

/// A list waits while this many others are on their way to its keeper, and grows meanwhile. Otherwise each answer
/// would scatter its callers' next requests over all keepers, in ever smaller lists.
const LISTS_IN_FLIGHT: usize = 2;
const MAX_TURN_WAIT: Duration = Duration::from_millis(2);

/// After a keeper has declined all that it was sent, as for a table with an index, none are joined for this long.
const DECLINED_PAUSE: Duration = Duration::from_secs(1);

/// A request's outcome, or `None` if it has had no effect and must be sent alone.
type Outcome<R> = Option<Result<<R as Joinable>::Reply, Error>>;
type Waiting<R> = (R, Instant, oneshot::Sender<Outcome<R>>);

/// A runtime, a keeper and a table. Requests never wait for another runtime, which may be idle.
type ListId = (runtime::Id, Id, TableName);

/// A kind of request that can be joined.
pub(crate) trait Joinable: Sized + Send + 'static {
    type Reply: Send;

    fn joiner(session: &Session) -> &Joiner<Self>;
    fn size(&self) -> usize;
    fn operation(table: TableName, requests: Vec<Self>) -> Operation;
    fn outcomes(answer: Answer) -> Option<Vec<Outcome<Self>>>;
    /// The outcome of a request to which no answer has come that fits.
    fn unanswered() -> Error;
}

pub(crate) struct Joiner<R: Joinable> {
    state: Mutex<State<R>>,
    open: OpenRequests,
}

struct State<R: Joinable> {
    /// The requests that are about to be sent. Each list has a task that will send it.
    lists: HashMap<ListId, Vec<Waiting<R>>>,
    /// The tables whose requests go alone, each with until when.
    declined: BTreeMap<TableName, Instant>,
    turns: HashMap<Id, Arc<Semaphore>>,
}

impl<R: Joinable> Default for Joiner<R> {
    fn default() -> Self {
        let state =
            State { lists: HashMap::new(), declined: BTreeMap::new(), turns: HashMap::new() };
        Self { state: state.into(), open: OpenRequests::default() }
    }
}

impl<R: Joinable> Joiner<R> {
    fn turns_at(&self, keeper: Id) -> Arc<Semaphore> {
        let turns = &mut self.state.lock().turns;
        turns.retain(|_, turns| Arc::strong_count(turns) > 1);
        turns.entry(keeper).or_insert_with(|| Semaphore::new(LISTS_IN_FLIGHT).into()).clone()
    }

    fn has_declined(&self, table: &TableName) -> bool {
        self.state.lock().declined.get(table).is_some_and(|until| Instant::now() < *until)
    }

    fn note_declined(&self, table: &TableName) {
        let (declined, now) = (&mut self.state.lock().declined, Instant::now());
        declined.retain(|_, until| now < *until);
        declined.insert(table.clone(), now + DECLINED_PAUSE);
    }
}

/// Sends `request` with others, if the keeper of `position` is known.
pub(crate) async fn send_joined<R: Joinable>(
    session: &Arc<Session>,
    table: &TableName,
    position: Id,
    request: R,
    deadline: Instant,
) -> Outcome<R> {
    if request.size() > MAX_JOINED_BYTES {
        return None;
    }
    let keeper = session.keeper_of(position)?;
    let joiner = R::joiner(session);
    if joiner.has_declined(table) {
        return None;
    }
    let (_open, others) = joiner.open.begin();
    if others == 0 {
        return match Box::pin(exchange(session, &keeper, table, vec![request], deadline)).await {
            Ok(mut outcomes) => outcomes.remove(0),
            Err(error) => Some(Err(error)),
        };
    }
    let (reply, outcome) = oneshot::channel();
    let runtime = Handle::current().id();
    let is_first = {
        let mut state = joiner.state.lock();
        let list = state.lists.entry((runtime, keeper.id, table.clone())).or_default();
        list.push((request, deadline, reply));
        list.len() == 1
    };
    if is_first {
        tokio::spawn(
            Sender::<R> {
                session: session.clone(),
                runtime,
                keeper,
                table: table.clone(),
                list: None,
            }
            .run(),
        );
    }
    outcome.await.unwrap_or_else(|_| Some(Err(R::unanswered())))
}

/// Sends one list.
struct Sender<R: Joinable> {
    session: Arc<Session>,
    runtime: runtime::Id,
    keeper: Node,
    table: TableName,
    /// `None` while the list is still open to others.
    list: Option<Vec<Waiting<R>>>,
}

impl<R: Joinable> Sender<R> {
    async fn run(mut self) {
        let turns = R::joiner(&self.session).turns_at(self.keeper.id);
        let _turn = timeout(MAX_TURN_WAIT, turns.acquire()).await;
        // The tasks that are ready may have requests too.
        tokio::task::yield_now().await;
        let mut parts: Vec<Vec<_>> = Vec::new();
        let mut bytes = 0;
        for waiting in std::mem::take(self.close_list()) {
            let size = waiting.0.size() + OVERHEAD_BYTES;
            bytes += size;
            match parts.last_mut() {
                Some(part) if part.len() < limits::JOINED_REQUESTS && bytes <= REQUEST_BYTES => {
                    part.push(waiting)
                }
                _ => {
                    parts.push(vec![waiting]);
                    bytes = size;
                }
            }
        }
        let sends: Vec<_> = parts
            .into_iter()
            .map(|part| send(&self.session, &self.keeper, &self.table, part))
            .collect();
        join_all(sends).await;
    }

    fn close_list(&mut self) -> &mut Vec<Waiting<R>> {
        let take = || {
            R::joiner(&self.session).state.lock().lists.remove(&(
                self.runtime,
                self.keeper.id,
                self.table.clone(),
            ))
        };
        self.list.get_or_insert_with(|| take().unwrap_or_default())
    }
}

/// A runtime that ends drops its tasks, and a client may outlive it.
impl<R: Joinable> Drop for Sender<R> {
    fn drop(&mut self) {
        for (_, _, reply) in self.close_list().drain(..) {
            let _ = reply.send(None);
        }
    }
}

async fn send<R: Joinable>(
    session: &Session,
    keeper: &Node,
    table: &TableName,
    part: Vec<Waiting<R>>,
) {
    let deadline = part[0].1;
    let (requests, replies): (Vec<_>, Vec<_>) =
        part.into_iter().map(|(request, _, reply)| (request, reply)).unzip();
    match exchange(session, keeper, table, requests, deadline).await {
        Ok(outcomes) => {
            for (reply, outcome) in replies.into_iter().zip(outcomes) {
                let _ = reply.send(outcome);
            }
        }
        Err(error) => {
            for reply in replies {
                let _ = reply.send(Some(Err(error.clone())));
            }
        }
    }
}

/// Gives an outcome for each request.
async fn exchange<R: Joinable>(
    session: &Session,
    keeper: &Node,
    table: &TableName,
    requests: Vec<R>,
    deadline: Instant,
) -> Result<Vec<Outcome<R>>, Error> {
    let count = requests.len();
    let operation = R::operation(table.clone(), requests);
    let answer = session.request_until(operation, Some(keeper.clone()), deadline).await?;
    let outcomes =
        R::outcomes(answer).filter(|outcomes| outcomes.len() == count).ok_or_else(R::unanswered)?;
    if outcomes.iter().all(Option::is_none) {
        R::joiner(session).note_declined(table);
    }
    Ok(outcomes)
}

pub(crate) type Get = Key;

impl Joinable for Get {
    type Reply = Option<Live>;

    fn joiner(session: &Session) -> &Joiner<Self> {
        &session.gets
    }

    fn size(&self) -> usize {
        self.bytes().len()
    }

    fn operation(table: TableName, keys: Vec<Self>) -> Operation {
        Operation::JoinedGets { table, keys }
    }

    fn outcomes(answer: Answer) -> Option<Vec<Outcome<Self>>> {
        let Answer::Values(values) = answer else { return None };
        Some(values.into_iter().map(|value| value.map(Ok)).collect())
    }

    fn unanswered() -> Error {
        unexpected_answer()
    }
}

impl Joinable for Put {
    type Reply = Version;

    fn joiner(session: &Session) -> &Joiner<Self> {
        &session.puts
    }

    fn size(&self) -> usize {
        let (key, value, _) = self;
        key.bytes().len() + value.len()
    }

    fn operation(table: TableName, records: Vec<Self>) -> Operation {
        Operation::JoinedPuts { table, records }
    }

    fn outcomes(answer: Answer) -> Option<Vec<Outcome<Self>>> {
        let Answer::Versions(versions) = answer else { return None };
        Some(versions)
    }

    fn unanswered() -> Error {
        Error::outcome_unknown(unexpected_answer())
    }
}
