//! The rules of one trie node, apart from where it is kept.
//!
//! A leaf that overflows splits, in one step, into the prefixes that hold few enough entries. The
//! empty prefixes beside a long shared one become a single child, and an empty child needs no record.
//! So equal values and long shared prefixes make no chains.

use bytes::Bytes;
use kruh_messages::index::{Edit, FencingToken, Inner, Leaf, Split, Step, Stepped, TrieNode};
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
        (Step::Edit(edit, entries), None) => {
            edit_leaf(label, Leaf::default(), edit, entries, capacity)?
        }
        (Step::Edit(edit, entries), Some(TrieNode::Leaf(leaf))) => {
            edit_leaf(label, leaf, edit, entries, capacity)?
        }
        (Step::Freeze(parent), None) => freeze(label, Leaf::default(), parent)?,
        (Step::Freeze(parent), Some(TrieNode::Leaf(leaf))) => freeze(label, leaf, parent)?,
        (Step::Cut(cuts), None) => split(label, Leaf::default(), cuts)?,
        (Step::Cut(cuts), Some(TrieNode::Leaf(leaf))) => split(label, leaf, cuts)?,
        (Step::Read | Step::Edit(..) | Step::Freeze(_) | Step::Cut(_), node) => {
            (Stepped::Found(node), None)
        }
        (Step::Create(leaf), None) => (Stepped::Done(None), Some(checked_leaf(label, leaf)?)),
        (Step::Create(leaf), Some(TrieNode::Frozen(old, _)))
            if old.generation < leaf.generation =>
        {
            (Stepped::Done(None), Some(checked_leaf(label, leaf)?))
        }
        (Step::Seal(generation), Some(TrieNode::Splitting(split)))
            if split.inner.generation() == generation =>
        {
            (Stepped::Done(None), Some(TrieNode::Inner(split.inner)))
        }
        (Step::Merge(generation, split), Some(TrieNode::Inner(inner)))
            if inner.generation() == generation =>
        {
            if split.inner.cuts.is_empty() {
                let leaf = Leaf { generation: split.inner.generation(), entries: split.entries };
                let leaf = Some(checked_leaf(label, leaf)?);
                (Stepped::Found(leaf.clone()), leaf)
            } else {
                children(label, &split.inner)?;
                (Stepped::Done(Some(split.clone())), Some(TrieNode::Splitting(split)))
            }
        }
        (Step::Clear(generation), Some(TrieNode::Frozen(old, parent)))
            if old.generation < generation =>
        {
            (
                Stepped::Done(None),
                Some(TrieNode::Frozen(Leaf { entries: Vec::new(), ..old }, parent)),
            )
        }
        (Step::Create(_) | Step::Seal(_) | Step::Merge(..) | Step::Clear(_), _) => {
            (Stepped::Done(None), None)
        }
    })
}

fn freeze(label: &Span, leaf: Leaf, parent: Span) -> Result<(Stepped, Option<TrieNode>), Error> {
    if !parent.covers(label) || parent == *label {
        return Err(Error::invalid("a leaf of an index lies outside its parent"));
    }
    let frozen = Some(TrieNode::Frozen(leaf, parent));
    Ok((Stepped::Found(frozen.clone()), frozen))
}

fn checked_leaf(label: &Span, Leaf { generation, mut entries }: Leaf) -> Result<TrieNode, Error> {
    check_within(label, &entries)?;
    put_in_order(&mut entries);
    Ok(TrieNode::Leaf(Leaf { generation, entries }))
}

/// Of equal entries, the one with the highest token stays.
pub(super) fn put_in_order(entries: &mut Vec<(Entry, FencingToken)>) {
    entries.sort();
    entries.dedup_by(|(entry, token), (kept, kept_token)| {
        if entry == kept {
            *kept_token = *token;
        }
        entry == kept
    });
}

fn edit_leaf(
    label: &Span,
    Leaf { generation, entries: held }: Leaf,
    edit: Edit,
    entries: Vec<(Entry, FencingToken)>,
    capacity: usize,
) -> Result<(Stepped, Option<TrieNode>), Error> {
    check_within(label, &entries)?;
    let was_sparse = is_sparse(&held, capacity);
    let Some(entries) = apply(held, edit, entries) else { return Ok((Stepped::Done(None), None)) };
    if fits(&entries, capacity) {
        let has_thinned = entries.is_empty() || (!was_sparse && is_sparse(&entries, capacity));
        let answer = if has_thinned { Stepped::Sparse } else { Stepped::Done(None) };
        return Ok((answer, Some(TrieNode::Leaf(Leaf { generation, entries }))));
    }
    let cuts = cut(label, &entries, capacity);
    split(label, Leaf { generation, entries }, cuts)
}

