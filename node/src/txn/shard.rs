//! What a keeper knows, for one term, about the transactions that touch its shard.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use kruh_messages::{Refusal, TermId, Write, txn::TxnId};
use kruh_proto::{Content, Id, RecordKey, TableName};
use parking_lot::Mutex;

use super::{
    forms::table_locks_key,
    held::Held,
    home::Phase,
    intents::{Intent, Intents, Slots},
    read_budget::ReadBudget,
    single_key::Queue,
};
use crate::{
    platform::{Env, Failure},
    replication::{Deposed, Keeper, Replicas, Versions},
    storage::Stored,
    sync::Signal,
};

/// A spent intent that nothing has overwritten is deleted after at most this long.
const SPENT_LIFE: Duration = Duration::from_secs(1);

pub(super) struct TxnShard {
    env: Env,
    pub keeper: Arc<Keeper>,
    pub read_budget: ReadBudget,
    /// The transactions that have locks here, or wait for some.
    pub held: Mutex<BTreeMap<TxnId, Arc<Held>>>,
    /// The transactions whose home this is, until they are aborted or wholly applied.
    pub phases: Mutex<BTreeMap<TxnId, Phase>>,
    pub phase_changed: Signal,
    pub queues: Mutex<BTreeMap<RecordKey, Queue>>,
    pub slots: Mutex<Slots>,
    /// Whether a task is going to delete the spent intents.
    is_sweep_due: AtomicBool,
    table_locks: Mutex<BTreeSet<(TxnId, TableName)>>,
}

impl TxnShard {
    pub fn new(env: Env, keeper: Arc<Keeper>, read_budget: ReadBudget) -> Self {
        Self {
            env,
            slots: Slots::new(keeper.shard().id.prefix).into(),
            is_sweep_due: false.into(),
            keeper,
            read_budget,
            held: Mutex::default(),
            phases: Mutex::default(),
            phase_changed: Signal::default(),
            queues: Mutex::default(),
            table_locks: Mutex::default(),
        }
    }

    /// Stamps the intents, and returns the key of each one's record.
    pub fn store_intents(
        &self,
        txn: TxnId,
        intents: Vec<Intent>,
    ) -> Result<Vec<RecordKey>, Deposed> {
        let mut keys = Vec::with_capacity(intents.len());
        let mut writes = Vec::new();
        for (key, rows) in self.slots.lock().place(intents) {
            keys.extend(rows.iter().map(|_| key.clone()));
            writes.push(Write::new(key, Content::Value(Intents { txn, rows }.to_stored())));
        }
        self.store(writes)?;
        Ok(keys)
    }

    /// The transactions that have had their verdict, and have yet to free the drafts of some of these keys.
    pub fn ending_with<'a>(&self, keys: impl Iterator<Item = &'a RecordKey>) -> Vec<Arc<Held>> {
        let held = self.held.lock();
        let drafts = keys.filter_map(|key| self.keeper.drafts.get(key));
        let holders = drafts.filter_map(|draft| held.get(&draft.gate.txn));
        holders.filter(|holder| holder.is_decided()).cloned().collect()
    }

    /// Leaves the intents in these slots to be overwritten.
    pub fn note_spent(self: &Arc<Self>, slots: &[RecordKey]) {
        slots.iter().for_each(|slot| self.slots.lock().note_spent(slot));
        if !slots.is_empty() && !self.is_sweep_due.swap(true, Relaxed) {
            let shard = self.clone();
            self.env.spawn(async move {
                shard.env.before(shard.env.after(SPENT_LIFE), shard.keeper.until_over()).await;
                shard.is_sweep_due.store(false, Relaxed);
                // If this keeper has stopped, the next one deletes them.
                let _ = shard.delete_spent_intents();
            });
        }
    }

    pub fn delete_spent_intents(&self) -> Result<(), Deposed> {
        let spent = self.slots.lock().spent();
        self.delete_intents(spent)
    }

    pub fn delete_intents(&self, intents: Vec<RecordKey>) -> Result<(), Deposed> {
        intents.iter().for_each(|intent| self.slots.lock().note_deleted(intent));
        self.store(intents.into_iter().map(|key| Write::new(key, Content::Tombstone)).collect())
    }

    /// Stamps the shard's record of table locks, with these added.
    pub fn store_table_locks(&self, added: Vec<(TxnId, TableName)>) -> Result<(), Deposed> {
        // A takeover drops a table lock that meets another transaction's intent.
        self.delete_spent_intents()?;
        let mut locks = self.table_locks.lock();
        locks.extend(added);
        let content = if locks.is_empty() {
            Content::Tombstone
        } else {
            Content::Value(Vec::from_iter(locks.iter().cloned()).to_stored())
        };
        self.store(vec![Write::new(table_locks_key(self.keeper.shard().id.prefix), content)])
    }

    pub fn delete_table_locks(&self, txn: TxnId) -> Result<(), Deposed> {
        let removed = self.table_locks.lock().extract_if(.., |(holder, _)| *holder == txn).count();
        if removed > 0 { self.store_table_locks(Vec::new()) } else { Ok(()) }
    }

    /// Stamps some of this room's own records. [`Keeper::until_chosen`] tells the outcome.
    pub fn store(&self, writes: Vec<Write>) -> Result<(), Deposed> {
        let size = |write: &Write| write.key.bytes().len() + write.content.size();
        for batch in kruh_proto::limits::batches(writes, size) {
            drop(self.keeper.issue(batch, &Versions::default())?);
        }
        Ok(())
    }
}

/// The state of each shard that this node keeps.
pub(crate) struct TxnShards {
    pub(super) read_budget: ReadBudget,
    replicas: Arc<Replicas>,
    shards: Mutex<BTreeMap<TermId, Arc<TxnShard>>>,
}

impl TxnShards {
    pub fn new(env: &Env, replicas: Arc<Replicas>) -> Self {
        Self { read_budget: ReadBudget::new(env.clone()), replicas, shards: Mutex::default() }
    }

    /// The transactions whose commit this keeper has stamped, and that may still have intents.
    pub fn commits(&self, keeper: &Keeper) -> Result<Vec<TxnId>, Deposed> {
        let shard = self.of(keeper)?;
        let phases = shard.phases.lock();
        let stamped =
            phases.iter().filter(|(_, phase)| matches!(phase, Phase::Deciding | Phase::Committed));
        Ok(stamped.map(|(txn, _)| *txn).collect())
    }

    pub(super) fn of(&self, keeper: &Keeper) -> Result<Arc<TxnShard>, Deposed> {
        self.shards.lock().get(&keeper.term_id()).cloned().ok_or(Deposed)
    }

    /// Runs `work` if this node keeps `position`. A refusal for being no keeper names a better node.
    pub(super) async fn at<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        position: Id,
        work: impl FnOnce(Arc<TxnShard>) -> F,
    ) -> Result<T, Failure> {
        let keeper = self.replicas.keeper_at(position);
        let outcome = match keeper.and_then(|keeper| self.of(&keeper).ok()) {
            Some(shard) => work(shard).await,
            None => Err(Deposed.into()),
        };
        match outcome {
            Err(Failure::Refused(Refusal::NotKeeper(_))) => Err(self.replicas.not_keeper(position)),
            outcome => outcome,
        }
    }

    pub(super) fn insert(&self, shard: Arc<TxnShard>) {
        self.shards.lock().insert(shard.keeper.term_id(), shard);
    }

    pub(super) fn remove(&self, term: TermId) {
        self.shards.lock().remove(&term);
    }
}
