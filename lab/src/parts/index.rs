//! The daemon's Prefix Hash Tree, with each of its nodes as a record of the hash table.

use std::time::Duration;

use clap::value_parser;
use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use kruh_messages::{
    index::{Edit, FencingToken, IndexId, Step, Stepped, TrieNode},
    overlay::Routing,
};
use kruh_node::parts::{Traffic, Trie, TrieCache, TrieHome, Walk, take_step};
use kruh_proto::{Error, Key, Scalar};
use kruh_sql::order::{Entry, Span};
use parking_lot::Mutex;

use super::dht::{Dht, MAX_REPLICAS, Record, RingNode};
use crate::{
    args::count_in,
    net::{Failed, Item, Message, Sent},
};

#[derive(Clone)]
pub enum Indexed {
    Trie(TrieNode),
    Row(Item),
}

impl Record for Indexed {
    fn items(&self) -> Vec<Item> {
        match self {
            Self::Trie(TrieNode::Leaf(leaf)) => {
                leaf.entries.iter().map(|(entry, _)| item_of(&entry.key())).collect()
            }
            Self::Trie(_) => Vec::new(),
            Self::Row(row) => vec![*row],
        }
    }
}

pub fn item_of(key: &Key) -> Item {
    u64::from_be_bytes(*key.bytes().first_chunk().expect("every key is made of an item"))
}

/// One request's use of the tries. A session starts without knowing their shapes.
pub struct Session<'a> {
    dht: &'a Dht<Indexed>,
    message: &'a Message<RingNode<Indexed>>,
    cache: Mutex<TrieCache>,
    leaf_entries: usize,
}

impl<'a> Session<'a> {
    pub fn new(
        dht: &'a Dht<Indexed>,
        message: &'a Message<RingNode<Indexed>>,
        leaf_entries: usize,
    ) -> Self {
        Self { dht, message, cache: Mutex::default(), leaf_entries }
    }

    pub async fn insert(
        &self,
        index: IndexId,
        values: impl Iterator<Item = (Scalar, Item)>,
    ) -> Sent {
        let entry = |(value, item): (Scalar, Item)| {
            let key = Key::new(&item.to_be_bytes()).expect("eight bytes are a key");
            (Entry::new(&value, &key), FencingToken::new(Default::default(), 1))
        };
        let mut entries: Vec<_> = values.map(entry).collect();
        entries.sort();
        self.trie(index).edit(Edit::Insert, entries, |_| {}).await.map_err(|_| Failed)
    }

    pub fn walk(&self, index: IndexId, span: Span, is_backward: bool) -> Walk<'_> {
        Walk::new(self.trie(index), vec![span], is_backward)
    }

    fn trie(&self, index: IndexId) -> Trie<'_> {
        Trie::new(self, index, Duration::MAX)
    }

    async fn step(
        &self,
        round: &Message<RingNode<Indexed>>,
        index: IndexId,
        label: &Span,
        step: &Step,
    ) -> Result<Option<Stepped>, Error> {
        let take = |record: Option<&Indexed>| {
            let node = match record {
                Some(Indexed::Trie(node)) => Some(node.clone()),
                _ => None,
            };
            match take_step(label, node, step.clone(), self.leaf_entries) {
                Ok((answer, next)) => (Ok(Some(answer)), next.map(Indexed::Trie)),
                Err(error) => (Err(error), None),
            }
        };
        let position = kruh_node::parts::trie_node_key(index, label).position();
        let outcome = self.dht.update(round, position, take).await;
        outcome.unwrap_or_else(|Failed| Err(Error::unavailable("a node is gone")))
    }
}

impl TrieHome for Session<'_> {
    fn cache(&self) -> &Mutex<TrieCache> {
        &self.cache
    }

    fn capacity(&self) -> usize {
        self.leaf_entries
    }

    fn send<'a>(
        &'a self,
        index: IndexId,
        steps: &'a [&(Span, Step)],
        _: Duration,
        _: &'a mut Traffic,
    ) -> BoxFuture<'a, Result<Vec<Option<Stepped>>, Error>> {
        async move {
            let round = self.message.next_round();
            let mut requests = Vec::new();
            for (label, step) in steps {
                requests.push(self.step(&round, index, label, step));
            }
            join_all(requests).await.into_iter().collect()
        }
        .boxed()
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "ring")]
pub struct Options {
    /// On the daemon's ring: copies of each record; a daemon keeps 3
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=MAX_REPLICAS))]
    pub replicas: u8,

    /// In a Prefix Hash Tree: the entries above which a leaf splits
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count_in(2, 512))]
    pub leaf_entries: usize,
}

impl Options {
    pub fn dht<R: Record>(&self) -> Dht<R> {
        Dht::new(Routing::Pastry, self.replicas)
    }
}
