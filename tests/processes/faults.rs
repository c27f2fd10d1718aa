//! The simulation's clients and checker, against daemons that are killed and frozen.

use std::{thread::sleep, time::Duration};

use kruh_client::{Client, Range};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};
use rustix::process::Signal;

use crate::{
    clients::Clients,
    cluster::Cluster,
    support::{TIMEOUT, eventually, items},
    workload::Workload,
};

fn clients(cluster: &Cluster, nodes: &[usize], timeout: Duration) -> Clients {
    Clients::new(nodes.iter().map(|&node| cluster.nodes[node].address.clone()), timeout)
}

#[test]
fn keys_stay_linearizable_while_daemons_are_killed_and_frozen() {
    let mut cluster = Cluster::start(5, &["--replace-after=2s"]);
    let (mut nodes, mut rng) = ([0, 1, 2, 3, 4], Xoshiro256PlusPlus::seed_from_u64(1));
    let clients = clients(&cluster, &nodes, Duration::from_secs(2));
    clients.check(&Workload::new(1, 12), &[0, 1, 2, 3, 4], || {
        for (killed, frozen) in [(1, 0), (0, 1), (2, 0), (1, 1), (5, 0), (0, 2), (1, 0)] {
            nodes.shuffle(&mut rng);
            let (killed, frozen) = (&nodes[..killed], &nodes[killed..killed + frozen]);
            killed.iter().for_each(|&node| cluster.nodes[node].kill());
            frozen.iter().for_each(|&node| cluster.nodes[node].signal(Signal::STOP));
            // The length of the outage, which is sometimes enough to be replaced.
            sleep(Duration::from_millis(rng.random_range(300..3500)));
            killed.iter().for_each(|&node| cluster.nodes[node].start(&[]));
            frozen.iter().for_each(|&node| cluster.nodes[node].signal(Signal::CONT));
            if rng.random() {
                cluster.settle();
            }
        }
        cluster.settle();
    });
}

#[test]
fn a_rolling_restart_a_join_and_a_leave_fail_no_request() {
    let mut cluster = Cluster::start(4, &[]);
    let (clients, workload) = (clients(&cluster, &[0], TIMEOUT), Workload::new(2, 100));
    clients.check(&workload, &[0], || {
        for node in 1..4 {
            cluster.nodes[node].terminate();
            cluster.nodes[node].start(&[]);
            cluster.settle();
        }
        cluster.add();
        cluster.settle();
        cluster.nodes[1].kruh(&["leave"]).expect(0);
        assert_eq!(cluster.nodes[1].exit_code(), Some(0));
    });
    // A machine that starves a daemon for a second has frozen it, which may cost a write.
    let was_starved = cluster.nodes[0].log().contains("it does not answer");
    let failures = workload.failures.take();
    assert!(failures.is_empty() || was_starved, "{failures:?}");
}

#[test]
fn a_write_to_a_keeper_that_loses_its_majority_has_an_unknown_outcome() {
    let cluster = Cluster::start(2, &[]);
    let keeper = cluster.nodes[0].json(&["locate", "k"]).remove(0)["keeper"].clone();
    let (keeper, other) = match &cluster.nodes[..] {
        [first, second] if keeper == first.address => (first, second),
        nodes => (&nodes[1], &nodes[0]),
    };
    // Until the silence is noticed, a write is stamped. After that it is refused.
    eventually("a write is caught in between", || {
        cluster.settle();
        other.signal(Signal::STOP);
        let ran = keeper.kruh(&["put", "k", "v", "--timeout", "2"]);
        other.signal(Signal::CONT);
        (ran.code != Some(4)).then(|| ran.refused(5, "may or may not"))
    });
}

#[test]
fn recover_shows_the_losses_and_rebuilds_only_when_told_to() {
    let mut cluster = Cluster::start(3, &[]);
    let rows = items(500);
    cluster.nodes[0].import(&rows);
    cluster.settle();
    assert!(cluster.nodes[0].kruh(&["recover"]).expect(0).stderr.contains("nothing to recover"));
    (1..3).for_each(|node| cluster.nodes[node].kill());
    let survivor = &cluster.nodes[0];
    eventually("the status lists every shard", || {
        (survivor.json(&["status"])[0]["lost"].as_array()?.len() == 64).then_some(())
    });
    let shown = survivor.kruh(&["recover"]).refused(2, "give --yes");
    assert_eq!(String::from_utf8(shown.stdout).unwrap().matches(&survivor.address).count(), 64);
    survivor.kruh(&["get", "item00001", "--timeout", "1"]).expect(4);

    survivor.kruh(&["recover", "--yes"]).expect(0);
    assert_eq!(survivor.export(), rows);
    cluster.nodes[1].refuses(&[], 1, "`kruh recover` gave this node up");
    cluster.add();
    cluster.settle();
    assert_eq!(cluster.nodes[3].export(), rows);
    // Also when nobody is there to tell it.
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.nodes[1].refuses(&[], 1, "`kruh recover` gave this node up");
}

#[tokio::test]
async fn a_client_does_not_take_a_wiped_founder_for_its_cluster() {
    let mut cluster = Cluster::start(3, &[]);
    let builder = cluster.nodes.iter().fold(Client::builder(), |all, node| all.node(&node.address));
    let table = builder.timeout(TIMEOUT).build().unwrap().table("t").unwrap();
    table.put("k", "v").await.unwrap();
    // With data of its own before its peers are back, it stays apart.
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    std::fs::remove_dir_all(&cluster.nodes[0].data_dir).unwrap();
    cluster.nodes[0].start(&[]);
    cluster.nodes[0].kruh(&["put", "own", "v"]).expect(0);
    cluster.nodes[1..].iter_mut().for_each(|node| node.start(&[]));

    assert_eq!(table.range(Range::all()).collect().await.unwrap().len(), 1);
    cluster.nodes[0].until_logged("it needs an empty directory");
    cluster.nodes[1].until_logged("a node of another cluster answers there now");
}
