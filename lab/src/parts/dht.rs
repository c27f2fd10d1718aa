//! A hash table on the daemon's own overlay.
//!
//! The daemon keeps data in replicated shards, and caches where they are. The lab compares
//! overlays, so here a record is simply at the first nodes after its position, and every access is
//! a lookup.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::ensure;
use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{
    Request, Response,
    engine::Ranking,
    overlay::{Routed, Routing},
};
use kruh_node::{parts::Ring, platform::Env};
use kruh_proto::{Id, Peer};
use kruh_sql::plan::RecordQuery;

use super::{
    platform,
    platform::{CLUSTER, Platform, locate},
};
use crate::{
    net::{
        Address, Failed, Item, MAX_LATENCY, Message, Sent,
        clock::{self, Millis},
        every,
    },
    system::{Everyone, Newcomer, System},
};

/// A node's leaf set must reach past the holders of its records.
pub const MAX_REPLICAS: i64 = 7;
/// The time that the neighbours need to hear of a joiner, and to call it back.
const JOIN_NEWS_TIME: Millis = 3 * MAX_LATENCY;
/// A neighbour to which a heartbeat is on its way hears of a leave only at the next tick.
const LEAVE_NEWS_TIME: Millis = 250 + 3 * MAX_LATENCY;

pub trait Record: Clone + Send + Sync + 'static {
    /// The data that the record holds.
    fn items(&self) -> Vec<Item>;

    /// A node's own part of the answer to the top-k algorithm FD.
    fn rank(_: &RingNode<Self>, _: &RecordQuery) -> Ranking {
        Ranking::default()
    }
}

impl Record for Item {
    fn items(&self) -> Vec<Item> {
        vec![*self]
    }
}

pub struct RingNode<R> {
    pub ring: Arc<Ring>,
    pub records: BTreeMap<Id, R>,
}

impl<R: Record> RingNode<R> {
    pub fn id(&self) -> Id {
        self.ring.me().id
    }

    pub fn address(&self) -> Address {
        locate(&self.ring.me().address)
    }

    /// The records of which this node is the first holder.
    pub fn own_records(&self) -> impl Iterator<Item = &R> {
        let around = self.ring.neighbourhood();
        let is_own =
            move |position| holders(&around, position, 1).any(|holder| holder.id == self.id());
        self.records
            .iter()
            .filter(move |&(&position, _)| is_own(position))
            .map(|(_, record)| record)
    }

    pub fn serve(&self, from: Id, request: Request) -> BoxFuture<'static, Response> {
        let ring = self.ring.clone();
        let Request::RankArc(rank) = request else {
            return ring.serve(from, request);
        };
        let own = R::rank(self, &rank.query);
        async move { Response::RankArc(ring.rank_arc(rank, own).await.into()) }.boxed()
    }
}

/// The first `count` of `nodes` at or after `position`.
fn holders(nodes: &[Peer], position: Id, count: usize) -> impl Iterator<Item = &Peer> {
    let mut nodes: Vec<_> = nodes.iter().collect();
    nodes.sort_by_cached_key(|node| position.distance_to(node.id));
    nodes.into_iter().take(count)
}

pub fn position(item: Item) -> Id {
    Id::hash(&item.to_be_bytes())
}

pub struct Dht<R> {
    pub platform: Platform<R>,
    env: Env,
    routing: Routing,
    replicas: usize,
}

impl<R: Record> Dht<R> {
    pub fn new(routing: Routing, replicas: u8) -> Self {
        let platform = Platform::new();
        Self { env: platform.env(), platform, routing, replicas: replicas.into() }
    }

    /// The nodes that hold what is at `position`, its owner first.
    pub async fn look_up(
        &self,
        message: &Message<RingNode<R>>,
        position: Id,
    ) -> Sent<Vec<Address>> {
        let ring = message.here(|node| node.ring.clone());
        let routed = self.platform.on_behalf(message.clone(), ring.look_up(position)).await;
        let Routed { path, around, .. } = routed.and_then(Result::ok).ok_or(Failed)?;
        // The holders start at the route's end, whose leaves may still list dead nodes before it.
        let owner = path.last().ok_or(Failed)?.id;
        Ok(holders(&around, owner, self.replicas).map(|peer| locate(&peer.address)).collect())
    }

    pub async fn read<T>(
        &self,
        message: &Message<RingNode<R>>,
        position: Id,
        read: impl FnOnce(Option<&R>) -> T,
    ) -> Sent<T> {
        let owner = *self.look_up(message, position).await?.first().ok_or(Failed)?;
        message.ask(owner, |node| read(node.records.get(&position))).await
    }

    /// The owner stores the record that `change` gives, if any, and passes it to the other holders.
    pub async fn update<T>(
        &self,
        message: &Message<RingNode<R>>,
        position: Id,
        change: impl FnOnce(Option<&R>) -> (T, Option<R>),
    ) -> Sent<T> {
        let holders = self.look_up(message, position).await?;
        let (&owner, others) = holders.split_first().ok_or(Failed)?;
        let mut visit = message.clone();
        visit.pass(owner).await?;
        let (outcome, changed) = visit.here(|node| change(node.records.get(&position)));
        if let Some(record) = changed {
            let store = |node: &mut RingNode<R>| _ = node.records.insert(position, record.clone());
            visit.here(store);
            // The daemon's tries need a future that is `Send`, and that of `tell_all` is not.
            futures::future::join_all(others.iter().map(|&other| visit.tell(other, store))).await;
        }
        visit.pass(message.at()).await?;
        Ok(outcome)
    }

