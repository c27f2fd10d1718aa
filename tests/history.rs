//! Checks what clients saw of one key against a register, with Porcupine.
//!
//! Every put has a value of its own. A write in doubt may take effect at any later time, and the
//! search would double with each one. So they are settled first, by what was seen of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kruh_proto::Version;
use porcupine_rs::{Model, Operation};

type Value = Option<String>;

#[derive(Debug, Clone)]
pub enum Step {
    Read(Value),
    /// `expected` is the value that a condition asked for.
    Wrote {
        new: Value,
        expected: Option<Value>,
    },
    /// A failed condition is a read too, of the event's version.
    ConditionFailed {
        expected: Value,
    },
    /// The write takes effect at any later time, or never.
    InDoubt {
        new: Value,
        expected: Option<Value>,
    },
}

#[derive(Debug, Clone)]
pub struct Event {
    pub start: Duration,
    pub end: Duration,
    pub step: Step,
    /// Of the value that was read or written, or that failed a condition.
    pub version: Option<Version>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Register {
    value: Value,
    /// Deletes in doubt that have not been needed to explain an absence: those without a condition,
    /// and the values that the others ask for.
    deletes: usize,
    deletes_of: BTreeSet<String>,
}

impl Register {
    fn has(&mut self, wanted: &Value) -> bool {
        if let (Some(value), None) = (&self.value, wanted)
            && (self.deletes_of.remove(value)
                || self.deletes.checked_sub(1).map(|left| self.deletes = left).is_some())
        {
            self.value = None;
        }
        self.value == *wanted
    }
}

impl Model for Register {
    type State = Self;
    type Op = Step;
    type Metadata = ();

    fn init() -> Self {
        Self::default()
    }

