//! Lets an algorithm go item by item, as in its paper, while the lists are read in pages.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
};

use kruh_proto::{Key, Scalar};

use super::{Item, Lists};

const MIN_IN_PAGE: usize = 8;
pub(super) const MAX_IN_PAGE: usize = 2048;

/// An item that has been looked up. It counts only once the algorithm has come to it.
struct Known {
    score: Option<f64>,
    is_seen: bool,
}

pub struct Reader<L> {
    pub lists: L,
    pub(super) k: usize,
    /// What has been read of each list, and whether that is all.
    read: Vec<(Vec<Item>, bool)>,
    known: BTreeMap<Key, Known>,
    /// The items above this position have been looked up.
    known_depth: usize,
    best: BinaryHeap<Reverse<Scalar>>,
}

impl<L: Lists> Reader<L> {
    pub fn new(lists: L, k: usize) -> Self {
        let read = vec![(Vec::new(), false); lists.count()];
        Self { lists, k, read, known: BTreeMap::new(), known_depth: 0, best: BinaryHeap::new() }
    }

    /// The k-th best score of the items that have been seen.
    pub(super) fn kth_score(&self) -> f64 {
        match self.best.peek() {
            _ if self.k == 0 => f64::INFINITY,
            Some(&Reverse(Scalar::Real(score))) if self.best.len() == self.k => score,
            _ => f64::NEG_INFINITY,
        }
    }

    pub(super) fn has_seen(&self, key: &Key) -> bool {
        self.known.get(key).is_some_and(|known| known.is_seen)
    }

    /// What has been read of a list.
    pub(super) fn items(&self, list: usize) -> &[Item] {
        &self.read[list].0
    }

    /// Reads until each list has that many items, or has ended.
    pub(super) async fn reach(&mut self, lengths: &[usize]) -> Result<(), L::Error> {
        let lacking = |((items, has_ended), length): (&(Vec<Item>, bool), &usize)| {
            if *has_ended { 0 } else { length.saturating_sub(items.len()) }
        };
        let wanted: Vec<_> = self.read.iter().zip(lengths).map(lacking).collect();
        if wanted.iter().any(|&wanted| wanted > 0) {
            let pages = self.lists.read(&wanted).await?;
            for (((items, has_ended), page), wanted) in self.read.iter_mut().zip(pages).zip(wanted)
            {
                *has_ended |= page.len() < wanted;
                items.extend(page);
            }
        }
        Ok(())
    }

    /// Sees the item at `position` in each list, with all its scores, and gives their values. `None`
    /// if a list has ended, so that every item with a score has been seen.
    pub(super) async fn step(&mut self, position: usize) -> Result<Option<Vec<f64>>, L::Error> {
        if position >= self.known_depth {
            let depth = position + (position / 2).max(self.k).clamp(MIN_IN_PAGE, MAX_IN_PAGE);
            self.reach(&vec![depth; self.read.len()]).await?;
            let page =
                self.read.iter().flat_map(|(items, _)| items.iter().take(depth).skip(position));
            self.look_up(page.map(|item| item.key.clone()).collect()).await?;
            self.known_depth = depth;
        }
        let row: Option<Vec<_>> =
            self.read.iter().map(|(items, _)| items.get(position).cloned()).collect();
        row.iter().flatten().for_each(|item| self.count(&item.key));
        Ok(row.map(|row| row.iter().map(|item| item.value).collect()))
    }

    pub async fn see(&mut self, keys: Vec<Key>) -> Result<(), L::Error> {
        self.look_up(keys.clone()).await?;
        keys.iter().for_each(|key| self.count(key));
        Ok(())
    }

    async fn look_up(&mut self, mut keys: Vec<Key>) -> Result<(), L::Error> {
        keys.retain(|key| !self.known.contains_key(key));
        keys.sort();
        keys.dedup();
        if !keys.is_empty() {
            let scores = self.lists.look_up(&keys).await?;
            self.known.extend(
                keys.into_iter()
                    .zip(scores)
                    .map(|(key, score)| (key, Known { score, is_seen: false })),
            );
        }
        Ok(())
    }

    fn count(&mut self, key: &Key) {
        let Some(known) = self.known.get_mut(key).filter(|known| !known.is_seen) else { return };
        known.is_seen = true;
        self.best.extend(known.score.map(|score| Reverse(Scalar::Real(score))));
        if self.best.len() > self.k {
            self.best.pop();
        }
    }
}
