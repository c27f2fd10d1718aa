//! Random graphs, for searches to run on and to study on their own.

mod geometric;
mod power_law;
mod random;
mod statistics;
#[cfg(test)]
mod tests;

use clap::ValueEnum;
use rand::SeedableRng;

pub use self::statistics::{Options, PLOTTED, SYSTEMS};
use crate::{
    args::number_in,
    harness::Scenario,
    net::{Address, clock::Prng},
};

/// A flood over more links would take many gigabytes.
const MAX_LINKS: f64 = 5e6;

/// Each vertex's neighbours.
pub type Links = Vec<Vec<Address>>;

pub trait Model {
    /// Draws a graph, and lists each of its links once.
    fn links(&self, vertices: usize, rng: &mut Prng) -> Vec<[Address; 2]>;

    /// About how many neighbours a vertex has among `vertices`.
    fn mean_degree(&self, vertices: usize) -> f64;
}

fn generate(model: &dyn Model, scenario: &Scenario) -> anyhow::Result<Links> {
    let vertices = scenario.peak();
    let count = model.mean_degree(vertices) * vertices as f64 / 2.0;
    anyhow::ensure!(
        count <= MAX_LINKS,
        "the graph would have {count:.0} links, and the limit is {MAX_LINKS}"
    );
    let mut links = vec![Vec::new(); vertices];
    let mut rng = Prng::seed_from_u64(scenario.seed.rotate_left(32) ^ 1);
    for [one, other] in model.links(vertices, &mut rng) {
        links[one].push(other);
        links[other].push(one);
    }
    Ok(links)
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    Random,
    Geometric,
    PowerLaw,
}

/// The graph under an unstructured system.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Graph")]
pub struct Shape {
    /// The links of unstructured systems
    #[arg(long, value_name = "MODEL", default_value = "random", ignore_case = true)]
    pub graph: Kind,

    /// random, geometric: the mean number of neighbours
    #[arg(long, value_name = "N", default_value_t = 6.0, value_parser = number_in(0.0, 1000.0))]
    pub degree: f64,

    #[command(flatten)]
    pub power_law: power_law::PowerLaw,
}

impl Shape {
    pub fn generate(&self, scenario: &Scenario) -> anyhow::Result<Links> {
        let share = self.degree / (scenario.nodes - 1) as f64;
        match self.graph {
            Kind::Random => generate(&random::Random { chance: share }, scenario),
            Kind::Geometric => {
                generate(&geometric::Geometric { radius: share.sqrt() / 2.0 }, scenario)
            }
            Kind::PowerLaw => generate(&self.power_law, scenario),
        }
    }
}
