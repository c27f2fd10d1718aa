//! Computes the stages of a program that read no table: subqueries, set operations, recursion and windows, and
//! the joins, groups and sorts that the keepers cannot do.
//!
//! Rows are pushed from one operator to the next, through one array of slots. Whatever holds many rows keeps them in
//! a [`Spool`], which moves to a scratch file when memory is short. All the work is synchronous.

mod blocks;
mod compound;
mod frames;
mod joins;
mod resources;
mod sorter;
mod spool;
mod subplans;
#[cfg(test)]
mod tests;
mod windows;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use kruh_types::{Error, Scalar};

use self::{joins::Joins, subplans::Answers};
pub use self::{
    resources::{Resources, ScratchFile},
    spool::Spool,
};
use crate::{
    Expr,
    plan::{
        Argument, Computation, Need, Program,
        logical::{Block, Relation},
    },
    row::{Meter, Row},
};

/// So many rows pass between two looks at whether the statement is still wanted.
const ROWS_BETWEEN_CHECKS: u32 = 1 << 10;
/// A longer list of values costs each keeper's task more than the rows that it spares.
const MAX_LISTED_VALUES: usize = 100_000;
const MAX_LISTED_BYTES: usize = 2 << 20;

/// Why rows stop coming.
enum Stop {
    /// Some operator further on wants no more.
    Enough,
    Failed(Error),
}

type Flow = Result<(), Stop>;
/// Takes a relation's rows.
type Sink<'s> = &'s mut dyn FnMut(Vec<Scalar>) -> Flow;
/// Takes a block's rows, each of which is in the slots during the call.
type Next<'s> = &'s mut dyn FnMut() -> Flow;

/// One operator's line in `--explain`.
pub struct Operator {
    pub method: &'static str,
    pub subject: String,
    pub rows: u64,
}

/// The rows of a computed stage, and how they came about.
pub struct Computed {
    pub rows: Spool,
    pub operators: Vec<Operator>,
}

type Count = Rc<Cell<u64>>;

struct Runner<'a> {
    program: &'a Program,
    stages: &'a [Arc<Spool>],
    resources: &'a Arc<dyn Resources>,
    slots: RefCell<Vec<Scalar>>,
    /// By the number of their recursion.
    last_rounds: RefCell<BTreeMap<usize, Arc<Spool>>>,
    /// A block in a subquery runs many times, and keeps its order of joins and its lookup tables.
    joins: RefCell<BTreeMap<*const Block, Rc<Joins<'a>>>>,
    answers: RefCell<Answers>,
    /// In the order in which they first ran. Each has the address of what it stands for.
    operators: RefCell<Vec<(usize, Operator, Count)>>,
    ticks: Cell<u32>,
}

/// The slots, as one evaluation sees them.
struct Current<'r, 'a> {
    runner: &'r Runner<'a>,
    meter: Meter,
    /// The error of a subquery.
    failure: RefCell<Option<Error>>,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// `stages` has the rows of all the earlier stages.
pub fn compute(
    program: &Program,
    computation: &Computation,
    stages: &[Arc<Spool>],
    resources: &Arc<dyn Resources>,
) -> Result<Computed, Error> {
    let runner = Runner {
        program,
        stages,
        resources,
        slots: vec![Scalar::Null; program.symbols.slots.len()].into(),
        last_rounds: RefCell::default(),
        joins: RefCell::default(),
        answers: Answers::new(resources).into(),
        operators: RefCell::default(),
        ticks: 0.into(),
    };
    let rows = runner.collect(&computation.0)?;
    let counted =
        |(_, operator, count): (_, Operator, Count)| Operator { rows: count.get(), ..operator };
    Ok(Computed { rows, operators: runner.operators.take().into_iter().map(counted).collect() })
}

/// What an earlier stage's rows say to a later one.
pub fn argument(need: Need, stages: &[Arc<Spool>]) -> Result<Argument, Error> {
    let first_row = |stage: usize| stages[stage].reader().next_row();
    let (stage, column) = match need {
        Need::HasRows(stage) => {
            return Ok(Argument::Value(Scalar::Integer(first_row(stage)?.is_some().into())));
        }
        Need::FirstValue(stage) => {
            let value = first_row(stage)?.and_then(|row| row.into_iter().next());
            return Ok(Argument::Value(value.unwrap_or(Scalar::Null)));
        }
        Need::Values { stage, column } => (stage, column),
    };
    let mut values = BTreeSet::new();
    let mut bytes = 0;
    let mut reader = stages[stage].reader();
    while let Some(row) = reader.next_row()? {
        let Some(value) = row.into_iter().nth(column).filter(|value| *value != Scalar::Null) else {
            continue;
        };
        let size = value.size();
        if values.insert(value.into_plain()) {
            bytes += size;
        }
        if values.len() > MAX_LISTED_VALUES || bytes > MAX_LISTED_BYTES {
            return Ok(Argument::TooMany);
        }
    }
    Ok(Argument::Values(values.into_iter().collect()))
}

/// The end of an operator that stops its own input once it has enough.
fn finished(flow: Flow) -> Result<(), Error> {
    match flow {
        Ok(()) | Err(Stop::Enough) => Ok(()),
        Err(Stop::Failed(error)) => Err(error),
    }
}

impl<'a> Runner<'a> {
    fn run(&self, relation: &'a Relation, sink: Sink) -> Flow {
        match relation {
            Relation::Block(block) => blocks::run(self, block, sink),
            Relation::Values(rows) => rows.iter().try_for_each(|row| sink(self.outputs(row)?)),
            Relation::Compound(first, rest) => compound::combine(self, first, rest, sink),
            Relation::Recursion(recursion) => compound::recur(self, recursion, sink),
            Relation::LastRound(_) | Relation::Stored(_) => {
                self.read(&*self.spool_of(relation)?, sink)
            }
            Relation::Shared(_) => unreachable!("lowering has stored it"),
        }
    }

