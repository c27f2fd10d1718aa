//! Transactions as clients state them, and their answers.

pub mod json;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Condition, Content, Error, ErrorKind, Expiry, Key, Live, RecordKey, Scalar, TableName, Version,
    codec::list, limits,
};

/// Steps that run in order, each seeing the earlier ones. All take effect, or none.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Transaction {
    #[serde(deserialize_with = "list")]
    pub steps: Vec<Step>,
    pub id: Option<RequestId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub table: TableName,
    pub key: Key,
    pub condition: Option<Condition>,
    pub action: Action,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Get,
    /// Does nothing but test the step's condition.
    Check,
    /// Fails as a condition if any key starts with the step's key. This locks the whole table.
    CheckPrefixAbsent,
    Put(Bytes, Option<Expiry>),
    Delete,
    Add(Box<Add>),
    /// Sets or clears the expiry, and keeps the value.
    Expire(Option<Expiry>),
    /// Like [`Self::CheckPrefixAbsent`], but for the keys that the transaction names.
    CheckNoOtherKeys,
}

/// Adds to a number. One that is absent counts as 0.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Add {
    pub by: Scalar,
    /// The row's column that holds the number, unless that is the whole value.
    pub field: Option<String>,
    pub min: Option<Scalar>,
    pub max: Option<Scalar>,
    /// For a key that the step creates. Any other keeps its expiry.
    pub expiry: Option<Expiry>,
    /// The step fails unless the number is absent, or an integer in its shortest form. A field's name must
    /// match in its case too.
    pub is_strict: bool,
}

/// What one step gave.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// For a get, and for an expire that found no key.
    Found(Option<Live>),
    Done,
    Written(Version),
    Added(Version, Scalar),
}

/// An idempotency key: a client's name for a request, which then takes effect at most once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct RequestId(Bytes);

impl Transaction {
    pub fn of_one(step: Step, id: Option<RequestId>) -> Self {
        Self { steps: vec![step], id }
    }

    /// The key whose keeper coordinates the transaction, and remembers its id.
    pub fn first_key(&self) -> Option<RecordKey> {
        self.steps.first().map(Step::record_key)
    }

    /// Whether the transaction only looks at single keys, and so needs no lock and leaves no record.
    pub fn only_reads(&self) -> bool {
        let reads = |step: &Step| matches!(step.action, Action::Get | Action::Check);
        self.id.is_none() && self.steps.iter().all(reads)
    }

    /// Whether the answer can hold values.
    pub fn has_gets(&self) -> bool {
        self.steps.iter().any(|step| step.action == Action::Get)
    }

    /// Refuses a transaction that is malformed, or past a limit.
    pub fn check(&self) -> Result<(), Error> {
        if self.steps.is_empty() {
            return Err(Error::invalid("a transaction needs at least one step"));
        }
        if self.steps.len() > limits::TXN_STEPS {
            return Err(too_many_steps());
        }
        for (number, step) in self.steps.iter().enumerate() {
            step.check().map_err(|error| self.explain(error.in_step(number as u32)))?;
        }
        if self.steps.iter().map(Step::size).sum::<usize>() > limits::TXN_BYTES {
            let cause = format!(
                "a transaction has at most {} MiB of keys and values",
                limits::TXN_BYTES >> 20
            );
            return Err(Error::new(ErrorKind::TooLarge, cause));
        }
        let prefixes = self.steps.iter().filter(|step| step.action.checks_prefix());
        if prefixes.count() > limits::TXN_PREFIXES {
            let cause = format!("a transaction checks at most {} prefixes", limits::TXN_PREFIXES);
            return Err(Error::new(ErrorKind::TooLarge, cause));
        }
        Ok(())
    }

    /// Has the message of a step's error name the step, if there are several.
    pub fn explain(&self, error: Error) -> Error {
        let Some(number) = error.step().filter(|_| self.steps.len() > 1) else { return error };
        let Some(Step { table, key, .. }) = self.steps.get(number) else { return error };
        let key = String::from_utf8_lossy(key.bytes());
        let message = format!("step {number}, on {key:?} in {table}: {error}");
        Error::new(error.kind(), message).in_step(number as u32)
    }
}

