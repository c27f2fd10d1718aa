//! One trie as any node sees it: finds leaves, edits them, and finishes the splits that it meets.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::Duration,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use kruh_messages::index::{
    Edit, FencingToken, IndexId, Inner, Leaf, Split, Step, Stepped, TrieNode,
};
use kruh_proto::{Error, limits};
use kruh_sql::order::{Entry, Span};
use parking_lot::Mutex;

use super::{merge::Merger, pht, trie_cache::TrieCache};
use crate::router::Traffic;

/// Bounds the nodes that one round visits.
pub(crate) const MAX_LABELS: usize = 512;
/// Bounds the entries that one edit brings to a leaf. The split that follows must fit a record,
/// with all its cuts.
const EDIT_ENTRIES: usize = 4096;
const EDIT_BYTES: usize = 384 << 10;
/// A trie that was built from a table is no deeper than this, so probing would be wasted.
const STEPS_BEFORE_PROBING: u32 = 3;
/// How many bits below a node a descendant is looked for.
const PROBED_BITS: RangeInclusive<usize> = 2..=32;
const FIRST_PROBED_BITS: usize = 4;

pub enum TrieError {
    Dropped,
    Failed(Error),
}

impl From<Error> for TrieError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Where the nodes of tries are kept.
pub trait TrieHome: Sync {
    fn cache(&self) -> &Mutex<TrieCache>;

    /// The entries that a leaf holds at most.
    fn capacity(&self) -> usize;

    /// The leaves at these points have few entries, so a merge may be worth trying.
    fn note_sparse(&self, _index: IndexId, _points: Vec<Bytes>) {}

    /// Has each step taken at its node. An answer other than the first may be left out.
    fn send<'a>(
        &'a self,
        index: IndexId,
        steps: &'a [&(Span, Step)],
        deadline: Duration,
        traffic: &'a mut Traffic,
    ) -> BoxFuture<'a, Result<Vec<Option<Stepped>>, Error>>;
}

pub struct Trie<'a> {
    home: &'a dyn TrieHome,
    id: IndexId,
    deadline: Duration,
    pub traffic: Traffic,
    /// How many rounds in a row have started at a node that was no leaf.
    steps_down: u32,
    probed_bits: usize,
    met_frozen: BTreeSet<Span>,
}

