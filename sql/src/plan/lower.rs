//! Cuts a tree of relations into stages, and leaves as much as it can to the keepers.
//!
//! A subquery that reads no outer row becomes a stage before the query that has it. One that does becomes a join:
//! its tables are fetched once, for only the outer values that there are, and are then looked up by those.

use std::collections::{BTreeMap, BTreeSet};

use kruh_types::Scalar;

use super::{
    AggregateCall, Fetch, Grouping, Stage, Strategy,
    fetch::Reduction,
    logical::{Block, Input, Recursion, Relation, Slot, Source, Symbols},
    program::Computation,
};
use crate::{Aggregate, Expr, Function, expr::SubqueryKind, statement::JoinKind};

/// Some uses of stored tables, by their numbers.
type Tables = BTreeSet<usize>;

struct Lowering {
    symbols: Symbols,
    strategy: Strategy,
    stages: Vec<Stage>,
    shared: Vec<Relation>,
    lowered_subplans: BTreeSet<usize>,
    /// For some slots, a stage and its column in which all their values are.
    origins: BTreeMap<usize, (usize, usize)>,
}

pub(super) fn lower(
    relation: Relation,
    shared: Vec<Relation>,
    symbols: Symbols,
    strategy: Strategy,
) -> (Vec<Stage>, Symbols) {
    let mut lowering = Lowering {
        symbols,
        strategy,
        stages: Vec::new(),
        shared,
        lowered_subplans: BTreeSet::new(),
        origins: BTreeMap::new(),
    };
    let answer = lowering.store(relation);
    if answer + 1 < lowering.stages.len() {
        lowering.stages.push(Stage::Compute(Computation(Relation::Stored(answer))));
    }
    (lowering.stages, lowering.symbols)
}

fn take(relation: &mut Relation) -> Relation {
    std::mem::replace(relation, Relation::Values(Vec::new()))
}

impl Lowering {
    /// The stage that has the rows of a constant relation.
    fn store(&mut self, relation: Relation) -> usize {
        match self.lower(relation) {
            Relation::Stored(stage) => stage,
            computed => self.add(Stage::Compute(Computation(computed))),
        }
    }

    fn add(&mut self, stage: Stage) -> usize {
        self.stages.push(stage);
        self.stages.len() - 1
    }

    /// The same rows, from stages in place of stored tables.
    fn lower(&mut self, relation: Relation) -> Relation {
        match relation {
            Relation::Block(block) => self.lower_block(*block),
            Relation::Values(rows) => {
                let subplans = subplans_in(rows.iter().flatten());
                subplans
                    .into_iter()
                    .for_each(|(number, operands)| self.lower_subplan(number, &operands));
                Relation::Values(rows)
            }
            Relation::Compound(first, rest) => {
                let first = self.lower(*first);
                let rest =
                    rest.into_iter().map(|(operator, part)| (operator, self.lower(part))).collect();
                Relation::Compound(first.into(), rest)
            }
            Relation::Recursion(recursion) => {
                let seed = self.lower(recursion.seed);
                let steps = recursion.steps.into_iter().map(|step| self.lower(step)).collect();
                Relation::Recursion(Recursion { seed, steps, ..*recursion }.into())
            }
            Relation::Shared(number) => {
                let relation = take(&mut self.shared[number]);
                let stage = self.store(relation);
                self.shared[number] = Relation::Stored(stage);
                Relation::Stored(stage)
            }
            Relation::LastRound(_) | Relation::Stored(_) => relation,
        }
    }

    fn lower_subplan(&mut self, number: usize, operands: &[Expr]) {
        if !self.lowered_subplans.insert(number) {
            return;
        }
        let subplan = &mut self.symbols.subplans[number];
        let relation = take(&mut subplan.relation);
        let is_correlated = !subplan.parameters.is_empty();
        for (parameter, argument) in subplan.parameters.iter().rev().zip(operands.iter().rev()) {
            if let Expr::Slot(slot) = argument
                && let Some(&origin) = self.origins.get(slot)
            {
                self.origins.insert(*parameter, origin);
            }
        }
        self.symbols.subplans[number].relation = if is_correlated {
            self.lower(relation)
        } else {
            Relation::Stored(self.store(relation))
        };
    }

