//! One story for each rule in the last table of `docs/internals/replication.md`. Each fails if its rule is
//! taken out of the code.

use std::time::Duration;

use kruh_messages::{
    List, Rank, Record, Refusal, Request, Response, Shard, TermId, replication,
    replication::{GetDigest, Proposal, Propose},
};
use kruh_proto::{Condition, Content, ErrorKind, RecordKey, Version};
use tokio::time::sleep;

use crate::{
    client::{key, records, table},
    network::Fate,
    script::Kind::{self, *},
    world::{Settings, World, simulate},
};

/// Longer than any retry or chore waits.
const A_WHILE: Duration = Duration::from_secs(15);

fn one_shard() -> Settings {
    Settings::default().one_shard().never_replacing()
}

fn is(value: &str) -> Option<String> {
    Some(value.to_owned())
}

fn is_transfer(kind: Kind) -> bool {
    matches!(kind, Open | Stage | Install)
}

impl World {
    async fn shard(&self) -> Shard {
        self.until(async || self.pointers().await.pop().ok_or("no keeper")).await.shard
    }

    async fn held(&self, host: usize) -> Vec<Shard> {
        self.census(host).await.remove(0).holds.into_iter().map(|held| held.shard).collect()
    }

    /// Leaves "first" and then "second" in doubt, each on one disk. Returns those two hosts, which
    /// are down, and the third.
    async fn strand_two_writes(&self) -> [usize; 3] {
        self.put(0, "k", "before").await.unwrap();
        let [first, ..] = self.three_members("k").await;
        self.leave_in_doubt(first, "k", "first").await;
        let second = self.members("k").await[0];
        self.leave_in_doubt(second, "k", "second").await;
        [first, second, 3 - first - second]
    }

    /// Adds nodes until one takes the only replica over, and returns it.
    async fn displace(&self) -> usize {
        let holder = self.members("k").await[0];
        loop {
            self.join();
            self.settle().await;
            let members = self.members("k").await;
            if members != [holder] {
                return members[0];
            }
        }
    }
}

#[test]
fn a_takeover_has_a_disputed_record_accepted_again() {
    simulate(1, 3, one_shard(), async |world| {
        let [first, second, third] = world.strand_two_writes().await;
        world.restart(first);
        assert_eq!(world.served(third, "k").await, is("first"));
        // The other has the later version.
        world.crash(first);
        world.restart(second);
        assert_eq!(world.served(third, "k").await, is("first"));
    });
}

#[test]
fn digests_tell_apart_the_epochs_in_which_one_write_was_accepted() {
    simulate(2, 3, one_shard(), async |world| {
        let [first, second, third] = world.strand_two_writes().await;
        // The third takes over, and accepts "first" again, but alone.
        let log =
            world.lose(move |from, _, kind| (from, kind) == (first, PreVote) || kind == Accept);
        world.restart(first);
        world.until_sent(&log, |_, _, kind| kind == Accept).await;
        world
            .until(async || world.stale(third, "k").await.filter(|v| v == "first").ok_or("not yet"))
            .await;
        world.crash(third);
        world.heal();
        // Now both have that write, and only its rank differs.
        world.restart(third);
        assert_eq!(world.served(first, "k").await, is("first"));
        world.crash(third);
        world.restart(second);
        assert_eq!(world.served(first, "k").await, is("first"));
    });
}

