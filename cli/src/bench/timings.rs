//! Counts requests by their kind, and prints their speed and latency.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;
use serde_json::{Map, Value, json};

use super::requests::Operation;
use crate::{
    failure::Failure,
    output::{Format, Output, cell_text},
};

const COLUMNS: [&str; 9] = [
    "operation",
    "count",
    "failed",
    "per_second",
    "p50_ms",
    "p90_ms",
    "p99_ms",
    "p999_ms",
    "max_ms",
];
const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 1.0];

#[derive(Default)]
pub struct Timings(RefCell<BTreeMap<Operation, Timing>>);

struct Timing {
    /// Requests that succeeded; for the load, keys.
    count: u64,
    failed: u64,
    /// From the start of its phase to its last answer.
    elapsed: Duration,
    microseconds: Histogram<u64>,
}

impl Timings {
    pub fn succeeded(&self, operation: Operation, count: u64, sent: Instant, phase: Instant) {
        self.update(operation, phase, |timing| {
            timing.count += count;
            let latency = sent.elapsed().as_micros() as u64;
            timing.microseconds.record(latency).expect("the histogram grows as needed");
        });
    }

    pub fn failed(&self, operation: Operation, phase: Instant) {
        self.update(operation, phase, |timing| timing.failed += 1);
    }

    pub fn requests(&self) -> u64 {
        self.0.borrow().values().map(|timing| timing.count).sum()
    }

    pub fn print(&self, output: &mut Output) -> Result<(), Failure> {
        let timings = self.0.borrow();
        let mut rows = timings.iter().map(|(operation, timing)| timing.row(*operation));
        if output.format == Format::Json {
            let object =
                |row: Vec<_>| Map::from_iter(COLUMNS.map(String::from).into_iter().zip(row));
            return rows.try_for_each(|row| output.json(&object(row).into()));
        }
        let mut grid = output.grid(COLUMNS);
        rows.try_for_each(|row| grid.push(&row.iter().map(cell_text).collect::<Vec<_>>()))?;
        grid.finish()
    }

    fn update(&self, operation: Operation, phase: Instant, change: impl FnOnce(&mut Timing)) {
        let mut timings = self.0.borrow_mut();
        let timing = timings.entry(operation).or_insert_with(|| Timing {
            count: 0,
            failed: 0,
            elapsed: Duration::ZERO,
            microseconds: Histogram::new(3).expect("three digits are allowed"),
        });
        timing.elapsed = phase.elapsed();
        change(timing);
    }
}

impl Timing {
    fn row(&self, operation: Operation) -> Vec<Value> {
        let per_second = (self.count as f64 / self.elapsed.as_secs_f64()).round() as u64;
        let name = format!("{operation:?}").to_lowercase();
        let latency = |quantile| {
            let milliseconds = self.microseconds.value_at_quantile(quantile) as f64 / 1000.0;
            json!((self.count > 0).then_some(milliseconds))
        };
        let counts = [json!(name), json!(self.count), json!(self.failed), json!(per_second)];
        counts.into_iter().chain(QUANTILES.map(latency)).collect()
    }
}
