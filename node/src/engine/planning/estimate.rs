//! Guesses how many rows of each table a statement needs, and chooses the order of its joins.
//!
//! Keys are hashed, so the records in any arc of the ring are a fair sample of every table, and a
//! node needs to ask nobody. A wrong guess costs time, and never changes the answer.

use std::collections::BTreeSet;

use kruh_proto::{Content, RecordKey, Scalar, TableName};
use kruh_sql::{Fields, plan::Plan};

use crate::{
    engine::{coordinator::BROADCAST_ROWS, operators::TableReader},
    platform::Failure,
    storage::Snapshot,
};

/// The keys of so many records are counted, and the values of so many of each table are read.
const COUNTED_RECORDS: usize = 4096;
const READ_RECORDS: usize = 128;
const FIRM_RECORDS: u32 = 16;
const READ_BYTES: usize = 1 << 20;
/// What a row takes in a join table besides its text, and what each of its values does.
const ROW_BYTES: usize = 12;
const VALUE_BYTES: usize = 4;

#[derive(Clone, Copy, Default)]
pub(crate) struct Estimate {
    pub rows: f64,
    /// The rows that pass the table's filter, and the bytes of their needed columns.
    pub kept_rows: f64,
    pub kept_bytes: f64,
    /// Enough of the sample passed the filter for that to be no accident.
    pub is_firm: bool,
    /// For each of the table's first [ties](Plan::ties), a bit that is set if rows share their values of it.
    pub repeating_ties: u64,
}

impl Estimate {
    /// Whether a join with the table takes most rows away, and needs no rehash.
    fn is_small_and_selective(&self) -> bool {
        2.0 * self.kept_rows < self.rows && self.kept_rows < BROADCAST_ROWS as f64
    }
}

/// About how many rows a table has. The sample is small, since a query through an index takes little.
pub(crate) fn estimate_rows(table: &TableName, snapshot: &Snapshot) -> Result<u64, Failure> {
    let (keys, share) = sample(snapshot, COUNTED_RECORDS / 8)?;
    let start = table.qualify(b"");
    Ok((keys.iter().filter(|key| key.bytes().starts_with(&start)).count() as f64 / share) as u64)
}

/// An estimate for each table in `FROM`.
pub(crate) fn estimate(plan: &Plan, snapshot: &Snapshot) -> Result<Vec<Estimate>, Failure> {
    let (keys, share) = sample(snapshot, COUNTED_RECORDS)?;
    let mut values = vec![Scalar::Null; plan.slots.len()];
    let mut estimates = Vec::new();
    for (table, source) in plan.sources.iter().enumerate() {
        let slots = plan.needed_slots(table);
        let mut reader = TableReader::new(plan, table, &slots)?;
        let own: Vec<_> = (keys.iter())
            .filter_map(|key| Some((key, key.split().filter(|(name, _)| *name == source.table)?.1)))
            .collect();
        let ties = plan.ties(table).into_iter().take(u64::BITS as usize);
        let mut ties: Vec<_> =
            ties.map(|(own, _)| (plan.over_columns(&own), BTreeSet::new())).collect();
        let mut read = 0;
        let mut kept = 0;
        let mut bytes = 0;
        for (record_key, key) in own.iter().take(READ_RECORDS) {
            let content = snapshot.record(record_key)?.map(|record| record.content);
            let Some(Content::Value(value)) = content.filter(|_| reader.work < READ_BYTES) else {
                break;
            };
            read += 1;
            let row = Fields::new(key, &value);
            for (tie, values) in &mut ties {
                values.insert(tie.evaluate(&row));
            }
            if reader.read(key, &value, &mut values)? {
                kept += 1;
                bytes += ROW_BYTES
                    + slots.iter().map(|&slot| VALUE_BYTES + values[slot].size()).sum::<usize>();
            }
        }
        // A table of which the sample has nothing is at most about this large.
        let rows = (own.len() as f64).max(0.5) / share;
        let scale = rows / f64::from(read.max(1));
        // Chance repeats a few values even where each is in only some rows.
        let repeating = ties
            .iter()
            .enumerate()
            .filter(|(_, (_, values))| 10 * values.len() < 9 * read as usize);
        let repeating_ties = repeating.map(|(place, _)| 1 << place).sum();
        estimates.push(match read {
            0 => Estimate { rows, kept_rows: rows, kept_bytes: rows, ..Estimate::default() },
            _ => Estimate {
                rows,
                kept_rows: f64::from(kept) * scale,
                kept_bytes: bytes as f64 * scale,
                is_firm: kept >= FIRM_RECORDS,
                repeating_ties,
            },
        });
    }
    Ok(estimates)
}

/// The keys of the live records in some share of the ring, which is not zero.
fn sample(snapshot: &Snapshot, records: usize) -> Result<(Vec<RecordKey>, f64), Failure> {
    let mut keys = Vec::new();
    let mut share = 0.0;
    let mut counted = 0;
    for prefix in snapshot.replicas().map(|replica| replica.shard.id.prefix) {
        for entry in snapshot.stamps(prefix.span(), None) {
            let (position, key, stamp) = entry?;
            keys.extend(stamp.value_bytes.map(|_| key));
            counted += 1;
            if counted == records {
                let reached = (position.top() - prefix.span().start()) as f64 + 1.0;
                return Ok((keys, share + reached / 2_f64.powi(64)));
            }
        }
        share += prefix.share();
    }
    Ok((keys, if share > 0.0 { share } else { 1.0 }))
}

/// The largest table is read where it is, and the others are brought to it: first those that an
/// equality ties to the tables so far, of those first the ones that add no rows, then those that take many away, and
/// then the smallest. From the first left join on, the
/// order is as written.
pub(crate) fn join_order(plan: &Plan, estimates: &[Estimate]) -> Vec<u8> {
    let inner = plan.sources.iter().take_while(|source| !source.is_optional).count();
    let bytes =
        |table: usize| estimates.get(table).map_or(0, |estimate| estimate.kept_bytes as u64);
    let thins_out =
        |table: usize| estimates.get(table).is_some_and(Estimate::is_small_and_selective);
    let mut left = Vec::from_iter(0..inner);
    let mut order = Vec::new();
    let mut joined = 0_u64;
    let ties = Vec::from_iter((0..inner).map(|table| plan.ties(table)));
    loop {
        let usable = |table: usize| {
            (0..).zip(&ties[table]).filter(move |(_, (_, others))| others & !joined == 0)
        };
        let is_loose = |table: usize| usable(table).next().is_none();
        let adds_rows = |table: usize| {
            let repeating = estimates.get(table).map_or(0, |estimate| estimate.repeating_ties);
            usable(table).all(|(place, _)| repeating.unbounded_shr(place) & 1 == 1)
        };
        let next = match joined {
            0 => left.iter().rev().max_by_key(|&&table| bytes(table)),
            _ => left.iter().min_by_key(|&&table| {
                (is_loose(table), adds_rows(table), !thins_out(table), bytes(table))
            }),
        };
        let Some(&next) = next else { break };
        left.retain(|&table| table != next);
        order.push(next);
        joined |= 1 << next;
    }
    order.into_iter().chain(inner..plan.sources.len()).map(|table| table as u8).collect()
}
