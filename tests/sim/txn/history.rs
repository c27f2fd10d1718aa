//! Checks a whole history of transactions, single-key requests and queries for strict serializability.
//! That is linearizability of one object, the map of all keys, so Porcupine can decide it.

use std::time::Duration;

use porcupine_rs::{Model, Operation};

pub const KEYS: usize = 8;

pub type Value = Option<i64>;

/// What a request has shown or done, at one key or several.
#[derive(Debug, Clone, PartialEq)]
pub enum Fact {
    Has(usize, Value),
    Lacks(usize, Value),
    Becomes(usize, Value),
    /// An absent key counts as 0.
    Gains(usize, i64),
    IsBelow(usize, i64),
    IsAtLeast(usize, i64),
    AnyIsPresent(Vec<usize>),
}

#[derive(Debug, Clone)]
pub struct Event {
    pub start: Duration,
    pub end: Duration,
    /// They hold in order, at one moment.
    pub facts: Vec<Fact>,
    /// A transaction that failed has seen its own writes, and left none.
    pub has_effect: bool,
}

#[derive(Clone)]
struct Map;

impl Model for Map {
    type State = [Value; KEYS];
    type Op = Event;
    type Metadata = ();

    fn init() -> Self::State {
        [None; KEYS]
    }

    fn step(before: &Self::State, event: &Event) -> (bool, Self::State) {
        let mut map = *before;
        for fact in &event.facts {
            let holds = match *fact {
                Fact::Has(key, value) => map[key] == value,
                Fact::Lacks(key, value) => map[key] != value,
                Fact::IsBelow(key, bound) => map[key].unwrap_or(0) < bound,
                Fact::IsAtLeast(key, bound) => map[key].unwrap_or(0) >= bound,
                Fact::AnyIsPresent(ref keys) => keys.iter().any(|&key| map[key].is_some()),
                Fact::Becomes(key, value) => {
                    map[key] = value;
                    true
                }
                Fact::Gains(key, by) => {
                    map[key] = Some(map[key].unwrap_or(0) + by);
                    true
                }
            };
            if !holds {
                return (false, *before);
            }
        }
        (true, if event.has_effect { map } else { *before })
    }
}

pub fn is_strictly_serializable(events: &[Event]) -> bool {
    let operation = |event: &Event| Operation::<Map> {
        client_id: None,
        // Events that meet in one instant may have come in either order.
        call_time: 2 * event.start.as_micros() as i64,
        return_time: 2 * event.end.as_micros() as i64 + 1,
        op: event.clone(),
        metadata: None,
    };
    porcupine_rs::check_operations(&events.iter().map(operation).collect::<Vec<_>>())
}

#[test]
fn the_checker_catches_write_skew_a_torn_commit_and_a_stale_snapshot() {
    use Fact::*;
    let check = |events: &[(u64, u64, &[Fact])]| {
        let event = |&(start, end, facts): &(u64, u64, &[Fact])| {
            let [start, end] = [start, end].map(Duration::from_secs);
            Event { start, end, facts: facts.to_vec(), has_effect: true }
        };
        is_strictly_serializable(&events.iter().map(event).collect::<Vec<_>>())
    };
    let [one, two] = [Some(1), Some(2)];

    // Each reads the key that the other writes.
    let first: &[_] = &[Has(0, None), Becomes(1, one)];
    assert!(check(&[(0, 9, first), (0, 9, &[Has(1, one), Becomes(0, two)])]));
    assert!(!check(&[(0, 9, first), (0, 9, &[Has(1, None), Becomes(0, two)])]));

    let both: &[_] = &[Becomes(0, one), Becomes(1, two)];
    assert!(check(&[
        (0, 9, both),
        (1, 2, &[Has(0, None), Has(1, None)]),
        (3, 4, &[Has(0, one), Has(1, two)])
    ]));
    assert!(!check(&[(0, 9, both), (1, 2, &[Has(0, one), Has(1, None)])]));
    assert!(!check(&[(0, 9, both), (1, 2, &[Has(0, one)]), (3, 4, &[Has(1, None)])]));

    // The snapshot is a state that once was, but no longer when it was asked for.
    let empty: &[_] = &[Has(0, None), Has(1, None)];
    assert!(check(&[(0, 2, both), (1, 4, empty)]));
    assert!(!check(&[(0, 2, both), (3, 4, empty)]));

    // The later put without the earlier, and an add that counts twice.
    assert!(!check(&[
        (0, 1, &[Becomes(0, one)]),
        (2, 3, &[Becomes(1, two)]),
        (0, 9, &[Has(0, None), Has(1, two)])
    ]));
    assert!(!check(&[(0, 9, &[Gains(0, 1)]), (10, 11, &[Has(0, two)])]));
}
