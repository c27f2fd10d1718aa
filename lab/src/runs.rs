//! Spreads a comparison's runs over the cores, and shows how far they are.

use std::{
    cmp::Reverse,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Error, Result, ensure};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::{
    harness::{Entry, Scenario},
    report::Line,
};

/// Without a terminal, a comparison that has taken this long logs each run that ends.
const QUIET_TIME: Duration = Duration::from_secs(3);
/// Runs go side by side only up to this many nodes, since the daemon's take tens of KiB each.
const MAX_NODES_AT_ONCE: usize = 100_000;

/// Arrivals are bounded, since nodes that have left keep their memory.
const MAX_ARRIVALS: usize = 200_000;

pub struct Run<'a, O> {
    pub system: &'a Entry<O>,
    pub scenario: Scenario,
    pub options: O,
}

/// Returns the lines of the runs that succeeded, in order, and the error of the first that failed.
pub fn run_all<O: Sync>(runs: &[Run<O>]) -> (Vec<Line>, Option<Error>) {
    let bars = MultiProgress::new();
    let started = Instant::now();
    let overall = bars.add(
        ProgressBar::new(runs.len() as u64)
            .with_style(style("{bar:30} {pos} of {len} runs, {elapsed}")),
    );
    // The largest runs go first, so that the cores end together.
    let mut waiting: Vec<_> = runs.iter().enumerate().collect();
    waiting.sort_by_key(|&(index, run)| (run.scenario.nodes, Reverse(index)));
    let largest = waiting.last().map_or(1, |(_, run)| run.scenario.arrivals());
    let waiting = Mutex::new(waiting);
    let ended = Mutex::new(Vec::new());
    let take_next = || waiting.lock().pop();
    let work = || {
        while let Some((index, run)) = take_next() {
            let name = format!("{} with {} nodes", run.system.name, run.scenario.nodes);
            let bar = bars.add(
                ProgressBar::no_length()
                    .with_style(style("{prefix}: {msg}"))
                    .with_prefix(name.clone()),
            );
            let line = measure(run, bar.clone()).with_context(|| name.clone());
            bar.finish_and_clear();
            ended.lock().push((index, line));
            overall.inc(1);
            if bars.is_hidden() && started.elapsed() > QUIET_TIME {
                eprintln!("{} of {} runs: {name}", overall.position(), runs.len());
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = (MAX_NODES_AT_ONCE / largest).clamp(1, cores);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(work);
        }
    });
    overall.finish_and_clear();

    let mut ended = ended.into_inner();
    ended.sort_by_key(|&(index, _)| index);
    let mut lines = Vec::new();
    let mut errors = Vec::new();
    for (_, outcome) in ended {
        match outcome {
            Ok(line) => lines.push(line),
            Err(error) => errors.push(error),
        }
    }
    (lines, errors.into_iter().next())
}

fn measure<O>(run: &Run<O>, progress: ProgressBar) -> Result<Line> {
    let Run { system, scenario, options } = run;
    ensure!(
        scenario.arrivals() <= MAX_ARRIVALS,
        "with this churn, more than {MAX_ARRIVALS} nodes would join"
    );
    let measures = (system.run)(&Scenario { progress, ..scenario.clone() }, options)?;
    Ok(Line { system: system.name, nodes: scenario.nodes, measures })
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are fixed")
}
