//! A term from start to end: the takeover, the chores of a serving keeper, and the way out.
//!
//! The chores run one after another in one task. So no repair or purge can overlap a plan.

use std::{sync::Arc, time::Duration};

use kruh_proto::{
    Peer, Plan,
    peer::{Errand, Mode, ReplicationRequest},
};
use tokio::sync::SemaphorePermit;

use super::{
    Replication,
    expiry::Bequest,
    keeper::Keeper,
    pacing::Turn,
    placement::{Incumbent, Situation},
    repair::{purge, repair},
    request, rules,
    seats::{Office, Seat},
    takeover::take_over,
    term::Term,
    transfer::Transfer,
};
use crate::seam::{Backoff, Failure};

/// How often a keeper looks at its own state. That sends nothing unless something is due.
const CHORE_INTERVAL: Duration = Duration::from_secs(1);
const CHORE_RETRY: Backoff = Backoff::millis(20, 2000);
/// Nodes often come and go together, and one move is cheaper than several.
const MEMBERSHIP_PAUSE: Duration = Duration::from_millis(50);
/// In a large ring the answer to a publication is also how the keeper learns of new nodes.
const PUBLISH_INTERVAL: Duration = Duration::from_secs(10);
/// Digests are compared this often even if no member is known to lag.
const AUDIT_INTERVAL: Duration = Duration::from_secs(120);

/// Why a keeper stops serving of its own accord.
enum Exit<'a> {
    Stop,
    /// Its own tombstones can be purged only in a later epoch.
    Renew,
    Change(Plan, Vec<Transfer>, (SemaphorePermit<'a>, Option<Turn<'a>>)),
}

/// When the chores that go by the clock are due.
struct Schedule {
    publish_at: Duration,
    audit_at: Duration,
    purge_at: Option<Duration>,
    /// The term began in order to purge. What that purge leaves is new, and can wait its turn.
    is_renewal: bool,
    /// The nodes around the shard as of the last publication, and the membership at that time.
    around: Option<(Vec<Peer>, u64)>,
    /// The last situation, if it called for no plan. Planning is most of an idle keeper's work.
    at_rest: Option<Situation>,
    last_turn: Option<Duration>,
}

/// Ends the term and vacates the office however leading ends, also when its task is dropped.
struct Tenure<'a>(&'a Seat, Arc<Term>);

impl Drop for Tenure<'_> {
    fn drop(&mut self) {
        self.1.end();
        *self.0.office.lock() = Office::Vacant;
        self.1.overlay.count_resignation();
    }
}

impl Replication {
    /// Takes the shard over in `round`, and leads it for as long as possible. Tells whether it
    /// got as far as serving.
    pub(super) async fn lead(self: &Arc<Self>, seat: &Seat, mut round: u64) -> bool {
        let (mut is_renewal, mut has_served, mut bequest) = (false, false, None);
        loop {
            let term = Arc::new(Term::new(seat.shard.clone(), round, self));
            let _tenure = Tenure(seat, term.clone());
            *seat.office.lock() = Office::Candidate;
            let renews = tokio::select! {
                biased;
                () = term.watch() => Ok(false),
                renews = self.run_term(seat, &term, is_renewal, &mut bequest) => renews,
            };
            if let Some(keeper) = seat.keeper() {
                keeper.journal.close();
                has_served = true;
            }
            match renews {
                Ok(true) => (round, is_renewal) = (round.saturating_add(1), true),
                Ok(false) => break,
                Err(failure) => {
                    tracing::debug!(shard = ?seat.shard.id, round, "term failed: {failure}");
                    break;
                }
            }
        }
        self.nudge_members(&seat.shard);
        has_served
    }

