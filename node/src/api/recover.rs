//! Finds the shards that have lost their majority, and has them rebuilt from what is left.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::{
    List, Members, Shard, ShardId,
    census::{Census, NodeReport, ReplicaReport},
    replication::Rebuild,
};
use kruh_proto::{
    Error, ErrorKind, Peer, Prefix,
    report::{LostShard, Status},
};

use super::{census::Reporter, status::keepers};
use crate::{peers::Peers, replication::choose_members};

/// Recoveries on two sides of a partition should not get the same number, so that one gives way.
const NUMBER_SPREAD: u64 = 1000;

pub(crate) struct Loss {
    pub prefix: Prefix,
    survivors: Vec<Peer>,
    pub report: LostShard,
}

/// `accepted` is the status that the operator saw.
pub(crate) async fn recover(
    reporter: &Reporter,
    first_depth: u8,
    accepted: &Status,
    deadline: Duration,
) -> Result<(), Error> {
    let Reporter { env, peers, .. } = reporter;
    let before = reporter.census(deadline).await?;
    as_accepted(peers, first_depth, &before, accepted)?;
    let last = before.iter().map(|report| report.attended).max().unwrap_or(0);
    let recovery = last.saturating_add(1 + env.random() % NUMBER_SPREAD);
    let reports =
        reporter.gather(Census { until: peers.me.id, recovery: Some(recovery) }, deadline).await?;
    let losses = as_accepted(peers, first_depth, &reports, accepted)?;

    let nodes: Vec<_> = reports.iter().map(|report| report.peer.clone()).collect();
    let mut by_node = BTreeMap::new();
    for Loss { prefix, mut survivors, .. } in losses {
        if survivors.is_empty() {
            survivors = choose_members(prefix, 1, &nodes);
        }
        let id = ShardId::rebuilt(prefix, recovery);
        let id = id.ok_or_else(|| Error::invalid("the numbers for recoveries are used up"))?;
        let members: Members = survivors.try_into().map_err(Error::invalid)?;
        for node in members.iter() {
            let (_, shards) = by_node.entry(node.id).or_insert((node.clone(), Vec::new()));
            shards.push(Shard { id, members: members.clone() });
        }
    }
    let rebuilds = by_node.into_values().map(async |(node, shards)| {
        peers.call_until(deadline, &node, Rebuild(List(shards))).await.map_err(|failure| {
            let cause = format!("{}: {failure}; recover again to finish", node.address);
            Error::new(ErrorKind::OutcomeUnknown, cause)
        })
    });
    join_all(rebuilds.collect::<Vec<_>>()).await.into_iter().collect()
}

/// The losses, unless they differ from those accepted or would cost a node that was shown as up.
fn as_accepted(
    peers: &Peers,
    first_depth: u8,
    reports: &[NodeReport],
    accepted: &Status,
) -> Result<Vec<Loss>, Error> {
    let losses = losses(peers, first_depth, reports);
    let up: BTreeSet<_> = reports.iter().map(|report| report.peer.id.to_string()).collect();
    if losses.iter().map(|loss| &loss.report).eq(&accepted.lost)
        && accepted.nodes.iter().all(|node| !node.up || up.contains(&node.id))
    {
        return Ok(losses);
    }
    let cause = "the cluster has changed since the lost shards were listed; nothing was rebuilt";
    Err(Error::new(ErrorKind::ConditionFailed, cause))
}

/// The parts of the ring that no keeper serves, nor can while only these nodes are up.
pub(crate) fn losses(peers: &Peers, first_depth: u8, reports: &[NodeReport]) -> Vec<Loss> {
    let kept = keepers(reports).into_iter().map(|keeper| keeper.pointer.shard.id.prefix);
    let mut gaps: BTreeSet<_> =
        Prefix::RING.without(&kept.collect::<Vec<_>>()).into_iter().collect();
    // Nodes that hold nothing may be new and cut off, and have nothing to save in any case.
    let holds_nothing =
        |report: &NodeReport| report.holds.is_empty() && report.set_aside.is_empty();
    if gaps.is_empty() || reports.iter().all(holds_nothing) {
        return Vec::new();
    }
    let mut down: BTreeSet<_> =
        reports.iter().flat_map(|report| &report.down).map(|(peer, _)| peer.id).collect();
    for report in reports {
        down.remove(&report.peer.id);
    }
    let mut newest_first: BTreeMap<_, Vec<(&Peer, &ReplicaReport)>> = BTreeMap::new();
    for report in reports {
        for held in report.holds.iter().chain(&report.set_aside) {
            let ShardId { prefix, generation } = held.shard.id;
            newest_first
                .entry((Reverse(generation), prefix))
                .or_default()
                .push((&report.peer, held));
        }
    }

    let mut losses = Vec::new();
    for ((_, prefix), mut holders) in newest_first {
        let overlapping: Vec<_> = gaps.extract_if(.., |gap| gap.overlaps(prefix)).collect();
        gaps.extend(overlapping.iter().flat_map(|gap| gap.without(&[prefix])));
        holders.sort_by_key(|(node, _)| node.id);
        let (members, held) =
            (&holders[0].1.shard.members, || holders.iter().map(|(_, held)| held));
        let is_short = |members: &&Members| {
            members.iter().filter(|member| !down.contains(&member.id)).count() < members.majority()
        };
        // A node that has set a replica aside has another id than the member that it was.
        let voters = holders.iter().filter(|(node, _)| members.includes(node.id)).count();
        let outdated = voters < members.majority() && held().any(|held| held.is_superseded);
        let planned = held().filter_map(|held| held.planned.as_ref());
        let Some(short) = planned
            .chain([members])
            .find(is_short)
            .or((outdated || voters == 0).then_some(members))
        else {
            continue;
        };
        let mut report = LostShard::default();
        report.survivors = holders.iter().map(|(node, _)| node.address.to_string()).collect();
        let down = short.iter().filter(|member| down.contains(&member.id));
        report.down = down.map(|member| peers.latest(member).address.to_string()).collect();
        report.records = held().map(|held| held.records).max().unwrap_or(0);
        report.outdated = outdated;
        report.set_aside = voters == 0;
        report.undoes_deletes = voters < holders.len();
        let survivors: Vec<_> = holders.iter().map(|&(node, _)| node.clone()).collect();
        let parts = overlapping.into_iter().map(|gap| gap.max(prefix));
        losses.extend(parts.map(|part| Loss::new(part, survivors.clone(), report.clone())));
    }
    let pieces = gaps.into_iter().flat_map(|gap| gap.pieces(first_depth));
    losses.extend(pieces.map(|piece| Loss::new(piece, Vec::new(), LostShard::default())));
    losses.sort_by_key(|loss| loss.prefix);
    losses
}

impl Loss {
    fn new(prefix: Prefix, survivors: Vec<Peer>, mut report: LostShard) -> Self {
        report.shard = prefix.to_string();
        Self { prefix, survivors, report }
    }
}
