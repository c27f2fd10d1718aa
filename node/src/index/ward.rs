//! What a keeper knows, for one term, about the indexes on its shard's rows.
//!
//! Each decision is taken under the ward's lock, together with the stamp or the ticket that it
//! leads to.

use std::{collections::BTreeMap, sync::Arc};

use kruh_proto::{
    Content, RecordKey, Write, codec,
    index::{Catalog, Entry, Index, IndexId, Ticket},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::entries::Entries;
use crate::{replication::Keeper, seam::Failure};

/// A shard's copy of the catalog. It is stored among the shard's records, so that each keeper has it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Registration {
    pub revision: u64,
    pub indexes: Vec<Index>,
    /// The indexes that lack older rows of this shard, each with the generation that heard of it.
    pub unbuilt: BTreeMap<IndexId, u64>,
}

impl Registration {
    pub fn find(&self, id: IndexId) -> Option<&Index> {
        self.indexes.iter().find(|index| index.id == id)
    }

    pub fn has_dropped(&self, id: IndexId) -> bool {
        id <= self.revision && self.find(id).is_none()
    }
}

#[derive(Default)]
pub(super) struct State {
    pub registration: Arc<Registration>,
    /// The entries of writes that are not stamped yet, each with how many of them need it.
    pub intended: BTreeMap<(IndexId, Entry), usize>,
    /// Entries that may be stale.
    pub suspects: Entries,
    pub is_sweeping: bool,
    /// The revision as of which the shard holds no node of a dropped index.
    pub cleared: u64,
    tickets: u64,
}

pub(super) struct Ward {
    pub keeper: Arc<Keeper>,
    pub state: Mutex<State>,
}

impl Ward {
    pub fn load(keeper: Arc<Keeper>) -> Result<Self, Failure> {
        let key = RecordKey::registration(keeper.shard().id.prefix);
        let stored = keeper.latest([&key])?.value(&key)?;
        let registration =
            stored.as_deref().map(codec::decode).transpose().map_err(Failure::unavailable)?;
        let state = State { registration: registration.unwrap_or_default(), ..State::default() };
        Ok(Self { keeper, state: Mutex::new(state) })
    }

    pub fn registration(&self) -> Arc<Registration> {
        self.state.lock().registration.clone()
    }

    /// It is above all earlier ones, also those of earlier keepers.
    pub fn ticket(&self, state: &mut State) -> Ticket {
        state.tickets += 1;
        Ticket::new(self.keeper.epoch(), state.tickets)
    }

    /// Tells whether the catalog was news.
    pub fn register(&self, catalog: &Catalog) -> Result<bool, Failure> {
        let mut state = self.state.lock();
        let (old, generation) = (&state.registration, self.keeper.shard().id.generation);
        if catalog.revision <= old.revision {
            return Ok(false);
        }
        let since = |id| old.find(id).map_or(Some(generation), |_| old.unbuilt.get(&id).copied());
        let unbuilt =
            catalog.indexes.iter().filter_map(|index| Some((index.id, since(index.id)?))).collect();
        let next =
            Registration { revision: catalog.revision, indexes: catalog.indexes.clone(), unbuilt };
        self.store(&mut state, next).map(|()| true)
    }

    pub fn mark_built(&self, index: IndexId) -> Result<(), Failure> {
        let mut state = self.state.lock();
        let mut next = Registration::clone(&state.registration);
        next.unbuilt.remove(&index).map_or(Ok(()), |_| self.store(&mut state, next))
    }

    fn store(&self, state: &mut State, registration: Registration) -> Result<(), Failure> {
        let key = RecordKey::registration(self.keeper.shard().id.prefix);
        let content = Content::Value(codec::encode(&registration));
        // Unless it is chosen the term ends, and the ward with it.
        drop(self.keeper.issue(vec![Write::new(key, content)])?);
        state.registration = Arc::new(registration);
        Ok(())
    }
}
