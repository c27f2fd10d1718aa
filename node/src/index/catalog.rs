//! The catalog: one record that lists the indexes. Each change to it is then taken to every shard,
//! by the client that waits for it and by the catalog's keeper, in case that client leaves.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_messages::{
    ShardId,
    index::{Catalog, Index, IndexId, Register, Registered},
};
use kruh_proto::{Error, Prefix, RecordKey, TableName, report::IndexStatus};

use super::{
    forms::{catalog_key, registration_key},
    shard::IndexedShards,
    upgrade::{decode_catalog, decode_registration, encode_catalog, replace_indexes},
};
use crate::{
    background::Job,
    peers::Peers,
    platform::{Env, Failure},
    replication::Replicas,
    router::Routers,
};

/// The indexes of a cluster are bounded, since each shard stores the list of them all.
const MAX_INDEXES: usize = 256;
/// The indexes of a table are bounded, since each slows the table's writes.
const MAX_IN_TABLE: usize = 16;
const COLUMN_BYTES: usize = 256;

const SPREADING_INTERVAL: Duration = Duration::from_secs(1);
/// How long a drop waits for the shards to hear of it.
const DROP_WAIT: Duration = Duration::from_secs(2);
const SPREADING_TIMEOUT: Duration = Duration::from_secs(30);

/// The record that a query reads to learn of a table's indexes.
pub(crate) enum IndexSource {
    /// The table has no index.
    None,
    Registration(RecordKey),
    Catalog,
}

pub(crate) struct IndexCatalog {
    env: Env,
    peers: Arc<Peers>,
    routers: Routers,
    replicas: Arc<Replicas>,
    shards: Arc<IndexedShards>,
}

impl IndexCatalog {
    pub fn new(env: Env, peers: Arc<Peers>, routers: Routers, shards: Arc<IndexedShards>) -> Self {
        Self { env, peers, routers, replicas: shards.replicas.clone(), shards }
    }

    /// Where a query learns of the indexes on `table`. A shard that this node keeps tells, if it can, so that the
    /// catalog's one shard is no hot spot.
    pub fn source_for(&self, table: &TableName) -> IndexSource {
        let keepers = self.replicas.keepers_within(&[Prefix::RING]);
        let Some(shard) = keepers.iter().find_map(|(keeper, _)| self.shards.of(keeper).ok()) else {
            return IndexSource::Catalog;
        };
        match shard.registration().all_ready(table) {
            // An index is ready only once every shard knows of it.
            Some(indexes) if indexes.is_empty() => IndexSource::None,
            Some(_) => IndexSource::Registration(registration_key(shard.keeper.shard().id.prefix)),
            None => IndexSource::Catalog,
        }
    }

    /// The indexes that queries of `table` can use, if a shard's registration tells.
    pub fn ready_in_registration(
        &self,
        stored: &[u8],
        table: &TableName,
    ) -> Result<Option<Vec<Index>>, Error> {
        let registration = decode_registration(stored).map_err(Error::unavailable)?;
        let is_recovered = registration.revision < first_revision(&self.peers);
        Ok(registration.all_ready(table).filter(|_| !is_recovered))
    }

    /// The indexes that queries of `table` can use, given the catalog's record.
    pub fn ready_in(&self, stored: Option<&Bytes>, table: &TableName) -> Result<Vec<Index>, Error> {
        let Catalog { mut indexes, building, .. } = self.catalog_in(stored)?;
        indexes.retain(|index| index.table == *table && !building.contains(&index.id));
        Ok(indexes)
    }

    pub async fn find(
        &self,
        table: &TableName,
        column: &str,
        deadline: Duration,
    ) -> Result<Option<IndexId>, Error> {
        Ok(find(&self.read_catalog(deadline).await?, table, column))
    }

    /// Adds an index to the catalog, unless the column has one already.
    pub async fn create(
        &self,
        table: &TableName,
        column: &str,
        deadline: Duration,
    ) -> Result<(), Error> {
        let add = |catalog: &mut Catalog| {
            if find(catalog, table, column).is_none() {
                catalog.revision = catalog.revision.saturating_add(1);
                let id = catalog.revision;
                catalog.indexes.push(Index { id, table: table.clone(), column: column.to_owned() });
                catalog.building.push(id);
            }
        };
        self.change_catalog(deadline, add).await?;
        Ok(())
    }

