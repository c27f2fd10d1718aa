//! Takes all the locks of one attempt, without deadlock and without starving.
//!
//! An attempt waits for locks only in their order, and that costs a round trip for each shard. So an
//! attempt asks all its shards at once, and waits only briefly, for holders that are ending. If some lock
//! is taken, the next attempt first waits for those that were in the way, and in the end for all. With two shards,
//! waiting costs little, so any sign of contention is enough.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::txn::{LockKeys, LockTable, Locked, LockedTable, ProgramResult, TxnId};
use kruh_proto::{Error, Id, Prefix, RecordKey, TableName, limits, txn::reads_too_much};
use parking_lot::Mutex;

use super::{coordinator::Coordinator, plan::Plan, receipt::Answer};
use crate::{platform::Failure, replication::Keeper, sync::unless};

const ATTEMPTS_AT_ONCE: u32 = 3;
/// How often an attempt that waits looks whether a shard that it still needs has gone down.
const DOWN_INTERVAL: Duration = Duration::from_millis(500);

/// What earlier attempts have run into.
pub(super) struct Contention {
    pub attempts: u32,
    /// Whether the keys in the coordinator's own shard were free at first.
    is_home_free: bool,
    /// The places of the programs whose keys were taken.
    places: BTreeSet<usize>,
}

impl Contention {
    pub fn new(plan: &Plan, home: &Keeper) -> Self {
        let is_home_free = plan.programs.iter().all(|program| home.locks.is_free(&program.key));
        Self { attempts: 0, is_home_free, places: BTreeSet::new() }
    }

    pub fn is_first_and_uncontended(&self) -> bool {
        self.attempts == 0 && self.is_home_free
    }
}

/// Why an attempt ends without all its locks.
pub(super) enum Stop {
    Retry,
    Failed(Error),
}

impl From<Failure> for Stop {
    /// A request in doubt is never sent again in the same attempt, or its intent could come back after
    /// the commit.
    fn from(failure: Failure) -> Self {
        if failure.is_in_doubt() { Self::Retry } else { Self::Failed(failure.into()) }
    }
}

pub(super) struct Locking<'a> {
    coordinator: &'a Coordinator,
    plan: &'a Plan,
    txn: TxnId,
    deadline: Duration,
    state: Mutex<State>,
}

struct State {
    /// Wherever a request may have arrived.
    parts: BTreeSet<Prefix>,
    results: BTreeMap<usize, ProgramResult>,
    locked_tables: BTreeSet<TableName>,
    /// The keys under each of the plan's prefixes.
    counts: Vec<u64>,
    read_bytes_left: u64,
}

impl<'a> Locking<'a> {
    pub fn new(
        coordinator: &'a Coordinator,
        plan: &'a Plan,
        txn: TxnId,
        deadline: Duration,
    ) -> Self {
        let state = State {
            parts: BTreeSet::new(),
            results: BTreeMap::new(),
            locked_tables: BTreeSet::new(),
            counts: vec![0; plan.prefixes.len()],
            read_bytes_left: limits::TXN_BYTES as u64,
        };
        Self { coordinator, plan, txn, deadline, state: state.into() }
    }

    /// The parts of the ring in which the attempt may hold something.
    pub fn parts(&self) -> Vec<Prefix> {
        let mut parts = Vec::from_iter(self.state.lock().parts.iter().copied());
        parts.dedup_by(|part, earlier| earlier.covers(*part));
        parts
    }

    fn parts_left(&self) -> Vec<Prefix> {
        let state = self.state.lock();
        if self.plan.prefixes.iter().any(|check| !state.locked_tables.contains(&check.table)) {
            return vec![Prefix::RING];
        }
        let programs = self.plan.programs.iter().enumerate();
        let left = programs.filter(|(place, _)| !state.results.contains_key(place));
        left.map(|(_, program)| Prefix::point(program.key.position())).collect()
    }

    /// Locks everything, and tells what the steps came to.
    pub async fn run(&self, contention: &mut Contention) -> Result<Answer, Stop> {
        self.unless_down(|| self.parts_left(), self.lock_all(contention)).await
    }

