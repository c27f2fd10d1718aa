//! Runs systems as the command line would.

use std::ops::Index;

use clap::{Args, Command};
use rand::{RngExt, SeedableRng};

use crate::{
    harness::{Change, Entry, Scenario},
    net::clock::Prng,
    report::Measures,
};

pub fn options<O: Args>(flags: &str) -> O {
    let command =
        O::augment_args(Command::new("test").no_binary_name(true).args_override_self(true));
    O::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace()).unwrap()).unwrap()
}

pub fn run<O: Args>(
    systems: &[Entry<O>],
    name: &str,
    scenario: &Scenario,
    flags: &str,
) -> Measures {
    let system = systems.iter().find(|system| system.name == name).unwrap();
    let outcome = (system.run)(scenario, &options(flags));
    outcome.unwrap_or_else(|error| panic!("{name} {flags}, seed {}: {error:#}", scenario.seed))
}

/// A scenario in which nothing joins or leaves once the network has grown.
pub fn still(nodes: usize, seed: u64, queries: usize) -> Scenario {
    Scenario { changes: Vec::new(), ..Scenario::new(nodes, seed, queries) }
}

/// A small network that shrinks and grows in spells, often down to one node. The harness checks the
/// structure after each step.
pub fn turbulent(seed: u64, queries: usize) -> Scenario {
    let mut rng = Prng::seed_from_u64(seed);
    let nodes = rng.random_range(2..40);
    let mut changes = Vec::new();
    let mut count = nodes;
    for join_chance in [0.5, 0.1, 0.8, 0.5] {
        for _ in 0..25 {
            if count == 1 || rng.random_bool(join_chance) {
                changes.push(Change::Join);
                count += 1;
            } else {
                changes.push(Change::Leave);
                count -= 1;
            }
        }
    }
    changes.push(Change::Join);
    Scenario { changes, checks_each: true, ..Scenario::new(nodes, seed, queries) }
}

impl Index<&str> for Measures {
    type Output = f64;

    fn index(&self, name: &str) -> &f64 {
        &self.figures.iter().find(|(held, _)| *held == name).unwrap().1
    }
}