    fn step(before: &Self, step: &Step) -> (bool, Self) {
        let mut after = before.clone();
        let is_possible = match step {
            Step::Read(value) => after.has(value),
            Step::Wrote { new, expected } => {
                let holds = expected.as_ref().is_none_or(|expected| after.has(expected));
                after.value = new.clone();
                holds
            }
            Step::InDoubt { expected, .. } => {
                after.deletes += usize::from(expected.is_none());
                after.deletes_of.extend(expected.clone().flatten());
                true
            }
            // `settle` leaves only those whose condition in fact held.
            Step::ConditionFailed { .. } => false,
        };
        (is_possible, after)
    }
}

/// Failed conditions become reads. A put in doubt took effect if its value was seen, and else might
/// as well not have. A delete in doubt becomes the moment from which it can explain an absence.
fn settle(events: &[Event]) -> Vec<Event> {
    let mut values = BTreeMap::new();
    for event in events {
        if let (Some(version), Step::Read(value) | Step::Wrote { new: value, .. }) =
            (event.version, &event.step)
        {
            values.insert(version, value.clone());
        }
    }
    let was_seen: BTreeSet<_> = values.values().cloned().collect();
    let unseen_puts: Vec<_> = (events.iter())
        .filter(|event| matches!(&event.step, Step::InDoubt { new: new @ Some(_), .. } if !was_seen.contains(new)))
        .collect();

    let (mut settled, mut first_seen) = (Vec::new(), BTreeMap::new());
    let mut by_end: Vec<_> = events.iter().collect();
    by_end.sort_by_key(|event| event.end);
    for event in by_end {
        let found = match (&event.step, event.version) {
            (Step::Read(found), _) => found.clone(),
            (Step::ConditionFailed { .. }, None) => None,
            (Step::ConditionFailed { .. }, Some(version)) => (values.entry(version))
                .or_insert_with(|| {
                    // Only its version was seen, so it may be any of the puts that were not.
                    let (new, start) =
                        (Some(version.to_string()), unseen_puts.iter().map(|put| put.start).min());
                    let step = Step::Wrote { new: new.clone(), expected: None };
                    let start = start.filter(|&start| start <= event.end);
                    settled.extend(start.map(|start| Event { start, step, ..event.clone() }));
                    new
                })
                .clone(),
            _ => continue,
        };
        first_seen.entry(found.clone()).or_insert(event.end);
        let step = match &event.step {
            Step::ConditionFailed { expected } if *expected == found => event.step.clone(),
            _ => Step::Read(found),
        };
        settled.push(Event { step, ..event.clone() });
    }
    settled.extend(events.iter().filter_map(|event| match event.step.clone() {
        Step::Wrote { .. } => Some(event.clone()),
        Step::InDoubt { new: None, .. } => Some(Event { end: event.start, ..event.clone() }),
        Step::InDoubt { new, expected } => {
            let end = event.start.max(*first_seen.get(&new)?);
            Some(Event { end, step: Step::Wrote { new, expected }, ..event.clone() })
        }
        Step::Read(_) | Step::ConditionFailed { .. } => None,
    }));
    settled
}

pub fn is_linearizable(events: &[Event]) -> bool {
    let operation = |event: Event| Operation::<Register> {
        client_id: None,
        // Steps that meet in one instant may have come in either order.
        call_time: 2 * event.start.as_micros() as i64,
        return_time: 2 * event.end.as_micros() as i64 + 1,
        op: event.step,
        metadata: None,
    };
    porcupine_rs::check_operations(&settle(events).into_iter().map(operation).collect::<Vec<_>>())
}

/// Whether each write has a higher version than all that were seen before it began.
pub fn versions_grow(events: &[Event]) -> bool {
    let mut writes = events.iter().filter(|event| matches!(event.step, Step::Wrote { .. }));
    writes.all(|write| {
        let earlier = events.iter().filter(|event| event.end < write.start);
        write.version.is_none() || earlier.map(|event| event.version).max() < Some(write.version)
    })
}

#[test]
fn the_checker_tells_good_histories_from_bad() {
    // Each value is its own version's counter, and 0 is none.
    let value = |n: u64| (n > 0).then(|| n.to_string());
    let check = |steps: &[(Step, u64)]| {
        let event = |(at, (step, n)): (u64, &(Step, u64))| Event {
            start: Duration::from_secs(2 * at),
            end: Duration::from_secs(2 * at + 1),
            step: step.clone(),
            version: (*n > 0).then(|| Version::new(Default::default(), *n)),
        };
        is_linearizable(&(0..).zip(steps).map(event).collect::<Vec<_>>())
    };
    let wrote = |n| (Step::Wrote { new: value(n), expected: None }, n);
    let read = |n| (Step::Read(value(n)), n);
    let doubt = |n, expected: Option<u64>| {
        (Step::InDoubt { new: value(n), expected: expected.map(value) }, 0)
    };
    let failed = |expected, found| (Step::ConditionFailed { expected: value(expected) }, found);

    assert!(check(&[wrote(1), doubt(2, None), read(1), read(2)]));
    assert!(check(&[wrote(1), doubt(2, None), read(1)]));
    assert!(check(&[wrote(1), doubt(2, None), failed(1, 2)]));
    assert!(check(&[wrote(1), doubt(0, None), read(1), wrote(2), read(0)]));
    assert!(check(&[wrote(1), doubt(0, Some(1)), failed(1, 0)]));

    assert!(!check(&[wrote(1), wrote(2), read(1)]));
    assert!(!check(&[wrote(1), read(0)]));
    assert!(!check(&[wrote(1), read(2), doubt(2, None)]));
    assert!(!check(&[wrote(1), doubt(2, None), read(2), read(1)]));
    assert!(!check(&[wrote(1), doubt(3, Some(1)), wrote(2), read(2), read(3), read(2)]));
    assert!(!check(&[wrote(1), failed(1, 1)]));
    assert!(!check(&[wrote(1), failed(1, 2)]));
    assert!(!check(&[wrote(1), doubt(2, None), failed(1, 2), read(1)]));
    assert!(!check(&[wrote(1), doubt(0, None), read(0), read(1)]));
    assert!(!check(&[wrote(1), doubt(0, None), read(0), wrote(2), read(0)]));
    assert!(!check(&[wrote(1), doubt(0, Some(1)), wrote(2), read(0)]));
    assert!(!check(&[wrote(1), read(0), doubt(0, None)]));
}
