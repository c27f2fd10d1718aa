//! The tries of a cluster, as one node reads and edits them.
//!
//! The edits of a large batch of writes, which comes shard by shard, travel together. So each leaf
//! and each of the trie's shards is written once for all of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use kruh_messages::{
    List,
    index::{Edit, FencingToken, IndexId, Step, Stepped, TrieSteps},
};
use kruh_proto::Error;
use kruh_sql::order::{Entry, Span};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    entries::Entries,
    forms::trie_node_key,
    merge::Merger,
    trie::{MAX_LABELS, Trie, TrieError, TrieHome},
    trie_cache::TrieCache,
};
use crate::{
    background::Job,
    peers::Peers,
    platform::Env,
    router::{Router, Traffic},
    sync::Signal,
};

/// Fewer edits go alone and at once, so a single write neither waits nor shares another's failure.
const MIN_BATCHED_EDITS: usize = 4;

const BATCH_DELAY: Duration = Duration::from_millis(4);

/// Sparse leaves gather for this long, so that a mass delete has thinned their neighbours too.
const MERGE_DELAY: Duration = Duration::from_secs(1);
const MERGE_TIMEOUT: Duration = Duration::from_secs(30);
/// More points are left for walks to report.
const MAX_SPARSE_POINTS: usize = 1 << 16;

/// Edits of one kind to one index that are about to leave.
#[derive(Default)]
struct Batch {
    entries: Vec<(Entry, FencingToken)>,
    deadline: Duration,
    waiting: Vec<oneshot::Sender<Result<(), Error>>>,
}

pub(crate) struct Tries {
    env: Env,
    peers: Arc<Peers>,
    router: Arc<Router>,
    leaf_entries: usize,
    cache: Mutex<TrieCache>,
    batches: Mutex<BTreeMap<(IndexId, Edit), Batch>>,
    /// The points at which leaves have few entries.
    sparse: Mutex<BTreeSet<(IndexId, Bytes)>>,
    has_sparse: Signal,
}

impl Tries {
    pub fn new(env: Env, peers: Arc<Peers>, router: Arc<Router>, leaf_entries: usize) -> Self {
        Self {
            env,
            peers,
            router,
            leaf_entries,
            cache: Mutex::default(),
            batches: Mutex::default(),
            sparse: Mutex::default(),
            has_sparse: Signal::default(),
        }
    }

    pub async fn edit(
        self: &Arc<Self>,
        edit: Edit,
        token: FencingToken,
        entries: Entries,
        deadline: Duration,
    ) -> Result<(), Error> {
        let mut by_index = BTreeMap::<_, Vec<_>>::new();
        for (index, entry) in entries {
            by_index.entry(index).or_default().push((entry, token));
        }
        let edits: Vec<_> = by_index
            .into_iter()
            .map(|(index, entries)| self.edit_one(index, edit, entries, deadline))
            .collect();
        try_join_all(edits).await.map(drop)
    }

    /// Merges the leaves that have been found sparse. A merge that fails is left for walks to report.
    pub async fn keep_merging(self: Arc<Self>, job: Job) {
        loop {
            self.has_sparse.until(|| !self.sparse.lock().is_empty()).await;
            self.env.sleep(MERGE_DELAY).await;
            let sparse = Vec::from_iter(std::mem::take(&mut *self.sparse.lock()));
            for of_index in sparse.chunk_by(|(index, _), (next, _)| index == next) {
                for batch in of_index.chunks(MAX_LABELS) {
                    let mut trie = Trie::new(&*self, batch[0].0, self.env.after(MERGE_TIMEOUT));
                    let points = batch.iter().map(|(_, point)| point.clone()).collect();
                    match Merger::new(&mut trie).merge(points).await {
                        Ok(()) | Err(TrieError::Dropped) => job.succeed(),
                        Err(TrieError::Failed(error)) => job.record::<()>(&Err(error.into())),
                    }
                }
            }
        }
    }

    async fn edit_one(
        self: &Arc<Self>,
        index: IndexId,
        edit: Edit,
        entries: Vec<(Entry, FencingToken)>,
        deadline: Duration,
    ) -> Result<(), Error> {
        if entries.len() < MIN_BATCHED_EDITS {
            return Trie::new(&**self, index, deadline).edit(edit, entries, |_| {}).await;
        }
        let (waiter, outcome) = oneshot::channel();
        {
            let mut batches = self.batches.lock();
            if !batches.contains_key(&(index, edit)) {
                self.env.spawn(self.clone().send_batch(index, edit));
            }
            let batch = batches.entry((index, edit)).or_default();
            batch.entries.extend(entries);
            batch.deadline = batch.deadline.max(deadline);
            batch.waiting.push(waiter);
        }
        let outcome = self.env.before(deadline, outcome).await.and_then(Result::ok);
        outcome.unwrap_or_else(|| Err(Error::unavailable("its leaves did not all answer in time")))
    }

    async fn send_batch(self: Arc<Self>, index: IndexId, edit: Edit) {
        self.env.sleep(BATCH_DELAY).await;
        let Batch { mut entries, deadline, waiting } =
            self.batches.lock().remove(&(index, edit)).unwrap_or_default();
        entries.sort();
        let outcome = Trie::new(&*self, index, deadline).edit(edit, entries, |_| {}).await;
        for waiter in waiting {
            let _ = waiter.send(outcome.clone());
        }
    }
}

impl TrieHome for Tries {
    fn cache(&self) -> &Mutex<TrieCache> {
        &self.cache
    }

    fn capacity(&self) -> usize {
        self.leaf_entries
    }

    fn note_sparse(&self, index: IndexId, points: Vec<Bytes>) {
        let mut sparse = self.sparse.lock();
        let room = MAX_SPARSE_POINTS.saturating_sub(sparse.len());
        sparse.extend(points.into_iter().take(room).map(|point| (index, point)));
        self.has_sparse.notify();
    }

    fn send<'a>(
        &'a self,
        index: IndexId,
        steps: &'a [&(Span, Step)],
        deadline: Duration,
        traffic: &'a mut Traffic,
    ) -> BoxFuture<'a, Result<Vec<Option<Stepped>>, Error>> {
        let positions: Vec<_> =
            steps.iter().map(|(label, _)| trie_node_key(index, label).position()).collect();
        let ask = move |keeper, places: &[usize]| {
            let steps = places.iter().map(|&place| steps[place].clone()).collect();
            async move {
                let List(answers) = self.peers.call(&keeper, TrieSteps { index, steps }).await?;
                Ok(answers)
            }
        };
        async move { self.router.scatter(&positions, deadline, traffic, ask).await }.boxed()
    }
}
