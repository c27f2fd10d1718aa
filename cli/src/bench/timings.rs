//! Counts the requests of one phase by their kind, and gives their speed and latency.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;
use serde_json::{Map, Value, json};

use super::requests::Operation;
use crate::{
    failure::Failure,
    output::{Format, Output},
};

const COLUMNS: [&str; 10] = [
    "operation",
    "count",
    "failed",
    "seconds",
    "per_second",
    "p50_ms",
    "p90_ms",
    "p99_ms",
    "p999_ms",
    "max_ms",
];
const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 1.0];

pub struct Phase {
    pub started: Instant,
    last_success: Cell<Instant>,
    timings: RefCell<BTreeMap<Operation, Timing>>,
}

struct Timing {
    /// Requests that succeeded; for the load, keys.
    count: u64,
    failed: u64,
    /// The latencies, of failed requests too, or a stall would not show.
    microseconds: Histogram<u64>,
}

impl Phase {
    pub fn start() -> Self {
        let started = Instant::now();
        Self { started, last_success: started.into(), timings: RefCell::default() }
    }

    pub fn succeeded(&self, operation: Operation, count: u64, sent: Instant) {
        self.last_success.set(Instant::now());
        self.record(operation, sent, |timing| timing.count += count);
    }

    pub fn failed(&self, operation: Operation, sent: Instant) {
        self.record(operation, sent, |timing| timing.failed += 1);
    }

    pub fn requests(&self) -> u64 {
        self.timings.borrow().values().map(|timing| timing.count).sum()
    }

    pub fn without_success(&self) -> Duration {
        self.last_success.get().elapsed()
    }

    /// Ends the phase, and gives its rows of the results.
    pub fn end(self) -> Vec<Vec<Value>> {
        let elapsed = self.started.elapsed();
        self.timings
            .take()
            .iter()
            .map(|(operation, timing)| timing.row(*operation, elapsed))
            .collect()
    }

    fn record(&self, operation: Operation, sent: Instant, count: impl FnOnce(&mut Timing)) {
        let mut timings = self.timings.borrow_mut();
        let timing = timings.entry(operation).or_insert_with(|| Timing {
            count: 0,
            failed: 0,
            microseconds: Histogram::new(3).expect("three digits are allowed"),
        });
        let latency = sent.elapsed().as_micros() as u64;
        timing.microseconds.record(latency).expect("the histogram grows as needed");
        count(timing);
    }
}

impl Timing {
    fn row(&self, operation: Operation, elapsed: Duration) -> Vec<Value> {
        let name = format!("{operation:?}").to_lowercase();
        let seconds = elapsed.as_millis() as f64 / 1000.0;
        let per_second = (self.count as f64 / elapsed.as_secs_f64()).round() as u64;
        let latency =
            |quantile| json!(self.microseconds.value_at_quantile(quantile) as f64 / 1000.0);
        let counts =
            [json!(name), json!(self.count), json!(self.failed), json!(seconds), json!(per_second)];
        counts.into_iter().chain(QUANTILES.map(latency)).collect()
    }
}

pub fn print(rows: Vec<Vec<Value>>, output: &mut Output) -> Result<(), Failure> {
    if output.format == Format::Json {
        let object = |row| Map::from_iter(COLUMNS.map(String::from).into_iter().zip(row));
        return output.json_lines(rows.into_iter().map(object));
    }
    let mut grid = output.grid(COLUMNS);
    for row in &rows {
        grid.push_values(row)?;
    }
    grid.finish()
}
