//! Indexes as a view has them.
//!
//! A walk that meets a split or a merge half-way finishes it. A cut cannot be written to, so the walk's
//! steps are taken here, on copies of the nodes that only this view sees.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use kruh_messages::index::{IndexId, Step, Stepped, TrieNode};
use kruh_proto::{Error, RecordKey};
use kruh_sql::order::Span;
use parking_lot::Mutex;

use super::{View, spoilt};
use crate::{
    index::{TrieCache, TrieHome, decode_trie_node, take_step, trie_node_key},
    router::Traffic,
};

pub(super) struct ViewedTries {
    labels: Mutex<TrieCache>,
    changed: Mutex<BTreeMap<RecordKey, TrieNode>>,
}

impl ViewedTries {
    pub fn new(labels: TrieCache) -> Self {
        Self { labels: labels.into(), changed: Mutex::default() }
    }
}

impl TrieHome for View {
    fn cache(&self) -> &Mutex<TrieCache> {
        &self.index_nodes.labels
    }

    fn capacity(&self) -> usize {
        self.views.tries.capacity()
    }

    fn note_sparse(&self, index: IndexId, points: Vec<Bytes>) {
        self.views.tries.note_sparse(index, points);
    }

    fn send<'a>(
        &'a self,
        index: IndexId,
        steps: &'a [&(Span, Step)],
        deadline: Duration,
        traffic: &'a mut Traffic,
    ) -> BoxFuture<'a, Result<Vec<Option<Stepped>>, Error>> {
        self.take_steps(index, steps, deadline, traffic).boxed()
    }
}

impl View {
    async fn take_steps(
        &self,
        index: IndexId,
        steps: &[&(Span, Step)],
        deadline: Duration,
        traffic: &mut Traffic,
    ) -> Result<Vec<Option<Stepped>>, Error> {
        let keys: Vec<_> =
            steps.iter().map(|(label, _)| (trie_node_key(index, label), true)).collect();
        let positions: Vec<_> = keys.iter().map(|(key, _)| key.position()).collect();
        // Current nodes change under a walk, and only their keepers can take steps on them.
        if self.cut_with(&positions).is_none() {
            // A step may rest on a merge that only the copies have seen. On the real nodes it would lose entries.
            if !self.index_nodes.changed.lock().is_empty() {
                return Err(spoilt());
            }
            let answers = self.views.tries.send(index, steps, deadline, traffic).await?;
            for ((label, _), answer) in steps.iter().zip(&answers) {
                if let Some(Stepped::Found(Some(node))) = answer {
                    self.views.tries.cache().lock().observe(index, label, node);
                }
            }
            return Ok(answers);
        }
        let records = self.read_some(&keys, deadline, traffic).await?;
        let mut changed = self.index_nodes.changed.lock();
        let mut answers = Vec::new();
        for (((label, step), (key, _)), record) in steps.iter().zip(keys).zip(records) {
            let Some(record) = record else {
                answers.push(None);
                continue;
            };
            let stored = record.map(|live| decode_trie_node(&live.value)).transpose();
            let stored = stored.map_err(|_| crate::index::damaged())?;
            if let Some(node) = &stored {
                self.views.tries.cache().lock().observe(index, label, node);
            }
            let node = changed.get(&key).cloned().or(stored);
            let (answer, next) = take_step(label, node, step.clone(), self.capacity())?;
            changed.extend(next.map(|next| (key, next)));
            answers.push(Some(answer));
        }
        Ok(answers)
    }
}
