//! Clients work while faults strike at random. What they saw must be linearizable, and once the
//! faults end the cluster must serve and tidy itself.

use std::{
    cell::{Cell, RefCell},
    hash::Hasher,
    process::Command,
    time::Duration,
};

use futures::future::{join, join_all};
use kruh_proto::{Condition, ErrorKind, Version, client::Operation};
use tokio::time::sleep;

use crate::{
    history::{Event, Step, is_linearizable},
    world::{Settings, World, simulate},
};

const DEFAULT_SEEDS: &str = "0..24";
const KEYS: usize = 12;
const CLIENTS: usize = 4;
const FAULTS: usize = 8;
const MOST_HOSTS: usize = 9;

#[derive(Default)]
struct Clients {
    histories: RefCell<[Vec<Event>; KEYS]>,
    /// The last value that anyone saw of each key, for conditions to name.
    seen: RefCell<[Option<(Version, String)>; KEYS]>,
    writes: Cell<u64>,
    are_done: Cell<bool>,
}

fn name(key: usize) -> String {
    format!("key{key:02}")
}

impl Clients {
    async fn work(&self, world: &World) {
        while !self.are_done.get() {
            sleep(world.millis(1..60)).await;
            let (host, key) = (
                world.random(0..world.hosts().end as u64) as usize,
                world.random(0..KEYS as u64) as usize,
            );
            match world.random(0..20) {
                0 => _ = self.scan(world, host).await,
                1..9 => self.read(world, host, key).await,
                _ => self.write(world, host, key).await,
            }
        }
    }

    fn record(&self, world: &World, key: usize, start: Duration, step: Step) {
        self.histories.borrow_mut()[key].push(Event { start, end: world.now(), step });
    }

    async fn read(&self, world: &World, host: usize, key: usize) {
        let start = world.now();
        if let Ok(found) = world.read(host, &name(key), false).await {
            self.record(world, key, start, Step::Read(found.clone().map(|(_, value)| value)));
            self.seen.borrow_mut()[key] = found;
        }
    }

    /// A scan is a read of each key.
    async fn scan(&self, world: &World, host: usize) -> Result<(), String> {
        let start = world.now();
        let records = world.scan(host).await.map_err(|error| error.to_string())?;
        assert!(records.is_sorted_by(|(earlier, _), (later, _)| earlier < later), "{records:?}");
        for key in 0..KEYS {
            let value = records
                .iter()
                .find(|(found, _)| *found == name(key))
                .map(|(_, value)| value.clone());
            self.record(world, key, start, Step::Read(value));
        }
        Ok(())
    }

    async fn write(&self, world: &World, host: usize, key: usize) {
        let new = (world.random(0..4) > 0)
            .then(|| format!("v{}", self.writes.replace(self.writes.get() + 1)));
        let seen = (world.random(0..2) == 0).then(|| self.seen.borrow()[key].clone());
        let condition = seen.as_ref().map(|seen| {
            seen.as_ref().map_or(Condition::Absent, |(version, _)| Condition::Version(*version))
        });
        let (expected, start) = (seen.map(|seen| seen.map(|(_, value)| value)), world.now());
        let step = match world
            .write(host, &name(key), new.as_deref(), condition)
            .await
            .map_err(|error| error.kind())
        {
            Ok(version) => {
                self.seen.borrow_mut()[key] = new.clone().map(|value| (version, value));
                Step::Wrote { new, expected }
            }
            Err(ErrorKind::ConditionFailed) => {
                Step::ConditionFailed { expected: expected.unwrap() }
            }
            Err(ErrorKind::OutcomeUnknown) => Step::InDoubt { new, expected },
            // If it was written all the same, a read of its value fails the check.
            Err(ErrorKind::Unavailable) => return,
            Err(other) => panic!("a write failed with {other:?}"),
        };
        self.record(world, key, start, step);
    }
}

