//! The rules of one trie node, apart from where it is kept.
//!
//! A leaf that overflows splits, in one step, into the prefixes that hold few enough entries. The
//! empty prefixes beside a long shared one become a single child, and an empty child has no record.
//! So equal values and long shared prefixes make no chains.

use std::collections::BTreeMap;

use bytes::Bytes;
use kruh_messages::index::{Edit, FencingToken, Split, Step, Stepped, TrieNode};
use kruh_proto::Error;
use kruh_sql::order::{Entry, Span};

/// A leaf of long entries splits before it has as many as its capacity.
const LEAF_BYTES: usize = 16 << 10;

type LeafEntries = [(Entry, FencingToken)];

/// The answer to `step`, and the node's next state if that differs.
pub fn take_step(
    label: &Span,
    node: Option<TrieNode>,
    step: Step,
    capacity: usize,
) -> Result<(Stepped, Option<TrieNode>), Error> {
    Ok(match (step, node) {
        (Step::Edit(edit, entries), None) => edit_leaf(label, Vec::new(), edit, entries, capacity)?,
        (Step::Edit(edit, entries), Some(TrieNode::Leaf(held))) => {
            edit_leaf(label, held, edit, entries, capacity)?
        }
        (Step::Read | Step::Edit(..), node) => (Stepped::Found(node), None),
        (Step::Create(entries), None) => {
            check_within(label, &entries)?;
            let entries: BTreeMap<_, _> = entries.into_iter().collect();
            (Stepped::Done(None), Some(TrieNode::Leaf(entries.into_iter().collect())))
        }
        (Step::Seal, Some(TrieNode::Splitting(split))) => {
            (Stepped::Done(None), Some(TrieNode::Inner(split.cuts)))
        }
        (Step::Create(_) | Step::Seal, _) => (Stepped::Done(None), None),
    })
}

fn edit_leaf(
    label: &Span,
    held: Vec<(Entry, FencingToken)>,
    edit: Edit,
    entries: Vec<(Entry, FencingToken)>,
    capacity: usize,
) -> Result<(Stepped, Option<TrieNode>), Error> {
    check_within(label, &entries)?;
    let mut held: BTreeMap<_, _> = held.into_iter().collect();
    let mut is_changed = false;
    for (entry, token) in entries {
        match (edit, held.get(&entry).copied()) {
            (Edit::Insert, last) if last < Some(token) => {
                held.insert(entry, token);
            }
            (Edit::Remove, Some(last)) if last <= token => {
                held.remove(&entry);
            }
            _ => continue,
        }
        is_changed = true;
    }
    if !is_changed {
        return Ok((Stepped::Done(None), None));
    }
    let entries: Vec<_> = held.into_iter().collect();
    if fits(&entries, capacity) {
        return Ok((Stepped::Done(None), Some(TrieNode::Leaf(entries))));
    }
    let split = Split { cuts: cut(label, &entries, capacity), entries };
    Ok((Stepped::Done(Some(split.clone())), Some(TrieNode::Splitting(split))))
}

fn check_within(label: &Span, entries: &LeafEntries) -> Result<(), Error> {
    if entries.iter().any(|(entry, _)| !label.contains(entry.bytes())) {
        return Err(Error::invalid("an index entry lies outside its leaf"));
    }
    Ok(())
}

fn fits(entries: &LeafEntries, capacity: usize) -> bool {
    let bytes = || entries.iter().map(|(entry, _)| entry.bytes().len()).sum::<usize>();
    entries.len() <= capacity && bytes() <= LEAF_BYTES
}

/// The points at which to cut `label`, so that each piece is empty, or is a prefix that fits a
/// leaf.
fn cut(label: &Span, mut entries: &LeafEntries, capacity: usize) -> Vec<Bytes> {
    let mut cuts = Vec::new();
    let mut pieces = Vec::new();
    let below = |entries: &LeafEntries, end: &Bytes| {
        entries.partition_point(|(entry, _)| entry.bytes() < end)
    };
    // A label that stood for several empty prefixes first falls apart into those. Otherwise keys
    // that only grow would always split the last child, and make one long chain.
    while let Some((first, _)) = entries.first() {
        let prefix = Span::prefix(first.bytes(), depth_within(label, first.bytes()));
        let (piece, rest) = entries.split_at(below(entries, &prefix.end).max(1));
        entries = rest;
        cuts.extend([prefix.start, prefix.end]);
        pieces.push(piece);
    }
    while let Some(piece) = pieces.pop() {
        if let [(first, _), .., (last, _)] = piece
            && !fits(piece, capacity)
        {
            let shared = shared_bits(first.bytes(), last.bytes());
            let [zero, one] = [first, last].map(|entry| Span::prefix(entry.bytes(), shared + 1));
            let (lower, upper) = piece.split_at(below(piece, &one.start).clamp(1, piece.len() - 1));
            cuts.extend([zero.start, one.start, one.end]);
            pieces.extend([lower, upper]);
        }
    }
    cuts.retain(|cut| label.start < *cut && *cut < label.end);
    cuts.sort();
    cuts.dedup();
    cuts
}

