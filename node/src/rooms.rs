//! Builds the rooms of a node, each from those below it, and starts their background work.

use std::sync::Arc;

use crate::{
    api::{
        Api, Changer, Departure, Joined, Lister, Locator, Mender, Reporter, Tokens, Turns, Witness,
    },
    background::Background,
    cut::{Cutter, Pins, Records, keep_sweeping},
    engine::{Engine, Leases, Services, Views, Worker},
    health::{DiskHealth, Scrubber},
    index::Indexes,
    node::Config,
    overlay::RingMember,
    platform::Env,
    replication::{Replication, ShardObserver, StoredState},
    router::Routers,
    tuning::Tuning,
    txn::Transactions,
    watch::{ChangeFeeds, Polls, Publisher},
    write::WritePath,
};

pub(crate) struct Rooms {
    pub ring: RingMember,
    pub replication: Replication,
    pub indexes: Indexes,
    pub write_path: Arc<WritePath>,
    pub transactions: Transactions,
    pub pins: Arc<Pins>,
    pub records: Arc<Records>,
    pub cutter: Arc<Cutter>,
    pub publisher: Publisher,
    pub api: Api,
    pub health: Arc<DiskHealth>,
    env: Env,
    tuning: Tuning,
    background: Arc<Background>,
    feeds: Arc<ChangeFeeds>,
}

impl Rooms {
    pub fn new(env: &Env, config: &Config, ring: RingMember, stored: StoredState) -> Self {
        let RingMember { peers, clock, detector, overlay, .. } = &ring;
        let tuning = config.tuning.clone();
        let background = Arc::new(Background::new(env.clone()));

        let replication = Replication::new(env, &ring, stored);
        let Replication { replicas, recovery, holds, .. } = &replication;
        let routers = Routers::new(env, &ring, &replication, tuning.hot_cache_bytes);
        let router = &routers.router;

        let indexes =
            Indexes::new(env, peers, replicas, &routers, &background, tuning.leaf_entries);
        let write_path =
            Arc::new(WritePath::new(env.clone(), replicas.clone(), indexes.writer.clone()));
        let transactions = Transactions::new(
            env,
            &ring,
            replicas,
            &routers,
            &indexes.writer,
            &background,
            tuning.max_bytes_for_receipts,
        );
        let feeds = Arc::new(ChangeFeeds::new(env.clone(), peers.clone()));
        let publisher = Publisher::new(env.clone(), replicas.clone(), feeds.clone());

        let pins = Arc::new(Pins::new(
            env.clone(),
            replicas.clone(),
            holds.clone(),
            transactions.shards.clone(),
        ));
        let cutter = Arc::new(Cutter::new(
            env.clone(),
            peers.clone(),
            router.clone(),
            replicas.clone(),
            pins.clone(),
        ));
        let views = Views {
            env: env.clone(),
            peers: peers.clone(),
            overlay: overlay.clone(),
            router: router.clone(),
            cutter: cutter.clone(),
            tries: indexes.tries.clone(),
        };
        let records = Arc::new(Records { pins: pins.clone(), replicas: replicas.clone() });
        let worker = Worker::new(env.clone(), peers.clone(), overlay.clone(), records.clone());
        let engine = Arc::new(Engine::new(Services {
            env: env.clone(),
            peers: peers.clone(),
            overlay: overlay.clone(),
            replicas: replicas.clone(),
            router: router.clone(),
            views: views.into(),
            leases: Leases::new(env.clone()).into(),
            catalog: indexes.catalog.clone(),
            collector: indexes.collector.clone(),
            worker: worker.into(),
            readers: Arc::default(),
            stripe_bytes: tuning.stripe_bytes,
        }));

        let health = Arc::new(DiskHealth::new(env.clone(), peers.clone()));
        let reporter = Arc::new(Reporter {
            health: health.clone(),
            scrubber: Scrubber::new(env.clone()).into(),
            env: env.clone(),
            peers: peers.clone(),
            clock: clock.clone(),
            overlay: overlay.clone(),
            replicas: replicas.clone(),
            recovery: recovery.clone(),
            background: background.clone(),
        });
        let api = Api {
            env: env.clone(),
            clock: clock.clone(),
            catalog: indexes.catalog.clone(),
            changer: Changer::new(
                env.clone(),
                peers.clone(),
                engine.clone(),
                routers.writer.clone(),
                transactions.coordinator.clone(),
            ),
            engine,
            polls: Polls::new(env.clone(), peers.clone(), router.clone()).into(),
            tokens: Tokens::new(env.clone(), clock.clone(), routers.clone(), config.secret.clone())
                .into(),
            audit: crate::api::Audit::new(env.clone(), config.secret.is_some()),
            locator: Locator::new(
                env.clone(),
                peers.clone(),
                overlay.clone(),
                routers.reader.clone(),
            ),
            departure: Departure::new(
                env.clone(),
                peers.clone(),
                detector.clone(),
                reporter.clone(),
            )
            .into(),
            witness: Witness { peers: ring.peers.clone(), replicas: replicas.clone() },
            joined: Joined {
                env: env.clone(),
                replicas: replicas.clone(),
                write_path: write_path.clone(),
            },
            lister: Lister {
                env: env.clone(),
                peers: peers.clone(),
                router: router.clone(),
                records: records.clone(),
            },
            turns: Turns::new(env.clone(), routers.clone(), replicas.clone()).into(),
            reporter,
            routers,
            first_depth: tuning.first_depth,
        };
        Self {
            ring,
            replication,
            indexes,
            write_path,
            transactions,
            pins,
            records,
            cutter,
            publisher,
            api,
            health,
            env: env.clone(),
            tuning,
            background,
            feeds,
        }
    }

    pub fn start(&self) {
        let observers: Vec<Arc<dyn ShardObserver>> = vec![
            self.indexes.shards.clone(),
            self.indexes.collector.clone(),
            self.transactions.takeover.clone(),
            self.feeds.clone(),
        ];
        self.replication.start(&self.env, &self.ring, &self.tuning, &self.background, observers);
        self.indexes.start(&self.env, &self.background);
        self.env.spawn(
            self.health
                .clone()
                .keep_watching(self.background.job("merging the store's files", None)),
        );
        self.env
            .spawn(self.api.reporter.scrubber.clone().run(self.background.job("scrubbing", None)));
        let mender = Mender {
            reporter: self.api.reporter.clone(),
            departure: self.api.departure.clone(),
            replace_after: self.tuning.replace_after,
            first_depth: self.tuning.first_depth,
        };
        self.env.spawn(mender.run());
        self.env.spawn(keep_sweeping(self.env.clone(), self.ring.peers.clone(), self.pins.clone()));
        self.env.spawn(self.feeds.clone().keep_forgetting_idle_topics());
        self.env.spawn(self.api.tokens.clone().upgrade_grants(self.replication.replicas.clone()));
    }
}
