//! A simulated cluster, and the verbs in which tests tell what happens to it.

use std::{fmt::Display, ops::Range, sync::Arc, time::Duration};

use futures::{FutureExt, future::LocalBoxFuture};
use kruh_messages::overlay::Routing;
use kruh_node::{Config, Fatal, JoinError, Node, Tuning, platform::Env};
use kruh_proto::{Address, Id, Peer, link::Secret};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::time::{Instant, sleep};

use crate::{disk::FaultyDisk, network::Weather, process::Process};

/// In simulated time. A wait this long has failed: even a slow clock has had an audit by then.
const TIMEOUT: Duration = Duration::from_secs(240);

#[derive(Clone)]
pub struct Settings {
    pub replicas: u8,
    pub routing: Routing,
    /// Hosts are put into this many zones in turn; none if it is zero.
    pub zones: usize,
    /// Clocks run at different rates, and can be made to jump.
    pub bad_clocks: bool,
    /// Of clients' requests.
    pub timeout: Duration,
    /// Clients first send their gets and puts as joined requests.
    pub joins_requests: bool,
    pub tuning: Tuning,
}

impl Default for Settings {
    /// Few shards and short waits, so that a little simulated time holds much.
    fn default() -> Self {
        let (replace_after, purge_after) = (Duration::from_secs(5), Duration::from_secs(2));
        let tuning = Tuning { replace_after, purge_after, first_depth: 3, ..Tuning::default() };
        Self {
            replicas: 3,
            routing: Routing::Pastry,
            zones: 0,
            bad_clocks: false,
            timeout: Duration::from_secs(3),
            joins_requests: false,
            tuning,
        }
    }
}

impl Settings {
    pub fn never_replacing(mut self) -> Self {
        self.tuning.replace_after = Duration::from_secs(1 << 20);
        self
    }

    /// So that a few rows make a deep index.
    pub fn small_leaves(mut self) -> Self {
        self.tuning.leaf_entries = 3;
        self
    }

    /// The whole ring is one shard, until that grows large.
    pub fn one_shard(mut self) -> Self {
        (self.tuning.first_depth, self.tuning.min_shards_a_node) = (0, 0);
        self
    }
}

/// Why a process ended by itself.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exit {
    Left,
    DiskFailed,
    Unreachable,
    Clone,
    GivenUp,
    Refused,
}

struct Host {
    /// The number in its address.
    slot: usize,
    process: Process,
    exit: Option<Exit>,
}

struct Shared {
    settings: Settings,
    started: Instant,
    rng: Mutex<Xoshiro256PlusPlus>,
    hosts: Mutex<Vec<Host>>,
    /// The host that last listened at each address.
    slots: Mutex<Vec<usize>>,
    weather: Mutex<Weather>,
    failure: Mutex<Option<String>>,
}

/// Hosts are numbered in the order in which they were added.
#[derive(Clone)]
pub struct World(Arc<Shared>);

/// Runs `story` in a new world with `size` settled nodes.
pub fn simulate<T>(
    seed: u64,
    size: usize,
    settings: Settings,
    story: impl AsyncFnOnce(&World) -> T,
) -> T {
    let mut outcome = None;
    let boxed: Story = Box::new(|world| {
        let outcome = &mut outcome;
        async move { *outcome = Some(story(&world).await) }.boxed_local()
    });
    run_story(seed, size, settings, boxed);
    outcome.unwrap()
}

/// A story is boxed, or the runtime around it would be compiled again for each test.
type Story<'a> = Box<dyn FnOnce(World) -> LocalBoxFuture<'a, ()> + 'a>;

