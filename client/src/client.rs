//! Connecting, and the requests that concern a whole cluster.

use std::{sync::Arc, time::Duration};

use kruh_proto::{
    access::TokenOperation,
    client::{Answer, Operation},
    limits,
    link::Pass,
    query::Isolation,
    report::Json,
};
use kruh_types::text::format_duration;
use tokio::time::{Instant, sleep};

use crate::{
    Error, ErrorKind, Scrub, Secret, Status, Table, TableSize, Token,
    session::{Node, Session, unexpected_answer},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const STATUS_INTERVAL: Duration = Duration::from_millis(50);

/// A handle to a cluster. Clones share their connections, and requests may run concurrently.
#[derive(Debug, Clone)]
pub struct Client {
    pub(crate) session: Arc<Session>,
}

/// The settings of a [`Client`].
#[derive(Debug, Clone)]
pub struct Builder {
    nodes: Vec<String>,
    pass: Option<Pass>,
    timeout: Duration,
}

impl Builder {
    /// Adds a node, as `HOST:PORT`. The client uses one that answers, and prefers earlier ones. If
    /// none does, it turns to the other nodes of the cluster that it has heard of.
    pub fn node(mut self, address: impl Into<String>) -> Self {
        self.nodes.push(address.into());
        self
    }

    /// Sets the secret, for a cluster that has one.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.pass = Some(secret.into());
        self
    }

    /// Sets a token, in place of the secret.
    pub fn token(mut self, token: Token) -> Self {
        self.pass = Some(token.into());
        self
    }

    /// Sets how long a request may go without progress. The default is 10 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes the client, which connects when it is first used, and again whenever it has to.
    pub fn build(self) -> Result<Client, Error> {
        let parse = |node: &String| {
            node.parse().map_err(|error| Error::invalid(format!("node {node:?}: {error}")))
        };
        let nodes = self.nodes.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        if nodes.is_empty() {
            return Err(Error::invalid("a client needs the address of a node"));
        }
        if self.timeout < Duration::from_millis(1) {
            return Err(Error::invalid("the timeout must be at least 1ms"));
        }
        Ok(Client { session: Arc::new(Session::new(nodes, self.pass, self.timeout)) })
    }
}

impl Client {
    /// Connects to the node at `HOST:PORT`, with the default settings.
    pub async fn connect(address: &str) -> Result<Self, Error> {
        let client = Self::builder().node(address).build()?;
        client.session.connect().await?;
        Ok(client)
    }

    /// Starts from the default settings and no node.
    pub fn builder() -> Builder {
        Builder { nodes: Vec::new(), pass: None, timeout: DEFAULT_TIMEOUT }
    }

    /// The table of this name, which exists from its first write. Names ignore case.
    pub fn table(&self, name: &str) -> Result<Table, Error> {
        Ok(Table::new(self.session.clone(), name.parse()?))
    }

    /// The tables that have records, by name. Counting them takes a pass over all keys.
    pub async fn tables(&self) -> Result<Vec<TableSize>, Error> {
        self.list_tables(None, Isolation::Snapshot).await
    }

    /// For Kruh's own CLI: like [`Self::tables`], without a snapshot.
    #[doc(hidden)]
    pub async fn current_tables(&self) -> Result<Vec<TableSize>, Error> {
        self.list_tables(None, Isolation::Current).await
    }

    pub(crate) async fn list_tables(
        &self,
        node: Option<&Node>,
        isolation: Isolation,
    ) -> Result<Vec<TableSize>, Error> {
        let mut tables = Vec::<TableSize>::new();
        loop {
            let after = tables.last().map(|last| last.table.parse()).transpose()?;
            let (answer, _) =
                self.session.request_at(node, Operation::Tables { after, isolation }).await?;
            let Answer::Tables(Json(page)) = answer else { return Err(unexpected_answer()) };
            let is_last = page.len() < limits::TABLES_IN_PAGE;
            tables.extend(page);
            if is_last {
                return Ok(tables);
            }
        }
    }

    /// Asks every node how it is.
    pub async fn status(&self) -> Result<Status, Error> {
        match self.session.request(Operation::Status, None).await? {
            Answer::Status(status) => Ok(status.0),
            _ => Err(unexpected_answer()),
        }
    }

