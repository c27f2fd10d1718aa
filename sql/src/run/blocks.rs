//! What becomes of a block's joined rows: groups, windows, outputs without repeats, an order and a limit.

use bytes::Bytes;
use kruh_types::{Error, Scalar};

use super::{
    Flow, Next, Runner, Sink, Stop, joins,
    resources::Lease,
    sorter::Sorter,
    spool::{Reader, decode_row, encode_row},
    windows,
};
use crate::{
    Direction, Expr, check_row_size,
    groups::{self, Partials},
    order::sort_key,
    plan::{
        Grouping,
        logical::{Block, count_of},
    },
};

/// Partial groups take at most one in so many parts of the budget, and then go to the sorter.
const BUDGET_PARTS: usize = 4;
/// What a partial group takes in its tree, besides its own bytes.
const GROUP_BYTES: usize = 128;

pub(super) fn run<'a>(runner: &Runner<'a>, block: &'a Block, sink: Sink) -> Flow {
    let count = |count: &Option<Expr>| match count {
        Some(count) => count_of(runner.with_row(|row| count.evaluate(row))?),
        None => Ok(None),
    };
    let mut skipped = count(&block.offset)?.unwrap_or(0);
    let mut left = count(&block.limit)?.unwrap_or(u64::MAX);
    if left == 0 {
        return Ok(());
    }
    let flow = ordered(runner, block, &mut |row| {
        if skipped > 0 {
            skipped -= 1;
            return Ok(());
        }
        sink(row)?;
        left -= 1;
        if left == 0 { Err(Stop::Enough) } else { Ok(()) }
    });
    if left == 0 { Ok(()) } else { flow }
}

/// The key by which the row in the slots sorts.
pub(super) fn order_key(runner: &Runner, order: &[(Expr, Direction)]) -> Result<Vec<u8>, Error> {
    let mut key = Vec::new();
    for (term, direction) in order {
        sort_key::push_directed(&mut key, &runner.with_row(|row| term.evaluate(row))?, *direction);
        check_row_size(key.len())?;
    }
    Ok(key)
}

fn ordered<'a>(runner: &Runner<'a>, block: &'a Block, sink: Sink) -> Flow {
    if block.order.is_empty() {
        return distinct(runner, block, &mut |_, row| sink(row));
    }
    let mut sorter = Sorter::new(runner.resources);
    distinct(runner, block, &mut |key, row| Ok(sorter.push(key, &encode_row(&row)?)?))?;
    let sorted = sorter.finish()?;
    let by = || format!("by {}", runner.show(block.order.iter().map(|(term, _)| term)));
    runner.count(block, "sort", by).update(|rows| rows + sorted.spool.entries());
    runner.read(&sorted.spool, sink)
}

/// Gives each row of outputs with the key by which it sorts. Of equal rows, the one that sorts first stays.
fn distinct<'a>(
    runner: &Runner<'a>,
    block: &'a Block,
    take: &mut dyn FnMut(&[u8], Vec<Scalar>) -> Flow,
) -> Flow {
    if !block.is_distinct {
        return windows::run(runner, block, &mut || {
            take(&order_key(runner, &block.order)?, runner.outputs(&block.outputs)?)
        });
    }
    let mut sorter = Sorter::new(runner.resources);
    windows::run(runner, block, &mut || {
        let row = runner.outputs(&block.outputs)?;
        let key = two_part_key(&sort_key::of(&row), &order_key(runner, &block.order)?);
        Ok(sorter.push(&key, &encode_row(&row)?)?)
    })?;
    let sorted = sorter.finish()?;
    let count = runner.count(block, "distinct", String::new);
    let mut reader = sorted.spool.reader();
    let mut last = None;
    while let Some((key, row)) = reader.next_entry()? {
        runner.tick()?;
        let (identity, order) = parts_of(key);
        if last.as_deref() != Some(identity) {
            last = Some(identity.to_vec());
            count.update(|rows| rows + 1);
            take(order, decode_row(row)?)?;
        }
    }
    Ok(())
}

