//! Locality-sensitive hashing of ranges: stored partitions of the keys, and queries too, are hashed
//! so that ranges which overlap much are likely to meet at a node. A query takes the best match at
//! each of its few hashes, so it is one round of lookups, and may miss keys.
//!
//! Gupta, Agrawal and El Abbadi, "Approximate range selection queries in peer-to-peer systems",
//! 2003.
//!
//! Simplified: the partitions are overlapping windows of the usual width, stored beforehand, where
//! the paper caches earlier results. Min-hashes are taken over cells and not over single keys.

use std::collections::{BTreeMap, BTreeSet};

use kruh_proto::Id;
use rand::{Rng, SeedableRng};

use super::{Range, Ranges};
use crate::{
    args::count_in,
    net::{Item, Message, Sent, all, clock::Prng, every},
    parts::dht::{Dht, OnRing, Record},
};

const WINDOW_CELLS: u64 = 32;
/// A window starts at every so many cells.
const STRIDE_CELLS: u64 = 8;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "proximity")]
pub struct Options {
    /// proximity: the places at which a range is stored or sought; more miss less
    #[arg(long, value_name = "L", default_value_t = 5, value_parser = count_in(1, 32))]
    pub hash_groups: usize,

    /// proximity: the min-hashes that make up one place; more ask for a closer match
    #[arg(long, value_name = "K", default_value_t = 3, value_parser = count_in(1, 32))]
    pub group_hashes: usize,
}

pub struct Proximity {
    dht: Dht<Bucket>,
    options: Options,
    /// The width of a cell, in keys.
    cell: u64,
}

/// The keys of each window, by its first cell.
#[derive(Clone, Default)]
pub struct Bucket(BTreeMap<u64, BTreeSet<Item>>);

impl Record for Bucket {
    fn items(&self) -> Vec<Item> {
        self.0.values().flatten().copied().collect()
    }
}

impl Proximity {
    /// The places in the hash table of the cells from `first` to `last`. Two sets of cells have the
    /// same least hash as often as they are alike, by Jaccard's measure.
    fn positions(&self, first: u64, last: u64) -> Vec<Id> {
        let Options { hash_groups, group_hashes } = self.options;
        let mut min_hashes = vec![u64::MAX; hash_groups * group_hashes];
        for cell in first..=last {
            let mut hashes = Prng::seed_from_u64(cell);
            for min_hash in &mut min_hashes {
                *min_hash = hashes.next_u64().min(*min_hash);
            }
        }
        let position = |group: &[u64]| {
            Id::hash(&group.iter().flat_map(|hash| hash.to_be_bytes()).collect::<Vec<_>>())
        };
        min_hashes.chunks(group_hashes).map(position).collect()
    }
}

impl OnRing for Proximity {
    type Record = Bucket;

    fn dht(&self) -> &Dht<Bucket> {
        &self.dht
    }
}

impl Ranges for Proximity {
    fn new(options: &super::Options) -> Self {
        let cell = (options.width * Item::MAX as f64) as u64 / WINDOW_CELLS;
        Self { dht: options.ring.dht(), options: options.proximity.clone(), cell }
    }

    async fn store(&self, message: Message<Self::Node>, keys: &[Item]) -> Sent {
        let mut windows = BTreeMap::<_, Vec<_>>::new();
        for &key in keys {
            let cell = key / self.cell;
            let starts = ((cell + 1).saturating_sub(WINDOW_CELLS)..=cell)
                .filter(|start| start % STRIDE_CELLS == 0);
            for start in starts {
                windows.entry(start).or_default().push(key);
            }
        }
        let mut updates = Vec::new();
        for (&start, keys) in &windows {
            let add = move |bucket: Option<&Bucket>| {
                let mut bucket = bucket.cloned().unwrap_or_default();
                bucket.0.entry(start).or_default().extend(keys);
                ((), Some(bucket))
            };
            let positions = self.positions(start, start + WINDOW_CELLS - 1).into_iter();
            updates.extend(positions.map(|position| self.dht.update(&message, position, add)));
        }
        every(updates).await
    }

    async fn range(&self, message: Message<Self::Node>, range: &Range) -> Sent {
        let first = range.start() / self.cell;
        let last = range.end() / self.cell;
        let best_match = |bucket: Option<&Bucket>| {
            let overlap =
                |start: u64| (last + 1).min(start + WINDOW_CELLS).saturating_sub(first.max(start));
            let (_, keys) = bucket?.0.iter().max_by_key(|&(&start, _)| overlap(start))?;
            Some(keys.range(range.clone()).copied().collect::<Vec<_>>())
        };
        let reads = self
            .positions(first, last)
            .into_iter()
            .map(|position| self.dht.read(&message, position, best_match));
        let mut keys = Vec::new();
        for reply in all(reads).await {
            if let Ok(Some(found)) = reply {
                keys.extend(found);
            }
        }
        message.answer(keys).await.map(drop)
    }
}
