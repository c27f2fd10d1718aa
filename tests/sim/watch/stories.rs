use std::time::Duration;

use futures::future::join;
use kruh_proto::{
    ErrorKind, Prefix, Version,
    client::{Answer, Operation},
    watch::{Cursor, Poll},
};
use tokio::time::{sleep, timeout};

use super::Watcher;
use crate::{
    client::records,
    script::Kind,
    world::{Settings, World, simulate},
};

/// How long after a write at `host` a waiting watcher there has it.
async fn delay(world: &World, watcher: &mut Watcher<'_>, host: usize, name: &str) -> Duration {
    let write = async {
        sleep(Duration::from_millis(100)).await;
        world.put(host, name, "v").await.unwrap();
        world.now()
    };
    let hear = async {
        while !watcher.poll(host).await.unwrap().iter().any(|changed| changed == name) {}
        world.now()
    };
    let (written, heard) = timeout(Duration::from_secs(60), join(write, hear)).await.unwrap();
    heard.saturating_sub(written)
}

#[test]
fn a_change_comes_at_once_and_within_a_round_if_its_ring_is_lost() {
    simulate(1, 5, Settings::default(), async |world| {
        let mut watcher = Watcher::new(world, "a/");
        watcher.until_current().await;
        for n in 0..20 {
            let delay = delay(world, &mut watcher, 0, &format!("a/{n}")).await;
            assert!(delay < Duration::from_millis(50), "{delay:?}");
        }
        let log = world.lose(|_, _, kind| kind == Kind::Notify);
        for n in 20..30 {
            let delay = delay(world, &mut watcher, 0, &format!("a/{n}")).await;
            assert!(delay < Duration::from_millis(3100), "{delay:?}");
        }
        assert!(log.count(Kind::Notify) > 0);
    });
}

#[test]
fn writes_to_other_keys_ring_no_watcher() {
    simulate(2, 4, Settings::default(), async |world| {
        let mut watcher = Watcher::new(world, "key1");
        watcher.until_current().await;
        let log = world.lose(|_, _, _| false);
        world.load(1, &records(200)).await;
        assert_eq!((watcher.poll(0).await, log.count(Kind::Notify)), (Ok(vec![]), 0));
    });
}

#[test]
fn takeovers_moves_and_splits_repeat_nothing_and_lose_no_delete() {
    let mut settings = Settings::default().one_shard();
    settings.tuning.shard_bytes = 4000;
    simulate(3, 3, settings, async |world| {
        let (records, mut watcher) = (records(400), Watcher::new(world, ""));
        world.load(0, &records[..20]).await;
        watcher.until_current().await;
        assert_eq!((watcher.changes, world.pointers().await.len()), (20, 1));

        world.write(0, "key00003", None, None).await.unwrap();
        world.load(0, &records[20..]).await;
        (0..3).for_each(|_| _ = world.join());
        world.settle().await;
        world.leave(0).await;
        world.crash(1);
        world.settle().await;
        // The tombstone is gone, so only the watcher's memory can tell of the delete.
        world.until_tidy().await;
        watcher.until_current().await;
        assert!(world.pointers().await.len() > 1);
        assert_eq!(watcher.changes, 20 + 1 + 380);
    });
}

#[test]
fn a_watcher_that_falls_behind_the_journal_catches_up() {
    simulate(4, 3, Settings::default().one_shard(), async |world| {
        let mut watcher = Watcher::new(world, "key");
        world.put(0, "key, soon gone", "v").await.unwrap();
        watcher.until_current().await;
        world.write(0, "key, soon gone", None, None).await.unwrap();
        // More keys than the change feed holds, and more bytes than one answer.
        let large = records(6000).into_iter().map(|(name, value)| (name, value.repeat(100)));
        world.load(0, &large.collect::<Vec<_>>()).await;
        watcher.until_current().await;
        assert_eq!(watcher.changes, 6002);
    });
}

#[test]
fn a_write_that_is_never_chosen_is_never_reported() {
    simulate(5, 3, Settings::default().never_replacing(), async |world| {
        world.put(0, "k", "chosen").await.unwrap();
        let [keeper, other, _] = world.three_members("k").await;
        let mut watcher = Watcher::new(world, "k");
        watcher.until_current().await;
        let poll = async {
            sleep(Duration::from_millis(20)).await;
            while watcher.poll(keeper).await.is_ok() {}
        };
        timeout(Duration::from_secs(60), join(world.leave_in_doubt(keeper, "k", "in doubt"), poll))
            .await
            .unwrap();
        assert_eq!(world.served(other, "k").await.unwrap(), "chosen");
        watcher.until_current().await;
        assert_eq!(watcher.changes, 1);
    });
}

#[test]
fn a_shard_without_a_majority_is_an_error_and_not_silence() {
    simulate(6, 3, Settings::default().never_replacing(), async |world| {
        let mut watcher = Watcher::new(world, "");
        watcher.until_current().await;
        [1, 2].into_iter().for_each(|host| world.crash(host));
        sleep(Duration::from_secs(3)).await;
        assert!(watcher.poll(0).await.unwrap_err().to_string().contains("no majority"));
    });
}

#[test]
fn news_whose_answer_was_lost_comes_again_at_once() {
    simulate(7, 3, Settings::default(), async |world| {
        let mut watcher = Watcher::new(world, "");
        watcher.until_current().await;
        world.put(0, "k", "v").await.unwrap();
        world.ask(0, Operation::Watch(watcher.follower.poll())).await.unwrap();
        let lost = world.now();
        assert_eq!(watcher.poll(0).await.unwrap(), ["k"]);
        assert!(world.now() - lost < Duration::from_millis(50));
    });
}

#[test]
fn a_poll_with_very_many_cursors_is_answered_in_part_or_refused() {
    simulate(8, 1, Settings::default().one_shard(), async |world| {
        let mut watcher = Watcher::new(world, "");
        watcher.until_current().await;
        let old = watcher.follower.poll();
        world.load(0, &records(3000)).await;
        let cut = |depth| {
            let piece = |part| Cursor { part, is_behind: true, ..old.cursors[0] };
            Operation::Watch(Poll {
                cursors: Prefix::RING.pieces(depth).map(piece).collect(),
                ..old.clone()
            })
        };
        let Ok(Answer::News(news)) = world.ask(0, cut(16)).await else { panic!() };
        let served = news.updates.iter().filter(|update| !update.next.is_behind).count();
        assert!(news.updates.len() == 1024 && (1..100).contains(&served), "{served}");
        assert_eq!(world.ask(0, cut(17)).await.unwrap_err().kind(), ErrorKind::Invalid);
    });
}

#[test]
fn after_a_recovery_a_watcher_has_what_survived() {
    simulate(9, 3, Settings::default().never_replacing(), async |world| {
        world.load(0, &records(3)).await;
        world.until_tidy().await;
        let mut watcher = Watcher::new(world, "");
        world.crash(0);
        world.until(async || world.put(1, "key00000", "lost").await).await;
        world.until(async || world.put(1, "new", "lost").await).await;
        watcher.until_current().await;
        world.until(async || world.write(1, "key00001", None, None).await).await;
        watcher.until_current().await;

        [1, 2].into_iter().for_each(|host| world.crash(host));
        world.restart(0);
        world.recover_all(0).await;
        // Versions go back, so it must not hold those that it has seen against the new ones.
        watcher.seen.values_mut().for_each(|seen| seen.0 = Version::ZERO);
        watcher.until_current().await;
        assert_eq!(world.scan(0).await.unwrap(), records(3));
    });
}