/// A key that sorts by its first part and then by its second, and that [`parts_of`] takes apart again.
pub(super) fn two_part_key(first: &[u8], second: &[u8]) -> Vec<u8> {
    [first, second, &(first.len() as u32).to_be_bytes()].concat()
}

pub(super) fn parts_of(key: &[u8]) -> (&[u8], &[u8]) {
    let (both, length) = key.split_last_chunk().expect("it is a key of two parts");
    both.split_at(u32::from_be_bytes(*length) as usize)
}

/// Puts each group that passes `HAVING` into the slots, or else each joined row.
pub(super) fn grouped<'a>(runner: &Runner<'a>, block: &'a Block, next: Next) -> Flow {
    let Some(grouping) = &block.grouping else { return joins::run(runner, block, next) };
    let mut lease = Lease::new(runner.resources, BUDGET_PARTS);
    let mut partials = Partials::new(grouping);
    let mut sorter = Sorter::new(runner.resources);
    let mut flush = |partials: Partials| {
        partials.into_entries().try_for_each(|(key, partial)| sorter.push(&key, &partial))
    };
    joins::run(runner, block, &mut || {
        runner.with_row(|row| partials.take(row))??;
        let (count, bytes) = partials.size();
        if !lease.covers(count * GROUP_BYTES + bytes) {
            flush(std::mem::replace(&mut partials, Partials::new(grouping)))?;
        }
        Ok(())
    })?;
    flush(partials)?;
    drop(lease);
    let sorted = sorter.finish()?;

    let terms = &grouping.values[..grouping.terms];
    let by = || if terms.is_empty() { String::new() } else { format!("by {}", runner.show(terms)) };
    let count = runner.count(block, "aggregate", by);
    let mut pass_on = |row| {
        runner.tick()?;
        count.update(|rows| rows + 1);
        runner.load(block.first_group_slot.., row);
        if runner.all_hold(grouping.having.as_slice())? { next() } else { Ok(()) }
    };
    if sorted.spool.entries() == 0 && terms.is_empty() {
        return pass_on(groups::empty_row(grouping));
    }
    let mut merged = Merged::new(grouping, sorted.spool.reader())?;
    while let Some((key, group)) = merged.next_within(&[])? {
        let next_member = || {
            runner.tick()?;
            Ok(merged.next_within(&key)?.map(|(_, member)| member))
        };
        pass_on(groups::row_of(grouping, &group, next_member)?)?;
    }
    Ok(())
}

/// Sorted partial groups, of which those with the same key are merged.
struct Merged<'a> {
    grouping: &'a Grouping,
    reader: Reader<'a>,
    ahead: Option<(Vec<u8>, Bytes)>,
}

impl<'a> Merged<'a> {
    fn new(grouping: &'a Grouping, reader: Reader<'a>) -> Result<Self, Error> {
        let mut merged = Self { grouping, reader, ahead: None };
        merged.advance()?;
        Ok(merged)
    }

    /// The next partial, if its key starts so.
    fn next_within(&mut self, start: &[u8]) -> Result<Option<(Vec<u8>, Bytes)>, Error> {
        let Some((key, mut total)) = self.ahead.take_if(|(key, _)| key.starts_with(start)) else {
            return Ok(None);
        };
        self.advance()?;
        while let Some((_, more)) = self.ahead.take_if(|(next, _)| *next == key) {
            total = groups::merge_encoded(self.grouping, &total, &more)?;
            self.advance()?;
        }
        Ok(Some((key, total)))
    }

    fn advance(&mut self) -> Result<(), Error> {
        self.ahead = self
            .reader
            .next_entry()?
            .map(|(key, partial)| (key.to_vec(), Bytes::copy_from_slice(partial)));
        Ok(())
    }
}
