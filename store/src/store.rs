//! Opening a store, committing to it, and taking views of it.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use crate::{
    Batch, Directory, SPACES, Scrub, Staged, View,
    files::Numbered,
    log::{LogWriter, Witness},
    maintenance::{Buffer, Merger, Pressure, Retired, Wakeup, flush},
    manifest::{self, Manifest},
    read::Detours,
    recovery::{self, Found},
    table::{Medium, Pool, TableWriter},
    tree::{Layer, Run},
};

/// With more runs than this in a space, flushes wait for merges, and so do commits in the end.
const MAX_RUNS: usize = 24;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// Commits are flushed once the log has this much. Two such buffers can be in memory, and views
    /// can hold as much as a third. All other sizes follow from this one.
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
        (self.section_bytes() / 4).min(4 << 10)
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
    merger: Mutex<Merger>,
    /// Held from reading the manifest until its successor is on disk and published.
    rewriting: Mutex<()>,
    state: Mutex<State>,
    retired: Retired,
    pub(crate) wakeup: Wakeup,
    witness: Witness,
    detours: Arc<Detours>,
    /// After a failed write it is unknown what is on disk, so nothing more is written or deleted.
    failure: OnceLock<(io::ErrorKind, String)>,
    pool: Arc<Pool>,
    options: Options,
}

struct State {
    manifest: Manifest,
    /// The commits of the previous log, until they are flushed.
    frozen: Option<Frozen>,
    /// The commits of the current log.
    buffer: Buffer,
    /// The three above, together.
    view: View,
    /// Whether a buffer has filled since the last pause, and in the period before that.
    has_filled: [bool; 2],
    is_short_of_space: bool,
}

#[derive(Clone)]
struct Frozen {
    layer: Arc<Layer>,
    first_commit: u64,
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
        let pool = Arc::new(Pool::new(directory.clone(), options.cache_bytes));
        let Found { mut manifest, commits } = recovery::find(&pool)?;

        // The logs are flushed at once, so no commit is ever written behind a torn one.
        manifest.last_commit += commits.len() as u64;
        let mut buffer = Buffer::default();
        for commit in commits {
            buffer.add(commit, &pool, &options)?;
        }
        let log = LogWriter::create(&*directory, manifest.last_commit + 1)?;
        let flushed = flush::write(&buffer.layer, &manifest.layer, &pool, &options)?;
        manifest.layer = flush::pile(&manifest.layer, flushed);
        manifest.store(&*directory)?;
        let witness = Witness::create(&*directory, manifest.last_commit)?;
        directory.sync()?;
        delete_leftovers(&*directory, &manifest)?;

