//! Data directories that are restored from a copy.

use std::{fs, path::PathBuf, process::Command};

use crate::{
    cluster::{Cluster, Daemon},
    support::{eventually, items, run},
};

/// Of a node that is down.
fn copy_directory(node: &Daemon) -> PathBuf {
    let copy = node.data_dir.with_extension("copy");
    run(Command::new("cp").arg("-R").args([&node.data_dir, &copy]), b"").expect(0);
    copy
}

fn restore_directory(node: &mut Daemon, copy: PathBuf) {
    node.kill();
    fs::remove_dir_all(&node.data_dir).unwrap();
    fs::rename(copy, &node.data_dir).unwrap();
}

#[test]
fn recover_uses_the_directories_that_were_set_aside() {
    // With one copy of each shard, nothing else has the restored nodes' records.
    let mut cluster = Cluster::start(3, &["--replicas=1"]);
    let rows = items(300);
    cluster.nodes[0].import(&rows);
    let mut copies = Vec::new();
    for index in [1, 2] {
        cluster.nodes[index].kill();
        copies.push(copy_directory(&cluster.nodes[index]));
        cluster.nodes[index].start(&[]);
        cluster.settle();
    }
    for (node, copy) in cluster.nodes[1..].iter_mut().zip(copies) {
        restore_directory(node, copy);
        node.start(&[]);
        node.until_logged("was rolled back");
        node.until_logged("joining cluster");
        assert!(node.data_dir.join("set-aside/1/data").exists());
    }

    let witness = &cluster.nodes[0];
    witness.kruh(&["range", "--timeout=1"]).refused(4, "incomplete");
    eventually("both have joined again", || {
        let status = witness.json(&["status"]).remove(0);
        let up = status["nodes"].as_array()?.iter().filter(|node| node["up"] == true);
        (up.count() == 3).then_some(())
    });
    let listed = witness.kruh(&["recover", "--yes"]).text();
    assert!(listed.contains("since the restored copies were made"), "{listed}");
    cluster.settle();
    assert_eq!(cluster.nodes[2].export(), rows);
}
