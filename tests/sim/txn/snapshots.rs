//! How long a snapshot lasts, what it costs others, and how far it reaches in a large ring.

use std::{cell::Cell, collections::BTreeSet, pin::pin, time::Duration};

use futures::future::join;
use kruh_proto::{
    ErrorKind,
    client::Operation,
    query::{Isolation, Query, QueryKind, Range},
};
use tokio::time::{sleep, timeout};

use super::{
    Traders, get,
    rules::{is_stuck, with_two_keys},
};
use crate::{
    client::{query, records, text},
    index::by,
    nemesis::{Fault, Nemesis},
    network::Fate,
    script::Kind::*,
    world::{Exit, Settings, World, simulate},
};

/// Enough for several pages.
const ROWS: usize = 10_000;

fn all() -> Query {
    query(QueryKind::Range(Range::default()))
}

impl World {
    /// Gives every row another value, which sorts elsewhere.
    async fn rewrite(&self, records: &[(String, String)]) {
        let changed: Vec<_> = records
            .iter()
            .rev()
            .zip(records)
            .map(|((name, _), (_, value))| (name.clone(), format!("{value}!")))
            .collect();
        self.load(0, &changed).await;
    }

    fn has_pins(&self, host: usize) -> bool {
        self.process(host)
            .and_then(|process| process.node())
            .is_some_and(|node| node.pinned_snapshots() > 0)
    }

    async fn until_unpinned(&self) {
        self.until(async || {
            self.running().into_iter().find(|&host| self.has_pins(host)).map_or(Ok(()), Err)
        })
        .await;
    }
}

#[test]
fn the_pages_of_a_range_stay_in_one_snapshot_through_writes_joins_and_moves() {
    simulate(1, 4, Settings::default(), async |world| {
        let records = records(ROWS);
        world.load(0, &records).await;
        world.create_index("_value").await;
        let mut begun = Vec::new();
        for asked in [all(), by("_value"), by("length(_value)")] {
            let page = world.page(1, &asked, None).await.unwrap();
            assert!(page.cursor.is_some());
            begun.push((asked, page));
        }
        world.rewrite(&records).await;
        world.join();
        world.join();
        world.settle().await;
        for (asked, page) in begun {
            let rows = world.rest(1, &asked, page).await.unwrap();
            let mut found: Vec<_> =
                rows.iter().map(|row| (text(&row.place.key), text(&row.value))).collect();
            found.sort();
            assert!(found == records, "{asked:?}");
        }
        world.until_unpinned().await;
    });
}

#[test]
fn a_node_that_stops_or_leaves_waits_for_its_readers_but_not_for_ever() {
    for leaves in [false, true] {
        simulate(2, 5, Settings::default(), async |world| {
            world.load(0, &records(ROWS)).await;
            let end =
                async |host| if leaves { world.leave(host).await } else { world.stop(host).await };
            let page = world.page(0, &all(), None).await.unwrap();
            assert!(world.has_pins(1));
            let mut ending = pin!(end(1));
            assert!(timeout(Duration::from_secs(20), &mut ending).await.is_err());
            assert_eq!(world.rest(0, &all(), page).await.unwrap().len(), ROWS);
            assert!(timeout(Duration::from_secs(1), ending).await.is_ok());

            let page = world.page(0, &all(), None).await.unwrap();
            let began = world.now();
            end(2).await;
            assert!((30..40).contains(&(world.now() - began).as_secs()));
            drop(page);
        });
    }
}

#[test]
fn a_lost_snapshot_starts_again_unseen_or_fails_and_a_scan_without_one_goes_on() {
    with_two_keys(3, async |world, first, second, bystander| {
        world.load(0, &records(ROWS)).await;
        let log = world.delay_first(Scan, first.keeper(), Duration::from_secs(1));
        let crash = async {
            world.until_sent(&log, |_, to, kind| (to, kind) == (first.keeper(), Scan)).await;
            world.crash(first.keeper());
        };
        let (rows, ()) = join(world.scan(bystander), crash).await;
        assert_eq!(rows.unwrap().len(), ROWS + 2);

        world.restart(first.keeper());
        world.settle().await;
        let current = Query { isolation: Isolation::Current, ..all() };
        let page = world.page(bystander, &all(), None).await.unwrap();
        let current_page = world.page(bystander, &current, None).await.unwrap();
        world.crash(second.keeper());
        let refusal = world.rest(bystander, &all(), page).await.unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::Unavailable && refusal.to_string().contains("snapshot"),
            "{refusal}"
        );
        assert_eq!(
            world.rest(first.members[1], &current, current_page).await.unwrap().len(),
            ROWS + 2
        );
    });
}

#[test]
fn pins_go_when_their_coordinator_or_their_reader_has() {
    simulate(4, 4, Settings::default().never_replacing(), async |world| {
        world.open_snapshot(0).await.unwrap();
        world.crash(0);
        assert!(world.has_pins(1));
        world.until_unpinned().await;

        let snapshot = world.open_snapshot(1).await.unwrap();
        sleep(Duration::from_secs(590)).await;
        world.scan_with(1, snapshot).await.unwrap();
        sleep(Duration::from_secs(605)).await;
        assert!(world.running().into_iter().all(|host| !world.has_pins(host)));
        assert_eq!(world.scan_with(1, snapshot).await.unwrap_err().kind(), ErrorKind::Unavailable);
    });
}

