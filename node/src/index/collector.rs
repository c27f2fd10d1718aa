//! Garbage collection: removes the entries that no row can have any more. That is never urgent, since the
//! next range that meets what a crash has left behind reports it.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use kruh_messages::index::{Edit, Index, ReportStale};
use kruh_proto::{Prefix, RecordKey, limits};
use kruh_sql::order::Entry;

use super::{
    entries::{Entries, entries_of},
    forms::registration_key,
    shard::{IndexedShard, IndexedShards},
    tries::Tries,
};
use crate::{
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
}

impl Collector {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        router: Arc<Router>,
        replicas: Arc<Replicas>,
        shards: Arc<IndexedShards>,
        tries: Arc<Tries>,
    ) -> Self {
        Self { env, peers, router, replicas, shards, tries }
    }

    /// Tells the rows' keepers of entries that a reader has found stale.
    pub fn report_stale(self: &Arc<Self>, index: &Index, mut entries: Vec<Entry>) {
        if entries.is_empty() {
            return;
        }
        entries.truncate(limits::KEYS_IN_REQUEST);
        let (this, index) = (self.clone(), index.clone());
        self.env.spawn(async move {
            let positions: Vec<_> =
                entries.iter().map(|entry| row_of(&index, entry).position()).collect();
            let ask = |keeper, places: &[usize]| {
                let own = places.iter().map(|&place| entries[place].clone()).collect();
                let report = ReportStale { index: index.clone(), entries: own };
                let (peers, heard) = (&this.peers, vec![Some(()); places.len()]);
                async move { peers.call(&keeper, report).await.map(|()| heard) }
            };
            let (deadline, mut traffic) = (this.env.after(TIMEOUT), Traffic::default());
            let _ = this.router.scatter(&positions, deadline, &mut traffic, ask).await;
        });
    }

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
        loop {
            self.env.sleep(PAUSE).await;
            // Nothing is tried again here, so a failure cannot last: the next reader reports the entry.
            if let Err(failure) = self.remove_stale(&shard).await {
                tracing::debug!("stale index entries stay: {failure}");
            }
            let mut state = shard.state.lock();
            if state.candidates.is_empty() {
                state.is_collecting = false;
                return;
            }
        }
    }

    /// A write that brings an entry back after the verdict has a later token, so the entry stays
    /// however late the removal comes.
    async fn remove_stale(self: &Arc<Self>, shard: &IndexedShard) -> Result<(), Failure> {
        let (keeper, mut by_row) = (&shard.keeper, BTreeMap::<_, Entries>::new());
        let (registration, token, latest, has_no_doubts) = {
            let mut state = shard.state.lock();
            for candidate in std::mem::take(&mut state.candidates) {
                let row =
                    state.registration.find(candidate.0).map(|index| row_of(index, &candidate.1));
                if let Some(row) =
                    row.filter(|row| keeper.shard().id.prefix.contains(row.position()))
                    && !state.intended.contains_key(&candidate)
                {
                    by_row.entry(row).or_default().insert(candidate);
                }
            }
            let (token, latest) = (shard.token(&mut state), keeper.latest(by_row.keys())?);
            (state.registration.clone(), token, latest, keeper.has_settled_doubts())
        };
        keeper.confirm().await?;
        let epoch = keeper.epoch();
        let judge = move || {
            let mut stale = Entries::new();
            for (row, candidates) in by_row {
                let record = latest.record(&row)?;
                let value = record.as_ref().and_then(|record| record.content.value());
                // An entry may be that of a write in doubt, which only this epoch's records outrank.
                if has_no_doubts
                    || record.as_ref().is_some_and(|record| record.rank.accepted == epoch)
                {
                    stale.extend(
                        candidates
                            .difference(&entries_of(&registration.indexes, &row, value))
                            .cloned(),
                    );
                }
            }
            io::Result::Ok(stale)
        };
        let stale = self.env.blocking(judge).await?;
        Ok(self.tries.edit(Edit::Remove, token, stale, self.env.after(TIMEOUT)).await?)
    }
}

impl ShardObserver for Collector {
    fn expired(self: Arc<Self>, keeper: &Arc<Keeper>, keys: &[RecordKey], before: &Latest) {
        let Ok(shard) = self.shards.of(keeper) else { return };
        let registration = shard.registration();
        if registration.indexes.is_empty() {
            return;
        }
        let (keys, before) = (keys.to_vec(), before.clone());
        let list = move || {
            let mut entries = Entries::new();
            for key in keys {
                let value = before.value(&key).ok().flatten();
                entries.extend(entries_of(&registration.indexes, &key, value.as_ref()));
            }
            entries
        };
        self.env.clone().spawn(async move { self.nominate(&shard, self.env.blocking(list).await) });
    }

    /// Both halves of a shard must go on maintaining its indexes.
    fn shard_record(&self, shard: Prefix) -> Option<RecordKey> {
        Some(registration_key(shard))
    }
}

fn row_of(index: &Index, entry: &Entry) -> RecordKey {
    RecordKey::new(&index.table, &entry.key())
}