    /// For Kruh's own CLI: creates, lists or revokes tokens.
    #[doc(hidden)]
    pub async fn manage_tokens(&self, operation: TokenOperation) -> Result<Answer, Error> {
        self.session.request(Operation::Token(operation), None).await
    }

    /// For Kruh's own CLI: the Unix time by which keys expire.
    #[doc(hidden)]
    pub async fn cluster_time_ms(&self) -> Result<u64, Error> {
        match self.session.request(Operation::Time, None).await? {
            Answer::Time { unix_ms } => Ok(unix_ms),
            _ => Err(unexpected_answer()),
        }
    }

    /// Waits until the cluster is [settled](Status::settled) with exactly `nodes` nodes up, for at
    /// most the timeout. This includes waiting for a node that is not listening yet.
    pub async fn wait_for_nodes(&self, nodes: usize) -> Result<Status, Error> {
        let mut obstacle = "no node has answered".to_owned();
        let poll = async {
            loop {
                obstacle = match self.status().await {
                    Ok(status) if status.nodes_up() != nodes => {
                        format!("{} up, and {nodes} wanted", count_nodes(status.nodes_up()))
                    }
                    Ok(status) if status.settled => return Ok(status),
                    Ok(status) => status.summary(),
                    Err(error) if error.kind() == ErrorKind::Unavailable => error.to_string(),
                    Err(error) => return Err(error),
                };
                sleep(STATUS_INTERVAL).await;
            }
        };
        tokio::time::timeout(self.session.timeout, poll).await.unwrap_or_else(|_| {
            let waited = format_duration(self.session.timeout);
            Err(Error::unavailable(format!("not settled after {waited}: {obstacle}")))
        })
    }

    /// Has every node read and check all that it stores. Returns once every replica is whole, or has
    /// been mended from the others. `progress` is told what has been found so far.
    ///
    /// This fails if a node is down, or nothing has progressed for the timeout. Mending goes on then.
    pub async fn scrub(&self, progress: impl FnMut(&Scrub)) -> Result<Scrub, Error> {
        crate::scrub::run(&self.session, progress).await
    }

    /// Gives up on the nodes that are down, and rebuilds the shards that have lost their majority
    /// from what is left. **Acknowledged writes may be lost, and deleted keys may come back.**
    ///
    /// `accepted` is the status whose [losses](Status::lost) you accept. Nothing is rebuilt if they
    /// have changed meanwhile, or another node has gone down.
    pub async fn recover(&self, accepted: &Status) -> Result<(), Error> {
        match self.session.request(Operation::Recover(Json(accepted.clone())), None).await? {
            Answer::Done => Ok(()),
            _ => Err(unexpected_answer()),
        }
    }

    /// Has this client's one node hand its data over and exit, and returns when the new members
    /// hold it all. `progress` is told how many shards are left.
    ///
    /// Once begun, the node goes on leaving even if this call fails or is dropped.
    pub async fn leave(&self, progress: impl FnMut(u64)) -> Result<(), Error> {
        self.depart(false, progress).await
    }

    /// Like [`Self::leave`], which refuses if a node is down and fewer copies would remain than the
    /// cluster should keep.
    pub async fn force_leave(&self, progress: impl FnMut(u64)) -> Result<(), Error> {
        self.depart(true, progress).await
    }

    async fn depart(&self, force: bool, mut progress: impl FnMut(u64)) -> Result<(), Error> {
        if self.session.addresses.given().len() != 1 {
            return Err(Error::invalid("name exactly one node to leave"));
        }
        let mut min_shards = u64::MAX;
        let mut last_progress = Instant::now();
        loop {
            let shards = match self.session.request(Operation::Leave { force }, None).await? {
                Answer::Done => return Ok(()),
                Answer::Leaving { shards } => shards,
                _ => return Err(unexpected_answer()),
            };
            progress(shards);
            if shards < min_shards {
                min_shards = shards;
                last_progress = Instant::now();
            } else if last_progress.elapsed() > self.session.timeout {
                return Err(Error::unavailable(format!(
                    "no progress for {}, with {shards} shards still to hand over. The node keeps \
                     trying and exits when it is done; the cluster's status shows what is wrong",
                    format_duration(self.session.timeout)
                )));
            }
        }
    }
}

fn count_nodes(count: usize) -> String {
    if count == 1 { "1 node is".to_owned() } else { format!("{count} nodes are") }
}
