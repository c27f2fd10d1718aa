//! Replication: each key is linearizable, and an acknowledged write is on disk at a majority.
//!
//! The protocol is Multi-Paxos with a stable leader, run for each key by itself (Lamport, "Paxos
//! made simple", 2001). The leader is called the keeper. A shard has no log: a member stores only
//! the highest-ranked record of each key. Reads use ReadIndex and elections use a pre-vote (Ongaro,
//! "Consensus: bridging theory and practice", 2014). Members change by a stop sign (Lamport, Malkhi
//! and Zhou, "Reconfiguring a state machine", 2010).
//!
//! The versions are the timestamps of UMS (Akbarinia, Pacitti and Valduriez, "Data currency in
//! replicated DHTs", 2007), in which one peer stamps all writes to a key, and a reader needs only
//! the last timestamp. UMS trusts the ring to name that peer. Here a timestamp is an epoch and a
//! counter, and the epoch is Paxos's ballot: the shard's generation and the keeper's round. A
//! keeper may stamp only after a majority has promised its ballot, so a new keeper's timestamps are
//! above all earlier ones. A record's rank puts the ballot in which it was accepted before its
//! timestamp. That lets a new keeper have a record accepted again under its own ballot, as Paxos
//! demands, while the version stays the same.
//!
//! Safety never depends on the ring, a clock or the failure detector. Safety does depend on `peers`
//! to keep out a data directory that was rolled back. Replication knows nothing of indexes or
//! watches, which follow a keeper as [`ShardObserver`]s. `docs/internals/replication.md` states the protocol.
//!
//! | Folder | Role |
//! |---|---|
//! | `acceptor/` | a member's promises and accepted records, on disk |
//! | `leader/` | a keeper's term: the takeover, proposals, reads and expiry |
//! | `lifecycle/` | which role this node has in each shard: elections, the leader loop and maintenance |
//! | `reconfig/` | placement, moves, splits and recovery |
//! | `repair/` | anti-entropy, and the purge of tombstones |

mod acceptor;
mod directory;
mod leader;
mod lifecycle;
mod observer;
mod reconfig;
mod repair;

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join;
use kruh_messages::{Shard, ShardId, replication::CopyId};
use kruh_proto::{Id, Peer, Prefix};

pub(crate) use self::{
    acceptor::Acceptor,
    directory::Directory,
    leader::{
        Deposed, Draft, Gate, Hold, Holds, Keeper, KeyPin, Latest, LockGuard, Locks,
        MAX_BATCH_DELAY, MAX_LOCK_WAIT, MAX_REST, Versions, lock_order, mark_key, marked_table,
    },
    lifecycle::{KeptRecords, Replicas},
    observer::ShardObserver,
    reconfig::{Recovery, SetAside, choose_members},
};
use self::{
    leader::{KeeperContext, Proposer, ReadIndex},
    lifecycle::{Election, Leader, Supervisor},
    reconfig::{Pacing, Reconfigurer, Staging},
    repair::Listing,
};
use crate::{
    background::Background,
    overlay::RingMember,
    platform::{Env, Failure},
    storage::{Digests, History, Snapshot, Transaction},
    tuning::Tuning,
};

/// What a start finds on disk.
pub(crate) struct StoredState {
    pub snapshot: Snapshot,
    pub history: Arc<History>,
    /// The recoveries that this node has attended.
    pub attended: BTreeSet<u64>,
    pub set_aside: SetAside,
}

/// Wires the roles together. A caller is handed only the role that it needs.
pub(crate) struct Replication {
    pub acceptor: Arc<Acceptor>,
    pub directory: Arc<Directory>,
    pub replicas: Arc<Replicas>,
    pub staging: Arc<Staging>,
    pub recovery: Arc<Recovery>,
    pub pacing: Arc<Pacing>,
    pub holds: Arc<Holds>,
}

