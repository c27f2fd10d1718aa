//! One story for each short cut in `docs/internals/transactions.md` and `docs/internals/snapshots.md`. Each
//! fails if the code takes its short cut.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use kruh_messages::{
    List, Request, Response,
    cut::{self, PinId, PinShards},
    replication::{Proposal, Propose},
};
use kruh_node::platform::Room;
use kruh_proto::{
    Condition, ErrorKind, OwnRecord, Peer, Prefix, RecordKey,
    query::Isolation,
    txn::{Outcome, Step},
};
use tokio::time::{sleep, timeout};

use super::{Placed, add, check, delete, get, put};
use crate::{
    client::text,
    index::by,
    network::Fate,
    script::{Kind::*, Log},
    watch::Watcher,
    world::{Settings, World, simulate},
};

/// Longer than a write takes, and than a keeper waits before it asks for a verdict.
pub const A_MOMENT: Duration = Duration::from_millis(300);
const PIN: PinId = PinId { cut: 1, number: 0 };

/// Runs a story about two keys that have the value "0", and a node that holds neither.
pub fn with_two_keys(seed: u64, story: impl AsyncFnOnce(&World, Placed, Placed, usize)) {
    in_ring_of(7, seed, story);
}

fn in_ring_of(size: usize, seed: u64, story: impl AsyncFnOnce(&World, Placed, Placed, usize)) {
    let mut settings =
        Settings { timeout: Duration::from_secs(20), ..Settings::default() }.never_replacing();
    settings.tuning.first_depth = 5;
    if size > 7 {
        settings.tuning.min_shards_a_node = 0;
    }
    simulate(seed, size, settings, async |world| {
        let [first, second] = world.two_keys_apart().await;
        let bystander = world.bystander(&[&first, &second]);
        // From here on the bystander knows every keeper, and no write is in doubt.
        world.scan(bystander).await.unwrap();
        world.until_tidy().await;
        story(world, first, second, bystander).await;
    });
}

pub async fn is_stuck(request: impl Future) -> bool {
    timeout(A_MOMENT, request).await.is_err()
}

fn values<const N: usize>(rows: &BTreeMap<String, String>, keys: [&Placed; N]) -> [String; N] {
    keys.map(|placed| rows[&placed.name].clone())
}

impl World {
    async fn open_hold(&self, host: usize) {
        let coordinator = Peer { id: self.id(host), address: self.address(host), zone: None };
        let pin = PinShards { pin: PIN, coordinator, within: vec![Prefix::RING], hold_ms: 2000 };
        assert!(matches!(self.deliver(host, pin).await, Response::PinShards(_)));
    }

    /// Tells whether the pin is valid.
    async fn end_hold(&self, host: usize) -> bool {
        let end = cut::EndHold { pin: PIN, committed: Vec::new(), differing: Vec::new() };
        matches!(self.deliver(host, end).await, Response::EndHold(ended) if ended.is_valid)
    }

    /// Delays the first request of one kind to one host.
    pub(super) fn delay_first(
        &self,
        kind: crate::script::Kind,
        host: usize,
        delay: Duration,
    ) -> Log {
        let mut delay = Some(delay);
        self.script(move |_, to, sent| {
            delay.take_if(|_| (to, sent) == (host, kind)).map_or(Fate::Delivered, Fate::Late)
        })
    }

    /// Loses the proposals that have such a record, and such other requests.
    pub(super) fn lose_records(
        &self,
        is_lost: fn(&RecordKey) -> bool,
        others: fn(&Request) -> bool,
    ) {
        let script = move |_, _, request: &Request| {
            let has_record =
                |proposal: &Arc<Proposal>| proposal.records.iter().any(|(key, _)| is_lost(key));
            match request {
                Request::Propose(Propose(List(proposals))) if proposals.iter().any(has_record) => {
                    Fate::Lost
                }
                request if others(request) => Fate::Lost,
                _ => Fate::Delivered,
            }
        };
        self.weather(|weather| weather.script = Some(Box::new(script)));
    }

    fn lose_verdicts_and_records(&self, is_lost: fn(&RecordKey) -> bool) {
        self.lose_records(is_lost, |request| {
            matches!(request, Request::AskVerdict(_) | Request::Resolve(_))
        });
    }

    /// Commits "1" to both keys. Only the first is applied, since no verdict reaches the other's keeper.
    pub(super) async fn commit_half_applied(&self, first: &Placed, second: &Placed) {
        self.lose(|_, _, kind| matches!(kind, Resolve | AskVerdict));
        self.transact(first.keeper(), vec![put(&first.name, "1"), put(&second.name, "1")])
            .await
            .unwrap();
        assert_eq!(self.served(first.keeper(), &first.name).await.unwrap(), "1");
        assert_eq!(self.stale(second.keeper(), &second.name).await.unwrap(), "0");
    }

