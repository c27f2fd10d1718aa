//! `delete --prefix` and `drop`.

use std::{fs::File, io::Write};

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::{
    cluster::{Cluster, Daemon},
    support::{column, items},
};

/// Runs the CLI with a terminal at which `typed` is typed. Gives its exit code and stderr.
fn at_terminal(node: &Daemon, args: &[&str], typed: &str) -> (Option<i32>, String) {
    let keyboard = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
    let terminal = File::open(ptsname(&keyboard, []).unwrap().to_str().unwrap()).unwrap();
    let mut keyboard = File::from(keyboard);
    writeln!(keyboard, "{typed}").unwrap();
    let ran = node.cli(args).stdin(terminal).output().unwrap();
    (ran.status.code(), String::from_utf8(ran.stderr).unwrap())
}

fn rows(node: &Daemon) -> Vec<String> {
    column(&node.json(&["tables"]), "rows")
}

#[test]
fn a_prefix_is_deleted_only_with_consent() {
    let cluster = Cluster::start(3, &[]);
    let node = &cluster.nodes[0];
    node.import(&items(12_000));
    let delete = ["delete", "--prefix", "item0"];
    node.kruh_with_input(&delete, "yes\n").refused(2, "--yes");
    let (code, asked) = at_terminal(node, &delete, "no");
    assert!(
        code == Some(2) && asked.contains("item00000") && asked.contains("Delete every"),
        "{asked}"
    );
    node.kruh(&["delete", "--prefix", "", "--yes"]).refused(2, "kruh drop");
    assert_eq!(rows(node), ["12000"]);

    assert_eq!(at_terminal(node, &delete, "yes").0, Some(0));
    assert_eq!(node.json(&["delete", "--prefix", "item10", "--yes"])[0]["rows"], 1000);
    assert_eq!(node.json(&["range", "--limit", "1"])[0]["key"], "item11000");
    assert_eq!(rows(node), ["1000"]);
}

#[test]
fn a_dropped_table_leaves_no_record_or_index_and_spares_its_neighbours() {
    let cluster = Cluster::start(3, &[]);
    let node = &cluster.nodes[0];
    for table in ["t", "t2"] {
        node.kruh_with_input(&["import", "-", "--key", "id", "-t", table], items(300)).expect(0);
        node.kruh(&["index", "create", "score", "-t", table]).expect(0);
    }
    node.kruh(&["drop", "-t", "t"]).refused(2, "--yes");
    node.kruh(&["drop", "t", "-t", "t2", "--yes"]).refused(2, "two tables");
    assert_eq!(rows(node), ["300", "300"]);
    assert_eq!(node.json(&["drop", "-t", "T", "--yes"])[0]["rows"], 300);
    assert_eq!(column(&node.json(&["tables"]), "table"), ["t2"]);
    assert_eq!(column(&node.json(&["index", "list", "--all"]), "table"), ["t2"]);
}
