//! Metrics, logs, and what the status tells an operator.

use serde_json::Value;

use crate::{
    cluster::{Cluster, Daemon},
    support::{column, eventually, items, json_lines},
};

/// The sum over the running nodes of the samples that start with `name`.
fn total(cluster: &Cluster, name: &str) -> f64 {
    let of_node = |node: &Daemon| {
        let text = String::from_utf8(node.http("GET", "/metrics", &[], b"").body).unwrap();
        let samples =
            text.lines().filter_map(|line| line.strip_prefix("kruh_")?.strip_prefix(name));
        samples.map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
    };
    cluster.running().map(of_node).sum()
}

fn until_total(cluster: &Cluster, name: &str, is_wanted: impl Fn(f64) -> bool) {
    eventually(name, || is_wanted(total(cluster, name)).then_some(()));
}

#[test]
fn metrics_follow_requests_failures_and_repairs() {
    let mut cluster = Cluster::start(3, &[]);
    let node = &cluster.nodes[0];
    node.kruh(&["put", "k", "v"]).expect(0);
    node.kruh(&["put", "k", "v", "--if-absent"]).expect(3);
    node.http("PUT", "/v1/tables/t/keys/brief?ttl=1ms", &[], b"v");
    let exact = [
        (r#"requests_total{operation="put",outcome="ok"}"#, 2.0),
        (r#"requests_total{operation="put",outcome="condition_failed"}"#, 1.0),
        (r#"request_duration_seconds_count{operation="put"}"#, 3.0),
        ("expired_keys_total", 1.0),
        ("records", 3.0),
        ("shards_kept", 64.0),
        ("shards_held", 192.0),
        ("replicas_lacking", 0.0),
        ("ready", 3.0),
    ];
    exact
        .into_iter()
        .for_each(|(name, wanted)| until_total(&cluster, name, |found| found == wanted));
    for name in [
        "lookup_hops_count",
        "commit_duration_seconds_sum",
        "shard_changes",
        "disk_used",
        "disk_free",
    ] {
        until_total(&cluster, name, |found| found > 0.0);
    }

    let mut lost = cluster.nodes.pop().unwrap();
    let takeovers = total(&cluster, "takeovers");
    lost.kill();
    until_total(&cluster, "replicas_lacking", |found| found == 64.0);
    until_total(&cluster, "peers_down", |found| found == 2.0);
    assert!(total(&cluster, "takeovers") > takeovers);
    cluster.nodes[0].import(&items(200));
    lost.start(&[]);
    until_total(&cluster, "replicas_lacking", |found| found == 0.0);
    assert!(total(&cluster, "repaired_records") >= 200.0 && total(&cluster, "repairs") > 0.0);

    lost.kill();
    cluster.nodes[1].kill();
    until_total(&cluster, "shards_without_majority", |found| found == 64.0);
    let failures = total(&cluster, "request_failures_total");
    assert_eq!(
        cluster.nodes[0].http("GET", "/v1/tables/t/keys/k?timeout=10ms", &[], b"").status,
        503
    );
    assert_eq!(total(&cluster, "request_failures_total"), failures + 1.0);
}

#[test]
fn json_logs_are_json_to_the_last_line() {
    let cluster = Cluster::start(1, &["--log-format=json"]);
    let mut second = cluster.daemon("second", &["--log-format=json"]);
    second.listen = cluster.nodes[0].address.clone();
    second.refuses(&[], 1, "cannot listen");
    for (node, level) in [(&cluster.nodes[0], "INFO"), (&second, "ERROR")] {
        let last = json_lines(node.log().as_bytes()).pop().unwrap();
        assert!(
            last["level"] == level && last["timestamp"].is_string() && last["message"].is_string(),
            "{last}"
        );
    }
}

#[test]
fn a_zone_can_be_lost_and_the_status_says_what_to_do() {
    let mut cluster = Cluster::start(0, &[]);
    for zone in ["a", "b", "c", "a", "b"] {
        let mut node = cluster.daemon(&format!("node{}", cluster.nodes.len()), &["--zone", zone]);
        let join = cluster.nodes.first().map(|first| format!("--join={}", first.address));
        node.start(join.as_deref().as_slice());
        cluster.nodes.push(node);
    }
    cluster.settle();
    let status = |cluster: &Cluster| cluster.nodes[2].json(&["status"]).remove(0);
    let of_zones = |status: &Value, field| column(status["zones"].as_array().unwrap(), field);
    assert_eq!(of_zones(&status(&cluster), "needed_by"), ["0"; 3]);
    cluster.nodes[0].import(&items(1000));

    [0, 3].into_iter().for_each(|node| cluster.nodes[node].kill());
    assert_eq!(cluster.nodes[1].export(), items(1000));
    cluster.nodes[4].import(&items(2000));
    let status = status(&cluster);
    assert_eq!(of_zones(&status, "up"), ["0", "2", "1"]);
    assert_eq!(of_zones(&status, "needed_by"), ["0", "64", "64"]);
    assert_eq!(column(status["work"].as_array().unwrap(), "kind"), ["waiting"]);
    let printed = cluster.nodes[2].kruh(&["status"]).text();
    for line in [
        "Start it again, or join a new node",
        "in progress, shards that wait",
        "zone a: 0 of 2 nodes up",
    ] {
        assert!(printed.contains(line), "{printed}");
    }
}