fn run_story(seed: u64, size: usize, settings: Settings, story: Story) {
    let filter =
        tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or_else(|_| "off".into());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let world = World(Arc::new(Shared {
            settings,
            started: Instant::now(),
            rng: Xoshiro256PlusPlus::seed_from_u64(seed).into(),
            hosts: Mutex::default(),
            slots: Mutex::default(),
            weather: Mutex::default(),
            failure: Mutex::default(),
        }));
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_timer(world.clone());
        let _logs = tracing::subscriber::set_default(
            logs.with_ansi(false).with_target(false).with_test_writer().finish(),
        );
        if size > 0 {
            world.add(None, None);
        }
        for _ in 1..size {
            world.join();
        }
        world.settle().await;
        story(world.clone()).await;
        world.check();
        // The nodes and the world refer to each other.
        let hosts = std::mem::take(&mut *world.0.hosts.lock());
        hosts.iter().for_each(|host| host.process.end());
        world.weather(|weather| weather.script = None);
    });
}

impl tracing_subscriber::fmt::time::FormatTime for World {
    fn format_time(
        &self,
        writer: &mut tracing_subscriber::fmt::format::Writer,
    ) -> std::fmt::Result {
        write!(writer, "{:8.3}", self.now().as_secs_f64())
    }
}

impl World {
    pub fn now(&self) -> Duration {
        self.0.started.elapsed()
    }

    /// The true time of day.
    pub fn unix_ms(&self) -> u64 {
        1_800_000_000_000 + self.now().as_millis() as u64
    }

