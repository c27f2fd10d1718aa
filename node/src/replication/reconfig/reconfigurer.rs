//! Carries out moves and splits, from one generation of a shard to the next.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use kruh_messages::{
    List, Pointer, Refusal, Shard, ShardId, ShardPlan,
    replication::{Nudge, PreVote, Purpose, Rebuild, Retire},
};
use kruh_proto::{Content, Id, Peer, Prefix};
use tokio::sync::Semaphore;

use super::{
    plan_key,
    transfer::{Source, Transfer},
};
use crate::{
    background::Background,
    peers::Peers,
    platform::{Env, Failure},
    replication::{
        Keeper,
        acceptor::{Acceptor, rules},
        directory::Directory,
        leader::Term,
    },
    storage::Stored,
    sync::{Backoff, Claims},
};

/// Moves and installs that a node drives at once, so that they leave room for clients.
const CONCURRENT_CHANGES: usize = 8;

const INSTALL_TRIES: u32 = 3;
const INSTALL_RETRY: Backoff = Backoff::millis(20, 200);
/// The old keeper gets this long to install the new members. After that the installed members also
/// send copies to their fellows.
const FELLOW_TIMEOUT: Duration = Duration::from_secs(1);
const FELLOW_RETRY: Backoff = Backoff::millis(200, 2000);

pub(crate) struct Reconfigurer {
    env: Env,
    peers: Arc<Peers>,
    acceptor: Arc<Acceptor>,
    directory: Arc<Directory>,
    background: Arc<Background>,
    pub permits: Semaphore,
    /// The installs under way, by the fellow and the parent of the shard that it lacks.
    fellow_installs: Claims<(Id, Option<Prefix>)>,
}

