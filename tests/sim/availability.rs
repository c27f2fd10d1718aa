//! How soon service returns, and that nothing interrupts it without need. Time is simulated, so
//! these bounds test the protocol's timers and not the machine.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use crate::{
    client::records,
    script::Kind,
    workload::Workload,
    world::{Settings, World, simulate},
};

const SEEDS: std::ops::Range<u64> = 0..12;

fn patient() -> Settings {
    Settings { timeout: Duration::from_secs(10), ..Settings::default() }.never_replacing()
}

/// The longest time over some seeds from striking a keeper to the end of a read and then a write.
/// The read is sent at once, and must not fail.
fn longest_outage(strike: impl Fn(&World, usize)) -> Duration {
    let outage = |seed| {
        simulate(seed, 3 + seed as usize % 3, patient(), async |world| {
            world.put(0, "k", "before").await.unwrap();
            let keeper = world.members("k").await[0];
            let other = (keeper + 1) % world.hosts().end;
            sleep(world.millis(0..1000)).await;
            let struck = world.now();
            strike(world, keeper);
            assert_eq!(world.get(other, "k").await.unwrap().unwrap(), "before");
            world.put(other, "k", "after").await.unwrap();
            world.now() - struck
        })
    };
    SEEDS.map(outage).max().unwrap()
}

#[test]
fn a_key_is_served_within_half_a_second_of_its_keepers_crash() {
    let outage = longest_outage(World::crash);
    assert!(outage < Duration::from_millis(500), "{outage:?}");
}

#[test]
fn a_key_is_served_within_one_and_a_half_seconds_of_its_keepers_freeze() {
    let outage = longest_outage(|world, keeper| world.process(keeper).unwrap().pause());
    assert!(outage < Duration::from_millis(1500), "{outage:?}");
}

#[test]
fn a_keeper_whose_disk_hangs_leaves_its_shards_to_the_others() {
    simulate(1, 3, patient(), async |world| {
        let [keeper, other, _] = world.three_members("k").await;
        *world.disk(keeper).faults.delay.lock() = Duration::from_secs(3600);
        world.put(other, "k", "in doubt").await.unwrap_err();
        let gave_up = world.now();
        for (key, value) in records(50) {
            world.put(other, &key, &value).await.unwrap();
        }
        assert!(world.now() - gave_up < Duration::from_secs(2));
    });
}

#[test]
fn a_node_that_returns_disturbs_no_keeper() {
    for seed in SEEDS {
        simulate(seed, 3, patient(), async |world| {
            let is_cut_off = seed % 2 == 0;
            if is_cut_off {
                drop(world.partition(&[2]))
            } else {
                world.crash(2)
            }
            sleep(Duration::from_secs(10)).await;
            let before = world.pointers().await;
            if is_cut_off {
                world.heal()
            } else {
                world.restart(2)
            }
            world.settle().await;
            sleep(Duration::from_secs(10)).await;
            assert_eq!(world.pointers().await, before);
        });
    }
}

#[test]
fn a_slow_network_and_slow_disks_under_load_cause_no_takeover() {
    simulate(2, 5, patient(), async |world| {
        // A new cluster's keepers even out first.
        sleep(2 * world.settings().tuning.hand_over_after).await;
        world.weather(|weather| weather.delay = Duration::from_millis(100));
        world
            .hosts()
            .for_each(|host| *world.disk(host).faults.delay.lock() = Duration::from_millis(400));
        let (log, clients) = (world.lose(|_, _, _| false), Workload::new(2, 200));
        clients.during(world, 50, sleep(Duration::from_secs(30))).await;
        assert_eq!((log.count(Kind::Promise), clients.failures.take()), (0, Vec::new()));
        assert!(clients.check() > 300);
    });
}

#[test]
fn over_a_slow_network_a_crash_costs_each_shard_about_one_takeover() {
    for seed in SEEDS {
        simulate(seed, 5, patient(), async |world| {
            world.weather(|weather| weather.delay = Duration::from_millis(100));
            let (before, log) = (world.pointers().await, world.lose(|_, _, _| false));
            let kept =
                before.iter().filter(|pointer| pointer.keeper().unwrap().id == world.id(4)).count();
            world.crash(4);
            sleep(Duration::from_secs(20)).await;
            assert_eq!(world.pointers().await.len(), before.len());
            assert!(
                log.count(Kind::Promise) <= 2 * kept,
                "{} for {kept}",
                log.count(Kind::Promise)
            );
        });
    }
}

#[test]
fn a_rolling_restart_a_join_and_a_leave_fail_no_request() {
    for seed in SEEDS {
        simulate(seed, 3 + seed as usize % 3, patient(), async |world| {
            let clients = Workload::new(seed, 30);
            let operate = async {
                for host in world.hosts() {
                    world.stop(host).await;
                    sleep(world.millis(0..2000)).await;
                    world.restart(host);
                    world.settle().await;
                }
                world.join();
                world.join();
                world.settle().await;
                join_all([world.leave(0), world.leave(1)]).await;
            };
            clients.during(world, 16, operate).await;
            assert_eq!(clients.failures.take(), [], "seed {seed}");
            assert!(clients.check() > 300);
        });
    }
}
