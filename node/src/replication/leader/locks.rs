//! A keeper's locks on keys and tables, which last for one term.
//!
//! Locks are granted in the order in which they were asked for, so nobody starves. Whoever waits for one
//! holds only locks that come earlier in [`lock_order`], so nobody deadlocks. A lock on a key includes
//! a share of the lock on its table.

use std::{
    collections::{BTreeMap, btree_map},
    sync::Arc,
    time::Duration,
};

use kruh_proto::{RecordKey, TableName};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// However patient its client is, a request that waits for locks keeps its earlier ones no longer than this.
pub(crate) const MAX_LOCK_WAIT: Duration = Duration::from_secs(30);

/// An exclusive lock takes all of its semaphore's permits, and a share takes one.
const ALL_PERMITS: u32 = 1 << 28;

/// By table, then by position. So one table's keys in one shard follow each other, however shards split.
pub(crate) fn lock_order(key: &RecordKey) -> impl Ord + use<> {
    (key.table_start(), key.position().top(), key.clone())
}

/// The locks that are held or waited for, by their key or by the start of their table's keys.
#[derive(Clone, Default)]
pub(crate) struct Locks(Arc<Mutex<BTreeMap<RecordKey, Lock>>>);

struct Lock {
    semaphore: Arc<Semaphore>,
    claims: usize,
}

/// The locks of one holder. Dropping the guard releases them.
pub(crate) struct LockGuard {
    locks: Locks,
    held: BTreeMap<RecordKey, (OwnedSemaphorePermit, Claim)>,
}

/// Keeps a lock in the map while it is held or waited for.
struct Claim {
    locks: Locks,
    name: RecordKey,
}

impl Locks {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Whether a write to `key` may be stamped at once.
    pub fn is_free(&self, key: &RecordKey) -> bool {
        let locks = self.0.lock();
        if locks.is_empty() {
            return true;
        }
        let table = key.table_start().and_then(|table| locks.get(&table));
        !locks.contains_key(key) && !table.is_some_and(Lock::is_wanted_whole)
    }

    pub fn guard(&self) -> LockGuard {
        LockGuard { locks: self.clone(), held: BTreeMap::new() }
    }

    fn claim(&self, name: &RecordKey) -> (Arc<Semaphore>, Claim) {
        let mut locks = self.0.lock();
        let new = || Lock { semaphore: Semaphore::new(ALL_PERMITS as usize).into(), claims: 0 };
        let lock = locks.entry(name.clone()).or_insert_with(new);
        lock.claims += 1;
        (lock.semaphore.clone(), Claim { locks: self.clone(), name: name.clone() })
    }
}

impl Lock {
    /// A waiter gathers the free permits, so this also holds while an exclusive claim waits.
    fn is_wanted_whole(&self) -> bool {
        self.semaphore.available_permits() == 0
    }
}

impl LockGuard {
    pub async fn lock_keys<'a>(&mut self, keys: impl Iterator<Item = &'a RecordKey>) {
        for (name, permits) in needed_for(keys) {
            self.take(name, permits).await;
        }
    }

    /// Tells whether all were free. Otherwise some may be held.
    pub fn try_lock_keys<'a>(&mut self, keys: impl Iterator<Item = &'a RecordKey>) -> bool {
        needed_for(keys).into_iter().all(|(name, permits)| self.try_take(name, permits))
    }

    /// The guard must hold no key of the table yet.
    pub async fn lock_table(&mut self, table: &TableName) {
        self.take(RecordKey::start_of(table), ALL_PERMITS).await;
    }

    pub fn try_lock_table(&mut self, table: &TableName) -> bool {
        self.try_take(RecordKey::start_of(table), ALL_PERMITS)
    }

    /// Whether someone waits for one of these locks.
    pub fn is_contended(&self) -> bool {
        let locks = self.locks.0.lock();
        let is_wanted = |lock: &Lock| lock.claims > 1 && lock.is_wanted_whole();
        self.held.keys().filter_map(|name| locks.get(name)).any(is_wanted)
    }

    async fn take(&mut self, name: RecordKey, permits: u32) {
        if !self.held.contains_key(&name) {
            let (semaphore, claim) = self.locks.claim(&name);
            let permit = semaphore.acquire_many_owned(permits).await;
            self.held.insert(name, (permit.expect("a lock is never closed"), claim));
        }
    }

    fn try_take(&mut self, name: RecordKey, permits: u32) -> bool {
        if !self.held.contains_key(&name) {
            let (semaphore, claim) = self.locks.claim(&name);
            let Ok(permit) = semaphore.try_acquire_many_owned(permits) else { return false };
            self.held.insert(name, (permit, claim));
        }
        true
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let btree_map::Entry::Occupied(mut lock) = self.locks.0.lock().entry(self.name.clone()) {
            lock.get_mut().claims -= 1;
            if lock.get().claims == 0 {
                lock.remove();
            }
        }
    }
}

/// The locks to take for `keys`, in order, each with its permits.
fn needed_for<'a>(keys: impl Iterator<Item = &'a RecordKey>) -> Vec<(RecordKey, u32)> {
    let mut keys: Vec<_> = keys.collect();
    keys.sort_by_cached_key(|key| lock_order(key));
    let mut needed = Vec::new();
    for key in keys {
        needed.extend(key.table_start().map(|table| (table, 1)));
        needed.push((key.clone(), ALL_PERMITS));
    }
    needed
}

#[test]
fn a_table_lock_waits_for_its_keys_and_lets_nobody_pass() {
    use futures::FutureExt;
    use kruh_proto::Key;

    let table: TableName = "t".parse().unwrap();
    let key = |name: &[u8]| RecordKey::new(&table, &Key::new(name).unwrap());
    let elsewhere = RecordKey::new(&"u".parse().unwrap(), &Key::new(b"a").unwrap());
    let locks = Locks::default();
    let mut first = locks.guard();
    assert!(first.try_lock_keys([key(b"a")].iter()));
    assert!(!locks.is_free(&key(b"a")) && locks.is_free(&key(b"b")) && !first.is_contended());

    let mut whole = locks.guard();
    let mut waiting = whole.lock_table(&table).boxed();
    assert!((&mut waiting).now_or_never().is_none());
    assert!(first.is_contended() && !locks.is_free(&key(b"b")) && locks.is_free(&elsewhere));
    assert!(!locks.guard().try_lock_keys([key(b"b")].iter()));
    assert!(first.try_lock_keys([key(b"b")].iter()));

    drop(first);
    assert!(waiting.now_or_never().is_some());
    assert!(whole.try_lock_keys([key(b"a")].iter()));
    drop(whole);
    assert!(locks.0.lock().is_empty());
}
