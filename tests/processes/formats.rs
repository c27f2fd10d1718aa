//! What format 1 has stored opens whole. The scripts in `tests/fixtures/` tell what is in it.

use std::{fs, process::Command};

use serde_json::Value;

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
