//! Empty nodes end up in one cluster, and never start a second beside one that has the data.

use std::{collections::BTreeSet, time::Duration};

use kruh_proto::ErrorKind;
use tokio::time::sleep;

use crate::world::{Settings, World, simulate};

/// Long enough for peers to call as seldom as they ever do.
const LONG: Duration = Duration::from_secs(30);

impl World {
    fn wipe(&self, host: usize) {
        self.crash(host);
        self.replace_disk(host, Default::default());
    }

    fn add_empty(&self, count: usize) -> Vec<usize> {
        (0..count).map(|_| self.add_stopped(Default::default())).collect()
    }

    /// Those that the running nodes belong to.
    fn clusters(&self) -> BTreeSet<u64> {
        let nodes = self.hosts().filter_map(|host| self.process(host)?.node());
        nodes.map(|node| node.cluster().id).collect()
    }

    /// Reads as fast as it can until the key is served, and fails if it is ever said to be absent.
    pub async fn first_answer(&self, host: usize, name: &str) -> String {
        let deadline = self.now() + 2 * LONG;
        loop {
            match self.get(host, name).await {
                Ok(value) => return value.expect("a key that exists is reported absent"),
                Err(error) => assert!(self.now() < deadline, "{error}"),
            }
            sleep(Duration::from_millis(5)).await;
        }
    }
}

#[test]
fn a_wiped_founder_joins_its_old_peers_whenever_it_comes_back() {
    for seed in 0..12 {
        // The wiped node has been replaced by then, or is still a member.
        simulate(seed, 3 + seed as usize % 2, Settings::default(), async |world| {
            world.put(0, "k", "v").await.unwrap();
            world.wipe(0);
            sleep(world.millis(0..LONG.as_millis() as u64)).await;
            world.restart(0);
            assert_eq!(world.first_answer(0, "k").await, "v");
            world.settle().await;
        });
    }
}

#[test]
fn a_founder_that_is_called_late_gives_way_only_while_it_is_empty() {
    for has_data in [false, true] {
        simulate(1, 3, Settings::default(), async |world| {
            world.put(0, "k", "v").await.unwrap();
            world.hosts().for_each(|host| world.crash(host));
            world.wipe(0);
            world.restart(0);
            assert_eq!(world.served(0, "k").await, None);
            if has_data {
                world.put(0, "own", "v").await.unwrap();
            }
            [1, 2].into_iter().for_each(|host| world.restart(host));
            sleep(LONG).await;
            assert_eq!(world.clusters().len(), if has_data { 2 } else { 1 });
            assert_eq!(world.served(0, if has_data { "own" } else { "k" }).await.unwrap(), "v");
        });
    }
}

#[test]
fn an_empty_founder_gives_way_with_the_nodes_that_have_joined_it() {
    for seed in 0..4 {
        simulate(seed, 5, Settings::default(), async |world| {
            world.put(0, "k", "v").await.unwrap();
            world.until_tidy().await;
            let cluster = world.clusters();
            world.hosts().for_each(|host| world.crash(host));
            // A call of the old cluster that is still under way would keep the node from founding.
            sleep(Duration::from_secs(1)).await;
            [0, 1].into_iter().for_each(|host| world.wipe(host));
            world.restart(0);
            world.start(1, Some(0), None);
            world.settle().await;
            (2..5).for_each(|host| world.restart(host));
            sleep(LONG).await;
            assert_eq!(world.clusters(), cluster);
            assert_eq!(world.status(0).await.unwrap().nodes_up(), 5);
        });
    }
}

#[test]
fn a_machine_that_is_taken_for_another_cluster_joins_the_listed_one() {
    for seed in 0..8 {
        simulate(seed, 3, Settings::default(), async |world| {
            let other = world.add(None, None);
            world.served(other, "k").await;
            world.wipe(2);
            sleep(world.millis(0..2000)).await;
            // The node's old peers call while it opens its disk.
            *world.disk(2).faults.delay.lock() = Duration::from_secs(1);
            world.start_expecting(2, 2, &[2, other]);
            sleep(Duration::from_millis(1)).await;
            *world.disk(2).faults.delay.lock() = Duration::ZERO;
            sleep(LONG).await;
            assert_eq!(world.status(other).await.unwrap().nodes_up(), 2);
        });
    }
}

#[test]
fn nodes_with_the_same_flags_found_exactly_one_cluster() {
    for seed in 0..40 {
        simulate(seed, 0, Settings::default(), async |world| {
            let (size, expected) = [(3, 3), (5, 3), (5, 5), (2, 2), (4, 2)][seed as usize % 5];
            let hosts = world.add_empty(size);
            for &host in &hosts {
                world.start_expecting(host, expected, &hosts);
                // Mostly together, so that several stand at once.
                sleep(world.millis(0..world.pick(&[1, 1, 5, 2000]))).await;
            }
            world.settle().await;
            assert_eq!(world.clusters().len(), 1);
        });
    }
}

#[test]
fn two_candidates_that_cannot_reach_each_other_do_not_both_found() {
    for seed in 0..20 {
        simulate(seed, 0, Settings::default(), async |world| {
            let hosts = world.add_empty(3);
            world.cut(&[(0, 1), (1, 0)]);
            hosts.iter().for_each(|&host| world.start_expecting(host, 2, &hosts));
            sleep(LONG).await;
            assert_eq!(world.clusters().len(), 1);
        });
    }
}

#[test]
fn too_few_empty_nodes_wait_and_wiped_ones_rejoin() {
    simulate(1, 0, Settings::default(), async |world| {
        let hosts = world.add_empty(3);
        let start = |host| world.start_expecting(host, 3, &hosts);
        [0, 1].into_iter().for_each(start);
        sleep(LONG).await;
        assert_eq!(world.clusters().len(), 0);
        start(2);
        world.settle().await;
        world.put(0, "k", "v").await.unwrap();
        let cluster = world.clusters();

        for &host in &hosts {
            world.wipe(host);
            start(host);
            assert_eq!(world.first_answer(host, "k").await, "v");
            world.settle().await;
            world.until_tidy().await;
        }

        world.crash(2);
        for host in [0, 1] {
            world.wipe(host);
            start(host);
        }
        sleep(LONG).await;
        assert_eq!(world.get(0, "k").await.unwrap_err().kind(), ErrorKind::Unavailable);
        start(2);
        sleep(LONG).await;
        assert_eq!(world.clusters(), cluster);
    });
}

#[test]
fn listed_nodes_that_are_all_wiped_join_the_unlisted_ones_that_call() {
    simulate(2, 5, Settings::default(), async |world| {
        let cluster = world.clusters();
        (0..3).for_each(|host| world.wipe(host));
        sleep(LONG).await;
        (0..3).for_each(|host| world.start_expecting(host, 3, &[0, 1, 2]));
        sleep(LONG).await;
        assert_eq!(world.clusters(), cluster);
        assert_eq!(world.status(0).await.unwrap().nodes_up(), 5);
    });
}