impl Replication {
    pub fn new(env: &Env, ring: &RingMember, stored: StoredState) -> Self {
        let StoredState { snapshot, history, attended, set_aside } = stored;
        let peers = &ring.peers;
        let newest = ShardId { prefix: Prefix::RING, generation: snapshot.mark(Prefix::RING) };
        peers.hear_of_recovery(newest.recovery());
        let acceptor = Arc::new(Acceptor::new(env.clone(), snapshot, history));
        let directory = Arc::new(Directory::new(env.clone(), peers.clone(), ring.overlay.clone()));
        let replicas =
            Replicas::new(env.clone(), peers.clone(), acceptor.clone(), directory.clone());
        let staging = Staging::new(env.clone(), peers.clone(), acceptor.clone());
        let recovery =
            Recovery::new(env.clone(), peers.clone(), acceptor.clone(), set_aside, attended);
        Self {
            acceptor,
            directory,
            replicas: Arc::new(replicas),
            staging: Arc::new(staging),
            recovery: Arc::new(recovery),
            pacing: Arc::new(Pacing::new(env.clone())),
            holds: Arc::new(Holds::new(env.clone())),
        }
    }

    /// Starts to take part in elections.
    pub fn start(
        &self,
        env: &Env,
        ring: &RingMember,
        tuning: &Tuning,
        background: &Arc<Background>,
        observers: Vec<Arc<dyn ShardObserver>>,
    ) {
        let peers = &ring.peers;
        let keepers = KeeperContext {
            proposer: Proposer::new(env.clone(), peers.clone()).into(),
            read_index: ReadIndex::new(env.clone(), peers.clone()).into(),
            clock: ring.clock.clone(),
            holds: self.holds.clone(),
            observers,
        };
        let reconfigurer = Arc::new(Reconfigurer::new(
            env.clone(),
            peers.clone(),
            self.acceptor.clone(),
            self.directory.clone(),
            background.clone(),
        ));
        let leader = Leader {
            keepers: keepers.into(),
            reconfigurer: reconfigurer.clone(),
            directory: self.directory.clone(),
            overlay: ring.overlay.clone(),
            pacing: self.pacing.clone(),
            background: background.clone(),
            tuning: tuning.clone(),
            sweeps: Default::default(),
        };
        let balancer = lifecycle::Balancer {
            env: env.clone(),
            peers: peers.clone(),
            replicas: self.replicas.clone(),
            tuning: tuning.clone(),
        };
        env.spawn(balancer.run());
        let election = Election {
            env: env.clone(),
            peers: peers.clone(),
            acceptor: self.acceptor.clone(),
            replicas: self.replicas.clone(),
            directory: self.directory.clone(),
            recovery: self.recovery.clone(),
            leader,
        };
        let supervisor =
            Supervisor { election, reconfigurer, heartbeat_pause: tuning.heartbeat_pause };
        env.spawn(Arc::new(supervisor).run());
        let staging = self.staging.clone();
        let pacing = self.pacing.clone();
        env.spawn(async move {
            join(staging.expire_transfers(), pacing.keep_sampling_load()).await;
        });
    }

    /// The records that the node `from` wants to compare with its own.
    pub async fn listing(&self, from: Id, copy: CopyId) -> Result<Listing, Failure> {
        match copy {
            CopyId::Replica(term) => {
                Ok(Listing::of_replica(self.acceptor.fenced(term).await?, term.shard)?)
            }
            CopyId::TransferBase(transfer, prefix) => self.staging.base(from, transfer, prefix),
        }
    }
}

/// Makes `founder` the one member of a new cluster's shards.
pub(crate) fn found(transaction: &mut Transaction, founder: &Peer, tuning: &Tuning) {
    for prefix in Prefix::RING.pieces(tuning.first_depth) {
        let members =
            vec![founder.clone()].try_into().expect("one node is a valid list of members");
        let shard = Shard { id: ShardId { prefix, generation: 1 }, members };
        transaction.create_replica(shard, Digests::new(prefix));
    }
}
