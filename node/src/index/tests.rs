//! Whole tries in memory, on which several nodes work at once, stall, and give up half-way.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use futures::{
    FutureExt,
    executor::block_on,
    future::{BoxFuture, LocalBoxFuture},
};
use kruh_messages::index::{Edit, FencingToken, IndexId, Step, Stepped, TrieNode};
use kruh_proto::{Epoch, Error, Key, Scalar};
use kruh_sql::order::{Entry, Span};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{Trie, TrieCache, TrieHome, Walk, carver::carve, merge::Merger, take_step};
use crate::router::Traffic;

/// One node's way to a trie. Each step lets other tasks run first.
struct Home {
    nodes: Arc<Mutex<BTreeMap<Span, TrieNode>>>,
    capacity: usize,
    cache: Mutex<TrieCache>,
    sparse: Mutex<Vec<Bytes>>,
}

impl TrieHome for Home {
    fn cache(&self) -> &Mutex<TrieCache> {
        &self.cache
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn note_sparse(&self, _index: IndexId, points: Vec<Bytes>) {
        self.sparse.lock().extend(points);
    }

    fn send<'a>(
        &'a self,
        _index: IndexId,
        steps: &'a [&(Span, Step)],
        _deadline: Duration,
        traffic: &'a mut Traffic,
    ) -> BoxFuture<'a, Result<Vec<Option<Stepped>>, Error>> {
        traffic.rounds += 1;
        async move {
            let mut answers = Vec::new();
            for (label, step) in steps {
                tokio::task::yield_now().await;
                let mut nodes = self.nodes.lock();
                let (answer, next) =
                    take_step(label, nodes.get(label).cloned(), step.clone(), self.capacity)?;
                nodes.extend(next.map(|next| (label.clone(), next)));
                answers.push(Some(answer));
            }
            Ok(answers)
        }
        .boxed()
    }
}

impl Home {
    fn new(capacity: usize) -> Self {
        Self { nodes: Arc::default(), capacity, cache: Mutex::default(), sparse: Mutex::default() }
    }

    /// Another node, which knows nothing of the trie yet.
    fn other(&self) -> Self {
        Self { nodes: self.nodes.clone(), ..Self::new(self.capacity) }
    }

    fn trie(&self) -> Trie<'_> {
        Trie::new(self, 1, Duration::MAX)
    }

    async fn edit(&self, edit: Edit, counter: u64, entry: Entry) {
        let token = FencingToken::new(Epoch::default(), counter);
        self.trie().edit(edit, vec![(entry, token)], |_| {}).await.unwrap();
    }

    async fn merge(&self) {
        let points = std::mem::take(&mut *self.sparse.lock());
        assert!(Merger::new(&mut self.trie()).merge(points).await.is_ok());
    }

    /// The most inner nodes that lie above any one point.
    fn depth(&self) -> usize {
        let nodes = self.nodes.lock();
        let inner = nodes.iter().filter(|(_, node)| matches!(node, TrieNode::Inner(_)));
        let labels: Vec<_> = inner.map(|(label, _)| label).collect();
        let above = |label: &&Span| labels.iter().filter(|other| other.covers(label)).count();
        labels.iter().map(above).max().unwrap_or(0)
    }

    /// At least the first `wanted` entries, and the rounds that they took.
    async fn walk(&self, wanted: usize, is_backward: bool) -> (Vec<Entry>, u64) {
        let mut walk = Walk::new(self.trie(), vec![Span::all()], is_backward);
        (walk.next(wanted).await.unwrap(), walk.take_traffic().rounds)
    }
}

fn entry_of(value: Scalar, number: i64) -> Entry {
    Entry::new(&value, &Key::new(format!("key{number:05}").as_bytes()).unwrap())
}

fn entry(number: i64) -> Entry {
    entry_of(Scalar::Integer(number), number)
}

