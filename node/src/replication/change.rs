//! Moves and splits: UMS's direct hand-over, from one generation of a shard to the next.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use kruh_proto::{
    Content, Peer, Plan, Pointer, RecordKey, Shard, codec,
    peer::{Purpose, Refusal, ReplicationRequest},
};

use super::{
    Replication,
    keeper::Keeper,
    request,
    term::Term,
    transfer::{Source, Transfer},
};
use crate::seam::{Backoff, Failure, done};

const INSTALL_TRIES: u32 = 3;
const INSTALL_RETRY: Backoff = Backoff::millis(20, 200);
/// The old keeper gets this long to install everyone, before their fellows send copies too.
const FELLOW_PATIENCE: Duration = Duration::from_secs(1);
const FELLOW_RETRY: Backoff = Backoff::millis(200, 2000);

impl Replication {
    /// Copies the shard to the nodes that `plan` adds, while the keeper goes on serving.
    pub(super) async fn copy_ahead(
        &self,
        keeper: &Keeper,
        plan: &Plan,
    ) -> Result<Vec<Transfer>, Failure> {
        let Plan::Move(members) = plan else { return Ok(Vec::new()) };
        let shard = &keeper.term.shard;
        let source = Source::new(&self.env, keeper.term.own_snapshot()?, shard.after(plan)).await?;
        let added = members.iter().filter(|node| !shard.members.includes(node.id));
        let stagings = added.map(|node| {
            Transfer::stage(&self.env, &self.overlay, node, &source, Purpose::CopyAhead)
        });
        try_join_all(stagings.collect::<Vec<_>>()).await
    }

    /// Stops serving and has the plan chosen. From here on it cannot be cancelled.
    pub(super) async fn commit_to(&self, keeper: &Keeper, plan: &Plan) -> Result<(), Failure> {
        let prefix = keeper.shard().id.prefix;
        keeper.close().await?;
        // Both halves must go on maintaining the shard's indexes.
        if let (Plan::Split, Some([first, second])) = (plan, prefix.children())
            && let Some(record) =
                keeper.term.own_snapshot()?.record(&RecordKey::registration(first))?
        {
            keeper.close_with(RecordKey::registration(second), record.content).await?;
        }
        Ok(keeper.close_with(RecordKey::plan(prefix), Content::Value(codec::encode(plan))).await?)
    }

    /// Installs the next generation from this keeper's records. `plan` is chosen.
    pub(super) async fn finish(
        self: &Arc<Self>,
        term: &Term,
        plan: &Plan,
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
            let copy = copies.iter().position(|copy| copy.receiver.id == member.id);
            installs.push(self.install(member, &source, copy.map(|at| copies.swap_remove(at))));
        }
        let mut installed = 0;
        while let Some(result) = installs.next().await {
            installed += usize::from(result.is_ok());
            if result.is_ok() && installed >= first.members.majority() {
                next.iter().for_each(|shard| self.nudge_members(shard));
            }
        }
        if installed < first.members.majority() {
            return Err(Failure::unavailable("too few of the new members could be installed"));
        }
        for shard in &next {
            self.learn(Pointer { shard: shard.clone(), keeper: None });
        }
        for member in old.members.iter().filter(|member| !first.members.includes(member.id)) {
            let _ = self.overlay.call(member, &request(ReplicationRequest::Retire(first.id))).await;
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
                    Some(mut copy) => copy.catch_up(source).await.map(|()| copy)?,
                    None => {
                        Transfer::stage(&self.env, &self.overlay, member, source, Purpose::HandOver)
                            .await?
                    }
                };
                transfer.install().await
            };
            match install.await {
                Err(_)
                    if backoff.tries() + 1 < INSTALL_TRIES && !self.overlay.is_down(member.id) =>
                {
                    backoff.pause(&self.env).await;
                }
                result => return result,
            }
        }
    }

    /// Keeps trying until `fellow` has been installed. Left to the old keeper, which may be gone,
    /// neither generation might ever have a majority again.
    pub(super) async fn install_fellow(&self, shard: &Shard, fellow: &Peer) {
        self.env.sleep(FELLOW_PATIENCE).await;
        let mut backoff = FELLOW_RETRY;
        loop {
            self.overlay.changed.until(|| !self.overlay.is_down(fellow.id)).await;
            match self.overlay.call(fellow, &request(ReplicationRequest::Survey(shard.id))).await {
                Ok(_) => return,
                Err(Failure::Refused(Refusal::Mark(mark))) if mark >= shard.id.generation => return,
                Err(Failure::Refused(Refusal::Mark(_))) => {
                    match self.send_own_replica(shard, fellow).await {
                        Ok(()) => return self.nudge_members(shard),
                        Err(failure) => {
                            tracing::debug!(shard = ?shard.id, "cannot install {}: {failure}", fellow.address)
                        }
                    }
                }
                Err(_) => {}
            }
            backoff.pause(&self.env).await;
        }
    }

    async fn send_own_replica(&self, shard: &Shard, fellow: &Peer) -> Result<(), Failure> {
        // Siblings that may come from one split go together, since installing either takes the
        // whole parent away. So their two seats must not both send.
        let parent = shard.id.prefix.parent();
        let _sending = (self.fellow_installs.claim((fellow.id, parent)))
            .ok_or_else(|| Failure::unavailable("its sibling is being sent"))?;
        let _permit = self.change_permits.acquire().await;
        let snapshot = self.member.snapshot();
        super::rules::replica(&snapshot, shard.id)?;
        if shard.id.is_rebuilt() {
            // A copy would replace the fellow's own records, which may be the better ones.
            let shards = snapshot.replicas().map(|replica| &replica.shard).filter(|other| {
                other.id.generation == shard.id.generation && other.members.includes(fellow.id)
            });
            let rebuild = request(ReplicationRequest::Rebuild(shards.cloned().collect()));
            return done(self.overlay.call(fellow, &rebuild).await);
        }
        let halves = parent.and_then(|parent| parent.children());
        let shards =
            halves.map_or(vec![shard.id.prefix], Vec::from).into_iter().filter_map(|prefix| {
                let half = snapshot.replica(kruh_proto::ShardId { prefix, ..shard.id })?;
                half.shard.members.are(&shard.members).then(|| half.shard.clone())
            });
        let source = Source::new(&self.env, snapshot.clone(), shards.collect()).await?;
        Transfer::stage(&self.env, &self.overlay, fellow, &source, Purpose::CatchUp)
            .await?
            .install()
            .await
    }

    pub(super) fn nudge_members(&self, shard: &Shard) {
        for member in shard.members.iter() {
            self.overlay.tell(member, request(ReplicationRequest::Nudge(shard.id)));
        }
    }
}
