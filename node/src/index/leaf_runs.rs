//! A leaf as it is stored: a few runs of [packed](super::packed_entries) entries.
//!
//! Most insertions only add a run, and so need not unpack and pack the entries that the leaf has. Any other edit, and
//! one insertion in a few, puts all the entries into one run again.

use std::io;

use kruh_messages::index::{FencingToken, Leaf, TrieGeneration};
use kruh_sql::order::Entry;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    packed_entries::{pack, unpack},
    pht,
};

/// Each run takes some more bytes, and a reader must merge them.
const MAX_RUNS: usize = 8;

#[derive(Serialize, Deserialize)]
pub(super) struct LeafRuns {
    generation: TrieGeneration,
    /// The number and the size of the entries. One that is in several runs counts for each.
    entries: usize,
    bytes: usize,
    runs: Vec<ByteBuf>,
}

impl LeafRuns {
    pub fn of(Leaf { generation, entries }: &Leaf) -> Self {
        Self {
            generation: *generation,
            entries: entries.len(),
            bytes: pht::bytes_of(entries),
            runs: vec![pack(entries).into()],
        }
    }

    pub fn to_leaf(&self) -> io::Result<Leaf> {
        let mut entries = Vec::new();
        for run in &self.runs {
            entries.append(&mut unpack(run)?);
        }
        if self.runs.len() > 1 {
            pht::put_in_order(&mut entries);
        }
        Ok(Leaf { generation: self.generation, entries })
    }

    /// `None` if the leaf has too many runs, or may overflow.
    pub fn with(mut self, more: &[(Entry, FencingToken)], capacity: usize) -> Option<Self> {
        self.entries = self.entries.saturating_add(more.len());
        self.bytes = self.bytes.saturating_add(pht::bytes_of(more));
        if self.runs.len() >= MAX_RUNS || pht::fill_by(self.entries, self.bytes, capacity) > 1.0 {
            return None;
        }
        self.runs.push(pack(more).into());
        Some(self)
    }
}

#[test]
fn a_leaf_with_more_runs_is_what_the_insertions_would_have_made_it() {
    use kruh_messages::index::{Edit, Step, TrieNode};
    use kruh_proto::{Epoch, Key, Scalar};
    use kruh_sql::order::Span;
    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

    const CAPACITY: usize = 20;
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut entry = || {
        let value = Scalar::Integer(rng.random_range(0..12));
        let token = FencingToken::new(Epoch { generation: 1, round: 1 }, rng.random_range(0..4));
        (Entry::new(&value, &Key::new(b"k").unwrap()), token)
    };
    for size in (1..5).cycle().take(100) {
        let mut expected = None;
        let mut runs = LeafRuns::of(&Leaf::default());
        let mut insertions = 0;
        loop {
            let more: Vec<_> = (0..size).map(|_| entry()).collect();
            let Some(next) = runs.with(&more, CAPACITY) else { break };
            let step = Step::Edit(Edit::Insert, more);
            let (_, changed) =
                pht::take_step(&Span::all(), expected.clone(), step, CAPACITY).unwrap();
            expected = changed.or(expected);
            assert_eq!(Some(TrieNode::Leaf(next.to_leaf().unwrap())), expected);
            runs = next;
            insertions += 1;
        }
        assert_eq!(insertions, (CAPACITY / size).min(MAX_RUNS - 1));
    }
}
