//! Receipts: the answers that are kept so that a request with an idempotency key takes effect once.
//!
//! A receipt lies at the position of its request's first key. It is read and written only while that
//! key is locked, so two copies of one request never both find it absent.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_messages::Record;
use kruh_proto::{
    Content, Error, RecordKey, codec,
    txn::{Outcome, Transaction},
};
use sha2::{Digest, Sha256};

use super::{forms::receipt_key, rows::Rows};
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

    /// The receipt and its size. It may be shown only once the keeper has confirmed its term.
    pub(super) async fn read(
        keeper: &Arc<Keeper>,
        key: &RecordKey,
    ) -> Result<Option<(Self, usize)>, Failure> {
        let Some(live) = Rows::read_one(keeper, key, true).await?.0 else { return Ok(None) };
        Ok(Some((Self::from_stored(&live.value)?, live.value.len())))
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

/// Stamps the receipts. [`Keeper::until_chosen`] tells the outcome.
pub(super) fn issue(keeper: &Arc<Keeper>, receipts: Vec<StoredReceipt>) -> Result<(), Deposed> {
    let draft = |receipt: StoredReceipt| -> (RecordKey, Record) {
        (receipt.key, keeper.draft(Content::Value(receipt.value), Some(receipt.expires_ms)))
    };
    keeper.issue_drafts(receipts.into_iter().map(draft).collect()).map(drop)
}

fn fingerprint(transaction: &Transaction) -> [u8; 16] {
    let hash = Sha256::digest(codec::encode(&transaction.steps));
    std::array::from_fn(|place| hash[place])
}