#[test]
fn frozen_nodes_and_an_eager_reader_stall_no_other_shard() {
    with_two_keys(5, async |world, frozen, healthy, bystander| {
        frozen.members.iter().for_each(|&member| world.process(member).unwrap().pause());
        let is_over = Cell::new(false);
        let reader = async |host| {
            while !is_over.get() {
                assert!(is_stuck(world.scan(host)).await);
            }
        };
        let writer = async {
            let (mut slowest, mut held, end) =
                (Duration::ZERO, Duration::ZERO, world.now() + Duration::from_secs(30));
            while world.now() < end {
                let began = world.now();
                world.put(healthy.keeper(), &healthy.name, "1").await.unwrap();
                let took = world.now() - began;
                slowest = slowest.max(took);
                held += if took > Duration::from_millis(20) { took } else { Duration::ZERO };
            }
            is_over.set(true);
            (slowest, held)
        };
        let (_, _, (slowest, held)) =
            tokio::join!(biased; reader(bystander), reader(healthy.members[1]), writer);
        // A hold is four first rounds of up to 8 ms, and one begins at each probe's end.
        assert!(
            slowest < Duration::from_millis(100) && held < Duration::from_millis(600),
            "{slowest:?}, {held:?}"
        );
        // A reader of other shards needs no cut of the whole ring.
        world.transact(bystander, vec![get(&healthy.name), get(&healthy.name)]).await.unwrap();
    });
}

/// Here a query scouts, and cuts only the shards that it reads.
#[test]
fn a_large_ring_is_strictly_serializable_too() {
    for seed in 0..2 {
        let mut settings = Settings::default().small_leaves();
        (settings.tuning.first_depth, settings.tuning.min_shards_a_node) = (6, 0);
        settings.tuning.heartbeat_pause = Duration::from_millis(500);
        simulate(seed, 40, settings, async |world| {
            let (traders, nemesis) = (Traders::new(world, true), Nemesis::new(world));
            traders.prepare(true).await;
            let log = world.lose(|_, _, _| false);
            let by_value = Query { table: "u".parse().unwrap(), ..by("_value") };
            world.rows(0, &by_value).await.unwrap();
            assert!((1..8).contains(&log.count(Pin)), "{}", log.count(Pin));
            world.heal();

            let faults = async {
                for _ in 0..8 {
                    sleep(world.millis(500..2000)).await;
                    nemesis
                        .strike(world.pick(&[
                            Fault::Crash,
                            Fault::BadLinks,
                            Fault::Pause,
                            Fault::CrashAtStep,
                        ]))
                        .await;
                }
            };
            traders.during(faults).await;
            nemesis.revive_all();
            world.settle().await;
            traders.finish().await;
            assert!(traders.check(&BTreeSet::new()) > 100);
        });
    }
}

#[test]
fn a_slow_node_and_an_eager_reader_leave_writers_most_of_the_time() {
    with_two_keys(6, async |world, slow, healthy, bystander| {
        let slow_node = slow.keeper();
        world.script(move |_, to, kind| {
            if (to, kind) == (slow_node, Pin) {
                Fate::Late(Duration::from_millis(400))
            } else {
                Fate::Delivered
            }
        });
        let writes_in = async |time| {
            let (mut writes, end) = (0, world.now() + time);
            while world.now() < end {
                world.put(healthy.keeper(), &healthy.name, "1").await.unwrap();
                writes += 1;
            }
            writes
        };
        let time = Duration::from_secs(20);
        let alone = writes_in(time).await;
        let reader = async {
            let (mut scans, end) = (0, world.now() + time);
            while world.now() < end {
                world.scan(bystander).await.unwrap();
                scans += 1;
            }
            scans
        };
        let (scans, beside) = join(reader, writes_in(time)).await;
        // Holds take a quarter of the time, and the last may not be followed by its rest.
        assert!(scans > 5 && beside * 10 > alone * 7, "{scans} scans, {beside} of {alone} writes");
    });
}

#[test]
fn a_last_page_that_was_lost_can_be_asked_for_again() {
    simulate(7, 3, Settings::default(), async |world| {
        world.load(0, &records(ROWS)).await;
        let mut pages = world.pages(0, &all()).await.unwrap();
        let last = pages.pop().unwrap();
        let again = world.page(0, &all(), pages.pop().unwrap().cursor).await.unwrap();
        assert!(again.rows == last.rows);
        sleep(Duration::from_secs(10)).await;
        assert!(!world.has_pins(0));
    });
}

#[test]
fn a_node_that_is_stopped_as_it_leaves_ends_either_as_a_member_or_without_shards() {
    for pause_ms in [0, 20, 100, 300, 1000, 5000] {
        simulate(8, 4, Settings::default().never_replacing(), async |world| {
            world.open_snapshot(0).await.unwrap();
            let id = world.id(1);
            let stop = async {
                sleep(Duration::from_millis(pause_ms)).await;
                world.stop(1).await;
            };
            let _ = join(world.ask(1, Operation::Leave { force: false }), stop).await;
            assert!(pause_ms < 5000 || world.exit(1) == Some(Exit::Left));
            let is_member =
                world.pointers().await.iter().any(|pointer| pointer.shard.members.includes(id));
            assert!(
                !is_member || (world.exit(1) != Some(Exit::Left) && pause_ms < 5000),
                "{pause_ms}"
            );
        });
    }
}
