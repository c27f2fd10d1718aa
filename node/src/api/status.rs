//! The cluster's status, judged from what each node says about itself in one broadcast.

use std::{collections::BTreeMap, time::Duration};

use kruh_proto::{
    Cluster, Id, Peer, Prefix,
    peer::{KeeperReport, Mode, NodeReport, Question, Response},
    report::{NodeStatus, Status},
};

use super::{Api, recover::Loss};
use crate::{overlay::LEAVES_EACH_SIDE, replication::choose_members, seam::Failure};

/// A node that takes longer than this to report is left out.
const CENSUS_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_SHARDS_NAMED: usize = 8;

impl Api {
    /// The reports of this node, first, and of those before `until`. Each attends `recovery` before
    /// it reports.
    pub async fn census(
        &self,
        until: Id,
        recovery: Option<u64>,
        deadline: Duration,
    ) -> Result<Vec<NodeReport>, Failure> {
        let deadline = deadline.min(self.env.after(CENSUS_TIMEOUT));
        if let Some(recovery) = recovery {
            self.replication.attend(recovery).await?;
        }
        let mut reports = vec![self.replication.report()];
        let question = recovery.map_or(Question::Census, Question::Attend);
        for response in self.overlay.ask_arc(until, &question, deadline).await {
            if let Response::Census(more) = response {
                reports.extend(more);
            }
        }
        Ok(reports)
    }

    pub(super) async fn status(&self, deadline: Duration) -> Result<Status, Failure> {
        let reports = self.census(self.overlay.me.id, None, deadline).await?;
        Ok(judge(self.overlay.cluster, &reports, self.losses(&reports)))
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

fn judge(cluster: Cluster, reports: &[NodeReport], losses: Vec<Loss>) -> Status {
    let up: BTreeMap<_, _> = reports.iter().map(|report| (report.peer.id, report)).collect();
    let keepers = keepers(reports);
    let members = keepers.iter().flat_map(|keeper| keeper.pointer.shard.members.iter());
    let causes =
        reports.iter().flat_map(|report| &report.down).map(|(peer, cause)| (peer, &**cause));
    let named = members.map(|peer| (peer, "it did not report")).chain(causes);
    let down: BTreeMap<_, _> = named
        .filter(|(peer, _)| !up.contains_key(&peer.id))
        .map(|down| (down.0.id, down))
        .collect();

    let mut status = Status::default();
    status.problems = unsettled(cluster, &up, &keepers, &losses);
    status.settled = status.problems.is_empty();
    let is_down = |(peer, cause): &(&Peer, &str)| {
        format!("node {:.8} at {} is down: {cause}", peer.id, peer.address)
    };
    status.problems.extend(down.values().map(is_down));
    let full = reports.iter().filter(|report| !report.has_room).map(|report| &report.peer.address);
    status.problems.extend(full.map(|address| format!("the disk of {address} is nearly full")));
    status.lost = losses.into_iter().map(|loss| loss.report).collect();
    status.healthy = status.problems.is_empty();
    status.cluster = cluster.to_string();
    status.replicas = cluster.replicas;
    let copies = |keeper: &&KeeperReport| {
        keeper.pointer.shard.members.iter().filter(|member| up.contains_key(&member.id)).count()
    };
    status.copies = keepers.iter().map(copies).min().unwrap_or(0) as u8;
    status.shards = keepers.len() as u64;
    status.nodes = up.values().map(|report| node_status(&report.peer, Some(report))).collect();
    status.nodes.extend(down.values().map(|(peer, _)| node_status(peer, None)));
    status.nodes.sort_by(|left, right| left.address.cmp(&right.address));
    status
}

/// What still has to happen before the shards are as placement wants them, given who is up.
fn unsettled(
    cluster: Cluster,
    up: &BTreeMap<Id, &NodeReport>,
    keepers: &[&KeeperReport],
    losses: &[Loss],
) -> Vec<String> {
    let staying: Vec<_> = up
        .values()
        .filter(|report| report.mode != Mode::Leaving)
        .map(|report| report.peer.clone())
        .collect();
    let (mut misplaced, mut waiting, mut lagging) = (0, 0, 0);
    for keeper in keepers {
        let shard = &keeper.pointer.shard;
        let wanted =
            choose_members(shard.id.prefix, cluster.replicas, &around(shard.id.prefix, &staying));
        let live = shard.members.iter().filter(|member| up.contains_key(&member.id)).count();
        let is_placed =
            live == wanted.len() && wanted.iter().all(|node| shard.members.includes(node.id));
        if !is_placed && !keeper.changing && live < shard.members.len() {
            waiting += 1;
        } else if !is_placed || keeper.changing {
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
    let held = || up.values().flat_map(|report| &report.holds).map(|held| held.shard.id);
    let outdated = held().filter(|held| {
        current.range(held.prefix.subtree()).any(|(_, &generation)| generation > held.generation)
    });
    let lost: Vec<_> = losses.iter().map(|loss| loss.prefix).collect();
    let gaps = Prefix::RING.without(&current.keys().chain(&lost).copied().collect::<Vec<_>>());

    let mut problems = Vec::new();
    if !lost.is_empty() {
        problems.push(format!(
            "no majority for {}; bring the nodes back, or if they are gone for good, run `kruh recover`",
            describe(&lost)
        ));
    }
    if !gaps.is_empty() {
        problems.push(format!("no keeper yet for {}", describe(&gaps)));
    }
    let counts = [
        (misplaced, "shards yet to be moved, split or rebuilt"),
        (waiting, "shards that wait out --replace-after for a member that is down"),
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

/// The nodes that placement looks at, out of all of them in the order of their ids.
fn around(prefix: Prefix, nodes: &[Peer]) -> Vec<Peer> {
    let (before, after) = nodes.split_at(nodes.partition_point(|node| node.id < prefix.middle()));
    let clockwise = || after.iter().chain(before);
    clockwise()
        .take(LEAVES_EACH_SIDE)
        .chain(clockwise().rev().take(LEAVES_EACH_SIDE))
        .cloned()
        .collect()
}

fn describe(parts: &[Prefix]) -> String {
    if parts == [Prefix::RING] {
        return "the whole ring".to_owned();
    }
    let share = 100.0 * parts.iter().map(|part| part.share()).sum::<f64>();
    let mut named: Vec<_> = parts.iter().take(MOST_SHARDS_NAMED).map(Prefix::to_string).collect();
    named.extend((parts.len() > MOST_SHARDS_NAMED).then(|| "…".to_owned()));
    format!("{share:.1}% of the ring (shards {})", named.join(", "))
}

fn node_status(peer: &Peer, report: Option<&NodeReport>) -> NodeStatus {
    let mut node = NodeStatus::default();
    node.id = peer.id.to_string();
    node.address = peer.address.to_string();
    node.zone = peer.zone.as_ref().map(ToString::to_string);
    if let Some(report) = report {
        node.up = true;
        node.leaving = report.mode == Mode::Leaving;
        node.records = report.holds.iter().fold(0, |sum, held| held.records.saturating_add(sum));
        node.shards = report.holds.len() as u64;
        node.keeps = report.keeps.len() as u64;
    }
    node
}