    fn lower_block(&mut self, mut block: Block) -> Relation {
        for (number, _) in subplans_in(block.exprs()) {
            if self.symbols.subplans[number].parameters.is_empty() {
                self.lower_subplan(number, &[]);
            }
        }
        self.lower_derived_tables(&mut block);
        let has_only_tables = !block.sources.is_empty()
            && block.sources.iter().all(|source| source.table().is_some());
        let may_push =
            self.strategy == Strategy::Distributed && has_only_tables && !block.has_right_join();
        if may_push && block.windows.is_empty() && self.are_portable(block.exprs()) {
            return Relation::Stored(self.fetch(block, Vec::new()));
        }
        if may_push && self.are_portable(block.join_exprs()) {
            if block.grouping.is_some() && self.are_portable(block.group_exprs()) {
                self.fetch_groups(&mut block);
            } else {
                let all = Tables::from_iter(block.sources.iter().filter_map(Source::table));
                self.fetch_tables(&mut block, &all);
            }
        } else if !(may_push && self.fetch_groups_by_parameters(&mut block)) {
            for tables in self.joinable_tables(&block) {
                self.fetch_tables(&mut block, &tables);
            }
        }
        // One subquery can stand in several places, as through an alias. Its outer values then come from all of those.
        let subplans = subplans_in(block.exprs());
        for (number, operands) in &subplans {
            let is_alike = subplans
                .iter()
                .all(|(other, its_operands)| other != number || its_operands == operands);
            self.lower_subplan(*number, if is_alike { operands } else { &[] });
        }
        Relation::Block(block.into())
    }

    /// A block's only source is read as it is computed, so that a `LIMIT` can end it. Any other is stored, if it can be.
    fn lower_derived_tables(&mut self, block: &mut Block) {
        let streams = block.sources.len() == 1 && self.symbols.is_constant_block(block);
        for source in &mut block.sources {
            let Input::Relation(relation) = &mut source.input else { continue };
            *relation = if !streams && self.symbols.is_constant(relation) {
                Relation::Stored(self.store(take(relation)))
            } else {
                self.lower(take(relation))
            };
            if let Relation::Stored(stage) = *relation {
                self.note_origins(stage, &source.slots);
            }
        }
    }

    fn note_origins(&mut self, stage: usize, slots: &[usize]) {
        self.origins
            .extend(slots.iter().enumerate().map(|(column, &slot)| (slot, (stage, column))));
    }

    fn fetch(&mut self, block: Block, reductions: Vec<Reduction>) -> usize {
        self.add(Stage::Fetch(Fetch::new(block, reductions).into()))
    }

    /// Has the keepers run `remote`, and returns a source that puts its outputs into `slots`.
    fn fetch_source(
        &mut self,
        remote: Block,
        reductions: Vec<Reduction>,
        slots: Vec<usize>,
    ) -> Source {
        let label =
            Vec::from_iter(remote.sources.iter().map(|source| source.label.as_str())).join(", ");
        let stage = self.fetch(remote, reductions);
        self.note_origins(stage, &slots);
        Source::new(Input::Relation(Relation::Stored(stage)), label, slots)
    }

    /// Has the keepers join and group. What is left of the block reads the groups.
    fn fetch_groups(&mut self, block: &mut Block) {
        let mut grouping = block.grouping.take().expect("the block has groups");
        let slots = group_slots(block.first_group_slot, &grouping);
        let having = grouping.having.take();
        let remote = Block {
            sources: std::mem::take(&mut block.sources),
            conditions: std::mem::take(&mut block.conditions),
            grouping: Some(grouping),
            first_group_slot: block.first_group_slot,
            outputs: slots.iter().copied().map(Expr::Slot).collect(),
            ..Block::default()
        };
        block.sources.push(self.fetch_source(remote, Vec::new(), slots));
        block.conditions.extend(having);
    }

