//! What a node says about its shards, in a census and in its metrics.

use std::collections::BTreeMap;

use kruh_proto::{
    Peer, Plan, Prefix,
    peer::{Holding, KeeperReport, NodeReport},
};

use super::{Replication, takeover::plan_in};
use crate::storage::Replica;

impl Replication {
    pub fn report(&self) -> NodeReport {
        let snapshot = self.member.snapshot();
        let holding = |replica: &Replica| Holding {
            shard: replica.shard.clone(),
            records: replica.tally.total().records,
            planned: match plan_in(&snapshot, replica.shard.id) {
                Ok(Some(Plan::Move(members))) => Some(members),
                _ => None,
            },
            is_superseded: self.seats.is_superseded(replica.shard.id),
        };
        let holds: Vec<_> = snapshot.replicas().map(holding).collect();
        let fellows =
            holds.iter().flat_map(|held| held.planned.iter().chain([&held.shard.members]));
        let fellows: BTreeMap<_, _> =
            fellows.flat_map(|members| members.iter()).map(|peer| (peer.id, peer)).collect();
        let if_down =
            |peer: &Peer| Some((self.overlay.latest(peer), self.overlay.why_down(peer.id)?));
        let keeps =
            self.seats.keepers_within(Prefix::RING).into_iter().map(|(keeper, _)| KeeperReport {
                pointer: keeper.term.pointer(),
                lagging: keeper.term.lagging().into_keys().collect(),
                changing: keeper.is_changing(),
            });
        NodeReport {
            peer: self.overlay.me.clone(),
            mode: self.overlay.mode(self.me()),
            has_room: self.overlay.has_room(self.me()),
            attended: self.last_attended(),
            peers: self.overlay.routing_state() as u64,
            keeps: keeps.collect(),
            down: fellows.into_values().filter_map(if_down).collect(),
            holds,
            release: env!("CARGO_PKG_VERSION").to_owned(),
            clock_error_ms: self.overlay.clock_error_ms(),
            set_aside: self.set_aside.holdings(),
        }
    }

    pub fn update_gauges(&self) {
        let (NodeReport { holds, keeps, down, .. }, metrics) = (self.report(), &self.env.metrics);
        let is_up = |member: &&Peer| !self.overlay.is_down(member.id);
        let lacks_majority = |held: &&Holding| {
            let members = &held.shard.members;
            !held.is_superseded && members.iter().filter(is_up).count() < members.majority()
        };
        let lacking = |kept: &KeeperReport| {
            let members = kept.pointer.shard.members.iter().filter(is_up);
            let whole = members.filter(|member| !kept.lagging.contains(&member.id)).count();
            usize::from(self.overlay.cluster.replicas).saturating_sub(whole) as i64
        };
        metrics.records.set(holds.iter().map(|held| held.records as i64).sum());
        metrics.shards_held.set(holds.len() as i64);
        metrics.shards_kept.set(keeps.len() as i64);
        metrics.shards_without_majority.set(holds.iter().filter(lacks_majority).count() as i64);
        metrics.replicas_lacking.set(keeps.iter().map(lacking).sum());
        metrics.peers_down.set(down.len() as i64);
    }
}
