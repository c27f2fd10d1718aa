//! Takes one system through one scenario, and judges its answers. Nothing else has the global view.

mod crowd;
mod tally;
mod workload;
mod world;

use std::cell::RefCell;

use anyhow::Result;
use futures::{
    FutureExt,
    future::{join, join_all},
};
use indicatif::ProgressBar;

pub use self::{
    crowd::{Crowd, Population},
    workload::{Question, Wanted, Workload, draw},
    world::World,
};
use self::{
    tally::Tally,
    workload::{Questions, Ready},
    world::Nodes,
};
use crate::{
    net::{
        Purpose,
        clock::{self, Millis},
    },
    report::Measures,
    system::System,
};

/// Between the starts of queries that overlap.
const QUERY_SPACING: Millis = 1;
/// The queries that go with a step of churn start within this time, which most steps take.
const CHURN_STEP: Millis = 400;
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
        let changes = [Change::Join, Change::Leave].repeat(COST_SAMPLES);
        let progress = ProgressBar::hidden();
        let (checks_each, churn, fail, trace) = Default::default();
        Self { nodes, seed, queries, changes, checks_each, churn, fail, trace, progress }
    }

    /// How many nodes ever join.
    pub fn arrivals(&self) -> usize {
        self.nodes + self.changes.len() + self.churn_steps()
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

    // Most systems do not repair crashes here, and so could take no joins after them.
    let steps = scenario.churn_steps();
    let is_beside_queries = steps > 0 && scenario.fail == 0.0;
    for step in 0..steps {
        scenario.progress.set_message(format!("churn: {step} of {steps}"));
        let due = |step| if is_beside_queries { scenario.queries * step / steps } else { 0 };
        let (leaver, count) = (crowd.withdraw(), due(step + 1) - due(step));
        let questions = draw(count, || workload.draw()).collect();
        let queries =
            ask(scenario, nodes, questions, CHURN_STEP / count.max(1) as Millis, &mut tally);
        let replace = async {
            nodes.dismiss(leaver).await?;
            nodes.admit().await
        };
        join(replace, queries).await.0?;
    }
    if steps > 0 {
        nodes.settle().await?;
    }
    if !is_beside_queries {
        tally.lost = (scenario.fail > 0.0).then(|| nodes.crash(scenario.fail));
        let questions = draw(scenario.queries, || workload.draw()).collect();
        ask(scenario, nodes, questions, QUERY_SPACING, &mut tally).await;
    }
    let mut measures = tally.measures(nodes)?;
    workload.measure(&mut measures);
    Ok(measures)
}

async fn ask(
    scenario: &Scenario,
    nodes: &dyn Nodes,
    questions: Vec<Question<Ready<'_>>>,
    spacing: Millis,
    tally: &mut Tally,
) {
    let (is_first_batch, take_turns) = (tally.count() == 0, tally.wanted == Wanted::Any);
    let (before, tally) = (tally.count(), &RefCell::new(tally));
    let asks = questions.into_iter().enumerate().map(
        |(turn, Question { asker, query, truth })| async move {
            clock::sleep(if take_turns { 0 } else { turn as Millis * spacing }).await;
            let (is_traced, started) =
                (scenario.trace && is_first_batch && turn == 0, clock::now());
            // A query that fails shows in its answers.
            let (_, bill) =
                (query.send)(if is_traced { Purpose::TracedQuery } else { Purpose::Query }).await;
            let is_right = tally.borrow_mut().judge(&truth, &bill, started);
            if is_traced {
                tally.borrow_mut().trace(
                    nodes,
                    asker,
                    query.description,
                    (&bill, started),
                    is_right,
                );
            }
            nodes.crowd().advance("queries", before + turn, scenario.queries);
        },
    );
    if take_turns {
        for ask in asks {
            ask.await;
        }
    } else {
        join_all(asks).await;
    }
}
