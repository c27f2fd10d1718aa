//! What a keeper knows, for one term, about the indexes on its shard's rows.
//!
//! Each decision is taken under the shard's lock, together with the stamp or the token that it
//! leads to.

use std::{collections::BTreeMap, sync::Arc};

use kruh_messages::{
    Write,
    index::{Catalog, FencingToken, Index, IndexId},
};
use kruh_proto::{Content, Prefix, RecordKey, TableName};
use parking_lot::Mutex;

use super::{
    entries::Entries,
    forms::registration_key,
    upgrade::{decode_registration, encode_registration},
};
use crate::{
    platform::Failure,
    replication::{Keeper, Replicas, ShardObserver, Versions},
};

/// A shard's copy of the catalog. The copy is stored among the shard's records, so that each keeper
/// has it.
#[derive(Clone, Default)]
pub(crate) struct Registration {
    pub revision: u64,
    pub indexes: Vec<Index>,
    /// The indexes that lack older rows of this shard, each with the shard's generation at its
    /// registration.
    pub unbuilt: BTreeMap<IndexId, u64>,
    /// The indexes that every shard has built. Each shard maintains them for as long as any lists them here.
    pub ready: Vec<IndexId>,
}

impl Registration {
    pub fn find(&self, id: IndexId) -> Option<&Index> {
        self.indexes.iter().find(|index| index.id == id)
    }

    /// The indexes of `table`, unless one is being built or dropped. Only the catalog knows how far that is.
    pub fn all_ready(&self, table: &TableName) -> Option<Vec<Index>> {
        let indexes = self.indexes.iter().filter(|index| index.table == *table);
        indexes.map(|index| self.ready.contains(&index.id).then(|| index.clone())).collect()
    }

    pub fn has_dropped(&self, id: IndexId) -> bool {
        id <= self.revision && self.find(id).is_none()
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub registration: Arc<Registration>,
    /// The entries of each write that is not stamped yet, by the token of its batch.
    pub intended: BTreeMap<FencingToken, Arc<[Entries]>>,
    /// Entries that may be garbage.
    pub candidates: Entries,
    pub is_collecting: bool,
    /// The revision as of which the shard holds no node of a dropped index.
    pub cleared: u64,
    tokens: u64,
}

pub(crate) struct IndexedShard {
    pub keeper: Arc<Keeper>,
    pub state: Mutex<State>,
}

impl IndexedShard {
    pub fn load(keeper: Arc<Keeper>) -> Result<Self, Failure> {
        let key = registration_key(keeper.shard().id.prefix);
        let registration =
            keeper.inherited(&key)?.map(|stored| decode_registration(stored)).transpose()?;
        let state =
            State { registration: Arc::new(registration.unwrap_or_default()), ..State::default() };
        Ok(Self { keeper, state: Mutex::new(state) })
    }

    pub fn registration(&self) -> Arc<Registration> {
        self.state.lock().registration.clone()
    }

    /// The next fencing token, which is above all earlier ones, also those of earlier keepers.
    pub fn token(&self, state: &mut State) -> FencingToken {
        state.tokens += 1;
        FencingToken::new(self.keeper.epoch(), state.tokens)
    }

    /// Stores `catalog` as the shard's registration, unless it has that revision already. Tells
    /// whether the catalog was new.
    pub fn register(&self, catalog: &Catalog) -> Result<bool, Failure> {
        let mut state = self.state.lock();
        let old = &state.registration;
        let generation = self.keeper.shard().id.generation;
        if catalog.revision <= old.revision {
            return Ok(false);
        }
        let mut unbuilt = BTreeMap::new();
        let indexes = [&catalog.indexes[..], &catalog.dropping].concat();
        for index in &indexes {
            if old.find(index.id).is_none() {
                unbuilt.insert(index.id, generation);
            } else if let Some(&registered_in) = old.unbuilt.get(&index.id) {
                unbuilt.insert(index.id, registered_in);
            }
        }
        let mut ready: Vec<_> = catalog.indexes.iter().map(|index| index.id).collect();
        ready.retain(|id| !catalog.building.contains(id));
        let next = Registration { revision: catalog.revision, indexes, unbuilt, ready };
        self.store(&mut state, next)?;
        Ok(true)
    }

    pub fn mark_built(&self, index: IndexId) -> Result<(), Failure> {
        let mut state = self.state.lock();
        let mut next = Registration::clone(&state.registration);
        if next.unbuilt.remove(&index).is_none() {
            return Ok(());
        }
        self.store(&mut state, next)
    }

    fn store(&self, state: &mut State, registration: Registration) -> Result<(), Failure> {
        let key = registration_key(self.keeper.shard().id.prefix);
        let content = Content::Value(encode_registration(&registration));
        // Unless the record is chosen the term ends, and this state with it.
        drop(self.keeper.issue(vec![Write::new(key, content)], &Versions::default())?);
        state.registration = Arc::new(registration);
        Ok(())
    }
}

/// The index state of each shard that this node keeps.
pub(crate) struct IndexedShards {
    pub replicas: Arc<Replicas>,
    shards: Mutex<BTreeMap<Prefix, Arc<IndexedShard>>>,
}

impl IndexedShards {
    pub fn new(replicas: Arc<Replicas>) -> Self {
        Self { replicas, shards: Mutex::default() }
    }

    /// The state for this keeper's term.
    pub fn of(&self, keeper: &Arc<Keeper>) -> Result<Arc<IndexedShard>, Failure> {
        let mut shards = self.shards.lock();
        let prefix = keeper.shard().id.prefix;
        if let Some(shard) = shards.get(&prefix)
            && Arc::ptr_eq(&shard.keeper, keeper)
        {
            return Ok(shard.clone());
        }
        // This fails once the term is over, so a term never has two states.
        let shard = Arc::new(IndexedShard::load(keeper.clone())?);
        shards.insert(prefix, shard.clone());
        Ok(shard)
    }

    pub fn all(&self) -> Vec<Arc<IndexedShard>> {
        let keepers = self.replicas.keepers_within(&[Prefix::RING]);
        keepers.iter().filter_map(|(keeper, _)| self.of(keeper).ok()).collect()
    }

    pub fn forget_ended_terms(&self) {
        self.shards.lock().retain(|_, shard| !shard.keeper.is_over());
    }
}

impl ShardObserver for IndexedShards {
    /// Both halves of a shard must go on maintaining its indexes, so a split copies the registration.
    fn shard_records(&self, shard: Prefix) -> Vec<RecordKey> {
        vec![registration_key(shard)]
    }
}