        let detours = Arc::<Detours>::default();
        let state = State {
            view: View::new([manifest.layer.clone()].into(), detours.clone()),
            manifest,
            frozen: None,
            buffer: Buffer::default(),
            has_filled: [false; 2],
            is_short_of_space: false,
        };
        Ok(Self {
            log: Mutex::new(log),
            flushing: Mutex::default(),
            merger: Mutex::default(),
            rewriting: Mutex::default(),
            state: Mutex::new(state),
            retired: Retired::default(),
            wakeup: Wakeup::default(),
            witness,
            detours,
            failure: OnceLock::new(),
            pool,
            options,
        })
    }

    /// Never waits for the disk.
    pub fn view(&self) -> View {
        self.state.lock().view.clone()
    }

    /// Applies all of `batch` or none, and returns once it would survive a power cut. After an error
    /// it is unknown which, and the store takes no more commits.
    pub fn commit(&self, mut batch: Batch) -> io::Result<()> {
        let mut commit = std::mem::take(&mut batch.staged);
        commit.0.extend(self.sort(&batch, false)?.0);
        let mut log = self.log.lock();
        self.check()?;
        let mut buffer = self.state.lock().buffer.clone();
        let size =
            commit.0.iter().filter_map(|(_, run)| run.memory_table()).map(|table| table.size + 16);
        self.or_fail(log.append(size.sum::<u64>() as usize, |payload| {
            recovery::encode_commit(&commit, payload)
        }))?;
        self.or_fail(self.witness.write(log.next_commit - 1))?;
        let merged_away = self.or_fail(buffer.add(commit, &self.pool, &self.options))?;
        let is_full =
            log.size >= self.options.buffer_bytes || buffer.file_runs >= Buffer::MAX_FILE_RUNS;
        self.publish(|state| {
            state.buffer = buffer;
            state.has_filled[0] |= is_full;
        });
        if self.retired.add(merged_away, &self.options) {
            self.wakeup.notify();
        }
        if is_full {
            // The commit is durable, so a failure here is left for the next one to report.
            let _ = self.freeze(&mut log);
        }
        Ok(())
    }

    /// Does the slow part of committing a large batch, without holding up other commits.
    pub fn stage(&self, mut batch: Batch) -> io::Result<Staged> {
        let size: usize = (0..SPACES).map(|space| batch.size(space)).sum();
        let is_large = size as u64 > self.options.buffer_bytes / 8;
        let mut staged = std::mem::take(&mut batch.staged);
        if is_large {
            self.catch_up_on_merges();
        }
        staged.0.extend(self.sort(&batch, is_large)?.0);
        if is_large {
            self.pool.directory.sync()?;
        }
        Ok(staged)
    }

    /// Fails once a write has failed, also one in the background.
    pub fn check(&self) -> io::Result<()> {
        match self.failure.get() {
            Some((kind, message)) => Err(io::Error::new(*kind, message.clone())),
            None => Ok(()),
        }
    }

    /// The first damage that a read has met. All other reads are still right.
    pub fn damage(&self) -> Option<&str> {
        self.pool.damage()
    }

    /// While space is short, merges tolerate less garbage, and so write more.
    pub fn set_short_of_space(&self, is_short: bool) {
        self.state.lock().is_short_of_space = is_short;
    }

    /// Begins a check of all files. It first writes the log and the manifest anew, from memory.
    pub fn scrub(&self) -> io::Result<Scrub> {
        self.freeze(&mut self.log.lock())?;
        self.flush()?;
        self.rewrite_manifest(|_| {})?;
        Ok(Scrub::new(&self.state.lock().manifest.layer))
    }

    /// Tells the store that some seconds have passed. If it was not busy, it makes use of the quiet.
    pub fn pause(&self) -> io::Result<()> {
        self.pool.sweep_cache();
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

    pub(crate) fn sync_witness(&self) -> io::Result<()> {
        self.or_fail(self.witness.sync())
    }

    /// Writes the frozen buffer to tables, if there is one.
    pub(crate) fn flush(&self) -> io::Result<()> {
        let _flushing = self.flushing.lock();
        self.check()?;
        let Some(frozen) = self.state.lock().frozen.clone() else { return Ok(()) };
        self.catch_up_on_merges();
        let stored = self.stored();
        let flushed =
            self.or_fail(flush::write(&frozen.layer, &stored, &self.pool, &self.options))?;
        self.rewrite_manifest(|manifest| {
            manifest.layer = flush::pile(&manifest.layer, flushed);
            manifest.last_commit = frozen.last_commit;
        })?;
        let tables = frozen.layer.iter().flat_map(|stack| &stack.0).filter_map(Run::memory_table);
        let tables = tables.cloned().collect();
        let log = Numbered::Log.name(frozen.first_commit);
        drop(frozen);
        self.retired.add(tables, &self.options);
        // The next start deletes a log that stays.
        let _ = self.pool.directory.remove(&log);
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
        self.pool.delete_released(|| self.check().is_ok());
    }

    fn merge_with(&self, merger: &mut Merger) -> io::Result<bool> {
        self.check()?;
        let (stored, pressure) = {
            let state = self.state.lock();
            (
                state.manifest.layer.clone(),
                Pressure::of(state.has_filled.contains(&true), state.is_short_of_space),
            )
        };
        let Some(merged) = merger.step(stored, pressure, &self.pool, &self.options)? else {
            return Ok(false);
        };
        self.rewrite_manifest(|manifest| manifest.layer = merged.apply(&manifest.layer))?;
        self.pool.delete_released(|| self.check().is_ok());
        Ok(true)
    }

    /// Merges while reads would have too many runs to search. If merges fail, writes go on anyway.
    fn catch_up_on_merges(&self) {
        while self.stored().iter().any(|stack| stack.0.len() > MAX_RUNS)
            && matches!(self.merge_with(&mut self.merger.lock()), Ok(true))
        {}
    }

    /// Starts a new log and a new buffer. If the last buffer is not flushed yet, this waits for that.
    fn freeze(&self, log: &mut LogWriter) -> io::Result<()> {
        if log.size == 0 {
            return Ok(());
        }
        self.flush()?;
        let next = self.or_fail(LogWriter::create(&*self.pool.directory, log.next_commit))?;
        let LogWriter { first_commit, next_commit, .. } = std::mem::replace(log, next);
        self.publish(|state| {
            let layer = std::mem::take(&mut state.buffer).layer;
            state.frozen = Some(Frozen { layer, first_commit, last_commit: next_commit - 1 });
        });
        self.wakeup.notify();
        Ok(())
    }

    fn rewrite_manifest(&self, change: impl FnOnce(&mut Manifest)) -> io::Result<()> {
        let _rewriting = self.rewriting.lock();
        self.check()?;
        let mut manifest = self.state.lock().manifest.clone();
        change(&mut manifest);
        self.or_fail(manifest.store(&*self.pool.directory))?;
        self.publish(|state| {
            state.frozen.take_if(|frozen| frozen.last_commit <= manifest.last_commit);
            state.manifest = manifest;
        });
        Ok(())
    }

    /// The batch's own changes, as one run for each space that has any.
    fn sort(&self, batch: &Batch, is_for_files: bool) -> io::Result<Staged> {
        let mut runs = Vec::new();
        for space in 0..SPACES {
            let tables = if is_for_files {
                let mut writer =
                    flush::RunWriter::new(&self.stored()[space], &self.pool, &self.options);
                batch.entries(space).try_for_each(|entry| writer.push(entry))?;
                writer.finish()?
            } else {
                let medium = Medium::memory_for(batch.size(space));
                let mut writer = TableWriter::new(&self.pool, &self.options, medium);
                batch.entries(space).try_for_each(|entry| writer.push(entry))?;
                writer.finish()?
            };
            if !tables.is_empty() {
                runs.push((space, Run::of(tables)));
            }
        }
        Ok(Staged(runs))
    }

    fn stored(&self) -> Arc<Layer> {
        self.state.lock().manifest.layer.clone()
    }

    fn publish(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let frozen = state.frozen.as_ref().map(|frozen| &frozen.layer);
        let layers = [Some(&state.manifest.layer), frozen, Some(&state.buffer.layer)];
        let view = View::new(layers.into_iter().flatten().cloned().collect(), self.detours.clone());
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

/// Deletes the logs that are flushed, and the tables that only a view or an unfinished write had.
fn delete_leftovers(directory: &dyn Directory, manifest: &Manifest) -> io::Result<()> {
    let names = directory.names()?;
    let slices = manifest.layer.iter().flat_map(|stack| stack.slices());
    let listed: BTreeSet<_> = slices.map(|slice| slice.table.id).collect();
    for table in Numbered::Table.among(&names).into_iter().filter(|table| !listed.contains(table)) {
        directory.remove(&Numbered::Table.name(table))?;
    }
    for log in Numbered::Log.among(&names).into_iter().filter(|&log| log <= manifest.last_commit) {
        directory.remove(&Numbered::Log.name(log))?;
    }
    Ok(())
}
