//! The Erdős–Rényi graph G(n, p): each pair is linked with the same chance. With p = c ln n / n,
//! isolated vertices vanish as c passes 1, and the graph becomes connected.
//!
//! Erdős and Rényi, "On the evolution of random graphs", 1960.

use rand::RngExt;

use super::Model;
use crate::net::{Address, clock::Prng};

pub struct Random {
    pub chance: f64,
}

impl Model for Random {
    /// Draws the gaps between linked pairs, so it takes no longer than there are links.
    fn links(&self, vertices: usize, rng: &mut Prng) -> Vec<[Address; 2]> {
        let gaps =
            rand_distr::Geometric::new(self.chance.min(1.0)).expect("a chance is not negative");
        let mut links = Vec::new();
        for one in 0..vertices {
            let mut other = rng.sample(gaps) as usize;
            while other < one {
                links.push([one, other]);
                other = (other + 1).saturating_add(rng.sample(gaps) as usize);
            }
        }
        links
    }

    fn mean_degree(&self, vertices: usize) -> f64 {
        self.chance.min(1.0) * vertices as f64
    }
}
