//! Data outlives the nodes that hold it.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::{
    cluster::Cluster,
    support::{column, eventually, items},
};

#[test]
fn data_spreads_over_the_nodes_that_join() {
    let mut cluster = Cluster::start(1, &["--routing=chord"]);
    cluster.nodes[0].import(&items(3000));
    (0..5).for_each(|_| cluster.add());
    cluster.settle();

    let status = cluster.nodes[2].json(&["status"]).remove(0);
    assert_eq!(status["healthy"], true);
    let held = column(status["nodes"].as_array().unwrap(), "records");
    let held: Vec<usize> = held.iter().map(|records| records.parse().unwrap()).collect();
    assert_eq!(held.iter().sum::<usize>(), 3 * 3000);
    assert!(held.iter().all(|records| (750..2250).contains(records)), "{held:?}");

    let routes: Vec<_> =
        cluster.nodes.iter().map(|node| node.json(&["locate", "item00001"]).remove(0)).collect();
    assert_eq!(BTreeSet::from_iter(column(&routes, "members")).len(), 1);
    assert_eq!(routes[0]["members"].as_array().unwrap().len(), 3);
    // Only the node at the key's position needs no hop.
    assert_eq!(column(&routes, "hops").iter().filter(|hops| *hops == "[]").count(), 1);
}

#[test]
fn every_original_node_is_replaced() {
    let mut cluster = Cluster::start(3, &["--replace-after=2s"]);
    let rows = items(2000);
    cluster.nodes[0].import(&rows);
    (0..3).for_each(|_| cluster.add());
    cluster.settle();
    cluster.nodes[0].kruh(&["leave"]).expect(0);
    assert_eq!(cluster.nodes[0].exit_code(), Some(0));
    for original in [1, 2] {
        cluster.nodes[original].kill();
        cluster.settle();
    }
    assert_eq!(cluster.nodes[3].export(), rows);
}

#[test]
fn a_returning_replica_is_never_believed() {
    let mut cluster = Cluster::start(3, &["--replace-after=1h"]);
    let (old, new) = (items(100), items(100).replace("score", "newer"));
    cluster.nodes[0].import(&old);
    cluster.nodes[2].kill();
    cluster.settle();
    let status = cluster.nodes[0].json(&["status"]).remove(0);
    assert_eq!((&status["healthy"], status["nodes"].as_array().unwrap().len()), (&false.into(), 3));
    assert_eq!(status["copies"], 2);
    cluster.nodes[0].kruh(&["leave"]).refused(2, "left with 1 of 3 copies");
    cluster.nodes[0].import(&new);
    cluster.nodes[0].kruh(&["delete", "item00000"]).expect(0);

    cluster.nodes[0].kill();
    cluster.nodes[2].start(&[]);
    assert_eq!(cluster.nodes[2].export(), new.split_once('\n').unwrap().1);

    cluster.nodes[1].kill();
    let alone = &cluster.nodes[2];
    eventually("it names the cause", || {
        let read = alone.kruh(&["get", "item00001", "--timeout", "2"]).expect(4);
        read.stderr.contains("no majority").then_some(())
    });
    alone.kruh(&["put", "item00001", "alone", "--timeout", "2"]).refused(4, "no majority");
    alone.kruh(&["range", "--timeout", "2"]).refused(4, "incomplete");
    alone.kruh(&["range", "--timeout", "2", "--allow-partial"]).refused(4, "lacks the shards");
    assert!(alone.kruh(&["get", "item00001", "--stale"]).text().contains("item00001"));
}

#[test]
fn all_nodes_crash_and_one_returns_at_another_address() {
    let mut cluster = Cluster::start(4, &[]);
    let rows = items(2000);
    cluster.nodes[0].import(&rows);
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.nodes[0].move_elsewhere();
    cluster.nodes.iter_mut().rev().for_each(|node| node.start(&[]));
    cluster.settle();
    assert_eq!(cluster.nodes[0].export(), rows);
}

#[test]
fn the_others_serve_while_a_node_is_frozen_or_restarted() {
    let mut cluster = Cluster::start(3, &[]);
    let rows = items(500);
    cluster.nodes[0].import(&rows);
    cluster.nodes[0].signal(Signal::STOP);
    assert_eq!(cluster.nodes[1].export(), rows);
    cluster.nodes[0].signal(Signal::CONT);
    cluster.settle();

    for turn in 0..3 {
        cluster.nodes[turn].terminate();
        cluster.nodes[(turn + 1) % 3].import(&rows);
        cluster.nodes[turn].start(&[]);
        cluster.settle();
    }
    assert_eq!(cluster.nodes[2].export(), rows);
}
