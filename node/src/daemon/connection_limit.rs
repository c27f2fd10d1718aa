//! Keeps idle connections from using up the file descriptors that the others need.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio_util::sync::CancellationToken;

/// A bounded number of connections. The one that has been idle longest makes room for a new one.
pub struct ConnectionLimit {
    max_connections: usize,
    connections: Mutex<Connections>,
}

impl ConnectionLimit {
    /// The limit is at most a fifth of the file descriptors, which leaves some for peers and the store.
    pub fn new(max_connections: usize) -> Self {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_connections = (max_connections as u64).min(files / 5) as usize;
        Self { max_connections, connections: Mutex::default() }
    }

    pub fn enter(&self) -> Slot<'_> {
        let mut connections = self.connections.lock();
        if connections.by_activity.len() >= self.max_connections
            && let Some((_, idlest)) = connections.by_activity.pop_first()
        {
            idlest.cancel();
        }
        let evicted = CancellationToken::new();
        let active_at = connections.insert(evicted.clone()).into();
        Slot { limit: self, active_at, evicted }
    }
}

#[derive(Default)]
struct Connections {
    /// A logical clock, which moves whenever a connection is active.
    now: u64,
    /// Each connection's signal of eviction, by when it was last active.
    by_activity: BTreeMap<u64, CancellationToken>,
}

impl Connections {
    fn insert(&mut self, evicted: CancellationToken) -> u64 {
        self.now += 1;
        self.by_activity.insert(self.now, evicted);
        self.now
    }
}

/// One connection's share of the limit.
pub struct Slot<'a> {
    limit: &'a ConnectionLimit,
    /// The slot's key in `by_activity`, which changes only under that map's lock.
    active_at: AtomicU64,
    evicted: CancellationToken,
}

impl Slot<'_> {
    pub fn mark_active(&self) {
        let mut connections = self.limit.connections.lock();
        if let Some(evicted) = connections.by_activity.remove(&self.active_at.load(Relaxed)) {
            self.active_at.store(connections.insert(evicted), Relaxed);
        }
    }

    pub async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.evicted.run_until_cancelled(work).await
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.limit.connections.lock().by_activity.remove(self.active_at.get_mut());
    }
}

#[test]
fn the_connection_that_has_been_idle_longest_makes_room() {
    let limit = ConnectionLimit::new(2);
    let first = limit.enter();
    let second = limit.enter();
    first.mark_active();
    let third = limit.enter();
    assert_eq!(
        [&first, &second, &third].map(|slot| slot.evicted.is_cancelled()),
        [false, true, false]
    );
    drop(third);
    let _fourth = limit.enter();
    assert!(!first.evicted.is_cancelled());
}
