//! The replicas that this node holds, and the way to the keepers among them.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_messages::{
    Pointer, Refusal, ShardId, ShardPlan,
    census::{KeeperReport, ReplicaReport},
    overlay::Mode,
    replication::{Current, Role, Standing},
};
use kruh_proto::{Id, Live, Peer, Prefix, RecordKey, Version, client::Absence};
use parking_lot::Mutex;

use super::role::{ReplicaRole, ReplicaState};
use crate::{
    peers::{FailureDetector, Peers},
    platform::{Env, Failure},
    replication::{
        Keeper, KeyPin,
        acceptor::{Acceptor, rules},
        directory::Directory,
        leader::absence,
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

    /// This node's keeper for `position`, if this node believes that it leads that shard.
    pub fn keeper_at(&self, position: Id) -> Option<Arc<Keeper>> {
        self.covering(Prefix::point(position))?.keeper()
    }

    /// This node's keepers of the shards that overlap `within`, each with the part of `within` that
    /// it keeps.
    pub fn keepers_within(&self, within: &[Prefix]) -> Vec<(Arc<Keeper>, Prefix)> {
        // A peer may name a part many times.
        let mut parts = within.to_vec();
        parts.sort();
        parts.dedup_by(|part, earlier| earlier.covers(*part));
        let mut keepers = Vec::new();
        for part in parts {
            if let Some(state) = self.covering(part) {
                if let Some(keeper) = state.keeper() {
                    keepers.push((keeper, part));
                }
                continue;
            }
            for (&prefix, state) in self.states.lock().range(part.subtree()) {
                if let Some(keeper) = state.keeper() {
                    keepers.push((keeper, prefix));
                }
            }
        }
        keepers
    }

    /// This node's records, which may be out of date.
    pub fn own_snapshot(&self) -> Snapshot {
        self.acceptor.snapshot()
    }

    /// A snapshot, and those of the keepers' parts in which each of its records was current at some
    /// moment during this call.
    pub async fn current_snapshot(
        &self,
        kept: Vec<(Arc<Keeper>, Prefix)>,
    ) -> (Snapshot, Vec<Prefix>) {
        // The snapshot is taken after the keepers, so that it includes each keeper's takeover.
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

    /// Runs a small read without holding up this thread. `read` may run twice.
    pub async fn read_stored<T: Send + 'static>(
        &self,
        snapshot: &Snapshot,
        read: impl Fn(&Snapshot) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.acceptor.reads.run(snapshot, read).await
    }

    /// Pins `keys`, in all the shards that this node keeps.
    pub fn pin(&self, keys: &[RecordKey]) -> KeptRecords {
        let mut by_shard = BTreeMap::new();
        for (key_place, key) in keys.iter().enumerate() {
            if let Some(keeper) = self.keeper_at(key.position()) {
                let (_, key_places) =
                    by_shard.entry(keeper.shard().id).or_insert((keeper, Vec::new()));
                key_places.push(key_place);
            }
        }
        let mut kept = KeptRecords { shards: Vec::new(), places: vec![None; keys.len()] };
        for (keeper, key_places) in by_shard.into_values() {
            if let Ok(pin) =
                keeper.pin(key_places.iter().map(|&key_place| keys[key_place].clone()).collect())
            {
                for key_place in key_places {
                    kept.places[key_place] = Some(kept.shards.len());
                }
                kept.shards.push((keeper, pin));
            }
        }
        kept
    }

    /// The key's current record, if this node is its keeper.
    pub async fn read(&self, key: &RecordKey, have: Option<Version>) -> Result<Current, Failure> {
        self.as_keeper(key.position(), async |keeper| keeper.read(key, have).await).await
    }

    /// For how long the key has had no value, if this node is its keeper.
    pub async fn absence(&self, key: RecordKey) -> Result<Option<Absence>, Failure> {
        self.as_keeper(key.position(), async |keeper| absence(&keeper, key).await).await
    }

    /// Has the keeper of `position` serve a call. If that is not this node, or no longer, the refusal points onwards.
    pub async fn as_keeper<T>(
        &self,
        position: Id,
        serve: impl AsyncFnOnce(Arc<Keeper>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let keeper = self.keeper_at(position).ok_or_else(|| self.not_keeper(position))?;
        match serve(keeper).await {
            Err(Failure::Refused(Refusal::NotKeeper(_))) => Err(self.not_keeper(position)),
            outcome => outcome,
        }
    }

    pub async fn read_stale(&self, key: &RecordKey) -> Result<Option<Live>, Failure> {
        self.acceptor.read_own(key).await?.ok_or_else(|| self.not_keeper(key.position()))
    }

    /// The refusal for a request that has come to the wrong node, with the newest pointer that this
    /// node has.
    pub fn not_keeper(&self, position: Id) -> Failure {
        Refusal::NotKeeper(self.directory.find(position)).into()
    }

    /// This node's answer to a pre-vote.
    pub fn standing(&self, shard: ShardId) -> Result<Standing, Refusal> {
        let snapshot = self.acceptor.snapshot();
        let replica = rules::replica(&snapshot, shard)?;
        let role = match self.role(shard) {
            ReplicaRole::Candidate | ReplicaRole::Keeper(_) => Role::Leads,
            ReplicaRole::Follower { leader } if !self.peers.is_down(leader) => {
                Role::Follows(leader)
            }
            _ if !self.is_willing() || self.peers.has_fitter(&replica.shard.members) => {
                Role::Unwilling
            }
            _ => {
                self.state(shard).and_then(|state| state.heir()).map_or(Role::Free, Role::YieldsTo)
            }
        };
        Ok(Standing { promised_round: replica.promised_round, role })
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

    /// The reports lack their plans, which take a read.
    pub fn report_replicas(&self) -> Vec<ReplicaReport> {
        let report = |Replica { shard, digests, .. }: &Replica| ReplicaReport {
            shard: shard.clone(),
            records: digests.total().records,
            planned: None,
            is_superseded: self.state(shard.id).is_some_and(|state| *state.is_superseded.lock()),
        };
        self.acceptor.snapshot().replicas().map(report).collect()
    }

    pub async fn report_replicas_with_plans(&self) -> Vec<ReplicaReport> {
        let snapshot = self.acceptor.snapshot();
        let mut reports = self.report_replicas();
        let prefixes: Vec<_> = reports.iter().map(|report| report.shard.id.prefix).collect();
        let read = move |snapshot: &Snapshot| {
            {
                let plan = |&prefix| match stored_plan(snapshot, prefix) {
                    // One plan that is damaged must not hide the others.
                    Err(error) if kruh_store::is_damage(&error) => Ok(None),
                    plan => plan,
                };
                prefixes.iter().map(plan).collect()
            }
        };
        let plans: Vec<_> = self.read_stored(&snapshot, read).await.unwrap_or_default();
        for (report, plan) in reports.iter_mut().zip(plans) {
            if let Some(ShardPlan::Move(members)) = plan {
                report.planned = Some(members);
            }
        }
        reports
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

/// The keepers of some keys, each with the pin that gives their records.
pub(crate) struct KeptRecords {
    pub shards: Vec<(Arc<Keeper>, KeyPin)>,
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
