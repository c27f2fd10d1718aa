//! `UNION`, `INTERSECT`, `EXCEPT`, and the recursion of `WITH`.

use std::{collections::BTreeSet, sync::Arc};

use kruh_types::{Error, Scalar, limits};

use super::{
    Flow, Runner, Sink, Spool, finished,
    resources::Lease,
    sorter::Sorter,
    spool::{decode_row, encode_row},
};
use crate::{
    order::sort_key,
    plan::logical::{Recursion, Relation},
    statement::SetOperator,
};

/// What a row takes among those that a recursion has seen, besides its key.
const SEEN_BYTES: usize = 48;

/// All the parts up to the last that drops repeats are sorted together. Whether a row stays then follows from the
/// parts that have it.
pub(super) fn combine<'a>(
    runner: &Runner<'a>,
    first: &'a Relation,
    rest: &'a [(SetOperator, Relation)],
    sink: Sink,
) -> Flow {
    let sorted_parts = rest.iter().rposition(|(operator, _)| *operator != SetOperator::UnionAll);
    let (sets, appended) = rest.split_at(sorted_parts.map_or(0, |last| last + 1));
    let name = |(operator, _): &(SetOperator, _)| match operator {
        SetOperator::UnionAll => "UNION ALL",
        SetOperator::Union => "UNION",
        SetOperator::Intersect => "INTERSECT",
        SetOperator::Except => "EXCEPT",
    };
    let count = runner.count(first, "combine", || {
        format!("by {}", Vec::from_iter(rest.iter().map(name)).join(", "))
    });
    let sink: Sink = &mut |row| {
        count.update(|rows| rows + 1);
        sink(row)
    };
    if sets.is_empty() {
        runner.run(first, sink)?;
    } else {
        combine_sets(runner, first, sets, sink)?;
    }
    appended.iter().try_for_each(|(_, part)| runner.run(part, sink))
}

fn combine_sets<'a>(
    runner: &Runner<'a>,
    first: &'a Relation,
    rest: &'a [(SetOperator, Relation)],
    sink: Sink,
) -> Flow {
    let mut sorter = Sorter::new(runner.resources);
    for (number, part) in
        (0_u32..).zip(std::iter::once(first).chain(rest.iter().map(|(_, part)| part)))
    {
        runner.run(part, &mut |row| {
            Ok(sorter.push(
                &sort_key::of(&row),
                &[&number.to_le_bytes(), &encode_row(&row)?[..]].concat(),
            )?)
        })?;
    }
    let stays = |parts: &BTreeSet<u32>| {
        (1..).zip(rest).fold(parts.contains(&0), |stays, (number, (operator, _))| match operator {
            SetOperator::Union | SetOperator::UnionAll => stays || parts.contains(&number),
            SetOperator::Intersect => stays && parts.contains(&number),
            SetOperator::Except => stays && !parts.contains(&number),
        })
    };
    let sorted = sorter.finish()?;
    let mut reader = sorted.spool.reader();
    // The key, the row and the parts of the entries so far that are equal.
    let mut equal: Option<(Vec<u8>, Vec<u8>, BTreeSet<u32>)> = None;
    loop {
        runner.tick()?;
        let entry = reader.next_entry()?;
        if let Some((_, row, parts)) =
            equal.take_if(|(key, ..)| entry.is_none_or(|(next, _)| next != key))
            && stays(&parts)
        {
            sink(decode_row(&row)?)?;
        }
        let Some((key, value)) = entry else { return Ok(()) };
        let (number, row) = value.split_first_chunk().expect("it starts with its part's number");
        let (.., parts) =
            equal.get_or_insert_with(|| (key.to_vec(), row.to_vec(), BTreeSet::new()));
        parts.insert(u32::from_le_bytes(*number));
    }
}

/// Each round gives the steps the rows of the round before, until one has none.
pub(super) fn recur<'a>(runner: &Runner<'a>, recursion: &'a Recursion, sink: Sink) -> Flow {
    let count = runner.count(recursion, "recurse", String::new);
    let mut lease = Lease::new(runner.resources, 2);
    let mut seen = BTreeSet::new();
    let mut seen_bytes = 0;
    let mut rows = 0;
    let mut parts = std::slice::from_ref(&recursion.seed);
    for _ in 0..=limits::RECURSION_ROUNDS {
        let mut round = Spool::new(runner.resources);
        let mut add = |row: Vec<Scalar>| {
            if recursion.is_distinct {
                let key = sort_key::of(&row);
                let bytes = SEEN_BYTES + key.len();
                if !seen.insert(key) {
                    return Ok(());
                }
                seen_bytes += bytes;
                lease.require(seen_bytes, "the rows that a recursive UNION has seen")?;
            }
            rows += 1;
            if rows > limits::RECURSION_ROWS {
                return Err(endless().into());
            }
            Ok(round.push_row(&row)?)
        };
        for part in parts {
            finished(runner.run(part, &mut add))?;
        }
        if round.entries() == 0 {
            return Ok(());
        }
        count.update(|rows| rows + round.entries());
        runner.read(&round, sink)?;
        runner.last_rounds.borrow_mut().insert(recursion.number, Arc::new(round));
        parts = &recursion.steps;
    }
    Err(endless().into())
}

fn endless() -> Error {
    Error::invalid(format!(
        "a recursive table has at most {} rows, from {} rounds; give it a condition or a LIMIT that ends it",
        limits::RECURSION_ROWS,
        limits::RECURSION_ROUNDS
    ))
}
