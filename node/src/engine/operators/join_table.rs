//! The rows that a node holds for one side of a hash join.

use std::sync::OnceLock;

use kruh_messages::engine::KeyedRow;
use kruh_proto::Error;
use kruh_sql::plan::misfit;
use xxhash_rust::xxh3::xxh3_64;

use super::budget::Charge;

/// What a row takes here besides its bytes: its span, and its place in the hash table.
const ROW_BYTES: usize = size_of::<Span>() + size_of::<(u64, u32)>();

/// Rows, packed into the chunks in which they came.
pub(crate) struct JoinTable {
    chunks: Vec<Box<[u8]>>,
    spans: Vec<Span>,
    /// Each row's hash and number, in order. The table is made when it is first needed.
    table: OnceLock<Vec<(u64, u32)>>,
    charge: Charge,
}

struct Span {
    chunk: u32,
    start: u32,
    key_end: u32,
    end: u32,
}

impl JoinTable {
    pub fn new(charge: Charge) -> Self {
        Self { chunks: Vec::new(), spans: Vec::new(), table: OnceLock::new(), charge }
    }

    /// Fails once the table has been searched.
    pub fn add(&mut self, rows: &[KeyedRow]) -> Result<(), Error> {
        if self.table.get().is_some() {
            return Err(misfit());
        }
        let bytes = rows.iter().map(KeyedRow::size).sum::<usize>();
        // This also keeps every offset within 32 bits.
        self.charge.add(bytes + rows.len() * ROW_BYTES)?;
        let mut chunk = Vec::with_capacity(bytes);
        for KeyedRow { key, row } in rows {
            let start = chunk.len() as u32;
            chunk.extend_from_slice(key);
            let key_end = chunk.len() as u32;
            chunk.extend_from_slice(row);
            let end = chunk.len() as u32;
            self.spans.push(Span { chunk: self.chunks.len() as u32, start, key_end, end });
        }
        self.chunks.push(chunk.into());
        Ok(())
    }

    pub fn rows(&self) -> usize {
        self.spans.len()
    }

    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        (0..).map_while(|number| Some(self.get(number)?.0))
    }

    /// The key and the bytes of the row with this number.
    pub fn get(&self, number: usize) -> Option<(&[u8], &[u8])> {
        let Span { chunk, start, key_end, end } = *self.spans.get(number)?;
        let entry = &self.chunks[chunk as usize][start as usize..end as usize];
        Some(entry.split_at((key_end - start) as usize))
    }

    /// The rows whose keys hash as this one does, in the order in which they were added.
    pub fn candidates(&self, key: &[u8]) -> &[(u64, u32)] {
        let table = self.table.get_or_init(|| {
            let mut table = Vec::with_capacity(self.rows());
            table.extend(self.keys().map(xxh3_64).zip(0..));
            table.sort_unstable();
            table
        });
        let hash = xxh3_64(key);
        let from = &table[table.partition_point(|(other, _)| *other < hash)..];
        &from[..from.partition_point(|(other, _)| *other == hash)]
    }
}
