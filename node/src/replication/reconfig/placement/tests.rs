use kruh_messages::{Members, ShardId};
use kruh_proto::Id;

use super::*;

fn nodes(seed: u64, count: u64) -> Vec<Peer> {
    let id = |number| Id::hash(&kruh_proto::codec::encode(&(seed, number)));
    (0..count)
        .map(|number| Peer { id: id(number), address: "a:1".parse().unwrap(), zone: None })
        .collect()
}

fn placement(nodes: &[Peer]) -> Vec<Vec<Peer>> {
    Prefix::RING.pieces(6).map(|prefix| choose_members(prefix, 3, nodes)).collect()
}

/// The members that a shard of `members` moves to, when they have been down for these seconds and
/// `others` are up too.
fn moves_to(members: &[Peer], down: [Option<u64>; 3], others: &[Peer]) -> Option<Members> {
    let id = ShardId { prefix: Prefix::around(Id::ZERO, 6), generation: 1 };
    let shard = Shard { id, members: members.to_vec().try_into().unwrap() };
    let status = |(peer, down): (&Peer, Option<u64>)| MemberStatus {
        peer: peer.clone(),
        down_for: down.map(Duration::from_secs),
        has_successor: false,
        is_leaving: false,
    };
    let statuses = members.iter().zip(down).map(status).collect();
    let situation =
        Situation { shard, is_large: false, statuses, around: others.to_vec(), replicas: 3 };
    situation.plan(&Tuning::default()).map(|plan| situation.shard.after(&plan).remove(0).members)
}

#[test]
fn load_is_even_and_a_join_moves_shards_only_to_the_joiner() {
    for seed in 0..20 {
        let nodes = nodes(seed, 7);
        let before = placement(&nodes[..6]);
        let after = placement(&nodes);
        for node in &nodes[..6] {
            let held = before.iter().filter(|members| members.contains(node)).count();
            assert!((22..=42).contains(&held), "seed {seed}: {held} shards, against a mean of 32");
        }
        for (before, after) in before.iter().zip(&after) {
            assert!(after.iter().all(|member| before.contains(member) || *member == nodes[6]));
        }
    }
}

#[test]
fn members_go_to_as_many_zones_as_there_are() {
    let mut nodes = nodes(1, 8);
    for node in &mut nodes {
        node.zone = "large".parse().ok();
    }
    nodes[0].zone = "small".parse().ok();
    assert!(
        placement(&nodes).iter().all(|members| members.len() == 3 && members.contains(&nodes[0]))
    );
}

#[test]
fn a_member_that_is_down_is_replaced_only_in_time_and_only_by_another() {
    let nodes = nodes(1, 4);
    let members = placement(&nodes).remove(0);
    let spare: Vec<_> = nodes.into_iter().filter(|node| !members.contains(node)).collect();
    assert_eq!(moves_to(&members, [None, None, Some(59)], &spare), None);
    assert_eq!(moves_to(&members, [None, None, Some(60)], &[]), None);
    let moved = moves_to(&members, [None, None, Some(60)], &spare).unwrap();
    assert!(moved.are(&[&members[..2], &spare].concat()));
}

#[test]
fn nodes_that_hold_all_shards_are_preferred_equally_often() {
    for (seed, count) in (0..20).zip([2, 3].into_iter().cycle()) {
        let nodes = nodes(seed, count);
        let placement = placement(&nodes);
        for node in &nodes {
            let firsts = placement.iter().filter(|members| members[0] == *node).count();
            assert!(firsts.abs_diff(64 / nodes.len()) <= 1, "{firsts} among {count}");
        }
    }
}
