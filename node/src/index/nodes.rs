//! Trie nodes as records: sends steps to their keepers, and takes those on the nodes kept here.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use kruh_proto::{
    Content, Error, RecordKey, Write, codec,
    index::{Edit, IndexId, IndexRequest, Span, Step, Stepped},
    limits,
    peer::Request,
};
use parking_lot::Mutex;

use super::{Chart, Indexes, TrieHome, pht};
use crate::{
    replication::{Kept, Traffic},
    seam::{Failure, answer},
};

impl TrieHome for Indexes {
    fn chart(&self) -> &Mutex<Chart> {
        &self.chart
    }

    fn send<'a>(
        &'a self,
        index: IndexId,
        steps: &'a [&(Span, Step)],
        deadline: Duration,
        traffic: &'a mut Traffic,
    ) -> BoxFuture<'a, Result<Vec<Option<Stepped>>, Error>> {
        let positions: Vec<_> =
            steps.iter().map(|(label, _)| RecordKey::trie_node(index, label).position()).collect();
        let ask = move |keeper, places: &[usize]| {
            let steps = places.iter().map(|&place| steps[place].clone()).collect();
            let request = Request::Index(IndexRequest::Steps(index, steps));
            async move { answer!(self.overlay.call(&keeper, &request).await, Stepped) }
        };
        async move { self.replication.gateway.scatter(&positions, deadline, traffic, ask).await }
            .boxed()
    }
}

impl Indexes {
    pub(super) async fn take_steps(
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
    ) -> Result<(Kept, Vec<Option<Stepped>>), Failure> {
        let keys: Vec<_> =
            steps.iter().map(|(label, _)| RecordKey::trie_node(index, label)).collect();
        let _stepping = self.stepping.lock();
        let kept = self.replication.kept(&keys);
        let mut changes: Vec<BTreeMap<RecordKey, Bytes>> = vec![BTreeMap::new(); kept.shards.len()];
        let (mut answers, mut bytes) = (Vec::new(), 0);
        for (((label, step), key), &place) in steps.into_iter().zip(keys).zip(&kept.places) {
            if bytes >= limits::BATCH_BYTES {
                break;
            }
            let Some(place) = place else {
                answers.push(None);
                continue;
            };
            let (keeper, latest) = &kept.shards[place];
            // Its nodes are being deleted or may be lost, and a missing one passes for an empty leaf.
            if index < self.first_revision() || self.ward(keeper)?.registration().has_dropped(index)
            {
                answers.push(Some(Stepped::Dropped));
                continue;
            }
            if matches!(step, Step::Edit(Edit::Insert, _)) {
                self.replication.check_room(keeper.shard())?;
            }
            let stored = changes[place]
                .get(&key)
                .cloned()
                .map_or_else(|| latest.value(&key), |own| Ok(Some(own)))?;
            let node =
                stored.as_deref().map(codec::decode).transpose().map_err(|_| pht::damaged())?;
            let (answer, next) =
                pht::take_step(&label, node, step, self.replication.tuning.leaf_entries)?;
            let next = next.as_ref().map(codec::encode);
            bytes += next.as_ref().or(stored.as_ref()).map_or(0, Bytes::len);
            if let Some(next) = next {
                Content::Value(next.clone()).check_size()?;
                changes[place].insert(key, next);
            }
            answers.push(Some(answer));
        }
        for ((keeper, _), changes) in kept.shards.iter().zip(changes) {
            let write = |(key, node)| Write::new(key, Content::Value(node));
            // Whether they were chosen shows when the term is confirmed.
            drop(keeper.issue(changes.into_iter().map(write).collect()));
        }
        Ok((kept, answers))
    }
}
