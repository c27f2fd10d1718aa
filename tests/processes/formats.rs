//! What format 1 has stored opens whole. The scripts in `tests/fixtures/` tell what is in it.

use std::{fs, process::Command};

use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::{
    cluster::{Cluster, Daemon},
    support::{column, eventually, json_lines, root, run},
};

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/format-1/{name}", root().display())
}

/// Waits without a word to the indexes, since `index list` would help to build them.
fn until_indexed(node: &Daemon, table: &str, column: &str) {
    eventually("queries use the index", || {
        let ran = node.kruh(&["topk", "1", "-t", table, "--by", column, "--explain"]).expect(0);
        (json_lines(ran.stderr.as_bytes())[0]["plan"] == "index").then_some(())
    });
}

fn stored() -> Vec<Value> {
    json_lines(&fs::read(fixture("records.jsonl")).unwrap())
}

/// The records that the node serves. Its index must be there, and right.
fn served(node: &Daemon) -> Vec<Value> {
    until_indexed(node, "summits", "metres");
    let top = node.kruh(&[
        "topk",
        "2",
        "-t",
        "summits",
        "--by",
        "metres",
        "--algorithm",
        "ta",
        "-o",
        "json",
    ]);
    assert_eq!(column(&top.json(), "score"), ["4806", "4634"]);
    ["default", "summits"].iter().flat_map(|table| node.json(&["range", "-t", table])).collect()
}

#[test]
fn a_data_directory_opens_with_its_records_index_and_token() {
    let mut cluster = Cluster::start(0, &[&format!("--secret-file={}", fixture("secret"))]);
    run(Command::new("tar").args(["-xzf", &fixture("data.tar.gz"), "-C", &cluster.path("")]), b"")
        .expect(0);
    let mut node = cluster.daemon("data", &[&format!("--secret-file={}", fixture("secret"))]);
    node.start(&[]);
    assert_eq!(served(&node), stored());
    assert_eq!(node.kruh(&["--token-file", &fixture("token"), "get", "lease"]).text(), "long");

    cluster.nodes.push(node);
    cluster.add();
    cluster.settle();
    cluster.nodes[0].kruh(&["leave"]).expect(0);
    assert_eq!(served(&cluster.nodes[1]), stored());
}

fn of_cluster(name: &str) -> String {
    format!("{}/tests/fixtures/format-1-cluster/{name}", root().display())
}

/// The nodes of a cluster that the earlier release has left, not started yet.
fn unpack_cluster(archive: &str) -> Cluster {
    let mut cluster = Cluster::start(0, &[]);
    run(Command::new("tar").args(["-xzf", &of_cluster(archive), "-C", &cluster.path("")]), b"")
        .expect(0);
    let secret = format!("--secret-file={}", of_cluster("secret"));
    let nodes = (1..=4).map(|number| cluster.daemon(&format!("node{number}"), &[&secret]));
    cluster.nodes = nodes.filter(|node| node.data_dir.exists()).collect();
    cluster
}

/// Every file's name and content.
fn listing(node: &Daemon) -> String {
    let script = "find . -type f -exec cksum {} + | sort";
    run(Command::new("sh").args(["-c", script]).current_dir(&node.data_dir), b"").text()
}

#[test]
fn a_cluster_opens_whole_after_a_stop_and_after_a_crash_amid_moves() {
    for archive in ["stopped.tar.gz", "crashed.tar.gz"] {
        let mut cluster = unpack_cluster(archive);
        cluster.nodes[0].start(&[]);
        let join = format!("--join={}", cluster.nodes[0].address);
        for node in &mut cluster.nodes[1..] {
            node.start(&[&join]);
        }
        cluster.settle();
        cluster.nodes[0].kill();
        let node = &cluster.nodes[2];
        assert_eq!(served(node), json_lines(&fs::read(of_cluster("records.jsonl")).unwrap()));
        assert_eq!(
            node.kruh(&["--token-file", &of_cluster("token"), "get", "lease"]).text(),
            "long"
        );
        assert!(!node.log().contains("new node") && !node.data_dir.join("store").exists());
    }
}

#[test]
fn an_upgrade_that_is_killed_at_any_stage_is_finished_by_the_next_start() {
    let secret = format!("--secret-file={}", fixture("secret"));
    let cluster = Cluster::start(0, &[]);
    run(Command::new("tar").args(["-xzf", &fixture("data.tar.gz"), "-C", &cluster.path("")]), b"")
        .expect(0);
    let mut node = cluster.daemon("data", &[&secret]);
    let directory = node.data_dir.clone();
    let is_switched = || fs::read(directory.join("format")).unwrap().starts_with(b"2");
    for stage in
        ["store.copy", "store.copy/keyspaces", "data", "data/manifest", "data/commits", "never"]
    {
        node.start(&[]);
        // The stages pass too quickly for a poll that sleeps.
        while !directory.join(stage).exists() && !is_switched() {
            assert!(node.is_running());
        }
        node.kill();
    }
    node.start(&[]);
    assert_eq!(served(&node), stored());
}