    pub(super) async fn both(&self, host: usize, first: &Placed, second: &Placed) -> [String; 2] {
        [
            self.served(host, &first.name).await.unwrap(),
            self.served(host, &second.name).await.unwrap(),
        ]
    }
}

#[test]
fn a_hold_keeps_a_write_unacknowledged() {
    with_two_keys(1, async |world, key, _, bystander| {
        world.open_hold(key.keeper()).await;
        let mut write = pin!(world.put(bystander, &key.name, "1"));
        assert!(is_stuck(&mut write).await);
        for &member in &key.members {
            assert_eq!(
                world.stale(member, &key.name).await.unwrap(),
                "1",
                "a hold stops no replication"
            );
        }
        assert!(world.end_hold(key.keeper()).await);
        write.await.unwrap();
    });
}

#[test]
fn a_hold_keeps_a_write_from_reads_conditions_and_watches() {
    with_two_keys(2, async |world, key, _, bystander| {
        let mut watcher = Watcher::new(world, &key.name);
        watcher.until_current().await;
        let (old, _) = world.read(bystander, &key.name, false).await.unwrap().unwrap();
        world.open_hold(key.keeper()).await;
        assert_eq!(world.get(bystander, &key.name).await.unwrap().unwrap(), "0");
        assert!(is_stuck(world.put(bystander, &key.name, "1")).await);

        let mut read = pin!(world.get(bystander, &key.name));
        assert!(is_stuck(&mut read).await);
        assert!(
            is_stuck(world.write(bystander, &key.name, None, Some(Condition::Version(old)))).await
        );
        assert!(
            !matches!(timeout(A_MOMENT, watcher.poll(bystander)).await, Ok(Ok(changed)) if !changed.is_empty())
        );
        assert!(world.end_hold(key.keeper()).await);
        assert_eq!(read.await.unwrap().unwrap(), "1");
    });
}

#[test]
fn a_hold_that_has_lapsed_voids_its_cut() {
    with_two_keys(3, async |world, first, second, bystander| {
        let log = world.delay_first(Pin, second.keeper(), 3 * A_MOMENT);
        let writes = async {
            sleep(A_MOMENT).await;
            world.put(bystander, &first.name, "1").await.unwrap();
            world.put(bystander, &second.name, "1").await.unwrap();
        };
        let (snapshot, ()) = tokio::join!(biased; world.open_snapshot(bystander), writes);
        let rows = world.scan_with(bystander, snapshot.unwrap()).await.unwrap();
        assert_eq!(values(&rows, [&first, &second]), ["1", "1"]);
        assert_eq!(log.requests(|_, to, kind| (to, kind) == (second.keeper(), Pin)).len(), 2);
    });
}

#[test]
fn a_keeper_confirms_its_term_after_the_hold() {
    with_two_keys(4, async |world, key, _, _| {
        world.open_hold(key.keeper()).await;
        // The pinned keeper is replaced before it can notice, and no write makes its hold lapse.
        world.process(key.keeper()).unwrap().pause();
        world.partition(&[key.keeper()]);
        world.until(async || world.put(key.members[1], &key.name, "1").await).await;
        world.process(key.keeper()).unwrap().resume();
        assert!(!world.end_hold(key.keeper()).await);
    });
}

#[test]
fn a_key_that_is_only_read_stays_locked_also_through_a_takeover() {
    with_two_keys(5, async |world, read, written, bystander| {
        // The home is the second key's shard, and its own lock waits for another transaction's verdict.
        world.commit_half_applied(&read, &written).await;
        let steps = vec![put(&written.name, "2"), check(&read.name, Condition::Present)];
        let mut transaction = pin!(world.transact(bystander, steps));
        assert!(is_stuck(&mut transaction).await);

        world.crash(read.keeper());
        assert_eq!(world.served(bystander, &read.name).await.unwrap(), "1");
        let mut delete = pin!(world.write(bystander, &read.name, None, None));
        assert!(is_stuck(&mut delete).await);
        world.heal();
        let (transaction, delete) = tokio::join!(biased; transaction, delete);
        transaction.unwrap();
        delete.unwrap();
    });
}

#[test]
fn a_home_outranks_a_decision_in_doubt_before_it_says_aborted() {
    // A key that is deleted is no primary.
    abort_a_commit_in_doubt(delete, |key| key.is(OwnRecord::Decision));
}

