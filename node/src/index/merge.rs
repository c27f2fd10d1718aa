//! Merges neighbouring leaves that have few entries, so that a walk does not have to pass them all.
//!
//! The leaves are frozen first, which fixes their entries. Their parent then decides the merge in one
//! step, provided that its children are still those that were read before the freezing. From there on it
//! is a split, whose children are made by whoever meets it. A merged leaf stays frozen for good, so a
//! node that still has its label in the cache is sent back to the parent.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use bytes::Bytes;
use kruh_messages::index::{Inner, Leaf, Split, Step, Stepped, TrieNode};
use kruh_sql::order::Span;

use super::{
    pht,
    trie::{Trie, TrieError},
};

/// A merged leaf is at most this full, so that it does not split again soon.
const MAX_FILL: f64 = 0.5;
/// The entries that one merge moves must fit the parent's record. They fill at most so many leaves.
const MAX_MOVED_LEAVES: f64 = 64.0;

pub(crate) struct Merger<'t, 'a> {
    trie: &'t mut Trie<'a>,
}

/// An inner node on the way to some points.
struct Parent {
    label: Span,
    inner: Inner,
    children: Vec<Span>,
    /// The places of the children to look at.
    wanted: Vec<usize>,
}

/// The leaves among a parent's children, by their places.
type Leaves = BTreeMap<usize, Child>;

struct Child {
    leaf: Leaf,
    is_frozen: bool,
}

impl<'t, 'a> Merger<'t, 'a> {
    pub fn new(trie: &'t mut Trie<'a>) -> Self {
        Self { trie }
    }

    /// Merges the leaves at `points` with their neighbours, where they fit together. It works from the
    /// leaves up, since a parent that has become a leaf may be merged in its turn.
    pub async fn merge(mut self, mut points: Vec<Bytes>) -> Result<(), TrieError> {
        points.sort();
        let (levels, _) = self.descend(vec![Span::all()], &points).await?;
        for parents in levels.into_iter().rev() {
            self.merge_children(&parents).await?;
        }
        Ok(())
    }

    /// Finishes the merges that froze these leaves, each of which comes with the parent that it names.
    /// A request waits for this, and the root can be dozens of levels up, so it starts at those parents.
    pub async fn thaw(mut self, leaves: BTreeMap<Span, Span>) -> Result<(), TrieError> {
        let points: Vec<_> = leaves.keys().map(|leaf| leaf.start.clone()).collect();
        let named: BTreeSet<_> = leaves.into_values().collect();
        let is_topmost =
            |label: &&Span| !named.iter().any(|other| other != *label && other.covers(label));
        let tops: Vec<_> = named.iter().filter(is_topmost).cloned().collect();
        let (mut levels, mut frozen) = self.descend(tops.clone(), &points).await?;
        // A merge that had stalled may have named a parent that is itself merged away.
        if tops.iter().any(|top| frozen.contains(top)) {
            (levels, frozen) = self.descend(vec![Span::all()], &points).await?;
        }
        for mut parents in levels.into_iter().rev() {
            parents.retain(|parent| {
                parent.wanted.iter().any(|&place| frozen.contains(&parent.children[place]))
            });
            self.merge_children(&parents).await?;
        }
        Ok(())
    }

    /// The inner nodes from `labels` down to `points`, level by level, and the frozen leaves at those points.
    async fn descend(
        &mut self,
        mut labels: Vec<Span>,
        points: &[Bytes],
    ) -> Result<(Vec<Vec<Parent>>, BTreeSet<Span>), TrieError> {
        let mut levels = Vec::new();
        let mut frozen = BTreeSet::new();
        while !labels.is_empty() {
            let reads: Vec<_> = labels.drain(..).map(|label| (label, Step::Read)).collect();
            let answers = self.trie.take_all(&reads).await?;
            let mut parents = Vec::new();
            for ((label, _), answer) in reads.into_iter().zip(answers) {
                let inner = match answer {
                    // That split has been finished by now.
                    Some(Stepped::Found(Some(
                        TrieNode::Inner(inner) | TrieNode::Splitting(Split { inner, .. }),
                    ))) => inner,
                    Some(Stepped::Found(Some(TrieNode::Frozen(..)))) => {
                        frozen.insert(label);
                        continue;
                    }
                    _ => continue,
                };
                let children = pht::children(&label, &inner)?;
                let has_point = |child: &Span| {
                    points
                        .get(points.partition_point(|point| *point < child.start))
                        .is_some_and(|point| *point < child.end)
                };
                let mut wanted = Vec::new();
                for (place, child) in
                    children.iter().enumerate().filter(|(_, child)| has_point(child))
                {
                    labels.push(child.clone());
                    wanted.extend(place.saturating_sub(1)..children.len().min(place + 2));
                }
                wanted.sort_unstable();
                wanted.dedup();
                parents.push(Parent { label, inner, children, wanted });
            }
            levels.push(parents);
        }
        Ok((levels, frozen))
    }

