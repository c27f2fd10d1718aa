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

/// Nodes that have left keep their memory.
const MAX_ARRIVALS: usize = 200_000;

pub struct Run<'a, O> {
    pub system: &'a Entry<O>,
    pub scenario: Scenario,
    pub options: O,
}

/// The lines of the runs that succeeded, in order, and why the first of the others failed.
pub fn run_all<O: Sync>(runs: &[Run<O>]) -> (Vec<Line>, Option<Error>) {
    let (bars, started) = (MultiProgress::new(), Instant::now());
    let all = bars.add(
        ProgressBar::new(runs.len() as u64)
            .with_style(style("{bar:30} {pos} of {len} runs, {elapsed}")),
    );
    // The largest go first, so that the cores end together.
    let mut waiting: Vec<_> = runs.iter().enumerate().collect();
    waiting.sort_by_key(|&(place, run)| (run.scenario.nodes, Reverse(place)));
    let largest = waiting.last().map_or(1, |(_, run)| run.scenario.arrivals());
    let (waiting, ended) = (Mutex::new(waiting), Mutex::new(Vec::new()));
    let take_next = || waiting.lock().pop();
    let work = || {
        while let Some((place, run)) = take_next() {
            let name = format!("{} with {} nodes", run.system.name, run.scenario.nodes);
            let bar = bars.add(
                ProgressBar::no_length()
                    .with_style(style("{prefix}: {msg}"))
                    .with_prefix(name.clone()),
            );
            let line = measure(run, bar.clone()).with_context(|| name.clone());
            bar.finish_and_clear();
            ended.lock().push((place, line));
            all.inc(1);
            if bars.is_hidden() && started.elapsed() > QUIET_TIME {
                eprintln!("{} of {} runs: {name}", all.position(), runs.len());
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        (0..(MAX_NODES_AT_ONCE / largest).clamp(1, cores)).for_each(|_| _ = scope.spawn(work))
    });
    all.finish_and_clear();

    let mut ended = ended.into_inner();
    ended.sort_by_key(|&(place, _)| place);
    let mut failure = None;
    let lines = ended
        .into_iter()
        .filter_map(|(_, line)| line.map_err(|error| _ = failure.get_or_insert(error)).ok());
    (lines.collect(), failure)
}

fn measure<O>(Run { system, scenario, options }: &Run<O>, progress: ProgressBar) -> Result<Line> {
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
