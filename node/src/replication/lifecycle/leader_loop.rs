//! A term from start to end: the takeover, the time in which the keeper serves, and the way out.

use std::{sync::Arc, time::Duration};

use kruh_messages::{overlay::Mode, replication::Announce};

use super::{
    maintenance::{Maintenance, Sweeps},
    role::{ReplicaRole, ReplicaState},
};
use crate::{
    background::{Background, Job},
    overlay::Overlay,
    platform::Failure,
    replication::{
        Keeper,
        directory::Directory,
        leader::{Expirer, KeeperContext, Term, take_over},
        observer::ShardObserver,
        reconfig::{Pacing, Reconfigurer},
    },
    tuning::Tuning,
};

const LAST_RESORT_TERM: Duration = Duration::from_secs(5);

pub(crate) struct Leader {
    pub keepers: Arc<KeeperContext>,
    pub reconfigurer: Arc<Reconfigurer>,
    pub directory: Arc<Directory>,
    pub overlay: Arc<Overlay>,
    pub pacing: Arc<Pacing>,
    pub background: Arc<Background>,
    pub tuning: Tuning,
    pub sweeps: Sweeps,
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
        if self.state.keeper().is_some() {
            self.term.peers.add_keepers(-1);
        }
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
    pub async fn lead(&self, state: &ReplicaState, term: Term, job: &Job) -> bool {
        let term = Arc::new(term);
        let guard = TermGuard { state, term: &term, observers: &self.keepers.observers };
        *state.role.lock() = ReplicaRole::Candidate;
        state.set_heir(None);
        let outcome = tokio::select! {
            biased;
            () = term.until_must_step_down() => match state.keeper() {
                Some(_) => Ok(()),
                None => Err(Failure::unavailable("the term ended before it could serve")),
            },
            outcome = self.run_term(state, &term, job) => outcome,
        };
        let has_served = state.keeper().is_some();
        drop(guard);
        job.record(&outcome);
        self.reconfigurer.nudge_members(&state.shard);
        has_served
    }

    async fn run_term(
        &self,
        state: &ReplicaState,
        term: &Arc<Term>,
        job: &Job,
    ) -> Result<(), Failure> {
        let Term { env, peers, shard, .. } = &**term;

        let began_as_last_resort = peers.has_fitter(&shard.members);
        if let Some(plan) = take_over(term, &self.keepers.proposer).await? {
            return self.reconfigurer.finish(term, &plan, Vec::new()).await;
        }
        tracing::debug!(shard = ?shard.id, round = term.round, "took over");
        env.metrics.takeovers.inc();
        let keeper = Arc::new(Keeper::new(term.clone(), self.keepers.clone()).await?);
        for observer in &self.keepers.observers {
            observer.clone().took_over(keeper.clone()).await?;
        }
        let expirer = Expirer { keeper: &keeper };
        expirer.expire_overdue().await?;
        *state.role.lock() = ReplicaRole::Keeper(keeper.clone());
        peers.add_keepers(1);
        job.succeed();
        let pointer = term.pointer();
        self.directory.learn(pointer.clone());
        for member in term.others() {
            peers.tell(member, Announce(pointer.clone()));
        }

        let until_fitter_member = async {
            // The fitter members have just let their turns pass, and need some time to do better.
            if began_as_last_resort {
                env.sleep(LAST_RESORT_TERM).await;
            }
            peers.changed.until(|| peers.has_fitter(&shard.members)).await;
        };
        let expiry_job = self.background.job("deleting expired keys", Some(shard.id.prefix));
        let change = tokio::select! {
            biased;
            () = peers.changed.until(|| peers.mode(peers.me.id) == Mode::Stopping) => None,
            () = until_fitter_member => None,
            () = state.until_heir_is_named() => None,
            change = Maintenance::new(self, &keeper).run() => Some(change),
            never = expirer.keep_expiring(expiry_job) => never,
        };
        keeper.close().await?;
        let Some(change) = change else { return Ok(()) };
        tracing::debug!(shard = ?shard.id, "changing by {:?}", change.plan);
        env.metrics.shard_changes.inc();
        self.reconfigurer.commit_to(&keeper, &change.plan).await?;
        self.reconfigurer.finish(term, &change.plan, change.copies).await
    }
}