    /// Where only equalities tie a subquery's aggregates to the outer row, the keepers aggregate for all outer rows
    /// at once, grouped by their own sides of those. Tells whether the block is of that kind.
    fn fetch_groups_by_parameters(&mut self, block: &mut Block) -> bool {
        let ons = block.sources.iter().flat_map(|source| &source.on);
        let has_only_aggregates =
            block.grouping.as_ref().is_some_and(|grouping| grouping.values.is_empty());
        if !has_only_aggregates
            || !block.windows.is_empty()
            || !self.are_portable(ons.chain(block.group_exprs()))
        {
            return false;
        }
        let (own, correlated): (Vec<_>, Vec<_>) =
            block.conditions.iter().cloned().partition(|condition| self.is_portable(condition));
        let sides = |condition: &Expr| {
            let is_outer = |side: &Expr| side.slots().all(|slot| self.symbols.is_parameter(slot));
            orientations(condition)
                .into_iter()
                .find(|[inner, outer]| self.is_portable(inner) && is_outer(outer))
        };
        let Some(pairs) = correlated.iter().map(sides).collect::<Option<Vec<_>>>() else {
            return false;
        };
        let inner_tables = block.sources.iter().filter(|source| source.join == JoinKind::Inner);
        let reductions =
            self.reductions(&correlated, &inner_tables.filter_map(Source::table).collect());

        let grouping = block.grouping.as_mut().expect("the block has aggregates");
        let values: Vec<_> = pairs.iter().map(|[inner, _]| inner.clone()).collect();
        let shown = (0..grouping.calls.len())
            .map(|call| Expr::Slot(block.first_group_slot + call))
            .chain(values.clone());
        let first_group_slot = self.symbols.slots.len();
        self.symbols.slots.extend(shown.map(Slot::Computed));
        let by_keys =
            Grouping { terms: values.len(), values, calls: grouping.calls.clone(), having: None };
        let slots = group_slots(first_group_slot, &by_keys);
        let (results, keys) = slots.split_at(grouping.calls.len());
        for (call, &result) in grouping.calls.iter_mut().zip(results) {
            *call = result_of_one_group(call.function, Expr::Slot(result));
        }
        // The sum of no counts is null, where a count is 0.
        let counts =
            by_keys.calls.iter().enumerate().filter(|(_, call)| call.function == Aggregate::Count);
        let counts: BTreeSet<_> = counts.map(|(call, _)| block.first_group_slot + call).collect();
        let results = grouping.having.iter_mut().chain(&mut block.outputs);
        for expr in results.chain(block.order.iter_mut().map(|(term, _)| term)) {
            *expr = zero_for_null(expr, &counts);
        }
        block.conditions = keys
            .iter()
            .zip(pairs)
            .map(|(&key, [_, outer])| Expr::equality(Expr::Slot(key), outer))
            .collect();
        let remote = Block {
            sources: std::mem::take(&mut block.sources),
            conditions: own,
            grouping: Some(by_keys),
            first_group_slot,
            outputs: slots.iter().copied().map(Expr::Slot).collect(),
            ..Block::default()
        };
        block.sources.push(self.fetch_source(remote, reductions, slots));
        true
    }

    /// The block's stored tables, in the sets that the keepers can join by equalities.
    fn joinable_tables(&self, block: &Block) -> Vec<Tables> {
        let mut sets: Vec<_> = block
            .sources
            .iter()
            .filter_map(Source::table)
            .map(|table| Tables::from([table]))
            .collect();
        if self.strategy == Strategy::Central || block.has_right_join() {
            return sets;
        }
        let inner = block.sources.iter().filter(|source| source.join == JoinKind::Inner);
        let inner = Tables::from_iter(inner.filter_map(Source::table));
        for condition in &block.conditions {
            if condition.equated().is_some() && self.is_over(condition, &inner) {
                let tied = Tables::from_iter(
                    condition.slots().filter_map(|slot| self.symbols.table_of(slot)),
                );
                let joined: Tables =
                    sets.extract_if(.., |set| !set.is_disjoint(&tied)).flatten().collect();
                sets.extend((!joined.is_empty()).then_some(joined));
            }
        }
        sets
    }

