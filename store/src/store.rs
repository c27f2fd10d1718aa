//! Opening a store, committing to it, and taking views of it.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::{
    Batch, Directory, SPACES, Scrub, Staged, View,
    files::Numbered,
    log,
    log::{CommitCount, LogWriter},
    maintenance::{
        Buffer, BufferFilter, BufferMerge, FAN_IN, Merger, Pressure, Retired, Wakeup, flush,
    },
    manifest::{self, Manifest},
    read::Detours,
    recovery::{self, Found},
    table::{KeyHash, Medium, Shared, TableWriter},
    tree::{Layer, Run},
};

/// With more runs than this in a space, flushes wait for merges, and so do commits in the end.
const MAX_RUNS: usize = 32;
/// Staging waits much sooner, so that it never makes a commit wait.
const MAX_RUNS_FOR_STAGING: usize = 10;
/// Even a small buffer may overrun by a few of the largest commits while its flush lacks room.
const MAX_OVERRUN_BYTES: u64 = 32 << 20;
const TINY_COMMIT_BYTES: u64 = 4 << 10;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// Commits are flushed once the log has this much. Two such buffers can be in memory, and views
    /// can hold one more. All other sizes follow from this one.
    pub buffer_bytes: u64,
    /// Memory for the blocks that were read last.
    pub cache_bytes: u64,
}

impl Options {
    pub(crate) fn table_bytes(&self) -> u64 {
        self.buffer_bytes / 2
    }

    pub(crate) fn section_bytes(&self) -> usize {
        (self.buffer_bytes / 64) as usize
    }

    pub(crate) fn block_bytes(&self) -> usize {
        (self.section_bytes() / 2).min(4 << 10)
    }

    /// A table of this size in the buffer is taken for part of a bulk write.
    pub(crate) fn bulk_bytes(&self) -> u64 {
        self.buffer_bytes / 256
    }

    /// How far the log is filled with zeros ahead of small commits.
    pub(crate) fn fill_bytes(&self) -> usize {
        (self.buffer_bytes / 32) as usize
    }

    /// The free space that a flush and a merge need together.
    pub fn working_bytes(&self) -> u64 {
        2 * self.buffer_bytes + 2 * self.table_bytes()
    }
}

/// The store starts no threads. Either give it [`Workers`](crate::Workers), or call [`Self::tidy`].
///
/// Its locks are taken in the order of its fields.
pub struct Store {
    log: Mutex<LogWriter>,
    flushing: Mutex<()>,
    /// Held for a merge within the buffer.
    sorting: Mutex<()>,
    merger: Mutex<Merger>,
    /// Held from reading the manifest until its successor is on disk and published.
    rewriting: Mutex<()>,
    state: Mutex<State>,
    retired: Retired,
    pub(crate) wakeup: Wakeup,
    pub(crate) sorter_wakeup: Wakeup,
    /// Whether a thread merges the buffer's tables, so that commits do that only when it is crowded.
    pub(crate) has_sorter: AtomicBool,
    commit_count: CommitCount,
    detours: Arc<Detours>,
    /// After a failed write it is unknown what is on disk, so nothing more is written or deleted.
    failure: OnceLock<(io::ErrorKind, String)>,
    shared: Arc<Shared>,
    options: Options,
}

struct State {
    manifest: Manifest,
    /// The commits of earlier logs, until they are flushed.
    frozen: Option<Frozen>,
    /// The commits of the current log.
    buffer: Buffer,
    /// The three above, together.
    view: View,
    /// Whether a buffer has filled since the last tick, and in the period before that.
    has_filled: [bool; 2],
    is_short_of_space: bool,
    has_merges_due: bool,
}

#[derive(Clone)]
struct Frozen {
    layer: Arc<Layer>,
    filter: Option<Arc<BufferFilter>>,
    last_commit: u64,
}

impl Store {
    /// Writes an empty store into `directory`, in place of whatever that holds.
    pub fn create(directory: &dyn Directory) -> io::Result<()> {
        for name in directory.names()? {
            directory.remove(&name)?;
        }
        LogWriter::create(directory, 1)?;
        Manifest::default().store(directory)
    }