/// The length of the shortest prefix of `point` that lies wholly within `label`.
pub(crate) fn depth_within(label: &Span, point: &[u8]) -> usize {
    let padding = label.start.last().map_or(0, |last| last.trailing_zeros() as usize);
    let from_start = (shared_bits(point, &label.start) + 1).min(8 * label.start.len() - padding);
    from_start.max(shared_bits(point, &label.end) + 1)
}

/// The number of leading bits that the two share. The shorter one counts as padded with zeros.
fn shared_bits(left: &[u8], right: &[u8]) -> usize {
    let length = left.len().max(right.len());
    let difference = |byte| left.get(byte).unwrap_or(&0) ^ right.get(byte).unwrap_or(&0);
    match (0..length).find(|&byte| difference(byte) != 0) {
        Some(byte) => 8 * byte + difference(byte).leading_zeros() as usize,
        None => 8 * length,
    }
}

/// The labels into which `cuts` divide `label`, in order.
pub(crate) fn children(label: &Span, cuts: &[Bytes]) -> Result<Vec<Span>, Error> {
    let starts = [&label.start].into_iter().chain(cuts);
    let ends = cuts.iter().chain([&label.end]);
    let children: Vec<_> = starts
        .zip(ends)
        .map(|(start, end)| Span { start: start.clone(), end: end.clone() })
        .collect();
    let is_sound = children.len() > 1 && !children.iter().any(Span::is_empty);
    if is_sound { Ok(children) } else { Err(damaged()) }
}

pub(crate) fn damaged() -> Error {
    Error::unavailable("an index is damaged; drop it and create it again")
}

#[cfg(test)]
mod tests {
    use kruh_proto::{Epoch, Key, Scalar};

    use super::*;

    const CAPACITY: usize = 64;

    /// A whole trie, in which each split is finished at once.
    #[derive(Default)]
    struct Local(BTreeMap<Span, TrieNode>);

    impl Local {
        fn step(&mut self, label: &Span, step: Step) -> Stepped {
            let (answer, next) =
                take_step(label, self.0.get(label).cloned(), step, CAPACITY).unwrap();
            self.0.extend(next.map(|next| (label.clone(), next)));
            answer
        }

        /// Returns how many nodes lie above the leaf.
        fn edit(&mut self, edit: Edit, counter: u64, entry: &Entry) -> usize {
            let mut label = Span::all();
            let mut depth = 0;
            loop {
                let token = FencingToken::new(Epoch::default(), counter);
                match self.step(&label, Step::Edit(edit, vec![(entry.clone(), token)])) {
                    Stepped::Found(Some(TrieNode::Inner(cuts))) => {
                        let mut children = children(&label, &cuts).unwrap().into_iter();
                        label = children.find(|child| child.contains(entry.bytes())).unwrap();
                        depth += 1;
                    }
                    Stepped::Done(Some(Split { entries, cuts })) => {
                        for child in children(&label, &cuts).unwrap() {
                            let mut own = entries.clone();
                            own.retain(|(entry, _)| child.contains(entry.bytes()));
                            assert!(fits(&own, CAPACITY));
                            if let Some((first, _)) = own.first() {
                                let depth = depth_within(&child, first.bytes());
                                assert_eq!(child, Span::prefix(first.bytes(), depth));
                                self.step(&child, Step::Create(own));
                            }
                        }
                        self.step(&label, Step::Seal);
                        return depth;
                    }
                    _ => return depth,
                }
            }
        }

        fn entries(&self) -> Vec<Entry> {
            let leaves = self.0.values().flat_map(|node| match node {
                TrieNode::Leaf(entries) => &entries[..],
                _ => &[],
            });
            leaves.map(|(entry, _)| entry.clone()).collect()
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
            let entry = |number| {
                Entry::new(&shape(number), &Key::new(format!("key{number:05}").as_bytes()).unwrap())
            };
            let mut trie = Local::default();
            let mut entries: Vec<_> = (0..4000).map(entry).collect();
            let depth = entries.iter().map(|entry| trie.edit(Edit::Insert, 1, entry)).max();
            assert!(
                depth < Some(20) && trie.0.len() < 400,
                "{depth:?} deep, {} nodes",
                trie.0.len()
            );
            entries.sort();
            assert_eq!(trie.entries(), entries);
        }
    }

    #[test]
    fn a_late_removal_spares_an_entry_that_was_inserted_again() {
        let mut trie = Local::default();
        let entry = Entry::new(&Scalar::Null, &Key::new(b"k").unwrap());
        for (edit, counter) in [(Edit::Insert, 3), (Edit::Insert, 1), (Edit::Remove, 2)] {
            trie.edit(edit, counter, &entry);
        }
        assert_eq!(trie.entries(), std::slice::from_ref(&entry));
        trie.edit(Edit::Remove, 3, &entry);
        assert_eq!(trie.entries(), []);
    }
}
