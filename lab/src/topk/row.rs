//! Rows, and how a query ranks them.

use std::cmp::Reverse;

use rand::RngExt;

use crate::net::{Item, Message, Sent, clock::Prng};

pub const MAX_COLUMNS: usize = 3;

/// A row packed into an item. Each column has 16 bits, and the remaining bits tell equal rows
/// apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row(pub Item);

impl Row {
    pub fn random(correlation: f64, rng: &mut Prng) -> Self {
        let common: f64 = rng.random();
        let mut bits = Item::from(rng.random::<u16>());
        for _ in 0..MAX_COLUMNS {
            let value = correlation * common + (1.0 - correlation) * rng.random::<f64>();
            bits = bits << 16 | (value * f64::from(u16::MAX)) as Item;
        }
        Self(bits)
    }

    pub fn value(self, column: usize) -> u16 {
        (self.0 >> (16 * column)) as u16
    }
}

pub struct Ranking {
    /// A number that no other query has.
    pub number: u64,
    pub weights: Vec<u32>,
    pub k: usize,
}

impl Ranking {
    pub fn score(&self, row: Row) -> u32 {
        self.weights
            .iter()
            .enumerate()
            .map(|(column, weight)| weight * u32::from(row.value(column)))
            .sum()
    }

    /// A row's sort key: the lower, the better. No two rows tie.
    pub fn rank(&self, row: Row) -> (Reverse<u32>, Row) {
        (Reverse(self.score(row)), row)
    }

    /// The best k of `rows`, in order.
    pub fn best(&self, rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_cached_key(|&row| self.rank(row));
        rows.truncate(self.k);
        rows
    }

    pub async fn answer<N>(
        &self,
        message: &Message<N>,
        rows: impl IntoIterator<Item = Row>,
    ) -> Sent {
        message.answer(self.best(rows).into_iter().map(|row| row.0).collect()).await.map(drop)
    }
}
