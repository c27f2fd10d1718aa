//! Joins a block's sources. The first is read in order. Each later one is sorted once by what it is joined on, and
//! its matches are looked up in that, in memory or in a file. So is the first, where a subquery's parameters select
//! its rows.

use std::{
    cell::{OnceCell, RefCell},
    rc::Rc,
    sync::Arc,
};

use kruh_types::{Error, Scalar};

use super::{
    Count, Flow, Next, Runner,
    sorter::{Sorted, Sorter},
    spool::{Spool, decode_row},
};
use crate::{
    Expr, json,
    order::sort_key,
    plan::logical::{Block, Input, Relation, Source},
    row::Row,
    statement::JoinKind,
};

/// Some of a block's sources, each as the bit of its place.
type Sources = u64;

const NUMBER_BYTES: usize = 8;

pub(super) struct Joins<'a> {
    /// What must hold whatever the sources' rows are.
    conditions: Vec<Expr>,
    steps: Vec<Step<'a>>,
}

struct Step<'a> {
    source: &'a Source,
    /// A match has each of `keys` equal to its partner among `probes`, and meets `on`.
    keys: Vec<Expr>,
    probes: Vec<Expr>,
    on: Vec<Expr>,
    /// What the joined rows must meet.
    conditions: Vec<Expr>,
    /// Unless the source's rows differ from one run to the next.
    constant_table: Option<OnceCell<Table>>,
    count: Option<Count>,
}

struct Table {
    rows: Arc<Spool>,
    /// Each entry has a row's number and the row, under its keys. There is none without keys.
    lookup: Option<Sorted>,
}

/// One run of a block's joins.
struct Run<'r, 'a> {
    runner: &'r Runner<'a>,
    steps: &'r [Step<'a>],
    tables: Vec<OnceCell<Table>>,
    /// For each step of a right or full join, a bit for each row that has had a match.
    matched: Vec<RefCell<Vec<u64>>>,
}

pub(super) fn run<'a>(runner: &Runner<'a>, block: &'a Block, next: Next) -> Flow {
    let known = runner.joins.borrow().get(&std::ptr::from_ref(block)).cloned();
    let joins = known.unwrap_or_else(|| Rc::new(Joins::new(runner, block)));
    runner.joins.borrow_mut().insert(block, joins.clone());
    if !runner.all_hold(&joins.conditions)? {
        return Ok(());
    }
    let steps = &joins.steps;
    let tables = steps.iter().map(|_| OnceCell::new()).collect();
    let run = Run { runner, steps, tables, matched: vec![RefCell::default(); steps.len()] };
    run.join(0, next)?;
    for depth in (0..steps.len()).filter(|&depth| steps[depth].source.join.keeps_own()) {
        run.add_unmatched(depth, next)?;
    }
    Ok(())
}

