//! The tries of a cluster, as one node reads and edits them.
//!
//! The edits of a large batch of writes, which comes shard by shard, travel together. So each leaf
//! and each of the trie's shards is written once for all of them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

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
    trie::{Trie, TrieHome},
    trie_cache::TrieCache,
    walk::Walk,
};
use crate::{
    peers::Peers,
    platform::Env,
    router::{Router, Traffic},
};

/// Fewer edits go alone and at once, so a single write neither waits nor shares another's failure.
const MIN_BATCHED_EDITS: usize = 4;

const BATCH_DELAY: Duration = Duration::from_millis(4);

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
        }
    }

    pub fn walk(
        &self,
        index: IndexId,
        spans: Vec<Span>,
        is_backward: bool,
        deadline: Duration,
    ) -> Walk<'_> {
        Walk::new(Trie::new(self, index, deadline), spans, is_backward, self.leaf_entries)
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