#[test]
fn each_read_is_confirmed_afresh() {
    simulate(3, 3, one_shard(), async |world| {
        world.put(0, "k", "old").await.unwrap();
        let [keeper, other, _] = world.three_members("k").await;
        world.process(keeper).unwrap().pause();
        world.partition(&[keeper]);
        world.until(async || world.put(other, "k", "new").await).await;

        // The keeper wakes up believing that it still leads and that its peers are up.
        world.process(keeper).unwrap().resume();
        let refute = world.write(keeper, "k", None, Some(Condition::Absent));
        let (read, scan, refuted) =
            tokio::join!(biased; world.get(keeper, "k"), world.scan(keeper), refute);
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(scan.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(refuted.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(world.stale(keeper, "k").await, is("old"));
    });
}

#[test]
fn a_keeper_that_restarts_needs_a_new_round() {
    simulate(4, 3, one_shard(), async |world| {
        world.put(0, "k", "one").await.unwrap();
        let before = world.put(0, "k", "two").await.unwrap();
        let [keeper, ..] = world.three_members("k").await;
        world.lose(move |from, _, kind| from != keeper && kind == PreVote);
        world.crash(keeper);
        world.restart(keeper);
        assert_eq!(world.served(keeper, "k").await, is("two"));
        assert!(world.put(keeper, "k", "three").await.unwrap() > before);
        assert_eq!(world.served(keeper, "k").await, is("three"));
    });
}

#[test]
fn only_a_node_with_a_replica_of_that_generation_confirms() {
    simulate(5, 4, Settings::default().one_shard(), async |world| {
        world.put(0, "k", "old").await.unwrap();
        let ([keeper, other, _], old) = (world.three_members("k").await, world.shard().await);
        let members = world.members("k").await;
        let outsider = (0..4).find(|host| !members.contains(host)).unwrap();
        let confirm = replication::Confirm(List(vec![TermId { shard: old.id, round: 1 }]));
        let Response::Confirm(List(refusals)) = world.deliver(outsider, confirm).await else {
            panic!()
        };
        assert!(matches!(refusals[..], [Some(Refusal::Mark(_))]), "{refusals:?}");

        world.process(keeper).unwrap().pause();
        let is_replaced =
            async || (world.held(other).await[0].id > old.id).then_some(()).ok_or("not moved");
        let log =
            world.lose(move |from, to, kind| to == keeper || (from == keeper && kind != Confirm));
        world.until(is_replaced).await;
        world.until(async || world.put(other, "k", "new").await).await;
        world.process(keeper).unwrap().resume();
        assert_ne!(world.get(keeper, "k").await, Ok(is("old")));
        world.until_sent(&log, |from, _, kind| (from, kind) == (keeper, Confirm)).await;
    });
}

#[test]
fn a_majority_includes_the_keeper() {
    simulate(6, 3, one_shard(), async |world| {
        world.put(0, "k", "old").await.unwrap();
        let [keeper, ..] = world.three_members("k").await;
        *world.disk(keeper).faults.delay.lock() = Duration::from_secs(1);
        world.put(keeper, "k", "new").await.unwrap();
        assert_eq!(world.get(keeper, "k").await, Ok(is("new")));
    });
}

#[test]
fn a_keeper_that_has_promised_a_rival_steps_down() {
    simulate(7, 3, one_shard(), async |world| {
        world.put(0, "k", "chosen").await.unwrap();
        let ([keeper, ..], shard) = (world.three_members("k").await, world.shard().await);
        world.lose(move |from, to, kind| {
            (from, kind) == (keeper, PreVote) || (to, kind) == (keeper, Promise)
        });
        // A rival's write reaches this node alone, so the others would still confirm it.
        let rank = Rank { accepted: shard.epoch(9), version: Version::new(shard.epoch(9), 1) };
        let record = Record { rank, content: Content::Value("unchosen".into()), expires_ms: None };
        let records = vec![(RecordKey::new(&table(), &key("k")), record)];
        let proposal = Proposal {
            term: TermId { shard: shard.id, round: 9 },
            purges: 0,
            is_needed: false,
            is_for_takeover: false,
            records,
        };
        let accept = Propose(List(vec![proposal.into()]));
        assert_eq!(world.deliver(keeper, accept).await, Response::Propose(List(vec![None])));
        assert_eq!(world.served(keeper, "k").await, is("chosen"));
    });
}

#[test]
fn a_late_copy_of_a_value_is_refused_once_its_tombstone_is_purged() {
    simulate(8, 3, one_shard(), async |world| {
        let [keeper, _, slow] = world.three_members("k").await;
        let (mut delays, sent) = (std::iter::once(Fate::Late(2 * A_WHILE)), world.now());
        world.script(move |_, to, kind| {
            ((to, kind) == (slow, Accept))
                .then(|| delays.next())
                .flatten()
                .unwrap_or(Fate::Delivered)
        });
        world.put(keeper, "k", "v").await.unwrap();
        world.write(keeper, "k", None, None).await.unwrap();
        world.until_tidy().await;
        assert!(
            world.now() < sent + 2 * A_WHILE,
            "the tombstone is purged before the value arrives"
        );
        sleep(2 * A_WHILE).await;
        world.crash(keeper);
        assert_eq!(world.served(slow, "k").await, None);
    });
}

#[test]
fn a_tombstone_stays_until_every_member_has_it() {
    simulate(9, 3, one_shard(), async |world| {
        world.put(0, "k", "v").await.unwrap();
        world.until_tidy().await;
        let [keeper, _, lagging] = world.three_members("k").await;
        world.lose(move |from, to, kind| {
            (to == lagging && matches!(kind, Accept | Promise | Digest))
                || (from != keeper && kind == PreVote)
        });
        world.write(keeper, "k", None, None).await.unwrap();

        world.crash(keeper);
        world.restart(keeper);
        assert_eq!(world.served(keeper, "k").await, None);
        sleep(A_WHILE).await;
        assert_eq!(world.stale(lagging, "k").await, is("v"));
        world.crash(keeper);
        world.heal();
        assert_eq!(world.served(lagging, "k").await, None);
    });
}

#[test]
fn the_tombstone_of_a_repair_never_outranks_a_put() {
    simulate(10, 3, one_shard(), async |world| {
        let [stray, other, _] = world.three_members("k").await;
        world.leave_in_doubt(stray, "k", "in doubt").await;
        assert_eq!(world.served(other, "k").await, None);
        // The put comes after the repair has looked at its own records, and misses the stray.
        let log = world.script(move |_, to, kind| match kind {
            Compare if to == stray => Fate::Late(Duration::from_secs(1)),
            Accept if to == stray => Fate::Late(Duration::from_secs(5)),
            _ => Fate::Delivered,
        });
        world.restart(stray);
        world.until_sent(&log, |_, to, kind| (to, kind) == (stray, Compare)).await;
        world.put(other, "k", "acknowledged").await.unwrap();
        sleep(A_WHILE).await;
        assert!(log.requests(|_, to, kind| (to, kind) == (stray, Accept)).len() >= 2, "no repair");
        assert_eq!(world.served(other, "k").await, is("acknowledged"));
    });
}

#[test]
fn a_keeper_with_a_plan_neither_repairs_nor_purges() {
    let mut settings = one_shard();
    settings.tuning.shard_bytes = 1000;
    simulate(11, 3, settings, async |world| {
        let ([keeper, _, lagging], old) = (world.three_members("k").await, world.shard().await);
        world.put(keeper, "gone", "v").await.unwrap();
        world.write(keeper, "gone", None, None).await.unwrap();
        // The split is chosen, and every install fails: the keeper's own too, by its crash.
        let log =
            world.lose(move |_, to, kind| is_transfer(kind) || (to, kind) == (lagging, Accept));
        world.load(keeper, &records(20)).await;
        while log.count(Open) == 0 {
            sleep(Duration::from_millis(1)).await;
        }
        world.crash(keeper);

        // Whoever finishes it now has a member to repair, and a tombstone to purge.
        let log = world.lose(|_, _, kind| is_transfer(kind));
        world.restart(keeper);
        world.until_sent(&log, |_, _, kind| kind == Open).await;
        sleep(A_WHILE).await;
        let is_of_old = |request: &Request| match request {
            Request::GetDigest(GetDigest(term))
            | Request::Purge(replication::Purge { term, .. }) => term.shard == old.id,
            _ => false,
        };
        assert!(!log.requests(|_, _, kind| matches!(kind, Digest | Purge)).iter().any(is_of_old));
        world.heal();
        world.settle().await;
        assert_eq!(world.scan(lagging).await.unwrap(), records(20));
    });
}

/// The shard splits while one member lacks a write, and then only that member is sent the halves.
async fn split_with_a_stale_member(world: &World, lost_step: Option<Kind>) -> [usize; 3] {
    world.put(0, "k", "old").await.unwrap();
    world.until_tidy().await;
    let [keeper, other, stale] = world.three_members("k").await;
    let log = world.lose(move |_, to, kind| match to == stale {
        true => kind == Accept || Some(kind) == lost_step,
        false => is_transfer(kind),
    });
    world.put(keeper, "k", "new").await.unwrap();
    world.load(keeper, &records(20)).await;
    world.until_sent(&log, |_, to, kind| (to, kind) == (stale, Install)).await;
    sleep(Duration::from_millis(100)).await;
    [keeper, other, stale]
}

#[test]
fn a_staged_copy_is_apart_from_the_replica_that_votes() {
    let mut settings = one_shard();
    settings.tuning.shard_bytes = 1000;
    simulate(12, 3, settings, async |world| {
        let [_, _, stale] = split_with_a_stale_member(world, Some(Install)).await;
        world.crash(stale);
        world.restart(stale);
        assert_eq!(world.stale(stale, "k").await, is("old"));
        assert_eq!((world.held(stale).await.len(), world.disk(stale).stored_records()), (1, 1));
    });
}

#[test]
fn a_split_is_installed_from_the_keepers_records() {
    let mut settings = one_shard();
    settings.tuning.shard_bytes = 1000;
    simulate(13, 3, settings, async |world| {
        let [keeper, other, stale] = split_with_a_stale_member(world, None).await;
        assert_eq!(world.held(stale).await.len(), 2);
        // The member that was stale installs the last one.
        world.crash(keeper);
        world.heal();
        assert_eq!(world.served(other, "k").await, is("new"));
    });
}

#[test]
fn an_install_replaces_the_older_replica() {
    simulate(14, 4, Settings::default().one_shard(), async |world| {
        world.put(0, "k", "v").await.unwrap();
        world.until_tidy().await;
        let ([keeper, _, away], old) = (world.three_members("k").await, world.shard().await);
        world.crash(away);
        world.settle().await;
        world.write(keeper, "k", None, None).await.unwrap();
        world.until_tidy().await;

        // The node must not learn that it was replaced before it is a member again.
        world.lose(move |from, _, kind| from == away && matches!(kind, Pointer | PreVote));
        assert_eq!(world.disk(away).stored_records(), 1);
        world.restart(away);
        world.until(async || world.status(away).await.ok_or("it is starting")).await;
        let is_installed = async || {
            let held = world.held(away).await;
            (held.first().expect("it has kept its replica").id > old.id)
                .then_some(())
                .ok_or("not yet")
        };
        world.until(is_installed).await;
        assert_eq!(world.stale(away, "k").await, None);
    });
}

#[test]
fn a_mark_outlives_its_replica() {
    simulate(15, 1, Settings { replicas: 1, ..one_shard() }, async |world| {
        world.put(0, "k", "old").await.unwrap();
        let log = world.lose(|_, _, _| false);
        let former = world.displace().await;
        let install = log.requests(|_, to, kind| to == former && is_transfer(kind));
        world.displace().await;
        world.put(0, "k", "new").await.unwrap();
        world.crash(former);
        world.restart(former);
        world.settle().await;

        assert!(install.len() >= 3);
        for request in install {
            world.deliver(former, request).await;
        }
        assert_eq!(world.held(former).await, []);
    });
}

#[test]
fn installed_members_install_their_fellows() {
    let mut settings = one_shard();
    settings.tuning.shard_bytes = 1000;
    simulate(16, 3, settings, async |world| {
        // Without the keeper, one member is left in each generation.
        let [keeper, other, _] = split_with_a_stale_member(world, None).await;
        world.crash(keeper);
        world.heal();
        assert_eq!(world.until(async || world.scan(other).await).await.len(), 21);
    });
}

#[test]
fn a_late_notice_deletes_no_newer_replica() {
    simulate(17, 1, Settings { replicas: 1, ..one_shard() }, async |world| {
        world.put(0, "k", "v").await.unwrap();
        let visitor = world.displace().await;
        let notice = replication::Retire(world.shard().await.id);
        world.leave(visitor).await;
        assert_eq!(world.members("k").await, [0]);
        assert_eq!(world.deliver(0, notice).await, Response::Retire(()));
        assert_eq!(world.get(0, "k").await, Ok(is("v")));
    });
}