impl<'a> Joins<'a> {
    fn new(runner: &Runner<'a>, block: &'a Block) -> Self {
        let symbols = &runner.program.symbols;
        let sources_of = |expr: &Expr| -> Sources {
            expr.slots()
                .filter_map(|slot| symbols.place_of(slot, &block.sources))
                .fold(0, |all, place| all | 1 << place)
        };
        // The two sides, if the condition equates this source with what is known before it.
        let sides = |condition: &Expr, place: usize, earlier: Sources| {
            let [left, right] = condition.equated()?;
            let fits = |key: &Expr, probe: &Expr| {
                let is_own = key.slots().all(|slot| block.sources[place].slots.contains(&slot));
                let varies = probe.slots().next().is_some();
                is_own && sources_of(key) != 0 && varies && sources_of(probe) & !earlier == 0
            };
            let is_lateral = matches!(block.sources[place].input, Input::Each(_));
            [[left.clone(), right.clone()], [right, left]]
                .into_iter()
                .find(|[key, probe]| !is_lateral && fits(key, probe))
        };
        let has_right_join = block.has_right_join();
        let mut waiting: Vec<_> =
            block.conditions.iter().map(|condition| (sources_of(condition), condition)).collect();
        let conditions = waiting
            .extract_if(.., |(sources, _)| *sources == 0)
            .map(|(_, condition)| condition.clone());
        let mut joins = Self { conditions: conditions.collect(), steps: Vec::new() };

        let is_movable = |source: &&Source| {
            source.join == JoinKind::Inner && !matches!(source.input, Input::Each(_))
        };
        let movable =
            if has_right_join { 0 } else { block.sources.iter().take_while(is_movable).count() };
        let mut earlier: Sources = 0;
        for turn in 0..block.sources.len() {
            let is_tied = |place: usize| {
                waiting.iter().any(|(_, condition)| sides(condition, place, earlier).is_some())
            };
            let left = (0..movable).filter(|place| earlier & 1 << place == 0);
            let cost =
                |&place: &usize| cost(runner, &block.sources[place], is_tied(place), turn == 0);
            let place = left.min_by_key(cost).unwrap_or(turn);
            let source = &block.sources[place];

            let is_last = turn + 1 == block.sources.len();
            let is_ready = |sources: Sources| {
                is_last || (!has_right_join && sources & !(earlier | 1 << place) == 0)
            };
            let ready = waiting
                .extract_if(.., |(sources, _)| is_ready(*sources))
                .map(|(_, condition)| condition.clone());
            let mut step = Step::new(runner, source, ready.collect());
            if source.join == JoinKind::Inner && !has_right_join {
                step.on.append(&mut step.conditions);
            }
            let mut shown = Vec::new();
            for condition in std::mem::take(&mut step.on) {
                shown.push(condition.clone());
                // Sorting a source that is read only once gains nothing.
                match sides(&condition, place, earlier)
                    .filter(|_| turn > 0 || step.constant_table.is_some())
                {
                    Some([key, probe]) => {
                        step.keys.push(key);
                        step.probes.push(probe);
                    }
                    None => step.on.push(condition),
                }
            }
            shown.extend(step.conditions.iter().cloned());
            step.describe(runner, turn, shown);
            joins.steps.push(step);
            earlier |= 1 << place;
        }
        joins
    }
}

/// A source that can be looked up comes before one that cannot. The first is otherwise one that changes from run to
/// run or else the largest, since only the first need not be held. Later ones are the smallest.
fn cost(runner: &Runner, source: &Source, is_tied: bool, is_first: bool) -> (bool, u64) {
    let rows = match source.input {
        Input::Relation(Relation::Stored(stage)) => runner.stages[stage].entries(),
        _ => u64::MAX,
    };
    (!is_tied, if is_first && !is_tied { u64::MAX - rows } else { rows })
}

impl<'a> Step<'a> {
    fn new(runner: &Runner<'a>, source: &'a Source, conditions: Vec<Expr>) -> Self {
        let is_constant = matches!(&source.input, Input::Relation(relation) if runner.program.symbols.is_constant(relation));
        Self {
            source,
            keys: Vec::new(),
            probes: Vec::new(),
            on: source.on.clone(),
            conditions,
            constant_table: is_constant.then(OnceCell::new),
            count: None,
        }
    }

    fn describe(&mut self, runner: &Runner<'a>, turn: usize, conditions: Vec<Expr>) {
        let method = match (self.keys.is_empty(), turn) {
            (false, _) => "lookup",
            (true, 0) if conditions.is_empty() => return,
            (true, 0) => "filter",
            (true, _) => "loop",
        };
        let kind = match self.source.join {
            JoinKind::Inner if method == "filter" => "",
            JoinKind::Inner => "join ",
            JoinKind::Left => "left join ",
            JoinKind::Right => "right join ",
            JoinKind::Full => "full join ",
        };
        let shown =
            Expr::all(conditions).map(|all| format!(" on {}", runner.program.symbols.show(&all)));
        self.count = Some(runner.count(self.source, method, || {
            format!("{kind}{}{}", self.source.label, shown.unwrap_or_default())
        }));
    }
}