#[test]
fn five_nodes_carve_a_trie_that_their_entries_then_fill() {
    let shapes: [fn(i64) -> Scalar; 3] = [
        Scalar::Integer,
        |_| Scalar::Integer(7),
        |number| Scalar::Text("x".repeat(if number == 9 { 600 } else { 1 }).into()),
    ];
    for shape in shapes {
        let mut rng = StdRng::seed_from_u64(1);
        let mut all: Vec<_> = (0..30_000).map(|number| entry_of(shape(number), number)).collect();
        all.sort();
        let mut parts = vec![Vec::new(); 5];
        for entry in &all {
            parts[rng.random_range(0..5)].push((entry.clone(), FencingToken::ZERO));
        }
        let home = Home::new(128);
        let nodes: Vec<_> = parts.iter().map(|_| home.other()).collect();
        let carvings = nodes.iter().zip(&parts).map(|(node, part)| carve(node.trie(), part, 0.2));
        assert!(block_on(futures::future::join_all(carvings)).iter().all(Result::is_ok));
        let inner_nodes =
            || home.nodes.lock().values().filter(|node| matches!(node, TrieNode::Inner(_))).count();
        let carved = inner_nodes();
        for (node, part) in nodes.iter().zip(parts) {
            block_on(node.trie().edit(Edit::Insert, part, |_| {})).unwrap();
        }
        assert_eq!(block_on(home.other().walk(1 << 20, false)).0, all);
        // Without carving, every second leaf or so comes from a split of its own.
        let all_nodes = home.nodes.lock().len();
        let leaves = all_nodes - inner_nodes();
        let splits = inner_nodes() - carved;
        assert!(splits < leaves / 4, "{splits} splits for {leaves} leaves");
        assert!(all.len() / leaves > 128 / 4, "{leaves} leaves are sparse");
    }
}

#[test]
fn no_order_or_likeness_of_values_makes_a_long_chain() {
    let shapes: [fn(i64) -> Scalar; 5] = [
        Scalar::Integer,
        |number| Scalar::Integer(-number),
        |number| Scalar::Integer(number.wrapping_mul(0x1e37_79b9_7f4a_7c15)),
        |_| Scalar::Integer(7),
        |number| Scalar::Text(format!("{}{number}", "x".repeat(200)).into()),
    ];
    for shape in shapes {
        let home = Home::new(64);
        let mut entries: Vec<_> = (0..4000).map(|number| entry_of(shape(number), number)).collect();
        for entry in &entries {
            block_on(home.edit(Edit::Insert, 1, entry.clone()));
        }
        entries.sort();
        assert_eq!(block_on(home.other().walk(1 << 20, false)).0, entries);
        let (depth, nodes) = (home.depth(), home.nodes.lock().len());
        assert!(depth < 20 && nodes < 400, "{depth} deep, {nodes} nodes");
    }
}

#[test]
fn merges_behind_a_sliding_window_of_values_add_no_depth() {
    for direction in [1, -1] {
        let unmerged = Home::new(64);
        let windows = [70, 150, 600].map(|size| (size, Home::new(64)));
        for number in 0..8000 {
            block_on(unmerged.edit(Edit::Insert, 1, entry(direction * number)));
            for (size, home) in &windows {
                block_on(home.edit(Edit::Insert, 1, entry(direction * number)));
                block_on(home.edit(Edit::Remove, 2, entry(direction * (number - size))));
                if number % 50 == 0 {
                    block_on(home.merge());
                }
            }
        }
        assert!(windows.iter().all(|(_, home)| home.depth() <= unmerged.depth()));
    }
}

#[test]
fn a_walk_thaws_a_leaf_without_going_down_from_the_root() {
    let home = Home::new(4);
    for number in 0..4000 {
        block_on(home.edit(Edit::Insert, 1, entry(number)));
    }
    let label = home.trie().label_at(entry(3999).bytes());
    let mut above: Vec<_> =
        home.nodes.lock().keys().filter(|other| other.covers(&label)).cloned().collect();

    above.sort_by_key(|span| (span.start.clone(), std::cmp::Reverse(span.end.clone())));
    let freeze = Step::Freeze(above[above.len() - 2].clone());
    assert!(block_on(home.trie().take_all(&[(label, freeze)])).is_ok());

    let (entries, rounds) = block_on(home.walk(1, true));
    assert_eq!(entries[0], entry(3999));
    assert!(rounds < above.len() as u64, "{rounds} rounds, {} levels", above.len());
}

#[test]
fn a_late_removal_spares_an_entry_that_was_inserted_again() {
    let home = Home::new(64);
    for (edit, counter) in [(Edit::Insert, 3), (Edit::Insert, 1), (Edit::Remove, 2)] {
        block_on(home.edit(edit, counter, entry(0)));
    }
    assert_eq!(block_on(home.walk(1, false)).0, [entry(0)]);
    block_on(home.edit(Edit::Remove, 3, entry(0)));
    assert_eq!(block_on(home.walk(1, false)).0, []);
}