    /// Locks these tables in every shard. It `waits` for them in order, or else asks all shards at once.
    pub async fn run_tables(&self, tables: &BTreeSet<TableName>, waits: bool) -> Result<(), Stop> {
        let lock = async {
            for table in tables {
                if waits {
                    self.lock_table_in_order(table).await?;
                } else {
                    self.lock_table_at_once(table).await?;
                }
            }
            Ok(())
        };
        self.unless_down(|| vec![Prefix::RING], lock).await
    }

    async fn unless_down<T>(
        &self,
        needed: impl Fn() -> Vec<Prefix>,
        lock: impl Future<Output = Result<T, Stop>>,
    ) -> Result<T, Stop> {
        let Coordinator { env, routers, .. } = self.coordinator;
        let some_shard_is_down = async {
            env.sleep(DOWN_INTERVAL).await;
            while routers.router.down_among(&needed()).is_empty() {
                env.sleep(DOWN_INTERVAL).await;
            }
        };
        unless(some_shard_is_down, lock).await.unwrap_or(Err(Stop::Retry))
    }

    async fn lock_all(&self, contention: &mut Contention) -> Result<Answer, Stop> {
        let tables: BTreeSet<_> = self.plan.prefixes.iter().map(|check| &check.table).collect();
        let all: Vec<_> = (0..self.plan.programs.len()).collect();
        let is_in_order = if tables.is_empty() {
            match self.by_shard(&all).len() {
                0 | 1 => true,
                2 => contention.attempts > 0 || !contention.is_home_free,
                _ => contention.attempts >= ATTEMPTS_AT_ONCE,
            }
        } else {
            contention.attempts > 0
        };
        contention.attempts += 1;
        if is_in_order {
            self.lock_all_in_order(&all, &tables).await?;
        } else {
            for table in tables {
                self.lock_table_at_once(table).await?;
                self.state.lock().locked_tables.insert(table.clone());
            }
            let (contended, rest): (Vec<_>, _) =
                all.iter().partition(|place| contention.places.contains(place));
            self.lock_keys(&contended, None).await?;
            self.lock_keys_at_once(&rest, contention).await?;
        }
        let mut state = self.state.lock();
        let results = std::mem::take(&mut state.results).into_values().collect();
        Ok(self.plan.answer(results, &state.counts))
    }

    async fn lock_all_in_order(
        &self,
        mut places: &[usize],
        tables: &BTreeSet<&TableName>,
    ) -> Result<(), Stop> {
        for table in tables {
            let start = RecordKey::start_of(table);
            let earlier;
            (earlier, places) = places
                .split_at(places.partition_point(|&place| self.plan.programs[place].key < start));
            self.lock_keys(earlier, None).await?;
            self.lock_table_in_order(table).await?;
            self.state.lock().locked_tables.insert((*table).clone());
        }
        self.lock_keys(places, None).await
    }

    async fn lock_keys_at_once(
        &self,
        places: &[usize],
        contention: &mut Contention,
    ) -> Result<(), Stop> {
        let groups = self.by_shard(places);
        let share = self.state.lock().read_bytes_left / groups.len().max(1) as u64;
        let locks: Vec<_> = groups.iter().map(|group| self.lock_keys(group, Some(share))).collect();
        let mut outcome = Ok(());
        for (group, locked) in groups.iter().zip(join_all(locks).await) {
            match locked {
                Ok(()) => {}
                Err(Stop::Retry) => {
                    contention.places.extend(group);
                    outcome = Err(Stop::Retry);
                }
                Err(failed) => return Err(failed),
            }
        }
        outcome
    }

