//! What operators do by mistake, and what happens to their machines.

use std::time::Duration;

use kruh_node::platform::Room;
use kruh_proto::ErrorKind;
use tokio::time::sleep;

use crate::{
    client::records,
    disk::Commits,
    script::Kind,
    world::{Exit, Settings, World, simulate},
};

const RECORDS: usize = 200;

/// Runs `story` on three nodes with data, all of which must be there afterwards.
fn survives(seed: u64, story: impl AsyncFnOnce(&World)) {
    simulate(seed, 3, Settings::default(), async |world| {
        world.load(0, &records(RECORDS)).await;
        world.until_tidy().await;
        story(world).await;
        world.settle().await;
        world.until_tidy().await;
        for host in world.running() {
            assert_eq!(world.scan(host).await.unwrap(), records(RECORDS));
        }
        assert_eq!(world.copies().await, 3 * RECORDS as u64);
    });
}

impl World {
    pub async fn until_status_says(&self, host: usize, wanted: &str) {
        self.until(async || {
            let problems = self.status(host).await.ok_or("no status")?.summary();
            problems.contains(wanted).then_some(()).ok_or(problems)
        })
        .await;
    }

    pub async fn until_exit(&self, host: usize) -> Exit {
        self.until(async || self.exit(host).ok_or(format!("host {host} still runs"))).await
    }
}

#[test]
fn a_node_that_comes_back_wiped_neither_votes_nor_denies_a_key() {
    survives(1, async |world| {
        // The last write is at the wiped node and at one other, which then goes down.
        world.crash(1);
        world.put(0, "k", "v").await.unwrap();
        world.crash(2);
        world.crash(0);
        world.restart(1);
        let wiped = world.add(Some(1), Some(2));
        world.until_status_says(1, "another node answers there now").await;
        for host in [1, wiped] {
            assert_eq!(world.get(host, "k").await.unwrap_err().kind(), ErrorKind::Unavailable);
        }
        world.restart(0);
        assert_eq!(world.served(wiped, "k").await.unwrap(), "v");
        world.write(0, "k", None, None).await.unwrap();
    });
}

#[test]
fn two_nodes_swap_their_addresses() {
    survives(2, async |world| {
        let spare = world.add_stopped(Default::default());
        (1..3).for_each(|host| world.crash(host));
        world.start(spare, Some(0), Some(1));
        world.crash(spare);
        world.start(1, None, Some(2));
        world.start(2, None, Some(spare));
    });
}

#[test]
fn all_nodes_restart_at_each_others_addresses() {
    for (size, replicas) in [(2, 3), (3, 3), (4, 1), (6, 3), (20, 3)] {
        simulate(9, size, Settings { replicas, ..Settings::default() }, async |world| {
            world.load(0, &records(RECORDS)).await;
            world.until_tidy().await;
            sleep(Duration::from_secs(1)).await;
            world.hosts().for_each(|host| world.crash(host));
            (1..size).for_each(|host| world.swap_addresses(0, host));
            world.hosts().for_each(|host| world.restart(host));
            world.settle().await;
            assert_eq!(world.scan(1).await.unwrap(), records(RECORDS));
        });
    }
}

#[test]
fn a_node_returns_after_its_fellows_have_forgotten_it_and_all_but_one_are_replaced() {
    survives(3, async |world| {
        world.put(0, "deleted", "v").await.unwrap();
        world.until_tidy().await;
        world.crash(2);
        (0..3).for_each(|_| _ = world.join());
        world.settle().await;
        world.write(0, "deleted", None, None).await.unwrap();
        world.leave(1).await;
        sleep(Duration::from_secs(600)).await;
        world.readdress(2);
        world.restart(2);
        assert_eq!(world.served(2, "deleted").await, None);
    });
}

