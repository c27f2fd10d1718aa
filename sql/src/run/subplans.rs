//! The value of a subquery. One that reads outer values runs once for each set of them, while there is room to
//! remember its answers.

use std::{collections::BTreeMap, rc::Rc, sync::Arc};

use kruh_types::{Error, Scalar, codec};

use super::{
    Resources, Runner, Stop, finished,
    resources::Lease,
    sorter::{Sorted, Sorter},
};
use crate::{convert::boolean, expr::SubqueryKind, order::sort_key, plan::logical::Subplan};

const BUDGET_PARTS: usize = 16;
/// What an answer takes in its tree, besides its operands and its text.
const ANSWER_BYTES: usize = 128;

pub(super) struct Answers {
    lease: Lease,
    bytes: usize,
    /// By the subquery's number and its operands. Those are encoded, since 1 and 1.0 can give different answers.
    known: BTreeMap<Vec<u8>, Scalar>,
    /// The values of each `IN` that reads no outer value.
    sets: BTreeMap<usize, Rc<Sorted>>,
}

impl Answers {
    pub fn new(resources: &Arc<dyn Resources>) -> Self {
        Self {
            lease: Lease::new(resources, BUDGET_PARTS),
            bytes: 0,
            known: BTreeMap::new(),
            sets: BTreeMap::new(),
        }
    }

    fn remember(&mut self, key: Vec<u8>, answer: &Scalar) {
        self.bytes += ANSWER_BYTES + key.len() + answer.size();
        if self.lease.covers(self.bytes) {
            self.known.insert(key, answer.clone());
        } else {
            self.known.clear();
            self.bytes = 0;
        }
    }
}

pub(super) fn value(
    runner: &Runner,
    number: usize,
    mut operands: Vec<Scalar>,
) -> Result<Scalar, Error> {
    let subplan = &runner.program.symbols.subplans[number];
    if subplan.kind == SubqueryKind::In && subplan.parameters.is_empty() {
        return membership(&*set_of(runner, number)?, &operands[0]);
    }
    let mut key = Vec::new();
    codec::encode_into(&(number, &operands), &mut key);
    if let Some(answer) = runner.answers.borrow().known.get(&key) {
        return Ok(answer.clone());
    }
    let arguments = operands.split_off(operands.len() - subplan.parameters.len());
    runner.load(subplan.parameters.iter().copied(), arguments);
    let answer = search(runner, subplan, operands.first())?;
    runner.answers.borrow_mut().remember(key, &answer);
    Ok(answer)
}

/// Runs the subquery until its answer is known. `wanted` is the left side of an `IN`.
fn search<'a>(
    runner: &Runner<'a>,
    subplan: &'a Subplan,
    wanted: Option<&Scalar>,
) -> Result<Scalar, Error> {
    let mut answer =
        if subplan.kind == SubqueryKind::Value { Scalar::Null } else { boolean(Some(false)) };
    let flow = runner.run(&subplan.relation, &mut |mut row| {
        answer = match (subplan.kind, wanted) {
            (SubqueryKind::Value, _) => row.swap_remove(0),
            (_, Some(Scalar::Null)) => Scalar::Null,
            (_, Some(wanted)) if row[0] != *wanted => {
                if row[0] == Scalar::Null {
                    answer = Scalar::Null;
                }
                return Ok(());
            }
            _ => boolean(Some(true)),
        };
        Err(Stop::Enough)
    });
    finished(flow).map(|()| answer)
}

fn set_of(runner: &Runner, number: usize) -> Result<Rc<Sorted>, Error> {
    if let Some(set) = runner.answers.borrow().sets.get(&number) {
        return Ok(set.clone());
    }
    let mut sorter = Sorter::new(runner.resources);
    let relation = &runner.program.symbols.subplans[number].relation;
    finished(runner.run(relation, &mut |row| Ok(sorter.push(&sort_key::of(&row), &[])?)))?;
    let set = Rc::new(sorter.finish()?);
    runner.answers.borrow_mut().sets.insert(number, set.clone());
    Ok(set)
}

fn membership(set: &Sorted, value: &Scalar) -> Result<Scalar, Error> {
    let has = |value: &Scalar| {
        let key = sort_key::of(std::slice::from_ref(value));
        let mut reader = set.near(&key);
        while let Some((own, _)) = reader.next_entry()? {
            if *own >= *key {
                return Ok::<_, Error>(*own == *key);
            }
        }
        Ok(false)
    };
    Ok(boolean(match value {
        _ if set.spool.entries() == 0 => Some(false),
        Scalar::Null => None,
        _ if has(value)? => Some(true),
        _ if has(&Scalar::Null)? => None,
        _ => Some(false),
    }))
}