    pub async fn remove(&self, index: IndexId, deadline: Duration) -> Result<(), Error> {
        let remove = |catalog: &mut Catalog| {
            if let Some(place) = catalog.indexes.iter().position(|other| other.id == index) {
                let removed = catalog.indexes.remove(place);
                catalog.revision = catalog.revision.saturating_add(1);
                if !catalog.building.contains(&index) {
                    catalog.dropping.push(removed);
                }
                catalog.building.retain(|&other| other != index);
            }
        };
        self.change_catalog(deadline, remove).await?;
        // Queries stop using the index as their shards hear of this. The catalog's keeper tells those that miss it.
        let _ = self.advance(deadline.min(self.env.after(DROP_WAIT))).await;
        Ok(())
    }

    /// Takes the catalog to the shards if any may lack it, and tells how far each index is.
    pub async fn advance(&self, deadline: Duration) -> Result<Vec<IndexStatus>, Error> {
        let mut catalog = self.change_catalog(deadline, |_| {}).await?;
        let mut shares_left = Vec::new();
        if !is_settled(&catalog) {
            let now = self.env.now();
            // What is known is reported even if some shard does not answer.
            let give_up = now + deadline.saturating_sub(now) / 2;
            let ask = |keeper, within| {
                let register = Register { within, catalog: catalog.clone() };
                async move {
                    let Registered { covered, unbuilt } =
                        self.peers.call_until(give_up, &keeper, register).await?;
                    Ok((covered, unbuilt))
                }
            };
            let coverage = self.routers.router.cover(vec![Prefix::RING], give_up, ask).await?;
            shares_left.extend(coverage.answers.into_iter().flat_map(|(_, unbuilt)| unbuilt));
            for gap in &coverage.missing {
                shares_left.extend(catalog.building.iter().map(|&id| (id, gap.share())));
            }
            if coverage.missing.is_empty() {
                let told = catalog;
                let is_left = |id| shares_left.iter().any(|&(left, _)| left == id);
                let note = |catalog: &mut Catalog| note_spread(catalog, &told, is_left);
                catalog = self.change_catalog(deadline, note).await?;
            }
        }
        let status = |index: &Index| {
            let left = shares_left.iter().filter(|(id, _)| *id == index.id).map(|(_, share)| share);
            let mut status = IndexStatus::default();
            status.table = index.table.to_string();
            status.column = index.column.clone();
            if catalog.building.contains(&index.id) {
                let left = left.copied().reduce(|sum, share| sum + share).unwrap_or(1.0);
                status.state = "building".to_owned();
                status.progress = (1.0 - left).max(0.0);
            } else {
                status.state = "ready".to_owned();
                status.progress = 1.0;
            }
            status
        };
        Ok(catalog.indexes.iter().map(status).collect())
    }

    /// Has the catalog's keeper finish spreading a change, in case its client has left.
    pub async fn keep_spreading(self: Arc<Self>, job: Job) {
        loop {
            self.env.tick(SPREADING_INTERVAL).await;
            if self.own_copy().await.is_some_and(|catalog| !is_settled(&catalog)) {
                let advanced = self.advance(self.env.after(SPREADING_TIMEOUT)).await;
                job.record(&advanced.map_err(Failure::from));
            } else {
                job.succeed();
            }
        }
    }

    /// The catalog, if this node keeps it.
    async fn own_copy(&self) -> Option<Catalog> {
        let key = catalog_key();
        self.replicas.keeper_at(key.position())?;
        let stored = self.replicas.read_stale(&key).await.ok()?;
        self.catalog_in(stored.as_ref().map(|live| &live.value)).ok()
    }

