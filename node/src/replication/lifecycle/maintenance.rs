//! What a serving keeper does in the background: it repairs members, purges tombstones, and
//! prepares the shard's next move or split. All run one after another in one task, so no repair or
//! purge can overlap a plan.

use std::{collections::BTreeMap, time::Duration};

use kruh_messages::{
    Refusal, ShardPlan,
    overlay::{Mode, RouteAction},
};
use kruh_proto::{Id, Peer};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::leader_loop::Leader;
use crate::{
    platform::Failure,
    replication::{
        Keeper,
        acceptor::rules,
        leader::Term,
        reconfig::{MemberStatus, Situation, Transfer, Turn},
        repair::{purge, repair},
    },
    storage::Sums,
    sync::Backoff,
};

/// How often a keeper looks at its own state. That sends nothing unless something is due.
const INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::millis(20, 2000);
/// Nodes often come and go together, and one move is cheaper than several.
const MEMBERSHIP_PAUSE: Duration = Duration::from_millis(50);
/// In a large ring the answer to a publication is also how the keeper learns of new nodes.
const PUBLISH_INTERVAL: Duration = Duration::from_secs(10);
/// Digests are compared this often even if no member is known to lag.
const AUDIT_INTERVAL: Duration = Duration::from_secs(120);
const FULL_REPAIR_INTERVAL: Duration = Duration::from_secs(10);
const CONCURRENT_SWEEPS: usize = 4;

/// Has a node's repairs and purges take turns. Each holds a snapshot, a thread and some pages of keys,
/// and a member that returns calls for one in every shard at once.
pub(crate) struct Sweeps(Semaphore);

impl Default for Sweeps {
    fn default() -> Self {
        Self(Semaphore::new(CONCURRENT_SWEEPS))
    }
}

impl Sweeps {
    async fn in_turn(
        &self,
        sweep: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        let _turn = self.0.acquire().await.map_err(Failure::unavailable)?;
        sweep.await
    }
}

pub(crate) struct PreparedChange<'a> {
    pub plan: ShardPlan,
    /// What the new members have staged.
    pub copies: Vec<Transfer>,
    _permit: SemaphorePermit<'a>,
    _turn: Option<Turn<'a>>,
}

pub(crate) struct Maintenance<'a> {
    leader: &'a Leader,
    keeper: &'a Keeper,
    term: &'a Term,
    publish_at: Duration,
    audit_at: Duration,
    full_repair_at: BTreeMap<Id, Duration>,
    purge_at: Option<Duration>,
    /// The nodes around the shard as of the last publication, and the membership at that time.
    around: Option<(Vec<Peer>, u64)>,
    /// The last situation, if it called for no plan. This saves planning again, which is most of an
    /// idle keeper's work.
    settled_situation: Option<Situation>,
    last_turn: Option<Duration>,
}

impl<'a> Maintenance<'a> {
    pub fn new(leader: &'a Leader, keeper: &'a Keeper) -> Self {
        let now = keeper.term.env.now();
        Self {
            leader,
            keeper,
            term: &keeper.term,
            publish_at: now,
            audit_at: now + AUDIT_INTERVAL,
            full_repair_at: BTreeMap::new(),
            purge_at: None,
            around: None,
            settled_situation: None,
            last_turn: None,
        }
    }

