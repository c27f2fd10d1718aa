//! The one loop that drives every store. Any failure or wrong answer ends the benchmark.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use futures::{TryStreamExt, stream::FuturesUnordered};
use hdrhistogram::Histogram;
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

pub const VALUE_BYTES: usize = 256;
pub const SCAN_KEYS: u64 = 100;
const BATCH_KEYS: u64 = 1024;
const BATCHES_IN_FLIGHT: usize = 4;
/// The share of a workload's duration that runs first, and does not count.
const WARM_UP_SHARE: f64 = 0.1;

pub trait Store {
    async fn put(&self, key: &str, value: Bytes) -> Result<()>;

    async fn put_batch(&self, records: Vec<(String, Bytes)>) -> Result<()>;

    async fn get(&self, key: &str) -> Result<Option<Bytes>>;

    /// The values from `first` to `last`, both included.
    async fn scan(&self, first: &str, last: &str) -> Result<Vec<Bytes>>;

    /// Writes both records or neither.
    async fn put_together(&self, _records: [(String, Bytes); 2]) -> Result<()> {
        bail!("this client has no transactions")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Put,
    Get,
    Scan,
    /// One in twenty is a put, as in YCSB's workload E.
    ScanOrPut,
    /// An atomic write of two keys, of which the second is random among so many.
    Transaction {
        keys: u64,
    },
}

#[derive(Clone, Copy)]
pub struct Speed {
    pub operations: u64,
    pub per_second: f64,
    pub p99_ms: f64,
}

pub fn key(number: u64) -> String {
    format!("key{number:08}")
}

/// A value starts with its key's number. The rest is random, so that no store can compress it.
pub fn value(number: u64, bytes: usize) -> Bytes {
    let mut value = vec![0; bytes];
    Xoshiro256PlusPlus::seed_from_u64(rand::random()).fill_bytes(&mut value);
    value[..8].copy_from_slice(&number.to_be_bytes());
    value.into()
}

pub fn check(number: u64, value: Option<&Bytes>) -> Result<()> {
    let is_right = value.is_some_and(|value| value.starts_with(&number.to_be_bytes()));
    ensure!(is_right, "{} has the wrong value, or none", key(number));
    Ok(())
}

/// Writes all keys in batches. The speed is in keys, and the latency that of a batch.
pub async fn load(store: &impl Store, keys: u64) -> Result<Speed> {
    let next = Cell::new(0);
    let batch = async || {
        let first = next.replace(next.get() + BATCH_KEYS);
        let numbers = first..keys.min(first + BATCH_KEYS);
        store.put_batch(numbers.map(|at| (key(at), value(at, VALUE_BYTES))).collect()).await
    };
    let speed = drive(BATCHES_IN_FLIGHT, || next.get() < keys, batch).await?;
    let per_second = speed.per_second * keys as f64 / speed.operations as f64;
    Ok(Speed { operations: keys, per_second, ..speed })
}

/// Runs `operation` on keys that are chosen uniformly.
pub async fn run(
    store: &impl Store,
    (operation, in_flight): (Operation, usize),
    keys: u64,
    duration: Duration,
) -> Result<Speed> {
    let request =
        async || request(store, operation, rand::random_range(0..=keys - SCAN_KEYS)).await;
    drive_for(duration.mul_f64(WARM_UP_SHARE), in_flight, &request).await?;
    drive_for(duration, in_flight, &request).await
}

pub async fn request(store: &impl Store, operation: Operation, number: u64) -> Result<()> {
    let put = async || store.put(&key(number), value(number, VALUE_BYTES)).await;
    match operation {
        Operation::Put => put().await,
        Operation::Transaction { keys } => {
            // The keys differ, since etcd refuses a transaction that writes one twice.
            let other = (number + rand::random_range(1..keys)) % keys;
            store.put_together([number, other].map(|at| (key(at), value(at, VALUE_BYTES)))).await
        }
        Operation::ScanOrPut if rand::random_ratio(1, 20) => put().await,
        Operation::Get => check(number, store.get(&key(number)).await?.as_ref()),
        Operation::Scan | Operation::ScanOrPut => {
            let values = store.scan(&key(number), &key(number + SCAN_KEYS - 1)).await?;
            ensure!(values.len() as u64 == SCAN_KEYS, "a scan gave {} keys", values.len());
            (number..).zip(&values).try_for_each(|(number, value)| check(number, Some(value)))
        }
    }
}

pub async fn drive_for(
    duration: Duration,
    in_flight: usize,
    request: impl AsyncFn() -> Result<()>,
) -> Result<Speed> {
    let started = Instant::now();
    drive(in_flight, || started.elapsed() < duration, request).await
}

/// A closed loop: each of `in_flight` clients sends its next request when it has an answer.
pub async fn drive(
    in_flight: usize,
    goes_on: impl Fn() -> bool,
    request: impl AsyncFn() -> Result<()>,
) -> Result<Speed> {
    let (started, microseconds) = (Instant::now(), RefCell::new(Histogram::<u64>::new(3)?));
    let client = async || {
        while goes_on() {
            let sent = Instant::now();
            request().await?;
            microseconds.borrow_mut().record(sent.elapsed().as_micros() as u64)?;
        }
        anyhow::Ok(())
    };
    let clients: FuturesUnordered<_> = (0..in_flight).map(|_| client()).collect();
    // Tokio's budget would have this one task pay for all clients, and poll them in vain.
    tokio::task::unconstrained(clients.try_collect::<()>()).await?;
    let microseconds = microseconds.into_inner();
    Ok(Speed {
        operations: microseconds.len(),
        per_second: microseconds.len() as f64 / started.elapsed().as_secs_f64(),
        p99_ms: microseconds.value_at_quantile(0.99) as f64 / 1000.0,
    })
}

pub fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.into_iter().collect();
    figures.sort_by(f64::total_cmp);
    (figures[(figures.len() - 1) / 2] + figures[figures.len() / 2]) / 2.0
}