    /// Returns whether to take over again at once.
    async fn run_term(
        self: &Arc<Self>,
        seat: &Seat,
        term: &Arc<Term>,
        is_renewal: bool,
        bequest: &mut Option<Bequest>,
    ) -> Result<bool, Failure> {
        if let Some(plan) = take_over(term).await? {
            return self.finish(term, &plan, Vec::new()).await.map(|()| false);
        }
        tracing::debug!(shard = ?term.shard.id, round = term.round, "took over");
        self.env.metrics.takeovers.inc_by((!is_renewal).into());
        let keeper = Arc::new(Keeper::new(term.clone(), self.confirmer.clone()));
        self.expire_overdue(&keeper, bequest.take()).await?;
        *seat.office.lock() = Office::Keeper(keeper.clone());
        let pointer = term.pointer();
        self.learn(pointer.clone());
        for member in term.others() {
            self.overlay.tell(member, request(ReplicationRequest::Announce(pointer.clone())));
        }

        let exit = tokio::select! {
            biased;
            () = self.overlay.changed.until(|| self.is_stopping()) => Exit::Stop,
            exit = self.serve(&keeper, is_renewal) => exit,
            never = self.keep_expiring(&keeper) => never,
        };
        match exit {
            Exit::Stop => keeper.close().await.map(|()| false).map_err(Failure::from),
            Exit::Renew => {
                keeper.close().await?;
                *bequest = keeper.bequeath();
                Ok(true)
            }
            Exit::Change(plan, copies, _permit) => {
                tracing::debug!(shard = ?term.shard.id, "changing by {plan:?}");
                self.env.metrics.shard_changes.inc();
                self.commit_to(&keeper, &plan).await?;
                self.finish(term, &plan, copies).await.map(|()| false)
            }
        }
    }

