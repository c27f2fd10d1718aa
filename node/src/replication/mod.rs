//! Replication: each key is linearizable, and an acknowledged write is on disk at a majority.
//!
//! It is the Update Management Service (Akbarinia, Pacitti and Valduriez 2007): one peer, the
//! keeper, stamps a shard's writes, and a reader needs only the last timestamp. Unlike there, the
//! keeper is fenced by a majority of the shard's members, so safety never depends on the ring, a
//! clock or a failure detector. `docs/replication.md` states the protocol. It relies on the overlay
//! to keep out a data directory that was rolled back.

mod ballot;
mod change;
mod compare;
mod confirm;
mod copies;
mod courier;
mod directory;
mod duties;
mod election;
mod expiry;
mod gateway;
mod journal;
mod keeper;
mod kept;
mod lines;
mod member;
mod pacing;
mod placement;
mod read_site;
mod reads;
mod recovery;
mod repair;
mod report;
mod rules;
mod scatter;
mod seats;
mod set_aside;
mod staging;
mod standby;
mod takeover;
mod term;
mod transfer;
mod update;
mod vouch;

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use futures::future::join;
use kruh_proto::{
    Id, Peer, Pointer, Prefix, Shard, ShardId,
    peer::{Refusal, ReplicationRequest, Request, Response, Standing},
};
use tokio::sync::Semaphore;

pub use self::scatter::Traffic;
use self::{
    confirm::Confirmer, courier::Courier, directory::Directory, keeper::Read, member::Member,
    pacing::Pacing, recovery::Attendance, seats::Seats, staging::Staging,
};
pub(crate) use self::{
    expiry::ExpiryListener,
    gateway::{Coverage, Gateway},
    journal::Excerpt,
    keeper::{Keeper, Latest},
    kept::Kept,
    placement::choose_members,
    set_aside::SetAside,
};
use crate::{
    overlay::Overlay,
    seam::{Claims, Env, Failure},
    storage::{History, Snapshot, Tally, Transaction},
};

/// Moves and installs that a node drives at once, so that they leave room for clients.
const CONCURRENT_CHANGES: usize = 8;

/// Settings that affect only speed and placement, never safety.
#[derive(Debug, Clone)]
pub struct Tuning {
    /// How long a member may be down before its replicas are rebuilt elsewhere.
    pub replace_after: Duration,
    /// A new cluster has 2^`first_depth` shards.
    pub first_depth: u8,
    /// A shard splits above this size.
    pub shard_bytes: u64,
    /// Shards split when the ring has grown so that nodes would hold fewer.
    pub fewest_shards_a_node: u8,
    /// How long tombstones gather before they are purged.
    pub purge_after: Duration,
    /// Nodes that share a shard send no heartbeat until they have been silent for this long.
    pub heartbeat_pause: Duration,
    /// A leaf of an index splits above this many entries.
    pub leaf_entries: usize,
    /// The room for copies of hot keys.
    pub hot_cache_bytes: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            // Longer than a reboot.
            replace_after: Duration::from_secs(60),
            // 64 shards spread evenly over a small cluster, which then need not split any.
            first_depth: 6,
            // An install is staged in memory and committed as one batch.
            shard_bytes: 32 << 20,
            // With fewer, the nodes' loads differ too much.
            fewest_shards_a_node: 8,
            // A purge costs the shard one takeover.
            purge_after: Duration::from_secs(60),
            // One at every tick, so that a keeper that freezes is replaced in about a second.
            heartbeat_pause: Duration::ZERO,
            // An edit rewrites its leaf, and a range reads one for about every 40 rows.
            leaf_entries: 64,
            // Room for a few of the largest values.
            hot_cache_bytes: 32 << 20,
        }
    }
}

/// What a start finds on disk.
pub(crate) struct Stored {
    pub snapshot: Snapshot,
    pub history: Arc<History>,
    /// The recoveries that this node has attended.
    pub attended: BTreeSet<u64>,
    pub set_aside: SetAside,
}

pub(crate) struct Replication {
    pub gateway: Gateway,
    pub tuning: Tuning,
    env: Env,
    overlay: Arc<Overlay>,
    member: Arc<Member>,
    directory: Arc<Directory>,
    confirmer: Arc<Confirmer>,
    courier: Arc<Courier>,
    vouching: vouch::Waiting,
    staging: Staging,
    seats: Seats,
    attendance: Attendance,
    set_aside: SetAside,
    change_permits: Semaphore,
    pacing: Pacing,
    /// By the fellow, and the parent of the shard that it lacks.
    fellow_installs: Claims<(Id, Option<Prefix>)>,
    expiry_listener: OnceLock<Weak<dyn ExpiryListener>>,
}