    pub fn random(&self, range: Range<u64>) -> u64 {
        self.0.rng.lock().random_range(range)
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random(range))
    }

    pub fn pick<T: Clone>(&self, items: &[T]) -> T {
        items[self.random(0..items.len() as u64) as usize].clone()
    }

    pub fn weather<T>(&self, change: impl FnOnce(&mut Weather) -> T) -> T {
        change(&mut self.0.weather.lock())
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub fn host_at(&self, address: &str) -> usize {
        let slot = address.strip_prefix("host").and_then(|rest| rest.strip_suffix(":7400"));
        let slot = slot.and_then(|slot| slot.parse::<usize>().ok());
        // Any other address leads to the first host, which does not listen there.
        slot.and_then(|slot| self.0.slots.lock().get(slot).copied()).unwrap_or(0)
    }

    pub fn address(&self, host: usize) -> Address {
        format!("host{}:7400", self.0.hosts.lock()[host].slot).parse().unwrap()
    }

    pub fn id(&self, host: usize) -> Id {
        self.0.hosts.lock()[host].process.id
    }

    pub fn disk(&self, host: usize) -> Arc<FaultyDisk> {
        self.0.hosts.lock()[host].process.disk.clone()
    }

    pub fn exit(&self, host: usize) -> Option<Exit> {
        self.0.hosts.lock()[host].exit
    }

    pub fn process(&self, host: usize) -> Option<Process> {
        Some(self.0.hosts.lock()[host].process.clone()).filter(Process::is_running)
    }

    pub fn hosts(&self) -> Range<usize> {
        0..self.0.hosts.lock().len()
    }

    pub fn running(&self) -> Vec<usize> {
        self.hosts().filter(|&host| self.process(host).is_some()).collect()
    }

    /// Starts a node with an empty disk, which joins through any that runs.
    pub fn join(&self) -> usize {
        let mut hosts = std::iter::repeat_with(|| self.random(0..self.hosts().end as u64) as usize);
        self.add(hosts.find(|&host| self.process(host).is_some()), None)
    }

    /// Starts a node with an empty disk, at a new address or at that of a host that has ended.
    /// Without a sponsor it founds a cluster.
    pub fn add(&self, sponsor: Option<usize>, in_place_of: Option<usize>) -> usize {
        let host = self.add_stopped(Arc::default());
        self.start(host, sponsor, in_place_of);
        host
    }

    pub fn add_stopped(&self, disk: Arc<FaultyDisk>) -> usize {
        let host = self.hosts().end;
        let process = Process::new(self.clone(), host, disk);
        process.end();
        let slot = self.new_slot(host);
        self.0.hosts.lock().push(Host { slot, process, exit: None });
        host
    }

    pub fn restart(&self, host: usize) {
        self.start(host, None, None);
    }

    /// Gives a host that has ended another disk.
    pub fn replace_disk(&self, host: usize, disk: Arc<FaultyDisk>) {
        let process = Process::new(self.clone(), host, disk);
        process.end();
        self.0.hosts.lock()[host].process = process;
    }

    /// Exchanges the addresses of two hosts that have ended.
    pub fn swap_addresses(&self, one: usize, other: usize) {
        let mut hosts = self.0.hosts.lock();
        (hosts[one].slot, hosts[other].slot) = (hosts[other].slot, hosts[one].slot);
        let mut slots = self.0.slots.lock();
        (slots[hosts[one].slot], slots[hosts[other].slot]) = (one, other);
    }

    /// Gives a host that has ended an address that nobody knows.
    pub fn readdress(&self, host: usize) {
        self.0.hosts.lock()[host].slot = self.new_slot(host);
    }

    fn new_slot(&self, host: usize) -> usize {
        let mut slots = self.0.slots.lock();
        slots.push(host);
        slots.len() - 1
    }

    pub fn start(&self, host: usize, sponsor: Option<usize>, in_place_of: Option<usize>) {
        let join = sponsor.map(|sponsor| self.address(sponsor)).into_iter().collect();
        self.launch(host, join, None, in_place_of);
    }

    /// Like `--expect` and `--join`.
    pub fn start_expecting(&self, host: usize, expected: usize, listed: &[usize]) {
        let join = listed.iter().map(|&listed| self.address(listed)).collect();
        self.launch(host, join, Some(expected), None);
    }

    fn launch(
        &self,
        host: usize,
        join: Vec<Address>,
        expect: Option<usize>,
        in_place_of: Option<usize>,
    ) {
        assert!(self.process(host).is_none(), "host {host} is still running");
        let process = Process::new(self.clone(), host, self.disk(host));
        {
            let mut hosts = self.0.hosts.lock();
            let slot = hosts[in_place_of.unwrap_or(host)].slot;
            hosts[host] = Host { slot, process: process.clone(), exit: None };
            self.0.slots.lock()[slot] = host;
        }
        let Settings { replicas, routing, zones, tuning, .. } = self.0.settings.clone();
        let zone = host.checked_rem(zones).map(|zone| format!("zone{zone}").parse().unwrap());
        let me = Peer { id: self.id(host), address: self.address(host), zone };
        let secret = Some(Secret::new("only tokens are made from it").unwrap());
        let lobby = process.lobby.clone();
        let config = Config { me, join, expect, lobby, replicas, routing, tuning, secret };
        let platform = Arc::new(process.clone());
        let disk = Arc::new(process.disk.restart(|| self.random(0..2) == 0));
        let (network, scheduler, metrics) = (platform.clone(), platform, Arc::default());
        let env = Env {
            network,
            disk: disk.clone(),
            scheduler,
            entropy: Arc::new(self.clone()),
            metrics,
        };
        process.clone().run(async move {
            let recovery = Mutex::new(0);
let run = async { let node = Node::open(env, config).await?;
                process.set_node(&node);
let ended = node.run().await;
*recovery.lock() = node.recovery();
ended?;
                process.drain().await;
                Ok(())
            };
            let outcome = tokio::select! {
                biased;
                outcome = run => outcome,
                () = disk.has_failed.notified() => Err(Fatal::Disk(std::io::Error::other("a write failed"))),
            };
            let start_anew = |disk| {
                process.world.crash(host);
                process.world.replace_disk(host, disk);
                process.world.restart(host);
            };
            let exit = match outcome.inspect_err(|fatal| tracing::info!("fatal: {fatal}")) {
                Ok(()) => Exit::Left,
                Err(Fatal::Disk(_)) => Exit::DiskFailed,
                Err(Fatal::GivenUp) => Exit::GivenUp,
                Err(Fatal::Join(JoinError::Unreachable { .. })) => Exit::Unreachable,
                Err(Fatal::Join(JoinError::Clone(_))) => Exit::Clone,
                Err(Fatal::Join(_)) => Exit::Refused,
                Err(Fatal::MustRejoin { rejoin, .. }) => {
                    return start_anew(process.disk.clone().set_aside(rejoin, process.id));
                }
                Err(Fatal::Damaged { rejoin, .. }) => {
                    let recovery = *recovery.lock();
                    return start_anew(FaultyDisk::after_damage(rejoin, process.id, recovery));
                }
};
            process.world.0.hosts.lock()[host].exit = Some(exit);
            process.world.crash(host);
        });
    }

    /// Like `kill -9`: the peers that can hear it see their connections close.
    pub fn crash(&self, host: usize) {
        let Some(process) = self.process(host) else { return };
        tracing::info!("host {host} ends");
        process.end();
        let id = self.id(host);
        for other in self.running().into_iter().filter(|&other| !self.is_cut(host, other)) {
            let process = self.process(other).unwrap();
            if let Some(node) = process.node() {
                process.run(async move { node.connection_closed(id) });
            }
        }
    }

    /// Like SIGTERM.
    pub async fn stop(&self, host: usize) {
        let Some(process) = self.process(host) else { return };
        self.on_node(host, async |node| node.stop().await).await;
        process.drain().await;
        if process.is_running() {
            self.crash(host);
        }
    }

    /// Runs `work` inside a host's process. `None` if that is not running, or ends first.
    pub async fn on_node<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        host: usize,
        work: impl FnOnce(Arc<Node>) -> F,
    ) -> Option<T> {
        let process = self.process(host)?;
        process.run(process.requests.track_future(work(process.node()?))).await.ok()?
    }

    pub fn cut(&self, pairs: &[(usize, usize)]) {
        self.weather(|weather| {
            pairs.iter().for_each(|&pair| *weather.cuts.entry(pair).or_default() += 1)
        });
    }

    /// Cuts `side` off from all other hosts, both ways, and returns the cuts.
    pub fn partition(&self, side: &[usize]) -> Vec<(usize, usize)> {
        let others: Vec<_> = self.hosts().filter(|host| !side.contains(host)).collect();
        let pairs = side.iter().flat_map(|&inside| {
            others.iter().flat_map(move |&other| [(inside, other), (other, inside)])
        });
        let pairs: Vec<_> = pairs.collect();
        self.cut(&pairs);
        pairs
    }

    pub fn heal(&self) {
        self.weather(|weather| {
            weather.cuts.clear();
            (weather.faults_per_mille, weather.script) = (0, None);
        });
    }

    /// Waits until each running node finds all of them up and the cluster settled.
    pub async fn settle(&self) {
        self.until(async || {
            let hosts = self.running();
            // In a large ring one broadcast from each of a few nodes says as much.
            for &host in hosts.iter().take(8) {
                let status =
                    self.status(host).await.ok_or(format!("host {host} does not answer"))?;
                let is_leaving = status.nodes.iter().any(|node| node.leaving);
                if !status.settled || status.nodes_up() != hosts.len() || is_leaving {
                    let (up, all, problems) = (status.nodes_up(), hosts.len(), status.summary());
                    return Err(format!("host {host} sees {up} of {all} up: {problems:?}"));
                }
            }
            Ok(())
        })
        .await;
    }

    /// Tries `probe` until it succeeds. Its last error is the test's failure.
    pub async fn until<T, E: Display>(&self, probe: impl AsyncFn() -> Result<T, E>) -> T {
        let deadline = self.now() + TIMEOUT;
        loop {
            self.check();
            match probe().await {
                Ok(value) => return value,
                Err(obstacle) => assert!(self.now() < deadline, "after {TIMEOUT:?}: {obstacle}"),
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    pub fn fail(&self, cause: String) {
        self.0.failure.lock().get_or_insert(cause);
    }

    fn check(&self) {
        assert_eq!(self.0.failure.lock().clone(), None);
    }
}