    /// Returns when the shard is ready to move or split.
    pub async fn run(mut self) -> PreparedChange<'a> {
        let term = self.term;
        let Term { env, peers, .. } = term;
        let job = |name| self.leader.background.job(name, Some(term.shard.id.prefix));
        let repairing = job("repairing replicas");
        let changing = job("moving or splitting");
        let purging = job("purging tombstones");
        let mut backoff = RETRY;
        loop {
            let membership = peers.membership();
            // A change gets its turn even if a repair fails, since a move may be the cure for that.
            let repaired = self.repair_members().await;
            repairing.record(&repaired);
            let change = self.prepare_change().await;
            changing.record(&change);
            if let Ok(Some(change)) = change {
                return change;
            }
            let purged = self.purge_if_due().await;
            purging.record(&purged);
            match (repaired, change, purged) {
                (Ok(()), Ok(_), Ok(())) => backoff.reset(),
                _ => {
                    let retry_at = env.after(backoff.next(env));
                    env.before(retry_at, self.until_membership_changes(membership)).await;
                    continue;
                }
            }
            let needs_repair = || term.lagging().into_keys().any(|member| !peers.is_down(member));
            tokio::select! {
                biased;
                () = self.until_membership_changes(membership) => {}
                () = term.changed.until(needs_repair) => env.sleep(MEMBERSHIP_PAUSE).await,
                () = env.tick(INTERVAL) => {}
            }
        }
    }

    async fn until_membership_changes(&self, membership: u64) {
        let Term { env, peers, .. } = self.term;
        peers.changed.until(|| peers.membership() != membership).await;
        env.sleep(MEMBERSHIP_PAUSE).await;
    }

    async fn repair_members(&mut self) -> Result<(), Failure> {
        let term = self.term;
        let is_audit = term.env.now() >= self.audit_at;
        if is_audit {
            self.audit_at = term.env.after(AUDIT_INTERVAL);
        }
        let lagging = term.lagging();
        let mut outcome = Ok(());
        for member in term.others() {
            let misses = lagging.get(&member.id).copied();
            if (misses.is_none() && !is_audit) || term.peers.is_down(member.id) {
                continue;
            }
            // A full member cannot catch up, so it is only sent the deletes that it has missed, now and then.
            if !term.peers.has_room(member.id) {
                if self.full_repair_at.get(&member.id).is_some_and(|&at| term.env.now() < at) {
                    outcome = Err(Failure::from(Refusal::NoRoom).at(member).into());
                    continue;
                }
                self.full_repair_at.insert(member.id, term.env.after(FULL_REPAIR_INTERVAL));
            }
            if let Err(failure) = self.leader.sweeps.in_turn(repair(self.keeper, member)).await {
                term.mark_lagging(member.id);
                outcome = Err(failure.at(member).into());
            } else if let Some(misses) = misses {
                term.mark_repaired(member.id, misses);
            }
        }
        outcome
    }

    async fn purge_if_due(&mut self) -> Result<(), Failure> {
        let term = self.term;
        if self.totals()?.tombstones == 0 {
            self.purge_at = None;
            return Ok(());
        }
        let purge_at = *self.purge_at.get_or_insert(term.env.after(self.leader.tuning.purge_after));
        if term.env.now() >= purge_at && !term.has_member_down() {
            self.leader.sweeps.in_turn(purge(self.keeper)).await?;
            self.purge_at = None;
        }
        Ok(())
    }

    /// If the shard should move or split, does all that can be done while it still serves.
    async fn prepare_change(&mut self) -> Result<Option<PreparedChange<'a>>, Failure> {
        let Leader { reconfigurer, pacing, .. } = self.leader;
        let plan = self.wanted_plan().await?;
        self.keeper.set_changing(plan.is_some());
        let Some(plan) = plan else { return Ok(None) };
        let mut turn = None;
        if self.only_balances(&plan) {
            match pacing.try_turn(&mut self.last_turn) {
                Ok(granted) => turn = granted,
                Err(_) => return Ok(None),
            }
        }
        let permit = reconfigurer.permits.acquire().await.map_err(Failure::unavailable)?;
        let Some(plan) = self.wanted_plan().await? else { return Ok(None) };
        let copies = reconfigurer.copy_ahead(self.keeper, &plan).await?;
        // A plan cannot be cancelled once it is chosen, so this is the last chance to drop an
        // outdated one.
        if self.wanted_plan().await?.as_ref() != Some(&plan) {
            return Err(Failure::unavailable("placement changed while the shard was copied"));
        }
        Ok(Some(PreparedChange { plan, copies, _permit: permit, _turn: turn }))
    }

    /// Whether the plan only evens out the load: the shard has all its copies, on nodes that are up
    /// and mean to stay.
    fn only_balances(&self, plan: &ShardPlan) -> bool {
        let Term { peers, shard, .. } = self.term;
        let stays =
            |member: &Peer| !peers.is_down(member.id) && peers.mode(member.id) != Mode::Leaving;
        matches!(plan, ShardPlan::Move(next) if next.len() == shard.members.len())
            && shard.members.iter().all(stays)
    }

    async fn wanted_plan(&mut self) -> Result<Option<ShardPlan>, Failure> {
        let plan = self.placement_plan().await?;
        if plan.is_none() && self.keeper.wants_generation() {
            return Ok(Some(ShardPlan::Move(self.term.shard.members.clone())));
        }
        Ok(plan)
    }

    async fn placement_plan(&mut self) -> Result<Option<ShardPlan>, Failure> {
        let Term { peers, shard, .. } = self.term;
        let around = self.publish_if_due().await?;

        let status = |member: &Peer| MemberStatus {
            peer: peers.latest(member),
            down_for: peers.down_for(member.id),
            has_successor: peers.has_successor(member.id),
            is_leaving: peers.mode(member.id) == Mode::Leaving,
        };
        let situation = Situation {
            shard: shard.clone(),
            is_large: self.is_worth_splitting()?,
            statuses: shard.members.iter().map(status).collect(),
            around,
            replicas: peers.cluster.replicas,
        };
        if self.settled_situation.as_ref() == Some(&situation) {
            return Ok(None);
        }
        let plan = situation.plan(&self.leader.tuning);
        self.settled_situation = plan.is_none().then_some(situation);
        Ok(plan)
    }

    /// Publishes the shard's pointer, and returns the nodes around its position.
    async fn publish_if_due(&mut self) -> Result<Vec<Peer>, Failure> {
        let term = self.term;
        let membership = term.peers.membership();
        let whole_ring = self.leader.overlay.whole_ring();
        let is_stale = self.around.as_ref().is_none_or(|&(_, as_of)| as_of != membership);
        if term.env.now() >= self.publish_at || (is_stale && whole_ring.is_none()) {
            let position = term.shard.id.prefix.middle();
            let routed =
                self.leader.overlay.route(position, RouteAction::Publish(term.pointer())).await?;
            self.around = Some((routed.around, membership));
            self.publish_at = term.env.after(PUBLISH_INTERVAL);
        }
        Ok(match (whole_ring, &self.around) {
            (Some(all), _) => all,
            (None, Some((around, _))) => around.clone(),
            (None, None) => Vec::new(),
        })
    }

    /// No split divides one position, such as that of a busy key with all its receipts.
    fn is_worth_splitting(&self) -> Result<bool, Failure> {
        let snapshot = self.term.own_snapshot()?;
        let digests = &rules::replica(&snapshot, self.term.shard.id)?.digests;
        let bytes = digests.total().bytes;
        Ok(bytes > self.leader.tuning.shard_bytes
            && digests.buckets().all(|(_, sums)| sums.bytes <= bytes / 2))
    }

    fn totals(&self) -> Result<Sums, Failure> {
        Ok(rules::replica(&self.term.own_snapshot()?, self.term.shard.id)?.digests.total())
    }
}
