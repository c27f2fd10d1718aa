//! The cluster's status, judged from what each node says about itself in one census.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join;
use kruh_messages::{
    census::{FailingJob, KeeperReport, NodeReport},
    overlay::Mode,
};
use kruh_proto::{
    Cluster, Id, Peer, Prefix,
    access::Scope,
    report::{NodeStatus, Ring, ShardStatus, Status, Work, ZoneStatus},
};
use kruh_types::text::format_duration;

use super::{
    census::Reporter,
    recover::{Loss, losses},
};
use crate::{
    index::IndexCatalog,
    peers::{LEAVES_EACH_SIDE, Peers, describe_clock_error},
    platform::Failure,
    replication::choose_members,
};

/// The status does not wait for a catalog that is out of reach.
const CATALOG_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_SHARDS_NAMED: usize = 8;

pub(crate) async fn ring(
    reporter: &Reporter,
    catalog: &IndexCatalog,
    scope: &Scope,
    first_depth: u8,
    deadline: Duration,
) -> Result<Ring, Failure> {
    let building = catalog.building(deadline.min(reporter.env.after(CATALOG_TIMEOUT)));
    let (reports, building) = join(reporter.census(deadline), building).await;
    let reports = reports?;
    let mut building = building.unwrap_or_default();
    building.retain(|index| scope.includes(index.table.as_str()));
    let mut ring = ring_of(&reporter.peers, first_depth, &reports);
    let names: Vec<_> =
        building.iter().map(|index| format!("{}.{}", index.table, index.column)).collect();
    let indexing = format!("indexes being built ({})", names.join(", "));
    ring.status.work.extend(work("indexing", names.len(), &indexing));
    Ok(ring)
}

/// All of the status but the indexes.
pub(super) fn ring_of(peers: &Peers, first_depth: u8, reports: &[NodeReport]) -> Ring {
    judge(peers.cluster, reports, losses(peers, first_depth, reports))
}

/// The newest claim to each part of the ring. A deposed keeper may not have noticed yet.
pub(crate) fn keepers(reports: &[NodeReport]) -> Vec<&KeeperReport> {
    let mut claims: Vec<_> = reports.iter().flat_map(|report| &report.keeps).collect();
    claims.sort_by_key(|claim| (prefix_of(claim), claim.pointer.epoch()));
    let mut newest: Vec<&KeeperReport> = Vec::new();
    for claim in claims {
        newest.pop_if(|earlier| prefix_of(earlier).covers(prefix_of(claim)));
        newest.push(claim);
    }
    newest
}

pub(super) fn prefix_of(keeper: &KeeperReport) -> Prefix {
    keeper.pointer.shard.id.prefix
}

/// The parts of the ring that none of `keepers` serves.
pub(super) fn without_keeper(keepers: &[&KeeperReport]) -> BTreeSet<Prefix> {
    let kept: Vec<_> = keepers.iter().copied().map(prefix_of).collect();
    Prefix::RING.without(&kept).into_iter().collect()
}

/// The reports of the nodes that answered, by id.
type Up<'a> = BTreeMap<Id, &'a NodeReport>;

struct DownNode<'a> {
    peer: &'a Peer,
    cause: &'a str,
}

fn judge(cluster: Cluster, reports: &[NodeReport], losses: Vec<Loss>) -> Ring {
    let up: Up = reports.iter().map(|report| (report.peer.id, report)).collect();
    let keepers = keepers(reports);
    let down = down_nodes(reports, &up, &keepers);
    let lost: Vec<_> = losses.iter().map(|loss| loss.prefix).collect();
    let mut kept_or_lost: Vec<_> = keepers.iter().copied().map(prefix_of).collect();
    kept_or_lost.extend(&lost);
    let gaps = Prefix::RING.without(&kept_or_lost);

    let mut shards = kept_shards(cluster, &up, &keepers);
    shards.extend(lost.iter().map(|&prefix| shard_status(prefix, "lost")));
    shards.extend(gaps.iter().map(|&prefix| shard_status(prefix, "no_keeper")));
    shards.sort_by(|left, right| left.start.total_cmp(&right.start));

    let mut status = Status::default();
    status.problems = shard_problems(&lost, &gaps);
    status.work = shard_work(&shards, &up, &keepers);
    // A node's problem makes the cluster unhealthy, but does not unsettle it.
    status.settled = status.problems.is_empty() && status.work.is_empty();
    status.problems.extend(node_problems(reports, &down));
    status.healthy = status.settled && status.problems.is_empty();

    status.lost = losses.into_iter().map(|loss| loss.report).collect();
    status.cluster = cluster.to_string();
    status.replicas = cluster.replicas;
    let copies = keepers.iter().map(|keeper| live_members(keeper, &up).count());
    status.copies = copies.min().unwrap_or(0) as u8;
    status.shards = keepers.len() as u64;
    status.nodes = nodes(&up, &down);
    status.zones = zones(&status.nodes, &up, &keepers);

    let mut ring = Ring::default();
    ring.status = status;
    ring.shards = shards;
    ring
}

