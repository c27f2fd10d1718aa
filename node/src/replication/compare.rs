//! Finds where two copies of a prefix differ, at a cost that follows the differences: first the
//! digests of the buckets, then the stamps in those that disagree.

use std::{collections::BTreeMap, io, sync::Arc};

use kruh_proto::{
    Prefix, RecordKey, ShardId, Stamp, limits,
    peer::{Compare, Digest, Refusal, Response},
};

use super::rules;
use crate::{
    seam::{Env, Failure, answer},
    storage::{Snapshot, Tally},
};

/// The records of one prefix in one snapshot.
#[derive(Clone)]
pub(super) struct Listing {
    pub snapshot: Snapshot,
    pub tally: Arc<Tally>,
    /// A record that counts as absent.
    pub hidden: Option<RecordKey>,
}

pub(super) struct Difference {
    pub key: RecordKey,
    pub ours: Option<Stamp>,
    pub theirs: Option<Stamp>,
}

impl Listing {
    pub fn of_replica(snapshot: Snapshot, shard: ShardId) -> Result<Self, Refusal> {
        let tally = Arc::new(rules::replica(&snapshot, shard)?.tally.clone());
        Ok(Self { snapshot, tally, hidden: None })
    }

    /// It may scan the prefix.
    pub fn of_prefix(snapshot: Snapshot, prefix: Prefix) -> io::Result<Self> {
        Ok(Self { tally: Arc::new(snapshot.tally(prefix)?), snapshot, hidden: None })
    }

    /// Leaves out the plan, which belongs to its own generation and is never installed.
    pub fn without_plan(mut self) -> io::Result<Self> {
        let prefix = self.tally.prefix();
        let Some(replica) = self.snapshot.replica_covering(prefix) else { return Ok(self) };
        let plan = RecordKey::plan(replica.shard.id.prefix);
        if prefix.contains(plan.position()) {
            let stamp = self.snapshot.stamp(&plan)?;
            Arc::make_mut(&mut self.tally).replace(plan.position(), &plan, stamp, None);
            self.hidden = Some(plan);
        }
        Ok(self)
    }

    pub fn digest(&self) -> Digest {
        self.tally.total().digest
    }

    pub async fn answer(&self, env: &Env, compare: Compare) -> Result<Response, Failure> {
        Ok(match compare {
            Compare::Buckets => {
                Response::Buckets(self.tally.buckets().map(|(_, sums)| sums.digest).collect())
            }
            Compare::List { buckets, after } => {
                let listing = self.clone();
                let list = move || listing.stamps(buckets, after.as_ref(), limits::KEYS_IN_REQUEST);
                let stamps = env.blocking(list).await?;
                Response::Listed { is_last: stamps.len() < limits::KEYS_IN_REQUEST, stamps }
            }
        })
    }

    /// The keys whose records differ from those of the side that `ask` reaches.
    pub async fn differences<F>(
        &self,
        env: &Env,
        ask: impl Fn(Compare) -> F,
    ) -> Result<Vec<Difference>, Failure>
    where
        F: Future<Output = Result<Response, Failure>>,
    {
        let digests = answer!(ask(Compare::Buckets).await, Buckets)?;
        let differs = |bucket: u8, digest| digests.get(usize::from(bucket)) != Some(&digest);
        let buckets = self.tally.buckets().filter(|(bucket, sums)| differs(*bucket, sums.digest));
        let buckets: Vec<_> = buckets.map(|(bucket, _)| bucket).collect();
        if buckets.is_empty() {
            return Ok(Vec::new());
        }

        let (mut theirs, mut after) = (BTreeMap::new(), None);
        loop {
            let list = Compare::List { buckets: buckets.clone(), after };
            let Response::Listed { stamps, is_last } = ask(list).await? else {
                return Err(Failure::misfit());
            };
            after = stamps.last().map(|(key, _)| key.clone());
            theirs.extend(stamps);
            if is_last {
                break;
            }
        }

        let listing = self.clone();
        let compare = move || {
            let mut differences = Vec::new();
            for (key, ours) in listing.stamps(buckets, None, usize::MAX)? {
                let (ours, theirs) = (Some(ours), theirs.remove(&key));
                if ours != theirs {
                    differences.push(Difference { key, ours, theirs });
                }
            }
            let only_theirs = |(key, stamp)| Difference { key, ours: None, theirs: Some(stamp) };
            differences.extend(theirs.into_iter().map(only_theirs));
            Ok(differences)
        };
        env.blocking(compare).await
    }

    fn stamps(
        &self,
        mut buckets: Vec<u8>,
        after: Option<&RecordKey>,
        most: usize,
    ) -> io::Result<Vec<(RecordKey, Stamp)>> {
        buckets.sort_unstable();
        buckets.dedup();
        // Neighbouring buckets are read in one pass, since a seek costs more than a step.
        buckets
            .chunk_by(|bucket, next| next - bucket == 1)
            .flat_map(|run| {
                self.snapshot.stamps(self.tally.span(run[0]..=run[run.len() - 1]), after)
            })
            .map(|entry| entry.map(|(_, key, stamp)| (key, stamp)))
            .filter(|entry| !entry.as_ref().is_ok_and(|(key, _)| Some(key) == self.hidden.as_ref()))
            .take(most)
            .collect()
    }
}
