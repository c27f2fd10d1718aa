//! A term from start to end: the takeover, the time in which the keeper serves, and the way out.

use std::sync::Arc;

use kruh_messages::{overlay::Mode, replication::Announce};

use super::{
    maintenance::{Exit, Maintenance},
    role::{ReplicaRole, ReplicaState},
};
use crate::{
    background::{Background, Job},
    overlay::Overlay,
    platform::Failure,
    replication::{
        Keeper,
        directory::Directory,
        leader::{Expirer, ExpiryHandOver, KeeperContext, Term, take_over},
        observer::ShardObserver,
        reconfig::{Pacing, Reconfigurer},
    },
    tuning::Tuning,
};

pub(crate) struct Leader {
    pub keepers: Arc<KeeperContext>,
    pub reconfigurer: Arc<Reconfigurer>,
    pub directory: Arc<Directory>,
    pub overlay: Arc<Overlay>,
    pub pacing: Arc<Pacing>,
    pub background: Arc<Background>,
    pub tuning: Tuning,
}

/// What follows a term.
enum AfterTerm {
    StepDown,
    /// This node takes over again at once.
    Renew(Option<ExpiryHandOver>),
}

/// Ends the term and gives up the role however leading ends, also when its task is dropped.
struct TermGuard<'a> {
    state: &'a ReplicaState,
    term: &'a Term,
    observers: &'a [Arc<dyn ShardObserver>],
}

impl Drop for TermGuard<'_> {
    fn drop(&mut self) {
        self.term.end();
        *self.state.role.lock() = ReplicaRole::Leaderless;
        self.term.peers.count_resignation();
        for observer in self.observers {
            observer.term_ended(self.term.id());
        }
    }
}

impl Leader {
    /// Takes the shard over, and leads it for as long as possible. Tells whether this node got as
    /// far as serving.
    pub async fn lead(&self, state: &ReplicaState, first: Term, job: &Job) -> bool {
        let mut term = Arc::new(first);
        let mut previous = AfterTerm::StepDown;
        let mut has_served = false;
        loop {
            let guard = TermGuard { state, term: &term, observers: &self.keepers.observers };
            *state.role.lock() = ReplicaRole::Candidate;
            let outcome = tokio::select! {
                biased;
                () = term.until_must_step_down() => match state.keeper() {
                    Some(_) => Ok(AfterTerm::StepDown),
                    None => Err(Failure::unavailable("the term ended before it could serve")),
                },
                outcome = self.run_term(state, &term, previous, job) => outcome,
            };
            has_served |= state.keeper().is_some();
            drop(guard);
            job.record(&outcome);
            let Ok(renewal @ AfterTerm::Renew(_)) = outcome else { break };
            previous = renewal;
            term = Arc::new(term.next());
        }
        self.reconfigurer.nudge_members(&state.shard);
        has_served
    }

    /// `previous` is how this node's previous term ended.
    async fn run_term(
        &self,
        state: &ReplicaState,
        term: &Arc<Term>,
        previous: AfterTerm,
        job: &Job,
    ) -> Result<AfterTerm, Failure> {
        let Term { env, peers, shard, .. } = &**term;
        if let Some(plan) = take_over(term, &self.keepers.proposer).await? {
            self.reconfigurer.finish(term, &plan, Vec::new()).await?;
            return Ok(AfterTerm::StepDown);
        }
        tracing::debug!(shard = ?shard.id, round = term.round, "took over");
        let (is_renewal, hand_over) = match previous {
            AfterTerm::Renew(hand_over) => (true, hand_over),
            AfterTerm::StepDown => (false, None),
        };
        if !is_renewal {
            env.metrics.takeovers.inc();
        }
        let keeper = Arc::new(Keeper::new(term.clone(), self.keepers.clone()));
        let expirer = Expirer { keeper: &keeper };
        expirer.expire_overdue(hand_over).await?;
        *state.role.lock() = ReplicaRole::Keeper(keeper.clone());
        job.succeed();
        let pointer = term.pointer();
        self.directory.learn(pointer.clone());
        for member in term.others() {
            peers.tell(member, Announce(pointer.clone()));
        }

        let expiry_job = self.background.job("deleting expired keys", Some(shard.id.prefix));
        let exit = tokio::select! {
            biased;
            () = peers.changed.until(|| peers.mode(peers.me.id) == Mode::Stopping) => Exit::Stop,
            exit = Maintenance::new(self, &keeper, is_renewal).run() => exit,
            never = expirer.keep_expiring(expiry_job) => never,
        };
        keeper.close().await?;
        match exit {
            Exit::Stop => Ok(AfterTerm::StepDown),
            Exit::Renew => Ok(AfterTerm::Renew(expirer.hand_over())),
            Exit::Change(change) => {
                tracing::debug!(shard = ?shard.id, "changing by {:?}", change.plan);
                env.metrics.shard_changes.inc();
                self.reconfigurer.commit_to(&keeper, &change.plan).await?;
                self.reconfigurer.finish(term, &change.plan, change.copies).await?;
                Ok(AfterTerm::StepDown)
            }
        }
    }
}
