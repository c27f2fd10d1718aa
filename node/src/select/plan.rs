//! A statement over slots, with each condition as early as it can be checked.

use std::{collections::BTreeSet, ops::Range};

use kruh_proto::{Error, Scalar, TableName, select::Recipe};

use super::scope::Column;
use crate::sql::{Aggregate, Direction, Node, Statement, quote};

/// Changes with anything that makes a recipe give other slots, steps or keys than before.
pub(super) const PLANNER: u32 = 2;

/// A set of tables, each as the bit of its place in `FROM`.
type Tables = u64;

#[derive(Debug)]
pub(super) struct Plan {
    pub sources: Vec<Source>,
    pub slots: Vec<Column>,
    /// Those of `WHERE` and of inner joins that no one table's keepers can check.
    pub conditions: Vec<Node>,
    pub grouping: Option<Grouping>,
    pub names: Vec<String>,
    /// Over a group's row if there is a grouping, and so is the order.
    pub outputs: Vec<Node>,
    pub order: Vec<(Node, Direction)>,
    /// The tables' keys, if they break ties in the order.
    pub identity: Vec<Node>,
    pub is_distinct: bool,
    pub offset: u64,
    pub limit: Option<u64>,
    /// Names that stand for nothing, each with the tables that might have it.
    pub unknown: Vec<(String, Range<usize>)>,
}

/// A table in `FROM`.
#[derive(Debug)]
pub(super) struct Source {
    pub table: TableName,
    pub label: String,
    /// It is the right side of a left join.
    pub is_optional: bool,
    /// Over the table's own columns, not slots.
    pub filter: Option<Node>,
    /// The other conditions of its left join.
    pub on: Vec<Node>,
    /// What `*` stands for, if it is selected.
    pub listed: Option<Vec<String>>,
    pub presumed_absent: BTreeSet<String>,
}

/// A group's row is the results of its calls, and then its values.
#[derive(Debug)]
pub(super) struct Grouping {
    /// What the rows are grouped by, then the columns that are used outside aggregates.
    pub values: Vec<Node>,
    /// How many of the values the rows are grouped by.
    pub terms: usize,
    pub calls: Vec<Call>,
    pub having: Option<Node>,
}

#[derive(Debug)]
pub(super) struct Call {
    pub function: Aggregate,
    pub is_distinct: bool,
    pub operand: Node,
    pub separator: Option<Scalar>,
}

/// Brings in one table. The first step only reads its table; each later one joins its own.
#[derive(Debug, Default)]
pub(super) struct Step {
    pub table: usize,
    /// The table's slots that are needed after its filter.
    pub slots: Vec<usize>,
    /// Over the earlier steps' tables. Each must equal its partner in `own_keys`.
    pub earlier_keys: Vec<Node>,
    pub own_keys: Vec<Node>,
    /// What else makes a match in a left join.
    pub on: Vec<Node>,
    /// What the joined rows must meet.
    pub conditions: Vec<Node>,
}

/// A plan, with its tables in the order in which they are joined.
pub(super) struct Program {
    pub plan: Plan,
    pub steps: Vec<Step>,
}

/// Only those rows of a table matter whose `column` equals `value` in some row of another.
pub(super) struct Lookup {
    pub table: usize,
    pub column: String,
    pub other: usize,
    pub value: Node,
}

impl Plan {
    fn tables_of(&self, node: &Node) -> Tables {
        slots_in(node).fold(0, |tables, slot| tables | 1 << self.slots[slot].table)
    }

    /// Moves the conditions that concern one table to its filter.
    pub(super) fn push_filters_down(&mut self) -> Result<(), Error> {
        for table in 0..self.sources.len() {
            let Source { is_optional, on, .. } = &mut self.sources[table];
            // A left join's rows are filtered by its own ON before the join, and by WHERE after it.
            let is_optional = *is_optional;
            let from = std::mem::take(if is_optional { on } else { &mut self.conditions });
            let (own, rest): (Vec<_>, Vec<_>) = from
                .into_iter()
                .partition(|condition| self.tables_of(condition) & !(1 << table) == 0);
            if is_optional && rest.iter().any(|condition| self.tables_of(condition) >> table > 1) {
                return Err(Error::invalid(format!(
                    "the ON of {} names a table that comes after it",
                    quote(&self.sources[table].label)
                )));
            }
            self.sources[table].filter = Node::all(own).map(|filter| self.over_columns(&filter));
            *(if is_optional { &mut self.sources[table].on } else { &mut self.conditions }) = rest;
        }
        Ok(())
    }

    /// The same expression with its one table's columns in place of slots.
    pub fn over_columns(&self, node: &Node) -> Node {
        self.replace_slots(node, |column| column.leaf.clone())
    }

    /// The expression as a user would write it.
    pub fn show(&self, node: &Node) -> String {
        let qualified = |column: &Column| {
            let name = column.leaf.name().unwrap_or_default();
            Node::Qualified(self.sources[column.table].label.clone(), name.to_owned())
        };
        self.replace_slots(node, qualified).to_string()
    }

    fn replace_slots(&self, node: &Node, with: impl Fn(&Column) -> Node) -> Node {
        let replaced = node.rewrite(&mut |node| match node {
            Node::Slot(slot) => Ok(Some(with(&self.slots[*slot]))),
            _ => Ok(None),
        });
        replaced.expect("no replacement fails")
    }