#[test]
fn a_directory_of_the_new_format_that_is_labelled_with_the_old_loses_nothing() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    node.kruh(&["put", "k", "v"]).expect(0);
    node.terminate();
    fs::write(node.data_dir.join("format"), "1\n").unwrap();
    let before = listing(node);
    node.refuses(&[], 1, "it has a store of format 2");
    assert_eq!(listing(node), before);
}

#[test]
fn a_damaged_directory_of_the_old_format_is_refused_with_advice_and_left_as_it_is() {
    let mut cluster = unpack_cluster("stopped.tar.gz");
    let node = &mut cluster.nodes[0];
    let script = "for file in $(find store/keyspaces -name current); do echo junk > $file; done";
    run(Command::new("sh").args(["-c", script]).current_dir(&node.data_dir), b"").expect(0);
    let before = listing(node);
    node.refuses(&[], 1, "move it away and join as a new node");
    assert_eq!(listing(node), before);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_does_not_upgrade_while_a_peer_of_the_first_protocol_answers() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let old_peer = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let mut sockets = Vec::new();
        while let Ok((mut socket, _)) = listener.accept().await {
            // The first release declines the offer of TLS, and takes that of Noise.
            socket.write_all(b"\x13/multistream/1.0.0\n\x03na\n\x07/noise\n").await.unwrap();
            sockets.push(socket);
        }
    });
    let mut cluster = unpack_cluster("crashed.tar.gz");
    let node = &mut cluster.nodes[0];
    let before = listing(node);
    node.refuses(&[&format!("--join={old_peer}")], 1, &format!("still runs at {old_peer}"));
    assert!(node.log().contains("stop all nodes"));
    assert_eq!(listing(node), before);
}

#[test]
fn a_backup_restores() {
    let cluster = Cluster::start(1, &[]);
    cluster.nodes[0].kruh(&["restore", &fixture("backup")]).expect(0);
    let (mut served, mut stored) = (served(&cluster.nodes[0]), stored());
    served.iter_mut().chain(&mut stored).for_each(|record| record["version"] = Value::Null);
    assert_eq!(served, stored);
}

fn by_the_first_rules(name: &str) -> String {
    format!("{}/tests/fixtures/entry-rules-1/{name}", root().display())
}

/// The old indexes give a wrong answer to each of these queries.
fn assert_odd_rows_are_found(node: &Daemon) {
    let keys = |args: &[&str]| column(&node.json(args), "key");
    let ascending = ["plain", "nan", "mark", "surrogate", "id-b", "id-a", "overflow"];
    assert_eq!(keys(&["range", "-t", "t", "--by", "n"]), ascending);
    assert_eq!(keys(&["range", "-t", "t", "--where", "n = 18446744073709551615"]), ["id-a"]);
    assert_eq!(
        keys(&["topk", "3", "-t", "t", "--by", "n", "--asc", "--algorithm", "ta"]),
        ascending[..3]
    );
    assert_eq!(keys(&["range", "12345678901234567891", "", "-t", "ids", "--by", "_value"]), ["a"]);
    let counted = node.json(&["query", "SELECT count(*) AS n FROM t WHERE n BETWEEN 2 AND 4"]);
    assert_eq!(column(&counted, "n"), ["3"]);
}

#[test]
fn indexes_by_the_first_rules_are_built_again_through_a_crash() {
    let cluster = Cluster::start(0, &[]);
    let archive = by_the_first_rules("data.tar.gz");
    run(Command::new("tar").args(["-xzf", &archive, "-C", &cluster.path("")]), b"").expect(0);
    let mut node = cluster.daemon("data", &[]);
    node.start(&[]);
    assert_odd_rows_are_found(&node);
    node.kill();
    node.start(&[]);
    assert_odd_rows_are_found(&node);
    until_indexed(&node, "t", "n");
    until_indexed(&node, "ids", "_value");
    assert_odd_rows_are_found(&node);
}

#[test]
fn a_backup_from_the_time_of_the_first_rules_restores_with_right_indexes() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.kruh(&["restore", &by_the_first_rules("backup")]).expect(0);
    until_indexed(node, "t", "n");
    assert_odd_rows_are_found(node);
}
