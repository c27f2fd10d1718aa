//! Where a shard should live, and when it should split, as pure functions. Members are chosen by
//! rendezvous hashing (Thaler and Ravishankar, "Using name-based mappings to increase hit rates",
//! 1998).

use std::{cmp::Reverse, time::Duration};

use kruh_messages::{Shard, ShardPlan};
use kruh_proto::{Peer, Prefix};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{peers::LEAVES_EACH_SIDE, tuning::Tuning};

/// A node ranks shards in groups of 2^6 neighbours.
const GROUP_BITS: u8 = 6;

/// The nodes that should hold `prefix`, by rendezvous hashing among the 16 nearest of `nodes`, in
/// as many zones as possible. The first is preferred as keeper.
pub(crate) fn choose_members(prefix: Prefix, replicas: u8, nodes: &[Peer]) -> Vec<Peer> {
    let mut candidates = nearest(prefix, nodes);
    candidates.sort_by_cached_key(|node| Reverse(affinity(node, prefix)));
    let mut members: Vec<Peer> = Vec::new();
    while members.len() < usize::from(replicas) {
        let in_same_zone = |node: &Peer| {
            members.iter().filter(|member| node.zone.is_some() && member.zone == node.zone).count()
        };
        let best = (0..candidates.len()).min_by_key(|&place| in_same_zone(candidates[place]));
        let Some(best) = best else { break };
        members.push(candidates.remove(best).clone());
    }
    // Where every node holds every shard, taking turns spreads the keepers exactly, so that none is handed over later.
    if candidates.is_empty() && !members.is_empty() {
        let number = prefix.start().top().checked_shr(u64::BITS - u32::from(prefix.depth()));
        let first = number.unwrap_or(0) % members.len() as u64;
        members.sort_by_key(|member| member.id);
        members.rotate_left(first as usize);
    }
    members
}

/// The nodes nearest to the shard's position, clockwise: those after it, then those before it.
fn nearest(prefix: Prefix, nodes: &[Peer]) -> Vec<&Peer> {
    let mut nodes: Vec<_> = nodes.iter().collect();
    nodes.sort_by_key(|node| prefix.middle().distance_to(node.id));
    nodes.dedup_by_key(|node| node.id);
    if nodes.len() > 2 * LEAVES_EACH_SIDE {
        nodes.drain(LEAVES_EACH_SIDE..nodes.len() - LEAVES_EACH_SIDE);
    }
    nodes
}

/// How much a node wants a shard. The affinity is the rank of a hash among those of the
/// neighbouring shards, not the hash itself, so that no node is lucky with most of them.
fn affinity(node: &Peer, prefix: Prefix) -> (usize, u64) {
    let seed = xxh3_64(&node.id.0);
    let hash = |prefix: Prefix| xxh3_64_with_seed(&prefix.to_bytes(), seed);
    let group = Prefix::around(prefix.start(), prefix.depth().saturating_sub(GROUP_BITS));
    let own = hash(prefix);
    let rank = group.pieces(prefix.depth()).filter(|&other| hash(other) < own).count();
    (rank, own)
}

/// What a keeper knows of one of its shard's members.
#[derive(PartialEq)]
pub(crate) struct MemberStatus {
    pub peer: Peer,
    pub down_for: Option<Duration>,
    pub has_successor: bool,
    pub is_leaving: bool,
}

/// All that decides whether a shard moves or splits.
#[derive(PartialEq)]
pub(crate) struct Situation {
    pub shard: Shard,
    pub is_large: bool,
    pub statuses: Vec<MemberStatus>,
    /// The nodes around the shard's position that are up and not leaving.
    pub around: Vec<Peer>,
    pub replicas: u8,
}

impl Situation {
    /// The change that the shard needs now, if any.
    pub fn plan(&self, tuning: &Tuning) -> Option<ShardPlan> {
        let prefix = self.shard.id.prefix;
        let shards_a_node = f64::from(self.replicas) / prefix.share() / self.ring_size();
        let has_too_few_shards = shards_a_node < tuning.min_shards_a_node.into();
        if (self.is_large || has_too_few_shards) && prefix.children().is_some() {
            return Some(ShardPlan::Split);
        }
        let members = self.wanted_members(tuning.replace_after)?;
        if self.shard.members.are(&members) {
            None
        } else {
            members.try_into().ok().map(ShardPlan::Move)
        }
    }

    /// `None` while the shard should wait for a member that is down.
    fn wanted_members(&self, replace_after: Duration) -> Option<Vec<Peer>> {
        // A node that leaves should not have to wait for one that is down.
        let has_leaver = self.statuses.iter().any(|member| member.is_leaving);
        let is_given_up = |member: &&MemberStatus| {
            member.down_for.is_some_and(|down_for| {
                has_leaver || member.has_successor || down_for >= replace_after
            })
        };
        let staying = || self.statuses.iter().filter(|member| !member.is_leaving);
        let newcomers = self.around.iter().filter(|node| !self.shard.members.includes(node.id));
        let kept = staying().filter(|member| !is_given_up(member)).map(|member| &member.peer);
        let candidates: Vec<_> = kept.chain(newcomers).cloned().collect();
        let mut members = choose_members(self.shard.id.prefix, self.replicas, &candidates);

        let is_wanted =
            |member: &MemberStatus| members.iter().any(|node| node.id == member.peer.id);
        if self.statuses.iter().any(|member| member.down_for.is_some() && is_wanted(member)) {
            return None;
        }
        // With no node to replace it, a member that is down stays a member if that does not raise
        // the majority. Should it return, its vote is of use at once.
        if members.len() < usize::from(self.replicas)
            && members.len().is_multiple_of(2)
            && !members.is_empty()
        {
            members.extend(staying().find(is_given_up).map(|member| member.peer.clone()));
        }
        Some(members)
    }

    /// The number of nodes in the ring, estimated from how closely they stand here.
    fn ring_size(&self) -> f64 {
        let near = nearest(self.shard.id.prefix, &self.around);
        if near.len() < 2 * LEAVES_EACH_SIDE {
            return near.len().max(1) as f64;
        }
        let arc = near[LEAVES_EACH_SIDE].id.distance_to(near[LEAVES_EACH_SIDE - 1].id);
        (near.len() - 2) as f64 / (arc.top() as f64 / u64::MAX as f64)
    }
}

#[cfg(test)]
mod tests;
