//! Receipts: the answers that are kept so that a request with an idempotency key takes effect once.
//!
//! A receipt lies at the position of its request's first key. A request runs only if it finds no
//! receipt while it has that key locked, so two copies of one request never both run.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_messages::Record;
use kruh_proto::{
    Content, Error, RecordKey, codec,
    txn::{Outcome, Transaction},
};
use sha2::{Digest, Sha256};

use super::{forms::receipt_key, rows::Rows, shard::TxnShard};
use crate::{
    peers::ClusterTime,
    platform::Failure,
    replication::{Deposed, Keeper},
    storage::Stored,
};

const LIFETIME: Duration = Duration::from_secs(3600);

/// The outcome of each step, or why one failed.
pub(super) type Answer = Result<Vec<Outcome>, Error>;

#[derive(Clone)]
pub(crate) struct Receipt {
    /// A hash of the steps, which tells a repeat from another request with the same key.
    pub(super) fingerprint: [u8; 16],
    pub(super) answer: Answer,
}

/// A receipt's record, before it is stamped.
#[derive(Clone)]
pub(crate) struct StoredReceipt {
    pub(super) key: RecordKey,
    pub(super) value: Bytes,
    pub(super) expires_ms: u64,
}

impl Receipt {
    pub(super) fn new(transaction: &Transaction, answer: Answer) -> Self {
        Self { fingerprint: fingerprint(transaction), answer }
    }

    /// `None` if the transaction has no idempotency key.
    pub(super) fn key_of(transaction: &Transaction) -> Option<RecordKey> {
        let id = transaction.id.as_ref()?;
        Some(receipt_key(&transaction.first_key()?, id))
    }

    /// The receipt and its stored form. It may be shown only once the keeper has confirmed its term.
    pub(super) async fn read(
        shard: &TxnShard,
        key: &RecordKey,
    ) -> Result<Option<(Self, Bytes)>, Failure> {
        let (row, _) = Rows::read_one(shard, key, true).await?;
        let Some(live) = row.into_live() else { return Ok(None) };
        Ok(Some((Self::from_stored(&live.value)?, live.value)))
    }

    pub(super) fn answer_to(&self, repeat: &Transaction) -> Answer {
        if self.fingerprint != fingerprint(repeat) {
            return Err(Error::invalid(
                "this idempotency key was used for another request within the last hour",
            ));
        }
        self.answer.clone()
    }

    pub(super) fn stored_at(&self, key: RecordKey, now: ClusterTime) -> StoredReceipt {
        let expires_ms = now.latest_ms.saturating_add(LIFETIME.as_millis() as u64);
        StoredReceipt { key, value: self.to_stored(), expires_ms }
    }
}

/// A receipt is on disk twice, in its decision and by itself.
pub(super) fn check_room(keeper: &Keeper, receipts: &[StoredReceipt]) -> Result<(), Failure> {
    keeper.check_room(2 * receipts.iter().map(|receipt| receipt.value.len()).sum::<usize>())
}

/// Stamps the receipts. [`Keeper::until_chosen`] tells the outcome.
pub(super) fn issue(keeper: &Arc<Keeper>, receipts: Vec<StoredReceipt>) -> Result<(), Deposed> {
    let draft = |receipt: StoredReceipt| -> (RecordKey, Record) {
        (receipt.key, keeper.draft(Content::Value(receipt.value), Some(receipt.expires_ms)))
    };
    keeper.issue_drafts(receipts.into_iter().map(draft).collect()).map(drop)
}

/// Receipts outlast an upgrade, so the encoding of the steps that exist must not change.
fn fingerprint(transaction: &Transaction) -> [u8; 16] {
    let hash = Sha256::digest(codec::encode(&transaction.steps));
    std::array::from_fn(|place| hash[place])
}
