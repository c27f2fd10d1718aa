//! Takes one system through one scenario, and judges its answers. Nothing else has the global view.

mod asker;
mod crowd;
mod tally;
mod workload;
mod world;

use anyhow::Result;
use futures::{FutureExt, future::join};
use indicatif::ProgressBar;

use self::{asker::Asker, crowd::UPKEEP_PERIOD, tally::Tally, workload::Questions, world::Nodes};
pub use self::{
    crowd::{Crowd, Population},
    workload::{Question, Wanted, Workload, draw},
    world::World,
};
use crate::{
    net::clock::{self, Millis},
    report::Measures,
    system::System,
};

/// Between the starts of queries that overlap, on average.
const QUERY_SPACING: Millis = 1;
const COST_SAMPLES: usize = 6;

#[derive(Clone, Copy)]
pub enum Change {
    Join,
    Leave,
}

#[derive(Clone)]
pub struct Scenario {
    pub nodes: usize,
    pub seed: u64,
    pub queries: usize,
    /// Made once the data is stored, to measure their cost.
    pub changes: Vec<Change>,
    /// Whether the structure is checked after each of those, and not only after all.
    pub checks_each: bool,
    /// The share of the nodes that is replaced while the queries run.
    pub churn: f64,
    /// The share that crashes just before the queries.
    pub fail: f64,
    pub trace: bool,
    pub progress: ProgressBar,
}

impl Scenario {
    pub fn new(nodes: usize, seed: u64, queries: usize) -> Self {
        let changes = [Change::Leave, Change::Join].repeat(COST_SAMPLES);
        let progress = ProgressBar::hidden();
        let (checks_each, churn, fail, trace) = Default::default();
        Self { nodes, seed, queries, changes, checks_each, churn, fail, trace, progress }
    }

    /// How many nodes ever join.
    pub fn arrivals(&self) -> usize {
        let joins = self.changes.iter().filter(|change| matches!(change, Change::Join));
        self.nodes + joins.count() + self.churn_steps()
    }

    /// The most nodes that are ever up at once.
    pub fn peak(&self) -> usize {
        let (mut count, mut peak) = (self.nodes, self.nodes);
        for change in &self.changes {
            count = if matches!(change, Change::Join) { count + 1 } else { count - 1 };
            peak = peak.max(count);
        }
        peak
    }

    fn churn_steps(&self) -> usize {
        (self.churn * self.nodes as f64).ceil() as usize
    }
}

/// A system under its name.
pub struct Entry<Options> {
    pub name: &'static str,
    pub run: fn(&Scenario, &Options) -> Result<Measures>,
}

pub fn run<S: System, W: Workload<S>>(
    scenario: &Scenario,
    population: Population,
    system: S,
    workload: W,
) -> Result<Measures> {
    let world = World::new(system, Crowd::new(population, scenario));
    clock::simulate(
        scenario.seed,
        play(scenario, &world, &mut (&world, workload), W::WANTED).boxed_local(),
    )
}

async fn play(
    scenario: &Scenario,
    nodes: &dyn Nodes,
    workload: &mut dyn Questions<'_>,
    wanted: Wanted,
) -> Result<Measures> {
    let (crowd, mut tally) = (nodes.crowd(), Tally::new(wanted));
    nodes.grow_to(scenario.nodes).await?;
    workload.prepare().await?;
    scenario.progress.set_message("joins and leaves");
    for &change in &scenario.changes {
        match change {
            Change::Join => tally.joins.push(nodes.admit().await?),
            Change::Leave => tally.leaves.push(nodes.dismiss(crowd.withdraw()).await?),
        }
        if scenario.checks_each {
            nodes.settle().await?;
        }
    }
    nodes.settle().await?;
    scenario.progress.set_message("at rest");
    tally.upkeep = nodes.measure_upkeep().await;

    let steps = scenario.churn_steps();
    // Most systems do not repair crashes here, and so could take no joins after them.
    let beside_churn = if steps > 0 && scenario.fail == 0.0 { scenario.queries } else { 0 };
    let mut asker = Asker { scenario, nodes, workload, tally };
    churn(&mut asker, steps, beside_churn).await?;
    if beside_churn == 0 {
        asker.tally.lost = (scenario.fail > 0.0).then(|| nodes.crash(scenario.fail));
        asker.ask(scenario.queries, scenario.queries as Millis * QUERY_SPACING).await;
    }
    let mut measures = asker.tally.measures(nodes)?;
    asker.workload.measure(&mut measures);
    Ok(measures)
}

/// Nodes leave and join in turn, and each of `queries` starts while one of them does.
async fn churn(asker: &mut Asker<'_, '_>, steps: usize, queries: usize) -> Result<()> {
    let (nodes, changes, mut tended) = (asker.nodes, 2 * steps, clock::now());
    // How long the last leave and the last join took.
    let mut durations = [0; 2];
    for change in 0..changes {
        asker.scenario.progress.set_message(format!("churn: {} of {steps}", change / 2));
        let (duration, started) = (&mut durations[change % 2], clock::now());
        let leaver = (change % 2 == 0).then(|| nodes.crowd().withdraw());
        let count = queries * (change + 1) / changes - queries * change / changes;
        let asking = asker.ask(count, *duration);
        let changing = async {
            match leaver {
                Some(leaver) => nodes.dismiss(leaver).await,
                None => nodes.admit().await,
            }
            .map(|_| clock::now() - started)
        };
        *duration = join(changing, asking).await.0?;
        if clock::now() >= tended + UPKEEP_PERIOD {
            nodes.tend_all().await;
            tended = clock::now();
        }
    }
    if steps > 0 { nodes.settle().await } else { Ok(()) }
}
