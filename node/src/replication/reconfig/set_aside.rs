//! The replicas in a data directory that was rolled back and set aside.
//!
//! These replicas never vote or serve. If most nodes were restored at once they may be all that is
//! left of a shard, so `kruh recover` counts them among its survivors.

use std::{collections::BTreeMap, io};

use kruh_messages::{Record, census::ReplicaReport};
use kruh_proto::{Cluster, Prefix, RecordKey};
use parking_lot::Mutex;

use crate::{
    platform::{Disk, Env, Failure},
    replication::repair::Listing,
    storage::{Digests, Membership, Profile, Snapshot},
};

/// Only a list is kept, so that the old store takes no memory and can be deleted at any time.
pub(crate) struct SetAside {
    holdings: Mutex<Vec<ReplicaReport>>,
}

impl SetAside {
    pub async fn load(env: &Env, cluster: Cluster) -> Self {
        let disk = env.disk.clone();
        let holdings = env.blocking(move || list(&*disk, cluster)).await.unwrap_or_else(|error| {
            tracing::warn!("`kruh recover` cannot use the data that was set aside: {error}");
            Vec::new()
        });
        Self { holdings: Mutex::new(holdings) }
    }

    pub fn holdings(&self) -> Vec<ReplicaReport> {
        self.holdings.lock().clone()
    }

    pub fn covers(&self, prefix: Prefix) -> bool {
        self.holdings.lock().iter().any(|held| held.shard.id.prefix.covers(prefix))
    }

    pub async fn open(&self, env: &Env) -> Result<Snapshot, Failure> {
        let disk = env.disk.clone();
        let open = move || disk.open_set_aside()?.map(Snapshot::load).transpose();
        match env.blocking(open).await {
            Ok(Some(snapshot)) => Ok(snapshot),
            Ok(None) => {
                self.holdings.lock().clear();
                Err(Failure::unavailable("the data that was set aside has been deleted"))
            }
            Err(error) => Err(Failure::unavailable(format!(
                "cannot open the data that was set aside: {error}"
            ))),
        }
    }
}

/// The replicas that were set aside. None counts if they belong to another cluster, as after a
/// founder has given way.
fn list(disk: &dyn Disk, cluster: Cluster) -> io::Result<Vec<ReplicaReport>> {
    let Some(old) = disk.open_set_aside()? else { return Ok(Vec::new()) };
    if Profile::load(&old)?.membership != Some(Membership::Of(cluster)) {
        return Ok(Vec::new());
    }
    let mut holdings = Vec::new();
    for replica in Snapshot::load(old)?.replicas() {
        holdings.push(ReplicaReport {
            shard: replica.shard.clone(),
            records: replica.digests.total().records,
            planned: None,
            is_superseded: false,
        });
    }
    Ok(holdings)
}

/// The records of `prefix` without a plan, and their digests.
pub(crate) fn read_records(
    old: Snapshot,
    prefix: Prefix,
) -> io::Result<(BTreeMap<RecordKey, Option<Record>>, Digests)> {
    let listing = Listing::of_prefix(old, prefix)?.without_plan()?;
    let mut records = BTreeMap::new();
    for entry in listing.snapshot.stamps(prefix.span(), None) {
        let (_, key, _) = entry?;
        if listing.hidden.as_ref() != Some(&key) {
            let record = listing.snapshot.record(&key)?;
            records.insert(key, record);
        }
    }
    Ok((records, Digests::clone(&listing.digests)))
}
