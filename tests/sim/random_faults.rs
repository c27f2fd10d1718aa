//! Clients work while faults strike at random. What they saw must be strictly serializable, an index
//! must lack no row, a watch no last change, and an expired key must stay gone. Once the faults end, the
//! cluster must serve and tidy itself.

use std::{
    cell::Cell,
    collections::BTreeSet,
    hash::Hasher,
    ops::Range,
    process::Command,
    thread::{available_parallelism, scope},
    time::Duration,
};

use futures::future::{join, join3};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    expiry::Leases,
    index::Auditor,
    nemesis::{FAULTS, Fault, Nemesis},
    txn::Traders,
    watch::Watcher,
    workload::Workload,
    world::{Settings, simulate},
};

const DEFAULT_SEEDS: Range<u64> = 0..300;
const KEYS: usize = 8;
const CLIENTS: usize = 6;
/// Two series of this many faults overlap.
const FAULTS_IN_SERIES: usize = 5;

struct Run {
    trace: u64,
    acknowledged: usize,
    indexed_rows: usize,
    transactions: usize,
    watched: usize,
    expired_reads: usize,
    struck: BTreeSet<Fault>,
}

fn run(seed: u64) -> Run {
    let replicas = [3, 3, 3, 5, 2, 3, 1][seed as usize % 7];
    let mut settings =
        Settings { replicas, bad_clocks: true, ..Settings::default() }.one_shard().small_leaves();
    // Mostly so small that shards split as keys are written.
    settings.tuning.shard_bytes = [160, 320, 320, 1 << 20][seed as usize % 4];
    settings.tuning.hand_over_after = Duration::from_secs(1);
    // Impatient clients go on writing while others wait at a node that is paused.
    settings.joins_requests = seed / 7 % 2 == 1;
    settings.timeout = Duration::from_millis([100, 300, 100, 1000, 3000][seed as usize % 5]);
    simulate(seed, 3 + seed as usize % 3, settings, async |world| {
        let (clients, nemesis) = (Workload::new(seed, KEYS), Nemesis::new(world));
        // Each run has only some kinds of fault, so that rare combinations come often in a few.
        let kinds: Vec<_> = (0..world.random(2..12)).map(|_| world.pick(&FAULTS)).collect();
        let series = async || {
            for _ in 0..FAULTS_IN_SERIES {
                sleep(world.millis(0..1200)).await;
                nemesis.strike(world.pick(&kinds)).await;
            }
        };
        // Where most clocks are an hour wrong, idempotency keys expire.
        let traders = Traders::new(world, !kinds.contains(&Fault::ClockJump));
        traders.prepare(seed.is_multiple_of(2)).await;
        let faults = traders.during(async { _ = join(series(), series()).await });
        let work = clients.during(world, CLIENTS, faults);
        let (mut watcher, leases) = (Watcher::new(world, ""), Leases::new(world));
        let is_watched = seed % 13 < 5;
        let is_over = Cell::new(!is_watched);
        let work = async {
            let work = async { (work.await, is_over.set(true)) };
            join3(work, watcher.follow_until(&is_over), leases.take_until(&is_over)).await;
        };
        let auditor = (seed % 11 < 3).then(|| Auditor::new(world));
        match &auditor {
            Some(auditor) => auditor.during(work).await,
            None => work.await,
        }

        nemesis.revive_all();
        world.settle().await;
        traders.finish().await;
        world.until_tidy().await;
        world.until_no_transaction_is_left().await;
        let is_falsely_accused = |host| world.disk(host).has_set_aside();
        assert!(!world.hosts().any(is_falsely_accused), "a sound disk was taken for rolled back");
        // A message that vanished, or a commit that was slowed, may still hold something up.
        for host in world.running() {
            world.until(async || world.write(host, "other", None, None).await).await;
            world.until(async || clients.scan(world, host as u64).await).await;
        }
        if let Some(auditor) = &auditor {
            auditor.finish().await;
        }
        if is_watched {
            leases.finish().await;
            watcher.until_current().await;
        }
        let transactions = traders.check(&watcher.values);
        let (watched, expired_reads) = (watcher.changes, leases.rechecked.get());
        let indexed_rows = auditor.map_or(0, |auditor| auditor.rows_checked.get());
        let trace = world.weather(|weather| weather.trace.finish());
        let (acknowledged, struck) = (clients.check(), nemesis.struck.take());
        Run { trace, acknowledged, transactions, indexed_rows, watched, expired_reads, struck }
    })
}

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or FROM..TO");
    match seeds.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&seeds)..number(&seeds) + 1,
    }
}

#[test]
fn keys_stay_linearizable_and_the_cluster_heals() {
    let (waiting, runs, failed) =
        (Mutex::new(seeds()), Mutex::new(Vec::new()), Mutex::new(Vec::new()));
    let next_seed = || waiting.lock().next();
    let work = || {
        while let Some(seed) = next_seed() {
            match std::panic::catch_unwind(|| run(seed)) {
                Ok(run) => runs.lock().push(run),
                Err(_) => {
                    println!("seed {seed} failed");
                    failed.lock().push(seed);
                }
            }
        }
    };
    scope(|scope| {
        (0..available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work))
    });
    let (runs, failed) = (runs.into_inner(), failed.into_inner());
    assert!(failed.is_empty(), "these seeds failed, and SEEDS=N replays one: {failed:?}");

    let acknowledged: usize = runs.iter().map(|run| run.acknowledged).sum();
    let trace = runs.iter().fold(0, |all, run| all ^ run.trace);
    let indexed_rows: usize = runs.iter().map(|run| run.indexed_rows).sum();
    let transactions: usize = runs.iter().map(|run| run.transactions).sum();
    let watched: usize = runs.iter().map(|run| run.watched).sum();
    let expired_reads: usize = runs.iter().map(|run| run.expired_reads).sum();
    println!(
        "{} seeds, {acknowledged} acknowledged writes, {transactions} transactions and snapshots, {indexed_rows} rows read by index, \
         {watched} changes watched, {expired_reads} reads of expired keys, trace {trace:016x}",
        runs.len()
    );
    // Only the replay of one seed need not reach the rare paths.
    if runs.len() != 1 {
        assert!(acknowledged > 100 * runs.len(), "so few writes prove little");
        assert!(transactions > 50 * runs.len(), "so few transactions prove little");
        assert!(indexed_rows > 10 * runs.len(), "so few reads by index prove little");
        assert!(watched.min(expired_reads) > 10 * runs.len(), "so few changes prove little");
        let struck: BTreeSet<_> = runs.into_iter().flat_map(|run| run.struck).collect();
        assert_eq!(struck, FAULTS.into(), "some faults never struck; these seeds are too few");
    }
}

#[test]
fn one_seed_gives_the_same_trace_in_two_processes() {
    let mut other_process = Command::new(std::env::current_exe().unwrap());
    other_process.args(["keys_stay_linearizable", "--nocapture"]).env("SEEDS", "1");
    let printed = String::from_utf8(other_process.output().unwrap().stdout).unwrap();
    let (other_seed, same_seed) = (run(13).trace, run(1).trace);
    assert!(
        printed.contains(&format!("trace {same_seed:016x}")),
        "{same_seed:016x} against {printed}"
    );
    assert_ne!(same_seed, other_seed);
}