    /// The table's slots that are needed after its filter.
    pub fn needed_slots(&self, table: usize) -> Vec<usize> {
        let mut nodes: Vec<_> = self.sources.iter().flat_map(|source| &source.on).collect();
        nodes.extend(self.conditions.iter().chain(&self.identity));
        match &self.grouping {
            Some(Grouping { values, calls, .. }) => {
                nodes.extend(values.iter().chain(calls.iter().map(|call| &call.operand)));
            }
            None => {
                nodes.extend(self.outputs.iter().chain(self.order.iter().map(|(term, _)| term)))
            }
        }
        let slots = nodes.into_iter().flat_map(slots_in);
        let own: BTreeSet<_> = slots.filter(|&slot| self.slots[slot].table == table).collect();
        own.into_iter().collect()
    }

    /// If `condition` equates something of `table` with something of `earlier`: those, in that order.
    fn as_keys(&self, condition: &Node, table: usize, earlier: Tables) -> Option<[Node; 2]> {
        let [left, right] = condition.equated()?;
        let fits = |own: &Node, other: &Node| {
            let others = self.tables_of(other);
            self.tables_of(own) == 1 << table && others != 0 && others & !earlier == 0
        };
        if fits(&left, &right) {
            Some([left, right])
        } else {
            fits(&right, &left).then_some([right, left])
        }
    }

    /// For each table, the sets of tables to which an equality of an inner join ties it.
    pub fn ties(&self) -> Vec<Vec<Tables>> {
        let ties = |table: usize| {
            let keys =
                self.conditions.iter().filter_map(|it| self.as_keys(it, table, !(1 << table)));
            keys.map(|[_, other]| self.tables_of(&other)).collect()
        };
        (0..self.sources.len()).map(ties).collect()
    }

    pub fn lookups(&self) -> Vec<Lookup> {
        let mut lookups = Vec::new();
        for (table, source) in self.sources.iter().enumerate() {
            for condition in self.conditions.iter().chain(&source.on) {
                let Some([Node::Slot(slot), value]) = self.as_keys(condition, table, !(1 << table))
                else {
                    continue;
                };
                let others = self.tables_of(&value);
                let other = others.trailing_zeros() as usize;
                // The nulls of a left join are in no row, and an expression can make a value of them.
                let is_in_rows = !self.sources[other].is_optional || matches!(value, Node::Slot(_));
                if others.is_power_of_two() && is_in_rows {
                    let column = self.slots[slot].leaf.name().unwrap_or_default().to_owned();
                    lookups.push(Lookup { table, column, other, value });
                }
            }
        }
        lookups
    }

    /// How many rows are wanted, with those that `OFFSET` skips.
    pub fn rows_wanted(&self) -> Option<u64> {
        self.limit.map(|limit| limit.saturating_add(self.offset))
    }
}

impl Program {
    pub fn from_recipe(recipe: &Recipe) -> Result<Self, Error> {
        if recipe.planner != PLANNER {
            return Err(Error::unavailable(
                "it runs another version of Kruh, which plans SQL otherwise",
            ));
        }
        Self::new(Plan::bind(&Statement::parse(&recipe.sql)?, &recipe.columns)?, &recipe.order)
    }

    pub fn new(plan: Plan, order: &[u8]) -> Result<Self, Error> {
        let tables: BTreeSet<_> = order.iter().map(|&table| usize::from(table)).collect();
        if tables.len() != order.len() || !tables.into_iter().eq(0..plan.sources.len()) {
            return Err(misfit());
        }
        let mut waiting: Vec<_> =
            plan.conditions.iter().map(|it| (plan.tables_of(it), it)).collect();
        let (mut steps, mut earlier) = (Vec::new(), 0);
        for table in order.iter().map(|&table| usize::from(table)) {
            let mut step = Step { table, slots: plan.needed_slots(table), ..Step::default() };
            let ready =
                waiting.extract_if(.., |(tables, _)| *tables & !(earlier | 1 << table) == 0);
            step.conditions = ready.map(|(_, condition)| condition.clone()).collect();
            step.on = plan.sources[table].on.clone();
            let matching =
                if plan.sources[table].is_optional { &mut step.on } else { &mut step.conditions };
            matching.retain(|condition| {
                let Some([own, other]) = plan.as_keys(condition, table, earlier) else {
                    return true;
                };
                step.own_keys.push(own);
                step.earlier_keys.push(other);
                false
            });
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
        let [(Node::Slot(slot), direction), rest @ ..] = &plan.order[..] else { return None };
        let is_plain = plan.grouping.is_none() && !plan.is_distinct;
        let column = plan.slots.get(*slot).filter(|_| is_plain)?;
        let is_key = column.leaf == Node::Key && column.table == self.steps.first()?.table;
        (is_key && (rest.is_empty() || self.steps.len() == 1)).then_some(direction.descends)
    }

    /// The slots of a row that has been through the steps before this one.
    pub fn slots_before(&self, step: usize) -> Vec<usize> {
        self.steps.iter().take(step).flat_map(|step| &step.slots).copied().collect()
    }
}

pub(super) fn misfit() -> Error {
    Error::unavailable("a node's part of the statement does not fit its plan")
}

fn slots_in(node: &Node) -> impl Iterator<Item = usize> {
    node.descendants().filter_map(|node| match node {
        Node::Slot(slot) => Some(*slot),
        _ => None,
    })
}
