//! In a cluster of three or more, no single clock decides when a key goes.

use std::time::Duration;

use tokio::time::sleep;

use super::DAY_MS;
use crate::world::{Settings, World, simulate};

const TTL: Duration = Duration::from_secs(60);
/// For the writes, and the heartbeats that read the clocks.
const SLACK: Duration = Duration::from_secs(2);
/// Enough for every shard to have some.
const KEYS: usize = 40;

impl World {
    async fn put_keys(&self, host: usize, prefix: &str) {
        let names: Vec<_> = (0..KEYS).map(|number| format!("{prefix}{number}")).collect();
        let puts = names.iter().map(|name| self.put_for(host, name, "v", TTL));
        futures::future::try_join_all(puts).await.unwrap();
    }

    async fn count_at(&self, host: usize, time: Duration) -> usize {
        sleep(time - self.now()).await;
        self.scan(host).await.unwrap().len()
    }
}

#[test]
fn keys_live_their_time_whichever_way_one_clock_is_wrong() {
    for (size, replicas, error_ms) in
        [(3, 3, DAY_MS), (3, 3, -DAY_MS), (4, 3, DAY_MS), (4, 3, -5000), (3, 1, DAY_MS)]
    {
        simulate(1, size, Settings { replicas, ..Settings::default() }, async |world| {
            let end = world.now() + TTL;
            world.put_keys(0, "before").await;
            let wrong = world.members("before0").await[0];
            world.process(wrong).unwrap().set_time_wrong(error_ms);
            world.put_keys(wrong, "after").await;

            let side = if error_ms > 0 { "ahead of" } else { "behind" };
            world.until_status_says(0, side).await;
            let problems = world.status(0).await.unwrap().problems;
            assert_eq!(problems.len(), 1, "{problems:?}");
            assert!(problems[0].contains(&format!("the clock of {}", world.address(wrong))));

            assert_eq!(world.count_at(wrong, end - SLACK).await, 2 * KEYS);
            assert_eq!(world.stale(wrong, "before0").await.unwrap(), "v");
            assert_eq!(world.count_at(wrong, end + SLACK).await, 0);
            world.process(wrong).unwrap().set_time_wrong(0);
            sleep(SLACK).await;
            assert!(world.status(0).await.unwrap().healthy);
        });
    }
}

#[test]
fn two_clocks_that_disagree_shorten_no_life() {
    for error_ms in [DAY_MS, -DAY_MS] {
        simulate(2, 3, Settings::default().never_replacing(), async |world| {
            let end = world.now() + TTL;
            world.put_keys(0, "before").await;
            world.hosts().for_each(|host| world.crash(host));
            [0, 1].into_iter().for_each(|host| world.restart(host));
            world.process(1).unwrap().set_time_wrong(error_ms);
            world.settle().await;
            world.put_keys(1, "after").await;
            sleep(SLACK).await;
            world.restart(2);
            assert_eq!(world.count_at(0, end - SLACK).await, 2 * KEYS);
        });
    }
}

#[test]
fn a_clock_that_drifts_while_a_peer_is_down_shortens_no_life() {
    simulate(4, 3, Settings::default().never_replacing(), async |world| {
        let end = world.now() + TTL;
        world.put_keys(0, "k").await;
        world.crash(2);
        // No step is large enough to be noticed as a jump.
        for step in 1..=60 {
            world.process(1).unwrap().set_time_wrong(step * 400);
            sleep(Duration::from_millis(500)).await;
        }
        world.until_status_says(0, "the clock of").await;
        assert_eq!(world.count_at(0, end - SLACK).await, KEYS);
    });
}

#[test]
fn a_node_that_starts_alone_with_the_only_copy_waits_for_a_second_clock() {
    simulate(3, 3, Settings { replicas: 1, ..Settings::default() }, async |world| {
        let end = world.now() + TTL;
        world.put_keys(0, "k").await;
        let wrong = world.members("k0").await[0];
        sleep(SLACK).await;
        world.hosts().for_each(|host| world.crash(host));
        world.restart(wrong);
        world.process(wrong).unwrap().set_time_wrong(DAY_MS);
        sleep(TTL / 4).await;
        world.hosts().filter(|&host| host != wrong).for_each(|host| world.restart(host));
        assert_eq!(world.count_at(0, end - SLACK).await, KEYS);
    });
}
