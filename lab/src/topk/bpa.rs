//! The Best Position Algorithm (BPA): as TA, but its threshold is at the deepest position down to
//! which every row has been seen in any way. So it stops no later than TA.
//!
//! Akbarinia, Pacitti and Valduriez, "Best position algorithms for top-k queries", 2007.
//!
//! This is the daemon's code. A trie knows no positions, so the lists are read on to find them.

use kruh_node::parts::{Reader, bpa};

use super::lists::{Algorithm, Columns, weighted_sum};
use crate::net::Sent;

pub struct Bpa;

impl Algorithm for Bpa {
    async fn run(reader: &mut Reader<Columns<'_>>, weights: &[f64]) -> Sent<Option<usize>> {
        bpa(reader, &weighted_sum(weights)).await.map(Some)
    }
}