/// Makes `founder` the one member of a new cluster's shards.
pub(crate) fn found(transaction: &mut Transaction, founder: &Peer, tuning: &Tuning) {
    for prefix in Prefix::RING.pieces(tuning.first_depth) {
        let members =
            vec![founder.clone()].try_into().expect("one node is a valid list of members");
        let shard = Shard { id: ShardId { prefix, generation: 1 }, members };
        transaction.create_replica(shard, Tally::new(prefix));
    }
}

impl Replication {
    pub fn new(env: Env, tuning: Tuning, overlay: Arc<Overlay>, stored: Stored) -> Self {
        let Stored { snapshot, history, attended, set_aside } = stored;
        let newest = ShardId { prefix: Prefix::RING, generation: snapshot.mark(Prefix::RING) };
        overlay.hear_of_recovery(newest.recovery());
        let member = Arc::new(Member::new(env.clone(), snapshot, history));
        let directory = Arc::new(Directory::new(env.clone(), overlay.clone()));
        Self {
            gateway: Gateway::new(
                env.clone(),
                overlay.clone(),
                directory.clone(),
                member.clone(),
                &tuning,
            ),
            confirmer: Arc::new(Confirmer::new(env.clone(), overlay.clone())),
            courier: Arc::new(Courier::new(env.clone(), overlay.clone())),
            vouching: Default::default(),
            staging: Staging::new(env.clone(), overlay.clone(), member.clone()),
            seats: Seats::default(),
            attendance: Attendance::new(attended),
            set_aside,
            change_permits: Semaphore::new(CONCURRENT_CHANGES),
            pacing: Pacing::new(env.clone()),
            fellow_installs: Claims::default(),
            expiry_listener: OnceLock::new(),
            env,
            tuning,
            overlay,
            member,
            directory,
        }
    }

    pub fn set_expiry_listener(&self, listener: Weak<dyn ExpiryListener>) {
        let _ = self.expiry_listener.set(listener);
    }

    /// Commits what this node decides as a member. It ends only if the disk fails.
    pub async fn run_commits(&self) -> io::Error {
        self.member.run().await
    }

    /// Starts to take part in elections.
    pub fn start(self: &Arc<Self>) {
        self.env.spawn(self.clone().fill_seats());
        let this = self.clone();
        self.env.spawn(async move {
            join(this.staging.expire_transfers(), this.pacing.watch_load()).await;
        });
    }

    pub async fn handle(&self, from: Id, request: ReplicationRequest) -> Result<Response, Failure> {
        if !self.overlay.may_vote() {
            Box::pin(self.hold_back(&request)).await?;
        }
        match request {
            ReplicationRequest::Where(position) => Ok(Response::Pointer(self.pointer(position))),
            ReplicationRequest::Announce(pointer) => {
                self.seats.nudge_unless_following(pointer.shard.id, from);
                self.learn(pointer);
                Ok(Response::Done)
            }
            ReplicationRequest::Nudge(shard) => {
                self.seats.nudge(shard);
                Ok(Response::Done)
            }
            ReplicationRequest::Survey(shard) => {
                let promised_round = rules::replica(&self.member.snapshot(), shard)?.promised_round;
                Ok(Response::Standing(Standing { promised_round, role: self.role(shard) }))
            }
            ReplicationRequest::Fenced { shard, round, request } => {
                Box::pin(self.member.answer(shard, round, request)).await
            }
            ReplicationRequest::Confirm(terms) => {
                Ok(Response::Confirmed(self.member.confirm(terms).await))
            }
            ReplicationRequest::Propose(proposals) => {
                Ok(Response::Confirmed(self.member.accept(proposals).await?))
            }
            ReplicationRequest::Vouch(digests) => {
                Ok(Response::Vouched(Box::pin(self.vouch(digests)).await))
            }
            ReplicationRequest::Transfer(number, step) => {
                Box::pin(self.staging.answer(from, number, step)).await
            }
            ReplicationRequest::Retire(successor) => {
                Box::pin(self.retire(successor)).await.map(|()| Response::Done)
            }
            ReplicationRequest::Read { key, have } => {
                let position = key.position();
                let keeper = self.keeper_at(position).ok_or_else(|| self.not_keeper(position))?;
                match keeper.read(&key, have).await? {
                    Read::Value(current) => Ok(Response::Value(current)),
                    Read::Unchanged => Ok(Response::Unchanged),
                    Read::Deposed => Err(self.not_keeper(position)),
                }
            }
            ReplicationRequest::ReadStale(key) => match self.member.read_own(&key).await? {
                Some(held) => Ok(Response::Value(held)),
                None => Err(self.not_keeper(key.position())),
            },
            ReplicationRequest::Rebuild(shards) => {
                Box::pin(self.rebuild(shards)).await.map(|()| Response::Done)
            }
        }
    }

