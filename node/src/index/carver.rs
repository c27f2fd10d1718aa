//! Cuts a trie into the leaves that a build is going to fill, before they have entries to move.
//!
//! A node's rows are a random sample of the table, since rows are placed by their hashes. So each node can tell from
//! its own entries where all the nodes' entries will crowd. A wrong guess costs only a split or a merge.

use bytes::Bytes;
use kruh_messages::index::{FencingToken, Step};
use kruh_proto::limits;
use kruh_sql::order::{Entry, Span};

use super::{
    pht,
    trie::{MAX_LABELS, Trie, TrieError, sampling_stride},
};

/// With fewer entries than this for each leaf, chance would decide where the cuts fall.
const MIN_SAMPLE_A_LEAF: usize = 16;
/// A leaf is cut if it would overflow so many times. Any less, and each node would cut the others' leaves again.
const CROWDED_FILL: usize = 2;

type Entries = [(Entry, FencingToken)];

/// `entries` are distinct and in order, and come from this `share` of the ring.
pub(super) async fn carve(
    mut trie: Trie<'_>,
    entries: &Entries,
    share: f64,
) -> Result<(), TrieError> {
    let capacity = trie.capacity();
    // How many of these entries stand for a full leaf.
    let own_capacity = ((capacity as f64 * share) as usize).max(MIN_SAMPLE_A_LEAF.min(capacity));
    let is_crowded = |stretch: &Entries| stretch.len() > CROWDED_FILL * own_capacity;
    let mut stretches = vec![entries];
    loop {
        let mut steps = Vec::new();
        let mut groups = Vec::new();
        let mut bytes = 0;
        while steps.len() < MAX_LABELS
            && bytes < limits::BATCH_BYTES
            && let Some(stretch) = stretches.pop()
        {
            if !is_crowded(stretch) {
                continue;
            }
            let (label, start) = trie.last_group(stretch);
            let (rest, group) = stretch.split_at(start);
            stretches.push(rest);
            if is_crowded(group) {
                let cuts = cuts_for(&label, group, capacity, own_capacity);
                bytes += label.size() + cuts.iter().map(|cut| cut.len()).sum::<usize>();
                steps.push((label, Step::Cut(cuts)));
                groups.push(group);
            }
        }
        let Some([(first, _), ..]) = groups.first() else { return Ok(()) };
        trie.visit(first.bytes(), &steps).await?;
        stretches.extend(groups);
    }
}

/// A large group is cut in several rounds, so that no inner node has very many children.
fn cuts_for(label: &Span, group: &Entries, capacity: usize, own_capacity: usize) -> Vec<Bytes> {
    match sampling_stride(group) {
        1 => pht::cut(label, group, own_capacity),
        stride => {
            let sample = Vec::from_iter(group.iter().step_by(stride).cloned());
            pht::cut(label, &sample, capacity.min(sample.len() / 2))
        }
    }
}