    /// Locks keys shard by shard, in order. With a `share` of the bytes that may be read, other shards are
    /// being asked at the same time, so only a holder that is ending is waited for.
    async fn lock_keys(&self, mut places: &[usize], mut share: Option<u64>) -> Result<(), Stop> {
        let position = |place: &usize| self.plan.programs[*place].key.position();
        while let Some(first) = places.first() {
            let mut sent = 0;
            let request = |shard: Prefix| {
                sent = places.iter().take_while(|place| shard.contains(position(place))).count();
                let mut state = self.state.lock();
                state.parts.insert(shard);
                LockKeys {
                    txn: self.txn,
                    programs: places[..sent]
                        .iter()
                        .map(|&place| self.plan.programs[place].clone())
                        .collect(),
                    waits: share.is_none(),
                    read_bytes: share.unwrap_or(state.read_bytes_left),
                    timeout_ms: self.timeout_ms(),
                }
            };
            let writer = &self.coordinator.routers.writer;
            match writer.call_keeper(position(first), self.deadline, request).await? {
                Locked::All { results, read_bytes } if results.len() == sent => {
                    let mut state = self.state.lock();
                    state.results.extend(places.iter().copied().zip(results));
                    state.read_bytes_left = state.read_bytes_left.saturating_sub(read_bytes);
                    share = share.map(|share| share.saturating_sub(read_bytes));
                }
                Locked::ReadsTooMuch if share.is_none() => {
                    return Err(Stop::Failed(reads_too_much()));
                }
                _ => return Err(Stop::Retry),
            }
            places = &places[sent..];
        }
        Ok(())
    }

    async fn lock_table_at_once(&self, table: &TableName) -> Result<(), Stop> {
        let Coordinator { peers, routers, .. } = self.coordinator;
        self.state.lock().parts.insert(Prefix::RING);
        let ask = |keeper, within| async move {
            let request = self.table_request(table, within, false);
            let locked = peers.call_until(self.deadline, &keeper, request).await?;
            let locked = locked.ok_or_else(|| Failure::unavailable("the table is in use"))?;
            Ok((locked.covered.clone(), locked))
        };
        match routers.router.cover(vec![Prefix::RING], self.deadline, ask).await {
            Ok(coverage) if coverage.missing.is_empty() => {
                coverage.answers.iter().for_each(|(_, locked)| self.count(table, locked));
                Ok(())
            }
            // The next attempt waits, and names any cause that lasts.
            _ => Err(Stop::Retry),
        }
    }

    async fn lock_table_in_order(&self, table: &TableName) -> Result<(), Stop> {
        let mut next = Some(0);
        while let Some(position) = next.map(Id::from_top) {
            let request = |_| {
                self.state.lock().parts.insert(Prefix::RING);
                self.table_request(table, vec![Prefix::point(position)], true)
            };
            let writer = &self.coordinator.routers.writer;
            let locked =
                writer.call_keeper(position, self.deadline, request).await?.ok_or(Stop::Retry)?;
            let shard =
                locked.covered.iter().find(|shard| shard.contains(position)).ok_or(Stop::Retry)?;
            self.count(table, &locked);
            next = shard.span().end().checked_add(1);
        }
        Ok(())
    }

    fn table_request(&self, table: &TableName, within: Vec<Prefix>, waits: bool) -> LockTable {
        let checks = self.plan.prefixes.iter().filter(|check| check.table == *table);
        let prefixes =
            checks.map(|check| (check.prefix.clone(), check.named.len() as u64 + 1)).collect();
        LockTable {
            txn: self.txn,
            table: table.clone(),
            within,
            waits,
            prefixes,
            timeout_ms: self.timeout_ms(),
        }
    }

    fn count(&self, table: &TableName, locked: &LockedTable) {
        let mut state = self.state.lock();
        let totals = state
            .counts
            .iter_mut()
            .zip(&self.plan.prefixes)
            .filter(|(_, check)| check.table == *table);
        for ((total, _), count) in totals.zip(&locked.counts) {
            *total = total.saturating_add(*count);
        }
    }

    fn by_shard(&self, places: &[usize]) -> Vec<Vec<usize>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for &place in places {
            let position = self.plan.programs[place].key.position();
            groups.entry(self.coordinator.routers.router.group(position)).or_default().push(place);
        }
        groups.into_values().collect()
    }

    fn timeout_ms(&self) -> u64 {
        self.coordinator.routers.writer.keepers_timeout_ms(self.deadline)
    }
}