#[test]
fn a_takeover_outranks_the_row_of_a_primary_in_doubt() {
    abort_a_commit_in_doubt(|name| put(name, "1"), RecordKey::is_users);
}

/// The record for which `commits` holds reaches only the disk of the home's keeper.
fn abort_a_commit_in_doubt(first_step: fn(&str) -> Step, commits: fn(&RecordKey) -> bool) {
    with_two_keys(6, async |world, home, other, bystander| {
        let old_keeper = home.keeper();
        world.lose_verdicts_and_records(commits);
        let steps = vec![first_step(&home.name), put(&other.name, "1")];
        assert!(is_stuck(world.transact(old_keeper, steps)).await);
        let has_row = world.stale(old_keeper, &home.name).await.unwrap() == "1";
        assert_ne!(has_row, world.stores(old_keeper, OwnRecord::Decision));
        world.crash(old_keeper);
        world.lose(|_, _, kind| kind == AskVerdict);
        assert_eq!(world.served(bystander, &home.name).await.unwrap(), "0");

        // The next takeover meets the commit, and only then does the other key's keeper ask.
        world.crash(world.members(&home.name).await[0]);
        world.lose(|_, _, kind| kind == AskVerdict);
        world.restart(old_keeper);
        world.served(bystander, &home.name).await;
        world.heal();
        assert_eq!(world.both(bystander, &home, &other).await, ["0", "0"]);
    });
}

#[test]
fn a_primary_stays_locked_while_its_row_is_the_only_record_of_the_commit() {
    with_two_keys(13, async |world, home, other, bystander| {
        world.lose_verdicts_and_records(|key| key.is(OwnRecord::Decision));
        let steps = vec![put(&home.name, "1"), put(&other.name, "1")];
        world.transact(home.keeper(), steps).await.unwrap();
        assert_eq!(world.get(bystander, &home.name).await.unwrap().unwrap(), "1");
        assert!(is_stuck(world.put(bystander, &home.name, "2")).await);

        // The next keeper makes a decision of the row, which outlasts both the row and that keeper.
        world.crash(home.keeper());
        world.lose(|_, _, kind| matches!(kind, Resolve | AskVerdict));
        world.until(async || world.put(bystander, &home.name, "3").await).await;
        let successor = world.members(&home.name).await[0];
        world.restart(home.keeper());
        world.crash(successor);
        world.heal();
        assert_eq!(world.both(bystander, &home, &other).await, ["3", "1"]);
    });
}

#[test]
fn a_keeper_with_a_full_disk_takes_up_a_primary_and_serves_reads() {
    let lost_records: [fn(&RecordKey) -> bool; 2] =
        [RecordKey::is_users, |key| key.is(OwnRecord::Decision)];
    for (is_lost, value) in lost_records.into_iter().zip(["0", "1"]) {
        with_two_keys(15, async |world, home, other, bystander| {
            world.lose_verdicts_and_records(is_lost);
            let steps = vec![put(&home.name, "1"), put(&other.name, "1")];
            assert_eq!(is_stuck(world.transact(home.keeper(), steps)).await, value == "0");
            let set_room =
                |room| world.hosts().for_each(|host| *world.disk(host).faults.room.lock() = room);
            set_room(Some(Room::None));
            world.crash(home.keeper());
            world.heal();
            assert_eq!(world.served(bystander, &home.name).await.unwrap(), value);

            set_room(None);
            assert_eq!(world.both(bystander, &home, &other).await, [value; 2]);
        });
    }
}

#[test]
fn a_takeover_settles_a_write_in_doubt_in_the_last_of_the_space() {
    with_two_keys(16, async |world, key, _, bystander| {
        let lagging = key.members[2];
        world.lose(move |_, to, kind| to == lagging && kind == Accept);
        world.put(bystander, &key.name, "1").await.unwrap();
        world.hosts().for_each(|host| *world.disk(host).faults.room.lock() = Some(Room::None));
        world.crash(key.keeper());
        world.heal();
        assert_eq!(world.stale(lagging, &key.name).await.unwrap(), "0");
        assert_eq!(world.served(bystander, &key.name).await.unwrap(), "1");
    });
}

#[test]
fn a_transaction_that_meets_nobody_needs_no_decision() {
    with_two_keys(14, async |world, home, other, bystander| {
        world.lose_records(|key| key.is(OwnRecord::Decision), |_| false);
        let steps = vec![put(&home.name, "1"), put(&other.name, "1")];
        world.transact(bystander, steps).await.unwrap();
        assert!(!is_stuck(world.put(bystander, &home.name, "2")).await);
        assert_eq!(world.both(bystander, &home, &other).await, ["2", "1"]);
        assert!(!world.stores(home.keeper(), OwnRecord::Decision));
    });
}