    /// `change` is tried again after a conflict, and must do nothing if it has been done already.
    async fn change_catalog(
        &self,
        deadline: Duration,
        change: impl Fn(&mut Catalog),
    ) -> Result<Catalog, Error> {
        let next = |stored: Option<&Bytes>| {
            let mut catalog = self.catalog_in(stored)?;
            change(&mut catalog);
            let (as_stored, _) = decode_catalog(stored).map_err(Error::unavailable)?;
            if catalog == as_stored {
                return Ok((None, catalog));
            }
            check_size(&catalog)?;
            Ok((Some(encode_catalog(&catalog)), catalog))
        };
        self.routers.writer.update(catalog_key(), deadline, next).await
    }

    async fn read_catalog(&self, deadline: Duration) -> Result<Catalog, Error> {
        let found = self.routers.reader.read(&catalog_key(), deadline).await?;
        self.catalog_in(found.as_ref().map(|live| &live.value))
    }

    /// The indexes that are being built, as any copy of the catalog has them.
    pub async fn building(&self, deadline: Duration) -> Result<Vec<Index>, Error> {
        let found = self.routers.reader.read_stale(&catalog_key(), deadline).await?;
        let Catalog { mut indexes, building, .. } =
            self.catalog_in(found.as_ref().map(|live| &live.value))?;
        indexes.retain(|index| building.contains(&index.id));
        Ok(indexes)
    }

    /// The catalog that a stored record stands for. Indexes that cannot be trusted are replaced
    /// with new ones: after an upgrade that changed rows' entries, and after a recovery.
    fn catalog_in(&self, stored: Option<&Bytes>) -> Result<Catalog, Error> {
        let (mut catalog, is_outdated) = decode_catalog(stored).map_err(Error::unavailable)?;
        // A recovery may lose entries, bring back rows, and lose revisions that must not come
        // again.
        let is_recovered = catalog.revision < first_revision(&self.peers);
        if is_outdated || is_recovered {
            catalog.revision = catalog.revision.max(first_revision(&self.peers));
            replace_indexes(&mut catalog);
        }
        Ok(catalog)
    }
}

/// The catalog's first revision since the last recovery. Any lower one is from before that.
pub(crate) fn first_revision(peers: &Peers) -> u64 {
    ShardId::rebuilt(Prefix::RING, peers.recovery()).map_or(0, |shard| shard.generation)
}

/// Notes that every shard has the catalog `told`. The shards must hear in turn of an index that this makes ready,
/// and of one that they may now forget.
fn note_spread(catalog: &mut Catalog, told: &Catalog, is_unbuilt: impl Fn(IndexId) -> bool) {
    let unfinished = |catalog: &Catalog| catalog.building.len() + catalog.dropping.len();
    let unfinished_before = unfinished(catalog);
    catalog.building.retain(|&id| id > told.revision || is_unbuilt(id));
    catalog.dropping.retain(|index| !told.dropping.contains(index));
    catalog.spread = catalog.spread.max(told.revision);
    if unfinished(catalog) < unfinished_before {
        catalog.revision = catalog.revision.saturating_add(1);
    }
}

fn is_settled(catalog: &Catalog) -> bool {
    catalog.spread == catalog.revision && catalog.building.is_empty()
}

fn find(catalog: &Catalog, table: &TableName, column: &str) -> Option<IndexId> {
    let matches =
        |index: &&Index| index.table == *table && index.column.eq_ignore_ascii_case(column);
    catalog.indexes.iter().find(matches).map(|index| index.id)
}

pub(crate) fn check_size(catalog: &Catalog) -> Result<(), Error> {
    let indexes = [&catalog.indexes[..], &catalog.dropping].concat();
    let in_table =
        |index: &Index| indexes.iter().filter(|other| other.table == index.table).count();
    if indexes.len() > MAX_INDEXES || indexes.iter().any(|index| in_table(index) > MAX_IN_TABLE) {
        return Err(Error::invalid(format!(
            "a table has at most {MAX_IN_TABLE} indexes, and a cluster {MAX_INDEXES}, with those that are being dropped"
        )));
    }
    if indexes.iter().any(|index| index.column.len() > COLUMN_BYTES) {
        return Err(Error::invalid(format!(
            "an indexed column's name has at most {COLUMN_BYTES} bytes"
        )));
    }
    Ok(())
}
