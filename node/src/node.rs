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
    link::{Secret, Welcome},
    peer::{
        Errand, Mode, OverlayRequest, Question, ReplicationRequest, Request, Response, Route,
        Routed, Routing,
    },
};

use crate::{
    api::Api,
    index::Indexes,
    overlay::{self, Handler, JoinError, Overlay},
    query::Queries,
    replication::{self, Replication, Tuning},
    seam::{Env, Failure},
    select::Selects,
    storage::{Membership, Profile, Snapshot, Transaction},
    watch::Watches,
};

#[derive(Debug, Clone)]
pub struct Config {
    /// Its id is that of [`crate::identity`].
    pub me: Peer,
    pub join: Vec<Address>,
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
}

/// Its futures are boxed, or each program that polls them would compile the whole protocol again.
pub struct Node {
    env: Env,
    join: Vec<Address>,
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
        let cluster = match (profile.membership.take(), &config.join[..]) {
            (Some(Membership::Of(cluster)), _) => cluster,
            (None, []) => found(&env, &config).await?,
            (Some(Membership::Joining(earlier)), []) => {
                tracing::info!(
                    "this data directory was started with --join, so it goes on joining; \
                     only an empty one founds a cluster"
                );
                first_contact(&env, earlier, &mut profile).await?
            }
            (_, join) => first_contact(&env, join.to_vec(), &mut profile).await?,
        };
        let stored = Snapshot::load(&*env.disk)?;
        let overlay =
            Arc::new(Overlay::new(env.clone(), config.me, cluster, config.routing, profile.peers));
        let replication = Arc::new(Replication::new(
            env.clone(),
            config.tuning,
            overlay.clone(),
            stored,
            profile.attended,
        ));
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
            let doubter = self.overlay.enter().await?;
            self.replication.start();
            self.indexes.start();
            self.queries.start();
            self.has_entered.store(true, Ordering::Relaxed);
            // A wrong advertised address ends a restart as it ends a join.
            let join = if self.join.is_empty() { doubter.as_slice() } else { &self.join };
            self.overlay.join_through(join).await?;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            error = self.replication.run_commits() => Err(error.into()),
            () = self.replication.until_given_up() => Err(Fatal::GivenUp),
            refusal = take_part => refusal,
            () = self.api.until_left() => Ok(()),
        }
    }

    /// Hands over the shards that it keeps. [`Self::run`] must go on meanwhile.
    pub fn stop(&self) -> BoxFuture<'_, ()> {
        self.replication.stop().boxed()
    }

    pub fn welcome(&self) -> Welcome {
        Welcome {
            node: self.overlay.me.clone(),
            cluster: self.overlay.cluster,
            recovery: self.overlay.recovery(),
        }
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

async fn found(env: &Env, config: &Config) -> io::Result<Cluster> {
    let cluster = Cluster { id: env.random(), replicas: config.replicas };
    let mut transaction = Transaction::new(Snapshot::load(&*env.disk)?);
    replication::found(&mut transaction, &config.me, &config.tuning);
    let (disk, membership) =
        (env.disk.clone(), Profile::membership_change(&Membership::Of(cluster)));
    env.blocking(move || transaction.commit(&*disk, membership)).await?;
    tracing::info!("founded cluster {cluster}");
    Ok(cluster)
}

/// Learns the cluster from whichever of `join` answers, and adds that node to the profile.
async fn first_contact(
    env: &Env,
    join: Vec<Address>,
    profile: &mut Profile,
) -> Result<Cluster, Fatal> {
    let store = |changes| {
        let disk = env.disk.clone();
        env.blocking(move || disk.commit(changes))
    };
    store(Profile::membership_change(&Membership::Joining(join.clone()))).await?;
    let Welcome { node, cluster, recovery } = overlay::find_cluster(env, &join).await?;
    tracing::info!("joining cluster {cluster} through {}", node.address);
    profile.peers.push(node);
    profile.attended.insert(recovery);
    let mut changes = Profile::membership_change(&Membership::Of(cluster));
    changes.extend(Profile::peers_change(&profile.peers));
    changes.extend(Profile::attended_change(&profile.attended));
    store(changes).await?;
    Ok(cluster)
}
