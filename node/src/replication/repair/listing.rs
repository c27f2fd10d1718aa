//! One copy of a prefix as a comparison sees it: the digests of its buckets, and the stamps in them.

use std::{io, sync::Arc};

use kruh_messages::{Digest, Refusal, ShardId, Stamp, replication::StampPage};
use kruh_proto::{Prefix, RecordKey, limits};

use crate::{
    platform::Env,
    replication::{acceptor::rules, reconfig::plan_key},
    storage::{Digests, Snapshot},
};

/// The records of one prefix in one snapshot.
#[derive(Clone)]
pub(crate) struct Listing {
    pub snapshot: Snapshot,
    pub digests: Arc<Digests>,
    /// A record that counts as absent.
    pub hidden: Option<RecordKey>,
}

impl Listing {
    pub fn of_replica(snapshot: Snapshot, shard: ShardId) -> Result<Self, Refusal> {
        let digests = Arc::new(rules::replica(&snapshot, shard)?.digests.clone());
        Ok(Self { snapshot, digests, hidden: None })
    }

    /// Lists any prefix. Unless a replica has just that prefix, this takes a scan.
    pub fn of_prefix(snapshot: Snapshot, prefix: Prefix) -> io::Result<Self> {
        Ok(Self { digests: Arc::new(snapshot.digests(prefix)?), snapshot, hidden: None })
    }

    /// Leaves out the plan, which belongs to its own generation and is never installed.
    pub fn without_plan(mut self) -> io::Result<Self> {
        let prefix = self.digests.prefix();
        let Some(replica) = self.snapshot.replica_covering(prefix) else { return Ok(self) };
        let plan = plan_key(replica.shard.id.prefix);
        if prefix.contains(plan.position()) {
            let stamp = self.snapshot.stamp(&plan)?;
            Arc::make_mut(&mut self.digests).replace(plan.position(), &plan, stamp, None);
            self.hidden = Some(plan);
        }
        Ok(self)
    }

    pub fn digest(&self) -> Digest {
        self.digests.total().digest
    }

    pub fn buckets(&self) -> Vec<Digest> {
        self.digests.buckets().map(|(_, sums)| sums.digest).collect()
    }

    /// The next stamps in `buckets`.
    pub async fn page(
        &self,
        env: &Env,
        buckets: Vec<u8>,
        after: Option<RecordKey>,
    ) -> io::Result<StampPage> {
        let listing = self.clone();
        let list = move || listing.stamps(buckets, after.as_ref(), limits::KEYS_IN_REQUEST);
        let stamps = env.blocking(list).await?;
        Ok(StampPage { is_last: stamps.len() < limits::KEYS_IN_REQUEST, stamps })
    }

    fn stamps(
        &self,
        mut buckets: Vec<u8>,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> io::Result<Vec<(RecordKey, Stamp)>> {
        buckets.sort_unstable();
        buckets.dedup();
        // Neighbouring buckets are read in one pass, since a seek costs more than a step.
        let mut stamps = Vec::new();
        for run in buckets.chunk_by(|bucket, next| next - bucket == 1) {
            let span = self.digests.span(run[0]..=run[run.len() - 1]);
            for entry in self.snapshot.stamps(span, after) {
                let (_, key, stamp) = entry?;
                if self.hidden.as_ref() == Some(&key) {
                    continue;
                }
                stamps.push((key, stamp));
                if stamps.len() == limit {
                    return Ok(stamps);
                }
            }
        }
        Ok(stamps)
    }
}
