//! The sending side of a transfer: makes another node's staged copy equal to a snapshot, by sending
//! only what differs, and then has it installed.

use std::{io, sync::Arc};

use kruh_messages::{
    List, Record, Shard,
    replication::{AbandonTransfer, CopyId, Install, OpenTransfer, Purpose, Stage, TransferId},
};
use kruh_proto::{Peer, RecordKey, limits};

use crate::{
    peers::Peers,
    platform::{Env, Failure},
    replication::repair::{Batches, Comparison, Listing, OtherCopy},
    storage::Snapshot,
};

/// The shards to install, each with the records that it starts from.
#[derive(Clone)]
pub(crate) struct Source {
    parts: Vec<(Shard, Listing)>,
}

impl Source {
    pub async fn new(env: &Env, snapshot: Snapshot, shards: Vec<Shard>) -> io::Result<Self> {
        let part = move |shard: Shard| {
            let listing = Listing::of_prefix(snapshot.clone(), shard.id.prefix)?.without_plan()?;
            Ok((shard, listing))
        };
        let parts =
            env.blocking(|| shards.into_iter().map(part).collect::<io::Result<_>>()).await?;
        Ok(Self { parts })
    }
}

/// Dropping a transfer frees what the receiver has staged.
pub(crate) struct Transfer {
    pub receiver: Peer,
    env: Env,
    peers: Arc<Peers>,
    id: TransferId,
    /// What the receiver has staged. Shards of which the receiver has installed this or a later
    /// generation are left out.
    staged: Vec<Listing>,
    is_open: bool,
}

impl Transfer {
    /// Opens a transfer and stages `source`.
    pub async fn stage(
        env: &Env,
        peers: &Arc<Peers>,
        receiver: &Peer,
        source: &Source,
        purpose: Purpose,
    ) -> Result<Self, Failure> {
        let mut transfer = Self {
            receiver: receiver.clone(),
            env: env.clone(),
            peers: peers.clone(),
            id: env.random(),
            staged: Vec::new(),
            is_open: true,
        };
        let shards = source.parts.iter().map(|(shard, _)| shard.clone()).collect();
        let bytes = source.parts.iter().map(|(_, listing)| listing.digests.total().bytes).sum();
        let open = OpenTransfer { transfer: transfer.id, shards, bytes, purpose };
        let List(opened) = peers.call(receiver, open).await?;
        for (shard, listing) in &source.parts {
            if !opened.contains(&shard.id.prefix) {
                continue;
            }
            let base = CopyId::TransferBase(transfer.id, shard.id.prefix);
            transfer.send_differences(listing, OtherCopy::Receiver(peers, receiver, base)).await?;
            transfer.staged.push(listing.clone());
        }
        transfer.is_open = !transfer.staged.is_empty();
        Ok(transfer)
    }

    /// Brings the staged copy up to a later snapshot of the same shards.
    pub async fn catch_up(&mut self, source: &Source) -> Result<(), Failure> {
        for place in 0..self.staged.len() {
            let earlier = &self.staged[place];
            let same =
                source.parts.iter().find(|(shard, _)| shard.id.prefix == earlier.digests.prefix());
            let (_, later) = same.expect("a plan's shards do not change");
            self.send_differences(later, OtherCopy::Local(earlier)).await?;
            self.staged[place] = later.clone();
        }
        Ok(())
    }

    /// On success the receiver has installed each shard, now or before, or a later generation.
    pub async fn install(mut self) -> Result<(), Failure> {
        if self.is_open {
            let digests =
                self.staged.iter().map(|listing| (listing.digests.prefix(), listing.digest()));
            let install = Install { transfer: self.id, digests: digests.collect() };
            self.peers.call(&self.receiver, install).await?;
            self.is_open = false;
        }
        Ok(())
    }

    async fn send_differences(
        &self,
        listing: &Listing,
        other: OtherCopy<'_>,
    ) -> Result<(), Failure> {
        let mut comparison = Comparison::new(&self.env, listing, other).await?;
        while let Some(differences) = comparison.next().await? {
            let (present, absent): (Vec<_>, Vec<_>) =
                differences.into_iter().partition(|difference| difference.ours.is_some());
            for removals in absent.chunks(limits::KEYS_IN_REQUEST) {
                let removals = removals.iter().map(|difference| (difference.key.clone(), None));
                self.send(removals.collect()).await?;
            }
            let keys = present.into_iter().map(|difference| difference.key).collect();
            let mut batches = Batches::new(&listing.snapshot, keys);
            while let Some(batch) = batches.next(&self.env).await? {
                self.send(batch).await?;
            }
        }
        Ok(())
    }

    async fn send(&self, records: Vec<(RecordKey, Option<Record>)>) -> Result<(), Failure> {
        self.peers.call(&self.receiver, Stage { transfer: self.id, records }).await
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.is_open {
            self.peers.tell(&self.receiver, AbandonTransfer(self.id));
        }
    }
}
