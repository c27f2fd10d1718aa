//! Takes one system through one scenario, and judges its answers. Nothing else has the global view.

mod driver;
mod membership;
mod scoreboard;
mod workload;
mod world;

use anyhow::Result;
use futures::{FutureExt, future::join};
use indicatif::ProgressBar;

use self::{
    driver::QueryDriver,
    membership::UPKEEP_PERIOD,
    scoreboard::Scoreboard,
    workload::{BoundWorkload, DynWorkload},
    world::DynWorld,
};
pub use self::{
    membership::{Membership, Population},
    workload::{Question, Wanted, Workload, draw},
    world::World,
};
use crate::{
    net::clock::{self, Millis},
    report::Measures,
    system::System,
};

/// The mean time between the starts of queries that overlap.
const QUERY_SPACING: Millis = 1;
/// How many joins, and how many leaves, are made to measure their cost.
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
    /// The joins and leaves that are made once the data is stored, to measure their cost.
    pub changes: Vec<Change>,
    /// Whether the structure is checked after each change, and not only after the last.
    pub checks_each: bool,
    /// The share of the nodes that is replaced while the queries run.
    pub churn: f64,
    /// The share of the nodes that crashes just before the queries.
    pub fail: f64,
    pub trace: bool,
    pub progress: ProgressBar,
}

impl Scenario {
    pub fn new(nodes: usize, seed: u64, queries: usize) -> Self {
        Self {
            nodes,
            seed,
            queries,
            changes: [Change::Leave, Change::Join].repeat(COST_SAMPLES),
            checks_each: false,
            churn: 0.0,
            fail: 0.0,
            trace: false,
            progress: ProgressBar::hidden(),
        }
    }

    /// How many nodes ever join.
    pub fn arrivals(&self) -> usize {
        let joins = self.changes.iter().filter(|change| matches!(change, Change::Join));
        self.nodes + joins.count() + self.churn_steps()
    }

    /// The most nodes that are ever up at once.
    pub fn peak(&self) -> usize {
        let mut count = self.nodes;
        let mut peak = self.nodes;
        for change in &self.changes {
            match change {
                Change::Join => count += 1,
                Change::Leave => count -= 1,
            }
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
    let world = World::new(system, Membership::new(population, scenario));
    let mut workload = BoundWorkload { world: &world, workload };
    let main_task = play(scenario, &world, &mut workload, W::WANTED);
    clock::simulate(scenario.seed, main_task.boxed_local())
}

async fn play(
    scenario: &Scenario,
    nodes: &dyn DynWorld,
    workload: &mut dyn DynWorkload<'_>,
    wanted: Wanted,
) -> Result<Measures> {
    let membership = nodes.membership();
    let mut scoreboard = Scoreboard::new(wanted);
    nodes.grow_to(scenario.nodes).await?;
    workload.prepare().await?;
    scenario.progress.set_message("joins and leaves");
    for &change in &scenario.changes {
        match change {
            Change::Join => scoreboard.joins.push(nodes.admit().await?),
            Change::Leave => scoreboard.leaves.push(nodes.dismiss(membership.withdraw()).await?),
        }
        if scenario.checks_each {
            nodes.settle().await?;
        }
    }
    nodes.settle().await?;
    scenario.progress.set_message("at rest");
    scoreboard.upkeep = nodes.measure_upkeep().await;

    let steps = scenario.churn_steps();
    // Most systems do not repair crashes here, and so could take no joins after them.
    let beside_churn = if steps > 0 && scenario.fail == 0.0 { scenario.queries } else { 0 };
    let mut driver = QueryDriver { scenario, nodes, workload, scoreboard };
    churn(&mut driver, steps, beside_churn).await?;
    if beside_churn == 0 {
        if scenario.fail > 0.0 {
            driver.scoreboard.lost = Some(nodes.crash(scenario.fail));
        }
        driver.ask(scenario.queries, scenario.queries as Millis * QUERY_SPACING).await;
    }
    let mut measures = driver.scoreboard.measures(nodes)?;
    driver.workload.measure(&mut measures);
    Ok(measures)
}

/// Nodes leave and join in turn, and each of `queries` starts while one of them does.
async fn churn(driver: &mut QueryDriver<'_, '_>, steps: usize, queries: usize) -> Result<()> {
    let nodes = driver.nodes;
    let changes = 2 * steps;
    let mut last_maintenance = clock::now();
    // How long the last leave and the last join took.
    let mut durations = [0; 2];
    for change in 0..changes {
        driver.scenario.progress.set_message(format!("churn: {} of {steps}", change / 2));
        let duration = &mut durations[change % 2];
        let started = clock::now();
        let leaver = if change % 2 == 0 { Some(nodes.membership().withdraw()) } else { None };
        let count = queries * (change + 1) / changes - queries * change / changes;
        let asking = driver.ask(count, *duration);
        let changing = async {
            match leaver {
                Some(leaver) => nodes.dismiss(leaver).await?,
                None => nodes.admit().await?,
            };
            anyhow::Ok(clock::now() - started)
        };
        let (elapsed, ()) = join(changing, asking).await;
        *duration = elapsed?;
        if clock::now() >= last_maintenance + UPKEEP_PERIOD {
            nodes.maintain_all().await;
            last_maintenance = clock::now();
        }
    }
    if steps > 0 { nodes.settle().await } else { Ok(()) }
}
