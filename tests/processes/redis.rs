//! The Redis door, through the `redis` crate. `python/tests/redis_door/` has the other clients.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use kruh_proto::Version;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use redis::{Client, Commands, Connection, RedisError, RedisResult, Script, pipe};
use rustix::process::Signal;

use crate::{
    cluster::{Cluster, Daemon},
    history::{Event, Step, is_linearizable},
    support::{TIMEOUT, eventually},
};

const KEYS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
/// Sets the key if it has the first argument, and gives what it had. An empty argument stands for no value.
const SWAP: &str = "local found = redis.call('get', KEYS[1])
    if (found or '') == ARGV[1] then redis.call('set', KEYS[1], ARGV[2]) end
    return found";

pub fn door(node: &Daemon) -> Client {
    let address = eventually("the door listens", || {
        Some(node.log().rsplit_once("Redis at ")?.1.split_once('\n')?.0.to_owned())
    });
    Client::open(format!("redis://{address}")).unwrap()
}

fn connect(door: &Client, timeout: Duration) -> RedisResult<Connection> {
    let connection = door.get_connection_with_timeout(timeout)?;
    connection.set_read_timeout(Some(timeout))?;
    Ok(connection)
}

fn patient_cluster() -> Cluster {
    Cluster::start(3, &["--redis=127.0.0.1:0", "--redis-timeout=90s"])
}

#[test]
fn transfers_by_watch_and_multi_keep_the_total() {
    let cluster = patient_cluster();
    let transfer = |node| {
        let mut connection = connect(&door(node), TIMEOUT).unwrap();
        for _ in 0..30 {
            let () = redis::transaction(&mut connection, &["a", "b"], |connection, steps| {
                let [a, b]: [Option<i64>; 2] = connection.mget(&["a", "b"])?;
                let (a, b) = (a.unwrap_or(0), b.unwrap_or(0));
                assert_eq!(a + b, 0);
                steps.set("a", a - 1).ignore().set("b", b + 1).ignore().query(connection)
            })
            .unwrap();
        }
    };
    thread::scope(|scope| {
        cluster.nodes.iter().for_each(|node| drop(scope.spawn(move || transfer(node))))
    });
    assert_eq!(cluster.nodes[0].kruh(&["get", "b"]).text().trim(), "90");
}

#[test]
fn a_pipelines_writes_take_effect_in_order() {
    let cluster = patient_cluster();
    let [mut writer, mut reader] =
        [0, 1].map(|node| connect(&door(&cluster.nodes[node]), TIMEOUT).unwrap());
    thread::scope(|scope| {
        let writing = scope.spawn(move || {
            // A short pipeline that also reads runs one command after another, and the others as transactions.
            for round in 1..=150_u64 {
                let mut sets = pipe();
                for key in 0..[4, 40][round as usize % 2] {
                    sets.set(key, round);
                    if round % 3 == 0 {
                        sets.exists(key);
                    }
                }
                sets.exec(&mut writer).unwrap();
            }
        });
        while !writing.is_finished() {
            let rounds: [Option<u64>; 4] =
                pipe().get(3).get(2).get(1).get(0).query(&mut reader).unwrap();
            assert!(rounds.is_sorted(), "{rounds:?}");
        }
    });
}

/// What clients have seen of each key. A value is a number that no other write has, and stands for its version too.
struct Histories {
    began: Instant,
    last_value: AtomicU64,
    events: Mutex<BTreeMap<&'static str, Vec<Event>>>,
}

impl Histories {
    fn note(&self, key: &'static str, start: Duration, step: Step, value: &Option<String>) {
        let version =
            value.as_ref().map(|value| Version::new(Default::default(), value.parse().unwrap()));
        let event = Event { start, end: self.began.elapsed(), step, version };
        self.events.lock().entry(key).or_default().push(event);
    }

