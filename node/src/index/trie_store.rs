//! Takes steps on the trie nodes that this node keeps.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use kruh_messages::{
    Refusal, Write,
    index::{Edit, IndexId, Step, Stepped},
};
use kruh_proto::{Content, Error, RecordKey, limits};
use kruh_sql::order::Span;
use parking_lot::Mutex;

use super::{
    catalog::first_revision,
    forms::{decode_trie_node, encode_trie_node, trie_node_key, with_run},
    pht,
    shard::IndexedShards,
};
use crate::{
    peers::Peers,
    platform::Failure,
    replication::{KeptRecords, Replicas, Versions},
    storage::Snapshot,
};

pub(crate) struct TrieStore {
    peers: Arc<Peers>,
    replicas: Arc<Replicas>,
    shards: Arc<IndexedShards>,
    leaf_entries: usize,
    /// This lock is held from the look at the nodes' latest states until their new ones are stamped.
    stepping: Mutex<()>,
}

impl TrieStore {
    pub fn new(
        peers: Arc<Peers>,
        replicas: Arc<Replicas>,
        shards: Arc<IndexedShards>,
        leaf_entries: usize,
    ) -> Self {
        Self { peers, replicas, shards, leaf_entries, stepping: Mutex::default() }
    }

    /// Answers as many of the first steps as fit a batch. An answer is `None` where this node is
    /// not the keeper, or cannot confirm that it is.
    pub async fn take_steps(
        &self,
        index: IndexId,
        mut steps: Vec<(Span, Step)>,
    ) -> Result<Vec<Option<Stepped>>, Failure> {
        steps.truncate(limits::KEYS_IN_REQUEST);
        let keys: Vec<_> = steps.iter().map(|(label, _)| trie_node_key(index, label)).collect();
        let mut kept = self.replicas.pin(&keys);
        // The pins were taken together, so they have the same snapshot.
        let Some((_, pin)) = kept.shards.first() else { return Ok(vec![None; steps.len()]) };
        let stored = self
            .replicas
            .read_stored(&pin.snapshot, move |snapshot| read_nodes(snapshot, &keys))
            .await?;
        let answers = self.stamp_steps(index, steps, stored, &kept)?;
        kept.confirm().await;
        Ok(kept.places.iter().zip(answers).map(|(place, answer)| place.and(answer)).collect())
    }

    fn stamp_steps(
        &self,
        index: IndexId,
        steps: Vec<(Span, Step)>,
        stored: Vec<(RecordKey, Option<Bytes>)>,
        kept: &KeptRecords,
    ) -> Result<Vec<Option<Stepped>>, Failure> {
        let _stepping = self.stepping.lock();
        let mut changes: Vec<BTreeMap<RecordKey, Bytes>> = vec![BTreeMap::new(); kept.shards.len()];
        let mut answers = Vec::new();
        let mut bytes = 0;
        for (((label, step), (key, stored)), &place) in
            steps.into_iter().zip(stored).zip(&kept.places)
        {
            if bytes >= limits::BATCH_BYTES {
                break;
            }
            let Some(place) = place else {
                answers.push(None);
                continue;
            };
            let (keeper, pin) = &kept.shards[place];
            // The nodes of a dropped index are being deleted, and those from before a recovery may
            // be lost. A missing node would pass for an empty leaf.
            if index < first_revision(&self.peers)
                || self.shards.of(keeper)?.registration().has_dropped(index)
            {
                answers.push(Some(Stepped::Dropped));
                continue;
            }
            if matches!(step, Step::Edit(Edit::Insert, _) | Step::Cut(_)) {
                match keeper.check_room(0) {
                    Err(Failure::Refused(Refusal::NotKeeper(_))) => {
                        answers.push(None);
                        continue;
                    }
                    checked => checked?,
                }
            }
            let stored = match changes[place].get(&key) {
                Some(changed) => Some(changed.clone()),
                None => pin.written(&key).map_or(stored, |record| record.content.value().cloned()),
            };
            let (answer, next) = self.take_step(&label, stored.as_deref(), step)?;
            bytes += next.as_ref().or(stored.as_ref()).map_or(0, Bytes::len);
            if let Some(next) = next {
                Content::Value(next.clone()).check_size()?;
                changes[place].insert(key, next);
            }
            answers.push(Some(answer));
        }
        for ((keeper, _), changes) in kept.shards.iter().zip(changes) {
            let write = |(key, node)| Write::new(key, Content::Value(node));
            // The outcomes are not needed, since the term is confirmed only once these writes are
            // chosen.
            drop(keeper.issue(changes.into_iter().map(write).collect(), &Versions::default()));
        }
        Ok(answers)
    }

    /// The answer to `step`, and the node's next stored form if that differs.
    fn take_step(
        &self,
        label: &Span,
        stored: Option<&[u8]>,
        step: Step,
    ) -> Result<(Stepped, Option<Bytes>), Error> {
        if let (Step::Edit(Edit::Insert, entries), Some(stored)) = (&step, stored)
            && let Some(next) = with_run(stored, entries, self.leaf_entries)
        {
            pht::check_within(label, entries)?;
            return Ok((Stepped::Done(None), Some(next)));
        }
        let node = stored.map(decode_trie_node).transpose().map_err(|_| pht::damaged())?;
        let (answer, next) = pht::take_step(label, node, step, self.leaf_entries)?;
        Ok((answer, next.as_ref().map(encode_trie_node)))
    }
}

/// As many of the first nodes as fit a batch.
fn read_nodes(
    snapshot: &Snapshot,
    keys: &[RecordKey],
) -> io::Result<Vec<(RecordKey, Option<Bytes>)>> {
    let mut nodes = Vec::new();
    let mut bytes = 0;
    for key in keys {
        if bytes >= limits::BATCH_BYTES {
            break;
        }
        let node = snapshot.live(key)?.map(|live| live.value);
        bytes += node.as_ref().map_or(0, Bytes::len);
        nodes.push((key.clone(), node));
    }
    Ok(nodes)
}