    async fn serve(&self, keeper: &Keeper, is_renewal: bool) -> Exit<'_> {
        let (term, now) = (&keeper.term, self.env.now());
        let mut schedule = Schedule {
            publish_at: now,
            audit_at: now + AUDIT_INTERVAL,
            purge_at: is_renewal.then_some(now),
            is_renewal,
            around: None,
            at_rest: None,
            last_turn: None,
        };
        let mut backoff = CHORE_RETRY;
        loop {
            let membership = self.overlay.membership();
            keeper.journal.forget_idle();
            // Each chore gets its turn even if another fails: a move may be the cure for that.
            let repaired = self.repair_members(keeper, &mut schedule).await;
            let exit = match self.prepare_change(keeper, &mut schedule).await {
                Ok(None) => self.purge_if_due(keeper, &mut schedule).await,
                change => change,
            };
            match (exit, repaired) {
                (Ok(Some(exit)), _) => return exit,
                (Ok(None), Ok(())) => backoff.reset(),
                (Err(failure), _) | (_, Err(failure)) => {
                    tracing::debug!(shard = ?term.shard.id, "a chore failed: {failure}");
                    let retry_at = self.env.after(backoff.next(&self.env));
                    self.env.before(retry_at, self.until_membership_changes(membership)).await;
                    continue;
                }
            }
            let needs_repair =
                || term.lagging().into_keys().any(|member| !self.overlay.is_down(member));
            tokio::select! {
                biased;
                () = self.until_membership_changes(membership) => {}
                () = term.changed.until(needs_repair) => self.env.sleep(MEMBERSHIP_PAUSE).await,
                () = self.env.tick(CHORE_INTERVAL) => {}
            }
        }
    }

    async fn until_membership_changes(&self, membership: u64) {
        self.overlay.changed.until(|| self.overlay.membership() != membership).await;
        self.env.sleep(MEMBERSHIP_PAUSE).await;
    }

    async fn repair_members(
        &self,
        keeper: &Keeper,
        schedule: &mut Schedule,
    ) -> Result<(), Failure> {
        let term = &keeper.term;
        let is_audit = self.env.now() >= schedule.audit_at;
        if is_audit {
            schedule.audit_at = self.env.after(AUDIT_INTERVAL);
        }
        let (lagging, mut outcome) = (term.lagging(), Ok(()));
        for member in term.others() {
            let reasons = lagging.get(&member.id).copied();
            if (reasons.is_none() && !is_audit) || self.overlay.is_down(member.id) {
                continue;
            }
            match repair(keeper, member).await {
                Ok(()) => {
                    reasons.into_iter().for_each(|reasons| term.mark_repaired(member.id, reasons))
                }
                Err(failure) => {
                    term.mark_lagging(member.id);
                    outcome = Err(failure);
                }
            }
        }
        outcome
    }

    async fn purge_if_due(
        &self,
        keeper: &Keeper,
        schedule: &mut Schedule,
    ) -> Result<Option<Exit<'_>>, Failure> {
        let term = &keeper.term;
        let tombstones = || {
            Ok::<_, Failure>(
                rules::replica(&term.own_snapshot()?, term.shard.id)?.tally.total().tombstones,
            )
        };
        if tombstones()? == 0 {
            schedule.purge_at = None;
            return Ok(None);
        }
        let purge_at = *schedule.purge_at.get_or_insert(self.env.after(self.tuning.purge_after));
        let are_all_here =
            term.lagging().is_empty() && !term.others().any(|other| self.overlay.is_down(other.id));
        if self.env.now() < purge_at || !are_all_here {
            return Ok(None);
        }
        purge(keeper).await?;
        schedule.purge_at = None;
        let was_renewal = std::mem::take(&mut schedule.is_renewal);
        Ok((tombstones()? > 0 && !was_renewal).then_some(Exit::Renew))
    }

    /// If the shard should move or split, does all that can be done while it still serves.
    async fn prepare_change(
        &self,
        keeper: &Keeper,
        schedule: &mut Schedule,
    ) -> Result<Option<Exit<'_>>, Failure> {
        let plan = self.wanted_plan(keeper, schedule).await?;
        keeper.set_changing(plan.is_some());
        let Some(plan) = plan else { return Ok(None) };
        let turn = match self.only_balances(keeper, &plan) {
            true => self.pacing.try_turn(&mut schedule.last_turn),
            false => Ok(None),
        };
        let Ok(turn) = turn else { return Ok(None) };
        let permit = self.change_permits.acquire().await.map_err(Failure::unavailable)?;
        let Some(plan) = self.wanted_plan(keeper, schedule).await? else { return Ok(None) };
        let copies = self.copy_ahead(keeper, &plan).await?;
        // A chosen plan must be seen through, so it is dropped now if the nodes have changed.
        if self.wanted_plan(keeper, schedule).await?.as_ref() != Some(&plan) {
            return Err(Failure::unavailable("placement changed while the shard was copied"));
        }
        Ok(Some(Exit::Change(plan, copies, (permit, turn))))
    }

    /// Whether the shard has all its copies, on nodes that mean to stay, and the plan moves one.
    fn only_balances(&self, keeper: &Keeper, plan: &Plan) -> bool {
        let members = &keeper.shard().members;
        let stays = |id| !self.overlay.is_down(id) && self.overlay.mode(id) != Mode::Leaving;
        matches!(plan, Plan::Move(next) if next.len() == members.len())
            && members.iter().all(|member| stays(member.id))
    }

    async fn wanted_plan(
        &self,
        keeper: &Keeper,
        schedule: &mut Schedule,
    ) -> Result<Option<Plan>, Failure> {
        let renewal =
            || keeper.wants_generation().then(|| Plan::Move(keeper.shard().members.clone()));
        Ok(self.placement_plan(&keeper.term, schedule).await?.or_else(renewal))
    }

    async fn placement_plan(
        &self,
        term: &Term,
        schedule: &mut Schedule,
    ) -> Result<Option<Plan>, Failure> {
        let around = self.publish_if_due(term, schedule).await?;
        let total = rules::replica(&term.own_snapshot()?, term.shard.id)?.tally.total();
        let incumbent = |member: &Peer| Incumbent {
            peer: self.overlay.latest(member),
            down_for: self.overlay.down_for(member.id),
            is_leaving: self.overlay.mode(member.id) == Mode::Leaving,
        };
        let situation = Situation {
            shard: term.shard.clone(),
            is_large: total.bytes > self.tuning.shard_bytes && total.records > 1,
            incumbents: term.shard.members.iter().map(incumbent).collect(),
            around,
            replicas: self.overlay.cluster.replicas,
        };
        if schedule.at_rest.as_ref() == Some(&situation) {
            return Ok(None);
        }
        let plan = situation.plan(&self.tuning);
        schedule.at_rest = plan.is_none().then_some(situation);
        Ok(plan)
    }

    /// Publishes the shard's pointer, as in Tapestry, and returns the nodes around its position.
    async fn publish_if_due(
        &self,
        term: &Term,
        schedule: &mut Schedule,
    ) -> Result<Vec<Peer>, Failure> {
        let (membership, whole_ring) = (self.overlay.membership(), self.overlay.whole_ring());
        let is_stale = schedule.around.as_ref().is_none_or(|&(_, as_of)| as_of != membership);
        if self.env.now() >= schedule.publish_at || (is_stale && whole_ring.is_none()) {
            let position = term.shard.id.prefix.middle();
            let routed = self.overlay.route(position, Errand::Publish(term.pointer())).await?;
            schedule.around = Some((routed.around, membership));
            schedule.publish_at = self.env.after(PUBLISH_INTERVAL);
        }
        Ok(whole_ring.or_else(|| Some(schedule.around.clone()?.0)).unwrap_or_default())
    }
}
