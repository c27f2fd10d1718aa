//! Takes steps on the trie nodes that this node keeps.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use kruh_messages::{
    Write,
    index::{Edit, IndexId, Step, Stepped, TrieNode},
};
use kruh_proto::{Content, RecordKey, limits};
use kruh_sql::order::Span;
use parking_lot::Mutex;

use super::{catalog::first_revision, forms::trie_node_key, pht, shard::IndexedShards};
use crate::{
    peers::Peers,
    platform::Failure,
    replication::{KeptRecords, Replicas},
    storage::Stored,
};

pub(crate) struct TrieStore {
    peers: Arc<Peers>,
    replicas: Arc<Replicas>,
    shards: Arc<IndexedShards>,
    leaf_entries: usize,
    /// This lock is held from reading trie nodes until their new states are stamped.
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
        let (mut kept, answers) = self.stamp_steps(index, steps)?;
        kept.confirm().await;
        Ok(kept.places.iter().zip(answers).map(|(place, answer)| place.and(answer)).collect())
    }

    fn stamp_steps(
        &self,
        index: IndexId,
        steps: Vec<(Span, Step)>,
    ) -> Result<(KeptRecords, Vec<Option<Stepped>>), Failure> {
        let keys: Vec<_> = steps.iter().map(|(label, _)| trie_node_key(index, label)).collect();
        let _stepping = self.stepping.lock();
        let kept = self.replicas.latest(&keys);
        let mut changes: Vec<BTreeMap<RecordKey, Bytes>> = vec![BTreeMap::new(); kept.shards.len()];
        let mut answers = Vec::new();
        let mut bytes = 0;
        for (((label, step), key), &place) in steps.into_iter().zip(keys).zip(&kept.places) {
            if bytes >= limits::BATCH_BYTES {
                break;
            }
            let Some(place) = place else {
                answers.push(None);
                continue;
            };
            let (keeper, latest) = &kept.shards[place];
            // The nodes of a dropped index are being deleted, and those from before a recovery may
            // be lost. A missing node would pass for an empty leaf.
            if index < first_revision(&self.peers)
                || self.shards.of(keeper)?.registration().has_dropped(index)
            {
                answers.push(Some(Stepped::Dropped));
                continue;
            }
            if matches!(step, Step::Edit(Edit::Insert, _)) {
                keeper.check_room()?;
            }
            let stored = match changes[place].get(&key) {
                Some(changed) => Some(changed.clone()),
                None => latest.value(&key)?,
            };
            let node = match &stored {
                Some(stored) => Some(TrieNode::from_stored(stored).map_err(|_| pht::damaged())?),
                None => None,
            };
            let (answer, next) = pht::take_step(&label, node, step, self.leaf_entries)?;
            let next = next.as_ref().map(TrieNode::to_stored);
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
            drop(keeper.issue(changes.into_iter().map(write).collect()));
        }
        Ok((kept, answers))
    }
}
