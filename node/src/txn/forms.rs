//! The keys and the stored forms of the records that transactions keep. Data format 2 fixes both,
//! whatever becomes of the messages. Only a receipt's fingerprint depends on the messages.

use std::{io, ops::Range};

use bytes::Bytes;
use kruh_messages::{Rank, Record, txn::TxnId};
use kruh_proto::{
    Content, Error, ErrorKind, Id, Live, OwnRecord, Prefix, RecordKey, Scalar, TableName, Version,
    codec,
    txn::{Outcome, RequestId},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    home::Decision,
    intents::{Intent, Intents, Purpose},
    receipt::{Receipt, StoredReceipt},
};
use crate::storage::{Form, Stored, damaged};

/// A placed record's key begins with its kind and its position.
const PLACE_BYTES: usize = 9;

fn placed(kind: OwnRecord, position: Id, name: &[u8]) -> RecordKey {
    RecordKey::own(kind, &[&position.top().to_be_bytes(), name].concat())
}

/// The keys of all the records of one kind in a shard.
pub(super) fn keys_in(kind: OwnRecord, shard: Prefix) -> Range<Vec<u8>> {
    let first = placed(kind, shard.start(), &[]).bytes().to_vec();
    match shard.span().end().checked_add(1) {
        Some(next) => first..placed(kind, Id::from_top(next), &[]).bytes().to_vec(),
        None => first..vec![kind as u8 + 1],
    }
}

/// An intent of its own lies at its row's position, so that the two always share a shard.
pub(super) fn intent_key(row: &RecordKey) -> RecordKey {
    placed(OwnRecord::Intent, row.position(), row.bytes())
}

/// The shard's first half has the same key. No row's key is as short as the slot's number.
pub(super) fn slot_key(shard: Prefix, slot: u8) -> RecordKey {
    placed(OwnRecord::Intent, shard.start(), &[slot])
}

pub(super) fn is_slot(intent: &RecordKey) -> bool {
    intent.bytes().len() == PLACE_BYTES + 1
}

pub(super) fn decision_key(txn: TxnId) -> RecordKey {
    placed(OwnRecord::Decision, txn.position(), &txn.stamp.to_stored())
}

pub(super) fn receipt_key(first_key: &RecordKey, id: &RequestId) -> RecordKey {
    let hash = Sha256::digest(codec::encode(&(first_key.bytes(), id.bytes())));
    placed(OwnRecord::Receipt, first_key.position(), &hash)
}

/// The shard's first half has the same key.
pub(super) fn table_locks_key(shard: Prefix) -> RecordKey {
    placed(OwnRecord::TableLocks, shard.start(), &[])
}

impl Stored for TxnId {
    type Form = (u64, Form<Version>);

    fn to_form(&self) -> Self::Form {
        (self.home, self.stamp.to_form())
    }

    fn from_form((home, stamp): Self::Form) -> io::Result<Self> {
        Ok(Self { home, stamp: Version::from_form(stamp)? })
    }
}

impl Stored for Prefix {
    type Form = (u64, u8);

    fn to_form(&self) -> Self::Form {
        (*self.span().start(), self.depth())
    }

    fn from_form(form: Self::Form) -> io::Result<Self> {
        form.try_into().map_err(damaged)
    }
}

impl Stored for TableName {
    type Form = String;

    fn to_form(&self) -> Self::Form {
        self.to_string()
    }

