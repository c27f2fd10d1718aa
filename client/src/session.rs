//! Gets one request to a node and its answer back, and decides when it is safe to try again.

use std::{
    fmt,
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_proto::{
    Address, Cluster, Id,
    client::{Answer, Operation, Put, Request, Response, Shortcut},
    codec, limits,
    link::{self, CallError, Caller, Connection, DialError, Identity, Pass, Rejection, Served},
};
use kruh_types::text::format_duration;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use crate::{
    Error, ErrorKind,
    addresses::Addresses,
    batch_sizer::BatchSizer,
    joiner::{Get, Joiner},
    keeper_cache::KeeperCache,
    open_requests::OpenRequests,
    put_batch::LiveKeepers,
};

/// A node gives up at the deadline and says why. This is how long its answer is waited for.
const ANSWER_GRACE: Duration = Duration::from_millis(500);
/// The pause between tries starts here, and doubles up to the maximum.
const MIN_RETRY_PAUSE: Duration = Duration::from_millis(2);
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The bytes of writes in flight. Further writes wait in the client, since a node would turn them
/// away after they have been sent.
const MAX_WRITE_BYTES_IN_FLIGHT: usize = limits::FRAME_BYTES;
/// The pause before a node that is still starting is dialled again.
const STARTING_PAUSE: Duration = Duration::from_millis(20);
/// The head start that each node has over the next one.
const DIAL_STAGGER: Duration = Duration::from_millis(100);
/// Behind a published port no learnt address answers, and must not hold up the error for long.
const LEARNT_DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a keeper may be silent before requests go to the home node, which knows who is up.
pub(crate) const KEEPER_TIMEOUT: Duration = Duration::from_secs(1);
/// Keeps deadlines within what a clock can hold.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// What it takes to open a link.
pub(crate) struct Dialer {
    identity: Identity,
    pass: Option<Pass>,
    /// The cluster of the first node to answer. A node of another cluster would say that keys do
    /// not exist.
    cluster: OnceLock<Cluster>,
    addresses: Arc<Addresses>,
}

/// An open link, and the node at its other end.
#[derive(Clone)]
pub(crate) struct Node {
    pub id: Id,
    address: Arc<Address>,
    pub connection: Arc<Connection>,
}

impl Node {
    /// Sends a request once, to this node and no other.
    pub async fn ask(
        &self,
        operation: Operation,
        timeout: Duration,
    ) -> Result<Response, CallError> {
        self.connection.call(&Request { timeout_ms: timeout.as_millis() as u64, operation }).await
    }
}

/// Two links to one node differ, since one of them may have failed.
impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connection, &other.connection)
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(f)
    }
}

impl Dialer {
    pub async fn dial(&self, address: &Address, expected: Option<Id>) -> Result<Node, DialError> {
        let pass = self.pass.as_ref();
        let (connection, welcome) =
            link::dial(address, expected, &self.identity, pass, Caller::Client).await?;
        if *self.cluster.get_or_init(|| welcome.cluster) != welcome.cluster {
            return Err(Rejection::OtherCluster(welcome.cluster).into());
        }
        for learnt in &welcome.neighbours {
            self.addresses.learn(learnt);
        }
        Ok(Node {
            id: welcome.node.id,
            address: address.clone().into(),
            connection: connection.into(),
        })
    }
}

/// Which nodes may take a request.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Given,
    Any,
}

pub(crate) struct Session {
    pub addresses: Arc<Addresses>,
    pub timeout: Duration,
    pub batch_sizer: BatchSizer,
    pub live_keepers: LiveKeepers,
    pub gets: Joiner<Get>,
    /// All the gets, also those that are not joined.
    pub open_gets: OpenRequests,
    pub puts: Joiner<Put>,
    dialer: Arc<Dialer>,
    /// The node that takes requests for which no keeper is known. The lock is held while a home
    /// node is dialled.
    home: tokio::sync::Mutex<Option<Node>>,
    pub keeper_cache: Arc<KeeperCache>,
    write_permits: Semaphore,
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Session").field("nodes", &self.addresses.given()).finish_non_exhaustive()
    }
}

impl Session {
    pub fn new(nodes: Vec<Address>, pass: Option<Pass>, timeout: Duration) -> Self {
        let addresses = Arc::new(Addresses::new(nodes));
        let dialer = Arc::new(Dialer {
            identity: Identity::generate(),
            pass,
            cluster: OnceLock::new(),
            addresses: addresses.clone(),
        });
        Self {
            addresses,
            timeout: timeout.min(MAX_TIMEOUT),
            batch_sizer: BatchSizer::default(),
            live_keepers: LiveKeepers::default(),
            gets: Joiner::default(),
            open_gets: OpenRequests::default(),
            puts: Joiner::default(),
            dialer: dialer.clone(),
            home: tokio::sync::Mutex::new(None),
            keeper_cache: Arc::new(KeeperCache::new(dialer)),
            write_permits: Semaphore::new(MAX_WRITE_BYTES_IN_FLIGHT),
        }
    }

