//! A power law: the share of the vertices that have k neighbours falls as k^-β. Each vertex draws
//! its degree, and the loose ends are joined at random.
//!
//! Aiello, Chung and Lu, "A random graph model for power law graphs", 2001.
//!
//! Simplified: loops and repeated links are dropped, which costs the largest hubs some neighbours.

use rand::{RngExt, distr::weighted::WeightedIndex, seq::SliceRandom};

use super::Model;
use crate::{
    args::{count_in, number_in},
    net::{Address, clock::Prng},
};

#[derive(clap::Args, Clone)]
pub struct PowerLaw {
    /// power-law: the exponent; about 2.1 for the web, and 3 for citations
    #[arg(long, value_name = "EXPONENT", default_value_t = 2.1, value_parser = number_in(1.5, 10.0))]
    pub beta: f64,

    /// power-law: the fewest neighbours that a node draws
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count_in(1, 100))]
    pub least_degree: usize,
}

impl PowerLaw {
    /// Each degree with its weight, up to the largest that so many vertices are expected to have.
    fn degrees(&self, vertices: usize) -> impl Iterator<Item = (usize, f64)> {
        let max_degree = self.least_degree as f64 * (vertices as f64).powf(1.0 / self.beta);
        (self.least_degree..=max_degree as usize)
            .map(|degree| (degree, (degree as f64).powf(-self.beta)))
    }

    /// The exponent under which these degrees are likeliest.
    pub fn fit(&self, degrees: &[usize]) -> Option<f64> {
        let logs: Vec<_> = degrees
            .iter()
            .filter(|&&degree| degree >= self.least_degree)
            .map(|&degree| (degree as f64).ln())
            .collect();
        if logs.is_empty() {
            return None;
        }
        let observed = logs.iter().sum::<f64>() / logs.len() as f64;
        let error = |beta: &f64| {
            let weights = || {
                self.degrees(degrees.len())
                    .map(|(degree, _)| degree as f64)
                    .map(|degree| (degree.ln(), degree.powf(-beta)))
            };
            let expected = weights().map(|(log, weight)| log * weight).sum::<f64>()
                / weights().map(|(_, weight)| weight).sum::<f64>();
            (expected - observed).abs()
        };
        let tried = (100..=1200).map(|hundredths| f64::from(hundredths) / 100.0);
        tried.min_by(|one, other| error(one).total_cmp(&error(other)))
    }
}

impl Model for PowerLaw {
    fn links(&self, vertices: usize, rng: &mut Prng) -> Vec<[Address; 2]> {
        let ranks = WeightedIndex::new(self.degrees(vertices).map(|(_, weight)| weight))
            .expect("some degree has a weight");
        let mut ends: Vec<_> = (0..vertices)
            .flat_map(|vertex| vec![vertex; self.least_degree + rng.sample(&ranks)])
            .collect();
        ends.shuffle(rng);
        let pairs = ends.as_chunks().0.iter().filter(|[one, other]| one != other);
        let mut links: Vec<_> =
            pairs.map(|&[one, other]| [one.min(other), one.max(other)]).collect();
        links.sort_unstable();
        links.dedup();
        links
    }

    fn mean_degree(&self, vertices: usize) -> f64 {
        let total: f64 = self.degrees(vertices).map(|(_, weight)| weight).sum();
        self.degrees(vertices).map(|(degree, weight)| degree as f64 * weight / total).sum()
    }
}