    /// Whether [`Self::create`] has finished in `directory`, whatever has happened to the files since.
    pub fn exists(directory: &dyn Directory) -> io::Result<bool> {
        let names = directory.names()?;
        let is_from_creation =
            |name: &String| *name == Numbered::Log.name(1) || name == manifest::DRAFT;
        Ok(!names.iter().all(is_from_creation))
    }

    /// Opens a store, also after a crash. If it is [damaged](crate::is_damage), no file is changed.
    pub fn open(directory: Arc<dyn Directory>, options: Options) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(directory.clone(), options.cache_bytes));
        let found = recovery::find(&shared, &options)?;
        found.delete_leftovers(&*directory)?;
        let Found { manifest, buffer, last_commit } = found;
        // Each start has a new log, so no commit is ever written behind a torn one.
        let log = LogWriter::create(&*directory, last_commit + 1)?;
        let commit_count = CommitCount::create(&*directory, last_commit)?;
        directory.sync()?;

        let detours = Arc::<Detours>::default();
        let state = State {
            view: View::new(
                [(manifest.layer.clone(), None), (buffer.layer.clone(), None)].into(),
                detours.clone(),
            ),
            frozen: (last_commit > manifest.last_commit).then_some(Frozen {
                layer: buffer.layer,
                filter: None,
                last_commit,
            }),
            manifest,
            buffer: Buffer::default(),
            has_filled: [false; 2],
            is_short_of_space: false,
            has_merges_due: true,
        };
        Ok(Self {
            log: Mutex::new(log),
            flushing: Mutex::default(),
            sorting: Mutex::default(),
            merger: Mutex::default(),
            rewriting: Mutex::default(),
            state: Mutex::new(state),
            retired: Retired::default(),
            wakeup: Wakeup::default(),
            sorter_wakeup: Wakeup::default(),
            has_sorter: false.into(),
            commit_count,
            detours,
            failure: OnceLock::new(),
            shared,
            options,
        })
    }

    /// Reads a store that is not open, and changes none of its files.
    pub fn read_only(directory: Arc<dyn Directory>, options: Options) -> io::Result<View> {
        let Found { manifest, buffer, .. } =
            recovery::find(&Arc::new(Shared::new(directory, options.cache_bytes)), &options)?;
        Ok(View::new([(manifest.layer, None), (buffer.layer, None)].into(), Arc::default()))
    }

    /// What flushes have yet to write.
    pub fn unflushed_bytes(&self) -> u64 {
        let state = self.state.lock();
        let layers = state.frozen.iter().map(|frozen| &frozen.layer).chain([&state.buffer.layer]);
        let runs = layers.flat_map(|layer| layer.iter()).flat_map(|stack| &stack.0);
        runs.filter_map(Run::memory_table).map(|table| table.size).sum()
    }

    /// Never waits for the disk.
    pub fn view(&self) -> View {
        self.state.lock().view.clone()
    }

    /// `view` as it would be after `batch`, which stays in memory and is never committed.
    pub fn overlay(&self, view: &View, batch: &Batch) -> io::Result<View> {
        let mut layer = Layer::default();
        for (space, run) in self.sort(batch, None)?.0 {
            layer[space].0.push(run);
        }
        Ok(view.under(layer))
    }

    /// Applies all of `batch` or none, and returns once it would survive a power cut. After an error
    /// it is unknown which, and the store takes no more commits.
    pub fn commit(&self, mut batch: Batch) -> io::Result<()> {
        let mut commit = std::mem::take(&mut batch.staged);
        let hashes = BufferFilter::hashes_of(&commit, &batch)?;
        commit.0.extend(self.sort(&batch, None)?.0);
        let mut log = self.log.lock();
        self.check()?;

        let start = log.size;
        self.or_fail(log.append(&recovery::encode_commit(&commit), self.options.fill_bytes()))?;
        // Waking the sorter can hold this commit's answer up for longer than a few tiny tables cost readers.
        let sorter_period = if log.size - start < TINY_COMMIT_BYTES { 3 * FAN_IN } else { FAN_IN };
        self.or_fail(self.commit_count.write(log.next_commit - 1))?;
        let filter = hashes.and_then(|hashes| self.filter_with(&hashes));
        let (mut is_full, mut is_crowded) = (false, false);
        self.publish(|state| {
            state.buffer.add(commit);
            state.buffer.filter = filter;
            is_full = log.size >= self.options.buffer_bytes
                || state.buffer.file_runs >= Buffer::MAX_FILE_RUNS;
            is_crowded = state.buffer.is_crowded(&self.options);
            state.has_filled[0] |= is_full;
        });
        if is_crowded || !self.has_sorter.load(Relaxed) {
            self.or_fail(self.sort_buffer())?;
        } else if log.next_commit.is_multiple_of(sorter_period as u64) {
            self.sorter_wakeup.notify();
        }
        if is_full {
            let frozen = self.freeze(&mut log);
            // A flush may lack room for a while, but the buffer must not grow for ever. This commit is
            // durable, so a failure is left for the next one to report.
            if log.size >= 2 * self.options.buffer_bytes + MAX_OVERRUN_BYTES {
                let _ = self.or_fail(frozen);
            }
        }
        Ok(())
    }

    /// Does the slow part of committing a large batch, without holding up other commits.
    pub fn stage(&self, mut batch: Batch) -> io::Result<Staged> {
        let size: usize = (0..SPACES).map(|space| batch.size(space)).sum();
        let mut staged = std::mem::take(&mut batch.staged);
        if size as u64 <= self.options.buffer_bytes / 8 {
            staged.0.extend(self.sort(&batch, None)?.0);
            return Ok(staged);
        }
        self.catch_up_on_merges(MAX_RUNS_FOR_STAGING);
        // A batch that removes more than it adds is how a full disk gets room again.
        let replaced: u64 = (0..SPACES)
            .flat_map(|space| batch.entries(space))
            .map(|entry| u64::from(entry.replaced))
            .sum();
        let floor_bytes =
            if replaced >= size as u64 { self.floor_bytes() } else { self.options.working_bytes() };
        staged.0.extend(self.sort(&batch, Some(floor_bytes))?.0);
        self.shared.directory.sync()?;
        Ok(staged)
    }

    /// Fails once a write has failed, also one in the background.
    pub fn check(&self) -> io::Result<()> {
        match self.failure.get() {
            Some((kind, message)) => Err(io::Error::new(*kind, message.clone())),
            None => Ok(()),
        }
    }

    /// The first damage that a read has met, unless a scrub has since found all files whole. All other
    /// reads are still right.
    pub fn damage(&self) -> Option<String> {
        self.shared.damage()
    }

    /// While space is short, merges tolerate less garbage, and so write more.
    pub fn set_short_of_space(&self, is_short: bool) {
        self.state.lock().is_short_of_space = is_short;
    }

    /// Whether merges may soon free some space. They do not if the last one has failed.
    pub fn has_merges_due(&self) -> bool {
        self.state.lock().has_merges_due
    }

    /// Begins a check of all files. It first writes the log and the manifest anew, from memory.
    pub fn scrub(&self) -> io::Result<Scrub> {
        let mut log = self.log.lock();
        if log.size == 0 {
            *log = self.or_fail(LogWriter::create(&*self.shared.directory, log.next_commit))?;
        }
        self.freeze(&mut log)?;
        drop(log);
        self.flush()?;
        self.rewrite_manifest(|_| {})?;
        Ok(Scrub::new(&self.shared, &self.state.lock().manifest.layer))
    }

    /// Tells the store that some seconds have passed. If it was not busy, it makes use of the quiet.
    pub fn tick(&self) -> io::Result<()> {
        self.shared.sweep_cache();
        let mut log = self.log.lock();
        let (was_busy, replaced) = {
            let mut state = self.state.lock();
            state.has_filled = [false, state.has_filled[0]];
            (state.has_filled[1], state.buffer.replaced)
        };
        if !was_busy && log.size + replaced >= self.options.section_bytes() as u64 {
            self.freeze(&mut log)?;
        }
        Ok(())
    }

    /// Does all the background work that is due.
    pub fn tidy(&self) -> io::Result<()> {
        self.flush()?;
        while self.merge()? {}
        self.release();
        Ok(())
    }

    pub(crate) fn sync_commit_count(&self) -> io::Result<()> {
        self.or_fail(self.commit_count.sync())
    }

    /// Does all the merges that are due within the buffer.
    pub(crate) fn sort_buffer(&self) -> io::Result<()> {
        let _sorting = self.sorting.lock();
        for space in 0..SPACES {
            loop {
                let layer = self.state.lock().buffer.layer.clone();
                let Some(merge) = BufferMerge::run(&layer, space, &self.shared, &self.options)?
                else {
                    break;
                };
                drop(layer);
                let mut is_applied = false;
                self.publish(|state| is_applied = state.buffer.apply(&merge));
                // A buffer that was frozen meanwhile still needs the inputs in memory, since a spill is not synced.
                if is_applied && self.retired.add(merge.into_inputs(), &self.options) {
                    self.wakeup.notify();
                }
            }
        }
        Ok(())
    }

    /// Writes the frozen buffer to tables, if there is one.
    pub(crate) fn flush(&self) -> io::Result<()> {
        let _flushing = self.flushing.lock();
        self.check()?;
        let Some(frozen) = self.state.lock().frozen.clone() else { return Ok(()) };
        self.catch_up_on_merges(MAX_RUNS);
        let flushed = match flush::write(&frozen.layer, &self.stored(), &self.shared, &self.options)
        {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                self.shared.delete_released(|| self.check().is_ok());
                return Err(error);
            }
            written => self.or_fail(written)?,
        };
        self.rewrite_manifest(|manifest| {
            manifest.layer = flush::pile(&manifest.layer, flushed);
            manifest.last_commit = frozen.last_commit;
        })?;
        self.state.lock().has_merges_due = true;
        let tables = frozen.layer.iter().flat_map(|stack| &stack.0).filter_map(Run::memory_table);
        let tables = tables.cloned().collect();
        let last_commit = frozen.last_commit;
        drop(frozen);
        self.retired.add(tables, &self.options);
        // The next start deletes a log that stays.
        let _ = log::delete_up_to(&*self.shared.directory, last_commit);
        self.wakeup.notify();
        Ok(())
    }

    /// Does one bounded merge, and tells whether one was due.
    pub(crate) fn merge(&self) -> io::Result<bool> {
        let detours = Merger::take_detours(&self.detours, &self.options);
        if detours.iter().any(Option::is_some) {
            // The removals may still be in the buffer.
            self.freeze(&mut self.log.lock())?;
            self.flush()?;
        }
        let mut merger = self.merger.lock();
        merger.add_detours(detours);
        self.merge_with(&mut merger)
    }

    /// Frees the memory and the files that only views have held.
    pub(crate) fn release(&self) {
        self.retired.spill(&self.options);
        self.shared.delete_released(|| self.check().is_ok());
    }

    pub(crate) fn pressure(&self) -> Pressure {
        if self.shared.directory.free_bytes() < self.floor_bytes() + self.options.working_bytes() {
            return Pressure::OutOfSpace;
        }
        let state = self.state.lock();
        Pressure::of(state.has_filled.contains(&true), state.is_short_of_space)
    }

    /// How many lookups have missed the cache so far.
    pub(crate) fn file_lookups(&self) -> u64 {
        self.shared.offers()
    }

    fn merge_with(&self, merger: &mut Merger) -> io::Result<bool> {
        self.check()?;
        let (stored, pressure) = (self.stored(), self.pressure());
        let step =
            merger.step(stored.clone(), pressure, self.floor_bytes(), &self.shared, &self.options);
        let outcome = match step {
            Ok(Some(merged)) => {
                self.rewrite_manifest(|manifest| manifest.layer = merged.apply(&manifest.layer))?;
                merger.note_replaced(&stored, &self.stored());
                Ok(true)
            }
            Ok(None) => Ok(false),
            Err(error) => Err(error),
        };
        self.state.lock().has_merges_due = matches!(outcome, Ok(true)) || merger.waits_for_views;
        drop(stored);
        self.shared.delete_released(|| self.check().is_ok());
        outcome
    }

    /// The free space that merges leave to the log and to flushes.
    fn floor_bytes(&self) -> u64 {
        self.unflushed_bytes() + self.options.buffer_bytes / 4
    }

    /// Merges while reads would have too many runs to search. If merges fail, writes go on anyway.
    fn catch_up_on_merges(&self, max_runs: usize) {
        while self.stored().iter().any(|stack| stack.0.len() > max_runs)
            && matches!(self.merge_with(&mut self.merger.lock()), Ok(true))
        {}
    }

    /// Starts a new log and a new buffer. If the last buffer is not flushed yet, this waits for that.
    fn freeze(&self, log: &mut LogWriter) -> io::Result<()> {
        if log.size == 0 {
            return Ok(());
        }
        self.flush()?;
        let next = self.or_fail(LogWriter::create(&*self.shared.directory, log.next_commit))?;
        let last_commit = std::mem::replace(log, next).next_commit - 1;
        self.publish(|state| {
            let Buffer { layer, filter, .. } = std::mem::take(&mut state.buffer);
            state.frozen = Some(Frozen { layer, filter, last_commit });
        });
        self.wakeup.notify();
        Ok(())
    }

    fn rewrite_manifest(&self, change: impl FnOnce(&mut Manifest)) -> io::Result<()> {
        let _rewriting = self.rewriting.lock();
        self.check()?;
        let mut manifest = self.state.lock().manifest.clone();
        change(&mut manifest);
        self.or_fail(manifest.store(&*self.shared.directory))?;
        self.publish(|state| {
            state.frozen.take_if(|frozen| frozen.last_commit <= manifest.last_commit);
            state.manifest = manifest;
        });
        Ok(())
    }

    /// The batch's own changes, as one run for each space that has any. With a floor of free space they
    /// go to files, and otherwise to memory.
    fn sort(&self, batch: &Batch, floor_bytes: Option<u64>) -> io::Result<Staged> {
        let mut runs = Vec::new();
        for space in 0..SPACES {
            let tables = if let Some(floor_bytes) = floor_bytes {
                let mut writer = flush::RunWriter::new(
                    &self.stored()[space],
                    &self.shared,
                    &self.options,
                    floor_bytes,
                );
                batch.sorted(space).try_for_each(|entry| writer.push(entry))?;
                writer.finish()?
            } else {
                let medium = Medium::memory_for(batch.size(space));
                let mut writer = TableWriter::new(&self.shared, &self.options, medium);
                batch.sorted(space).try_for_each(|entry| writer.push(entry))?;
                writer.finish()?
            };
            if !tables.is_empty() {
                runs.push((space, Run::of(tables)));
            }
        }
        Ok(Staged(runs))
    }

    /// The buffer's filter, with these keys added. The caller must hold the log.
    fn filter_with(&self, hashes: &[KeyHash]) -> Option<Arc<BufferFilter>> {
        let Buffer { layer, filter, .. } = self.state.lock().buffer.clone();
        let is_empty = layer.iter().all(|stack| stack.0.is_empty());
        let filter =
            filter.or_else(|| is_empty.then(|| BufferFilter::new(&self.options).into()))?;
        hashes.iter().for_each(|&hash| filter.insert(hash));
        Some(filter)
    }

    fn stored(&self) -> Arc<Layer> {
        self.state.lock().manifest.layer.clone()
    }

    fn publish(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let frozen = state.frozen.clone().map(|frozen| (frozen.layer, frozen.filter));
        let buffer = (state.buffer.layer.clone(), state.buffer.filter.clone());
        let layers =
            [(state.manifest.layer.clone(), None)].into_iter().chain(frozen).chain([buffer]);
        let view = View::new(layers.collect(), self.detours.clone());
        let last = std::mem::replace(&mut state.view, view);
        // Freeing the last view's tables must not hold up readers.
        drop(state);
        drop(last);
    }

    fn or_fail<T>(&self, outcome: io::Result<T>) -> io::Result<T> {
        if let Err(error) = &outcome {
            self.failure.get_or_init(|| (error.kind(), error.to_string()));
        }
        outcome
    }
}
