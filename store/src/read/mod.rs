//! Reading the store as it was at one moment.

mod merged;
mod run_cursor;

use std::{io, ops::Range, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;

pub(crate) use self::{merged::Merged, run_cursor::Reading};
use crate::{
    SPACES, Space,
    maintenance::BufferFilter,
    table::{KeyHash, Lead, SectionFilters, Waiting, Wanted, warm},
    tree::{Layer, Run},
};

/// So many removals in a row cost a reader enough to be worth a note.
const NOTED_REMOVALS: u64 = 256;

/// The store after one commit. A view is cheap to clone, and keeps only the tables of that moment.
#[derive(Clone)]
pub struct View {
    /// From the oldest to the newest.
    layers: Arc<[FilteredLayer]>,
    detours: Arc<Detours>,
    waiting: Waiting,
}

/// A layer, with the filter of all its keys if it has one.
pub(crate) type FilteredLayer = (Arc<Layer>, Option<Arc<BufferFilter>>);

/// For each space, the removals that readers have had to step over since it was last cleared.
pub(crate) type Detours = [Mutex<Detour>; SPACES];

#[derive(Default)]
pub(crate) struct Detour {
    pub steps: u64,
    /// One of the removals that were met last.
    pub key: Bytes,
}

impl View {
    pub(crate) fn new(layers: Arc<[FilteredLayer]>, detours: Arc<Detours>) -> Self {
        Self { layers, detours, waiting: Waiting::Allowed }
    }

    /// The same view, for a thread that must not wait for the disk. A read that would have to fails
    /// with [`io::ErrorKind::WouldBlock`].
    pub fn without_waiting(&self) -> Self {
        Self { waiting: Waiting::Forbidden, ..self.clone() }
    }

    pub(crate) fn under(&self, layer: Layer) -> Self {
        let layers = self.layers.iter().cloned().chain([(layer.into(), None)]).collect();
        Self { layers, ..self.clone() }
    }

    /// The tables that this view keeps in memory, each with its number and its size. Views may share them.
    pub fn memory_tables(&self) -> impl Iterator<Item = (u64, u64)> {
        let runs = (0..SPACES).flat_map(|space| self.runs(space));
        runs.filter_map(Run::memory_table).map(|table| (table.id, table.size))
    }

    /// The value may keep a whole table in memory, so copy it if it is to be held for long.
    pub fn get(&self, space: Space, key: &[u8]) -> io::Result<Option<Bytes>> {
        Ok(self.find_by_leads(space, key, |lead| lead.follow(key))?.flatten())
    }

    /// [`Self::get`] for a dozen keys or so. Their lookups go step by step, so that they wait for memory side by side.
    pub fn get_all(&self, space: Space, keys: &[&[u8]]) -> Vec<io::Result<Option<Bytes>>> {
        let leads: Vec<_> = keys.iter().map(|key| self.find_by_leads(space, key, Some)).collect();
        for lead in &leads {
            match lead {
                Ok(Some(Lead::Block(block))) => block.warm_ending(),
                Ok(Some(Lead::Entry(Some(value)))) => warm(value),
                _ => {}
            }
        }
        for (lead, key) in leads.iter().zip(keys) {
            if let Ok(Some(Lead::Block(block))) = lead {
                block.warm_entry(key);
            }
        }
        let finish = |(lead, key): (io::Result<Option<Lead>>, &&[u8])| {
            let Some(lead) = lead? else { return Ok(None) };
            // A filter now and then leads to a block that lacks the key.
            lead.follow(key).map_or_else(|| self.get(space, key), Ok)
        };
        leads.into_iter().zip(keys).map(finish).collect()
    }

    /// For each key, `false` if the filters rule it out. This is far quicker than lookups, above all for keys that lie
    /// close together: they share a filter, and wait for its lines of memory side by side.
    pub fn may_have_all(&self, space: Space, keys: &[impl AsRef<[u8]>]) -> Vec<bool> {
        let hashes: Vec<_> = keys.iter().map(|key| KeyHash::of(key.as_ref())).collect();
        let mut passes = vec![false; keys.len()];
        for (layer, filter) in self.layers.iter() {
            if let Some(filter) = filter {
                for (passes, &hash) in passes.iter_mut().zip(&hashes) {
                    *passes |= filter.may_have(hash);
                }
                continue;
            }
            for run in &layer[space].0 {
                let mut filters = SectionFilters::new(self.waiting);
                for ((passes, &hash), key) in passes.iter_mut().zip(&hashes).zip(keys) {
                    if !*passes && let Some(table) = run.table_at(key.as_ref()) {
                        *passes = filters.may_have(table, key.as_ref(), hash);
                    }
                }
            }
        }
        passes
    }

    /// Offers `follow` the tables' leads to a key, from the newest on, until it takes one.
    #[inline]
    fn find_by_leads<T>(
        &self,
        space: Space,
        key: &[u8],
        follow: impl Fn(Lead) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let wanted = Wanted::new(key);
        let may_have = |filter: &Arc<BufferFilter>| filter.may_have(wanted.filter_hash);
        let layers =
            self.layers.iter().rev().filter(|(_, filter)| filter.as_ref().is_none_or(may_have));
        for run in layers.flat_map(|(layer, _)| layer[space].0.iter().rev()) {
            if let Some(table) = run.table_at(key)
                && let Some(found) = table.lead(&wanted, self.waiting)?.and_then(&follow)
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    pub fn range(&self, space: Space, keys: Range<Vec<u8>>, is_backward: bool) -> Cursor {
        let keys = keys.start.into()..keys.end.into();
        let reading = Reading { is_backward, waiting: self.waiting, is_bulk: false };
        Cursor {
            merged: Merged::new(self.runs(space), &keys, reading),
            space,
            detours: self.detours.clone(),
        }
    }

    /// Keys that cut `keys` into stretches of at least `step_bytes`, in order. This reads no file.
    pub fn cuts(&self, space: Space, keys: Range<Vec<u8>>, step_bytes: u64) -> Vec<Bytes> {
        if keys.is_empty() {
            return Vec::new();
        }
        let keys = keys.start.into()..keys.end.into();
        let mut sections = Vec::new();
        for slice in self.runs(space).flat_map(|run| run.within(&keys)) {
            let (start, end) =
                ((&slice.keys.start).max(&keys.start), (&slice.keys.end).min(&keys.end));
            let within = slice.table.section_for(start)..slice.table.section_for(end);
            for section in &slice.table.sections[within] {
                sections.push((&section.last_key, section.index.end - section.blocks.start));
            }
        }
        sections.sort_unstable();
        let mut cuts = Vec::new();
        let mut bytes = 0;
        for (last_key, section_bytes) in sections {
            bytes += section_bytes;
            if bytes >= step_bytes && cuts.last() != Some(last_key) {
                cuts.push(last_key.clone());
                bytes = 0;
            }
        }
        cuts
    }

    fn runs(&self, space: Space) -> impl DoubleEndedIterator<Item = &Run> {
        self.layers.iter().flat_map(move |(layer, _)| &layer[space].0)
    }
}

/// Goes through the keys in a range, and lends each with its value. It ends after an error.
pub struct Cursor {
    merged: Merged,
    space: Space,
    detours: Arc<Detours>,
}

impl Cursor {
    #[inline]
    pub fn step(&mut self) -> io::Result<Option<(&[u8], &[u8])>> {
        self.merged.advance()?;
        if self.merged.entry().is_some_and(|entry| entry.value.is_none()) {
            self.skip_removals()?;
        }
        Ok(self.merged.entry().map(|entry| (entry.key, entry.value.unwrap_or_default())))
    }

    /// An iterator over what `parse` makes of each key and value.
    pub fn parsed<T>(
        mut self,
        mut parse: impl FnMut(&[u8], &[u8]) -> io::Result<T>,
    ) -> impl Iterator<Item = io::Result<T>> {
        std::iter::from_fn(move || {
            let entry = self.step().transpose()?;
            Some(entry.and_then(|(key, value)| parse(key, value)))
        })
    }

    fn skip_removals(&mut self) -> io::Result<()> {
        let mut steps = 0;
        while let Some(removal) = self.merged.entry().filter(|entry| entry.value.is_none()) {
            steps += 1;
            if steps % NOTED_REMOVALS == 0 {
                let mut detour = self.detours[self.space].lock();
                detour.steps += NOTED_REMOVALS;
                detour.key = Bytes::copy_from_slice(removal.key);
            }
            self.merged.advance()?;
        }
        Ok(())
    }
}
