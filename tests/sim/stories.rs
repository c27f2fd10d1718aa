//! Scripted stories about replication and placement.

use std::{collections::BTreeSet, time::Duration};

use kruh_proto::{
    Condition, ErrorKind,
    peer::{Fenced, ReplicationRequest, Request, Transfer},
};
use tokio::time::sleep;

use crate::{
    network::Fate,
    world::{Settings, World, simulate},
};

fn records(count: usize) -> Vec<(String, String)> {
    (0..count).map(|n| (format!("key{n:05}"), format!("value {n}"))).collect()
}

fn never_replacing() -> Settings {
    let mut settings = Settings::default();
    settings.tuning.replace_after = Duration::from_secs(3600);
    settings
}

fn is_accept(request: &Request) -> bool {
    matches!(
        request,
        Request::Replication(ReplicationRequest::Fenced { request: Fenced::Accept(_), .. })
    )
}

impl World {
    fn script(&self, script: impl FnMut(usize, usize, &Request) -> Fate + Send + 'static) {
        self.weather(|weather| weather.script = Some(Box::new(script)));
    }

    pub fn lose(&self, mut is_lost: impl FnMut(usize, usize, &Request) -> bool + Send + 'static) {
        self.script(
            move |from, to, request| {
                if is_lost(from, to, request) { Fate::Lost } else { Fate::Delivered }
            },
        );
    }

    async fn three_members(&self, key: &str) -> [usize; 3] {
        self.members(key).await.try_into().unwrap()
    }

    /// Leaves `value` on the keeper's disk alone, and crashes the keeper.
    async fn strand(&self, keeper: usize, key: &str, value: &str) {
        self.lose(|_, _, request| is_accept(request));
        assert_eq!(
            self.put(keeper, key, value).await.unwrap_err().kind(),
            ErrorKind::OutcomeUnknown
        );
        assert_eq!(self.read(keeper, key, true).await.unwrap().unwrap().1, value);
        self.crash(keeper);
        self.heal();
    }

    async fn copies(&self) -> u64 {
        self.status(self.running()[0]).await.unwrap().nodes.iter().map(|node| node.records).sum()
    }
}

