//! A keeper's drafts: writes that have a version, and wait for their transaction's verdict.
//!
//! The transaction may have committed and been acknowledged already. So a reader of such a key waits
//! at the transaction's [`Gate`].

use std::{collections::BTreeMap, sync::Arc};

use kruh_messages::{Record, txn::TxnId};
use kruh_proto::RecordKey;
use parking_lot::Mutex;

use crate::sync::Signal;

#[derive(Clone)]
pub(crate) struct Draft {
    pub record: Record,
    pub gate: Arc<Gate>,
}

/// A draft stays until it is dropped or chosen, so a write is always here or on this node's disk.
#[derive(Default)]
pub(crate) struct Drafts(Mutex<BTreeMap<RecordKey, Draft>>);

impl Drafts {
    pub fn insert(&self, key: RecordKey, draft: Draft) {
        self.0.lock().insert(key, draft);
    }

    pub fn remove(&self, key: &RecordKey) {
        self.0.lock().remove(key);
    }

    pub fn get(&self, key: &RecordKey) -> Option<Draft> {
        self.0.lock().get(key).cloned()
    }

    pub fn all(&self) -> Vec<(RecordKey, Draft)> {
        self.0.lock().iter().map(|(key, draft)| (key.clone(), draft.clone())).collect()
    }

    /// The gates of the drafts whose keys start with `start`, each once.
    pub fn gates(&self, start: &[u8]) -> Vec<Arc<Gate>> {
        let drafts = self.0.lock();
        let matching = drafts.iter().filter(|(key, _)| key.bytes().starts_with(start));
        let gates: BTreeMap<_, _> =
            matching.map(|(_, draft)| (draft.gate.txn, &draft.gate)).collect();
        gates.into_values().cloned().collect()
    }
}

/// Where the readers of one transaction's keys wait. Each takes a numbered ticket.
pub(crate) struct Gate {
    pub txn: TxnId,
    tickets: Mutex<Tickets>,
    changed: Signal,
}

#[derive(Default)]
struct Tickets {
    taken: u64,
    admitted: u64,
}

impl Gate {
    pub fn new(txn: TxnId) -> Self {
        Self { txn, tickets: Mutex::default(), changed: Signal::default() }
    }

    pub async fn pass(&self) {
        let ticket = {
            let mut tickets = self.tickets.lock();
            tickets.taken += 1;
            tickets.taken
        };
        self.changed.until(|| self.tickets.lock().admitted >= ticket).await;
    }

    pub fn last_ticket(&self) -> u64 {
        self.tickets.lock().taken
    }

    pub fn has_waiters(&self) -> bool {
        let tickets = self.tickets.lock();
        tickets.taken > tickets.admitted
    }

    /// Lets in the readers up to `ticket`, who came before the transaction had committed.
    pub fn admit(&self, ticket: u64) {
        let mut tickets = self.tickets.lock();
        tickets.admitted = tickets.admitted.max(ticket);
        self.changed.notify();
    }

    /// Lets everyone in, since the drafts have been stamped or never will be.
    pub fn open(&self) {
        self.admit(u64::MAX);
    }
}
