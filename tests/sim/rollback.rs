//! Data directories that are restored from a copy.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_proto::{client::Operation, report::Json};
use tokio::time::sleep;

use crate::{
    client::records,
    disk::FaultyDisk,
    world::{Exit, Settings, World, simulate},
};

/// Time for peers to hear of a node's progress, and to store it.
const WITNESS_TIME: Duration = Duration::from_secs(2);

/// The same keys in each round, with the round's number as their value.
fn records_of_round(round: usize) -> Vec<(String, String)> {
    records(300).into_iter().map(|(key, _)| (key, round.to_string())).collect()
}

impl World {
    fn restore(&self, host: usize, copy: Arc<FaultyDisk>) {
        self.crash(host);
        self.replace_disk(host, copy);
    }

    fn was_set_aside(&self, host: usize) -> bool {
        self.disk(host).has_set_aside()
    }

    /// Leaves "new" only at hosts 0 and 1, stops all three, and gives host 1 its disk from before.
    async fn lose_a_write_at_host_1(&self) {
        self.put(0, "k", "old").await.unwrap();
        self.until_tidy().await;
        let copy = self.disk(1).copy();
        self.crash(2);
        self.until(async || self.put(0, "k", "new").await).await;
        sleep(WITNESS_TIME).await;
        self.crash(0);
        self.restore(1, copy);
    }
}

#[test]
fn one_peer_that_knows_better_catches_a_restored_node_before_it_votes() {
    for seed in 0..20 {
        simulate(seed, 3, Settings::default().never_replacing(), async |world| {
            world.lose_a_write_at_host_1().await;
            // The other two make a majority of old values, and the witness is the slowest to start.
            let witness_disk = world.disk(0);
            *witness_disk.faults.delay.lock() = world.millis(0..2000);
            world.hosts().for_each(|host| world.restart(host));
            sleep(Duration::from_millis(1)).await;
            *witness_disk.faults.delay.lock() = Duration::ZERO;
            let answers = join_all(world.hosts().map(|host| world.first_answer(host, "k"))).await;
            assert_eq!(answers, ["new"; 3]);
            assert!(world.was_set_aside(1) && !world.was_set_aside(0) && !world.was_set_aside(2));
        });
    }
}

#[test]
fn a_restored_node_is_caught_however_far_it_has_run_since() {
    simulate(1, 3, Settings::default().never_replacing(), async |world| {
        world.lose_a_write_at_host_1().await;
        [1, 2].into_iter().for_each(|host| world.restart(host));
        for number in 0..200 {
            world.until(async || world.put(1, "other", &number.to_string()).await).await;
        }
        assert!(!world.was_set_aside(1));
        world.restart(0);
        world.until(async || world.was_set_aside(1).then_some(()).ok_or("it still votes")).await;
        assert_eq!(world.served(1, "other").await.unwrap(), "199");
    });
}

#[test]
fn a_copy_from_before_any_peer_joined_is_caught_before_it_serves() {
    for seed in 0..8 {
        simulate(seed, 1, Settings::default(), async |world| {
            world.put(0, "k", "old").await.unwrap();
            let copy = world.disk(0).copy();
            (0..3).for_each(|_| _ = world.join());
            world.settle().await;
            world.put(0, "k", "new").await.unwrap();
            world.restore(0, copy);
            sleep(world.millis(0..20_000)).await;
            world.restart(0);
            assert_eq!(world.first_answer(0, "k").await, "new");
        });
    }
}

#[test]
fn a_restored_node_rejoins_and_gets_its_copies_again() {
    simulate(2, 3, Settings::default(), async |world| {
        let (copy, old_id) = (world.disk(2).copy(), world.id(2));
        world.load(0, &records(100)).await;
        sleep(WITNESS_TIME).await;
        world.restore(2, copy);
        world.restart(2);
        world.until(async || world.was_set_aside(2).then_some(()).ok_or("it still votes")).await;
        world.settle().await;
        world.until_tidy().await;
        assert_ne!(world.id(2), old_id);
        assert_eq!(world.copies().await, 300);
    });
}

#[test]
fn copies_of_one_moment_start_as_they_are() {
    simulate(3, 5, Settings::default(), async |world| {
        world.load(0, &records(100)).await;
        let copies: Vec<_> = world.hosts().map(|host| world.disk(host).copy()).collect();
        world.load(0, &records(200)).await;
        sleep(WITNESS_TIME).await;
        copies.into_iter().enumerate().for_each(|(host, copy)| world.restore(host, copy));
        world.hosts().for_each(|host| world.restart(host));
        world.settle().await;
        assert_eq!(world.scan(0).await.unwrap(), records(100));
        assert!(!world.hosts().any(|host| world.was_set_aside(host)));
    });
}

#[test]
fn recover_uses_what_was_set_aside_when_all_nodes_are_restored_from_different_moments() {
    for (size, replicas) in [(3, 3), (5, 3), (3, 1)] {
        simulate(4, size, Settings { replicas, ..Settings::default() }, async |world| {
            world.load(0, &records_of_round(0)).await;
            world.until_tidy().await;
            let mut newest_copied = Vec::new();
            for (key, _) in records(300) {
                newest_copied.push(world.members(&key).await.into_iter().max().unwrap());
            }
            let mut copies = Vec::new();
            for host in world.hosts() {
                copies.push(world.disk(host).copy());
                world.load(0, &records_of_round(host + 1)).await;
                world.until_tidy().await;
                sleep(WITNESS_TIME).await;
            }
            copies.into_iter().enumerate().for_each(|(host, copy)| world.restore(host, copy));
            world.hosts().for_each(|host| world.restart(host));
            sleep(Duration::from_secs(20)).await;
            assert_eq!(world.hosts().filter(|&host| world.was_set_aside(host)).count(), size - 1);

            let status = world.status(0).await.unwrap();
            assert!(status.lost.iter().all(|shard| !shard.survivors.is_empty()));
            assert_eq!(status.lost.iter().any(|shard| shard.set_aside), size > replicas.into());
            assert!(status.lost.iter().all(|shard| shard.undoes_deletes));
            world.ask(0, Operation::Recover(Json(status))).await.unwrap();
            world.settle().await;
            world.until_tidy().await;
            let mut wanted = records(300);
            for ((_, value), round) in wanted.iter_mut().zip(newest_copied) {
                *value = round.to_string();
            }
            assert_eq!(world.scan(1).await.unwrap(), wanted);
        });
    }
}

#[test]
fn nodes_that_a_recovery_gave_up_cannot_set_the_recovered_node_aside() {
    for seed in 0..4 {
        simulate(seed, 3, Settings::default().never_replacing(), async |world| {
            world.lose_a_write_at_host_1().await;
            world.restart(1);
            world.recover_all(1).await;
            world.put(1, "k", "recovered").await.unwrap();
            for lost in [0, 2] {
                world.restart(lost);
                assert_eq!(world.until_exit(lost).await, Exit::GivenUp);
            }
            assert!(!world.was_set_aside(1));
            assert_eq!(world.served(1, "k").await.unwrap(), "recovered");
        });
    }
}
