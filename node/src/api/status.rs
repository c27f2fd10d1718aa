//! The cluster's status, judged from what each node says about itself in one broadcast.

use std::{collections::BTreeMap, time::Duration};

use kruh_proto::{
    Cluster, Id, Peer, Prefix,
    peer::{KeeperReport, Mode, NodeReport, Question, Response},
    report::{NodeStatus, Status},
};

use super::Api;
use crate::replication::choose_members;

/// A node that takes longer than this to report is left out.
const CENSUS_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_SHARDS_NAMED: usize = 8;

impl Api {
    /// The reports of this node and of those before `until`.
    pub async fn census(&self, until: Id, deadline: Duration) -> Vec<NodeReport> {
        let deadline = deadline.min(self.env.after(CENSUS_TIMEOUT));
        let mut reports = vec![self.replication.report()];
        for response in self.overlay.ask_arc(until, &Question::Census, deadline).await {
            if let Response::Census(more) = response {
                reports.extend(more);
            }
        }
        reports
    }

    pub(super) async fn status(&self, deadline: Duration) -> Status {
        judge(self.overlay.cluster, &self.census(self.overlay.me.id, deadline).await)
    }
}

/// The newest claim to each part of the ring. A deposed keeper may not have noticed yet.
pub(super) fn keepers(reports: &[NodeReport]) -> Vec<&KeeperReport> {
    let mut claims: Vec<_> = reports.iter().flat_map(|report| &report.keeps).collect();
    claims.sort_by_key(|claim| (claim.pointer.shard.id.prefix, claim.pointer.epoch()));
    let mut newest: Vec<&KeeperReport> = Vec::new();
    for claim in claims {
        let prefix = claim.pointer.shard.id.prefix;
        newest.pop_if(|earlier| earlier.pointer.shard.id.prefix.covers(prefix));
        newest.push(claim);
    }
    newest
}

fn judge(cluster: Cluster, reports: &[NodeReport]) -> Status {
    let up: BTreeMap<_, _> = reports.iter().map(|report| (report.peer.id, report)).collect();
    let keepers = keepers(reports);
    let members = keepers.iter().flat_map(|keeper| keeper.pointer.shard.members.iter());
    let named = members.chain(reports.iter().flat_map(|report| &report.down));
    let down: BTreeMap<_, _> =
        named.filter(|peer| !up.contains_key(&peer.id)).map(|peer| (peer.id, peer)).collect();

    let mut status = Status::default();
    status.problems = unsettled(cluster, &up, &keepers);
    status.settled = status.problems.is_empty();
    status.problems.extend(down.values().map(|peer| format!("node {} is down", peer.address)));
    status.healthy = status.problems.is_empty();
    status.cluster = cluster.to_string();
    status.replicas = cluster.replicas;
    let copies = |keeper: &&KeeperReport| {
        keeper.pointer.shard.members.iter().filter(|member| up.contains_key(&member.id)).count()
    };
    status.copies = keepers.iter().map(copies).min().unwrap_or(0) as u8;
    status.shards = keepers.len() as u64;
    status.nodes = up.values().map(|report| node_status(&report.peer, Some(report))).collect();
    status.nodes.extend(down.values().map(|peer| node_status(peer, None)));
    status.nodes.sort_by(|left, right| left.address.cmp(&right.address));
    status
}

/// What still has to happen before the shards are as placement wants them, given who is up.
fn unsettled(
    cluster: Cluster,
    up: &BTreeMap<Id, &NodeReport>,
    keepers: &[&KeeperReport],
) -> Vec<String> {
    let staying: Vec<_> = up
        .values()
        .filter(|report| report.mode != Mode::Leaving)
        .map(|report| report.peer.clone())
        .collect();
    let (mut misplaced, mut lagging) = (0, 0);
    for keeper in keepers {
        let shard = &keeper.pointer.shard;
        let wanted = choose_members(shard.id.prefix, cluster.replicas, &staying);
        let live = shard.members.iter().filter(|member| up.contains_key(&member.id)).count();
        if keeper.changing
            || live != wanted.len()
            || !wanted.iter().all(|node| shard.members.includes(node.id))
        {
            misplaced += 1;
        } else if keeper.lagging.iter().any(|member| up.contains_key(member)) {
            lagging += 1;
        }
    }

    let current: BTreeMap<_, _> = keepers
        .iter()
        .map(|keeper| keeper.pointer.shard.id)
        .map(|id| (id.prefix, id.generation))
        .collect();
    let held = || up.values().flat_map(|report| &report.holds);
    let outdated = held().filter(|held| {
        current.range(held.prefix.subtree()).any(|(_, &generation)| generation > held.generation)
    });
    let gaps = Prefix::RING.without(&current.keys().copied().collect::<Vec<_>>());

    let mut problems = Vec::new();
    if !gaps.is_empty() {
        let share = 100.0 * gaps.iter().map(|gap| gap.share()).sum::<f64>();
        let mut named: Vec<_> =
            gaps.iter().take(MOST_SHARDS_NAMED).map(Prefix::to_string).collect();
        named.extend((gaps.len() > MOST_SHARDS_NAMED).then(|| "…".to_owned()));
        problems.push(format!("no keeper for {share:.1}% of the ring ({})", named.join(", ")));
    }
    let counts = [
        (misplaced, "shards yet to be moved, split or rebuilt"),
        (lagging, "shards with a member that is catching up"),
        (outdated.count(), "old replicas yet to be replaced or deleted"),
    ];
    problems.extend(
        counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{what}: {count}")),
    );
    problems
}

fn node_status(peer: &Peer, report: Option<&NodeReport>) -> NodeStatus {
    let mut node = NodeStatus::default();
    node.id = peer.id.to_string();
    node.address = peer.address.to_string();
    node.zone = peer.zone.as_ref().map(ToString::to_string);
    if let Some(report) = report {
        node.up = true;
        node.leaving = report.mode == Mode::Leaving;
        node.records = report.records;
        node.shards = report.holds.len() as u64;
        node.keeps = report.keeps.len() as u64;
    }
    node
}
