//! Window functions. The rows are sorted once for each partition and order that some function has. Of a partition,
//! only the functions' arguments and results are in memory.

use std::collections::BTreeSet;

use kruh_types::{Error, Scalar};

use super::{
    Flow, Next, Runner,
    blocks::{grouped, order_key, parts_of, two_part_key},
    finished,
    frames::Partition,
    resources::Lease,
    sorter::{Sorted, Sorter},
    spool::{Reader, decode_row, encode_row},
};
use crate::{Expr, expr::Window, order::sort_key, plan::logical::Block};

/// Functions that share their partition and order, each with the slot of its result.
type Pass<'a> = Vec<(usize, &'a Window)>;

/// Puts each row into the slots, with the results of the block's window functions.
pub(super) fn run<'a>(runner: &Runner<'a>, block: &'a Block, next: Next) -> Flow {
    if block.windows.is_empty() {
        return grouped(runner, block, next);
    }
    let mut passes: Vec<Pass> = Vec::new();
    for (slot, window) in &block.windows {
        let is_alike = |pass: &&mut Pass| {
            let (own, other) = (&window.clause, &pass[0].1.clause);
            own.partition == other.partition && own.order == other.order
        };
        match passes.iter_mut().find(is_alike) {
            Some(pass) => pass.push((*slot, window)),
            None => passes.push(vec![(*slot, window)]),
        }
    }
    // As in SQLite, the rows end in the order of the first window.
    passes.reverse();
    let slots = BTreeSet::from_iter(block.result_exprs().flat_map(Expr::slots));
    let carried = Vec::from_iter(
        slots.into_iter().filter(|&slot| !runner.program.symbols.is_parameter(slot)),
    );
    let mut sorted = sort(runner, &passes[0], &carried, |next| grouped(runner, block, next))?;
    for pair in passes.windows(2) {
        sorted = sort(runner, &pair[1], &carried, |next| {
            apply(runner, &pair[0], &carried, &sorted, next)
        })?;
    }
    apply(runner, &passes[passes.len() - 1], &carried, &sorted, next)
}

/// Sorts the rows that `input` puts into the slots.
fn sort(
    runner: &Runner,
    pass: &Pass,
    carried: &[usize],
    input: impl FnOnce(Next) -> Flow,
) -> Result<Sorted, Error> {
    let clause = &pass[0].1.clause;
    let mut sorter = Sorter::new(runner.resources);
    finished(input(&mut || {
        let key = two_part_key(
            &sort_key::of(&runner.outputs(&clause.partition)?),
            &order_key(runner, &clause.order)?,
        );
        let row: Vec<_> = carried.iter().map(|&slot| runner.slots.borrow()[slot].clone()).collect();
        Ok(sorter.push(&key, &encode_row(&row)?)?)
    }))?;
    sorter.finish()
}

fn apply<'a>(
    runner: &Runner<'a>,
    pass: &Pass<'a>,
    carried: &[usize],
    sorted: &Sorted,
    next: Next,
) -> Flow {
    let subject =
        || Vec::from_iter(pass.iter().map(|(_, window)| window.function.name())).join(", ");
    runner.count(pass[0].1, "window", subject).update(|rows| rows + sorted.spool.entries());
    let mut scout = Scout { reader: sorted.spool.reader(), ahead: None };
    scout.advance()?;
    let mut reader = sorted.spool.reader();
    while scout.ahead.is_some() {
        let mut lease = Lease::new(runner.resources, 2);
        let (partition, arguments) = scout.read_partition(runner, pass, carried, &mut lease)?;
        let mut results = Vec::new();
        for ((_, window), arguments) in pass.iter().zip(arguments) {
            results.push(partition.evaluate(runner, window, &arguments, &mut lease)?.into_iter());
        }
        for _ in 0..partition.rows() {
            runner.load(carried.iter().copied(), reader.next_row()?.unwrap_or_default());
            runner.load(
                pass.iter().map(|(slot, _)| *slot),
                results.iter_mut().flat_map(Iterator::next),
            );
            next()?;
        }
    }
    Ok(())
}

/// Reads each partition before its rows are passed on.
struct Scout<'a> {
    reader: Reader<'a>,
    /// The next row with its key.
    ahead: Option<(Vec<u8>, Vec<Scalar>)>,
}

/// For each of a function's arguments, its value in each row.
type Arguments = Vec<Vec<Scalar>>;

impl Scout<'_> {
    fn advance(&mut self) -> Result<(), Error> {
        let entry = self.reader.next_entry()?;
        self.ahead =
            entry.map(|(key, row)| Ok::<_, Error>((key.to_vec(), decode_row(row)?))).transpose()?;
        Ok(())
    }

    fn read_partition(
        &mut self,
        runner: &Runner,
        pass: &Pass,
        carried: &[usize],
        lease: &mut Lease,
    ) -> Result<(Partition, Vec<Arguments>), Error> {
        let needs_values = pass.iter().any(|(_, window)| Partition::needs_order_values(window));
        let mut partition = Partition::default();
        let mut arguments: Vec<Arguments> =
            pass.iter().map(|(_, window)| vec![Vec::new(); window.arguments.len()]).collect();
        let mut last: Option<Vec<u8>> = None;
        let is_within = |last: &Option<Vec<u8>>, key: &[u8]| {
            last.as_ref().is_none_or(|last| parts_of(last).0 == parts_of(key).0)
        };
        while let Some((key, row)) = self.ahead.take_if(|(key, _)| is_within(&last, key)) {
            runner.tick()?;
            runner.load(carried.iter().copied(), row);
            let mut bytes = pass.len() * size_of::<Scalar>();
            for ((_, window), columns) in pass.iter().zip(&mut arguments) {
                for (value, column) in runner.outputs(&window.arguments)?.into_iter().zip(columns) {
                    bytes += size_of::<Scalar>() + value.size();
                    column.push(value);
                }
            }
            if last.as_ref() != Some(&key) {
                let term = pass[0].1.clause.order.first().filter(|_| needs_values);
                partition.begin_peers(
                    term.map(|(term, _)| runner.with_row(|row| term.evaluate(row))).transpose()?,
                );
            }
            partition.add_row(bytes, lease)?;
            last = Some(key);
            self.advance()?;
        }
        Ok((partition, arguments))
    }
}