    /// Keeps this node from acting as a member while its data directory may be rolled back.
    async fn hold_back(&self, request: &ReplicationRequest) -> Result<(), Failure> {
        use ReplicationRequest::*;
        match request {
            // An election would wait for the answer.
            Survey(_) => return Err(Failure::unavailable("it has only just started")),
            Fenced { .. } | Confirm(_) | Propose(_) | Transfer(..) | Retire(_) | Rebuild(_) => {
                self.overlay.changed.until(|| self.overlay.may_vote()).await;
            }
            Where(_) | Announce(_) | Nudge(_) | Vouch(_) | Read { .. } | ReadStale(_) => {}
        }
        Ok(())
    }

    /// The newest pointer that this node has for `position`.
    pub fn pointer(&self, position: Id) -> Option<Pointer> {
        self.directory.find(position)
    }

    pub fn learn(&self, pointer: Pointer) {
        self.directory.learn(pointer);
    }

    /// Notes a client's request, or a part of one that a peer passes on. Some moves give way to them.
    pub fn count_request(&self) {
        self.pacing.count_request();
    }

    /// This node's office for `position`, if it believes that it is the keeper.
    pub fn keeper_at(&self, position: Id) -> Option<Arc<Keeper>> {
        self.seats.keeper_at(position)
    }

    /// Its offices for shards that overlap `within`, each with the part that it has of it.
    pub fn keepers_within(&self, within: &[Prefix]) -> Vec<(Arc<Keeper>, Prefix)> {
        // A peer may name a part many times.
        let mut parts = within.to_vec();
        parts.sort();
        parts.dedup_by(|part, earlier| earlier.covers(*part));
        parts.into_iter().flat_map(|part| self.seats.keepers_within(part)).collect()
    }

    /// This node's replicas, which may be out of date.
    pub fn own_snapshot(&self) -> Snapshot {
        self.member.snapshot()
    }

    /// A snapshot, and the parts of `within` in which each of its records was current at some
    /// moment during this call.
    pub async fn current_snapshot(&self, within: &[Prefix]) -> (Snapshot, Vec<Prefix>) {
        let kept = self.keepers_within(within);
        // Taken after the keepers, so that each has finished its takeover in it.
        let snapshot = self.member.snapshot();
        let vouch = |(keeper, part): (Arc<Keeper>, _)| (keeper.vouch_for(&snapshot), part);
        let mut covered = Vec::new();
        for (vouched, part) in kept.into_iter().map(vouch).collect::<Vec<_>>() {
            covered.extend(vouched.await.ok().map(|()| part));
        }
        covered.sort();
        (snapshot, covered)
    }

    /// A full disk takes its node out, so values are refused before that would cost the majority.
    /// Reads and deletes then go on.
    pub fn check_room(&self, shard: &Shard) -> Result<(), Failure> {
        let up = || shard.members.iter().filter(|member| !self.overlay.is_down(member.id));
        let mut full = up().filter(|member| !self.overlay.has_room(member.id)).peekable();
        if full.peek().is_none() || up().count() - full.clone().count() >= shard.members.majority()
        {
            return Ok(());
        }
        let full: Vec<_> =
            full.map(|member| self.overlay.latest(member).address.to_string()).collect();
        Err(Failure::unavailable(format!("the disk is nearly full at {}", full.join(", "))))
    }

    pub fn not_keeper(&self, position: Id) -> Failure {
        Refusal::NotKeeper(self.pointer(position)).into()
    }

    fn me(&self) -> Id {
        self.overlay.me.id
    }
}

fn request(request: ReplicationRequest) -> Request {
    Request::Replication(request)
}
