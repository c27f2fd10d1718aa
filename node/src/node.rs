//! A node's life: it opens its disk, enters the ring, serves, and ends.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, try_join},
};
use kruh_messages::{
    Request, Response,
    overlay::{Mode, Routing},
};
use kruh_proto::{
    Address, Cluster, Error, Id, Peer,
    access::{Role, TokenId},
    client,
    link::{Caller, Introduction, Secret, Welcome},
};

use crate::{
    JoinError, Lobby, Rejoin,
    api::Reason,
    dispatch, founding,
    overlay::RingMember,
    peers::{Handler, Peers, RollbackGuard},
    platform::Env,
    replication::{SetAside, StoredState},
    rooms::Rooms,
    storage::{History, Membership, Profile, Snapshot},
    tuning::Tuning,
};

/// How long a node that stops or leaves goes on serving its parts of snapshots.
const READERS_WAIT: Duration = Duration::from_secs(30);
/// A longer wait is worth a line in the log.
const BRIEF_READERS_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Config {
    /// The id must be that of [`crate::identity`].
    pub me: Peer,
    pub join: Vec<Address>,
    /// How many empty nodes, of this one and those in `join`, found a cluster together.
    pub expect: Option<usize>,
    /// The lobby must get all callers until the node is open.
    pub lobby: Arc<Lobby>,
    /// Used only when this node founds a cluster.
    pub replicas: u8,
    pub routing: Routing,
    pub tuning: Tuning,
    /// What tokens are made from.
    pub secret: Option<Secret>,
}

/// Why a node cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Fatal {
    #[error(transparent)]
    Join(#[from] JoinError),
    #[error("the data directory failed")]
    Disk(#[from] io::Error),
    #[error(
        "`kruh recover` gave this node up while it was away, so its data must not be served beside \
         the recovered cluster's. Keep the directory: it may hold writes that the others lack. \
         A new node with an empty one can join"
    )]
    GivenUp,
    /// The node's disk must be set aside, and `rejoin` stored on an empty one.
    #[error("{cause}")]
    MustRejoin { cause: String, rejoin: Rejoin },
    /// The same, for a node that has handed its shards over because its files are damaged.
    #[error("{cause}")]
    Damaged { cause: String, rejoin: Rejoin },
}

/// A node's futures are boxed, or each program that polls them would compile the whole protocol again.
pub struct Node {
    env: Env,
    join: Vec<Address>,
    sponsors: Vec<Address>,
    lobby: Arc<Lobby>,
    /// The node holds replicas from an earlier start.
    has_stored_votes: bool,
    /// The node has founded its cluster in this start, or no flag tells it to join one.
    may_be_founder: bool,
    has_entered: AtomicBool,
    peers: Arc<Peers>,
    rooms: Rooms,
}