    fn read(
        &self,
        connection: &mut Connection,
        keys: [&'static str; 2],
    ) -> RedisResult<Option<String>> {
        let start = self.began.elapsed();
        let found: [Option<String>; 2] = pipe().get(keys[0]).get(keys[1]).query(connection)?;
        for (key, value) in keys.into_iter().zip(&found) {
            self.note(key, start, Step::Read(value.clone()), value);
        }
        Ok(found[0].clone())
    }

    /// Reads two keys, and writes one or both in one of the door's ways.
    fn take_step(
        &self,
        connection: &mut Connection,
        rng: &mut Xoshiro256PlusPlus,
    ) -> RedisResult<()> {
        let first = rng.random_range(0..KEYS.len());
        let (key, other) = (KEYS[first], KEYS[(first + 1) % KEYS.len()]);
        let seen = self.read(connection, [key, other])?;
        let number = self.last_value.fetch_add(1, Relaxed);
        let new = Some(number.to_string());
        let start = self.began.elapsed();
        let (keys, expected, outcome) = match rng.random_range(0..4) {
            0 => (vec![key], None, connection.set(key, number).map(|()| None::<Option<String>>)),
            1 => (vec![key], None, connection.getset(key, number).map(Some)),
            2 => {
                let both = pipe().atomic().set(key, number).set(other, number).exec(connection);
                (vec![key, other], None, both.map(|()| None))
            }
            _ => {
                let swap = Script::new(SWAP);
                let found =
                    swap.key(key).arg(seen.as_deref().unwrap_or("")).arg(number).invoke(connection);
                (vec![key], Some(seen), found.map(Some))
            }
        };
        for key in keys {
            match (&outcome, expected.clone()) {
                (Err(error), _) if had_no_effect(error) => {}
                (Err(_), expected) => {
                    self.note(key, start, Step::InDoubt { new: new.clone(), expected }, &None)
                }
                (Ok(Some(found)), Some(expected)) if *found != expected => {
                    self.note(key, start, Step::Read(found.clone()), found);
                }
                (Ok(found), _) => {
                    if let Some(found) = found {
                        self.note(key, start, Step::Read(found.clone()), found);
                    }
                    self.note(
                        key,
                        start,
                        Step::Wrote { new: new.clone(), expected: found.clone() },
                        &new,
                    );
                }
            }
        }
        outcome.map(drop)
    }
}

fn had_no_effect(error: &RedisError) -> bool {
    error.to_string().contains("UNAVAILABLE")
}

#[test]
fn keys_stay_linearizable_through_the_door_while_daemons_are_killed_and_frozen() {
    let mut cluster = Cluster::start(3, &["--redis=127.0.0.1:0"]);
    let doors = Mutex::new(Vec::from_iter(cluster.nodes.iter().map(door)));
    let histories =
        Histories { began: Instant::now(), last_value: 1.into(), events: Mutex::default() };
    let (steps, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    let run_client = |seed| {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        while !is_done.load(Relaxed) && histories.began.elapsed() < 2 * TIMEOUT {
            let door = doors.lock()[rng.random_range(0..3)].clone();
            let Ok(mut connection) = connect(&door, Duration::from_secs(1)) else { continue };
            for _ in (0..20).take_while(|_| histories.take_step(&mut connection, &mut rng).is_ok())
            {
                steps.fetch_add(1, Relaxed);
            }
        }
    };
    let make_progress = || {
        let wanted = steps.load(Relaxed) + 100;
        eventually("the clients go on", || (steps.load(Relaxed) >= wanted).then_some(()));
    };
    thread::scope(|scope| {
        (0..4).for_each(|seed| drop(scope.spawn(move || run_client(seed))));
        for place in [0, 1, 2, 0, 1, 2] {
            make_progress();
            let node = &mut cluster.nodes[place];
            if place == 1 {
                node.signal(Signal::STOP);
                make_progress();
                node.signal(Signal::CONT);
            } else {
                node.kill();
                make_progress();
                node.start(&[]);
                doors.lock()[place] = door(node);
            }
        }
        is_done.store(true, Relaxed);
    });
    for keys in KEYS.as_chunks().0 {
        let read = || histories.read(&mut connect(&doors.lock()[0], TIMEOUT)?, *keys);
        eventually("all keys can be read", || read().ok());
    }
    for (key, events) in histories.events.lock().iter() {
        assert!(is_linearizable(events), "{key}: {events:#?}");
    }
}
