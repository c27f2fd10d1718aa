//! Indexes: an index that is ready has an entry for every row that is chosen or may still be.
//!
//! An index may hold other entries too, so readers check entries against rows. `docs/internals/indexes.md`
//! says why that holds. Each index is a Prefix Hash Tree (Ramabhadran, Ratnasamy, Hellerstein and
//! Shenker, "Prefix Hash Tree: an indexing data structure over distributed hash tables", 2004),
//! whose nodes are replicated records like any other.

mod builder;
mod carver;
mod catalog;
mod collector;
mod dropped;
mod entries;
mod forms;
mod leaf_runs;
mod merge;
mod packed_entries;
mod pht;
mod shard;
#[cfg(test)]
mod tests;
mod trie;
mod trie_cache;
mod trie_store;
mod tries;
mod upgrade;
mod walk;
mod writer;

use std::sync::Arc;

use self::{builder::Builder, trie_store::TrieStore};
pub(crate) use self::{
    catalog::{IndexCatalog, IndexSource},
    collector::Collector,
    forms::{catalog_key, decode_trie_node},
    pht::damaged,
    shard::IndexedShards,
    tries::Tries,
    writer::{Entered, IndexWriter},
};
pub use self::{
    forms::trie_node_key,
    pht::take_step,
    trie::{Trie, TrieHome},
    trie_cache::TrieCache,
    walk::Walk,
};
use crate::{
    background::Background, peers::Peers, platform::Env, replication::Replicas, router::Routers,
};

/// Wires the parts together. A caller is handed only the part that it needs.
pub(crate) struct Indexes {
    pub catalog: Arc<IndexCatalog>,
    pub shards: Arc<IndexedShards>,
    pub tries: Arc<Tries>,
    pub store: TrieStore,
    pub builder: Arc<Builder>,
    pub collector: Arc<Collector>,
    pub writer: Arc<IndexWriter>,
}

impl Indexes {
    pub fn new(
        env: &Env,
        peers: &Arc<Peers>,
        replicas: &Arc<Replicas>,
        routers: &Routers,
        background: &Arc<Background>,
        leaf_entries: usize,
    ) -> Self {
        let router = &routers.router;
        let shards = Arc::new(IndexedShards::new(replicas.clone()));
        let tries = Arc::new(Tries::new(env.clone(), peers.clone(), router.clone(), leaf_entries));
        let collector = Arc::new(Collector::new(
            env.clone(),
            peers.clone(),
            router.clone(),
            replicas.clone(),
            shards.clone(),
            tries.clone(),
            background.clone(),
        ));
        let catalog =
            IndexCatalog::new(env.clone(), peers.clone(), routers.clone(), shards.clone());
        let store = TrieStore::new(peers.clone(), replicas.clone(), shards.clone(), leaf_entries);
        let builder = Builder::new(env.clone(), replicas.clone(), shards.clone(), tries.clone());
        let writer = IndexWriter::new(shards.clone(), tries.clone(), collector.clone());
        Self {
            catalog: Arc::new(catalog),
            shards,
            tries,
            store,
            builder: Arc::new(builder),
            collector,
            writer: Arc::new(writer),
        }
    }

    pub fn start(&self, env: &Env, background: &Arc<Background>) {
        env.spawn(self.builder.clone().run(background.job("building an index", None)));
        let deleting = background.job("deleting a dropped index", None);
        env.spawn(dropped::keep_deleting(env.clone(), self.shards.clone(), deleting));
        env.spawn(
            self.tries.clone().keep_merging(background.job("merging an index's leaves", None)),
        );
        let registering = background.job("registering an index", None);
        env.spawn(self.catalog.clone().keep_spreading(registering));
    }
}
