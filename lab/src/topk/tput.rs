//! The Three-Phase Uniform Threshold algorithm (TPUT): three phases, however the data lie. The top
//! k of each list give a bound, all entries above an even share of it are fetched, and the rows
//! that can still win are looked up.
//!
//! Cao and Wang, "Efficient top-k query calculation in distributed networks", 2004.
//!
//! This is the daemon's code, which takes its bounds from whole rows and not from partial sums.

use kruh_node::parts::{Reader, tput};

use super::lists::{Algorithm, Columns, weighted_sum};
use crate::net::Sent;

pub struct Tput;

impl Algorithm for Tput {
    async fn run(reader: &mut Reader<Columns<'_>>, weights: &[f64]) -> Sent<Option<usize>> {
        tput(reader, &weighted_sum(weights), weights).await.map(|_| None)
    }
}
