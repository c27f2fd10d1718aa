//! Checks what clients saw of one key against a register, with Porcupine.

use std::time::Duration;

use kruh_proto::Version;
use porcupine_rs::{Model, Operation};

/// Every write has a value of its own, so a value also stands for its version.
type Value = Option<String>;

#[derive(Debug, Clone)]
pub enum Step {
    Read(Value),
    /// `expected` is the value that a condition asked for.
    Wrote {
        new: Value,
        expected: Option<Value>,
    },
    ConditionFailed {
        expected: Value,
    },
    /// It takes effect at any later time, or never.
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
    /// Of the value that was read or written.
    pub version: Option<Version>,
}

#[derive(Clone)]
struct Register;

impl Model for Register {
    type State = Value;
    type Op = Step;
    type Metadata = ();

    fn init() -> Value {
        None
    }

    fn step(state: &Value, step: &Step) -> (bool, Value) {
        let holds =
            |expected: &Option<Value>| expected.as_ref().is_none_or(|expected| expected == state);
        match step {
            Step::Read(value) => (value == state, state.clone()),
            Step::Wrote { new, expected } => (holds(expected), new.clone()),
            Step::ConditionFailed { expected } => (expected != state, state.clone()),
            Step::InDoubt { new, expected } => {
                (true, if holds(expected) { new } else { state }.clone())
            }
        }
    }
}

pub fn is_linearizable(events: &[Event]) -> bool {
    let operation = |event: &Event| Operation::<Register> {
        client_id: None,
        call_time: event.start.as_micros() as i64,
        // Placed after everything else, a write in doubt is one that never took effect.
        return_time: if let Step::InDoubt { .. } = event.step {
            i64::MAX
        } else {
            event.end.as_micros() as i64
        },
        op: event.step.clone(),
        metadata: None,
    };
    porcupine_rs::check_operations(&events.iter().map(operation).collect::<Vec<_>>())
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
    let value = |text: &str| Some(text.to_owned());
    let check = |steps: &[Step]| {
        let event = |(at, step): (u64, &Step)| Event {
            start: Duration::from_secs(2 * at),
            end: Duration::from_secs(2 * at + 1),
            step: step.clone(),
            version: None,
        };
        is_linearizable(&(0..).zip(steps).map(event).collect::<Vec<_>>())
    };
    let (wrote, read) =
        (|text| Step::Wrote { new: value(text), expected: None }, |text| Step::Read(value(text)));
    let in_doubt = Step::InDoubt { new: value("b"), expected: None };
    assert!(check(&[wrote("a"), in_doubt.clone(), read("a"), read("b")]));
    assert!(check(&[wrote("a"), in_doubt.clone(), read("a")]));
    assert!(!check(&[wrote("a"), in_doubt, read("b"), read("a")]));
    assert!(!check(&[wrote("a"), wrote("b"), read("a")]));
    assert!(!check(&[wrote("a"), Step::Read(None)]));
    assert!(!check(&[wrote("a"), Step::ConditionFailed { expected: value("a") }]));
}