/// The members of shards that did not answer, by id, with the cause if some peer knows one.
fn down_nodes<'a>(
    reports: &'a [NodeReport],
    up: &Up,
    keepers: &[&'a KeeperReport],
) -> Vec<DownNode<'a>> {
    let mut down = BTreeMap::new();
    for keeper in keepers {
        for peer in keeper.pointer.shard.members.iter() {
            down.insert(peer.id, DownNode { peer, cause: "it did not report" });
        }
    }
    for report in reports {
        for (peer, cause) in &report.down {
            down.insert(peer.id, DownNode { peer, cause });
        }
    }
    down.into_values().filter(|node| !up.contains_key(&node.peer.id)).collect()
}

fn node_problems(reports: &[NodeReport], down: &[DownNode]) -> Vec<String> {
    let mut problems = Vec::new();
    for DownNode { peer, cause } in down {
        let is_replaced = reports.iter().any(|other| other.peer.address == peer.address);
        let advice = if is_replaced {
            "The new node there takes its place, after --replace-after at the latest"
        } else {
            "Start it again, or join a new node to take its place"
        };
        problems
            .push(format!("node {:.8} at {} is down: {cause}. {advice}", peer.id, peer.address));
    }
    for report in reports.iter().filter(|report| !report.has_room) {
        let address = &report.peer.address;
        problems.push(format!(
            "the disk of {address} is nearly full. Give it room, delete keys, or join more nodes"
        ));
    }
    for report in reports {
        if let Some(damage) = &report.damage {
            let advice = damage_advice(report, reports);
            problems.push(format!(
                "the data of {} is damaged: {damage}. {advice}",
                report.peer.address
            ));
        }
        if let Some(error) = describe_clock_error(report.clock_error_ms) {
            let address = &report.peer.address;
            problems.push(format!("the clock of {address} is {error} its peers'. Set it"));
        }
    }
    problems.extend(reports.iter().flat_map(failing_work));
    problems
}

fn damage_advice(damaged: &NodeReport, reports: &[NodeReport]) -> &'static str {
    if has_only_copy(damaged.peer.id, reports) {
        "It has the only copy of some shards, so it cannot be mended. Save the keys that can be read"
    } else if damaged.mode == Mode::Leaving {
        "It hands its shards over, and then joins again as a new node"
    } else if reports.iter().all(|report| report.damage.is_some()) {
        "No node that is up is whole, so none can be mended. Take a backup now"
    } else {
        "It is mended once other nodes that are whole can take its shards"
    }
}

/// Whether `node` is the one member of some shard.
pub(super) fn has_only_copy(node: Id, reports: &[NodeReport]) -> bool {
    keepers(reports)
        .iter()
        .any(|keeper| keeper.pointer.shard.members.iter().all(|member| member.id == node))
}

fn nodes(up: &Up, down: &[DownNode]) -> Vec<NodeStatus> {
    let mut nodes: Vec<_> =
        up.values().map(|report| node_status(&report.peer, Some(report))).collect();
    nodes.extend(down.iter().map(|node| node_status(node.peer, None)));
    nodes.sort_by(|left, right| left.address.cmp(&right.address));
    nodes
}

/// The shard's members that are up, as they describe themselves now.
fn live_members<'a>(keeper: &'a KeeperReport, up: &'a Up) -> impl Iterator<Item = &'a Peer> {
    keeper.pointer.shard.members.iter().filter_map(|member| Some(&up.get(&member.id)?.peer))
}

fn kept_shards(cluster: Cluster, up: &Up, keepers: &[&KeeperReport]) -> Vec<ShardStatus> {
    let staying: Vec<_> = up
        .values()
        .filter(|report| report.mode != Mode::Leaving)
        .map(|report| report.peer.clone())
        .collect();
    let mut shards = Vec::new();
    for keeper in keepers {
        let shard = &keeper.pointer.shard;
        let mut status = shard_status(shard.id.prefix, shard_state(cluster, keeper, up, &staying));
        status.members = shard.members.iter().map(|member| member.id.to_string()).collect();
        if let Some(report) = keeper.pointer.keeper().and_then(|peer| up.get(&peer.id)) {
            status.keeper = Some(report.peer.id.to_string());
            let replica = report.holds.iter().find(|held| held.shard.id == shard.id);
            status.records = replica.map_or(0, |replica| replica.records);
        }
        shards.push(status);
    }
    shards
}

/// What has to happen before a shard is as placement wants it, among the nodes that are `staying`.
fn shard_state(cluster: Cluster, keeper: &KeeperReport, up: &Up, staying: &[Peer]) -> &'static str {
    let prefix = prefix_of(keeper);
    let members = &keeper.pointer.shard.members;
    let wanted = choose_members(prefix, cluster.replicas, &placement_candidates(prefix, staying));
    let live = live_members(keeper, up).count();
    let is_placed = live == wanted.len() && wanted.iter().all(|node| members.includes(node.id));
    let has_member_down = live < members.len();
    if !is_placed && !keeper.changing && has_member_down {
        "waiting"
    } else if !is_placed || keeper.changing {
        "moving"
    } else if keeper.lagging.iter().any(|member| up.contains_key(member)) {
        "repairing"
    } else if has_member_down {
        "degraded"
    } else {
        "healthy"
    }
}

