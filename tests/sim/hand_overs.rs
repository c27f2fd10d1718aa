//! Keepers even out by themselves, and then stay.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    script::Kind,
    workload::Workload,
    world::{Settings, World, simulate},
};

const PROMISED_TIME: Duration = Duration::from_secs(90);

fn with_all_shards() -> Settings {
    let mut settings = Settings { timeout: Duration::from_secs(10), ..Settings::default() };
    settings.tuning.first_depth = 6;
    settings.never_replacing()
}

async fn keeps(world: &World) -> Vec<u64> {
    world.status(0).await.unwrap().nodes.iter().map(|node| node.keeps).collect()
}

fn spread(keeps: &[u64]) -> u64 {
    keeps.iter().max().unwrap() - keeps.iter().min().unwrap()
}

#[test]
fn keepers_even_out_after_a_rolling_restart_and_no_request_fails() {
    for (seed, nodes) in [(1, 3), (2, 3), (3, 5)] {
        simulate(seed, nodes, with_all_shards(), async |world| {
            for host in world.hosts() {
                world.stop(host).await;
                world.restart(host);
                world.settle().await;
            }
            assert!(keeps(world).await.contains(&0));
            let clients = Workload::new(seed, 200);
            clients.during(world, 4, sleep(PROMISED_TIME)).await;
            assert_eq!(clients.failures.take(), Vec::new());
            assert!(clients.check() > 0);
            let keeps = keeps(world).await;
            assert!(spread(&keeps) <= 2, "seed {seed}: {keeps:?}");

            let log = world.lose(|_, _, _| false);
            sleep(PROMISED_TIME).await;
            assert_eq!(log.count(Kind::Promise), 0);
        });
    }
}

#[test]
fn a_new_cluster_of_three_is_even_from_the_start() {
    simulate(4, 3, with_all_shards(), async |world| assert_eq!(spread(&keeps(world).await), 1));
}

#[test]
fn a_node_that_keeps_crashing_is_given_no_shard() {
    simulate(5, 3, with_all_shards(), async |world| {
        world.crash(2);
        sleep(Duration::from_secs(5)).await;
        for _ in 0..6 {
            world.restart(2);
            sleep(Duration::from_secs(20)).await;
            assert!(keeps(world).await.contains(&0));
            world.crash(2);
        }
    });
}
