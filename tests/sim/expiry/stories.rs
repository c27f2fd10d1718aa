use std::time::Duration;

use futures::future::join;
use kruh_proto::{
    Condition, ErrorKind, Expiry,
    client::Operation,
    txn::{Action, Outcome, Step},
};
use tokio::time::sleep;

use super::DAY_MS;
use crate::{
    client::{key, records, table},
    watch::Watcher,
    world::{Settings, simulate},
};

const TTL: Duration = Duration::from_secs(10);
/// For the messages of a write.
const SLACK: Duration = Duration::from_millis(100);

#[test]
fn a_key_goes_on_time_from_reads_scans_indexes_and_watches() {
    simulate(1, 4, Settings::default().small_leaves(), async |world| {
        world.create_index("_value").await;
        let mut watcher = Watcher::new(world, "");
        for name in ["renewed", "for good", "brief"] {
            world.put_for(0, name, "1", TTL).await.unwrap();
        }
        let expiry = world.now() + TTL;
        world.put_for(1, "renewed", "1", 10 * TTL).await.unwrap();
        world.put(1, "for good", "1").await.unwrap();
        watcher.until_current().await;
        sleep(expiry - SLACK - world.now()).await;
        assert_eq!(world.scan(2).await.unwrap().len(), 3);

        sleep(2 * SLACK).await;
        for host in world.hosts() {
            assert_eq!(world.get(host, "brief").await, Ok(None));
            assert_eq!(world.stale(host, "brief").await, None);
            assert_eq!(world.scan(host).await.unwrap().len(), 2);
        }
        // For each row that is left: its entry, and the row. No reader has reported the
        // stale entry, and yet it is gone.
        sleep(Duration::from_secs(2)).await;
        assert_eq!(world.by_index(3).await, (vec!["1".to_owned(); 2], 4));
        watcher.until_current().await;
        assert_eq!(watcher.changes, 4);
        world.write(0, "brief", Some("2"), Some(Condition::Absent)).await.unwrap();
    });
}

#[test]
fn a_key_that_fast_clocks_have_expired_stays_gone_under_slow_ones() {
    simulate(2, 3, Settings::default().never_replacing(), async |world| {
        world.put_for(0, "k", "v", 100 * TTL).await.unwrap();
        let [keeper, other, behind] = world.three_members("k").await;
        world.until(async || world.stale(behind, "k").await.ok_or("it has no copy")).await;
        world.crash(behind);
        world.set_all_clocks_wrong(DAY_MS);
        sleep(Duration::from_secs(2)).await;
        assert_eq!(world.get(other, "k").await, Ok(None));
        world.crash(keeper);
        world.restart(behind);
        world.set_all_clocks_wrong(-DAY_MS);
        assert_eq!(world.served(behind, "k").await, None);
    });
}

#[test]
fn what_expires_while_all_nodes_are_down_is_never_served() {
    simulate(3, 3, Settings::default(), async |world| {
        world.put_for(0, "k", "v", TTL).await.unwrap();
        world.put_for(0, "later", "v", 10 * TTL).await.unwrap();
        world.hosts().for_each(|host| world.crash(host));
        sleep(TTL).await;
        world.restart(0);
        assert_eq!(world.stale(0, "k").await, None);
        [1, 2].into_iter().for_each(|host| world.restart(host));
        assert_eq!(world.served(1, "k").await, None);
        assert_eq!(world.served(1, "later").await.unwrap(), "v");
    });
}

#[test]
fn more_keys_than_a_keeper_holds_in_mind_expire_after_their_shard_has_moved() {
    simulate(4, 3, Settings::default().one_shard(), async |world| {
        let first_ms = world.unix_ms() + 60_000;
        for (batch, late_ms) in records(9000).chunks(3000).zip([2000, 0, 1000]) {
            let expiry = Some(Expiry::AtMs(first_ms + late_ms));
            let records = batch.iter().map(|(name, _)| (key(name), "v".into(), expiry)).collect();
            world.ask(0, Operation::PutMany { table: table(), records }).await.unwrap();
        }
        let newcomer = world.join();
        world.settle().await;
        world.leave(world.members("k").await.into_iter().find(|&it| it != newcomer).unwrap()).await;
        for (at_ms, left) in [
            (first_ms - 500, 9000),
            (first_ms + 500, 6000),
            (first_ms + 1500, 3000),
            (first_ms + 2500, 0),
        ] {
            sleep(Duration::from_millis(at_ms - world.unix_ms())).await;
            assert_eq!(world.scan(newcomer).await.unwrap().len(), left);
        }
        world.until_tidy().await;
    });
}

#[test]
fn expire_changes_the_life_of_a_key_and_never_its_value() {
    simulate(6, 3, Settings::default(), async |world| {
        let expire = async |name, ttl: Option<Duration>, condition| {
            let expiry = ttl.map(|ttl| Expiry::after(ttl).unwrap());
            let step =
                Step { table: table(), key: key(name), condition, action: Action::Expire(expiry) };
            world.transact(1, vec![step]).await
        };
        world.put(0, "brief", "1").await.unwrap();
        world.put_for(0, "for good", "2", TTL).await.unwrap();
        assert_eq!(expire("absent", Some(TTL), None).await, Ok(vec![Outcome::Found(None)]));
        let refusal = expire("brief", Some(SLACK), Some(Condition::Absent)).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConditionFailed);
        expire("for good", None, None).await.unwrap();

        // A put that races with it is never undone.
        for number in 0..50 {
            let value = number.to_string();
            let (expired, put) =
                join(expire("brief", Some(TTL), None), world.put(2, "brief", &value)).await;
            assert!(expired.is_ok() && put.is_ok());
            assert_eq!(world.get(0, "brief").await.unwrap().unwrap(), value);
        }
        expire("brief", Some(TTL), None).await.unwrap();
        sleep(TTL - SLACK).await;
        assert_eq!(world.scan(2).await.unwrap().len(), 2);
        sleep(2 * SLACK).await;
        assert_eq!(world.scan(2).await.unwrap(), [("for good".to_owned(), "2".to_owned())]);
    });
}