    fn ring(&self, newcomer: &Newcomer, contact: Option<Peer>) -> Arc<Ring> {
        let me = Peer {
            id: position(newcomer.id),
            address: platform::address(newcomer.address),
            zone: None,
        };
        Ring::new(self.env.clone(), me, CLUSTER, self.routing, contact)
    }

    fn is_holder(&self, node: Id, among: &[Peer], position: Id) -> bool {
        holders(among, position, self.replicas).any(|holder| holder.id == node)
    }

    /// A newcomer copies its records from its successor. Then the holders that it has displaced
    /// drop theirs.
    async fn take_records(&self, message: &Message<RingNode<R>>) -> Sent {
        let (me, around) = message.here(|node| (node.id(), node.ring.neighbourhood()));
        let successors: Vec<_> = holders(&around, me, self.replicas + 1)
            .skip(1)
            .map(|peer| locate(&peer.address))
            .collect();
        let Some(&next) = successors.first() else { return Ok(()) };
        let mut records = message.ask(next, |node| node.records.clone()).await?;
        records.retain(|&position, _| self.is_holder(me, &around, position));
        message.here(|node| node.records = records);
        let drop_others = |node: &mut RingNode<R>| {
            let id = node.id();
            node.records.retain(|&position, _| self.is_holder(id, &around, position));
        };
        message.tell_all(successors, drop_others).await;
        Ok(())
    }
}

/// A system that is built on the hash table, and so shares its joins, leaves and checks.
pub trait OnRing {
    type Record: Record;

    fn dht(&self) -> &Dht<Self::Record>;
}

impl<S: OnRing> System for S {
    type Node = RingNode<S::Record>;

    const OVERLAPS_JOINS: bool = true;
    const SETTLES_IN: Millis = 600;

    fn node(&self, newcomer: &Newcomer) -> Self::Node {
        RingNode { ring: self.dht().ring(newcomer, None), records: BTreeMap::new() }
    }

    async fn join(&self, message: Message<Self::Node>, newcomer: &Newcomer) -> Sent {
        let dht = self.dht();
        if let Some(contact) = newcomer.contact {
            let contact = message.ask(contact, |node| node.ring.me().clone()).await?;
            message.here(|node| node.ring = dht.ring(newcomer, Some(contact)));
        }
        let ring = message.here(|node| node.ring.clone());
        let joined = dht.platform.on_behalf(message.clone(), ring.join()).await;
        joined.and_then(Result::ok).ok_or(Failed)?;
        clock::sleep(JOIN_NEWS_TIME).await;
        dht.take_records(&message).await
    }

    async fn leave(&self, message: Message<Self::Node>) -> Sent {
        let dht = self.dht();
        let ring = message.here(|node| node.ring.clone());
        dht.platform.on_behalf(message.clone(), async { ring.announce_leave() }).await;
        let others = ring.neighbourhood();
        let mut handovers: BTreeMap<Address, Vec<_>> = BTreeMap::new();
        for (position, record) in message.here(|node| node.records.clone()) {
            let heir = holders(&others, position, dht.replicas).last().ok_or(Failed)?;
            handovers.entry(locate(&heir.address)).or_default().push((position, record));
        }
        let hand_over =
            |(heir, records)| message.tell(heir, |node| node.records.extend::<Vec<_>>(records));
        let sent = every(handovers.into_iter().map(hand_over)).await;
        clock::sleep(LEAVE_NEWS_TIME).await;
        sent
    }

    fn state(node: &Self::Node) -> usize {
        node.ring.routing_state()
    }

    fn held(node: &Self::Node) -> Vec<Item> {
        node.records.values().flat_map(Record::items).collect()
    }

    fn label(node: &Self::Node) -> String {
        format!("{:.8}", node.id())
    }

    fn check(&self, everyone: &Everyone<Self::Node>) -> anyhow::Result<()> {
        let mut ring: Vec<_> = everyone.values().collect();
        ring.sort_by_key(|node| node.id());
        let count = ring.len();
        let replicas = self.dht().replicas.min(count);
        for (place, node) in ring.iter().enumerate() {
            let known = node.ring.neighbourhood();
            // The farthest leaves may wait for the next heartbeat.
            for step in [1, count - 1] {
                let neighbour = ring[(place + step) % count].id();
                ensure!(
                    known.iter().any(|peer| peer.id == neighbour),
                    "{} lacks a neighbour",
                    node.id()
                );
            }
            for position in node.records.keys() {
                let owner = ring.partition_point(|other| other.id() < *position);
                let holders = || (owner..owner + replicas).map(|place| ring[place % count]);
                let is_placed = holders().any(|holder| holder.id() == node.id())
                    && holders().all(|holder| holder.records.contains_key(position));
                ensure!(is_placed, "the record at {position} has wrong holders");
            }
        }
        Ok(())
    }
}
