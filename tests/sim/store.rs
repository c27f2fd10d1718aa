//! What disks do to a cluster: they are cold, fill up and decay. And what deletes leave on them.

use std::{
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::future::{join, join_all};
use kruh_node::platform::Room;
use kruh_proto::{
    Condition, ErrorKind,
    client::{Absence, Answer, Operation},
    limits,
    report::{Json, Scrub},
    txn::{Action, Step},
};
use tokio::time::sleep;

use crate::{
    client::{key, records, table},
    script::Kind,
    workload::Workload,
    world::{Settings, World, simulate},
};

const RECORDS: usize = 200;
const FRAGILE: &str = "a value that is about to decay";

impl World {
    async fn load_with_fragile_value(&self) -> Vec<(String, String)> {
        let mut all = records(RECORDS);
        all.push(("zfragile".into(), FRAGILE.into()));
        self.load(0, &all).await;
        self.until_tidy().await;
        all
    }

    async fn decay(&self, host: usize) {
        self.disk(host).flip_a_bit_in(FRAGILE);
        // Until then the node's snapshot still has the record in memory.
        sleep(Duration::from_millis(300)).await;
    }

    async fn until_mended(&self, hosts: &[usize]) {
        self.until(async || {
            hosts
                .iter()
                .all(|&host| self.disk(host).keeps_damaged_files())
                .then_some(())
                .ok_or("not mended")
        })
        .await;
    }

    async fn scrub(&self, host: usize) -> Scrub {
        let request = self.random(0..u64::MAX);
        self.until(async || match self.ask(host, Operation::Scrub(request)).await {
            Ok(Answer::Scrub(Json(scrub))) if scrub.nodes.iter().all(|node| node.done) => Ok(scrub),
            other => Err(format!("{other:?}")),
        })
        .await
    }
}

#[test]
fn a_purge_starts_no_term_and_fails_no_request() {
    simulate(1, 3, Settings::default(), async |world| {
        let (log, clients) = (world.lose(|_, _, _| false), Workload::new(1, 20));
        clients.during(world, 8, sleep(Duration::from_secs(10))).await;
        assert!(log.count(Kind::Purge) > 0);
        assert_eq!((log.count(Kind::Promise), clients.failures.take()), (0, Vec::new()));
        clients.check();
        world.until_tidy().await;
    });
}

#[test]
fn a_key_that_was_set_and_deleted_is_told_from_an_untouched_one_even_after_the_purge() {
    simulate(1, 3, Settings::default().one_shard(), async |world| {
        let absence =
            async || match world.ask(0, Operation::Absence { table: table(), key: key("k") }).await
            {
                Ok(Answer::Absence(absence)) => absence,
                other => panic!("{other:?}"),
            };
        let before = absence().await.unwrap();
        world.put(1, "other", "v").await.unwrap();
        assert!(absence().await.unwrap().continues(before));
        // The keys of a transaction and a lone key take different ways.
        let may_commit_since = async |earlier: Absence, is_alone: bool| {
            let condition = Some(Condition::AbsentSince(earlier.until));
            let check = Step { table: table(), key: key("k"), condition, action: Action::Check };
            let steps = if is_alone {
                vec![
                    check.clone(),
                    Step { condition: Some(Condition::Present), action: Action::Delete, ..check },
                ]
            } else {
                vec![
                    check,
                    Step {
                        table: table(),
                        key: key("out"),
                        condition: None,
                        action: Action::Delete,
                    },
                ]
            };
            let failed_step =
                world.transact(0, steps).await.err().map(|error| error.step().unwrap());
            failed_step != Some(0)
        };
        let assert_commits = async |earlier, expected| {
            assert_eq!(may_commit_since(earlier, true).await, expected);
            assert_eq!(may_commit_since(earlier, false).await, expected);
        };
        assert_commits(before, true).await;

        world.put(1, "k", "v").await.unwrap();
        assert_eq!(absence().await, None);
        world.write(1, "k", None, None).await.unwrap();
        let after = absence().await.unwrap();
        assert!(!after.continues(before));
        assert_commits(before, false).await;

        let log = world.lose(|_, _, _| false);
        world.until_tidy().await;
        assert!(log.count(Kind::Purge) > 0);
        let purged = absence().await.unwrap();
        assert!(purged.continues(after) && !purged.continues(before));
        assert_commits(after, true).await;
        assert_commits(before, false).await;

        let [keeper, ..] = world.three_members("k").await;
        world.crash(keeper);
        world.restart(keeper);
        world.settle().await;
        assert!(!absence().await.unwrap().continues(before));
    });
}

#[test]
fn conditions_on_a_cold_disk_see_the_writes_that_come_while_they_wait() {
    simulate(3, 3, Settings::default().one_shard(), async |world| {
        let [keeper, ..] = world.three_members("k").await;
        let mut winners = 0;
        for round in 0..20 {
            let version = world.put(keeper, "k", "start").await.unwrap();
            // A scrub moves the record from memory to a file.
            world.scrub(keeper).await;
            world.disk(keeper).faults.is_cold.store(true, Relaxed);
            let racers = (0..6).map(async |racer| {
                sleep(Duration::from_millis(racer * (round % 4))).await;
                let write = Operation::Write {
                    table: table(),
                    key: key("k"),
                    content: kruh_proto::Content::Value("won".into()),
                    condition: Some(Condition::Version(version)),
                    expiry: None,
                };
                world.ask(keeper, write).await
            });
            winners += join_all(racers).await.iter().filter(|outcome| outcome.is_ok()).count();
        }
        assert_eq!(winners, 20);
    });
}

#[test]
fn a_member_without_room_takes_no_values_keeps_no_shard_and_still_takes_deletes() {
    simulate(4, 3, Settings::default(), async |world| {
        world.put(0, "old", "v").await.unwrap();
        world.until_tidy().await;
        *world.disk(2).faults.room.lock() = Some(Room::Little);
        world.until_status_says(0, "nearly full").await;
        sleep(Duration::from_secs(1)).await;
        world.load(0, &records(RECORDS)).await;
        world.write(0, "old", None, None).await.unwrap();
        world
            .until(async || {
                (world.disk(2).stored_records() == 0).then_some(()).ok_or("it has records")
            })
            .await;
        let status = world.status(0).await.unwrap();
        assert_eq!(
            status.nodes.iter().map(|node| node.keeps > 0).collect::<Vec<_>>(),
            [true, true, false]
        );
        *world.disk(2).faults.room.lock() = None;
        world.until_tidy().await;
        assert_eq!(world.copies().await, 3 * RECORDS as u64);
    });
}

#[test]
fn a_member_without_room_is_not_filled_for_the_sake_of_one_that_is_only_slow() {
    simulate(4, 3, Settings::default(), async |world| {
        *world.disk(2).faults.room.lock() = Some(Room::Little);
        world.until_status_says(0, "nearly full").await;
        world
            .until(async || {
                let status = world.status(0).await.ok_or("no status")?;
                (status.nodes[2].keeps == 0).then_some(()).ok_or("it keeps shards")
            })
            .await;
        for host in [0, 1] {
            *world.disk(host).faults.delay.lock() = Duration::from_millis(400);
        }
        world.load(0, &records(RECORDS)).await;
        world.write(0, "never there", None, None).await.unwrap();
        assert_eq!(world.disk(2).stored_records(), 0);
    });
}

#[test]
fn a_member_that_has_missed_many_pages_is_repaired_page_by_page() {
    simulate(15, 3, Settings::default().one_shard().never_replacing(), async |world| {
        let [keeper, other, absent] = world.three_members("k").await;
        let all = records(3 * limits::KEYS_IN_REQUEST);
        let (early, late) = all.split_at(2 * limits::KEYS_IN_REQUEST);
        world.load(keeper, early).await;
        world.until_tidy().await;
        world.crash(absent);
        world.load(keeper, late).await;
        for (key, _) in &all[..50] {
            world.write(keeper, key, None, None).await.unwrap();
        }

        let log = world.lose(|_, _, _| false);
        world.restart(absent);
        world.until_tidy().await;
        let mut kinds: Vec<_> = log
            .requests(|_, to, kind| to == absent && matches!(kind, Kind::Compare | Kind::Accept))
            .iter()
            .map(Kind::of)
            .collect();
        kinds.dedup();
        assert!(kinds.len() >= 4, "{kinds:?}");
        assert_eq!(world.copies().await, 3 * (all.len() as u64 - 50));
        world.crash(keeper);
        assert_eq!(world.until(async || world.scan(other).await).await, all[50..]);
    });
}

#[test]
fn a_flipped_bit_is_found_and_mended_with_no_operator() {
    for (seed, size) in [(5, 2), (6, 3), (7, 3), (8, 5)] {
        simulate(seed, size, Settings::default().never_replacing(), async |world| {
            let all = world.load_with_fragile_value().await;
            let victim = world.members("zfragile").await[seed as usize % 2];
            let other = (victim + 1) % size;
            let old_id = world.id(victim);
            world.decay(victim).await;
            world.until_mended(&[victim]).await;
            assert_ne!(world.id(victim), old_id);
            let reads = async {
                while world.disk(victim).keeps_damaged_files() {
                    assert_eq!(world.get(other, "zfragile").await.unwrap().unwrap(), FRAGILE);
                }
            };
            join(reads, world.settle()).await;
            world.until_tidy().await;
            assert_eq!(world.copies().await, (size.min(3) * all.len()) as u64);
            assert_eq!(world.scan(victim).await.unwrap(), all);
        });
    }
}

#[test]
fn a_keeper_whose_stamps_are_damaged_gives_way_at_once_and_is_mended() {
    simulate(13, 3, Settings::default().never_replacing(), async |world| {
        let all = world.load_with_fragile_value().await;
        let keeper = world.members("zfragile").await[0];
        // The key is in its stamp as well as in its row.
        world.disk(keeper).flip_a_bit_in("zfragile");
        sleep(Duration::from_millis(300)).await;
        let started = world.now();
        world.until(async || world.put(keeper, "zfragile", FRAGILE).await).await;
        assert!(world.now() < started + world.settings().timeout);
        world.until_mended(&[keeper]).await;
        world.settle().await;
        assert_eq!(world.scan(keeper).await.unwrap(), all);
    });
}

#[test]
fn a_damaged_node_stays_if_the_only_other_copy_turns_out_to_be_damaged_too() {
    simulate(14, 2, Settings::default(), async |world| {
        let all = world.load_with_fragile_value().await;
        let ids = [0, 1].map(|host| world.id(host));
        let keeper = world.members("zfragile").await[0];
        world.disk(1 - keeper).flip_a_bit_in(&all[0].0);
        world.decay(keeper).await;
        let _ = world.get(keeper, "zfragile").await;
        sleep(Duration::from_secs(60)).await;
        assert_eq!([0, 1].map(|host| world.id(host)), ids);
        assert_eq!(world.copies().await, 2 * all.len() as u64);
    });
}

#[test]
fn a_reader_that_meets_damage_gets_its_answer_from_another_member() {
    for seed in 0..4 {
        simulate(seed, 3, Settings::default(), async |world| {
            let all = world.load_with_fragile_value().await;
            let victim = world.members("zfragile").await[seed as usize % 2];
            world.decay(victim).await;
            if seed < 2 {
                assert_eq!(world.get(victim, "zfragile").await.unwrap().unwrap(), FRAGILE);
            } else {
                assert_eq!(world.scan(victim).await.unwrap(), all);
            }
        });
    }
}

#[test]
fn two_damaged_members_of_three_lose_nothing() {
    simulate(9, 3, Settings::default().never_replacing(), async |world| {
        let all = world.load_with_fragile_value().await;
        let old_ids = [1, 2].map(|host| world.id(host));
        for host in [1, 2] {
            world.decay(host).await;
        }
        let scrub = world.scrub(0).await;
        assert_eq!(scrub.nodes.iter().filter(|node| node.damage.is_some()).count(), 2);
        let is_new = |host: usize| world.id(host) != old_ids[host - 1];
        world.until(async || (is_new(1) && is_new(2)).then_some(()).ok_or("not mended")).await;
        world.settle().await;
        world.crash(0);
        assert_eq!(world.until(async || world.scan(1).await).await, all);
    });
}

#[test]
fn a_damaged_node_that_has_the_only_copy_stays_and_serves_the_rest() {
    simulate(10, 1, Settings::default(), async |world| {
        let all = world.load_with_fragile_value().await;
        let id = world.id(0);
        world.decay(0).await;
        let error = world.get(0, "zfragile").await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains("damaged"),
            "{error}"
        );
        world.until_status_says(0, "It has the only copy").await;
        let error = world.scan(0).await.unwrap_err().to_string();
        assert!(error.contains(r#"to "zfragile""#), "{error}");
        sleep(Duration::from_secs(60)).await;
        assert_eq!(world.id(0), id);
        assert_eq!(world.get(0, &all[0].0).await.unwrap().unwrap(), all[0].1);
        world.put(0, "a", "new").await.unwrap();
    });
}

#[test]
fn a_lone_node_whose_disk_fails_to_read_for_a_time_is_whole_again_with_no_operator() {
    simulate(10, 1, Settings::default(), async |world| {
        let all = world.load_with_fragile_value().await;
        world.scrub(0).await;
        world.disk(0).faults.is_cold.store(true, Relaxed);
        world.disk(0).faults.are_reads_failing.store(true, Relaxed);
        // Only some reads fail.
        let is_damaged = async || {
            for (key, _) in &all {
                let _ = world.get(0, key).await;
            }
            world.status(0).await.filter(|status| status.summary().contains("is damaged"))
        };
        world.until(async || is_damaged().await.ok_or("no read has failed")).await;

        world.disk(0).faults.are_reads_failing.store(false, Relaxed);
        let is_whole =
            async || world.status(0).await.is_some_and(|status| status.problems.is_empty());
        world.until(async || is_whole().await.then_some(()).ok_or("still damaged")).await;
        assert_eq!(world.scan(0).await.unwrap(), all);
    });
}

#[test]
fn a_damaged_node_waits_for_a_member_that_may_return() {
    simulate(11, 3, Settings::default().never_replacing(), async |world| {
        world.load_with_fragile_value().await;
        let id = world.id(1);
        world.crash(2);
        world.decay(1).await;
        world.scrub(0).await;
        sleep(Duration::from_secs(30)).await;
        assert_eq!(world.id(1), id);
        assert_eq!(world.get(1, "zfragile").await.unwrap().unwrap(), FRAGILE);
        world.restart(2);
        world.until_mended(&[1]).await;
    });
}

#[test]
fn an_identity_that_is_given_up_is_replaced_at_once() {
    simulate(12, 3, Settings::default().never_replacing(), async |world| {
        world.load(0, &records(RECORDS)).await;
        world.until_tidy().await;
        let rejoin = world.process(2).unwrap().node().unwrap().rejoin();
        world.crash(2);
        world.replace_disk(2, crate::disk::FaultyDisk::after_damage(rejoin, world.id(2), 0));
        world.restart(2);
        world
            .until(async || {
                (!world.disk(2).keeps_damaged_files()).then_some(()).ok_or("the files are kept")
            })
            .await;
        assert_eq!(world.copies().await, 3 * RECORDS as u64);
    });
}

#[test]
fn a_mended_node_finds_its_cluster_though_the_first_to_answer_is_gone() {
    simulate(13, 4, Settings::default().never_replacing(), async |world| {
        world.put(0, "k", "v").await.unwrap();
        let (rejoin, former) = (world.process(3).unwrap().node().unwrap().rejoin(), world.id(3));
        // Nobody calls for a node that has left.
        world.leave(3).await;
        world.replace_disk(3, crate::disk::FaultyDisk::after_damage(rejoin, former, 0));
        let first = Arc::new(OnceLock::new());
        let noted = first.clone();
        world.lose(move |from, to, _| from == 3 && to == *noted.get_or_init(|| to));
        world.restart(3);
        world.crash(world.until(async || first.get().copied().ok_or("it has called nobody")).await);
        assert_eq!(world.first_answer(3, "k").await, "v");
    });
}
