//! A queue, expiring sessions and overwritten counters at a steady pace, with one node of three down for
//! the middle half of the time. Latency, memory and disk should end as they were after the first sixth.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    process::Command,
    time::{Duration, Instant},
};

use futures::future::{join_all, join5};
use kruh_client::{Client, Error, Range};
use tokio::{runtime::Runtime, time::MissedTickBehavior};

use crate::{
    cluster::Cluster,
    memory, noise,
    support::{TIMEOUT, run},
};

const PERIOD: Duration = Duration::from_secs(300);
const PERIODS: u32 = 6;
const BACKLOG: u64 = 5000;
const COUNTERS: u64 = 200;
const SESSION_TTL: Duration = Duration::from_secs(20);
/// Each kind of work does a burst of requests this often.
const PACE: Duration = Duration::from_millis(100);
const BURST: u64 = 20;

#[derive(Default)]
struct Samples {
    times: RefCell<BTreeMap<&'static str, Vec<Duration>>>,
    failures: Cell<u64>,
}

impl Samples {
    async fn time<T>(
        &self,
        what: &'static str,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        let started = Instant::now();
        let outcome = request.await;
        self.times.borrow_mut().entry(what).or_default().push(started.elapsed());
        self.failures.update(|failures| failures + u64::from(outcome.is_err()));
        outcome.ok()
    }
}

pub fn measure(runtime: &Runtime) {
    let mut cluster = Cluster::start(3, &[]);
    let client =
        Client::builder().node(&cluster.nodes[0].address).timeout(TIMEOUT).build().unwrap();
    let [queue, sessions, counters] =
        ["queue", "sessions", "counters"].map(|name| client.table(name).unwrap());
    let sessions = sessions.with_ttl(SESSION_TTL).unwrap();
    let value = noise(200);
    let job = |number: u64| format!("job{number:012}");
    let samples = Samples::default();
    let work = async {
        queue.put_many((0..BACKLOG).map(|number| (job(number), value.clone()))).await.unwrap();
        let produce = bursts(async |number| {
            _ = samples.time("put", queue.put(job(BACKLOG + number), value.clone())).await
        });
        let consume = every_pace(async |_| {
            let head = samples
                .time("the queue's head", queue.range(Range::all().limit(BURST)).collect())
                .await;
            join_all(
                head.iter().flatten().map(|job| samples.time("delete", queue.delete(&job.key))),
            )
            .await;
        });
        let log_in = bursts(async |number| {
            _ = samples.time("put", sessions.put(number.to_string(), value.clone())).await
        });
        let count = bursts(async |number| {
            let key = (number % COUNTERS).to_string();
            samples.time("get", counters.get(&key)).await;
            samples.time("put", counters.put(&key, number.to_string())).await;
        });
        let list = every_pace(async |_| {
            samples.time("all counters", counters.range(Range::all()).collect()).await;
            samples
                .time("the first sessions", sessions.range(Range::all().limit(10)).collect())
                .await;
        });
        join5(produce, consume, log_in, count, list).await;
    };
    let observe = async {
        let started = Instant::now();
        for period in 1..=PERIODS {
            let mut sizes = Vec::new();
            while started.elapsed() < period * PERIOD {
                tokio::time::sleep(Duration::from_secs(3)).await;
                let quarter = 4 * started.elapsed().as_secs() / (PERIODS * PERIOD).as_secs();
                match ((1..3).contains(&quarter), cluster.nodes[2].is_running()) {
                    (true, true) => cluster.nodes[2].kill(),
                    (false, false) => cluster.nodes[2].start(&[]),
                    _ => {}
                }
                sizes.push((memory(&cluster, "VmRSS:"), disk_mib(&cluster)));
            }
            // Both rise and fall with each flush and purge, so this is their highest in the last minute.
            let (memories, disks): (Vec<_>, Vec<_>) = sizes.into_iter().rev().take(20).unzip();
            let [memory, disk] = [memories, disks].map(|sizes| sizes.into_iter().max().unwrap());
            print!(
                "minute {}: {memory} MiB of memory, {disk} of disk, {} failures",
                (period * PERIOD).as_secs() / 60,
                samples.failures.take()
            );
            for (what, mut times) in samples.times.take() {
                times.sort();
                print!("; {what} {:.2?}", times[times.len() / 2]);
            }
            println!();
        }
    };
    runtime.block_on(async {
        tokio::select! {
            () = work => {}
            () = observe => {}
        }
    });
}

async fn every_pace(work: impl AsyncFn(u64)) {
    let mut ticks = tokio::time::interval(PACE);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Burst);
    for turn in 0.. {
        ticks.tick().await;
        work(turn).await;
    }
}

/// Numbers the requests from 0.
async fn bursts(request: impl AsyncFn(u64)) {
    every_pace(async |turn| {
        drop(join_all((turn * BURST..(turn + 1) * BURST).map(|number| request(number))).await)
    })
    .await;
}

/// Of the fullest node.
fn disk_mib(cluster: &Cluster) -> u64 {
    let mib = |folder| {
        // A file may vanish while `du` looks, which it takes for a failure.
        let output = run(Command::new("du").arg("-sm").arg(folder), b"").stdout;
        String::from_utf8_lossy(&output).split_whitespace().next().unwrap().parse().unwrap()
    };
    cluster.running().map(|node| mib(&node.data_dir)).max().unwrap()
}