impl<'a> Run<'_, 'a> {
    /// Takes the row in the slots through the steps from `depth` on.
    fn join(&self, depth: usize, next: Next) -> Flow {
        let Some(step) = self.steps.get(depth) else { return next() };
        let mut has_match = false;
        self.candidates(depth, &mut |number, row| {
            self.runner.load(step.source.slots.iter().copied(), row);
            if !self.runner.all_hold(&step.on)? {
                return Ok(());
            }
            has_match = true;
            if step.source.join.keeps_own() {
                let mut matched = self.matched[depth].borrow_mut();
                let words = matched.len().max(number as usize / 64 + 1);
                matched.resize(words, 0);
                matched[number as usize / 64] |= 1 << (number % 64);
            }
            self.pass_on(depth, next)
        })?;
        if has_match || !step.source.join.keeps_earlier() {
            return Ok(());
        }
        self.set_null(step);
        self.pass_on(depth, next)
    }

    fn pass_on(&self, depth: usize, next: Next) -> Flow {
        let step = &self.steps[depth];
        if !self.runner.all_hold(&step.conditions)? {
            return Ok(());
        }
        step.count.iter().for_each(|count| count.update(|rows| rows + 1));
        self.join(depth + 1, next)
    }

    fn add_unmatched(&self, depth: usize, next: Next) -> Flow {
        self.steps[..depth].iter().for_each(|step| self.set_null(step));
        let matched = self.matched[depth].take();
        self.numbered(&self.table(depth)?.rows, &mut |number, row| {
            if matched.get(number as usize / 64).is_some_and(|word| word & 1 << (number % 64) != 0)
            {
                return Ok(());
            }
            self.runner.load(self.steps[depth].source.slots.iter().copied(), row);
            self.pass_on(depth, next)
        })
    }

    fn set_null(&self, step: &Step) {
        self.runner.load(step.source.slots.iter().copied(), std::iter::repeat(Scalar::Null));
    }

    /// The step's rows that may match, each with its number.
    fn candidates(&self, depth: usize, take: &mut dyn FnMut(u64, Vec<Scalar>) -> Flow) -> Flow {
        let (runner, step) = (self.runner, &self.steps[depth]);
        match &step.source.input {
            Input::Each(arguments) => {
                let arguments = runner.outputs(arguments)?;
                let mut rows = runner
                    .with_row(|row| json::each(&arguments, row.meter()))?
                    .into_iter()
                    .flatten();
                return rows.try_for_each(|row| {
                    runner.tick()?;
                    take(0, row)
                });
            }
            Input::Relation(relation) if depth == 0 && step.keys.is_empty() => {
                return runner.run(relation, &mut |row| take(0, row));
            }
            _ => {}
        }
        let table = self.table(depth)?;
        let Some(lookup) = &table.lookup else { return self.numbered(&table.rows, take) };
        let Some(key) = key_of(runner, &step.probes)? else { return Ok(()) };
        let mut reader = lookup.near(&key);
        while let Some((its_key, entry)) =
            reader.next_entry()?.filter(|(its_key, _)| **its_key <= *key)
        {
            if let Some((number, row)) =
                entry.split_first_chunk::<NUMBER_BYTES>().filter(|_| *its_key == *key)
            {
                runner.tick()?;
                take(u64::from_le_bytes(*number), decode_row(row)?)?;
            }
        }
        Ok(())
    }

    fn numbered(&self, rows: &Spool, take: &mut dyn FnMut(u64, Vec<Scalar>) -> Flow) -> Flow {
        let mut count = 0;
        self.runner.read(rows, &mut |row| {
            count += 1;
            take(count - 1, row)
        })
    }

    fn table(&self, depth: usize) -> Result<&Table, Error> {
        let step = &self.steps[depth];
        let cell = step.constant_table.as_ref().unwrap_or(&self.tables[depth]);
        if let Some(table) = cell.get() {
            return Ok(table);
        }
        let Input::Relation(relation) = &step.source.input else {
            unreachable!("lowering leaves no stored table")
        };
        let rows = self.runner.spool_of(relation)?;
        let lookup =
            if step.keys.is_empty() { None } else { Some(self.sort_by_keys(step, &rows)?) };
        Ok(cell.get_or_init(|| Table { rows, lookup }))
    }

    fn sort_by_keys(&self, step: &Step, rows: &Spool) -> Result<Sorted, Error> {
        let mut sorter = Sorter::new(self.runner.resources);
        let mut reader = rows.reader();
        let mut number = 0_u64;
        while let Some((_, row)) = reader.next_entry()? {
            self.runner.tick()?;
            self.runner.load(step.source.slots.iter().copied(), decode_row(row)?);
            if let Some(key) = key_of(self.runner, &step.keys)? {
                sorter.push(&key, &[&number.to_le_bytes(), row].concat())?;
            }
            number += 1;
        }
        sorter.finish()
    }
}

/// `None` if a part of the key is null, and so equal to nothing.
fn key_of(runner: &Runner, parts: &[Expr]) -> Result<Option<Vec<u8>>, Error> {
    let values = runner.outputs(parts)?;
    Ok((!values.contains(&Scalar::Null)).then(|| sort_key::of(&values)))
}