impl<'a> Trie<'a> {
    pub fn new(home: &'a dyn TrieHome, id: IndexId, deadline: Duration) -> Self {
        let traffic = Traffic::default();
        Self {
            home,
            id,
            deadline,
            traffic,
            steps_down: 0,
            probed_bits: FIRST_PROBED_BITS,
            met_frozen: BTreeSet::new(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.home.capacity()
    }

    pub fn note_sparse(&self, points: Vec<Bytes>) {
        if !points.is_empty() {
            self.home.note_sparse(self.id, points);
        }
    }

    pub fn label_at(&self, point: &[u8]) -> Span {
        self.home.cache().lock().label_at(self.id, point)
    }

    pub fn label_below(&self, point: &Bytes) -> Span {
        self.home.cache().lock().label_below(self.id, point)
    }

    /// Edits `entries`, which are in order, and tells `progress` how many are done.
    pub async fn edit(
        mut self,
        edit: Edit,
        entries: Vec<(Entry, FencingToken)>,
        progress: impl Fn(usize),
    ) -> Result<(), Error> {
        let mut runs = vec![entries];
        let mut done = 0;
        loop {
            let steps = self.plan(edit, &mut runs);
            let Some((_, Step::Edit(_, first))) = steps.first() else { return Ok(()) };
            let (first_entry, _) = &first[0];
            let answers = match self.visit(first_entry.bytes(), &steps).await {
                Ok(answers) => answers,
                Err(TrieError::Dropped) => return Ok(()),
                Err(TrieError::Failed(error)) => return Err(error),
            };
            let mut sparse = Vec::new();
            for ((label, step), answer) in steps.into_iter().zip(answers) {
                let Step::Edit(_, entries) = step else { continue };
                match answer {
                    Some(Stepped::Done(_)) => done += entries.len(),
                    Some(Stepped::Sparse) => {
                        done += entries.len();
                        sparse.push(label.start);
                    }
                    _ => runs.push(entries),
                }
            }
            self.note_sparse(sparse);
            progress(done);
        }
    }

    /// Takes the edits for one round out of `runs`.
    fn plan(&self, edit: Edit, runs: &mut Vec<Vec<(Entry, FencingToken)>>) -> Vec<(Span, Step)> {
        let mut steps = Vec::new();
        let mut later = Vec::new();
        let mut bytes = 0;
        while steps.len() < MAX_LABELS && bytes < limits::BATCH_BYTES {
            let Some(mut run) = runs.pop() else { break };
            if run.is_empty() {
                continue;
            }
            let (label, start) = self.last_group(&run);
            let group = run.split_off(start);
            // If the group is too large for one edit, an even sample goes first. The sample splits
            // the leaf where the rest will fall.
            let stride = sampling_stride(&group);
            let (sample, rest) = take_sample(group, stride);
            bytes +=
                label.size() + sample.iter().map(|(entry, _)| entry.bytes().len()).sum::<usize>();
            steps.push((label, Step::Edit(edit, sample)));
            runs.push(run);
            later.push(rest);
        }
        runs.extend(later);
        steps
    }

    /// The label that the cache has for the last entry of `run`, and where that label's entries start.
    pub(super) fn last_group(&self, run: &[(Entry, FencingToken)]) -> (Span, usize) {
        let (last, _) = &run[run.len() - 1];
        let label = self.label_at(last.bytes());
        let below = run.partition_point(|(entry, _)| *entry.bytes() < label.start);
        (label, below.min(run.len() - 1))
    }

    /// One round of `steps`, of which the first is on the way to `point`. The cache learns what
    /// they find, so a step that met no leaf gets further the next time.
    pub async fn visit(
        &mut self,
        point: &[u8],
        steps: &[(Span, Step)],
    ) -> Result<Vec<Option<Stepped>>, TrieError> {
        let probe = steps.first().and_then(|(label, _)| self.probe(label, point));
        let all: Vec<_> = steps.iter().chain(&probe).collect();
        let mut answers = self.send(&all).await?;
        let bits = match answers.get(steps.len()) {
            Some(Some(Stepped::Found(Some(TrieNode::Frozen(..))))) => self.probed_bits / 2,
            Some(Some(Stepped::Found(Some(_)))) => self.probed_bits * 2,
            Some(_) => self.probed_bits / 2,
            None => self.probed_bits,
        };
        self.probed_bits = bits.clamp(*PROBED_BITS.start(), *PROBED_BITS.end());

        // A frozen leaf has mostly been merged away, and its parent leads on. If that leads back to
        // it, its merge was cut short.
        let mut frozen = BTreeMap::new();
        for ((label, _), answer) in steps.iter().zip(&answers) {
            if let Some(Stepped::Found(Some(TrieNode::Frozen(_, parent)))) = answer {
                self.home.cache().lock().retreat(self.id, label, parent);
                if !self.met_frozen.insert(label.clone()) {
                    frozen.insert(label.clone(), parent.clone());
                }
            }
        }
        self.follow_up(&all, &answers).await?;
        if !frozen.is_empty() {
            Box::pin(Merger::new(self).thaw(frozen)).await?;
        }
        let is_above =
            matches!(answers.first(), Some(Some(Stepped::Found(Some(TrieNode::Inner(_))))));
        self.steps_down = if is_above { self.steps_down + 1 } else { 0 };
        answers.truncate(steps.len());
        Ok(answers)
    }

    /// The paper's search on the length of the prefix: further after a hit, and nearer after a
    /// miss. Here not every length has a node, so the probe only accompanies the step down, which
    /// is sure to advance.
    fn probe(&self, label: &Span, point: &[u8]) -> Option<(Span, Step)> {
        if self.steps_down < STEPS_BEFORE_PROBING {
            return None;
        }
        let depth = pht::depth_within(label, point) + self.probed_bits;
        Some((Span::prefix(point, depth), Step::Read))
    }

    /// Has the cache learn what some steps have found, and finishes the splits among that.
    async fn follow_up(
        &mut self,
        steps: &[&(Span, Step)],
        answers: &[Option<Stepped>],
    ) -> Result<(), TrieError> {
        let mut splits = Vec::new();
        for ((label, _), answer) in steps.iter().copied().zip(answers) {
            match answer {
                Some(Stepped::Found(Some(TrieNode::Leaf(leaf)))) => {
                    self.home.cache().lock().learn(self.id, label, leaf.generation)
                }
                Some(Stepped::Found(Some(TrieNode::Inner(inner)))) => {
                    self.learn_children(label, inner)?
                }
                Some(
                    Stepped::Found(Some(TrieNode::Splitting(split))) | Stepped::Done(Some(split)),
                ) => splits.push((label, split)),
                _ => {}
            }
        }
        self.finish_splits(&splits).await
    }

    /// Creates the new children, and then seals their parents as inner nodes.
    async fn finish_splits(&mut self, splits: &[(&Span, &Split)]) -> Result<(), TrieError> {
        let mut creations = Vec::new();
        for &(label, Split { entries, inner }) in splits {
            let generation = inner.generation();
            let mut entries = entries.iter().peekable();
            for (child, &made_in) in
                pht::children(label, inner)?.into_iter().zip(&inner.generations)
            {
                let mut in_child = Vec::new();
                while let Some(entry) = entries.next_if(|(entry, _)| *entry.bytes() < child.end) {
                    in_child.push(entry.clone());
                }
                // Where nothing was ever merged, no frozen leaf is in the way, so an empty one needs no record.
                if made_in == generation && (generation > 0 || !in_child.is_empty()) {
                    creations.push((child, Step::Create(Leaf { generation, entries: in_child })));
                }
            }
        }
        self.answer_all(&creations).await?;
        let seals: Vec<_> = splits
            .iter()
            .map(|&(label, split)| (label.clone(), Step::Seal(split.inner.generation())))
            .collect();
        self.answer_all(&seals).await?;
        // Only now does a child without a record mean an empty one.
        for (label, split) in splits {
            self.learn_children(label, &split.inner)?;
        }
        Ok(())
    }

    /// Takes all of `steps`, and finishes the splits that they meet or begin.
    pub(crate) async fn take_all(
        &mut self,
        steps: &[(Span, Step)],
    ) -> Result<Vec<Option<Stepped>>, TrieError> {
        let answers = self.answer_all(steps).await?;
        self.follow_up(&Vec::from_iter(steps), &answers).await?;
        Ok(answers)
    }

    /// Sends the steps until each has been answered.
    async fn answer_all(
        &mut self,
        steps: &[(Span, Step)],
    ) -> Result<Vec<Option<Stepped>>, TrieError> {
        let mut answers = vec![None; steps.len()];
        loop {
            let places: Vec<_> = (0..steps.len())
                .filter(|&place| answers[place].is_none())
                .take(MAX_LABELS)
                .collect();
            if places.is_empty() {
                return Ok(answers);
            }
            let batch: Vec<_> = places.iter().map(|&place| &steps[place]).collect();
            for (place, answer) in places.into_iter().zip(self.send(&batch).await?) {
                answers[place] = answer;
            }
        }
    }

    async fn send(&mut self, steps: &[&(Span, Step)]) -> Result<Vec<Option<Stepped>>, TrieError> {
        let answers = self.home.send(self.id, steps, self.deadline, &mut self.traffic).await?;
        if answers.contains(&Some(Stepped::Dropped)) {
            Err(TrieError::Dropped)
        } else {
            Ok(answers)
        }
    }

    fn learn_children(&self, label: &Span, inner: &Inner) -> Result<(), Error> {
        let children = pht::children(label, inner)?;
        let mut cache = self.home.cache().lock();
        for (child, &generation) in children.iter().zip(&inner.generations) {
            cache.learn(self.id, child, generation);
        }
        Ok(())
    }
}

/// One in so many of the entries fit one edit.
pub(super) fn sampling_stride(entries: &[(Entry, FencingToken)]) -> usize {
    let longest = entries.iter().map(|(entry, _)| entry.bytes().len()).max().unwrap_or(1);
    entries.len().div_ceil(EDIT_ENTRIES.min(EDIT_BYTES / longest))
}

/// Every `stride`th item, and the others.
fn take_sample<T>(items: Vec<T>, stride: usize) -> (Vec<T>, Vec<T>) {
    if stride == 1 {
        return (items, Vec::new());
    }
    let (mut sample, mut rest) = (Vec::new(), Vec::new());
    for (place, item) in items.into_iter().enumerate() {
        if place % stride == 0 { sample.push(item) } else { rest.push(item) }
    }
    (sample, rest)
}
