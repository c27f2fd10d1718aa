//! Garbage collection: removes the entries that no row can have any more. That is never urgent,
//! since the next range that meets what a crash has left behind reports it.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use kruh_messages::index::{Edit, FencingToken, Index, ReportStale};
use kruh_proto::{Epoch, RecordKey, limits};
use kruh_sql::order::Entry;

use super::{
    entries::{Entries, entries_of},
    shard::{IndexedShard, IndexedShards, Registration},
    tries::Tries,
};
use crate::{
    background::Background,
    peers::Peers,
    platform::{Env, Failure},
    replication::{Keeper, Latest, Replicas, ShardObserver},
    router::{Router, Traffic},
};

/// Candidates gather for this long, so that one round serves many writes.
const PAUSE: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(30);
/// More candidates in one shard are left for readers to report.
const MAX_CANDIDATES: usize = 1 << 15;

pub(crate) struct Collector {
    env: Env,
    peers: Arc<Peers>,
    router: Arc<Router>,
    replicas: Arc<Replicas>,
    shards: Arc<IndexedShards>,
    tries: Arc<Tries>,
    background: Arc<Background>,
}

impl Collector {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        router: Arc<Router>,
        replicas: Arc<Replicas>,
        shards: Arc<IndexedShards>,
        tries: Arc<Tries>,
        background: Arc<Background>,
    ) -> Self {
        Self { env, peers, router, replicas, shards, tries, background }
    }

    /// Tells the rows' keepers of entries that a reader has found stale.
    pub fn report_stale(self: &Arc<Self>, index: &Index, mut entries: Vec<Entry>) {
        if entries.is_empty() {
            return;
        }
        entries.truncate(limits::KEYS_IN_REQUEST);
        let collector = self.clone();
        let index = index.clone();
        self.env.spawn(async move {
            let positions: Vec<_> =
                entries.iter().map(|entry| row_of(&index, entry).position()).collect();
            let ask = |keeper, places: &[usize]| {
                let entries = places.iter().map(|&place| entries[place].clone()).collect();
                let report = ReportStale { index: index.clone(), entries };
                let peers = &collector.peers;
                let heard = vec![Some(()); places.len()];
                async move { peers.call(&keeper, report).await.map(|()| heard) }
            };
            let deadline = collector.env.after(TIMEOUT);
            let mut traffic = Traffic::default();
            let _ = collector.router.scatter(&positions, deadline, &mut traffic, ask).await;
        });
    }

    /// Takes a reader's report of stale entries, for the rows that this node keeps.
    pub fn hear_of_stale(
        self: &Arc<Self>,
        index: &Index,
        entries: Vec<Entry>,
    ) -> Result<(), Failure> {
        for entry in entries.into_iter().take(limits::KEYS_IN_REQUEST) {
            if let Some(keeper) = self.replicas.keeper_at(row_of(index, &entry).position()) {
                self.nominate(&self.shards.of(&keeper)?, [(index.id, entry)].into());
            }
        }
        Ok(())
    }

    /// Has these entries removed soon, if they turn out to be garbage.
    pub fn nominate(self: &Arc<Self>, shard: &Arc<IndexedShard>, entries: Entries) {
        if entries.is_empty() {
            return;
        }
        let mut state = shard.state.lock();
        let room = MAX_CANDIDATES.saturating_sub(state.candidates.len());
        state.candidates.extend(entries.into_iter().take(room));
        if !state.is_collecting {
            state.is_collecting = true;
            self.env.spawn(self.clone().collect(shard.clone()));
        }
    }

    async fn collect(self: Arc<Self>, shard: Arc<IndexedShard>) {
        let prefix = shard.keeper.shard().id.prefix;
        let job = self.background.job("removing stale index entries", Some(prefix));
        loop {
            self.env.sleep(PAUSE).await;
            // A removal that fails is not tried again: the next reader reports the entry.
            job.record(&self.remove_stale(&shard).await);
            let mut state = shard.state.lock();
            if state.candidates.is_empty() {
                state.is_collecting = false;
                return;
            }
        }
    }

    /// Checks the shard's candidates against their rows, and removes the stale ones. A write that
    /// brings an entry back after the check has a later token, so its entry stays however late the
    /// removal comes.
    async fn remove_stale(&self, shard: &IndexedShard) -> Result<(), Failure> {
        let check = Check::begin(shard)?;
        let token = check.token;
        shard.keeper.confirm().await?;
        let stale = self.env.blocking(move || check.stale_entries()).await?;
        Ok(self.tries.edit(Edit::Remove, token, stale, self.env.after(TIMEOUT)).await?)
    }
}

