//! Paxos's acceptor, for all the shards of which this node is a member. No answer leaves before
//! what it says is on disk. The decisions themselves are in `rules.rs`.

mod admission;
mod group_commit;
mod lone_writer;
mod read_pool;
pub(crate) mod rules;

use std::{io, sync::Arc};

use futures::future::join_all;
use kruh_messages::{
    Digest, Record, Refusal, ShardId, Stamp, TermId,
    replication::{Proposal, Purge},
};
use kruh_proto::{Live, RecordKey, Version, limits};

use self::{
    group_commit::{GroupCommit, Share},
    read_pool::ReadPool,
    rules::{Decision, Install, Placed, Reshaping},
};
use super::repair::Batches;
use crate::{
    platform::{Env, Failure},
    storage::{History, Snapshot, Transaction},
};

/// Purging a tombstone takes about as long as writing this many bytes.
const PURGE_BYTES: usize = 1 << 10;

pub(crate) struct Acceptor {
    pub commits: GroupCommit,
    pub reads: ReadPool,
    env: Env,
    /// Several notices may ask for the same replica's deletion, which should be staged once.
    retiring: tokio::sync::Mutex<()>,
}

impl Acceptor {
    pub fn new(env: Env, stored: Snapshot, history: Arc<History>) -> Self {
        Self {
            commits: GroupCommit::new(env.clone(), stored, history),
            reads: ReadPool::new(env.clone()),
            retiring: tokio::sync::Mutex::default(),
            env,
        }
    }

    /// The state on disk, which has everything for which this member has ever answered.
    pub fn snapshot(&self) -> Snapshot {
        self.commits.durable()
    }

    /// The key as this node's replica has it, or `None` without a replica.
    pub async fn read_own(&self, key: &RecordKey) -> io::Result<Option<Option<Live>>> {
        let snapshot = self.snapshot();
        if snapshot.replica_at(key.position()).is_none() {
            return Ok(None);
        }
        self.read_live(snapshot, key).await.map(Some)
    }

    pub async fn read_live(&self, snapshot: Snapshot, key: &RecordKey) -> io::Result<Option<Live>> {
        let key = key.clone();
        self.reads.run(&snapshot, move |snapshot| snapshot.live(&key)).await
    }

    /// The version of the key's value, or `None` if the key has no value.
    pub async fn read_version(
        &self,
        snapshot: Snapshot,
        key: &RecordKey,
    ) -> io::Result<Option<Version>> {
        let key = key.clone();
        let stamp = self.reads.run(&snapshot, move |snapshot| snapshot.stamp(&key)).await?;
        Ok(stamp.and_then(Stamp::live_version))
    }

    /// Paxos's first phase. The digest tells the candidate whether their records differ.
    pub async fn promise(&self, term: TermId) -> Result<Digest, Refusal> {
        let TermId { shard, round } = term;
        let snapshot = self
            .decide(Share::NONE, move |transaction| rules::promise(transaction, shard, round))
            .await?;
        digest_in(&snapshot, term)
    }

    /// Paxos's second phase. For each proposal, the result has a refusal if it was not accepted.
    pub async fn accept(
        &self,
        proposals: Vec<Arc<Proposal>>,
    ) -> Result<Vec<Option<Refusal>>, Failure> {
        let records = proposals.iter().map(|proposal| proposal.records.len()).sum();
        let mut bytes = 0;
        let mut stored_bytes = 0;
        for (key, record) in proposals.iter().flat_map(|proposal| &proposal.records) {
            if key.is_users() || record.content.size() > limits::OWN_RECORD_BYTES {
                record.content.check_size()?;
            }
            bytes += key.bytes().len() + record.content.size();
            stored_bytes += admission::stored_bytes(key, record);
        }
        let disk = self.env.disk.clone();
        let mut proposals: Vec<_> = proposals.into_iter().map(Placed::new).collect();
        let accept_each = move |transaction: &mut Transaction| {
            Placed::find_new_keys(&mut proposals, transaction);
            let room = disk.room(transaction.value_bytes() + stored_bytes);
            let mut accept = |placed: &Placed| {
                admission::admit(room, disk.store(), transaction, &placed.proposal)?;
                rules::accept(transaction, placed)
            };
            proposals.iter().map(|placed| accept(placed).err()).collect()
        };
        let (refusals, _) =
            self.commits.submit(Share::Room { records, bytes }, accept_each).await?;
        Ok(refusals)
    }

