//! Puts the layers together, and hands each request to the one that it is for.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use kruh_proto::{
    Address, Cluster, Error, Id, Peer,
    access::{Role, TokenId},
    client,
    link::{Caller, Introduction, Secret, Welcome},
    peer::{
        Errand, Mode, OverlayRequest, Question, ReplicationRequest, Request, Response, Route,
        Routed, Routing,
    },
};

use crate::{
    api::Api,
    founding::{
        Lobby, {self},
    },
    index::Indexes,
    overlay::{Handler, JoinError, Overlay, RollbackGuard},
    query::Queries,
    replication::{Replication, SetAside, Stored, Tuning},
    seam::{Env, Failure},
    select::Selects,
    storage::{History, Membership, Profile, Rejoin, Snapshot},
    watch::Watches,
};

#[derive(Clone)]
pub struct Config {
    /// Its id is that of [`crate::identity`].
    pub me: Peer,
    pub join: Vec<Address>,
    /// How many empty nodes, of this one and those in `join`, found a cluster together.
    pub expect: Option<usize>,
    /// It must get all callers until the node is open.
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
}

/// Its futures are boxed, or each program that polls them would compile the whole protocol again.
pub struct Node {
    env: Env,
    join: Vec<Address>,
    lobby: Arc<Lobby>,
    /// It holds replicas from an earlier start.
    has_stored_votes: bool,
    /// It has founded its cluster in this start, or no flag tells it to join one.
    may_be_founder: bool,
    has_entered: AtomicBool,
    overlay: Arc<Overlay>,
    replication: Arc<Replication>,
    indexes: Arc<Indexes>,
    queries: Arc<Queries>,
    selects: Arc<Selects>,
    watches: Arc<Watches>,
    api: Arc<Api>,
}

