//! What one transaction holds in one shard: its locks in memory, and its intents on disk.

use std::sync::Arc;

use kruh_messages::{Record, Write, txn::TxnId};
use kruh_proto::{Content, Prefix, RecordKey};
use parking_lot::Mutex;

use super::{forms::intent_key, shard::TxnShard};
use crate::{
    index::Entered,
    replication::{Deposed, Draft, Gate, Keeper, LockGuard},
    storage::Stored,
    sync::Signal,
};

/// The record of a locked key, by which the lock outlasts its keeper.
pub(crate) struct Intent {
    pub(super) txn: TxnId,
    /// What the row becomes if the transaction commits. A key that is only read has none.
    pub(super) draft: Option<Record>,
    /// If this key is the [primary](super::primary): where the transaction's other keys are.
    pub(super) others: Option<Vec<Prefix>>,
}

pub(super) struct Held {
    pub gate: Arc<Gate>,
    /// A request has these for as long as it adds to them, and gives up at the verdict.
    pub holdings: tokio::sync::Mutex<Holdings>,
    is_committed: Mutex<Option<bool>>,
    end: Mutex<Option<End>>,
    changed: Signal,
}

/// How a transaction's time in a shard has ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    /// Its rows were stamped after the verdict, and are chosen.
    AppliedRows,
    /// It had no rows. The deletes of its intents were stamped after the verdict.
    DeletedIntents,
    /// It had no intents, or the term is over.
    Otherwise,
}

pub(super) struct Holdings {
    pub guard: LockGuard,
    /// Dropping these has the index entries collected that the verdict has left without a row.
    pub entries: Vec<Entered>,
    /// If the one key here is to be the primary: where the transaction's other keys are.
    pub others: Option<Vec<Prefix>>,
    /// Each with the draft that is still to be applied, if any.
    intents: Vec<(RecordKey, Option<Record>)>,
}

impl Held {
    pub fn new(txn: TxnId, keeper: &Keeper) -> Self {
        Self {
            gate: Gate::new(txn).into(),
            holdings: Holdings::new(keeper).into(),
            is_committed: Mutex::default(),
            end: Mutex::default(),
            changed: Signal::default(),
        }
    }

    pub fn txn(&self) -> TxnId {
        self.gate.txn
    }

    /// The holdings of a transaction that no request has reached yet.
    pub fn unused_holdings(&self) -> tokio::sync::MutexGuard<'_, Holdings> {
        self.holdings.try_lock().expect("nobody else knows of the transaction here")
    }

    /// Stamps an intent for each key, which `holdings` must have locked.
    pub fn intend(
        &self,
        shard: &TxnShard,
        holdings: &mut Holdings,
        drafts: Vec<(RecordKey, Option<Record>)>,
    ) -> Result<(), Deposed> {
        // A takeover knows a primary's row by its version, which a delete gets only when it is applied.
        if !matches!(&drafts[..], [(_, Some(draft))] if draft.content != Content::Tombstone) {
            holdings.others = None;
        }
        let mut writes = Vec::new();
        for (key, draft) in &drafts {
            let others = holdings.others.clone();
            let intent = Intent { txn: self.txn(), draft: draft.clone(), others };
            writes.push(Write::new(intent_key(key), Content::Value(intent.to_stored())));
        }
        shard.store(writes)?;
        for (key, draft) in drafts {
            self.note_intent(&shard.keeper, holdings, key, draft);
        }
        Ok(())
    }

    /// Takes up an intent that the takeover has found.
    pub fn inherit_intent(&self, keeper: &Keeper, key: RecordKey, draft: Option<Record>) {
        let mut holdings = self.unused_holdings();
        // A key has one intent, and the takeover drops any table lock that would be in its way.
        holdings.guard.try_lock_keys([&key].into_iter());
        self.note_intent(keeper, &mut holdings, key, draft);
    }

    fn note_intent(
        &self,
        keeper: &Keeper,
        holdings: &mut Holdings,
        key: RecordKey,
        draft: Option<Record>,
    ) {
        if let Some(record) = draft.clone() {
            keeper.drafts.insert(key.clone(), Draft { record, gate: self.gate.clone() });
        }
        holdings.intents.push((key, draft));
    }

    /// Whether a reader or a writer waits for this transaction.
    pub fn is_wanted(&self) -> bool {
        self.gate.has_waiters()
            || self.holdings.try_lock().is_ok_and(|holdings| holdings.guard.is_contended())
    }

    /// The first verdict counts. A second can only be "aborted" for a commit that has been applied.
    pub fn decide(&self, is_committed: bool) {
        self.is_committed.lock().get_or_insert(is_committed);
        self.changed.notify();
    }

    pub fn is_decided(&self) -> bool {
        self.is_committed.lock().is_some()
    }

    pub fn is_committed(&self) -> bool {
        *self.is_committed.lock() == Some(true)
    }

    pub async fn has_rows_to_write(&self) -> bool {
        self.is_committed()
            && self.holdings.lock().await.intents.iter().any(|(_, draft)| draft.is_some())
    }

    pub async fn until_decided(&self) {
        self.changed.until(|| self.is_decided()).await;
    }

    /// Applies the drafts if the transaction has committed, and then deletes the intents and frees the
    /// keys. After an error the keeper has stopped, and the next one finds the intents.
    pub async fn carry_out_verdict(&self, shard: &TxnShard) -> Result<End, Deposed> {
        let keeper = &shard.keeper;
        let mut holdings = self.holdings.lock().await;
        let mut rows = Vec::new();
        if self.is_committed() {
            for (key, draft) in &holdings.intents {
                rows.extend(draft.clone().map(|draft| (key.clone(), draft)));
            }
        }
        let end = match (rows.is_empty(), holdings.intents.is_empty()) {
            (false, _) => End::AppliedRows,
            (true, false) => End::DeletedIntents,
            (true, true) => End::Otherwise,
        };
        let applied = keeper.issue_drafts(rows)?;
        self.gate.open();
        // A takeover settles key by key, so it could keep an intent's end and lose the row.
        applied.await?;
        let delete = |(key, _): &(RecordKey, _)| Write::new(intent_key(key), Content::Tombstone);
        shard.store(holdings.intents.iter().map(delete).collect())?;
        shard.delete_table_locks(self.txn())?;
        for (key, _) in &holdings.intents {
            keeper.drafts.remove(key);
        }
        *holdings = Holdings::new(keeper);
        Ok(end)
    }

    pub fn end(&self, end: End) {
        *self.end.lock() = Some(end);
        self.changed.notify();
    }

    pub async fn until_over(&self) -> End {
        self.changed.until(|| self.end.lock().is_some()).await;
        self.end.lock().expect("it has ended")
    }
}

impl Holdings {
    fn new(keeper: &Keeper) -> Self {
        Self { guard: keeper.locks.guard(), entries: Vec::new(), others: None, intents: Vec::new() }
    }

    /// The primary's key and draft, if its intent has made it one. Applying the draft is then up to the caller.
    pub fn take_primary_row(&mut self) -> Option<(RecordKey, Record)> {
        let (key, draft) = self.intents.first_mut().filter(|_| self.others.is_some())?;
        Some((key.clone(), draft.take()?))
    }
}
