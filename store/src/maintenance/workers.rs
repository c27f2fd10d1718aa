//! The threads that look after a store: one sorts its buffer, one flushes, and one merges.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use crate::Store;

/// How often the workers look for what nobody tells them of, such as a view that was dropped.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The same while a merge waits for views to be dropped, since removals may be waiting for that merge.
const EAGER_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A store that fills no buffer for this long counts as quiet.
const TICK_INTERVAL: Duration = Duration::from_secs(10);
/// After a merge has failed, as for lack of room, the next waits this long.
const MERGE_RETRY: Duration = Duration::from_secs(2);

/// Dropping this stops the threads, and waits for the flush or merge that is under way.
pub struct Workers {
    store: Arc<Store>,
    is_stopped: Arc<AtomicBool>,
    merge_failure: Arc<Mutex<Option<String>>>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn start(store: Arc<Store>) -> io::Result<Self> {
        let mut workers = Self {
            store,
            is_stopped: Arc::default(),
            merge_failure: Arc::default(),
            threads: Vec::new(),
        };

        // A flush that lacks room is tried again. Any other failure ends the store, as `Store::check` tells.
        let mut synced_at = Instant::now();
        let mut ticked_at = Instant::now();
        workers.spawn(
            "flushes",
            |store| &store.wakeup,
            move |store| {
                let _ = store.flush();
                store.release();
                if synced_at.elapsed() >= POLL_INTERVAL {
                    synced_at = Instant::now();
                    let _ = store.sync_commit_count();
                }
                if ticked_at.elapsed() >= TICK_INTERVAL {
                    ticked_at = Instant::now();
                    let _ = store.tick();
                }
                false
            },
        )?;

        workers.store.has_sorter.store(true, Relaxed);
        workers.spawn(
            "sorts",
            |store| &store.sorter_wakeup,
            |store| {
                // A commit that meets the same failure reports it.
                let _ = store.sort_buffer();
                false
            },
        )?;
        let mut next_at = Instant::now();
        let failure = workers.merge_failure.clone();
        workers.spawn(
            "merges",
            |store| &store.wakeup,
            move |store| {
                let started = Instant::now();
                if started < next_at {
                    return false;
                }
                let lookups = store.file_lookups();
                let merged = store.merge();
                *failure.lock() = merged.as_ref().err().map(ToString::to_string);
                let pause = match merged {
                    Ok(true) => store
                        .pressure()
                        .rest_after(started.elapsed(), store.file_lookups() - lookups),
                    Ok(false) => Duration::ZERO,
                    Err(_) => MERGE_RETRY,
                };
                next_at = Instant::now() + pause;
                merged.unwrap_or(false)
            },
        )?;
        Ok(workers)
    }

    /// Why the last merge failed, if it did.
    pub fn merge_failure(&self) -> Option<String> {
        self.merge_failure.lock().clone()
    }

    /// `work` tells whether it has more to do at once.
    fn spawn(
        &mut self,
        name: &str,
        wakeup: fn(&Store) -> &Wakeup,
        mut work: impl FnMut(&Store) -> bool + Send + 'static,
    ) -> io::Result<()> {
        let store = self.store.clone();
        let is_stopped = self.is_stopped.clone();
        let run = move || {
            while !is_stopped.load(Relaxed) && store.check().is_ok() {
                let seen = wakeup(&store).count();
                if !work(&store) {
                    let patience =
                        if store.has_merges_due() { EAGER_POLL_INTERVAL } else { POLL_INTERVAL };
                    wakeup(&store).wait_past(seen, patience);
                }
            }
        };
        self.threads.push(thread::Builder::new().name(name.to_owned()).spawn(run)?);
        Ok(())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        self.store.wakeup.notify();
        self.store.sorter_wakeup.notify();
        self.store.has_sorter.store(false, Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// Tells the workers that there may be work.
#[derive(Default)]
pub(crate) struct Wakeup {
    count: Mutex<u64>,
    raised: Condvar,
}

impl Wakeup {
    pub fn notify(&self) {
        *self.count.lock() += 1;
        self.raised.notify_all();
    }

    fn count(&self) -> u64 {
        *self.count.lock()
    }

    fn wait_past(&self, seen: u64, patience: Duration) {
        self.raised.wait_while_for(&mut self.count.lock(), |count| *count == seen, patience);
    }
}