impl Step {
    pub fn record_key(&self) -> RecordKey {
        RecordKey::new(&self.table, &self.key)
    }

    pub fn size(&self) -> usize {
        let content = match &self.action {
            Action::Put(value, _) => value.len(),
            Action::Add(add) => add.field.as_ref().map_or(0, String::len),
            _ => 0,
        };
        self.key.bytes().len() + content
    }

    fn check(&self) -> Result<(), Error> {
        match &self.action {
            Action::Check if self.condition.is_none() => {
                Err(Error::invalid("a check needs a condition"))
            }
            action if action.checks_prefix() && self.condition.is_some() => {
                Err(Error::invalid("a prefix can only be checked for absence"))
            }
            Action::Put(value, _) if value.len() > limits::VALUE_BYTES => {
                Err(limits::value_too_large())
            }
            Action::Add(add) => add.check(),
            _ => Ok(()),
        }
    }
}

impl Outcome {
    /// The version that the step has given its key.
    pub fn version(&self) -> Option<Version> {
        match self {
            Self::Written(version) | Self::Added(version, _) => Some(*version),
            Self::Found(_) | Self::Done => None,
        }
    }
}

impl Action {
    /// A put or a delete.
    pub fn write(content: Content, expiry: Option<Expiry>) -> Self {
        match content {
            Content::Value(value) => Self::Put(value, expiry),
            Content::Tombstone => Self::Delete,
        }
    }

    pub fn writes(&self) -> bool {
        !matches!(self, Self::Get | Self::Check) && !self.checks_prefix()
    }

    pub fn checks_prefix(&self) -> bool {
        matches!(self, Self::CheckPrefixAbsent | Self::CheckNoOtherKeys)
    }

    pub fn reads_value(&self) -> bool {
        matches!(self, Self::Get | Self::Add(_) | Self::Expire(_))
    }

    pub fn expiry(&self) -> Option<Expiry> {
        match self {
            Self::Put(_, expiry) | Self::Expire(expiry) => *expiry,
            Self::Add(add) => add.expiry,
            _ => None,
        }
    }
}

impl Add {
    pub fn new(by: Scalar) -> Self {
        Self { by, field: None, min: None, max: None, expiry: None, is_strict: false }
    }

    fn check(&self) -> Result<(), Error> {
        for number in [&self.by].into_iter().chain(&self.min).chain(&self.max) {
            if !number.nearest_real().is_some_and(f64::is_finite) {
                return Err(Error::invalid("an add takes only finite numbers"));
            }
        }
        if self.min.as_ref().zip(self.max.as_ref()).is_some_and(|(min, max)| min > max) {
            return Err(Error::invalid("min is above max"));
        }
        match self.field.as_deref() {
            Some("") => Err(Error::invalid("the field's name is empty")),
            Some(name @ ("_key" | "_value")) => Err(Error::invalid(format!(
                "{name} is no field; an add without a field changes the whole value"
            ))),
            _ => Ok(()),
        }
    }
}

impl RequestId {
    pub fn new(id: &[u8]) -> Result<Self, Error> {
        Bytes::copy_from_slice(id).try_into()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }
}

impl TryFrom<Bytes> for RequestId {
    type Error = Error;

    fn try_from(id: Bytes) -> Result<Self, Error> {
        match id.len() {
            1..=limits::REQUEST_ID_BYTES => Ok(Self(id)),
            length => Err(Error::invalid(format!(
                "an idempotency key has 1 to {} bytes, and this one has {length}",
                limits::REQUEST_ID_BYTES
            ))),
        }
    }
}

fn too_many_steps() -> Error {
    let cause = format!("a transaction has at most {} steps", limits::TXN_STEPS);
    Error::new(ErrorKind::TooLarge, cause)
}

/// The error for steps that read more than [`limits::TXN_BYTES`].
pub fn reads_too_much() -> Error {
    let cause = format!("a transaction reads at most {} MiB of values", limits::TXN_BYTES >> 20);
    Error::new(ErrorKind::TooLarge, cause)
}