fn split(
    label: &Span,
    Leaf { generation, entries }: Leaf,
    cuts: Vec<Bytes>,
) -> Result<(Stepped, Option<TrieNode>), Error> {
    let inner = Inner { generations: vec![generation; cuts.len() + 1], cuts };
    children(label, &inner)?;
    let split = Split { inner, entries };
    Ok((Stepped::Done(Some(split.clone())), Some(TrieNode::Splitting(split))))
}

/// The entries of a leaf after an edit, or `None` if that changes nothing.
fn apply(
    held: Vec<(Entry, FencingToken)>,
    edit: Edit,
    mut edited: Vec<(Entry, FencingToken)>,
) -> Option<Vec<(Entry, FencingToken)>> {
    edited.sort_unstable();
    let mut entries = Vec::with_capacity(held.len() + edited.len());
    let mut held = held.into_iter();
    let mut is_changed = false;
    for (entry, token) in edited {
        let up_to_entry = held.as_slice().partition_point(|(own, _)| *own <= entry);
        entries.extend(held.by_ref().take(up_to_entry));
        match (edit, entries.last_mut().filter(|(own, _)| *own == entry)) {
            (Edit::Insert, None) => entries.push((entry, token)),
            (Edit::Insert, Some((_, last))) if *last < token => *last = token,
            (Edit::Remove, Some((_, last))) if *last <= token => drop(entries.pop()),
            _ => continue,
        }
        is_changed = true;
    }
    entries.extend(held);
    is_changed.then_some(entries)
}

pub(super) fn check_within(label: &Span, entries: &LeafEntries) -> Result<(), Error> {
    if entries.iter().any(|(entry, _)| !label.contains(entry.bytes())) {
        return Err(Error::invalid("an index entry lies outside its leaf"));
    }
    Ok(())
}

fn fits(entries: &LeafEntries, capacity: usize) -> bool {
    fill(entries, capacity) <= 1.0
}

/// Two such leaves fit one that is half full.
pub(crate) fn is_sparse(entries: &LeafEntries, capacity: usize) -> bool {
    fill(entries, capacity) <= 0.25
}

/// The share of a leaf that the entries take.
pub(crate) fn fill(entries: &LeafEntries, capacity: usize) -> f64 {
    fill_by(entries.len(), bytes_of(entries), capacity)
}

/// The share of a leaf that so many entries take, with so many bytes.
pub(super) fn fill_by(entries: usize, bytes: usize, capacity: usize) -> f64 {
    (entries as f64 / capacity as f64).max(bytes as f64 / LEAF_BYTES as f64)
}

pub(super) fn bytes_of(entries: &LeafEntries) -> usize {
    entries.iter().map(|(entry, _)| entry.bytes().len()).sum()
}

/// The points at which to cut `label`, so that each piece is empty, or is a prefix that fits a
/// leaf.
pub(super) fn cut(label: &Span, mut entries: &LeafEntries, capacity: usize) -> Vec<Bytes> {
    let mut cuts = Vec::new();
    let mut pieces = Vec::new();
    let below = |entries: &LeafEntries, end: &Bytes| {
        entries.partition_point(|(entry, _)| *entry.bytes() < *end)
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

/// The labels into which an inner node divides `label`, in order.
pub(crate) fn children(
    label: &Span,
    Inner { cuts, generations }: &Inner,
) -> Result<Vec<Span>, Error> {
    let starts = [&label.start].into_iter().chain(cuts);
    let ends = cuts.iter().chain([&label.end]);
    let children: Vec<_> = starts
        .zip(ends)
        .map(|(start, end)| Span { start: start.clone(), end: end.clone() })
        .collect();
    let is_sound = children.len() > 1
        && children.len() == generations.len()
        && !children.iter().any(Span::is_empty);
    if is_sound { Ok(children) } else { Err(damaged()) }
}

pub(crate) fn damaged() -> Error {
    Error::unavailable("an index is damaged; drop it and create it again")
}