/// One fault, undone before the next. Nodes that join or leave go on with that meanwhile.
async fn strike(world: &World, leavers: &mut Vec<usize>) {
    let running = world.running();
    let (victim, other) = (world.pick(&running), world.pick(&running));
    // Sometimes longer than it takes to be replaced.
    let outage = sleep(world.millis(50..8000));
    let fault = world.random(0..10);
    tracing::info!("fault {fault} strikes hosts {victim} and {other}");
    let mut ended = Vec::new();
    match fault {
        0 => ended.push(victim),
        1 => ended.extend([victim, other]),
        2 => ended = running,
        3 => {
            world.stop(victim).await;
            ended.push(victim);
        }
        4 => world.process(victim).unwrap().pause(),
        5 => world.partition(&[victim, other]),
        6 => world.weather(|weather| {
            weather.cuts.extend(running.iter().map(|&host| (victim, host)).take(3))
        }),
        7 => world.weather(|weather| weather.faults_per_mille = 30),
        8 if running.len() - leavers.len() > 3 && !leavers.contains(&victim) => {
            leavers.push(victim);
            let _ = world.ask(victim, Operation::Leave { force: true }).await;
        }
        _ if world.hosts().end < MOST_HOSTS => {
            world.join();
            // A crash in the middle of the moves that the join sets off.
            sleep(world.millis(0..200)).await;
            ended.push(other);
        }
        _ => {}
    }
    ended.dedup();
    ended.iter().for_each(|&host| world.crash(host));
    outage.await;
    world.heal();
    world.process(victim).inspect(|process| process.resume());
    ended.into_iter().for_each(|host| world.restart(host));
    leavers.retain(|&host| world.process(host).is_some());
    sleep(world.millis(0..1500)).await;
}

/// Returns the hash of the run's trace.
fn run(seed: u64) -> u64 {
    let mut settings =
        Settings { replicas: [3, 3, 2, 5][seed as usize % 4], ..Settings::default() };
    // So small that shards split as keys are written.
    settings.tuning.shard_bytes = 140;
    settings.tuning.first_depth = 1;
    simulate(seed, 3 + seed as usize % 3, settings, async |world| {
        let (clients, mut leavers) = (Clients::default(), Vec::new());
        let faults = async {
            for _ in 0..FAULTS {
                strike(world, &mut leavers).await;
            }
            clients.are_done.set(true);
        };
        join(faults, join_all((0..CLIENTS).map(|_| clients.work(world)))).await;

        for host in leavers {
            world.leave(host).await;
        }
        world.settle().await;
        world.until_tidy().await;
        for host in world.running() {
            clients.scan(world, host).await.unwrap();
        }
        let histories = clients.histories.take();
        let acknowledged = histories
            .iter()
            .flatten()
            .filter(|event| matches!(event.step, Step::Wrote { .. }))
            .count();
        assert!(acknowledged > 20, "only {acknowledged} writes succeeded, which proves little");
        for (key, history) in histories.iter().enumerate() {
            assert!(is_linearizable(history), "{} is not linearizable: {history:#?}", name(key));
        }
        world.weather(|weather| weather.trace.finish())
    })
}

#[test]
fn keys_stay_linearizable_and_the_cluster_heals() {
    let seeds = std::env::var("SEEDS").unwrap_or(DEFAULT_SEEDS.to_owned());
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or FROM..TO");
    let seeds = seeds
        .split_once("..")
        .map_or_else(|| number(&seeds)..number(&seeds) + 1, |(from, to)| number(from)..number(to));
    let has_failed = |&seed: &u64| {
        std::panic::catch_unwind(|| println!("seed {seed}: trace {:016x}", run(seed))).is_err()
    };
    let failed: Vec<_> = seeds.filter(has_failed).collect();
    assert!(failed.is_empty(), "these seeds failed, and SEEDS=N replays one: {failed:?}");
}

#[test]
fn one_seed_gives_the_same_trace_in_two_processes() {
    let mut other_process = Command::new(std::env::current_exe().unwrap());
    other_process.args(["keys_stay_linearizable", "--nocapture"]).env("SEEDS", "1");
    let printed = String::from_utf8(other_process.output().unwrap().stdout).unwrap();
    let (other_seed, same_seed) = (run(13), run(1));
    assert!(
        printed.contains(&format!("seed 1: trace {same_seed:016x}")),
        "{same_seed:016x} against {printed}"
    );
    assert_ne!(same_seed, other_seed);
}
