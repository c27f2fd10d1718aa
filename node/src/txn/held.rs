//! What one transaction holds in one shard: its locks in memory, and its intents on disk.

use std::sync::Arc;

use kruh_messages::{Record, txn::TxnId};
use kruh_proto::{Content, Prefix, RecordKey};
use parking_lot::Mutex;

use super::{
    forms::is_slot,
    intents::{Intent, Purpose},
    shard::TxnShard,
};
use crate::{
    index::Entered,
    replication::{Deposed, Draft, Gate, Keeper, LockGuard},
    sync::Signal,
};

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
    /// It has had nothing stamped here since the verdict, or the term is over.
    Otherwise,
}

pub(super) struct Holdings {
    pub guard: LockGuard,
    /// Dropping these has the index entries collected that the verdict has left without a row.
    pub entries: Vec<Entered>,
    /// If the one key here is to be the primary: where the transaction's other keys are.
    pub others: Option<Vec<Prefix>>,
    rows: Vec<HeldRow>,
}

struct HeldRow {
    row: RecordKey,
    /// Rows whose intents share a record follow each other.
    intent_key: RecordKey,
    /// What is still to be applied, if anything.
    draft: Option<Record>,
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
        let intent = |(row, draft): &(RecordKey, Option<Record>)| {
            let purpose = match (draft, holdings.others.clone()) {
                (None, _) => Purpose::Read,
                (Some(draft), None) => Purpose::Write(draft.clone()),
                (Some(draft), Some(others)) => {
                    Purpose::Primary { version: draft.rank.version, others }
                }
            };
            Intent { row: row.clone(), purpose }
        };
        let intents = shard.store_intents(self.txn(), drafts.iter().map(intent).collect())?;
        for ((row, draft), intent_key) in drafts.into_iter().zip(intents) {
            self.hold(&shard.keeper, holdings, HeldRow { row, intent_key, draft });
        }
        Ok(())
    }

    /// Takes up an intent that the takeover has found.
    pub fn inherit(
        &self,
        shard: &TxnShard,
        intent_key: RecordKey,
        row: RecordKey,
        draft: Option<Record>,
    ) {
        let mut holdings = self.unused_holdings();
        // The takeover keeps one intent of a key, and drops any table lock that would be in its way.
        holdings.guard.try_lock_keys([&row].into_iter());
        shard.slots.lock().note_inherited(&intent_key);
        self.hold(&shard.keeper, &mut holdings, HeldRow { row, intent_key, draft });
    }

    fn hold(&self, keeper: &Keeper, holdings: &mut Holdings, held: HeldRow) {
        if let Some(record) = held.draft.clone() {
            keeper.drafts.insert(held.row.clone(), Draft { record, gate: self.gate.clone() });
        }
        holdings.rows.push(held);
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
            && self.holdings.lock().await.rows.iter().any(|held| held.draft.is_some())
    }

    pub async fn until_decided(&self) {
        self.changed.until(|| self.is_decided()).await;
    }

    /// Applies the drafts if the transaction has committed, and then ends the intents and frees the
    /// keys. After an error the keeper has stopped, and the next one finds the intents.
    pub async fn carry_out_verdict(&self, shard: &Arc<TxnShard>) -> Result<End, Deposed> {
        let keeper = &shard.keeper;
        let mut holdings = self.holdings.lock().await;
        let is_committed = self.is_committed();
        let is_committed_primary = is_committed && holdings.others.is_some();
        let mut drafts = Vec::new();
        let mut spent = Vec::new();
        let mut unneeded = Vec::new();
        for sharing in holdings.rows.chunk_by(|held, next| held.intent_key == next.intent_key) {
            let mut is_spent = is_slot(&sharing[0].intent_key);
            for HeldRow { row, draft, .. } in sharing {
                let draft = draft.as_ref().filter(|_| is_committed);
                drafts.extend(draft.map(|draft| (row.clone(), draft.clone())));
                is_spent &= is_committed_primary
                    || draft.is_some_and(|draft| draft.content != Content::Tombstone);
            }
            let ended = if is_spent { &mut spent } else { &mut unneeded };
            ended.push(sharing[0].intent_key.clone());
        }
        let end = match (drafts.is_empty(), unneeded.is_empty()) {
            (false, _) => End::AppliedRows,
            (true, false) => End::DeletedIntents,
            (true, true) => End::Otherwise,
        };
        let applied = keeper.issue_drafts(drafts)?;
        self.gate.open();
        // A takeover settles key by key, so it could keep an intent's end and lose the row.
        applied.await?;
        shard.note_spent(&spent);
        shard.delete_intents(unneeded)?;
        shard.delete_table_locks(self.txn())?;
        for held in &holdings.rows {
            keeper.drafts.remove(&held.row);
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
        Self { guard: keeper.locks.guard(), entries: Vec::new(), others: None, rows: Vec::new() }
    }

    /// The primary's key and draft, if its intent has made it one. Applying the draft is then up to the caller.
    pub fn take_primary_row(&mut self) -> Option<(RecordKey, Record)> {
        let held = self.rows.first_mut().filter(|_| self.others.is_some())?;
        Some((held.row.clone(), held.draft.take()?))
    }
}