#[test]
fn a_node_of_another_cluster_at_a_known_address_stays_apart() {
    survives(4, async |world| {
        // Both others are told to join through it, as they are in a compose file.
        world.crash(0);
        for host in [1, 2] {
            world.crash(host);
            world.start(host, Some(0), None);
        }
        sleep(Duration::from_secs(5)).await;
        let stranger = world.add(None, None);
        world.until(async || world.put(stranger, "foreign", "v").await).await;
        world.crash(stranger);
        world.start(stranger, None, Some(0));
        world.until_status_says(1, "a node of another cluster").await;
        sleep(Duration::from_secs(30)).await;
        assert_eq!(world.status(stranger).await.unwrap().nodes.len(), 1);
        assert_eq!(world.scan(1).await.unwrap(), records(RECORDS));
        world.crash(stranger);
        world.start(stranger, Some(1), None);
        assert_eq!(world.until_exit(stranger).await, Exit::Refused);
        world.add(Some(1), Some(0));
    });
}

#[test]
fn a_clone_is_refused_with_or_without_a_sponsor() {
    survives(5, async |world| {
        for sponsor in [None, Some(0), Some(2)] {
            let clone = world.add_stopped(world.disk(2).copy());
            world.start(clone, sponsor, None);
            assert_eq!(world.until_exit(clone).await, Exit::Clone);
        }
    });
}

#[test]
fn a_node_that_its_peers_cannot_reach_gives_up() {
    survives(6, async |world| {
        let joiner = world.hosts().end;
        world.lose(move |_, to, _| to == joiner);
        world.join();
        assert_eq!(world.until_exit(joiner).await, Exit::Unreachable);

        world.crash(2);
        world.lose(|_, to, _| to == 2);
        world.restart(2);
        assert_eq!(world.until_exit(2).await, Exit::Unreachable);
        world.heal();
        world.restart(2);
    });
}

#[test]
fn a_full_disk_acknowledges_nothing_and_the_others_carry_on() {
    survives(7, async |world| {
        let fill = |host, commits| *world.disk(host).faults.commits.lock() = commits;
        fill(2, Commits::Fail);
        world.until(async || world.put(0, "k", "two copies").await).await;
        assert_eq!(world.until_exit(2).await, Exit::DiskFailed);
        fill(1, Commits::Fail);
        world.put(0, "k", "one copy").await.unwrap_err();
        for host in [1, 2] {
            world.crash(host);
            fill(host, Commits::Succeed);
            world.restart(host);
        }
        world.until(async || world.write(0, "k", None, None).await).await;
    });
}

#[test]
fn when_most_disks_are_nearly_full_only_puts_are_refused() {
    survives(8, async |world| {
        let set_room = async |host, has_room| {
            *world.disk(host).faults.room.lock() =
                Some(if has_room { Room::Enough } else { Room::Little });
            sleep(Duration::from_secs(1)).await;
        };
        set_room(1, false).await;
        world.until_status_says(0, "the disk of host1:7400 is nearly full").await;
        world.put(0, "k", "v").await.unwrap();
        set_room(2, false).await;
        let refusal = world.put(0, "k", "more").await.unwrap_err();
        assert!(refusal.to_string().contains("nearly full"), "{refusal}");
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        assert_eq!(world.get(1, "k").await.unwrap().unwrap(), "v");
        world.write(0, "k", None, None).await.unwrap();
        set_room(2, true).await;
        world.load(0, &records(RECORDS)).await;
        set_room(1, true).await;
    });
}

#[test]
fn background_work_that_keeps_failing_is_in_the_status_until_it_works_again() {
    simulate(1, 3, Settings::default().one_shard(), async |world| {
        let [keeper, _, lagging] = world.three_members("k").await;
        let is_repair = |kind| matches!(kind, Kind::Accept | Kind::Digest | Kind::Compare);
        world.lose(move |_, to, kind| to == lagging && is_repair(kind));
        let began = world.now();
        world.put(keeper, "k", "v").await.unwrap();

        let named = format!("{} has failed at repairing replicas", world.address(keeper));
        let problem = async || {
            let status = world.status(lagging).await.unwrap();
            status.problems.into_iter().find(|problem| problem.starts_with(&named))
        };
        let line = world.until(async || problem().await.ok_or("no such problem")).await;
        assert!(line.contains(world.address(lagging).as_str()), "{line}");
        assert!(world.now() - began >= Duration::from_secs(30));

        world.heal();
        world.until(async || problem().await.map_or(Ok(()), Err)).await;
        assert_eq!(world.stale(lagging, "k").await.as_deref(), Some("v"));
    });
}
