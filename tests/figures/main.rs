//! Measures the figures of real daemons that `docs/performance.md` gives. It reads `/proc`, so it needs
//! Linux. The argument `queries` chooses those of indexes, rankings and joins, and `soak` half an hour of churn.

#[path = "../processes/cluster.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod cluster;
mod queries;
mod soak;
#[path = "../support.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod support;

use std::{
    cell::Cell,
    collections::BTreeSet,
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use cluster::{Cluster, Daemon};
use futures::future::join_all;
use kruh_client::{Client, Table};
use rustix::process::Signal;
use support::{TIMEOUT, items};
use tokio::runtime::Runtime;

const RUNS: usize = 7;
const IDLE: Duration = Duration::from_secs(20);
const LOAD: Duration = Duration::from_secs(10);

fn main() {
    support::binaries();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    if std::env::args().any(|argument| argument == "queries") {
        return queries::measure(&runtime);
    }
    if std::env::args().any(|argument| argument == "soak") {
        return soak::measure(&runtime);
    }
    small_cluster();
    outages(&runtime, "kill -9", Daemon::kill, |node| node.start(&[]));
    outages(
        &runtime,
        "SIGSTOP",
        |node| node.signal(Signal::STOP),
        |node| node.signal(Signal::CONT),
    );
    for (in_flight, value_bytes) in [(8192, 256), (256, 1 << 20), (256, 4 << 20)] {
        overload(&runtime, in_flight, value_bytes, false);
    }
    overload(&runtime, 8192, 256, true);
}

fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

fn report(what: &str, mut run: impl FnMut() -> Duration) {
    let mut times: Vec<_> = (0..RUNS).map(|_| run()).collect();
    times.sort();
    println!("{what}: median {:.2?}, longest {:.2?}", times[RUNS / 2], times[RUNS - 1]);
}

fn table(node: &Daemon, timeout: Duration) -> Table {
    Client::builder()
        .node(&node.address)
        .timeout(timeout)
        .build()
        .unwrap()
        .table("default")
        .unwrap()
}

fn process_file(node: &Daemon, name: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{name}", node.pid().as_raw_nonzero())).unwrap()
}

/// The highest value of a line of `/proc/PID/status`, in MiB.
fn memory(cluster: &Cluster, field: &str) -> u64 {
    let kib = |node| {
        let status = process_file(node, "status");
        status
            .split_once(field)
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    cluster.running().map(kib).max().unwrap() >> 10
}

/// In the hundredths of a second that Linux counts in.
fn cpu_ticks(cluster: &Cluster) -> u64 {
    let stats: Vec<_> = cluster.running().map(|node| process_file(node, "stat")).collect();
    let ticks = stats.iter().flat_map(|stat| stat.split_whitespace().skip(13).take(2));
    ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

fn small_cluster() {
    report("five nodes start and settle", || timed(|| Cluster::start(5, &[])));
    let (cluster, rows) = (Cluster::start(5, &[]), items(50_000));
    let (node, before) = (&cluster.nodes[0], cpu_ticks(&cluster));
    sleep(IDLE);
    let percent = (cpu_ticks(&cluster) - before) as f64 / 5.0 / IDLE.as_secs_f64();
    println!("an idle node: {percent:.2}% of a core, {} MiB", memory(&cluster, "VmRSS:"));
    report("import of 50,000 rows", || timed(|| node.import(&rows)));
    report("top 3 of them", || timed(|| node.json(&["topk", "3", "--by", "score"])));
    report("1,000 by a column", || timed(|| node.json(&["range", "1", "200", "--by", "score"])));
}

/// From striking a key's keeper to that key's next acknowledged write.
fn outages(runtime: &Runtime, what: &str, strike: fn(&mut Daemon), undo: fn(&mut Daemon)) {
    let mut cluster = Cluster::start(3, &[]);
    report(&format!("no writes after {what} of the keeper"), || {
        let keeper = cluster.nodes[0].json(&["locate", "k"]).remove(0)["keeper"].clone();
        let keeper = cluster.nodes.iter().position(|node| keeper == node.address).unwrap();
        let table = table(&cluster.nodes[(keeper + 1) % 3], Duration::from_millis(100));
        let outage = timed(|| {
            strike(&mut cluster.nodes[keeper]);
            while runtime.block_on(table.put("k", "v")).is_err() {}
        });
        undo(&mut cluster.nodes[keeper]);
        cluster.settle();
        outage
    });
}

/// Puts and gets, as many as three nodes take. A takeover shows as a new epoch in versions.
fn overload(runtime: &Runtime, in_flight: usize, value_bytes: usize, is_indexed: bool) {
    let cluster = Cluster::start(3, &[]);
    let (table, value) = (table(&cluster.nodes[0], TIMEOUT), noise(value_bytes));
    if is_indexed {
        runtime.block_on(table.create_index("_value", |_| {})).unwrap();
    }
    let epochs = || {
        let puts =
            runtime.block_on(join_all((0..1000).map(|n| table.put(format!("probe{n}"), ""))));
        let epoch = |version: String| version.rsplit_once('.').unwrap().0.to_owned();
        let shard = |n| kruh_proto::Id::hash(format!("default\0probe{n}").as_bytes()).top() >> 58;
        let epochs = puts.into_iter().map(|version| epoch(version.unwrap().to_string()));
        (0..).map(shard).zip(epochs).collect::<BTreeSet<_>>()
    };
    runtime.block_on(table.put_many((0..64).map(|n| (n.to_string(), value.clone())))).unwrap();
    let (before, started, served, failed) = (epochs(), Instant::now(), Cell::new(0), Cell::new(0));
    let client = async |n: usize| {
        let key = (n % 64).to_string();
        while started.elapsed() < LOAD {
            let is_served = match n % 3 {
                0 if is_indexed => table.put(format!("{n}"), noise(value_bytes)).await.is_ok(),
                0 => table.put(&key, value.clone()).await.is_ok(),
                _ => table.get(&key).await.is_ok(),
            };
            if is_served { &served } else { &failed }.update(|count| count + 1);
        }
    };
    runtime.block_on(join_all((0..in_flight).map(client)));
    println!(
        "{in_flight} in flight, {value_bytes} bytes, indexed {is_indexed}: {:.0} a second, {} failed, {} shards taken over, at most {} MiB",
        f64::from(served.get()) / started.elapsed().as_secs_f64(),
        failed.get(),
        epochs().difference(&before).count(),
        memory(&cluster, "VmHWM:")
    );
}

/// Bytes that the store cannot compress.
fn noise(length: usize) -> bytes::Bytes {
    std::iter::repeat_with(rand::random::<u8>).take(length).collect()
}
