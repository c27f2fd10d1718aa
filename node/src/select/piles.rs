//! The rows that a node holds for an attempt's joins.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use kruh_proto::{
    Error, Peer,
    select::{Entry, Pile},
};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    budget::{Budget, Charge},
    plan::misfit,
};

/// What an entry takes in a pile besides its bytes: its span, and its place in the hash table.
const ENTRY_BYTES: usize = size_of::<Span>() + size_of::<(u64, u32)>();

pub(super) struct Holding {
    /// The node that runs the statement.
    pub owner: Peer,
    pub budget: Arc<Budget>,
    piles: Mutex<BTreeMap<Pile, Arc<Rows>>>,
}

/// Entries, packed into the chunks in which they came.
pub(super) struct Rows {
    chunks: Vec<Box<[u8]>>,
    spans: Vec<Span>,
    /// Each entry's hash and number, in order. It is made when it is first needed.
    table: OnceLock<Vec<(u64, u32)>>,
    charge: Charge,
}

struct Span {
    chunk: u32,
    start: u32,
    key_end: u32,
    end: u32,
}

impl Holding {
    pub fn new(owner: Peer, budget: Arc<Budget>) -> Self {
        Self { owner, budget, piles: Mutex::default() }
    }

    pub fn hold(&self, pile: Pile, entries: &[Entry]) -> Result<(), Error> {
        self.piles.lock().remove(&pile);
        let (chunks, spans, table) = Default::default();
        let mut rows =
            Rows { chunks, spans, table, charge: self.budget.charge("the rows of a join") };
        rows.add(entries)?;
        self.piles.lock().insert(pile, rows.into());
        Ok(())
    }

    pub fn add(&self, pile: Pile, entries: &[Entry]) -> Result<(), Error> {
        let mut piles = self.piles.lock();
        let unread = piles.get_mut(&pile).and_then(Arc::get_mut);
        unread.filter(|rows| rows.table.get().is_none()).ok_or_else(misfit)?.add(entries)
    }

    pub fn pile(&self, pile: Pile) -> Option<Arc<Rows>> {
        self.piles.lock().get(&pile).cloned()
    }
}

impl Rows {
    fn add(&mut self, entries: &[Entry]) -> Result<(), Error> {
        let bytes = entries.iter().map(Entry::size).sum::<usize>();
        // This also keeps every offset within 32 bits.
        self.charge.add(bytes + entries.len() * ENTRY_BYTES)?;
        let mut chunk = Vec::with_capacity(bytes);
        for Entry { key, row } in entries {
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

    /// The key and the row of the entry with this number.
    pub fn get(&self, number: usize) -> Option<(&[u8], &[u8])> {
        let Span { chunk, start, key_end, end } = *self.spans.get(number)?;
        let entry = &self.chunks[chunk as usize][start as usize..end as usize];
        Some(entry.split_at((key_end - start) as usize))
    }

    /// The entries whose keys hash as this one does, in the order in which they were added.
    pub fn candidates(&self, key: &[u8]) -> &[(u64, u32)] {
        let table = self.table.get_or_init(|| {
            let keys =
                (0..).map_while(|number| Some((xxh3_64(self.get(number)?.0), number as u32)));
            let mut table = Vec::with_capacity(self.spans.len());
            table.extend(keys);
            table.sort_unstable();
            table
        });
        let hash = xxh3_64(key);
        let from = &table[table.partition_point(|(other, _)| *other < hash)..];
        &from[..from.partition_point(|(other, _)| *other == hash)]
    }
}