    fn from_form(name: Self::Form) -> io::Result<Self> {
        name.try_into().map_err(damaged)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum PurposeForm {
    Read,
    Write(Form<Rank>, Option<Bytes>, Option<u64>),
    Primary(Form<Version>, Vec<Form<Prefix>>),
}

pub(super) fn stored_bytes(intent: &Intent) -> usize {
    codec::encoded_len(&intent.to_form())
}

impl Stored for Intents {
    type Form = (Form<TxnId>, Vec<Form<Intent>>);

    fn to_form(&self) -> Self::Form {
        (self.txn.to_form(), self.rows.to_form())
    }

    fn from_form((txn, rows): Self::Form) -> io::Result<Self> {
        Ok(Self { txn: TxnId::from_form(txn)?, rows: Vec::from_form(rows)? })
    }
}

impl Stored for Intent {
    type Form = (Bytes, PurposeForm);

    fn to_form(&self) -> Self::Form {
        let purpose = match &self.purpose {
            Purpose::Read => PurposeForm::Read,
            Purpose::Write(Record { rank, content, expires_ms }) => {
                PurposeForm::Write(rank.to_form(), content.value().cloned(), *expires_ms)
            }
            Purpose::Primary { version, others } => {
                PurposeForm::Primary(version.to_form(), others.to_form())
            }
        };
        (self.row.bytes().clone(), purpose)
    }

    fn from_form((row, purpose): Self::Form) -> io::Result<Self> {
        let purpose = match purpose {
            PurposeForm::Read => Purpose::Read,
            PurposeForm::Write(rank, value, expires_ms) => {
                let content = value.map_or(Content::Tombstone, Content::Value);
                Purpose::Write(Record { rank: Rank::from_form(rank)?, content, expires_ms })
            }
            PurposeForm::Primary(version, others) => Purpose::Primary {
                version: Version::from_form(version)?,
                others: Vec::from_form(others)?,
            },
        };
        Ok(Self { row: row.try_into().map_err(damaged)?, purpose })
    }
}

impl Stored for Decision {
    type Form = (Form<TxnId>, Vec<Form<Prefix>>, Vec<Form<StoredReceipt>>);

    fn to_form(&self) -> Self::Form {
        (self.txn.to_form(), self.parts.to_form(), self.receipts.to_form())
    }

    fn from_form((txn, parts, receipts): Self::Form) -> io::Result<Self> {
        Ok(Self {
            txn: TxnId::from_form(txn)?,
            parts: Vec::from_form(parts)?,
            receipts: Vec::from_form(receipts)?,
        })
    }
}

impl Stored for StoredReceipt {
    type Form = (Bytes, Bytes, u64);

    fn to_form(&self) -> Self::Form {
        (self.key.bytes().clone(), self.value.clone(), self.expires_ms)
    }

    fn from_form((key, value, expires_ms): Self::Form) -> io::Result<Self> {
        Ok(Self { key: key.try_into().map_err(damaged)?, value, expires_ms })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum AnswerForm {
    Done(Vec<Form<Outcome>>),
    /// Each failure has its step and its message.
    ConditionFailed(u32, String),
    TooLarge(u32, String),
    Invalid(u32, String),
}

impl Stored for Receipt {
    type Form = ([u8; 16], AnswerForm);

    fn to_form(&self) -> Self::Form {
        let error = match &self.answer {
            Ok(outcomes) => return (self.fingerprint, AnswerForm::Done(outcomes.to_form())),
            Err(error) => error,
        };
        let failure = match error.kind() {
            ErrorKind::ConditionFailed => AnswerForm::ConditionFailed,
            ErrorKind::TooLarge => AnswerForm::TooLarge,
            _ => AnswerForm::Invalid,
        };
        (self.fingerprint, failure(error.step().unwrap_or(0) as u32, error.to_string()))
    }

    fn from_form((fingerprint, answer): Self::Form) -> io::Result<Self> {
        let failure = |kind, step, message| Err(Error::new(kind, message).in_step(step));
        let answer = match answer {
            AnswerForm::Done(outcomes) => Ok(Vec::from_form(outcomes)?),
            AnswerForm::ConditionFailed(step, text) => {
                failure(ErrorKind::ConditionFailed, step, text)
            }
            AnswerForm::TooLarge(step, text) => failure(ErrorKind::TooLarge, step, text),
            AnswerForm::Invalid(step, text) => failure(ErrorKind::Invalid, step, text),
        };
        Ok(Self { fingerprint, answer })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum OutcomeForm {
    Absent,
    Found(Form<Version>, Bytes, Option<u64>),
    Done,
    Written(Form<Version>),
    /// The number is in decimal.
    Added(Form<Version>, String),
}

impl Stored for Outcome {
    type Form = OutcomeForm;

    fn to_form(&self) -> Self::Form {
        match self {
            Self::Found(None) => OutcomeForm::Absent,
            Self::Found(Some(live)) => {
                OutcomeForm::Found(live.version.to_form(), live.value.clone(), live.expires_ms)
            }
            Self::Done => OutcomeForm::Done,
            Self::Written(version) => OutcomeForm::Written(version.to_form()),
            Self::Added(version, number) => {
                OutcomeForm::Added(version.to_form(), number.number_text().unwrap_or_default())
            }
        }
    }

    fn from_form(form: Self::Form) -> io::Result<Self> {
        Ok(match form {
            OutcomeForm::Absent => Self::Found(None),
            OutcomeForm::Found(version, value, expires_ms) => {
                Self::Found(Some(Live { version: Version::from_form(version)?, value, expires_ms }))
            }
            OutcomeForm::Done => Self::Done,
            OutcomeForm::Written(version) => Self::Written(Version::from_form(version)?),
            OutcomeForm::Added(version, number) => {
                let number =
                    Scalar::number(number.as_bytes()).ok_or_else(|| damaged("a number"))?;
                Self::Added(Version::from_form(version)?, number)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use kruh_proto::{
        Epoch, Key,
        txn::{Action, Step, Transaction},
    };

    use super::*;

    #[test]
    fn records_keep_their_keys_and_bytes() {
        let (table, key) = ("t".parse().unwrap(), Key::new(b"k").unwrap());
        let row = RecordKey::new(&table, &key);
        let epoch = Epoch { generation: 2, round: 3 };
        let version = Version::new(epoch, 4);
        let txn = TxnId { home: row.position().top(), stamp: version };
        let id = RequestId::new(b"id").unwrap();
        let keys = [intent_key(&row), decision_key(txn), receipt_key(&row, &id)];
        let shard = Prefix::around(row.position(), 6);
        assert!(keys.iter().all(|key| key.position().top() == txn.home));
        assert!(keys_in(OwnRecord::Intent, shard).contains(&keys[0].bytes().to_vec()));
        let slot = slot_key(shard, 7);
        assert!(is_slot(&slot) && !is_slot(&keys[0]));
        assert_eq!(format!("{:x}", slot.bytes()), "05c40000000000000007");

        let rank = Rank { accepted: epoch, version };
        let draft = Record { rank, content: Content::Value("v".into()), expires_ms: Some(5) };
        let step = Step { table, key, condition: None, action: Action::Put("v".into(), None) };
        let outcomes = vec![Outcome::Written(version), Outcome::Added(version, Scalar::Real(0.5))];
        let receipt = Receipt::new(&Transaction::of_one(step, Some(id)), Ok(outcomes));
        let intent =
            |purpose| Intents { txn, rows: vec![Intent { row: row.clone(), purpose }] }.to_stored();
        let stored = StoredReceipt { key: row.clone(), value: "r".into(), expires_ms: 6 };
        let values = [
            intent(Purpose::Read),
            intent(Purpose::Write(draft)),
            intent(Purpose::Primary { version, others: vec![shard] }),
            Decision { txn, parts: vec![shard], receipts: vec![stored] }.to_stored(),
            receipt.to_stored(),
        ];
        let all = keys.iter().map(RecordKey::bytes).chain(&values);
        assert_eq!(
            all.map(|bytes| format!("{bytes:x}")).collect::<Vec<_>>(),
            [
                "05c5e4e62049a78f7074006b",
                "06c5e4e62049a78f70020304",
                "07c5e4e62049a78f70f66ec167970568006f7b67061522593d62e165dd9964ec894113511361ef27ad",
                "fd708fa74920e6e4c5020304010374006b00",
                "fd708fa74920e6e4c5020304010374006b0102030203040101760105",
                "fd708fa74920e6e4c5020304010374006b0202030401fd00000000000000c406",
                "fd708fa74920e6e4c502030401fd00000000000000c406010374006b017206",
                "1f67c27cb4e7027ab2f66c51973e8fd80002030203040402030403302e35"
            ]
        );
    }
}
