//! Empty daemons end up in one cluster, and one that has left stays out.

use std::{fs, net::TcpListener};

use crate::{
    cluster::{Cluster, Daemon},
    support::eventually,
};

const KEY: &str = "/v1/tables/default/keys/k";

fn wipe(node: &mut Daemon) {
    node.kill();
    fs::remove_dir_all(&node.data_dir).unwrap();
}

#[test]
fn a_wiped_founder_never_says_that_a_key_is_absent() {
    let mut cluster = Cluster::start(3, &["--replace-after=1h"]);
    let founder = &mut cluster.nodes[0];
    founder.kruh(&["put", "k", "v"]).expect(0);
    wipe(founder);
    founder.start(&[]);
    eventually("it serves the key", || match founder.http("GET", KEY, &[], b"").status {
        200 => Some(()),
        503 => None,
        other => panic!("it answers {other}"),
    });
    assert!(founder.log().contains("has called for a node at this address"));
}

#[test]
fn an_empty_founder_gives_way_to_peers_that_come_back_later() {
    let mut cluster = Cluster::start(3, &["--replace-after=1h"]);
    cluster.nodes[0].kruh(&["put", "k", "v"]).expect(0);
    cluster.nodes.iter_mut().for_each(Daemon::kill);
    wipe(&mut cluster.nodes[0]);
    cluster.nodes[0].start(&[]);
    cluster.nodes[0].kruh(&["get", "k"]).expect(1);
    cluster.nodes[1..].iter_mut().for_each(|node| node.start(&[]));
    cluster.nodes[0].until_logged("joining cluster");
    assert_eq!(cluster.nodes[0].kruh(&["get", "k"]).text(), "v");
}

#[test]
fn nodes_with_the_same_flags_form_one_cluster_and_rejoin_it_when_wiped() {
    let mut cluster = Cluster::start(0, &[]);
    for name in ["a", "b", "c"] {
        let mut node = cluster.daemon(name, &["--expect=3", "--replace-after=1s"]);
        node.listen = TcpListener::bind(&node.listen).unwrap().local_addr().unwrap().to_string();
        cluster.nodes.push(node);
    }
    let addresses: Vec<_> = cluster.nodes.iter().map(|node| node.listen.clone()).collect();
    let join = format!("--join={}", addresses.join(","));
    cluster.nodes[0].refuses(&[], 2, "--expect 3 can never be met");

    cluster.nodes[..2].iter_mut().for_each(|node| node.start(&[&join]));
    let waiting = format!("2 of 3 empty nodes have met; {} does not answer", addresses[2]);
    cluster.nodes[0].until_logged(&waiting);
    cluster.nodes[0].kruh(&["get", "k", "--timeout=1"]).refused(4, "--expect");
    cluster.nodes[2].start(&[&join]);
    cluster.settle();
    cluster.nodes[0].kruh(&["put", "k", "v"]).expect(0);

    for index in 0..3 {
        wipe(&mut cluster.nodes[index]);
        cluster.nodes[index].start(&[&join]);
        cluster.settle();
        assert_eq!(cluster.nodes[index].kruh(&["get", "k"]).text(), "v");
    }
}

#[test]
fn a_node_that_has_left_stays_out_until_it_is_emptied() {
    let mut cluster = Cluster::start(2, &[]);
    let join = format!("--join={}", cluster.nodes[0].address);
    let node = &mut cluster.nodes[1];
    node.kruh(&["leave"]).expect(0);
    assert_eq!(node.exit_code(), Some(0));
    node.refuses(&[&join], 0, "has left its cluster");
    wipe(node);
    node.start(&[&join]);
    cluster.settle();
}
