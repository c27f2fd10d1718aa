//! The role that this node has in each shard of which it holds a replica. Only liveness depends on
//! what is decided here: whoever tries to lead, and whenever, the acceptors' promises keep it safe.
//!
//! The `Supervisor` gives each replica a task. That task runs the `Election`, which hands over to
//! the `Leader` loop when this node's turn has come. The `Balancer` has a node that keeps too many shards give some up.

mod balancer;
mod election;
mod leader_loop;
mod maintenance;
mod replicas;
mod role;

use std::{sync::Arc, time::Duration};

use futures::future::{join, join_all};
use kruh_messages::{Pointer, Shard};

use self::role::ReplicaState;
pub(crate) use self::{
    balancer::Balancer,
    election::Election,
    leader_loop::Leader,
    replicas::{KeptRecords, Replicas},
};
use super::reconfig::Reconfigurer;

/// Keeps one task for each replica on disk.
pub(crate) struct Supervisor {
    pub election: Election,
    pub reconfigurer: Arc<Reconfigurer>,
    pub heartbeat_pause: Duration,
}

impl Supervisor {
    pub async fn run(self: Arc<Self>) {
        let Election { peers, acceptor, replicas, .. } = &self.election;
        loop {
            let shards: Vec<_> =
                acceptor.snapshot().replicas().map(|replica| replica.shard.clone()).collect();
            let fellows = shards.iter().flat_map(|shard| shard.members.iter().cloned());
            peers.set_fellows(fellows, self.heartbeat_pause);
            let mut states = Vec::new();
            for shard in &shards {
                states.push(match replicas.state(shard.id) {
                    Some(state) => state,
                    None => self.start_replica(shard),
                });
            }
            replicas.replace_all(states);
            let is_different = || {
                let snapshot = acceptor.snapshot();
                let on_disk = snapshot.replicas().map(|replica| replica.shard.id);
                !on_disk.eq(shards.iter().map(|shard| shard.id))
            };
            acceptor.commits.changed.until(is_different).await;
        }
    }

    fn start_replica(self: &Arc<Self>, shard: &Shard) -> Arc<ReplicaState> {
        let Election { env, peers, directory, .. } = &self.election;
        directory.learn(Pointer { shard: shard.clone(), keeper: None });
        peers.hear_of_recovery(shard.id.recovery());
        let state = Arc::new(ReplicaState::new(shard.clone()));
        env.spawn(self.clone().run_replica(state.clone()));
        state
    }

    async fn run_replica(self: Arc<Self>, state: Arc<ReplicaState>) {
        let Election { peers, acceptor, .. } = &self.election;
        let shard = &state.shard;
        let mut installs = Vec::new();
        for fellow in shard.members.others(peers.me.id) {
            installs.push(self.reconfigurer.install_fellow(shard, fellow));
        }
        let is_gone = || acceptor.snapshot().replica(shard.id).is_none();
        tokio::select! {
            biased;
            () = acceptor.commits.changed.until(is_gone) => {}
            _ = join(self.election.run(&state), join_all(installs)) => {}
        }
    }
}
