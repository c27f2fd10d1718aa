//! Indexes: Prefix Hash Trees (Ramabhadran, Ratnasamy, Hellerstein and Shenker 2004) whose nodes
//! are replicated records like any other.
//!
//! An index that is ready has an entry for every row that is chosen or may still be. It may hold
//! others too, so readers check entries against rows. `docs/indexes.md` says why that holds. Leaves
//! that have been emptied are not merged.

mod build;
mod catalog;
mod chart;
mod clear;
mod edits;
mod entries;
mod moves;
mod nodes;
mod pht;
mod register;
mod sweep;
mod trie;
mod upgrade;
mod walk;
mod ward;
mod writes;

use std::{collections::BTreeMap, sync::Arc};

use kruh_proto::{
    Prefix,
    index::{Edit, IndexId, IndexRequest},
    peer::Response,
};
use parking_lot::Mutex;

pub(crate) use self::moves::Upkeep;
pub use self::{
    chart::Chart,
    pht::take_step,
    trie::{Trie, TrieHome},
    walk::Walk,
};
use self::{edits::Gathered, ward::Ward};
use crate::{
    overlay::Overlay,
    replication::{Keeper, Replication},
    seam::{Env, Failure, Signal},
};

pub(crate) struct Indexes {
    env: Env,
    overlay: Arc<Overlay>,
    replication: Arc<Replication>,
    wards: Mutex<BTreeMap<Prefix, Arc<Ward>>>,
    chart: Mutex<Chart>,
    gathered: Mutex<BTreeMap<(IndexId, Edit), Gathered>>,
    /// Held from reading trie nodes until their new states are stamped.
    stepping: Mutex<()>,
    /// The share of each shard's rows that this node has added to an index that is being built.
    added: Mutex<BTreeMap<(IndexId, Prefix), f64>>,
    /// Fires when a shard of this node hears that an index was added or dropped.
    registered: Signal,
    registrations: Mutex<u64>,
}

impl Indexes {
    pub fn new(env: Env, overlay: Arc<Overlay>, replication: Arc<Replication>) -> Self {
        let (wards, chart, gathered, stepping, added, registered, registrations) =
            Default::default();
        Self {
            env,
            overlay,
            replication,
            wards,
            chart,
            gathered,
            stepping,
            added,
            registered,
            registrations,
        }
    }

    pub fn start(self: &Arc<Self>) {
        self.env.spawn(self.clone().keep_building());
        self.env.spawn(self.clone().keep_clearing());
        self.env.spawn(self.clone().tend_catalog());
    }

    pub async fn handle(self: &Arc<Self>, request: IndexRequest) -> Result<Response, Failure> {
        match request {
            IndexRequest::Steps(index, steps) => {
                self.take_steps(index, steps).await.map(Response::Stepped)
            }
            IndexRequest::Register { within, catalog } => self.register(&within, &catalog).await,
            IndexRequest::Suspect(index, entries) => {
                self.hear_of_stale(&index, entries).map(|()| Response::Done)
            }
        }
    }

    /// The ward of this keeper's term.
    fn ward(&self, keeper: &Arc<Keeper>) -> Result<Arc<Ward>, Failure> {
        let (mut wards, prefix) = (self.wards.lock(), keeper.shard().id.prefix);
        if let Some(ward) = wards.get(&prefix).filter(|ward| Arc::ptr_eq(&ward.keeper, keeper)) {
            return Ok(ward.clone());
        }
        // This fails once the term is over, so a term never has two wards.
        let ward = Arc::new(Ward::load(keeper.clone())?);
        wards.insert(prefix, ward.clone());
        Ok(ward)
    }
}