#[test]
fn an_attempt_never_commits_in_a_later_epoch() {
    with_two_keys(7, async |world, home, other, bystander| {
        let keeper = home.keeper();
        world.delay_first(Lock, other.keeper(), Duration::from_secs(12));
        let mut transaction =
            pin!(world.transact(keeper, vec![add(&home.name, 1), add(&other.name, 1)]));
        assert!(is_stuck(&mut transaction).await);

        // Another keeper aborts the attempt, and takes a write. Then the first keeps the shard again.
        world.process(keeper).unwrap().pause();
        world.until(async || world.put(home.members[1], &home.name, "100").await).await;
        let successor = world.members(&home.name).await[0];
        world.lose(move |from, _, kind| from != keeper && kind == PreVote);
        world.crash(successor);
        world.process(keeper).unwrap().resume();
        assert_eq!(world.served(keeper, &home.name).await.unwrap(), "100");
        transaction.await.unwrap();
        assert_eq!(world.members(&home.name).await[0], keeper);
        assert_eq!(world.both(bystander, &home, &other).await, ["101", "1"]);
    });
}

#[test]
fn no_read_returns_the_value_under_an_intent() {
    with_two_keys(8, async |world, first, second, bystander| {
        world.commit_half_applied(&first, &second).await;
        let refusal = world.get(bystander, &second.name).await.unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::Unavailable && refusal.to_string().contains("locked"),
            "{refusal}"
        );
        assert!(is_stuck(world.transact(bystander, vec![get(&second.name)])).await);
        assert!(is_stuck(world.scan_with(bystander, Isolation::Current)).await);
        let mut watcher = Watcher::new(world, &second.name);
        let _ = watcher.poll(bystander).await;
        assert!(!watcher.values.contains(&(second.name.clone(), "0".to_owned())));

        world.lose(|_, _, kind| kind == Resolve);
        assert_eq!(world.get(bystander, &second.name).await.unwrap().unwrap(), "1");
    });
}

#[test]
fn a_cut_has_an_intent_exactly_if_it_has_the_commit() {
    with_two_keys(9, async |world, first, second, bystander| {
        world.create_index("_value").await;
        world.commit_half_applied(&first, &second).await;
        // This one has the first key, and waits for the second.
        assert!(
            is_stuck(
                world.transact(bystander, vec![put(&first.name, "2"), put(&second.name, "2")])
            )
            .await
        );

        let rows = world.scan_with(bystander, Isolation::Snapshot).await.unwrap();
        assert_eq!(values(&rows, [&first, &second]), ["1", "1"]);
        let page = world.page(bystander, &by("_value"), None).await.unwrap();
        assert_eq!(page.explain.0.plan, "index");
        assert_eq!(Vec::from_iter(page.rows.iter().map(|row| text(&row.value))), ["1", "1"]);
    });
}

#[test]
fn a_cut_of_a_few_shards_takes_in_the_homes_of_their_intents() {
    in_ring_of(40, 12, async |world, home, other, bystander| {
        world.commit_half_applied(&home, &other).await;
        let log = world.lose(|_, _, kind| matches!(kind, Resolve | AskVerdict));
        let found = world.transact(bystander, vec![get(&other.name), get("absent")]).await.unwrap();
        assert!(matches!(&found[0], Outcome::Found(Some(live)) if live.value == "1"), "{found:?}");
        assert!(log.count(Pin) <= 3);
    });
}

#[test]
fn a_decision_stays_until_the_last_intent_is_applied() {
    with_two_keys(10, async |world, first, second, bystander| {
        world.commit_half_applied(&first, &second).await;
        sleep(Duration::from_secs(30)).await;
        world.crash(first.keeper());
        world.crash(second.keeper());
        world.served(bystander, &first.name).await;
        sleep(Duration::from_secs(30)).await;
        world.lose(|_, _, kind| kind == Resolve);
        assert_eq!(world.both(bystander, &first, &second).await, ["1", "1"]);

        world.heal();
        world.restart(first.keeper());
        world.restart(second.keeper());
        world.until_no_transaction_is_left().await;
    });
}

#[test]
fn a_lock_outranks_a_write_in_doubt() {
    with_two_keys(11, async |world, key, other, bystander| {
        world.leave_in_doubt(key.keeper(), &key.name, "in doubt").await;
        world.transact(bystander, vec![get(&key.name), put(&other.name, "1")]).await.unwrap();

        world.crash(world.members(&key.name).await[0]);
        world.restart(key.keeper());
        assert_eq!(world.served(bystander, &key.name).await.unwrap(), "0");
    });
}
