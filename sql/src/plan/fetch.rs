//! A stage that the keepers run. It becomes a [`Plan`] once the earlier stages have given it what it needs.

use std::collections::BTreeMap;

use kruh_types::{Error, Scalar, codec::list};
use serde::{Deserialize, Serialize};

use super::{
    AggregateCall, Column, Grouping, Plan, Program, Source,
    logical::{Block, Relation, Slot, Symbols, count_of},
    misfit,
};
use crate::{Expr, Function, Slots, expr::SubqueryKind, statement::JoinKind};

pub struct Fetch {
    /// Its sources are stored tables, joined by inner and left joins.
    pub(super) block: Block,
    /// The subqueries that have one value for the whole statement, by their numbers.
    subplans: Vec<usize>,
    reductions: Vec<Reduction>,
}

/// A semi-join: only those rows matter for which `value` is in a column of an earlier stage.
#[derive(Clone)]
pub(super) struct Reduction {
    pub value: Expr,
    pub stage: usize,
    pub column: usize,
}

/// What a stage wants to know of the rows of an earlier one.
#[derive(Clone, Copy)]
pub enum Need {
    FirstValue(usize),
    HasRows(usize),
    /// The distinct values in a column, unless they are many.
    Values {
        stage: usize,
        column: usize,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Argument {
    Value(Scalar),
    Values(#[serde(deserialize_with = "list")] Vec<Scalar>),
    TooMany,
}

/// Gives a plan's expressions their own slots, and the values of their subqueries.
struct Translator<'a> {
    symbols: &'a Symbols,
    block: &'a Block,
    values: BTreeMap<usize, &'a Scalar>,
    slot_of: BTreeMap<usize, usize>,
    slots: Vec<Column>,
}

impl Fetch {
    pub(super) fn new(block: Block, reductions: Vec<Reduction>) -> Self {
        let exprs = block.exprs().chain(reductions.iter().map(|reduction| &reduction.value));
        let mut subplans = Vec::new();
        for expr in exprs.flat_map(Expr::descendants) {
            if let Expr::Subplan(number, _) = expr {
                subplans.push(*number);
            }
        }
        subplans.sort_unstable();
        subplans.dedup();
        Self { block, subplans, reductions }
    }

    pub fn needs(&self, program: &Program) -> Vec<Need> {
        let of_subplan = |number: &usize| {
            let subplan = &program.symbols.subplans[*number];
            let Relation::Stored(stage) = subplan.relation else {
                unreachable!("a subquery without parameters is a stage")
            };
            if subplan.kind == SubqueryKind::Exists {
                Need::HasRows(stage)
            } else {
                Need::FirstValue(stage)
            }
        };
        let of_reduction = |&Reduction { stage, column, .. }| Need::Values { stage, column };
        self.subplans
            .iter()
            .map(of_subplan)
            .chain(self.reductions.iter().map(of_reduction))
            .collect()
    }

    /// `arguments` has one for each [need](Self::needs).
    pub fn plan(&self, program: &Program, arguments: &[Argument]) -> Result<Plan, Error> {
        let (block, symbols) = (&self.block, &program.symbols);
        let (values, lists) = arguments.split_at_checked(self.subplans.len()).ok_or_else(misfit)?;
        let mut translator = Translator {
            symbols,
            block,
            values: BTreeMap::new(),
            slot_of: BTreeMap::new(),
            slots: Vec::new(),
        };
        for (number, argument) in self.subplans.iter().zip(values) {
            let Argument::Value(value) = argument else { return Err(misfit()) };
            translator.values.insert(*number, value);
        }
        let mut plan = Plan { is_distinct: block.is_distinct, ..Plan::default() };
        for source in &block.sources {
            let table = &symbols.tables[source.table().ok_or_else(misfit)?];
            plan.sources.push(Source {
                is_optional: source.join == JoinKind::Left,
                on: translator.all(&source.on),
                listed: table.listed.clone(),
                watched: table.watched.clone(),
                ..Source::new(table.name.clone(), table.label.clone())
            });
        }
        for (reduction, argument) in self.reductions.iter().zip(lists) {
            if let Argument::Values(values) = argument {
                let list = values.iter().cloned().map(Expr::Literal);
                let operands =
                    std::iter::once(translator.one(&reduction.value)).chain(list).collect();
                plan.conditions.push(Expr::call(Function::In, operands));
            }
        }
        plan.conditions.extend(translator.all(&block.conditions));
        plan.grouping = block.grouping.as_ref().map(|grouping| translator.grouping(grouping));
        plan.outputs = translator.all(&block.outputs);
        plan.order = block
            .order
            .iter()
            .map(|(term, direction)| (translator.one(term), *direction))
            .collect();
        plan.limit = translator.count(block.limit.as_ref())?;
        plan.offset = translator.count(block.offset.as_ref())?.unwrap_or(0);
        plan.slots = translator.slots;
        if !(plan.order.is_empty() || plan.grouping.is_some() || plan.is_distinct) {
            for table in 0..plan.sources.len() {
                let is_key = |column: &Column| column.table == table && column.leaf == Expr::Key;
                let slot = plan.slots.iter().position(is_key).unwrap_or(plan.slots.len());
                if slot == plan.slots.len() {
                    plan.slots.push(Column { table, leaf: Expr::Key });
                }
                plan.identity.push(Expr::Slot(slot));
            }
        }
        plan.push_filters_down();
        Ok(plan)
    }
}

impl Translator<'_> {
    fn one(&mut self, expr: &Expr) -> Expr {
        expr.replace(|part| match part {
            Expr::Subplan(number, _) => Some(Expr::Literal(self.values[number].clone())),
            Expr::Slot(slot) => Some(Expr::Slot(self.slot(*slot))),
            _ => None,
        })
    }

    fn all(&mut self, exprs: &[Expr]) -> Vec<Expr> {
        exprs.iter().map(|expr| self.one(expr)).collect()
    }

    /// A group's row has slots of its own, from 0.
    fn slot(&mut self, slot: usize) -> usize {
        let Slot::Column { leaf, .. } = &self.symbols.slots[slot] else {
            return slot - self.block.first_group_slot;
        };
        *self.slot_of.entry(slot).or_insert_with(|| {
            let table = self
                .symbols
                .place_of(slot, &self.block.sources)
                .expect("a stage reads only its own tables");
            self.slots.push(Column { table, leaf: leaf.clone() });
            self.slots.len() - 1
        })
    }

    fn grouping(&mut self, Grouping { values, terms, calls, having }: &Grouping) -> Grouping {
        Grouping {
            values: self.all(values),
            terms: *terms,
            calls: calls
                .iter()
                .map(|call| AggregateCall { operand: self.one(&call.operand), ..call.clone() })
                .collect(),
            having: having.as_ref().map(|having| self.one(having)),
        }
    }

    fn count(&mut self, count: Option<&Expr>) -> Result<Option<u64>, Error> {
        count.map_or(Ok(None), |count| count_of(self.one(count).evaluate(&Slots::new(&[]))))
    }
}