impl Node {
    /// Loads the node from its disk. A new one founds a cluster, or waits to hear which it joins.
    pub fn open(env: Env, config: Config) -> BoxFuture<'static, Result<Arc<Self>, Fatal>> {
        Self::load(env, config).boxed()
    }

    async fn load(env: Env, config: Config) -> Result<Arc<Self>, Fatal> {
        let view = env.disk.view();
        let mut profile = env.blocking(move || Profile::load(&view)).await?;
        let is_restart = matches!(profile.membership, Some(Membership::Of(_)));
        let cluster = founding::find_or_found(&env, &config, &mut profile).await?;
        let may_be_founder = config.join.is_empty() || (!is_restart && profile.peers.is_empty());
        let disk = env.disk.clone();
        let incarnation = env.random();
        let history = Arc::new(env.blocking(move || History::begin(&*disk, incarnation)).await?);
        let view = env.disk.view();
        let stored = StoredState {
            snapshot: env.blocking(move || Snapshot::load(view)).await?,
            history: history.clone(),
            attended: profile.attended,
            set_aside: SetAside::load(&env, cluster).await,
        };
        let has_stored_votes = is_restart && stored.snapshot.replicas().next().is_some();
        let rollback = RollbackGuard::new(history, profile.witnessed);
        let ring = RingMember::new(
            &env,
            config.me.clone(),
            cluster,
            config.routing,
            profile.peers,
            rollback,
        );
        let peers = ring.peers.clone();
        if let Some(former) = profile.former {
            peers.set_former(former);
        }
        let rooms = Rooms::new(&env, &config, ring, stored);
        let node = Arc::new(Self {
            env,
            join: config.join,
            sponsors: profile.sponsors,
            lobby: config.lobby,
            has_stored_votes,
            may_be_founder,
            has_entered: false.into(),
            peers,
            rooms,
        });
        node.peers.set_handler(Arc::<Self>::downgrade(&node));
        Ok(node)
    }

    /// Runs the node until it has left the cluster or cannot go on. Requests from peers must reach
    /// [`Self::serve_peer`] from the start, since they check its address.
    pub fn run(&self) -> BoxFuture<'_, Result<(), Fatal>> {
        self.run_until_end().boxed()
    }

    async fn run_until_end(&self) -> Result<(), Fatal> {
        let take_part = async {
            // A clone looks rolled back too. Entering comes first, so that its peers refuse it as a clone.
            let doubter = self.rooms.ring.joiner.enter(self.has_stored_votes).await?;
            tokio::select! {
                biased;
                rollback = self.until_rolled_back() => Err(rollback),
                call = self.until_called_while_empty() => Err(call),
                refusal = self.start(doubter) => refusal,
            }
        };
        tokio::select! {
            biased;
            error = self.rooms.replication.acceptor.commits.run() => Err(error.into()),
            () = self.rooms.replication.recovery.until_given_up() => Err(Fatal::GivenUp),
            refusal = take_part => refusal,
            reason = self.until_left() => match reason {
                Reason::Asked => Ok(()),
                Reason::Damage(damage) => {
                    Err(Fatal::Damaged { cause: format!("this node's data is damaged: {damage}"), rejoin: self.rejoin() })
                }
            },
        }
    }

    /// This returns only if a peer refuses this node.
    async fn start(&self, doubter: Option<Address>) -> Result<(), Fatal> {
        self.rooms.start();
        self.has_entered.store(true, Ordering::Relaxed);
        // A wrong advertised address ends a restart as it ends a join.
        let join = if self.join.is_empty() { doubter.as_slice() } else { &self.join };
        let joiner = &self.rooms.ring.joiner;
        try_join(
            joiner.join_through(join),
            joiner.call_sponsors_while_alone(&self.sponsors).map(Ok),
        )
        .await?;
        std::future::pending().await
    }

    async fn until_rolled_back(&self) -> Fatal {
        self.peers.changed.until(|| self.peers.rolled_back_by().is_some()).await;
        let witness = self.peers.rolled_back_by().expect("it is never unset");
        let mut rejoin = self.rejoin();
        rejoin.through.push(witness.clone());
        Fatal::MustRejoin {
            cause: format!(
                "this data directory was rolled back, as by restoring a copy or a snapshot: \
                 {witness} has seen it get further"
            ),
            rejoin,
        }
    }

    /// A founder's old peers may have been down or cut off while it waited for their calls. No write
    /// is acknowledged after this returns, since the commits end with [`Self::run`].
    async fn until_called_while_empty(&self) -> Fatal {
        loop {
            let rejoin = self.lobby.next_call().await;
            let is_empty = || self.rooms.replication.replicas.own_snapshot().is_empty();
            // A write may come while it asks around.
            if is_empty() && self.is_mistaken_for(rejoin.cluster).await && is_empty() {
                let cause = format!(
                    "this node is in a new cluster that is still empty, and cluster {} has called \
                     for a node at this address",
                    rejoin.cluster
                );
                return Fatal::MustRejoin { cause, rejoin };
            }
        }
    }

    /// Whether this node's cluster was started by mistake, in place of `caller`. A founder gives way
    /// if no node has a record, and the nodes that joined through it then follow.
    async fn is_mistaken_for(&self, caller: Cluster) -> bool {
        if caller == self.cluster() {
            return false;
        }
        if !self.may_be_founder {
            let listed =
                founding::first_welcome(&self.env, &self.join, |cluster| cluster == caller);
            return listed.await.is_some();
        }
        let Ok(reports) = self.rooms.api.reporter.census(Duration::MAX).await else {
            return false;
        };
        let has_reported = |peer: &Peer| reports.iter().any(|report| report.peer.id == peer.id);
        let mut holdings = reports.iter().flat_map(|report| &report.holds);
        self.peers.close_peers().iter().all(has_reported) && holdings.all(|held| held.records == 0)
    }

    /// Hands over the shards that it keeps, and waits for its readers. [`Self::run`] must go on meanwhile.
    pub fn stop(&self) -> BoxFuture<'_, ()> {
        async {
            // A node that has left must not say that it only stops, or it would be given shards again.
            // It ends by itself, as one that stays away.
            if self.rooms.api.departure.is_done() {
                return std::future::pending().await;
            }
            self.rooms.replication.replicas.hand_over_all(&self.rooms.ring.detector).await;
            self.wait_for_readers().await;
        }
        .boxed()
    }

    /// A snapshot does not move with its shards, so it would be lost with this node.
    async fn wait_for_readers(&self) {
        let read = || self.rooms.cutter.until_read();
        if self.env.before(self.env.after(BRIEF_READERS_WAIT), read()).await.is_none() {
            tracing::info!(
                "waiting up to {} s for queries that read snapshots here",
                READERS_WAIT.as_secs()
            );
            self.env.before(self.env.after(READERS_WAIT - BRIEF_READERS_WAIT), read()).await;
        }
    }

    async fn until_left(&self) -> Reason {
        let reason = self.rooms.api.departure.until_left().await;
        self.wait_for_readers().await;
        reason
    }

    pub fn cluster(&self) -> Cluster {
        self.peers.cluster
    }

    /// What this node says of itself on a new link to `callee`.
    pub fn introduce(&self, callee: Id) -> Introduction {
        self.peers.introduce(callee)
    }

    /// Takes the answer to an introduction.
    pub fn hear_welcome(&self, welcome: &Welcome) {
        self.peers.hear_welcome(welcome);
    }

    /// Answers a new link, whose other end has proved its right to call.
    pub fn welcome(&self, from: Id, caller: &Caller) -> Welcome {
        if let Caller::Peer(introduction) = caller
            && introduction.cluster != self.cluster()
        {
            self.lobby.note_call(introduction);
        }
        self.peers.welcome(from, caller)
    }

    /// Why clients had better go elsewhere, if there is a reason.
    pub fn readiness(&self) -> Result<(), &'static str> {
        match self.peers.mode(self.peers.me.id) {
            Mode::Leaving => Err("this node is leaving"),
            Mode::Stopping => Err("this node is stopping"),
            _ if !self.has_entered.load(Ordering::Relaxed) => Err("this node is joining"),
            _ if self.peers.is_cut_off() => Err("this node reaches none of its peers"),
            Mode::Serving => Ok(()),
        }
    }

    /// How a new node in this one's place would find the cluster.
    pub fn rejoin(&self) -> Rejoin {
        let through = self.peers.close_peers().into_iter().map(|peer| peer.address).collect();
        Rejoin { cluster: self.cluster(), through }
    }

    /// The number of the last recovery that this node knows of.
    pub fn recovery(&self) -> u64 {
        self.peers.recovery()
    }

    /// A hint that a peer may have died, which saves waiting for the next heartbeat.
    pub fn connection_closed(&self, peer: Id) {
        self.rooms.ring.detector.probe(peer);
    }

    /// A front end that holds a page between two requests counts as a reader meanwhile.
    pub fn count_reader(&self) -> crate::Reading {
        self.rooms.api.engine.count_reader()
    }

    /// The connection of the client that was given `cursor` has ended, so its query need not wait long.
    pub fn lose_reader(&self, cursor: kruh_proto::select::Cursor) {
        self.rooms.api.engine.lose_reader(cursor);
    }

    /// The snapshots of which this node keeps a part.
    pub fn pinned_snapshots(&self) -> usize {
        self.rooms.pins.count()
    }

    /// Brings the metrics that describe a state up to date.
    pub fn update_gauges(&self) {
        self.rooms.api.reporter.update_gauges();
        self.env.metrics.ready.set(self.readiness().is_ok().into());
        self.env.metrics.pinned_snapshots.set(self.pinned_snapshots() as i64);
        self.env.metrics.watches.set(self.rooms.api.polls.count() as i64);
    }

    /// Serves a client that has proved the key of `token`, or without one may do anything.
    pub fn serve_client(
        &self,
        request: client::Request,
        token: Option<TokenId>,
    ) -> BoxFuture<'_, client::Response> {
        self.rooms.replication.pacing.count_requests(request.operation.requests());
        self.rooms.api.serve(request, token).boxed()
    }

    /// The time of day from which a time to live is counted. It is this node's own until peers' clocks are read.
    pub fn unix_ms(&self) -> u64 {
        self.rooms.api.clock.time().map_or_else(|| self.env.unix_ms(), |time| time.latest_ms)
    }

    /// Fails with `Denied` unless the token is still valid, and has at least the role `needed`.
    pub fn check_role(
        &self,
        token: TokenId,
        needed: Role,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<(), Error>> {
        let admitting = self.rooms.api.admit(Some(token), needed, None, self.env.after(timeout));
        admitting.map(|grant| grant.map(drop)).boxed()
    }

    /// Logs that a front end has turned away a caller who had no valid token.
    pub fn note_refusal(&self, cause: &Error) {
        self.rooms.api.audit.note_refusal(None, None, cause);
    }

    pub fn serve_peer(&self, from: Id, request: Request) -> BoxFuture<'_, Response> {
        dispatch::answer(&self.rooms, from, request).boxed()
    }
}

impl Handler for Node {
    fn handle(self: Arc<Self>, from: Id, request: Request) -> BoxFuture<'static, Response> {
        async move { dispatch::answer(&self.rooms, from, request).await }.boxed()
    }
}
