//! Finds where two copies of a prefix differ, at a cost that follows the differences: first the
//! digests of the buckets, then the stamps in those that disagree. That is a hash tree of two
//! levels (Merkle, "A digital signature based on a conventional encryption function", 1987).

use std::{collections::BTreeMap, io, sync::Arc};

use kruh_messages::{
    Digest, List, Refusal, ShardId, Stamp,
    replication::{CopyId, GetBuckets, ListStamps, StampPage},
};
use kruh_proto::{Peer, Prefix, RecordKey, limits};

use crate::{
    peers::Peers,
    platform::{Env, Failure},
    replication::{acceptor::rules, leader::Term, reconfig::plan_key},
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

pub(crate) struct Difference {
    pub key: RecordKey,
    pub ours: Option<Stamp>,
    pub theirs: Option<Stamp>,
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

    /// The keys whose records differ from those of `other`.
    pub async fn differences(
        &self,
        env: &Env,
        other: OtherCopy<'_>,
    ) -> Result<Vec<Difference>, Failure> {
        let their_digests = other.buckets().await?;
        let mut buckets = Vec::new();
        for (bucket, sums) in self.digests.buckets() {
            if their_digests.get(usize::from(bucket)) != Some(&sums.digest) {
                buckets.push(bucket);
            }
        }
        if buckets.is_empty() {
            return Ok(Vec::new());
        }

        let mut their_stamps = BTreeMap::new();
        let mut after = None;
        loop {
            let StampPage { stamps, is_last } = other.page(env, buckets.clone(), after).await?;
            after = stamps.last().map(|(key, _)| key.clone());
            let known = their_stamps.len();
            their_stamps.extend(stamps);
            if is_last {
                break;
            }
            if their_stamps.len() == known {
                return Err(Failure::misfit());
            }
        }

        let listing = self.clone();
        let compare = move || {
            let mut differences = Vec::new();
            for (key, ours) in listing.stamps(buckets, None, usize::MAX)? {
                let theirs = their_stamps.remove(&key);
                if theirs != Some(ours) {
                    differences.push(Difference { key, ours: Some(ours), theirs });
                }
            }
            for (key, theirs) in their_stamps {
                differences.push(Difference { key, ours: None, theirs: Some(theirs) });
            }
            Ok(differences)
        };
        env.blocking(compare).await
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

/// The side that a listing is compared with.
pub(crate) enum OtherCopy<'a> {
    Local(&'a Listing),
    /// A member's replica.
    Member(&'a Term, &'a Peer),
    /// What the receiver of a transfer held when it was opened.
    Receiver(&'a Peers, &'a Peer, CopyId),
}

impl OtherCopy<'_> {
    async fn buckets(&self) -> Result<Vec<Digest>, Failure> {
        let List(digests) = match *self {
            Self::Local(listing) => List(listing.buckets()),
            Self::Member(term, member) => {
                term.ask(member, GetBuckets(CopyId::Replica(term.id()))).await?
            }
            Self::Receiver(peers, receiver, copy) => peers.call(receiver, GetBuckets(copy)).await?,
        };
        Ok(digests)
    }

    async fn page(
        &self,
        env: &Env,
        buckets: Vec<u8>,
        after: Option<RecordKey>,
    ) -> Result<StampPage, Failure> {
        match *self {
            Self::Local(listing) => Ok(listing.page(env, buckets, after).await?),
            Self::Member(term, member) => {
                let copy = CopyId::Replica(term.id());
                term.ask(member, ListStamps { copy, buckets, after }).await
            }
            Self::Receiver(peers, receiver, copy) => {
                peers.call(receiver, ListStamps { copy, buckets, after }).await
            }
        }
    }
}