impl Node {
    /// Loads the node from its disk. A new one founds a cluster, or waits to hear which it joins.
    pub fn open(env: Env, config: Config) -> BoxFuture<'static, Result<Arc<Self>, Fatal>> {
        Self::load(env, config).boxed()
    }

    async fn load(env: Env, config: Config) -> Result<Arc<Self>, Fatal> {
        let mut profile = Profile::load(&*env.disk)?;
        let is_restart = matches!(profile.membership, Some(Membership::Of(_)));
        let cluster = founding::find_or_found(&env, &config, &mut profile).await?;
        let may_be_founder = config.join.is_empty() || (!is_restart && profile.peers.is_empty());
        let (disk, incarnation) = (env.disk.clone(), env.random());
        let history = Arc::new(env.blocking(move || History::begin(&*disk, incarnation)).await?);
        let stored = Stored {
            snapshot: Snapshot::load(&*env.disk)?,
            history: history.clone(),
            attended: profile.attended,
            set_aside: SetAside::load(&env, cluster).await,
        };
        let has_stored_votes = is_restart && stored.snapshot.replicas().next().is_some();
        let overlay = Arc::new(Overlay::new(
            env.clone(),
            config.me,
            cluster,
            config.routing,
            profile.peers,
            RollbackGuard::new(history, profile.witnessed),
        ));
        let replication =
            Arc::new(Replication::new(env.clone(), config.tuning, overlay.clone(), stored));
        let indexes = Arc::new(Indexes::new(env.clone(), overlay.clone(), replication.clone()));
        let queries = Arc::new(Queries::new(
            env.clone(),
            overlay.clone(),
            replication.clone(),
            indexes.clone(),
        ));
        let selects = Arc::new(Selects::new(
            env.clone(),
            overlay.clone(),
            replication.clone(),
            queries.clone(),
        ));
        let watches = Arc::new(Watches::new(env.clone(), overlay.clone(), replication.clone()));
        replication.set_expiry_listener(Arc::<Indexes>::downgrade(&indexes));
        let api = Arc::new(Api::new(
            env.clone(),
            config.secret,
            (overlay.clone(), replication.clone(), indexes.clone()),
            (queries.clone(), selects.clone(), watches.clone()),
        ));
        let node = Arc::new(Self {
            env,
            join: config.join,
            lobby: config.lobby,
            has_stored_votes,
            may_be_founder,
            has_entered: false.into(),
            overlay,
            replication,
            indexes,
            queries,
            selects,
            watches,
            api,
        });
        node.overlay.set_handler(Arc::<Self>::downgrade(&node));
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
            let doubter = self.overlay.enter(self.has_stored_votes).await?;
            tokio::select! {
                biased;
                rollback = self.until_rolled_back() => Err(rollback),
                call = self.until_called_while_empty() => Err(call),
                refusal = self.start(doubter) => refusal,
            }
        };
        tokio::select! {
            biased;
            error = self.replication.run_commits() => Err(error.into()),
            () = self.replication.until_given_up() => Err(Fatal::GivenUp),
            refusal = take_part => refusal,
            () = self.api.until_left() => Ok(()),
        }
    }

    /// It ends only if a peer refuses this node.
    async fn start(&self, doubter: Option<Address>) -> Result<(), Fatal> {
        self.replication.start();
        self.indexes.start();
        self.queries.start();
        self.api.start();
        self.has_entered.store(true, Ordering::Relaxed);
        // A wrong advertised address ends a restart as it ends a join.
        let join = if self.join.is_empty() { doubter.as_slice() } else { &self.join };
        self.overlay.join_through(join).await?;
        std::future::pending().await
    }

    async fn until_rolled_back(&self) -> Fatal {
        self.overlay.changed.until(|| self.overlay.rolled_back_by().is_some()).await;
        let witness = self.overlay.rolled_back_by().expect("it is never unset");
        let mut through = vec![witness.clone()];
        through.extend(self.overlay.close_peers().into_iter().map(|peer| peer.address));
        Fatal::MustRejoin {
            cause: format!(
                "this data directory was rolled back, as by restoring a copy or a snapshot: \
                 {witness} has seen it get further"
            ),
            rejoin: Rejoin { cluster: self.cluster(), through },
        }
    }

    /// A founder's old peers may have been down or cut off while it waited for their calls. No write
    /// is acknowledged after this returns, since the commits end with [`Self::run`].
    async fn until_called_while_empty(&self) -> Fatal {
        loop {
            let rejoin = self.lobby.next_call().await;
            let is_empty = || self.replication.own_snapshot().is_empty();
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
            let listed = founding::first_welcome(&self.env, &self.join, |it| it == caller);
            return listed.await.is_some();
        }
        let Ok(reports) = self.api.census(self.overlay.me.id, None, Duration::MAX).await else {
            return false;
        };
        let has_reported = |peer: &Peer| reports.iter().any(|report| report.peer.id == peer.id);
        let mut holdings = reports.iter().flat_map(|report| &report.holds);
        self.overlay.close_peers().iter().all(has_reported)
            && holdings.all(|held| held.records == 0)
    }

    /// Hands over the shards that it keeps. [`Self::run`] must go on meanwhile.
    pub fn stop(&self) -> BoxFuture<'_, ()> {
        self.replication.stop().boxed()
    }

    pub fn cluster(&self) -> Cluster {
        self.overlay.cluster
    }

    /// What this node says of itself on a new link to `callee`.
    pub fn introduce(&self, callee: Id) -> Introduction {
        self.overlay.introduce(callee)
    }

    /// Takes the answer to an introduction.
    pub fn hear_welcome(&self, welcome: &Welcome) {
        self.overlay.hear_welcome(welcome);
    }

    /// Answers a new link, whose other end has proved its right to call.
    pub fn welcome(&self, from: Id, caller: &Caller) -> Welcome {
        if let Caller::Peer(introduction) = caller
            && introduction.cluster != self.cluster()
        {
            self.lobby.note_call(introduction);
        }
        self.overlay.welcome(from, caller)
    }

    /// Why clients had better go elsewhere, if there is a reason.
    pub fn readiness(&self) -> Result<(), &'static str> {
        match self.overlay.mode(self.overlay.me.id) {
            Mode::Leaving => Err("this node is leaving"),
            Mode::Stopping => Err("this node is stopping"),
            _ if !self.has_entered.load(Ordering::Relaxed) => Err("this node is joining"),
            _ if self.overlay.is_cut_off() => Err("this node reaches none of its peers"),
            Mode::Serving => Ok(()),
        }
    }

    /// Tells whether the disk is far from full.
    pub fn set_room(&self, has_room: bool) {
        match (self.overlay.set_room(has_room), has_room) {
            (true, false) => tracing::warn!("the disk is nearly full"),
            (false, true) => tracing::info!("the disk has room again"),
            _ => {}
        }
    }

    /// A hint that a peer may have died, which saves waiting for the next heartbeat.
    pub fn connection_closed(&self, peer: Id) {
        self.overlay.probe(peer);
    }

    /// Brings the metrics that describe a state up to date.
    pub fn update_gauges(&self) {
        self.replication.update_gauges();
        self.env.metrics.ready.set(self.readiness().is_ok().into());
        self.env.metrics.watches.set(self.watches.count() as i64);
    }

    /// Serves a client that has proved the key of `token`, or without one may do anything.
    pub fn serve_client(
        &self,
        request: client::Request,
        token: Option<TokenId>,
    ) -> BoxFuture<'_, client::Response> {
        self.replication.count_request();
        self.api.serve(request, token).boxed()
    }

    /// Fails with `Denied` if the token is no longer valid.
    pub fn role_of(&self, token: TokenId, timeout: Duration) -> BoxFuture<'_, Result<Role, Error>> {
        self.api.role_of(token, self.env.after(timeout)).boxed()
    }

    pub fn serve_peer(&self, from: Id, request: Request) -> BoxFuture<'_, Response> {
        self.answer(from, request).boxed()
    }

    async fn answer(&self, from: Id, request: Request) -> Response {
        self.dispatch(from, request)
            .await
            .unwrap_or_else(|failure| Response::Refused(failure.into_refusal()))
    }

    async fn dispatch(&self, from: Id, request: Request) -> Result<Response, Failure> {
        let is_for_client = matches!(
            request,
            Request::Write { .. }
                | Request::Query(_)
                | Request::Select(_)
                | Request::Replication(ReplicationRequest::Read { .. })
        );
        if is_for_client && from != self.overlay.me.id {
            self.replication.count_request();
        }
        match request {
            Request::Overlay(request) => match self.run_errand(&request) {
                Some(routed) => Ok(Response::Routed(routed)),
                None => self.overlay.handle(from, request).boxed().await,
            },
            Request::Replication(request) => self.replication.handle(from, request).await,
            Request::Write { writes, patience_ms } => {
                let outcomes = self.indexes.write(writes, Duration::from_millis(patience_ms));
                Ok(Response::Written(outcomes.boxed().await?))
            }
            Request::Index(request) => self.indexes.handle(request).boxed().await,
            Request::Watch(request) => self.watches.handle(from, request).boxed().await,
            Request::Query(request) => self.queries.handle(request).boxed().await,
            Request::Select(request) => {
                Ok(Response::Select(self.selects.handle(request).boxed().await?))
            }
            Request::Broadcast { until, question: Question::Census } => {
                Ok(Response::Census(self.api.census(until, None, Duration::MAX).boxed().await?))
            }
            Request::Broadcast { until, question: Question::Attend(recovery) } => {
                let census = self.api.census(until, Some(recovery), Duration::MAX);
                Ok(Response::Census(census.boxed().await?))
            }
            Request::Broadcast { until, question: Question::Sort(sort) } => {
                Ok(Response::Sorted(self.queries.sort_arc(until, sort).boxed().await))
            }
        }
    }

    /// Does what a message that is passing through asks, and tells if its route ends here.
    fn run_errand(&self, request: &OverlayRequest) -> Option<Routed> {
        let OverlayRequest::Route(Route { target, errand, .. }) = request else { return None };
        match errand {
            Errand::Nothing => None,
            Errand::Publish(pointer) => {
                self.replication.learn(pointer.clone());
                None
            }
            Errand::Find => self.replication.pointer(*target).map(|pointer| Routed {
                path: vec![self.overlay.me.clone()],
                around: Vec::new(),
                found: Some(pointer),
            }),
        }
    }
}

impl Handler for Node {
    fn handle(self: Arc<Self>, from: Id, request: Request) -> BoxFuture<'static, Response> {
        async move { self.answer(from, request).await }.boxed()
    }
}
