//! A keeper's part of a range of keys: one pass over its store, for all its shards together.

use bytes::{Bytes, BytesMut};
use kruh_proto::{
    Error, Key, Prefix, Scalar,
    query::{Batch, Place, Row, Scan},
};

use super::{columns::Notes, merge::is_full};
use crate::{
    seam::Failure,
    sql::{Expression, Fields},
    storage::Snapshot,
};

/// A batch ends after this many records even if none matched, so that the client sees progress.
pub(super) const MOST_STEPS: usize = 50_000;
pub(super) const MOST_EXAMINED_BYTES: usize = 64 << 20;
const CHUNK_BYTES: usize = 8 << 10;

/// Copies rows into shared chunks, which saves two allocations for each.
struct Copies {
    chunk: BytesMut,
    chunk_bytes: usize,
}

impl Copies {
    fn make(&mut self, key: &[u8], value: &[u8]) -> (Bytes, Bytes) {
        let bytes = key.len() + value.len();
        if self.chunk.capacity() < bytes {
            self.chunk = BytesMut::with_capacity(bytes.max(self.chunk_bytes));
        }
        let mut copy = |part| {
            self.chunk.extend_from_slice(part);
            self.chunk.split().freeze()
        };
        (copy(key), copy(value))
    }
}

pub(super) fn next_batch(
    snapshot: &Snapshot,
    covered: &[Prefix],
    scan: &Scan,
) -> Result<Batch, Failure> {
    check_bounds(scan)?;
    let filter = scan.filter.as_deref().map(Expression::parse).transpose()?;
    let mut notes = Notes::new(filter.iter().flat_map(Expression::columns).collect());
    let (mut batch, mut bytes, mut examined_bytes) = (Batch::default(), 0, 0);
    // A row that a filter lets through must not keep those that it rejects in memory.
    let chunk_bytes = if filter.is_some() { 0 } else { CHUNK_BYTES };
    let mut copies = Copies { chunk: BytesMut::new(), chunk_bytes };
    let records = snapshot.scan(&scan.table, &scan.keys, scan.after.as_ref(), scan.reverse);
    for (step, scanned) in records.take_while(|_| !covered.is_empty()).enumerate() {
        let scanned = scanned?;
        if let Some(live) = scanned.live(covered)? {
            let (key, value) = copies.make(scanned.key(), live.value);
            let row = Fields::new(&key, &value);
            notes.take(&row);
            let holds = filter.as_ref().is_none_or(|filter| filter.holds(&row));
            examined_bytes += value.len() + row.work()?;
            if holds {
                bytes += key.len() + value.len();
                let place = Place { value: Scalar::Null, key };
                batch.rows.push(Row {
                    place,
                    value,
                    version: live.version,
                    expires_ms: live.expires_ms,
                });
            }
        }
        if is_full(scan.quota, batch.rows.len(), bytes)
            || step >= MOST_STEPS
            || examined_bytes >= MOST_EXAMINED_BYTES
        {
            batch.frontier = Some(Place { value: Scalar::Null, key: scanned.to_key() });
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
