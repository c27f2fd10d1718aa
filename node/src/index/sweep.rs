//! Removes entries that no row can have any more. That is never urgent: what a crash leaves behind,
//! the next range that meets it reports.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use kruh_proto::{
    RecordKey,
    index::{Edit, Entry, Index, IndexRequest},
    limits,
    peer::Request,
};

use super::{
    Indexes,
    entries::{Entries, entries_of},
    ward::Ward,
};
use crate::{
    replication::{ExpiryListener, Keeper, Latest, Traffic},
    seam::{Failure, done},
};

/// Suspects gather for this long, so that one round serves many writes.
const PAUSE: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(30);
/// In one shard. More are left for readers to report.
const MOST_SUSPECTS: usize = 1 << 15;

impl Indexes {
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
                let request = Request::Index(IndexRequest::Suspect(index.clone(), own));
                let (overlay, heard) = (&this.overlay, vec![Some(()); places.len()]);
                async move { done(overlay.call(&keeper, &request).await).map(|()| heard) }
            };
            let (deadline, mut traffic) = (this.env.after(PATIENCE), Traffic::default());
            let _ = this.replication.gateway.scatter(&positions, deadline, &mut traffic, ask).await;
        });
    }

    pub(super) fn hear_of_stale(
        self: &Arc<Self>,
        index: &Index,
        entries: Vec<Entry>,
    ) -> Result<(), Failure> {
        for entry in entries.into_iter().take(limits::KEYS_IN_REQUEST) {
            if let Some(keeper) = self.replication.keeper_at(row_of(index, &entry).position()) {
                self.suspect(&self.ward(&keeper)?, [(index.id, entry)].into());
            }
        }
        Ok(())
    }

    pub(super) fn suspect(self: &Arc<Self>, ward: &Arc<Ward>, entries: Entries) {
        if entries.is_empty() {
            return;
        }
        let mut state = ward.state.lock();
        let room = MOST_SUSPECTS.saturating_sub(state.suspects.len());
        state.suspects.extend(entries.into_iter().take(room));
        if !std::mem::replace(&mut state.is_sweeping, true) {
            self.env.spawn(self.clone().sweep(ward.clone()));
        }
    }

    async fn sweep(self: Arc<Self>, ward: Arc<Ward>) {
        loop {
            self.env.sleep(PAUSE).await;
            if let Err(failure) = self.remove_stale(&ward).await {
                tracing::debug!("stale index entries stay: {failure}");
            }
            let mut state = ward.state.lock();
            if state.suspects.is_empty() {
                return state.is_sweeping = false;
            }
        }
    }

    /// A write that brings an entry back after the verdict has a later ticket, so the entry stays
    /// however late the removal comes.
    async fn remove_stale(self: &Arc<Self>, ward: &Ward) -> Result<(), Failure> {
        let (keeper, mut by_row) = (&ward.keeper, BTreeMap::<_, Entries>::new());
        let (registration, ticket, latest, has_no_doubts) = {
            let mut state = ward.state.lock();
            for suspect in std::mem::take(&mut state.suspects) {
                let row = state.registration.find(suspect.0).map(|index| row_of(index, &suspect.1));
                if let Some(row) =
                    row.filter(|row| keeper.shard().id.prefix.contains(row.position()))
                    && !state.intended.contains_key(&suspect)
                {
                    by_row.entry(row).or_default().insert(suspect);
                }
            }
            let (ticket, latest) = (ward.ticket(&mut state), keeper.latest(by_row.keys())?);
            (state.registration.clone(), ticket, latest, keeper.has_settled_doubts())
        };
        keeper.confirm().await?;
        let epoch = keeper.epoch();
        let judge = move || {
            let mut stale = Entries::new();
            for (row, suspects) in by_row {
                let record = latest.record(&row)?;
                let value = record.as_ref().and_then(|record| record.content.value());
                // An entry may be that of a write in doubt, which only this epoch's records outrank.
                if has_no_doubts
                    || record.as_ref().is_some_and(|record| record.rank.accepted == epoch)
                {
                    stale.extend(
                        suspects
                            .difference(&entries_of(&registration.indexes, &row, value))
                            .cloned(),
                    );
                }
            }
            io::Result::Ok(stale)
        };
        let stale = self.env.blocking(judge).await?;
        Ok(self.edit(Edit::Remove, ticket, stale, self.env.after(PATIENCE)).await?)
    }
}

impl ExpiryListener for Indexes {
    fn expired(self: Arc<Self>, keeper: &Arc<Keeper>, keys: Vec<RecordKey>, before: Latest) {
        let Ok(ward) = self.ward(keeper) else { return };
        let registration = ward.registration();
        if registration.indexes.is_empty() {
            return;
        }
        let list = move || {
            let entries = |key| {
                entries_of(&registration.indexes, key, before.value(key).ok().flatten().as_ref())
            };
            keys.iter().flat_map(entries).collect()
        };
        self.env.clone().spawn(async move { self.suspect(&ward, self.env.blocking(list).await) });
    }
}

fn row_of(index: &Index, entry: &Entry) -> RecordKey {
    RecordKey::new(&index.table, &entry.key())
}
