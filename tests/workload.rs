//! Clients that put, get, delete and scan at random, with and without conditions, and record what
//! they see. They drive simulated nodes, processes and containers alike.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures::future::{join, join_all};
use kruh_proto::{Condition, Error, ErrorKind, Version};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::time::{Instant, sleep};

use crate::history::{Event, Step, is_linearizable, versions_grow};

/// One table of a cluster. Each request goes to the node that `choice` picks.
pub trait Store {
    async fn read_at(&self, choice: u64, key: &str) -> Result<Option<(Version, String)>, Error>;

    /// A delete need not tell its version.
    async fn write_at(
        &self,
        choice: u64,
        key: &str,
        value: Option<&str>,
        condition: Option<Condition>,
    ) -> Result<Option<Version>, Error>;

    async fn scan_at(&self, choice: u64) -> Result<Vec<(String, Version, String)>, Error>;
}

pub struct Workload {
    /// A client pauses for up to this long between requests.
    pub longest_pause_millis: u64,
    pub scans: bool,
    pub requests: Cell<u64>,
    /// Each request that got no answer, or an uncertain one.
    pub failures: RefCell<Vec<Error>>,
    histories: RefCell<Vec<Vec<Event>>>,
    /// The last value that anyone saw of each key, for conditions to name.
    seen: RefCell<Vec<Option<(Version, String)>>>,
    rng: RefCell<Xoshiro256PlusPlus>,
    started: Instant,
}

fn name(key: usize) -> String {
    format!("key{key:05}")
}

impl Workload {
    pub fn new(seed: u64, keys: usize) -> Self {
        Self {
            longest_pause_millis: 60,
            scans: true,
            requests: Cell::default(),
            failures: RefCell::default(),
            histories: vec![Vec::new(); keys].into(),
            seen: vec![None; keys].into(),
            rng: Xoshiro256PlusPlus::seed_from_u64(seed).into(),
            started: Instant::now(),
        }
    }

    /// Runs `clients` for as long as `meanwhile` takes.
    pub async fn during(
        &self,
        store: &impl Store,
        clients: usize,
        meanwhile: impl Future<Output = ()>,
    ) {
        let is_over = Cell::new(false);
        let client = async || {
            while !is_over.get() {
                sleep(Duration::from_millis(1 + self.random(self.longest_pause_millis))).await;
                let key = self.random(self.keys() as u64) as usize;
                self.requests.update(|requests| requests + 1);
                let outcome = match self.random(20) {
                    0 if self.scans => self.scan(store, self.random(u64::MAX)).await,
                    0..9 => self.read(store, key).await,
                    _ => self.write(store, key).await,
                };
                self.failures.borrow_mut().extend(outcome.err());
            }
        };
        let meanwhile = async {
            meanwhile.await;
            is_over.set(true);
        };
        join(meanwhile, join_all((0..clients).map(|_| client()))).await;
    }

    /// A scan is a read of each key.
    pub async fn scan(&self, store: &impl Store, choice: u64) -> Result<(), Error> {
        let start = self.started.elapsed();
        let records = store.scan_at(choice).await?;
        assert!(records.is_sorted_by(|(earlier, ..), (later, ..)| earlier < later), "{records:?}");
        for key in 0..self.keys() {
            let found = records.binary_search_by_key(&&name(key), |(name, ..)| name);
            let (version, value) =
                found.ok().map(|at| (records[at].1, records[at].2.clone())).unzip();
            self.record(key, start, Step::Read(value), version);
        }
        Ok(())
    }

    /// Checks all that the clients saw, and returns the number of acknowledged writes.
    pub fn check(&self) -> usize {
        let histories = self.histories.borrow();
        for (key, history) in histories.iter().enumerate() {
            assert!(is_linearizable(history), "{} is not linearizable: {history:#?}", name(key));
            assert!(versions_grow(history), "a version of {} went back: {history:#?}", name(key));
        }
        histories.iter().flatten().filter(|event| matches!(event.step, Step::Wrote { .. })).count()
    }

    async fn read(&self, store: &impl Store, key: usize) -> Result<(), Error> {
        let start = self.started.elapsed();
        let found = store.read_at(self.random(u64::MAX), &name(key)).await?;
        let (version, value) = found.clone().unzip();
        self.record(key, start, Step::Read(value), version);
        self.seen.borrow_mut()[key] = found;
        Ok(())
    }

    async fn write(&self, store: &impl Store, key: usize) -> Result<(), Error> {
        let new = (self.random(4) > 0).then(|| format!("v{}", self.requests.get()));
        let seen = (self.random(2) == 0).then(|| self.seen.borrow()[key].clone());
        let condition = seen.as_ref().map(|seen| {
            seen.as_ref().map_or(Condition::Absent, |(version, _)| Condition::Version(*version))
        });
        let expected = seen.map(|seen| seen.map(|(_, value)| value));
        let (choice, start) = (self.random(u64::MAX), self.started.elapsed());
        match store.write_at(choice, &name(key), new.as_deref(), condition).await {
            Ok(version) => {
                self.seen.borrow_mut()[key] = version.zip(new.clone());
                self.record(key, start, Step::Wrote { new, expected }, version);
            }
            Err(error) => match error.kind() {
                ErrorKind::ConditionFailed => {
                    // The message ends with the version that the key has, if it has one.
                    let found = error.to_string().rsplit(' ').next().unwrap().parse().ok();
                    self.record(
                        key,
                        start,
                        Step::ConditionFailed { expected: expected.unwrap() },
                        found,
                    );
                }
                ErrorKind::OutcomeUnknown => {
                    self.record(key, start, Step::InDoubt { new, expected }, None);
                    return Err(error);
                }
                // If it was written all the same, a read of its value fails the check.
                ErrorKind::Unavailable => return Err(error),
                _ => panic!("a write failed: {error}"),
            },
        }
        Ok(())
    }

    fn record(&self, key: usize, start: Duration, step: Step, version: Option<Version>) {
        let end = self.started.elapsed();
        self.histories.borrow_mut()[key].push(Event { start, end, step, version });
    }

    fn keys(&self) -> usize {
        self.seen.borrow().len()
    }

    fn random(&self, below: u64) -> u64 {
        self.rng.borrow_mut().random_range(0..below)
    }
}
