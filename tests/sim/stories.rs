//! Scripted stories about replication and placement.

use std::time::Duration;

use kruh_messages::{
    Response,
    replication::{OpenTransfer, Purpose},
};
use kruh_proto::{ErrorKind, client::Operation};
use tokio::time::sleep;

use crate::{
    client::records,
    network::Fate,
    script::Kind,
    world::{Settings, simulate},
};

fn never_replacing() -> Settings {
    Settings::default().never_replacing()
}

#[test]
fn a_write_that_is_not_chosen_is_not_read() {
    simulate(2, 3, never_replacing(), async |world| {
        world.put(0, "k", "chosen").await.unwrap();
        let [keeper, ..] = world.three_members("k").await;
        world.lose(|_, _, kind| kind == Kind::Accept);
        assert_eq!(
            world.put(keeper, "k", "in doubt").await.unwrap_err().kind(),
            ErrorKind::OutcomeUnknown
        );
        assert_eq!(world.read(keeper, "k", true).await.unwrap().unwrap().1, "in doubt");
        assert_eq!(world.get(keeper, "k").await.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(world.scan(keeper).await.unwrap_err().kind(), ErrorKind::Unavailable);
    });
}

#[test]
fn repair_buries_a_write_that_was_never_chosen() {
    simulate(4, 3, never_replacing(), async |world| {
        let [keeper, other, _] = world.three_members("k").await;
        world.leave_in_doubt(keeper, "k", "in doubt").await;
        assert_eq!(world.get(other, "k").await, Ok(None));
        world.restart(keeper);
        world.settle().await;
        world.until_tidy().await;
        assert_eq!(world.read(keeper, "k", true).await, Ok(None));
    });
}

#[test]
fn a_node_that_was_replaced_returns_without_reviving_anything() {
    simulate(6, 4, Settings::default(), async |world| {
        let records = records(200);
        world.load(0, &records).await;
        world.settle().await;
        world.crash(3);
        world.settle().await;
        assert_eq!(world.copies().await, 3 * 200);
        for (key, _) in &records[100..] {
            world.write(0, key, None, None).await.unwrap();
        }
        world.until_tidy().await;

        world.restart(3);
        world.settle().await;
        assert_eq!(world.copies().await, 3 * 100);
        assert_eq!(world.scan(3).await.unwrap(), records[..100]);
    });
}

#[test]
fn a_member_that_missed_the_moves_of_two_siblings_is_installed() {
    simulate(7, 4, never_replacing(), async |world| {
        let records = records(300);
        world.load(0, &records).await;
        world.crash(2);
        world.leave(1).await;
        world.restart(2);
        world.settle().await;
        assert_eq!(world.copies().await, 3 * 300);
    });
}

#[test]
fn the_halves_of_a_split_reach_a_member_over_a_slow_link() {
    let mut settings = never_replacing().one_shard();
    settings.tuning.shard_bytes = 10_000;
    simulate(14, 3, settings, async |world| {
        world.crash(2);
        world.load(0, &records(200)).await;
        world.until(async || world.pointers().await.get(1).map(drop).ok_or("no split")).await;
        world.script(|_, _, kind| match kind {
            Kind::Stage => Fate::Late(Duration::from_secs(4)),
            _ => Fate::Delivered,
        });
        world.restart(2);
        world.settle().await;
        assert_eq!(world.copies().await, 3 * 200);
    });
}

#[test]
fn a_node_that_is_leaving_takes_no_new_shard_from_a_keeper_that_has_not_heard() {
    simulate(15, 2, Settings { replicas: 1, ..Settings::default() }.one_shard(), async |world| {
        let leaver = 1 - world.members("k").await[0];
        let mut shard = world.pointers().await.remove(0).shard;
        shard.id.generation += 1;
        shard.members = vec![world.census(leaver).await.remove(0).peer].try_into().unwrap();
        let open = OpenTransfer {
            transfer: 1,
            shards: vec![shard],
            bytes: 0,
            purpose: Purpose::CopyAhead,
        };
        let offer = async || world.deliver(leaver, open.clone()).await;
        assert!(matches!(offer().await, Response::OpenTransfer(_)));
        world.ask(leaver, Operation::Leave { force: false }).await.unwrap();
        assert!(matches!(offer().await, Response::Refused(_)));
    });
}

#[test]
fn large_shards_split_also_while_a_member_is_down() {
    let mut settings = never_replacing();
    settings.tuning.shard_bytes = 4096;
    simulate(8, 3, settings, async |world| {
        world.crash(2);
        world.settle().await;
        let records = records(2000);
        world.load(0, &records).await;
        let shards = async || world.status(0).await.map_or(0, |status| status.shards);
        world
            .until(async || (shards().await >= 40).then_some(()).ok_or("too few shards".to_owned()))
            .await;
        world.restart(2);
        world.settle().await;
        world.until_tidy().await;
        world.crash(0);
        assert_eq!(world.scan(2).await.unwrap(), records);
        assert_eq!(world.copies().await, 2 * 2000);
    });
}

#[test]
fn a_current_read_moves_only_the_version_to_a_node_that_has_the_value() {
    simulate(9, 3, Settings::default(), async |world| {
        let value = "x".repeat(1 << 20);
        world.put(0, "k", &value).await.unwrap();
        world.until_tidy().await;
        let [_, member, _] = world.three_members("k").await;
        let before = world.weather(|weather| weather.bytes);
        assert_eq!(world.get(member, "k").await, Ok(Some(value)));
        assert!(world.weather(|weather| weather.bytes) - before < 10_000);
    });
}

#[test]
fn nodes_leave_down_to_the_last_which_cannot() {
    simulate(12, 4, Settings::default(), async |world| {
        let records = records(300);
        world.load(0, &records).await;
        for host in 0..3 {
            world.leave(host).await;
            assert_eq!(world.copies().await, 300 * (3 - host as u64));
        }
        let refusal = world.ask(3, Operation::Leave { force: true }).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Invalid);
        assert_eq!(world.scan(3).await.unwrap(), records);
    });
}

#[test]
fn an_idle_cluster_sends_no_more_for_more_shards() {
    let requests_a_second = |first_depth| {
        let mut settings = Settings::default();
        settings.tuning.first_depth = first_depth;
        simulate(13, 3, settings, async |world| {
            // Members check once that their fellows are installed.
            sleep(Duration::from_secs(5)).await;
            let before = world.weather(|weather| weather.requests);
            sleep(Duration::from_secs(60)).await;
            (world.weather(|weather| weather.requests) - before) / 60
        })
    };
    // Six directed pairs send four heartbeats a second. A shard's pointer is published every ten.
    let (few, many) = (requests_a_second(3), requests_a_second(6));
    assert!((24..=27).contains(&few) && many <= few + 6, "{few} and {many}");
}

#[test]
fn every_node_locates_the_members_of_a_shard_that_moved_under_the_same_keeper() {
    simulate(8, 5, Settings::default(), async |world| {
        let records = records(40);
        world.load(0, &records).await;
        for host in world.running() {
            assert_eq!(world.scan(host).await.unwrap(), records);
        }
        world.join();
        world.settle().await;
        for (key, _) in &records {
            let keeper = world.members(key).await[0];
            let members = world.locate(keeper, key).await.members;
            for host in world.running() {
                assert_eq!(world.locate(host, key).await.members, members, "{key} at host {host}");
            }
        }
    });
}