    /// ReadIndex's confirmation. For each term, the result has a refusal if the term is over.
    pub async fn confirm(&self, terms: Vec<TermId>) -> Vec<Option<Refusal>> {
        let snapshot = self.snapshot();
        let mut refusals = vec![None; terms.len()];
        let mut fences = Vec::new();
        for (term, refusal) in terms.into_iter().zip(&mut refusals) {
            if rules::promised_to(&snapshot, term.shard, term.round).is_err() {
                fences.push(async move { *refusal = self.fenced(term).await.err() });
            }
        }
        join_all(fences).await;
        refusals
    }

    pub async fn digest(&self, term: TermId) -> Result<Digest, Refusal> {
        digest_in(&self.fenced(term).await?, term)
    }

    /// The records of as many of the first `keys` as fit one batch.
    pub async fn records(
        &self,
        term: TermId,
        keys: Vec<RecordKey>,
    ) -> Result<Vec<(RecordKey, Option<Record>)>, Failure> {
        let snapshot = self.fenced(term).await?;
        Ok(Batches::new(&snapshot, keys).next(&self.env).await?.unwrap_or_default())
    }

    /// The stamps of those of `keys` that have a record.
    pub async fn stamps(
        &self,
        term: TermId,
        keys: Vec<RecordKey>,
    ) -> Result<Vec<(RecordKey, Stamp)>, Failure> {
        let snapshot = self.fenced(term).await?;
        let read = move || {
            let mut stamps = Vec::new();
            for key in keys {
                if let Some(stamp) = snapshot.stamp(&key)? {
                    stamps.push((key, stamp));
                }
            }
            Ok(stamps)
        };
        self.env.blocking(read).await
    }

    pub async fn purge(&self, purge: Purge) -> Result<(), Refusal> {
        let bytes = purge.tombstones.len() * PURGE_BYTES;
        self.decide(Share::Room { records: 0, bytes }, move |transaction| {
            rules::purge(transaction, &purge)
        })
        .await
        .map(drop)
    }

    pub async fn install(&self, install: Install) -> Result<(), Refusal> {
        let snapshot = self.snapshot();
        let disk = self.env.disk.clone();
        let staged = self
            .env
            .blocking(move || rules::stage_install(snapshot, install, disk.store()))
            .await?;
        self.reshape(staged).await
    }

    pub async fn retire(&self, successor: ShardId) -> Result<(), Refusal> {
        let _retiring = self.retiring.lock().await;
        let snapshot = self.snapshot();
        let disk = self.env.disk.clone();
        match self
            .env
            .blocking(move || rules::stage_retirement(snapshot, successor, disk.store()))
            .await?
        {
            Some(staged) => self.reshape(staged).await,
            None => Ok(()),
        }
    }

    async fn reshape(&self, staged: Reshaping) -> Result<(), Refusal> {
        self.decide(Share::All, move |transaction| rules::reshape(transaction, staged))
            .await
            .map(drop)
    }

    /// A snapshot in which the replica has promised `round`. Usually that promise is on disk
    /// already, and then nothing waits for a commit. A higher promise that is not durable yet does
    /// not matter, since nobody has been told of it.
    pub async fn fenced(&self, TermId { shard, round }: TermId) -> Result<Snapshot, Refusal> {
        let mut snapshot = self.snapshot();
        if rules::replica(&snapshot, shard)?.promised_round < round {
            snapshot = self
                .decide(Share::NONE, move |transaction| rules::fence(transaction, shard, round))
                .await?;
        }
        rules::promised_to(&snapshot, shard, round)?;
        Ok(snapshot)
    }

    /// Applies one rule in the next commit, and returns the snapshot after that.
    async fn decide(
        &self,
        share: Share,
        rule: impl FnOnce(&mut Transaction) -> Decision + Send + 'static,
    ) -> Result<Snapshot, Refusal> {
        let (refusals, snapshot) =
            self.commits.submit(share, |transaction| vec![rule(transaction).err()]).await?;
        match refusals.into_iter().flatten().next() {
            Some(refusal) => Err(refusal),
            None => Ok(snapshot),
        }
    }
}

fn digest_in(snapshot: &Snapshot, term: TermId) -> Result<Digest, Refusal> {
    Ok(rules::promised_to(snapshot, term.shard, term.round)?.digests.total().digest)
}
