//! The sending side of a transfer: makes another node's staged copy equal to a snapshot, by sending
//! only what differs, and then has it installed.

use std::{io, sync::Arc};

use kruh_proto::{
    Peer, Shard,
    peer::{Purpose, ReplicationRequest, Response, Transfer as Step},
};

use super::{compare::Listing, member::Batches, request};
use crate::{
    overlay::Overlay,
    seam::{Env, Failure, answer, done},
    storage::Snapshot,
};

/// The shards to install, each with the records that it starts from.
#[derive(Clone)]
pub(super) struct Source(Vec<(Shard, Listing)>);

impl Source {
    pub async fn new(env: &Env, snapshot: Snapshot, shards: Vec<Shard>) -> io::Result<Self> {
        let part = move |shard: Shard| {
            let listing = Listing::of_prefix(snapshot.clone(), shard.id.prefix)?.without_plan()?;
            Ok((shard, listing))
        };
        env.blocking(|| shards.into_iter().map(part).collect::<io::Result<_>>()).await.map(Self)
    }
}

/// Dropping it frees what the receiver has staged.
pub(super) struct Transfer {
    pub receiver: Peer,
    env: Env,
    overlay: Arc<Overlay>,
    number: u64,
    /// What the receiver has staged. It lacks the shards that the receiver is past.
    staged: Vec<Listing>,
    is_open: bool,
}

impl Transfer {
    /// Opens a transfer and stages `source`.
    pub async fn stage(
        env: &Env,
        overlay: &Arc<Overlay>,
        receiver: &Peer,
        source: &Source,
        purpose: Purpose,
    ) -> Result<Self, Failure> {
        let mut transfer = Self {
            receiver: receiver.clone(),
            env: env.clone(),
            overlay: overlay.clone(),
            number: env.random(),
            staged: Vec::new(),
            is_open: true,
        };
        let shards = source.0.iter().map(|(shard, _)| shard.clone()).collect();
        let bytes = source.0.iter().map(|(_, listing)| listing.tally.total().bytes).sum();
        let opened = answer!(transfer.send(Step::Open { shards, bytes, purpose }).await, Opened)?;
        for (shard, listing) in
            source.0.iter().filter(|(shard, _)| opened.contains(&shard.id.prefix))
        {
            let ask = |compare| transfer.send(Step::Compare(shard.id.prefix, compare));
            transfer.send_differences(listing, ask).await?;
            transfer.staged.push(listing.clone());
        }
        transfer.is_open = !transfer.staged.is_empty();
        Ok(transfer)
    }

    /// Brings the staged copy up to a later snapshot of the same shards.
    pub async fn catch_up(&mut self, source: &Source) -> Result<(), Failure> {
        for at in 0..self.staged.len() {
            let earlier = &self.staged[at];
            let same = source.0.iter().find(|(shard, _)| shard.id.prefix == earlier.tally.prefix());
            let (_, later) = same.expect("a plan's shards do not change");
            self.send_differences(later, |compare| earlier.answer(&self.env, compare)).await?;
            self.staged[at] = later.clone();
        }
        Ok(())
    }

    /// On success the receiver has installed each shard, now or before, or a later generation.
    pub async fn install(mut self) -> Result<(), Failure> {
        if self.is_open {
            let digests =
                self.staged.iter().map(|listing| (listing.tally.prefix(), listing.digest()));
            done(self.send(Step::Install(digests.collect())).await)?;
            self.is_open = false;
        }
        Ok(())
    }

    async fn send_differences<F>(
        &self,
        listing: &Listing,
        ask: impl Fn(kruh_proto::peer::Compare) -> F,
    ) -> Result<(), Failure>
    where
        F: Future<Output = Result<Response, Failure>>,
    {
        let differences = listing.differences(&self.env, ask).await?;
        let (present, absent): (Vec<_>, Vec<_>) =
            differences.into_iter().partition(|difference| difference.ours.is_some());
        for removals in absent.chunks(kruh_proto::limits::KEYS_IN_REQUEST) {
            let removals = removals.iter().map(|difference| (difference.key.clone(), None));
            self.send(Step::Stage(removals.collect())).await?;
        }
        let keys = present.into_iter().map(|difference| difference.key).collect();
        let mut batches = Batches::new(&listing.snapshot, keys);
        while let Some(batch) = batches.next(&self.env).await? {
            self.send(Step::Stage(batch)).await?;
        }
        Ok(())
    }

    async fn send(&self, step: Step) -> Result<Response, Failure> {
        self.overlay
            .call(&self.receiver, &request(ReplicationRequest::Transfer(self.number, step)))
            .await
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.is_open {
            let abandon = ReplicationRequest::Transfer(self.number, Step::Abandon);
            self.overlay.tell(&self.receiver, request(abandon));
        }
    }
}