#[test]
fn the_first_entries_of_a_thinned_trie_take_at_most_three_times_the_rounds_of_a_fresh_one() {
    let survivors: [fn(i64) -> bool; 3] =
        [|number| number >= 19_000, |number| number % 199 == 0, |number| number >= 19_990];
    for survives in survivors {
        let [worn, fresh] = [(); 2].map(|()| Home::new(64));
        block_on(async {
            for number in 0..20_000 {
                worn.edit(Edit::Insert, 1, entry(number)).await;
            }
            let reader = worn.other();
            reader.walk(1 << 20, false).await;
            for number in 0..20_000 {
                let (home, edit) =
                    if survives(number) { (&fresh, Edit::Insert) } else { (&worn, Edit::Remove) };
                home.edit(edit, 2, entry(number)).await;
                if number % 500 == 499 {
                    worn.merge().await;
                }
            }
            assert_eq!(reader.walk(1 << 20, false).await.0, fresh.walk(1 << 20, false).await.0);
            let rounds = [reader.walk(10, false).await.1, fresh.walk(10, false).await.1];
            assert!(rounds[0] <= 3 * rounds[1], "{rounds:?}");
        });
    }
}

/// Each of some tasks owns a few entries, and checks them after each of its edits. Beside them, merges
/// and walks run, and are paused for long or dropped at any step.
#[test]
fn splits_and_merges_that_race_stall_and_die_lose_no_entry() {
    const OWNERS: i64 = 4;
    const SEEDS: u64 = 150;
    let mut seeds_with_merges = 0;
    for seed in 0..SEEDS {
        let mut random = StdRng::seed_from_u64(seed);
        let first = Home::new(4);
        let homes: Vec<_> = (0..3).map(|_| first.other()).collect();
        let owner = async |owner: i64, mut random: StdRng| {
            let mut held = BTreeSet::new();
            for counter in 1..60 {
                let own = entry(random.random_range(0..10) * OWNERS + owner);
                // All owners fill the trie and empty it at about the same times.
                let inserts = random.random_bool(if counter % 30 < 12 { 0.9 } else { 0.05 });
                let own = if inserts { own } else { held.first().cloned().unwrap_or(own) };
                let edit = if inserts { Edit::Insert } else { Edit::Remove };
                homes[random.random_range(0..3)].edit(edit, counter, own.clone()).await;
                if inserts {
                    held.insert(own)
                } else {
                    held.remove(&own)
                };
                let (found, _) =
                    homes[random.random_range(0..3)].walk(1 << 20, random.random()).await;
                let is_own = |found: &&Entry| {
                    (0..10).any(|number| **found == entry(number * OWNERS + owner))
                };
                let mut found: Vec<_> = found.iter().filter(is_own).collect();
                found.sort();
                assert_eq!(found, Vec::from_iter(&held), "seed {seed}");
            }
        };
        let mut owners: Vec<LocalBoxFuture<()>> = (0..OWNERS)
            .map(|number| owner(number, StdRng::from_rng(&mut random)).boxed_local())
            .collect();
        // Each has the odds against its being polled.
        let mut others: Vec<(u32, LocalBoxFuture<()>)> = Vec::new();
        let context = &mut Context::from_waker(Waker::noop());
        for turn in 0.. {
            assert!(turn < 1_000_000, "seed {seed} makes no progress");
            owners.retain_mut(|owner| {
                random.random_ratio(1, 2) || owner.poll_unpin(context) == Poll::Pending
            });
            if owners.is_empty() {
                break;
            }
            if random.random_ratio(1, 30) {
                let home = &homes[random.random_range(0..3)];
                let task = if random.random() {
                    home.merge().boxed_local()
                } else {
                    home.walk(1 << 20, false).map(drop).boxed_local()
                };
                others.push((1, task));
            }
            others.retain_mut(|(odds, task)| {
                if !random.random_ratio(1, *odds) {
                    return true;
                }
                *odds = if random.random_ratio(1, 15) { 400 } else { 1 };
                !random.random_ratio(1, 200) && task.poll_unpin(context) == Poll::Pending
            });
        }
        let has_merged = |node: &TrieNode| matches!(node, TrieNode::Frozen(..));
        seeds_with_merges += u64::from(first.nodes.lock().values().any(has_merged));
    }
    assert!(2 * seeds_with_merges > SEEDS, "only {seeds_with_merges} seeds merged anything");
}
