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
    Error, ErrorKind, Id, Peer, Prefix,
    report::{LostShard, Status},
};

use super::{
    census::Reporter,
    status::{keepers, without_keeper},
};
use crate::{peers::Peers, replication::choose_members};

/// A recovery's number rises by a random step of up to this, so that recoveries on two sides of a
/// partition most likely differ, and one gives way.
const NUMBER_SPREAD: u64 = 1000;

pub(crate) struct Loss {
    pub prefix: Prefix,
    survivors: Vec<Peer>,
    pub report: LostShard,
}

/// A node that is up, and its copy of a shard.
struct Holder<'a> {
    node: &'a Peer,
    replica: &'a ReplicaReport,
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
    losses_as_accepted(peers, first_depth, &before, accepted)?;
    let last = before.iter().map(|report| report.attended).max().unwrap_or(0);
    let recovery = last.saturating_add(1 + env.random() % NUMBER_SPREAD);
    let reports = reporter
        .gather(Census { until: peers.me.id, recovery: Some(recovery), scrub: None }, deadline)
        .await?;
    let losses = losses_as_accepted(peers, first_depth, &reports, accepted)?;

    let nodes: Vec<_> = reports.iter().map(|report| report.peer.clone()).collect();
    let mut by_node = BTreeMap::new();
    for Loss { prefix, mut survivors, .. } in losses {
        if survivors.is_empty() {
            survivors = choose_members(prefix, 1, &nodes);
        }
        let Some(id) = ShardId::rebuilt(prefix, recovery) else {
            return Err(Error::invalid("the numbers for recoveries are used up"));
        };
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
fn losses_as_accepted(
    peers: &Peers,
    first_depth: u8,
    reports: &[NodeReport],
    accepted: &Status,
) -> Result<Vec<Loss>, Error> {
    let losses = losses(peers, first_depth, reports);
    let up: BTreeSet<_> = reports.iter().map(|report| report.peer.id.to_string()).collect();
    let are_same_losses = losses.iter().map(|loss| &loss.report).eq(&accepted.lost);
    let are_still_up = accepted.nodes.iter().all(|node| !node.up || up.contains(&node.id));
    if are_same_losses && are_still_up {
        return Ok(losses);
    }
    let cause = "the cluster has changed since the lost shards were listed; nothing was rebuilt";
    Err(Error::new(ErrorKind::ConditionFailed, cause))
}

/// The parts of the ring that no keeper serves, nor can while only these nodes are up.
pub(crate) fn losses(peers: &Peers, first_depth: u8, reports: &[NodeReport]) -> Vec<Loss> {
    let mut gaps = without_keeper(&keepers(reports));
    // Nodes that hold nothing may be new and cut off, and have nothing to save in any case.
    let holds_nothing =
        |report: &NodeReport| report.holds.is_empty() && report.set_aside.is_empty();
    if gaps.is_empty() || reports.iter().all(holds_nothing) {
        return Vec::new();
    }
    let down = down_nodes(reports);

    let mut losses = Vec::new();
    for (prefix, holders) in shards_newest_first(reports) {
        // The newest shard that overlaps a gap decides that part of it.
        let overlapping: Vec<_> = gaps.extract_if(.., |gap| gap.overlaps(prefix)).collect();
        gaps.extend(overlapping.iter().flat_map(|gap| gap.without(&[prefix])));
        let Some(report) = report_if_lost(peers, &holders, &down) else { continue };
        let survivors: Vec<_> = holders.iter().map(|holder| holder.node.clone()).collect();
        for gap in overlapping {
            // Of two prefixes that overlap, the narrower sorts last.
            losses.push(Loss::new(gap.max(prefix), survivors.clone(), report.clone()));
        }
    }
    // No node that is up has a copy of what remains.
    let pieces = gaps.into_iter().flat_map(|gap| gap.pieces(first_depth));
    losses.extend(pieces.map(|piece| Loss::new(piece, Vec::new(), LostShard::default())));
    losses.sort_by_key(|loss| loss.prefix);
    losses
}

/// The nodes that some report calls down, and that have not reported themselves.
fn down_nodes(reports: &[NodeReport]) -> BTreeSet<Id> {
    let mut down: BTreeSet<_> =
        reports.iter().flat_map(|report| &report.down).map(|(peer, _)| peer.id).collect();
    for report in reports {
        down.remove(&report.peer.id);
    }
    down
}

/// Each generation of each shard of which a copy is left, with its holders in the order of their ids.
fn shards_newest_first(reports: &[NodeReport]) -> Vec<(Prefix, Vec<Holder<'_>>)> {
    let mut by_shard: BTreeMap<_, Vec<Holder>> = BTreeMap::new();
    for report in reports {
        for replica in report.holds.iter().chain(&report.set_aside) {
            let ShardId { prefix, generation } = replica.shard.id;
            let holders = by_shard.entry((Reverse(generation), prefix)).or_default();
            holders.push(Holder { node: &report.peer, replica });
        }
    }
    let mut shards = Vec::new();
    for ((_, prefix), mut holders) in by_shard {
        holders.sort_by_key(|holder| holder.node.id);
        shards.push((prefix, holders));
    }
    shards
}

/// What is left of a shard that has no keeper, or `None` if the shard can still elect one.
fn report_if_lost(peers: &Peers, holders: &[Holder], down: &BTreeSet<Id>) -> Option<LostShard> {
    let members = &holders[0].replica.shard.members;
    let replicas = || holders.iter().map(|holder| holder.replica);
    let lacks_majority = |members: &&Members| {
        members.iter().filter(|member| !down.contains(&member.id)).count() < members.majority()
    };
    // A node that has set a replica aside has another id than the member that it was.
    let voters = holders.iter().filter(|holder| members.includes(holder.node.id)).count();
    let outdated = voters < members.majority() && replicas().any(|replica| replica.is_superseded);
    let planned = replicas().filter_map(|replica| replica.planned.as_ref());
    let stuck_members = match planned.chain([members]).find(lacks_majority) {
        Some(without_majority) => without_majority,
        None if outdated || voters == 0 => members,
        None => return None,
    };

    let mut report = LostShard::default();
    report.survivors = holders.iter().map(|holder| holder.node.address.to_string()).collect();
    let down_members = stuck_members.iter().filter(|member| down.contains(&member.id));
    report.down = down_members.map(|member| peers.latest(member).address.to_string()).collect();
    report.records = replicas().map(|replica| replica.records).max().unwrap_or(0);
    report.outdated = outdated;
    report.set_aside = voters == 0;
    report.undoes_deletes = voters < holders.len();
    Some(report)
}

impl Loss {
    fn new(prefix: Prefix, survivors: Vec<Peer>, mut report: LostShard) -> Self {
        report.shard = prefix.to_string();
        Self { prefix, survivors, report }
    }
}
