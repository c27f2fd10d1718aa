//! What saves messages and bytes must save them, and change no answer.

use std::{cell::Cell, time::Duration};

use futures::future::{join, join_all};
use kruh_messages::Request;
use kruh_proto::ErrorKind;
use tokio::time::sleep;

use crate::{
    client::records,
    script::Kind::*,
    world::{Settings, simulate},
};

fn one_shard() -> Settings {
    Settings::default().never_replacing().one_shard()
}

#[test]
fn writes_to_many_shards_share_their_messages() {
    simulate(1, 3, Settings::default(), async |world| {
        let (log, records) = (world.lose(|_, _, _| false), records(300));
        let puts = join_all(records.iter().map(|(key, value)| world.put(0, key, value))).await;
        assert!(puts.iter().all(Result::is_ok));
        assert!((4..100).contains(&log.count(Accept)), "{}", log.count(Accept));
    });
}

#[test]
fn a_member_that_stands_by_gets_every_write_and_confirms_only_when_it_is_needed() {
    simulate(2, 3, one_shard(), async |world| {
        let [keeper, others @ ..] = world.three_members("k").await;
        for silent in others {
            let log =
                world.lose(move |_, to, kind| to == silent && matches!(kind, Accept | Confirm));
            let started = world.now();
            world.put(keeper, "k", &silent.to_string()).await.unwrap();
            assert_eq!(world.get(keeper, "k").await, Ok(Some(silent.to_string())));
            assert!(world.now() - started < Duration::from_millis(100));
            world.until_sent(&log, |_, to, kind| (to, kind) == (silent, Accept)).await;
            world.heal();
            world.until_tidy().await;
        }
        sleep(Duration::from_secs(20)).await;
        let log = world.lose(|_, _, _| false);
        for _ in 0..50 {
            world.get(keeper, "k").await.unwrap();
        }
        assert!((50..100).contains(&log.count(Confirm)), "{}", log.count(Confirm));
    });
}

#[test]
fn a_node_with_every_shard_reads_a_range_itself_but_only_where_it_is_current() {
    simulate(3, 3, Settings::default().never_replacing(), async |world| {
        let mut records = records(100);
        world.load(0, &records).await;
        world.until_tidy().await;
        let log = world.lose(|_, _, _| false);
        assert_eq!(world.scan(0).await.unwrap(), records);
        assert_eq!((log.count(Pin), log.count(Scan)), (2, 0));

        let log = world.lose(|_, to, kind| to == 0 && matches!(kind, Accept | Digest));
        // The keepers send a few missing records with their pins, but no large value, and not in many shards.
        let large = "large".repeat(1000);
        for (written, new, is_read_here) in
            [(0..8, "new", true), (0..8, &large, false), (0..100, "newer", false)]
        {
            let scans = log.count(Scan);
            for (key, value) in &mut records[written] {
                if world.members(key).await[0] != 0 {
                    *value = new.to_owned();
                    world.put(1, key, value).await.unwrap();
                }
            }
            assert_eq!(world.scan(0).await.unwrap(), records);
            assert_eq!(log.count(Scan) == scans, is_read_here, "{new:.5}");
        }
    });
}

#[test]
fn a_keeper_that_cannot_confirm_its_term_vouches_for_nothing() {
    simulate(4, 3, one_shard(), async |world| {
        let [_, member, _] = world.three_members("k").await;
        let log = world.lose(|_, _, kind| kind == Confirm);
        assert_eq!(world.scan(member).await.unwrap_err().kind(), ErrorKind::Unavailable);
        assert!(log.count(EndHold) > 0);
    });
}

#[test]
fn the_copy_of_a_hot_key_spares_its_value_and_is_never_read_as_current_once_it_is_not() {
    simulate(5, 4, one_shard(), async |world| {
        let members = world.three_members("k").await;
        let (keeper, outsider) = (members[0], (0..4).find(|host| !members.contains(host)).unwrap());
        let first = world.put(keeper, "k", "first").await.unwrap();
        let log = world.lose(|_, _, _| false);
        for _ in 0..3 {
            assert_eq!(world.get(outsider, "k").await.unwrap().unwrap(), "first");
        }
        let last_read = log.requests(|from, _, kind| (from, kind) == (outsider, Read)).pop();
        assert!(matches!(
            last_read,
            Some(Request::Read(kruh_messages::replication::Read { have, .. })) if have == Some(first)
        ));

        world.put(keeper, "k", "second").await.unwrap();
        let log = world.lose(|_, _, _| false);
        assert_eq!(world.stale(outsider, "k").await.unwrap(), "first");
        assert_eq!(log.count(Read), 0);
        assert_eq!(world.get(outsider, "k").await.unwrap().unwrap(), "second");

        world.put(keeper, "k", "third").await.unwrap();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(world.stale(outsider, "k").await.unwrap(), "third");
        world.write(keeper, "k", None, None).await.unwrap();
        assert_eq!(world.get(outsider, "k").await, Ok(None));
        world.until_tidy().await;
        assert_eq!(world.stale(outsider, "k").await, None);
    });
}

#[test]
fn a_busy_cluster_fills_a_new_node_more_slowly_but_does() {
    let time_to_fill = |clients| {
        simulate(6, 3, Settings::default(), async |world| {
            let (records, is_filled) = (records(clients), Cell::new(false));
            let client = async |(key, value): &(String, String)| {
                while !is_filled.get() {
                    world.put(0, key, value).await.unwrap();
                    sleep(Duration::from_millis(20)).await;
                }
            };
            let fill = async {
                sleep(Duration::from_secs(2)).await;
                let started = world.now();
                world.join();
                world.settle().await;
                is_filled.set(true);
                world.now() - started
            };
            join(join_all(records.iter().map(client)), fill).await.1
        })
    };
    let (quiet, busy) = (time_to_fill(1), time_to_fill(100));
    assert!(busy > quiet + Duration::from_secs(1), "{quiet:?}, {busy:?}");
}
