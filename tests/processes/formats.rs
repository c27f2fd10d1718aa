//! What format 1 has stored opens whole. `tests/fixtures/make` tells what is in it.

use std::{fs, process::Command};

use serde_json::Value;

use crate::{
    cluster::{Cluster, Daemon},
    support::{column, json_lines, root, run},
};

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/format-1/{name}", root().display())
}

fn stored() -> Vec<Value> {
    json_lines(&fs::read(fixture("records.jsonl")).unwrap())
}

/// It also checks that the index is there, and right.
fn served(node: &Daemon) -> Vec<Value> {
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

#[test]
fn a_backup_restores() {
    let cluster = Cluster::start(1, &[]);
    cluster.nodes[0].kruh(&["restore", &fixture("backup")]).expect(0);
    let (mut served, mut stored) = (served(&cluster.nodes[0]), stored());
    served.iter_mut().chain(&mut stored).for_each(|record| record["version"] = Value::Null);
    assert_eq!(served, stored);
}
