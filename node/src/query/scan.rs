//! A keeper's part of a range of keys: one pass over its store, for all its shards together.

use std::io;

use bytes::Bytes;
use kruh_proto::{
    Content, Error, Id, Key, Prefix, Scalar, Version,
    query::{Batch, Place, Row, Scan},
};

use super::{columns::Notes, merge::is_full};
use crate::{
    seam::Failure,
    sql::{Expression, Fields},
    storage::{Scanned, Snapshot},
};

/// A batch ends after this many records even if none matched, so that the client sees progress.
pub(super) const MOST_STEPS: usize = 50_000;
pub(super) const MOST_EXAMINED_BYTES: usize = 64 << 20;

pub(super) fn next_batch(
    snapshot: &Snapshot,
    covered: &[Prefix],
    scan: &Scan,
) -> Result<Batch, Failure> {
    check_bounds(scan)?;
    let filter = scan.filter.as_deref().map(Expression::parse).transpose()?;
    let mut notes = Notes::new(filter.iter().flat_map(Expression::columns).collect());
    let (mut batch, mut bytes, mut examined_bytes) = (Batch::default(), 0, 0);
    let records = snapshot.scan(&scan.table, &scan.keys, scan.after.as_ref(), scan.reverse);
    for (step, scanned) in records.take_while(|_| !covered.is_empty()).enumerate() {
        let scanned = scanned?;
        let place = || Place { value: Scalar::Null, key: scanned.key.clone() };
        if let Some((version, value)) = live_value(&scanned, covered)? {
            let row = Fields::new(&scanned.key, &value);
            notes.take(&row);
            let holds = filter.as_ref().is_none_or(|filter| filter.holds(&row));
            examined_bytes += value.len() + row.work()?;
            if holds {
                bytes += scanned.key.len() + value.len();
                batch.rows.push(Row { place: place(), value, version });
            }
        }
        if is_full(scan.quota, batch.rows.len(), bytes)
            || step >= MOST_STEPS
            || examined_bytes >= MOST_EXAMINED_BYTES
        {
            batch.frontier = Some(place());
            break;
        }
    }
    batch.examined = notes.examined;
    Ok(batch)
}

/// The store panics on a bound that is far longer than any key.
fn check_bounds(Scan { keys, after, .. }: &Scan) -> Result<(), Error> {
    let bounds = [&keys.from, &keys.to, &keys.prefix, after].into_iter().flatten();
    bounds.filter(|bound| !bound.is_empty()).try_for_each(|bound| Key::new(bound).map(drop))
}

/// The record, unless it is a tombstone or outside `covered`, which is sorted.
pub(crate) fn live_value(
    scanned: &Scanned,
    covered: &[Prefix],
) -> io::Result<Option<(Version, Bytes)>> {
    if !is_covered(covered, scanned.position) {
        return Ok(None);
    }
    let record = scanned.record()?;
    Ok(match record.content {
        Content::Value(value) => Some((record.rank.version, value)),
        Content::Tombstone => None,
    })
}

fn is_covered(covered: &[Prefix], position: Id) -> bool {
    let before = covered.partition_point(|prefix| *prefix.span().start() <= position.top());
    covered[..before].last().is_some_and(|prefix| prefix.contains(position))
}