/// A shard's candidates, with all that decides whether they are stale, as of one moment.
struct Check {
    by_row: BTreeMap<RecordKey, Entries>,
    rows: Latest,
    registration: Arc<Registration>,
    token: FencingToken,
    epoch: Epoch,
    has_settled_doubts: bool,
}

impl Check {
    /// Takes the candidates. The token and the rows are read under the same lock, so any write that
    /// `rows` lacks either has a later token, or has its entries among the intended ones.
    fn begin(shard: &IndexedShard) -> Result<Self, Failure> {
        let keeper = &shard.keeper;
        let mut state = shard.state.lock();
        let mut by_row = BTreeMap::<_, Entries>::new();
        let mut candidates = std::mem::take(&mut state.candidates);
        for intended in state.intended.values().flat_map(|batch| batch.iter().flatten()) {
            candidates.remove(intended);
        }
        for candidate in candidates {
            let (index_id, entry) = &candidate;
            let Some(index) = state.registration.find(*index_id) else { continue };
            let row = row_of(index, entry);
            // A draft from an earlier term has its entries, though none is marked as intended.
            let drafted =
                keeper.drafts.get(&row).and_then(|draft| draft.record.content.value().cloned());
            if entries_of([index], &row, drafted.as_ref()).contains(&candidate) {
                continue;
            }
            if keeper.shard().id.prefix.contains(row.position()) {
                by_row.entry(row).or_default().insert(candidate);
            }
        }
        let token = shard.token(&mut state);
        let rows = keeper.latest(by_row.keys())?;
        Ok(Self {
            by_row,
            rows,
            registration: state.registration.clone(),
            token,
            epoch: keeper.epoch(),
            has_settled_doubts: keeper.has_settled_doubts(),
        })
    }

    /// The candidates that their rows do not have. The keeper must have confirmed its term since
    /// [`Self::begin`].
    fn stale_entries(self) -> io::Result<Entries> {
        let mut stale = Entries::new();
        for (row, candidates) in &self.by_row {
            let record = self.rows.record(row)?;
            // An entry may be that of a write in doubt, which only this epoch's records outrank.
            let is_of_this_epoch =
                record.as_ref().is_some_and(|record| record.rank.accepted == self.epoch);
            if !self.has_settled_doubts && !is_of_this_epoch {
                continue;
            }
            let value = record.as_ref().and_then(|record| record.content.value());
            let current = entries_of(&self.registration.indexes, row, value);
            stale.extend(candidates.difference(&current).cloned());
        }
        Ok(stale)
    }
}

impl ShardObserver for Collector {
    fn expired(self: Arc<Self>, keeper: &Arc<Keeper>, keys: &[RecordKey], before: &Latest) {
        let Ok(shard) = self.shards.of(keeper) else { return };
        let registration = shard.registration();
        if registration.indexes.is_empty() {
            return;
        }
        let keys = keys.to_vec();
        let before = before.clone();
        let list = move || {
            let mut entries = Entries::new();
            for key in keys {
                let value = before.value(&key).ok().flatten();
                entries.extend(entries_of(&registration.indexes, &key, value.as_ref()));
            }
            entries
        };
        let env = self.env.clone();
        env.spawn(async move {
            let entries = self.env.blocking(list).await;
            self.nominate(&shard, entries);
        });
    }
}

fn row_of(index: &Index, entry: &Entry) -> RecordKey {
    RecordKey::new(&index.table, &entry.key())
}
