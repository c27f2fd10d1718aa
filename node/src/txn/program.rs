//! Runs the steps that concern one key. Nothing here reads or writes the store.

use bytes::Bytes;
use kruh_messages::{
    Rank, Record,
    txn::{KeyStep, ProgramResult},
};
use kruh_proto::{
    Condition, Content, Error, ErrorKind, Expiry, Live, Scalar, Version,
    txn::{Action, Add, Outcome},
};

use crate::{peers::ClusterTime, replication::Keeper};

/// A key as the steps so far have left it.
#[derive(Clone)]
pub(super) struct Row {
    live: Option<Live>,
    is_written: bool,
    /// No delete before the steps has had a later version. Only a keeper knows this.
    last_delete: Option<Version>,
}

impl Row {
    pub fn new(live: Option<Live>, last_delete: Option<Version>) -> Self {
        Self { live, is_written: false, last_delete }
    }

    pub fn into_live(self) -> Option<Live> {
        self.live
    }

    fn meets(&self, condition: Condition) -> bool {
        match condition {
            Condition::AbsentSince(version) => {
                self.live.is_none()
                    && !self.is_written
                    && self.last_delete.is_some_and(|last| last <= version)
            }
            _ => condition.holds(self.live.as_ref().map(|live| live.version)),
        }
    }

    fn write(&mut self, live: Option<Live>) {
        self.live = live;
        self.is_written = true;
    }

    pub fn written_value(&self) -> Option<&Bytes> {
        self.live.as_ref().filter(|_| self.is_written).map(|live| &live.value)
    }

    /// The record that the steps have made, if any of them wrote.
    pub fn draft(&self, keeper: &Keeper) -> Option<Record> {
        match self.live.clone() {
            _ if !self.is_written => None,
            None => Some(keeper.draft(Content::Tombstone, None)),
            Some(Live { version, value, expires_ms }) => {
                let rank = Rank { accepted: keeper.epoch(), version };
                Some(Record { rank, content: Content::Value(value), expires_ms })
            }
        }
    }
}

/// The steps would read more than they may.
pub(super) struct ReadsTooMuch;

pub(super) struct Runner<V> {
    pub next_version: V,
    /// This must be known if a step has an expiry.
    pub time: Option<ClusterTime>,
    /// A value counts each time that a step reads it, so this bounds both the work and the answer.
    pub read_bytes_left: usize,
}

pub(super) fn reads_value(steps: &[KeyStep]) -> bool {
    steps.iter().any(|step| step.action.reads_value())
}

/// Whether the steps come to the same whatever the row was.
pub(super) fn is_blind(steps: &[KeyStep]) -> bool {
    let overwrites = |step: &KeyStep| matches!(step.action, Action::Put(..) | Action::Delete);
    steps.iter().all(|step| step.condition.is_none() && overwrites(step))
}

pub(super) fn needs_time(steps: &[KeyStep]) -> bool {
    steps.iter().any(|step| step.action.expiry().is_some())
}

impl<V: Fn() -> Version> Runner<V> {
    /// If a step fails, `row` stays as it was.
    pub fn run(&mut self, steps: &[KeyStep], row: &mut Row) -> Result<ProgramResult, ReadsTooMuch> {
        let was_present = row.live.is_some();
        let mut next = row.clone();
        let mut outcomes = Vec::new();
        for step in steps {
            if let Some(live) = next.live.as_ref().filter(|_| step.action.reads_value()) {
                let left = self.read_bytes_left.checked_sub(live.value.len());
                self.read_bytes_left = left.ok_or(ReadsTooMuch)?;
            }
            match self.take(step, &mut next) {
                Ok(outcome) => outcomes.push(outcome),
                Err(error) => {
                    let failure = Some(error.in_step(step.number));
                    return Ok(ProgramResult { was_present, outcomes, failure });
                }
            }
        }
        *row = next;
        Ok(ProgramResult { was_present, outcomes, failure: None })
    }

    fn take(&self, step: &KeyStep, row: &mut Row) -> Result<Outcome, Error> {
        let current = row.live.as_ref().map(|live| live.version);
        if step.condition.is_some_and(|condition| !row.meets(condition)) {
            return Err(Condition::failure(current));
        }
        Ok(match &step.action {
            Action::Get => Outcome::Found(row.live.clone()),
            Action::Check => Outcome::Done,
            Action::CheckPrefixAbsent if current.is_some() => return Err(prefix_is_taken()),
            Action::CheckPrefixAbsent | Action::CheckNoOtherKeys => Outcome::Done,
            Action::Put(value, expiry) => {
                Outcome::Written(self.put(row, value.clone(), *expiry)?)
            }
            Action::Delete => {
                row.write(None);
                Outcome::Done
            }
            Action::Add(add) => self.add(row, add)?,
            Action::Expire(expiry) => match row.live.clone() {
                Some(live) => Outcome::Written(self.put(row, live.value, *expiry)?),
                None => Outcome::Found(None),
            },
        })
    }

    fn put(&self, row: &mut Row, value: Bytes, expiry: Option<Expiry>) -> Result<Version, Error> {
        Content::check_value(&value)?;
        let version = (self.next_version)();
        let expires_ms = expiry.zip(self.time).map(|(expiry, time)| time.moment_of(expiry));
        let live = match expires_ms {
            // A value that has expired already is a delete.
            Some(None) => None,
            expires_ms => Some(Live { version, value, expires_ms: expires_ms.flatten() }),
        };
        row.write(live);
        Ok(version)
    }

    fn add(&self, row: &mut Row, add: &Add) -> Result<Outcome, Error> {
        let before = row.live.take();
        let value = before.as_ref().map(|live| &live.value);
        if add.is_strict && !kruh_sql::holds_plain_integer(value, add.field.as_deref()) {
            return Err(Error::invalid("the number is not an integer in its shortest form"));
        }
        let (value, sum) = kruh_sql::add_to(value, add.field.as_deref(), &add.by)?;
        check_bounds(&sum, add)?;
        let version = self.put(row, value, add.expiry.filter(|_| before.is_none()))?;
        if let Some((before, after)) = before.zip(row.live.as_mut()) {
            after.expires_ms = before.expires_ms;
        }
        Ok(Outcome::Added(version, sum))
    }
}

fn check_bounds(sum: &Scalar, add: &Add) -> Result<(), Error> {
    let (side, bound) = match (&add.min, &add.max) {
        (Some(min), _) if sum < min => ("below the minimum", min),
        (_, Some(max)) if sum > max => ("above the maximum", max),
        _ => return Ok(()),
    };
    let [sum, bound] = [sum, bound].map(|number| number.number_text().unwrap_or_default());
    let cause = format!("condition not met: the sum would be {sum}, which is {side} of {bound}");
    Err(Error::new(ErrorKind::ConditionFailed, cause))
}

pub(super) fn prefix_is_taken() -> Error {
    Error::new(ErrorKind::ConditionFailed, "condition not met: a key has this prefix")
}
