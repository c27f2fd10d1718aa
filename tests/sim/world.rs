//! A simulated cluster, and the verbs in which tests tell what happens to it.

use std::{ops::Range, sync::Arc, time::Duration};

use kruh_node::{
    Config, Node, Tuning,
    seam::{Env, MemoryDisk},
};
use kruh_proto::{Address, Id, Peer, peer::Routing};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::time::{Instant, sleep};

use crate::{network::Weather, process::Process};

/// In simulated time. A wait this long has failed.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Settings {
    pub replicas: u8,
    pub routing: Routing,
    /// Hosts are put into this many zones in turn; none if it is zero.
    pub zones: usize,
    pub tuning: Tuning,
}

impl Default for Settings {
    /// Few shards and short waits, so that a little simulated time holds much.
    fn default() -> Self {
        let (replace_after, purge_after) = (Duration::from_secs(5), Duration::from_secs(2));
        let tuning = Tuning { replace_after, purge_after, first_depth: 3, ..Tuning::default() };
        Self { replicas: 3, routing: Routing::Pastry, zones: 0, tuning }
    }
}

struct Host {
    id: Id,
    disk: Arc<MemoryDisk>,
    process: Process,
}

struct Shared {
    settings: Settings,
    started: Instant,
    rng: Mutex<Xoshiro256PlusPlus>,
    hosts: Mutex<Vec<Host>>,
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
            weather: Mutex::default(),
            failure: Mutex::default(),
        }));
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_timer(world.clone());
        let _logs =
            tracing::subscriber::set_default(logs.with_target(false).with_test_writer().finish());
        for _ in 0..size {
            world.join();
        }
        world.settle().await;
        let outcome = story(&world).await;
        world.check();
        // The nodes and the world refer to each other.
        world.0.hosts.lock().drain(..).for_each(|host| host.process.end());
        outcome
    })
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

    pub fn host_at(address: &Address) -> usize {
        address.host().trim_start_matches("host").parse().expect("a simulated address")
    }

    fn address(host: usize) -> Address {
        format!("host{host}:7400").parse().unwrap()
    }

    pub fn id(&self, host: usize) -> Id {
        self.0.hosts.lock()[host].id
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

    /// Starts a node with an empty disk. The first founds the cluster, and the others join any that runs.
    pub fn join(&self) -> usize {
        let (host, running) = (self.hosts().end, self.running());
        let (disk, process) = (Arc::<MemoryDisk>::default(), Process::new(self.clone(), host));
        let id = kruh_node::identity(&*disk, &process).unwrap().id();
        self.0.hosts.lock().push(Host { id, disk, process });
        self.start(host, (host > 0).then(|| Self::address(self.pick(&running))));
        host
    }

    pub fn restart(&self, host: usize) {
        assert!(self.process(host).is_none(), "host {host} is still running");
        self.0.hosts.lock()[host].process = Process::new(self.clone(), host);
        self.start(host, None);
    }

    fn start(&self, host: usize, join: Option<Address>) {
        let Settings { replicas, routing, zones, tuning } = self.0.settings.clone();
        let zone = host.checked_rem(zones).map(|zone| format!("zone{zone}").parse().unwrap());
        let me = Peer { id: self.id(host), address: Self::address(host), zone };
        let config = Config { me, join: join.into_iter().collect(), replicas, routing, tuning };
        let (process, disk) = (self.process(host).unwrap(), self.0.hosts.lock()[host].disk.clone());
        let seam = Arc::new(process.clone());
        let env = Env { network: seam.clone(), disk, scheduler: seam.clone(), entropy: seam };
        process.clone().run(async move {
            let run = async {
                let node = Node::open(env, config).await?;
                process.node.get_or_init(|| node.clone());
                node.run().await
            };
            if let Err(fatal) = run.await {
                process.world.fail(format!("host {host} ended: {fatal}"));
            }
            process.world.crash(host);
        });
    }

    /// Like `kill -9`: the peers that can hear it see their connections close.
    pub fn crash(&self, host: usize) {
        let Some(process) = self.process(host) else { return };
        tracing::info!("host {host} ends");
        process.end();
        let id = self.id(host);
        for other in self.running() {
            if !self.weather(|weather| weather.cuts.contains(&(host, other))) {
                let process = self.process(other).unwrap();
                process.clone().run(async move {
                    process.node.get().inspect(|node| node.connection_closed(id)).is_some()
                });
            }
        }
    }

    /// Like SIGTERM.
    pub async fn stop(&self, host: usize) {
        self.on_node(host, async |node| node.stop().await).await;
        self.crash(host);
    }

    /// Runs `work` inside a host's process. `None` if that is not running, or ends first.
    pub async fn on_node<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        host: usize,
        work: impl FnOnce(Arc<Node>) -> F,
    ) -> Option<T> {
        let process = self.process(host)?;
        process.run(work(process.node.get()?.clone())).await.ok()?
    }

    /// Cuts `side` off from all other hosts, both ways.
    pub fn partition(&self, side: &[usize]) {
        let others: Vec<_> = self.hosts().filter(|host| !side.contains(host)).collect();
        let pairs = side.iter().flat_map(|&inside| {
            others.iter().flat_map(move |&other| [(inside, other), (other, inside)])
        });
        self.weather(|weather| weather.cuts.extend(pairs));
    }

    pub fn heal(&self) {
        self.weather(|weather| {
            weather.cuts.clear();
            (weather.faults_per_mille, weather.script) = (0, None);
        });
    }

    /// Waits until each running node finds all of them up and the cluster settled.
    pub async fn settle(&self) {
        let hosts = self.running();
        // In a large ring one broadcast from each of a few nodes says as much.
        for &host in hosts.iter().take(8) {
            self.until(async || match self.status(host).await {
                Some(status) if status.settled && status.nodes_up() == hosts.len() => Ok(()),
                Some(status) => Err(format!(
                    "host {host} sees {} of {} up: {:?}",
                    status.nodes_up(),
                    hosts.len(),
                    status.problems
                )),
                None => Err(format!("host {host} does not answer")),
            })
            .await;
        }
    }

    /// Tries `probe` until it succeeds. Its last error is the test's failure.
    pub async fn until<T>(&self, probe: impl AsyncFn() -> Result<T, String>) -> T {
        let deadline = self.now() + PATIENCE;
        loop {
            self.check();
            match probe().await {
                Ok(value) => return value,
                Err(obstacle) => assert!(self.now() < deadline, "after {PATIENCE:?}: {obstacle}"),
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
