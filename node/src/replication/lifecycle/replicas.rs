//! The replicas that this node holds, and the way to the keepers among them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_messages::{
    Digest, Pointer, Refusal, ShardId, ShardPlan,
    census::{KeeperReport, ReplicaReport},
    overlay::Mode,
    replication::{Current, Role, Standing},
};
use kruh_proto::{Id, Live, Peer, Prefix, RecordKey, Version};
use parking_lot::Mutex;

use super::role::{ReplicaRole, ReplicaState};
use crate::{
    peers::{FailureDetector, Peers},
    platform::{Env, Failure},
    replication::{
        Keeper, Latest,
        acceptor::{Acceptor, rules},
        directory::Directory,
        reconfig::stored_plan,
    },
    storage::{Replica, Snapshot},
};

/// How long a stopping node stays to see its shards taken over.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Replicas {
    env: Env,
    peers: Arc<Peers>,
    acceptor: Arc<Acceptor>,
    directory: Arc<Directory>,
    /// No two of the prefixes overlap.
    states: Mutex<BTreeMap<Prefix, Arc<ReplicaState>>>,
}

impl Replicas {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        acceptor: Arc<Acceptor>,
        directory: Arc<Directory>,
    ) -> Self {
        Self { env, peers, acceptor, directory, states: Mutex::default() }
    }

    /// This node's keeper for `position`, if it believes that it is that.
    pub fn keeper_at(&self, position: Id) -> Option<Arc<Keeper>> {
        self.covering(Prefix::around(position, Prefix::MAX_DEPTH))?.keeper()
    }

    /// This node's keepers of the shards that overlap `within`, each with the part that it has of it.
    pub fn keepers_within(&self, within: &[Prefix]) -> Vec<(Arc<Keeper>, Prefix)> {
        // A peer may name a part many times.
        let mut parts = within.to_vec();
        parts.sort();
        parts.dedup_by(|part, earlier| earlier.covers(*part));
        let mut keepers = Vec::new();
        for part in parts {
            if let Some(state) = self.covering(part) {
                keepers.extend(state.keeper().map(|keeper| (keeper, part)));
                continue;
            }
            for (&prefix, state) in self.states.lock().range(part.subtree()) {
                keepers.extend(state.keeper().map(|keeper| (keeper, prefix)));
            }
        }
        keepers
    }

    /// This node's records, which may be out of date.
    pub fn own_snapshot(&self) -> Snapshot {
        self.acceptor.snapshot()
    }

    /// A snapshot, and the parts of `within` in which each of its records was current at some
    /// moment during this call.
    pub async fn current_snapshot(&self, within: &[Prefix]) -> (Snapshot, Vec<Prefix>) {
        let kept = self.keepers_within(within);
        // The snapshot is taken after the keepers, so that each has finished its takeover in it.
        let snapshot = self.acceptor.snapshot();
        let mut confirmations = Vec::new();
        for (keeper, part) in kept {
            confirmations.push((keeper.confirm_snapshot(&snapshot), part));
        }
        let mut covered = Vec::new();
        for (confirmed, part) in confirmations {
            if confirmed.await.is_ok() {
                covered.push(part);
            }
        }
        covered.sort();
        (snapshot, covered)
    }

    /// The latest records of `keys`, in all the shards that this node keeps.
    pub fn latest(&self, keys: &[RecordKey]) -> KeptRecords {
        let mut by_shard = BTreeMap::new();
        for (at, key) in keys.iter().enumerate() {
            if let Some(keeper) = self.keeper_at(key.position()) {
                by_shard.entry(keeper.shard().id).or_insert((keeper, Vec::new())).1.push(at);
            }
        }
        let mut kept = KeptRecords { shards: Vec::new(), places: vec![None; keys.len()] };
        for (keeper, own) in by_shard.into_values() {
            if let Ok(latest) = keeper.latest(own.iter().map(|&at| &keys[at])) {
                for at in own {
                    kept.places[at] = Some(kept.shards.len());
                }
                kept.shards.push((keeper, latest));
            }
        }
        kept
    }

    /// The key's current record, if this node is its keeper.
    pub async fn read(&self, key: &RecordKey, have: Option<Version>) -> Result<Current, Failure> {
        let position = key.position();
        let keeper = self.keeper_at(position).ok_or_else(|| self.not_keeper(position))?;
        match keeper.read(key, have).await {
            Err(Failure::Refused(Refusal::NotKeeper(_))) => Err(self.not_keeper(position)),
            outcome => outcome,
        }
    }

    pub async fn read_stale(&self, key: &RecordKey) -> Result<Option<Live>, Failure> {
        self.acceptor.read_own(key).await?.ok_or_else(|| self.not_keeper(key.position()))
    }

    /// Those of the shards that this node keeps whose current records have these digests.
    pub async fn match_digests(&self, digests: Vec<(Prefix, Digest)>) -> Vec<Prefix> {
        let (digests, own) = (BTreeMap::from_iter(digests), self.own_snapshot());
        let is_equal = |snapshot: &Snapshot, prefix: &Prefix| {
            let replica =
                snapshot.replica_covering(*prefix).filter(|it| it.shard.id.prefix == *prefix);
            replica.map(|replica| replica.digests.total().digest) == digests.get(prefix).copied()
        };
        let hopeful: Vec<_> =
            digests.keys().filter(|prefix| is_equal(&own, prefix)).copied().collect();
        let (snapshot, mut covered) = self.current_snapshot(&hopeful).await;
        covered.retain(|prefix| digests.contains_key(prefix) && is_equal(&snapshot, prefix));
        covered
    }

    /// The refusal for a request that has come to the wrong node, with the best lead that there is.
    pub fn not_keeper(&self, position: Id) -> Failure {
        Refusal::NotKeeper(self.directory.find(position)).into()
    }

    /// This node's answer to a pre-vote.
    pub fn standing(&self, shard: ShardId) -> Result<Standing, Refusal> {
        let promised_round = rules::replica(&self.acceptor.snapshot(), shard)?.promised_round;
        let role = match self.role(shard) {
            ReplicaRole::Candidate | ReplicaRole::Keeper(_) => Role::Leads,
            ReplicaRole::Follower { leader } if !self.peers.is_down(leader) => {
                Role::Follows(leader)
            }
            _ if !self.is_willing() => Role::Unwilling,
            _ => Role::Free,
        };
        Ok(Standing { promised_round, role })
    }

    /// Whether this node would become a keeper.
    pub fn is_willing(&self) -> bool {
        self.peers.mode(self.peers.me.id) != Mode::Stopping && !self.acceptor.commits.is_stalled()
    }

    pub fn nudge(&self, shard: ShardId) {
        if let Some(state) = self.state(shard) {
            state.nudge();
        }
    }

    /// The node `keeper` says that it has taken the shard over.
    pub fn hear_announcement(&self, keeper: Id, pointer: Pointer) {
        let shard = pointer.shard.id;
        if !matches!(self.role(shard), ReplicaRole::Follower { leader } if leader == keeper) {
            self.nudge(shard);
        }
        self.directory.learn(pointer);
    }

    /// Gives up every shard that this node keeps, and waits briefly for others to take them over.
    pub async fn hand_over_all(&self, detector: &Arc<FailureDetector>) {
        let kept = self.keepers_within(&[Prefix::RING]);
        detector.announce_mode(Mode::Stopping);
        let could_lead = |other: &Peer| {
            !self.peers.is_down(other.id) && self.peers.mode(other.id) != Mode::Stopping
        };
        let mut hand_overs = Vec::new();
        for (keeper, prefix) in kept {
            hand_overs.push(async move {
                keeper.term.until_over().await;
                if keeper.term.others().any(could_lead) {
                    self.directory.until_newer(prefix.start(), Some(keeper.epoch())).await;
                }
            });
        }
        self.env.before(self.env.after(HAND_OVER_TIMEOUT), join_all(hand_overs)).await;
    }

    pub fn report_replicas(&self) -> Vec<ReplicaReport> {
        let snapshot = self.acceptor.snapshot();
        let report = |replica: &Replica| ReplicaReport {
            shard: replica.shard.clone(),
            records: replica.digests.total().records,
            planned: match stored_plan(&snapshot, replica.shard.id.prefix) {
                Ok(Some(ShardPlan::Move(members))) => Some(members),
                _ => None,
            },
            is_superseded: self
                .state(replica.shard.id)
                .is_some_and(|state| *state.is_superseded.lock()),
        };
        snapshot.replicas().map(report).collect()
    }

    pub fn report_keepers(&self) -> Vec<KeeperReport> {
        let report = |(keeper, _): (Arc<Keeper>, Prefix)| KeeperReport {
            pointer: keeper.term.pointer(),
            lagging: keeper.term.lagging().into_keys().collect(),
            changing: keeper.is_changing(),
        };
        self.keepers_within(&[Prefix::RING]).into_iter().map(report).collect()
    }

    pub(in crate::replication) fn state(&self, shard: ShardId) -> Option<Arc<ReplicaState>> {
        self.states.lock().get(&shard.prefix).filter(|state| state.shard.id == shard).cloned()
    }

    pub(in crate::replication) fn replace_all(&self, states: Vec<Arc<ReplicaState>>) {
        *self.states.lock() =
            states.into_iter().map(|state| (state.shard.id.prefix, state)).collect();
    }

    fn role(&self, shard: ShardId) -> ReplicaRole {
        self.state(shard).map_or(ReplicaRole::Leaderless, |state| state.role.lock().clone())
    }

    fn covering(&self, prefix: Prefix) -> Option<Arc<ReplicaState>> {
        let states = self.states.lock();
        let (outer, state) = states.range(..=prefix).next_back()?;
        outer.covers(prefix).then(|| state.clone())
    }
}

/// The latest records of some keys.
pub(crate) struct KeptRecords {
    pub shards: Vec<(Arc<Keeper>, Latest)>,
    /// For each key, the place of its shard in `shards`.
    pub places: Vec<Option<usize>>,
}

impl KeptRecords {
    /// Forgets the keys of the shards in which this node cannot confirm that it is the keeper.
    pub async fn confirm(&mut self) {
        let confirms: Vec<_> = self.shards.iter().map(|(keeper, _)| keeper.confirm()).collect();
        let confirmed = join_all(confirms).await;
        for place in &mut self.places {
            if place.is_some_and(|place| confirmed[place].is_err()) {
                *place = None;
            }
        }
    }
}
