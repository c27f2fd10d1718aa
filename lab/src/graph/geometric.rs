//! The random geometric graph G(n, r): vertices lie at random in the unit square, and are linked if
//! neither coordinate differs by more than r. With r = √(c ln n / n) the graph is connected for c
//! above 4. That bound is generous: isolated vertices vanish near c = 1/4.
//!
//! Penrose, "Random geometric graphs", 2003.

use rand::RngExt;

use super::Model;
use crate::net::{Address, clock::Prng};

pub struct Geometric {
    pub radius: f64,
}

impl Model for Geometric {
    fn links(&self, vertices: usize, rng: &mut Prng) -> Vec<[Address; 2]> {
        let mut places: Vec<([f64; 2], _)> =
            (0..vertices).map(|vertex| (rng.random(), vertex)).collect();
        places.sort_by(|one, other| one.0[0].total_cmp(&other.0[0]));
        let mut links = Vec::new();
        for (rank, &([x, y], one)) in places.iter().enumerate() {
            let strip = places[rank + 1..]
                .iter()
                .take_while(|([other_x, _], _)| other_x - x <= self.radius);
            let near = strip.filter(|([_, other_y], _)| (other_y - y).abs() <= self.radius);
            links.extend(near.map(|&(_, other)| [one, other]));
        }
        links
    }

    fn mean_degree(&self, vertices: usize) -> f64 {
        (2.0 * self.radius).min(1.0).powi(2) * vertices as f64
    }
}