    async fn merge_children(&mut self, parents: &[Parent]) -> Result<(), TrieError> {
        let wanted = parents.iter().map(|parent| parent.wanted.clone()).collect();
        let read = self.step_on_children(parents, wanted, |_| Step::Read).await?;
        let chosen =
            read.iter().map(|leaves| self.groups(leaves).into_iter().flatten().collect()).collect();
        let frozen =
            self.step_on_children(parents, chosen, |parent| Step::Freeze(parent.clone())).await?;
        let mut merges = Vec::new();
        let mut clearings = Vec::new();
        for (parent, leaves) in parents.iter().zip(frozen).filter(|(_, leaves)| !leaves.is_empty())
        {
            // The leaves may have gained entries, or have split, since they were read.
            let groups = self.groups(&leaves);
            let split = parent.with_merged(&groups, &leaves);
            let with_entries =
                groups.into_iter().flatten().filter(|place| !leaves[place].leaf.entries.is_empty());
            let clear = |place: usize| {
                (parent.children[place].clone(), Step::Clear(split.inner.generation()))
            };
            clearings.push(with_entries.map(clear).collect::<Vec<_>>());
            merges.push((parent.label.clone(), Step::Merge(parent.inner.generation(), split)));
        }
        let answers = self.trie.take_all(&merges).await?;
        // The old leaves stay, but need not keep copies of values that may be deleted later.
        let taken = answers
            .iter()
            .zip(clearings)
            .filter(|(answer, _)| **answer != Some(Stepped::Done(None)));
        let clearings: Vec<_> = taken.flat_map(|(_, steps)| steps).collect();
        self.trie.take_all(&clearings).await.map(drop)
    }

    /// Takes a step, which may name the parent, at these places among each parent's children.
    async fn step_on_children(
        &mut self,
        parents: &[Parent],
        places: Vec<Vec<usize>>,
        step: fn(&Span) -> Step,
    ) -> Result<Vec<Leaves>, TrieError> {
        let mut steps = Vec::new();
        for (parent, places) in parents.iter().zip(&places) {
            steps.extend(
                places.iter().map(|&place| (parent.children[place].clone(), step(&parent.label))),
            );
        }
        let mut answers = self.trie.take_all(&steps).await?.into_iter();
        let mut found = Vec::new();
        for places in places {
            let mut leaves = Leaves::new();
            for (place, answer) in places.into_iter().zip(&mut answers) {
                let (leaf, is_frozen) = match answer {
                    Some(Stepped::Found(None)) => (Leaf::default(), false),
                    Some(Stepped::Found(Some(TrieNode::Leaf(leaf)))) => (leaf, false),
                    Some(Stepped::Found(Some(TrieNode::Frozen(leaf, _)))) => (leaf, true),
                    _ => continue,
                };
                leaves.insert(place, Child { leaf, is_frozen });
            }
            found.push(leaves);
        }
        Ok(found)
    }

    /// The runs of neighbours that each become one leaf. A frozen leaf is in one even if it stays alone.
    fn groups(&self, leaves: &Leaves) -> Vec<Range<usize>> {
        let mut groups: Vec<(Range<usize>, f64)> = Vec::new();
        for (&place, child) in leaves {
            let fill = pht::fill(&child.leaf.entries, self.trie.capacity());
            match groups.last_mut() {
                Some((group, sum)) if group.end == place && *sum + fill <= MAX_FILL => {
                    group.end += 1;
                    *sum += fill;
                }
                _ => groups.push((place..place + 1, fill)),
            }
        }
        groups.retain(|(group, _)| group.len() > 1 || leaves[&group.start].is_frozen);
        let mut moved = 0.0;
        let fitting = groups.into_iter().take_while(|(_, fill)| {
            moved += fill;
            moved <= MAX_MOVED_LEAVES
        });
        fitting.map(|(group, _)| group).collect()
    }
}

impl Parent {
    /// What this node becomes when each of `groups`, which are frozen, is one child.
    fn with_merged(&self, groups: &[Range<usize>], leaves: &Leaves) -> Split {
        let highest = leaves
            .values()
            .map(|child| child.leaf.generation)
            .fold(self.inner.generation(), u64::max);
        let mut inner = self.inner.clone();
        for group in groups.iter().rev() {
            inner.cuts.drain(group.start..group.end - 1);
            inner.generations.splice(group.clone(), [highest.saturating_add(1)]);
        }
        let places = groups.iter().flat_map(Range::clone);
        Split {
            entries: places.flat_map(|place| leaves[&place].leaf.entries.clone()).collect(),
            inner,
        }
    }
}