impl Reconfigurer {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        acceptor: Arc<Acceptor>,
        directory: Arc<Directory>,
        background: Arc<Background>,
    ) -> Self {
        Self {
            env,
            peers,
            acceptor,
            directory,
            background,
            fellow_installs: Claims::default(),
            permits: Semaphore::new(CONCURRENT_CHANGES),
        }
    }

    /// Copies the shard to the nodes that `plan` adds, while the keeper goes on serving.
    pub async fn copy_ahead(
        &self,
        keeper: &Keeper,
        plan: &ShardPlan,
    ) -> Result<Vec<Transfer>, Failure> {
        let ShardPlan::Move(members) = plan else { return Ok(Vec::new()) };
        let shard = &keeper.term.shard;
        let source = Source::new(&self.env, keeper.term.own_snapshot()?, shard.after(plan)).await?;
        let added = members.iter().filter(|node| !shard.members.includes(node.id));
        let stagings = added
            .map(|node| Transfer::stage(&self.env, &self.peers, node, &source, Purpose::CopyAhead));
        try_join_all(stagings.collect::<Vec<_>>()).await
    }

    /// Has the plan chosen by a keeper that is closed. A chosen plan cannot be cancelled. Before a
    /// split, the observers' records are copied to the second half.
    pub async fn commit_to(&self, keeper: &Keeper, plan: &ShardPlan) -> Result<(), Failure> {
        let prefix = keeper.shard().id.prefix;
        if let ShardPlan::Split = plan
            && let Some([first, second]) = prefix.children()
        {
            let snapshot = keeper.term.own_snapshot()?;
            let mut copies = Vec::new();
            for observer in &keeper.context.observers {
                let originals = observer.shard_records(first);
                for (original, copy) in originals.iter().zip(observer.shard_records(second)) {
                    // A tombstone outranks any copy from an earlier split that was cut short.
                    let live = self.acceptor.read_live(snapshot.clone(), original).await?;
                    copies.push((
                        copy,
                        live.map_or(Content::Tombstone, |live| Content::Value(live.value)),
                    ));
                }
            }
            keeper.close_with(copies).await?;
        }
        Ok(keeper.close_with(vec![(plan_key(prefix), Content::Value(plan.to_stored()))]).await?)
    }

    /// Installs the next generation from this keeper's records. `plan` is chosen.
    pub async fn finish(
        self: &Arc<Self>,
        term: &Term,
        plan: &ShardPlan,
        copies: Vec<Transfer>,
    ) -> Result<(), Failure> {
        let next = term.shard.after(plan);
        let source = Source::new(&self.env, term.own_snapshot()?, next.clone()).await?;
        // Installing itself ends this node's term, and the others still need the snapshot then.
        self.env.detach(self.clone().hand_over(term.shard.clone(), next, source, copies)).await
    }

    async fn hand_over(
        self: Arc<Self>,
        old: Shard,
        next: Vec<Shard>,
        source: Source,
        mut copies: Vec<Transfer>,
    ) -> Result<(), Failure> {
        let first = next.first().ok_or_else(|| Failure::unavailable("the plan names no shard"))?;
        let mut installs = FuturesUnordered::new();
        for member in first.members.iter() {
            let mut copy = None;
            if let Some(place) = copies.iter().position(|copy| copy.receiver.id == member.id) {
                copy = Some(copies.swap_remove(place));
            }
            installs.push(self.install(member, &source, copy));
        }
        let mut installed = 0;
        while let Some(result) = installs.next().await {
            if result.is_err() {
                continue;
            }
            installed += 1;
            if installed >= first.members.majority() {
                for shard in &next {
                    self.nudge_members(shard);
                }
            }
        }
        if installed < first.members.majority() {
            return Err(Failure::unavailable("too few of the new members could be installed"));
        }
        for shard in &next {
            self.directory.learn(Pointer { shard: shard.clone(), keeper: None });
        }
        for member in old.members.iter().filter(|member| !first.members.includes(member.id)) {
            let _ = self.peers.call(member, Retire(first.id)).await;
        }
        Ok(())
    }

    async fn install(
        &self,
        member: &Peer,
        source: &Source,
        mut copy: Option<Transfer>,
    ) -> Result<(), Failure> {
        let mut backoff = INSTALL_RETRY;
        loop {
            let install = async {
                let transfer = match copy.take() {
                    Some(mut copy) => {
                        copy.catch_up(source).await?;
                        copy
                    }
                    None => {
                        Transfer::stage(&self.env, &self.peers, member, source, Purpose::HandOver)
                            .await?
                    }
                };
                transfer.install().await
            };
            match install.await {
                Err(_) if backoff.tries() + 1 < INSTALL_TRIES && !self.peers.is_down(member.id) => {
                    backoff.pause(&self.env).await;
                }
                result => return result,
            }
        }
    }

    /// Keeps trying until `fellow`, another member of this node's shard, has been installed. If
    /// that were left to the old keeper, which may be gone, neither generation might ever have a
    /// majority again.
    pub async fn install_fellow(&self, shard: &Shard, fellow: &Peer) {
        self.env.sleep(FELLOW_TIMEOUT).await;
        let mut backoff = FELLOW_RETRY;
        let job = self.background.job("installing a new member", Some(shard.id.prefix));
        loop {
            if self.peers.is_down(fellow.id) {
                // The status names a node that is down, so that is not reported twice.
                job.succeed();
                self.peers.changed.until(|| !self.peers.is_down(fellow.id)).await;
            }
            match self.peers.call(fellow, PreVote(shard.id)).await {
                Ok(_) => return,
                Err(Failure::Refused(Refusal::Mark(mark))) if mark >= shard.id.generation => return,
                Err(Failure::Refused(Refusal::Mark(_))) => {
                    let sent = self.send_own_replica(shard, fellow).await;
                    job.record(&sent);
                    if sent.is_ok() {
                        return self.nudge_members(shard);
                    }
                }
                Err(_) => {}
            }
            backoff.pause(&self.env).await;
        }
    }

    async fn send_own_replica(&self, shard: &Shard, fellow: &Peer) -> Result<(), Failure> {
        // Siblings that may come from one split go together, since installing either takes the
        // whole parent away. So their two tasks must not both send.
        let parent = shard.id.prefix.parent();
        let _sending = self.fellow_installs.claim((fellow.id, parent)).ok_or(Refusal::Busy)?;
        let _permit = self.permits.acquire().await;
        let snapshot = self.acceptor.snapshot();
        rules::replica(&snapshot, shard.id)?;
        if shard.id.is_rebuilt() {
            // A copy would replace the fellow's own records, which may be the better ones.
            let shards = snapshot.replicas().map(|replica| &replica.shard).filter(|other| {
                other.id.generation == shard.id.generation && other.members.includes(fellow.id)
            });
            return self.peers.call(fellow, Rebuild(List(shards.cloned().collect()))).await;
        }
        let prefixes = match parent.and_then(Prefix::children) {
            Some(halves) => Vec::from(halves),
            None => vec![shard.id.prefix],
        };
        let mut shards = Vec::new();
        for prefix in prefixes {
            if let Some(half) = snapshot.replica(ShardId { prefix, ..shard.id })
                && half.shard.members.are(&shard.members)
            {
                shards.push(half.shard.clone());
            }
        }
        let source = Source::new(&self.env, snapshot.clone(), shards).await?;
        let transfer =
            Transfer::stage(&self.env, &self.peers, fellow, &source, Purpose::CatchUp).await?;
        transfer.install().await
    }

    pub fn nudge_members(&self, shard: &Shard) {
        for member in shard.members.iter() {
            self.peers.tell(member, Nudge(shard.id));
        }
    }
}