#[test]
fn a_deposed_keeper_never_serves_its_old_value() {
    simulate(1, 3, never_replacing(), async |world| {
        let old = world.put(0, "k", "old").await.unwrap();
        let [keeper, other, _] = world.three_members("k").await;
        world.process(keeper).unwrap().pause();
        world.partition(&[keeper]);
        world
            .until(async || world.put(other, "k", "new").await.map_err(|error| error.to_string()))
            .await;

        // It wakes up believing that it still leads and that its peers are up.
        world.process(keeper).unwrap().resume();
        let (read, scan, refuted) = tokio::join!(biased; world.get(keeper, "k"), world.scan(keeper), world.write(keeper, "k", None, Some(Condition::Absent)));
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(scan.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(refuted.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(world.read(keeper, "k", true).await.unwrap(), Some((old, "old".to_owned())));
    });
}

#[test]
fn a_write_that_is_not_chosen_is_not_read() {
    simulate(2, 3, never_replacing(), async |world| {
        world.put(0, "k", "chosen").await.unwrap();
        let [keeper, ..] = world.three_members("k").await;
        world.lose(|_, _, request| is_accept(request));
        assert_eq!(
            world.put(keeper, "k", "stranded").await.unwrap_err().kind(),
            ErrorKind::OutcomeUnknown
        );
        assert_eq!(world.read(keeper, "k", true).await.unwrap().unwrap().1, "stranded");
        assert_eq!(world.get(keeper, "k").await.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(world.scan(keeper).await.unwrap_err().kind(), ErrorKind::Unavailable);
    });
}

#[test]
fn of_two_writes_in_doubt_only_one_is_ever_seen() {
    simulate(3, 3, never_replacing(), async |world| {
        world.put(0, "k", "before").await.unwrap();
        let [first, ..] = world.three_members("k").await;
        world.strand(first, "k", "first").await;
        let members = world.members("k").await;
        let (second, third) = (members[0], 3 - first - members[0]);
        world.strand(second, "k", "second").await;

        world.restart(first);
        world.until(async || world.get(third, "k").await.map_err(|error| error.to_string())).await;
        assert_eq!(world.get(third, "k").await.unwrap().unwrap(), "first");
        // The other has the later version, and would win unless the first was accepted again.
        world.crash(first);
        world.restart(second);
        world.settle().await;
        assert_eq!(world.get(second, "k").await.unwrap().unwrap(), "first");
    });
}

#[test]
fn repair_buries_a_write_that_was_never_chosen() {
    simulate(4, 3, never_replacing(), async |world| {
        let [keeper, other, _] = world.three_members("k").await;
        world.strand(keeper, "k", "stranded").await;
        assert_eq!(world.get(other, "k").await, Ok(None));
        world.restart(keeper);
        world.settle().await;
        world.until_tidy().await;
        assert_eq!(world.read(keeper, "k", true).await, Ok(None));
    });
}

#[test]
fn a_late_accept_does_not_revive_a_purged_key() {
    simulate(5, 3, never_replacing(), async |world| {
        let [keeper, _, slow] = world.three_members("k").await;
        let (mut is_first, delay) = (true, Duration::from_secs(30));
        world.script(move |_, to, request| {
            match to == slow && is_accept(request) && std::mem::take(&mut is_first) {
                true => Fate::Late(delay),
                false => Fate::Delivered,
            }
        });
        let sent = world.now();
        world.put(keeper, "k", "v").await.unwrap();
        world.write(keeper, "k", None, None).await.unwrap();
        world.until_tidy().await;
        assert!(world.now() < sent + delay, "the tombstone is purged before the accept arrives");
        sleep(delay).await;
        assert_eq!(world.read(slow, "k", true).await, Ok(None));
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
fn installed_members_finish_a_move_whose_keeper_died() {
    simulate(7, 1, never_replacing(), async |world| {
        let records = records(50);
        world.load(0, &records).await;
        world.join();
        world.settle().await;
        // Host 2 is installed by nobody while host 0 lives, so host 1 must do it alone.
        world.lose(|_, to, request| {
            to == 2
                && matches!(
                    request,
                    Request::Replication(ReplicationRequest::Transfer(_, Transfer::Install(_)))
                )
        });
        world.join();
        world
            .until(async || {
                let reports = world.census(0).await;
                let mut keepers = reports.iter().flat_map(|report| &report.keeps);
                let have_moved = keepers.clone().count() == 8
                    && keepers.all(|keeper| keeper.pointer.shard.members.len() == 3);
                have_moved.then_some(()).ok_or("the shards have not moved".to_owned())
            })
            .await;
        world.crash(0);
        world.heal();
        world.settle().await;
        assert_eq!(world.scan(2).await.unwrap(), records);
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
fn a_node_that_returns_disturbs_no_keeper() {
    simulate(10, 3, never_replacing(), async |world| {
        let epochs = async || {
            let keepers = world.census(0).await.into_iter().flat_map(|report| report.keeps);
            keepers
                .map(|keeper| (keeper.pointer.shard.id, keeper.pointer.keeper))
                .collect::<BTreeSet<_>>()
        };
        world.crash(2);
        world.settle().await;
        let before = epochs().await;
        world.restart(2);
        world.settle().await;
        sleep(Duration::from_secs(30)).await;
        assert_eq!(epochs().await, before);
    });
}

#[test]
fn a_whole_zone_can_fail() {
    let settings = Settings { zones: 3, ..never_replacing() };
    simulate(11, 9, settings, async |world| {
        let records = records(300);
        world.load(0, &records).await;
        [0, 3, 6].into_iter().for_each(|host| world.crash(host));
        assert_eq!(world.scan(1).await.unwrap(), records);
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
        let refusal =
            world.ask(3, kruh_proto::client::Operation::Leave { force: true }).await.unwrap_err();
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
