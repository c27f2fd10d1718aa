//! A plan with its tables in the order in which they are joined.

use std::collections::BTreeSet;

use kruh_types::{Error, TableName, codec::list};
use serde::{Deserialize, Serialize};

use super::{
    Argument, Bindings, Columns, Plan, Program, Source, Stage,
    records::{Order, RecordQuery},
};
use crate::{expr::Expr, statement::Statement};

/// What every node builds the same plan from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum PlanSpec {
    Stage(Box<StageSpec>),
    Records(Box<RecordQuery>),
    /// Reads a table only to see which of these columns it has.
    Probe {
        table: TableName,
        names: Columns,
    },
}

/// One stage of a statement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StageSpec {
    pub sql: String,
    pub bindings: Bindings,
    pub stage: u32,
    /// One for each of the stage's needs.
    #[serde(deserialize_with = "list")]
    pub arguments: Vec<Argument>,
    /// For each step, the place of its table in the plan.
    #[serde(deserialize_with = "list")]
    pub order: Vec<u8>,
}

/// Brings in one table. The first step only reads its table; each later one joins its own.
#[derive(Debug, Default)]
pub struct Step {
    pub table: usize,
    /// The table's slots that are needed after its filter.
    pub slots: Vec<usize>,
    /// The join keys over the earlier steps' tables. Each must equal its partner in `own_keys`.
    pub earlier_keys: Vec<Expr>,
    pub own_keys: Vec<Expr>,
    /// What else makes a match in a left join.
    pub on: Vec<Expr>,
    /// What the joined rows must meet.
    pub conditions: Vec<Expr>,
}

/// A plan, and the steps that bring its tables together.
pub struct PhysicalPlan {
    pub plan: Plan,
    pub steps: Vec<Step>,
}

/// Only the first rows of one table are wanted, so an index may find them without reading the rest.
pub struct Leading {
    /// The first term of the order, over the table's columns.
    pub by: Expr,
    pub order: Order,
    pub rows: Option<u64>,
}

impl PhysicalPlan {
    pub fn from_spec(spec: &PlanSpec) -> Result<Self, Error> {
        match spec {
            PlanSpec::Stage(spec) => {
                let program = Program::new(&Statement::parse(&spec.sql)?, &spec.bindings)?;
                let Some(Stage::Fetch(fetch)) = program.stages.get(spec.stage as usize) else {
                    return Err(misfit());
                };
                Self::new(fetch.plan(&program, &spec.arguments)?, &spec.order)
            }
            PlanSpec::Records(query) => Self::new(query.plan()?, &[0]),
            PlanSpec::Probe { table, names } => {
                let mut source = Source::new(table.clone(), table.to_string());
                source.watched.extend(names.0.iter().cloned());
                Self::new(Plan { sources: vec![source], ..Plan::default() }, &[0])
            }
        }
    }

    pub fn new(plan: Plan, order: &[u8]) -> Result<Self, Error> {
        let tables: BTreeSet<_> = order.iter().map(|&table| usize::from(table)).collect();
        if tables.len() != order.len() || !tables.into_iter().eq(0..plan.sources.len()) {
            return Err(misfit());
        }
        let mut waiting: Vec<_> = plan
            .conditions
            .iter()
            .map(|condition| (plan.tables_of(condition), condition))
            .collect();
        let mut steps = Vec::new();
        let mut earlier = 0;
        for table in order.iter().map(|&table| usize::from(table)) {
            let mut step = Step { table, slots: plan.needed_slots(table), ..Step::default() };
            let ready =
                waiting.extract_if(.., |(tables, _)| *tables & !(earlier | 1 << table) == 0);
            step.conditions = ready.map(|(_, condition)| condition.clone()).collect();
            step.on = plan.sources[table].on.clone();
            let matching =
                if plan.sources[table].is_optional { &mut step.on } else { &mut step.conditions };
            for condition in std::mem::take(matching) {
                match plan.join_keys(&condition, table, earlier) {
                    Some([own, other]) => {
                        step.own_keys.push(own);
                        step.earlier_keys.push(other);
                    }
                    None => matching.push(condition),
                }
            }
            steps.push(step);
            earlier |= 1 << table;
        }
        Ok(Self { plan, steps })
    }

    pub fn source(&self, step: usize) -> &Source {
        &self.plan.sources[self.steps[step].table]
    }

    /// If the answer is the first table's rows in the order of their keys: whether that is reversed.
    pub fn key_order(&self) -> Option<bool> {
        let plan = &self.plan;
        let [(Expr::Slot(slot), direction), rest @ ..] = &plan.order[..] else { return None };
        if plan.grouping.is_some() || plan.is_distinct {
            return None;
        }
        let column = plan.slots.get(*slot)?;
        let is_key = column.leaf == Expr::Key && column.table == self.steps.first()?.table;
        (is_key && (rest.is_empty() || self.steps.len() == 1)).then_some(direction.descends)
    }

    /// The slots of a row that has been through the steps before this one.
    pub fn slots_before(&self, step: usize) -> Vec<usize> {
        self.steps.iter().take(step).flat_map(|step| &step.slots).copied().collect()
    }

    pub fn leading(&self) -> Option<Leading> {
        let plan = &self.plan;
        let (term, direction) = plan.order.first()?;
        let mut order =
            Order { values_descend: direction.descends, keys_descend: direction.descends };
        if plan.returns_records {
            let (_, key_direction) = plan.order.last()?;
            order.keys_descend = key_direction.descends;
        } else {
            let is_plain = self.steps.len() == 1 && plan.grouping.is_none() && !plan.is_distinct;
            // Records are stored in the order of their keys, so that order needs no index.
            if !is_plain
                || direction.nulls_are_largest
                || plan.limit.is_none()
                || self.key_order().is_some()
            {
                return None;
            }
        }
        Some(Leading { by: plan.over_columns(term), order, rows: plan.rows_wanted() })
    }
}

/// The error for a message that no node with the same plan would send.
pub fn misfit() -> Error {
    Error::unavailable("a node's part of the query does not fit its plan")
}
