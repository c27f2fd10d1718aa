//! The catalog: one record that lists the indexes. Each change to it is then taken to every shard,
//! by the client that waits for it and by the catalog's keeper, in case that client leaves.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_proto::{
    Error, Prefix, RecordKey, ShardId, TableName,
    index::{Catalog, Index, IndexId, IndexRequest},
    peer::{Request, Response},
    report::IndexStatus,
};

use super::{
    Indexes,
    upgrade::{decode_catalog, encode_catalog, replace_indexes},
};
use crate::{replication::Traffic, seam::Failure};

/// Each shard stores the list.
const MOST_INDEXES: usize = 256;
/// Each slows the table's writes.
const MOST_IN_TABLE: usize = 16;
const COLUMN_BYTES: usize = 256;

const TENDING_INTERVAL: Duration = Duration::from_secs(1);
const TENDING_PATIENCE: Duration = Duration::from_secs(30);

impl Indexes {
    /// The indexes that queries of `table` can use.
    pub async fn ready(
        &self,
        table: &TableName,
        deadline: Duration,
        traffic: &mut Traffic,
    ) -> Result<Vec<Index>, Error> {
        let Catalog { mut indexes, building, .. } = self.read_catalog(deadline).await?;
        let pointer = self.replication.pointer(RecordKey::catalog().position());
        traffic.nodes.extend(pointer.and_then(|pointer| Some(pointer.keeper?.1)));
        traffic.rounds += 1;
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

    /// Does nothing if there is such an index.
    pub async fn create(
        &self,
        table: &TableName,
        column: &str,
        deadline: Duration,
    ) -> Result<(), Error> {
        self.change_catalog(deadline, |catalog| {
            if find(catalog, table, column).is_none() {
                catalog.revision = catalog.revision.saturating_add(1);
                let id = catalog.revision;
                catalog.indexes.push(Index { id, table: table.clone(), column: column.to_owned() });
                catalog.building.push(id);
            }
        })
        .await
        .map(drop)
    }

    pub async fn remove(&self, index: IndexId, deadline: Duration) -> Result<(), Error> {
        self.change_catalog(deadline, |catalog| {
            if catalog.indexes.extract_if(.., |other| other.id == index).count() > 0 {
                catalog.revision = catalog.revision.saturating_add(1);
                catalog.building.retain(|&other| other != index);
            }
        })
        .await
        .map(drop)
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
                let request =
                    Request::Index(IndexRequest::Register { within, catalog: catalog.clone() });
                async move {
                    match self.overlay.call_until(give_up, &keeper, &request).await? {
                        Response::Registered { covered, unbuilt } => Ok((covered, unbuilt)),
                        _ => Err(Failure::misfit()),
                    }
                }
            };
            let coverage = self.replication.gateway.cover(vec![Prefix::RING], give_up, ask).await?;
            shares_left.extend(coverage.answers.into_iter().flat_map(|(_, unbuilt)| unbuilt));
            for gap in &coverage.missing {
                shares_left.extend(catalog.building.iter().map(|&id| (id, gap.share())));
            }
            if coverage.missing.is_empty() {
                let (revision, is_left) =
                    (catalog.revision, |id| shares_left.iter().any(|&(left, _)| left == id));
                let note = |catalog: &mut Catalog| {
                    catalog.building.retain(|&id| id > revision || is_left(id));
                    catalog.spread = catalog.spread.max(revision);
                };
                catalog = self.change_catalog(deadline, note).await?;
            }
        }
        let status = |index: &Index| {
            let left = shares_left.iter().filter(|(id, _)| *id == index.id).map(|(_, share)| share);
            let mut status = IndexStatus::default();
            (status.table, status.column) = (index.table.to_string(), index.column.clone());
            (status.state, status.progress) = match left.copied().reduce(|sum, share| sum + share) {
                _ if !catalog.building.contains(&index.id) => ("ready".to_owned(), 1.0),
                left => ("building".to_owned(), (1.0 - left.unwrap_or(1.0)).max(0.0)),
            };
            status
        };
        Ok(catalog.indexes.iter().map(status).collect())
    }

    pub(super) async fn tend_catalog(self: Arc<Self>) {
        let key = RecordKey::catalog();
        loop {
            self.env.tick(TENDING_INTERVAL).await;
            let latest = self
                .replication
                .keeper_at(key.position())
                .and_then(|keeper| keeper.latest([&key]).ok());
            let Some(Ok(stored)) = latest.map(|latest| latest.value(&key)) else { continue };
            let catalog = self.catalog_in(stored.as_ref()).unwrap_or_default();
            if !is_settled(&catalog)
                && let Err(error) = self.advance(self.env.after(TENDING_PATIENCE)).await
            {
                tracing::debug!("the catalog has not reached every shard: {error}");
            }
        }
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
            let (as_stored, _) = decode_catalog(stored)?;
            if catalog == as_stored {
                return Ok((None, catalog));
            }
            check_size(&catalog).map(|()| (Some(encode_catalog(&catalog)), catalog))
        };
        self.replication.gateway.update(RecordKey::catalog(), deadline, next).await
    }

    async fn read_catalog(&self, deadline: Duration) -> Result<Catalog, Error> {
        let found = self.replication.gateway.read(&RecordKey::catalog(), deadline).await?;
        self.catalog_in(found.as_ref().map(|live| &live.value))
    }

    /// The indexes that are being built, as any copy of the catalog has them.
    pub async fn building(&self, deadline: Duration) -> Result<Vec<Index>, Error> {
        let found = self.replication.gateway.read_stale(&RecordKey::catalog(), deadline).await?;
        let Catalog { mut indexes, building, .. } =
            self.catalog_in(found.as_ref().map(|live| &live.value))?;
        indexes.retain(|index| building.contains(&index.id));
        Ok(indexes)
    }

    /// Any lower one is from before the last recovery.
    pub(super) fn first_revision(&self) -> u64 {
        ShardId::rebuilt(Prefix::RING, self.overlay.recovery()).map_or(0, |shard| shard.generation)
    }

    /// The catalog that a stored record stands for. Indexes that cannot be trusted are replaced
    /// with new ones: after an upgrade that changed rows' entries, and after a recovery.
    fn catalog_in(&self, stored: Option<&Bytes>) -> Result<Catalog, Error> {
        let (mut catalog, is_outdated) = decode_catalog(stored)?;
        // A recovery may lose entries, bring back rows, and lose revisions that must not come again.
        let is_recovered = catalog.revision < self.first_revision();
        if is_outdated || is_recovered {
            catalog.revision = catalog.revision.max(self.first_revision());
            replace_indexes(&mut catalog);
        }
        Ok(catalog)
    }
}

fn is_settled(catalog: &Catalog) -> bool {
    catalog.spread == catalog.revision && catalog.building.is_empty()
}

fn find(catalog: &Catalog, table: &TableName, column: &str) -> Option<IndexId> {
    let is_it = |index: &&Index| index.table == *table && index.column.eq_ignore_ascii_case(column);
    catalog.indexes.iter().find(is_it).map(|index| index.id)
}

pub(super) fn check_size(Catalog { indexes, .. }: &Catalog) -> Result<(), Error> {
    let beside = |index: &Index| indexes.iter().filter(|other| other.table == index.table).count();
    if indexes.len() > MOST_INDEXES || indexes.iter().any(|index| beside(index) > MOST_IN_TABLE) {
        return Err(Error::invalid(format!(
            "a table has at most {MOST_IN_TABLE} indexes, and a cluster {MOST_INDEXES}"
        )));
    }
    if indexes.iter().any(|index| index.column.len() > COLUMN_BYTES) {
        return Err(Error::invalid(format!(
            "an indexed column's name has at most {COLUMN_BYTES} bytes"
        )));
    }
    Ok(())
}