    fn read(&self, spool: &Spool, sink: Sink) -> Flow {
        let mut reader = spool.reader();
        while let Some(row) = reader.next_row()? {
            self.tick()?;
            sink(row)?;
        }
        Ok(())
    }

    fn collect(&self, relation: &'a Relation) -> Result<Spool, Error> {
        let mut spool = Spool::new(self.resources);
        finished(self.run(relation, &mut |row| Ok(spool.push_row(&row)?)))?;
        Ok(spool)
    }

    fn spool_of(&self, relation: &'a Relation) -> Result<Arc<Spool>, Error> {
        match relation {
            Relation::Stored(stage) => Ok(self.stages[*stage].clone()),
            Relation::LastRound(number) => Ok(self.last_rounds.borrow()[number].clone()),
            _ => self.collect(relation).map(Arc::new),
        }
    }

    /// Counts a row's worth of work.
    fn tick(&self) -> Result<(), Error> {
        self.ticks.update(|ticks| ticks.wrapping_add(1));
        if self.ticks.get().is_multiple_of(ROWS_BETWEEN_CHECKS) {
            self.resources.check()
        } else {
            Ok(())
        }
    }

    /// Evaluates expressions over the slots.
    fn with_row<T>(&self, evaluate: impl FnOnce(&Current<'_, 'a>) -> T) -> Result<T, Error> {
        let current = Current { runner: self, meter: Meter::default(), failure: None.into() };
        let result = evaluate(&current);
        current.failure.take().map_or(Ok(()), Err)?;
        // A row can cost as much as thousands.
        if current.meter.total()? > ROWS_BETWEEN_CHECKS as usize {
            self.resources.check()?;
        }
        Ok(result)
    }

    fn outputs(&self, exprs: &[Expr]) -> Result<Vec<Scalar>, Error> {
        self.with_row(|row| exprs.iter().map(|expr| expr.output(row)).collect())
    }

    fn all_hold(&self, conditions: &[Expr]) -> Result<bool, Error> {
        self.with_row(|row| conditions.iter().all(|condition| condition.holds(row)))
    }

    fn load(
        &self,
        slots: impl IntoIterator<Item = usize>,
        values: impl IntoIterator<Item = Scalar>,
    ) {
        let mut all = self.slots.borrow_mut();
        for (slot, value) in slots.into_iter().zip(values) {
            all[slot] = value;
        }
    }

    /// The count of the rows that come out of an operator.
    fn count<T>(&self, part: &T, method: &'static str, subject: impl FnOnce() -> String) -> Count {
        let address = std::ptr::from_ref(part).addr();
        let mut operators = self.operators.borrow_mut();
        if let Some((.., count)) =
            operators.iter().find(|(own, operator, _)| *own == address && operator.method == method)
        {
            return count.clone();
        }
        let count = Count::default();
        operators.push((address, Operator { method, subject: subject(), rows: 0 }, count.clone()));
        count
    }

    fn show(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> String {
        Vec::from_iter(exprs.into_iter().map(|expr| self.program.symbols.show(expr))).join(", ")
    }
}

impl Row for Current<'_, '_> {
    fn get(&self, leaf: &Expr) -> Scalar {
        match leaf {
            Expr::Slot(slot) => self.runner.slots.borrow()[*slot].clone(),
            _ => Scalar::Null,
        }
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }

    fn subplan(&self, number: usize, operands: Vec<Scalar>) -> Scalar {
        if self.failure.borrow().is_some() {
            return Scalar::Null;
        }
        subplans::value(self.runner, number, operands).unwrap_or_else(|error| {
            self.failure.replace(Some(error));
            Scalar::Null
        })
    }
}