    /// Has the keepers filter and join some of the block's tables, and puts their rows in place of those.
    fn fetch_tables(&mut self, block: &mut Block, tables: &Tables) {
        let is_among =
            |source: &Source| source.table().is_some_and(|table| tables.contains(&table));
        let place = block.sources.iter().position(is_among).expect("the tables are the block's");
        let has_right_join = block.has_right_join();
        let mut sources: Vec<_> = block.sources.extract_if(.., |source| is_among(source)).collect();
        let join = std::mem::replace(&mut sources[0].join, JoinKind::Inner);
        let mut on = std::mem::take(&mut sources[0].on);
        // A condition filters a table early only if the rows that fail it cannot come back as nulls.
        let mut nothing = Vec::new();
        let filters = match join {
            JoinKind::Inner if !has_right_join => &mut block.conditions,
            JoinKind::Inner | JoinKind::Left => &mut on,
            JoinKind::Right | JoinKind::Full => &mut nothing,
        };
        let conditions =
            filters.extract_if(.., |condition| self.is_over(condition, tables)).collect();
        let reductions = self.reductions(filters, tables);

        let used = block.exprs().chain(&on).flat_map(Expr::slots);
        let is_own = |slot: &usize| {
            self.symbols.table_of(*slot).is_some_and(|table| tables.contains(&table))
        };
        let slots = Vec::from_iter(used.filter(is_own).collect::<BTreeSet<_>>());
        let outputs = slots.iter().copied().map(Expr::Slot).collect();
        let remote = Block { sources, conditions, outputs, ..Block::default() };
        let source = self.fetch_source(remote, reductions, slots);
        block.sources.insert(place, Source { join, on, ..source });
    }

    /// The semi-joins with earlier stages that follow from `conditions` for these tables.
    fn reductions(&self, conditions: &[Expr], tables: &Tables) -> Vec<Reduction> {
        let is_own = |value: &Expr| value.slots().next().is_some() && self.is_over(value, tables);
        let mut reductions = Vec::new();
        for condition in conditions {
            if let Expr::Subplan(number, operands) = condition
                && let (SubqueryKind::In, Relation::Stored(stage), [value]) = (
                    self.symbols.subplans[*number].kind,
                    &self.symbols.subplans[*number].relation,
                    &operands[..],
                )
                && is_own(value)
            {
                reductions.push(Reduction { value: value.clone(), stage: *stage, column: 0 });
            }
            for [value, other] in orientations(condition) {
                if let Expr::Slot(slot) = other
                    && let Some(&(stage, column)) = self.origins.get(&slot)
                    && is_own(&value)
                {
                    reductions.push(Reduction { value, stage, column });
                }
            }
        }
        reductions
    }

    /// Whether a keeper can evaluate the expression, given the single values of some subqueries.
    fn is_portable(&self, expr: &Expr) -> bool {
        expr.descendants().all(|part| match part {
            Expr::Slot(slot) => !self.symbols.is_parameter(*slot),
            Expr::Subplan(_, operands) => operands.is_empty(),
            _ => true,
        })
    }

    fn are_portable<'a>(&self, mut exprs: impl Iterator<Item = &'a Expr>) -> bool {
        exprs.all(|expr| self.is_portable(expr))
    }

    /// Whether the keepers of these tables can evaluate the expression.
    fn is_over(&self, expr: &Expr, tables: &Tables) -> bool {
        let is_own =
            |slot| self.symbols.table_of(slot).is_some_and(|table| tables.contains(&table));
        self.is_portable(expr) && expr.slots().all(is_own)
    }
}

/// Each subquery with its operands.
fn subplans_in<'a>(exprs: impl Iterator<Item = &'a Expr>) -> Vec<(usize, Vec<Expr>)> {
    let subplan = |expr: &Expr| match expr {
        Expr::Subplan(number, operands) => Some((*number, operands.clone())),
        _ => None,
    };
    exprs.flat_map(Expr::descendants).filter_map(subplan).collect()
}

/// The two sides of an equality, in both orders.
fn orientations(condition: &Expr) -> Vec<[Expr; 2]> {
    match condition.equated() {
        Some([left, right]) => vec![[left.clone(), right.clone()], [right, left]],
        None => Vec::new(),
    }
}

fn group_slots(first: usize, grouping: &Grouping) -> Vec<usize> {
    (first..first + grouping.calls.len() + grouping.values.len()).collect()
}

/// An aggregate that passes on the `result` of the one group that there may be.
fn result_of_one_group(function: Aggregate, result: Expr) -> AggregateCall {
    let function = if function == Aggregate::Total { function } else { Aggregate::Max };
    AggregateCall { function, is_distinct: false, operand: result, argument: None }
}

fn zero_for_null(expr: &Expr, slots: &BTreeSet<usize>) -> Expr {
    expr.replace(|part| match part {
        Expr::Slot(slot) if slots.contains(slot) => Some(Expr::call(
            Function::Coalesce,
            vec![part.clone(), Expr::Literal(Scalar::Integer(0))],
        )),
        _ => None,
    })
}
