//! Sorts a transaction's steps by key, and puts the keys' results together again.

use std::collections::BTreeMap;

use kruh_messages::txn::{KeyStep, Program, ProgramResult};
use kruh_proto::{
    Error, Key, Live, Prefix, RecordKey, TableName, Version, limits,
    txn::{Outcome, Transaction, reads_too_much},
};

use super::{
    program::{ReadsTooMuch, Row, Runner, prefix_is_taken, reads_value},
    receipt::Answer,
};
use crate::replication::lock_order;

pub(crate) struct Plan {
    /// One for each key, in the order of locks.
    pub(super) programs: Vec<Program>,
    pub(super) prefixes: Vec<PrefixCheck>,
    steps: usize,
}

/// A step that needs a prefix to be free. Each key that the transaction names under the prefix checks
/// itself at that step. There is no other key if the table has no more of them than those.
pub(super) struct PrefixCheck {
    number: u32,
    pub table: TableName,
    pub prefix: Key,
    /// The places of those keys' programs.
    pub named: Vec<usize>,
}

impl Plan {
    pub fn new(transaction: &Transaction) -> Self {
        let keys: Vec<_> = transaction.steps.iter().map(|step| step.record_key()).collect();
        let mut distinct = keys.clone();
        distinct.sort_by_cached_key(lock_order);
        distinct.dedup();
        let places: BTreeMap<_, _> = distinct.iter().cloned().zip(0..).collect();
        let mut programs: Vec<_> =
            distinct.into_iter().map(|key| Program { key, steps: Vec::new() }).collect();
        let mut prefixes = Vec::new();
        for ((number, step), key) in (0..).zip(&transaction.steps).zip(&keys) {
            let mut concerned = vec![places[key]];
            if step.action.checks_prefix() {
                let later = places.range(key..);
                let named = later.take_while(|(other, _)| other.bytes().starts_with(key.bytes()));
                concerned = named.map(|(_, place)| *place).collect();
                let (table, prefix) = (step.table.clone(), step.key.clone());
                prefixes.push(PrefixCheck { number, table, prefix, named: concerned.clone() });
            }
            for place in concerned {
                let step =
                    KeyStep { number, condition: step.condition, action: step.action.clone() };
                programs[place].steps.push(step);
            }
        }
        Self { programs, prefixes, steps: transaction.steps.len() }
    }

    /// Each key once, with whether a step needs its value.
    pub fn keys(&self) -> Vec<(RecordKey, bool)> {
        let key = |program: &Program| (program.key.clone(), reads_value(&program.steps));
        self.programs.iter().map(key).collect()
    }

    /// The parts of the ring in which the transaction needs locks.
    pub(super) fn parts(&self) -> Vec<Prefix> {
        if !self.prefixes.is_empty() {
            return vec![Prefix::RING];
        }
        self.programs.iter().map(|program| Prefix::point(program.key.position())).collect()
    }

    /// The answer of a transaction that only reads, given the record of each of [`Self::keys`].
    pub fn answer_from(&self, records: Vec<Option<Live>>) -> Answer {
        let mut runner = Runner {
            next_version: || Version::ZERO,
            time: None,
            read_bytes_left: limits::TXN_BYTES,
        };
        let mut results = Vec::new();
        for (program, record) in self.programs.iter().zip(records) {
            let result = runner.run(&program.steps, &mut Row::new(record, None));
            results.push(result.map_err(|ReadsTooMuch| reads_too_much())?);
        }
        self.answer(results, &[])
    }

    /// `results` has one for each program, and `counts` the number of keys under each prefix. Of several
    /// failures the answer has the first, as if the steps had run in order.
    pub(super) fn answer(&self, results: Vec<ProgramResult>, counts: &[u64]) -> Answer {
        let mut failures: Vec<Error> =
            results.iter().filter_map(|result| result.failure.clone()).collect();
        for (check, &count) in self.prefixes.iter().zip(counts) {
            let named = check.named.iter().filter(|&&place| results[place].was_present);
            if count > named.count() as u64 {
                failures.push(prefix_is_taken().in_step(check.number));
            }
        }
        if let Some(first) = failures.into_iter().min_by_key(Error::step) {
            return Err(first);
        }
        let mut outcomes = vec![Outcome::Done; self.steps];
        for (program, result) in self.programs.iter().zip(results) {
            for (step, outcome) in program.steps.iter().zip(result.outcomes) {
                outcomes[step.number as usize] = outcome;
            }
        }
        Ok(outcomes)
    }
}
