//! The Threshold Algorithm (TA): reads all lists in step and looks up each new row, until the k-th
//! best beats the score of the last values read.
//!
//! Fagin, Lotem and Naor, "Optimal aggregation algorithms for middleware", 2001.
//!
//! This is the daemon's code, which reads and looks up in pages.

use kruh_node::parts::{Reader, ta};

use super::lists::{Algorithm, Columns, weighted_sum};
use crate::net::Sent;

pub struct Ta;

impl Algorithm for Ta {
    async fn run(reader: &mut Reader<Columns<'_>>, weights: &[f64]) -> Sent<Option<usize>> {
        ta(reader, &weighted_sum(weights)).await.map(Some)
    }
}