    pub async fn connect(&self) -> Result<(), Error> {
        self.home(Choice::Any, Instant::now() + self.timeout).await.map(drop)
    }

    /// Runs `operation`, at the keeper of `position` if that is known and can be reached.
    pub async fn request(
        &self,
        operation: Operation,
        position: Option<Id>,
    ) -> Result<Answer, Error> {
        let keeper = position.and_then(|position| self.keeper_of(position));
        self.request_until(operation, keeper, self.deadline()).await
    }

    /// Runs `operation`, at `keeper` if that can be reached.
    pub async fn request_until(
        &self,
        operation: Operation,
        keeper: Option<Node>,
        deadline: Instant,
    ) -> Result<Answer, Error> {
        let (answer, _) = self.exchange(operation, keeper, None, deadline).await?;
        Ok(answer)
    }

    /// When a request that begins now is given up.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    pub fn learn(&self, shortcut: Shortcut, from: &Node) {
        if shortcut.keeper.id != from.id {
            self.addresses.learn(&shortcut.keeper.address);
        }
        self.keeper_cache.learn(shortcut, from);
    }

    pub fn keeper_of(&self, position: Id) -> Option<Node> {
        self.keeper_cache.keeper_of(position)
    }

    /// Runs `operation` at `node` while the link to that is open, and tells which node answered.
    pub async fn request_at(
        &self,
        node: Option<&Node>,
        operation: Operation,
    ) -> Result<(Answer, Node), Error> {
        self.exchange(operation, None, node, self.deadline()).await
    }

    /// Runs `operation` at `keeper` or `pinned` if that can be reached, and tells which node answered.
    pub async fn exchange(
        &self,
        operation: Operation,
        keeper: Option<Node>,
        pinned: Option<&Node>,
        deadline: Instant,
    ) -> Result<(Answer, Node), Error> {
        let mut in_doubt = None;
        match self.send_until_answered(operation, keeper, pinned, deadline, &mut in_doubt).await {
            // These would say that no try has had an effect.
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Denied) => {
                Err(in_doubt.unwrap_or(error))
            }
            outcome => outcome,
        }
    }

    /// Notes in `in_doubt` when a write with an idempotency key is sent again after an unknown outcome.
    async fn send_until_answered(
        &self,
        operation: Operation,
        mut cached_keeper: Option<Node>,
        pinned: Option<&Node>,
        deadline: Instant,
        in_doubt: &mut Option<Error>,
    ) -> Result<(Answer, Node), Error> {
        // `leave` is about the node that gets it, so no other may stand in.
        let choice =
            if matches!(operation, Operation::Leave { .. }) { Choice::Given } else { Choice::Any };
        let has_id =
            matches!(&operation, Operation::Transact(transaction) if transaction.id.is_some());
        let mut request = Request { timeout_ms: 0, operation };
        let writes = request.writes();
        let mut pause = MIN_RETRY_PAUSE;
        let _permit =
            if writes { Some(self.acquire_write_permit(&request, deadline).await?) } else { None };

        loop {
            let mut give_up_at = deadline + ANSWER_GRACE;
            // A silent keeper is forgotten at this time, while a write still waits for its answer.
            let mut forget_at = give_up_at;
            let node = match cached_keeper.take() {
                // The home node has nobody to stand in for it sooner.
                Some(keeper) if self.is_home(&keeper) => keeper,
                Some(keeper) if writes && !has_id => {
                    forget_at = Instant::now() + KEEPER_TIMEOUT;
                    keeper
                }
                Some(keeper) => {
                    give_up_at = Instant::now() + KEEPER_TIMEOUT.min(self.timeout / 2);
                    keeper
                }
                None => match pinned {
                    Some(node) if node.connection.is_open() => node.clone(),
                    Some(node) => Box::pin(self.reconnect(node, deadline)).await?,
                    None => Box::pin(self.home(choice, deadline)).await?,
                },
            };
            let left = deadline.saturating_duration_since(Instant::now());
            request.timeout_ms = left.as_millis() as u64;
            let mut call = pin!(node.connection.call(&request));
            let mut answer = timeout_at(give_up_at.min(forget_at), &mut call).await;
            if answer.is_err() && forget_at < give_up_at {
                // This write cannot be sent again, but later ones need not follow it.
                self.keeper_cache.forget(node.id);
                answer = timeout_at(give_up_at, call).await;
            }
            let failure = match answer {
                Ok(Ok(Response { outcome, shortcut })) => {
                    if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
                        self.avoid(&node);
                    } else if let Some(shortcut) = shortcut {
                        self.learn(shortcut, &node);
                    }
                    return outcome.map(|answer| (answer, node.clone()));
                }
                Ok(Err(failure)) => failure,
                Err(_) => {
                    self.avoid(&node);
                    CallError::Lost("it does not answer".to_owned())
                }
            };
            let cause = format!("{}: {failure}", node.address);
            if has_id && matches!(failure, CallError::Lost(_)) {
                *in_doubt = Some(Error::outcome_unknown(&cause));
            }
            match failure {
                CallError::Lost(_) if writes && !has_id => {
                    return Err(Error::outcome_unknown(cause));
                }
                CallError::Unreadable => return Err(Error::invalid(cause)),
                _ if Instant::now() >= deadline => return Err(Error::unavailable(cause)),
                _ => sleep_until(deadline.min(Instant::now() + pause)).await,
            }
            pause = MAX_RETRY_PAUSE.min(2 * pause);
        }
    }

    /// A node still holds a query after the link to it has broken. If the node itself is gone, any
    /// other says that the query no longer runs.
    async fn reconnect(&self, node: &Node, deadline: Instant) -> Result<Node, Error> {
        let dial = self.dialer.dial(&node.address, Some(node.id));
        match timeout_at(deadline.min(Instant::now() + LEARNT_DIAL_TIMEOUT), dial).await {
            Ok(Ok(node)) => Ok(node),
            _ => self.home(Choice::Any, deadline).await,
        }
    }

    async fn acquire_write_permit(
        &self,
        write: &Request,
        deadline: Instant,
    ) -> Result<SemaphorePermit<'_>, Error> {
        let bytes = codec::encoded_len(write).min(MAX_WRITE_BYTES_IN_FLIGHT) as u32;
        if let Ok(permit) = self.write_permits.try_acquire_many(bytes) {
            return Ok(permit);
        }
        match timeout_at(deadline, self.write_permits.acquire_many(bytes)).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(Error::unavailable("this client's earlier writes did not end in time")),
        }
    }

    pub fn is_home(&self, node: &Node) -> bool {
        let home = self.home.try_lock();
        home.is_ok_and(|home| home.as_ref() == Some(node))
    }

    /// Turns to other nodes, since this one may be frozen or cut off from its peers. The requests
    /// that it has can still be answered.
    fn avoid(&self, node: &Node) {
        self.keeper_cache.forget(node.id);
        if let Ok(mut home) = self.home.try_lock()
            && home.take_if(|home| home == node).is_some()
        {
            self.addresses.avoid(&node.address);
        }
    }

    async fn home(&self, choice: Choice, deadline: Instant) -> Result<Node, Error> {
        let mut failures = Vec::new();
        let connect = async {
            let mut home = self.home.lock().await;
            if let Some(node) = home.as_ref()
                && node.connection.is_open()
                && (choice == Choice::Any || self.addresses.given().contains(&*node.address))
            {
                return Some(node.clone());
            }
            loop {
                match self.dial_any(choice).await {
                    Ok(node) => return Some(home.insert(node).clone()),
                    Err(errors) => failures = errors,
                }
                if !failures.iter().any(|(_, error)| is_starting(error)) {
                    return None;
                }
                sleep(STARTING_PAUSE).await;
            }
        };
        if let Ok(Some(node)) = timeout_at(deadline, connect).await {
            return Ok(node);
        }
        Err(self.dial_error(&failures))
    }

    /// Dials the addresses with staggered starts, and takes the first node that answers. Only the
    /// failures of given addresses are returned.
    async fn dial_any(&self, choice: Choice) -> Result<Node, Vec<(Address, DialError)>> {
        let given = self.addresses.given();
        let addresses = match choice {
            Choice::Given => given.to_vec(),
            Choice::Any => self.addresses.in_order(),
        };
        let mut dials = FuturesUnordered::new();
        for (index, address) in addresses.iter().enumerate() {
            dials.push(async move {
                if index > 0 {
                    sleep(DIAL_STAGGER * index as u32).await;
                }
                let dial = self.dialer.dial(address, None);
                if given.contains(address) {
                    return dial.await.map_err(|error| Some((address.clone(), error)));
                }
                match timeout(LEARNT_DIAL_TIMEOUT, dial).await {
                    Ok(Ok(node)) => Ok(node),
                    _ => Err(None),
                }
            });
        }
        let mut failures = Vec::new();
        while let Some(dialled) = dials.next().await {
            match dialled {
                Ok(node) => return Ok(node),
                Err(Some(failure)) => failures.push(failure),
                Err(None) => {}
            }
        }
        Err(failures)
    }

    fn dial_error(&self, failures: &[(Address, DialError)]) -> Error {
        use Rejection::{NoSecret, SecretNeeded, WrongSecret, WrongToken};
        for (address, error) in failures {
            if let DialError::Rejected(SecretNeeded | WrongSecret | WrongToken | NoSecret) = error {
                return Error::denied(format!("{address} refused: {error}"));
            }
        }
        let causes: Vec<_> = if failures.is_empty() {
            let waited = format_duration(self.timeout);
            self.addresses
                .given()
                .iter()
                .map(|address| format!("{address}: no answer in {waited}"))
                .collect()
        } else {
            failures.iter().map(|(address, error)| format!("{address}: {error}")).collect()
        };
        Error::unavailable(format!("cannot reach {}", causes.join("; ")))
    }
}

fn is_starting(error: &DialError) -> bool {
    matches!(error, DialError::Rejected(Rejection::Starting | Rejection::Expecting { .. }))
}

pub(crate) fn unexpected_answer() -> Error {
    Error::unavailable("the node's answer does not fit the request")
}