fn shard_status(prefix: Prefix, state: &str) -> ShardStatus {
    let mut status = ShardStatus::default();
    status.shard = prefix.to_string();
    status.state = state.to_owned();
    status.start = *prefix.span().start() as f64 / u64::MAX as f64;
    status.share = prefix.share();
    status
}

/// One line for each kind of background work that keeps failing at a node.
fn failing_work(report: &NodeReport) -> Vec<String> {
    let mut lines = Vec::new();
    for same in report.failing.chunk_by(|one, next| one.job == next.job) {
        let FailingJob { job, failing_for_ms, last_cause, .. } = &same[0];
        let mut shards: Vec<_> = same.iter().filter_map(|failing| failing.shard).collect();
        shards.dedup();
        let place =
            if shards.is_empty() { String::new() } else { format!(" in {}", describe(&shards)) };
        let time = format_duration(Duration::from_secs(failing_for_ms / 1000));
        lines.push(format!(
            "{} has failed at {job}{place} for {time}: {last_cause}",
            report.peer.address
        ));
    }
    lines
}

fn shard_problems(lost: &[Prefix], gaps: &[Prefix]) -> Vec<String> {
    let mut problems = Vec::new();
    if !lost.is_empty() {
        problems.push(format!(
            "no majority for {}; bring the nodes back, or if they are gone for good, run `kruh recover`",
            describe(lost)
        ));
    }
    if !gaps.is_empty() {
        problems.push(format!(
            "no keeper yet for {}. If that lasts, check that the nodes reach each other",
            describe(gaps)
        ));
    }
    problems
}

fn shard_work(shards: &[ShardStatus], up: &Up, keepers: &[&KeeperReport]) -> Vec<Work> {
    let generations: BTreeMap<_, _> = keepers
        .iter()
        .map(|keeper| (prefix_of(keeper), keeper.pointer.shard.id.generation))
        .collect();
    let held = up.values().flat_map(|report| &report.holds).map(|held| held.shard.id);
    let outdated = held.filter(|held| {
        generations
            .range(held.prefix.subtree())
            .any(|(_, &generation)| generation > held.generation)
    });
    let in_state =
        |state, what| work(state, shards.iter().filter(|shard| shard.state == state).count(), what);
    let all = [
        in_state("moving", "shards yet to be moved, split or rebuilt"),
        in_state("waiting", "shards that wait out --replace-after for a member that is down"),
        in_state("repairing", "shards with a member that is catching up"),
        work("cleaning", outdated.count(), "old replicas yet to be replaced or deleted"),
    ];
    all.into_iter().flatten().collect()
}

fn work(kind: &str, count: usize, what: &str) -> Option<Work> {
    if count == 0 {
        return None;
    }
    let mut work = Work::default();
    work.kind = kind.to_owned();
    work.count = count as u64;
    work.description = format!("{what}: {count}");
    Some(work)
}

fn zones(nodes: &[NodeStatus], up: &Up, keepers: &[&KeeperReport]) -> Vec<ZoneStatus> {
    let mut zones: BTreeMap<String, ZoneStatus> = BTreeMap::new();
    for node in nodes {
        let Some(name) = &node.zone else { continue };
        let zone = zones.entry(name.clone()).or_default();
        zone.zone = name.clone();
        zone.nodes += 1;
        zone.up += u64::from(node.up);
    }
    for keeper in keepers {
        let live_zones: Vec<_> = live_members(keeper, up).map(|member| &member.zone).collect();
        let distinct: BTreeSet<_> = live_zones.iter().copied().flatten().collect();
        for name in distinct {
            let elsewhere = live_zones.iter().filter(|other| other.as_ref() != Some(name)).count();
            if elsewhere < keeper.pointer.shard.members.majority()
                && let Some(zone) = zones.get_mut(&name.to_string())
            {
                zone.needed_by += 1;
            }
        }
    }
    zones.into_values().collect()
}

/// The nodes on either side of the shard's middle. `nodes` must be in the order of their ids.
fn placement_candidates(prefix: Prefix, nodes: &[Peer]) -> Vec<Peer> {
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
    let mut named: Vec<_> = parts.iter().take(MAX_SHARDS_NAMED).map(Prefix::to_string).collect();
    if parts.len() > MAX_SHARDS_NAMED {
        named.push("…".to_owned());
    }
    format!("{share:.1}% of the ring (shards {})", named.join(", "))
}

fn node_status(peer: &Peer, report: Option<&NodeReport>) -> NodeStatus {
    let mut node = NodeStatus::default();
    node.id = peer.id.to_string();
    node.address = peer.address.to_string();
    node.zone = peer.zone.as_ref().map(ToString::to_string);
    if let Some(report) = report {
        node.up = true;
        node.release = Some(report.release.clone());
        node.clock_error_ms = report.clock_error_ms;
        node.leaving = report.mode == Mode::Leaving;
        node.records = report.holds.iter().fold(0, |sum, held| held.records.saturating_add(sum));
        node.shards = report.holds.len() as u64;
        node.keeps = report.keeps.len() as u64;
    }
    node
}
