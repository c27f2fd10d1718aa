//! What a transaction in trouble may cost the keys around it.

use std::{pin::pin, time::Duration};

use kruh_node::platform::Room;
use kruh_proto::{ErrorKind, txn::Action};
use tokio::time::{sleep, timeout};

use super::{
    add, get, put,
    rules::{is_stuck, with_two_keys},
    step,
};
use crate::{
    script::Kind::*,
    world::{Settings, simulate},
};

#[test]
fn a_transaction_waits_for_a_lost_shard_without_its_locks() {
    with_two_keys(1, async |world, healthy, lost, bystander| {
        lost.members.iter().for_each(|&member| world.process(member).unwrap().pause());
        let steps = vec![put(&healthy.name, "1"), put(&lost.name, "1")];
        let mut transaction = pin!(world.transact(bystander, steps));
        assert!(timeout(Duration::from_secs(8), &mut transaction).await.is_err());
        assert!(!is_stuck(world.put(bystander, &healthy.name, "2")).await);
        let refusal = transaction.await.unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::Unavailable && refusal.to_string().contains("shard"),
            "{refusal}"
        );
        assert_eq!(world.get(bystander, &healthy.name).await.unwrap().unwrap(), "2");
    });
}

#[test]
fn an_intent_whose_home_is_lost_holds_up_only_its_own_key() {
    with_two_keys(2, async |world, home, stuck, bystander| {
        let shard = world.locate(bystander, &stuck.name).await.shard;
        let mut neighbours = Vec::new();
        for name in (0..).map(|number| format!("n{number}")) {
            if world.locate(bystander, &name).await.shard == shard {
                neighbours.push(get(&name));
            }
            if neighbours.len() == 2 {
                break;
            }
        }
        world.commit_half_applied(&home, &stuck).await;
        home.members.iter().for_each(|&member| world.crash(member));
        world.heal();
        assert!(is_stuck(world.get(bystander, &stuck.name)).await);
        world.transact(bystander, neighbours).await.unwrap();
    });
}

#[test]
fn nearly_full_disks_refuse_a_transaction_and_take_a_delete() {
    simulate(3, 3, Settings::default(), async |world| {
        world.put(0, "a", "1").await.unwrap();
        world.hosts().for_each(|host| *world.disk(host).faults.room.lock() = Some(Room::Little));
        world.until(async || world.put(0, "b", "1").await.err().ok_or("a put went through")).await;
        let deletes = vec![step("a", Action::Delete), step("b", Action::Delete)];
        let refusal = world
            .until(async || {
                let refusal = world.transact(0, deletes.clone()).await.unwrap_err();
                if refusal.to_string().contains("nearly full") { Ok(refusal) } else { Err(refusal) }
            })
            .await;
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        world.write(0, "a", None, None).await.unwrap();
    });
}

#[test]
fn the_receipts_of_one_key_split_no_shard() {
    let mut settings = Settings::default().one_shard();
    settings.tuning.shard_bytes = 5000;
    simulate(4, 3, settings, async |world| {
        let log = world.lose(|_, _, _| false);
        for number in 0..200 {
            world.transact_once(0, vec![add("n", 1)], &number.to_string()).await.unwrap();
        }
        sleep(Duration::from_secs(30)).await;
        assert_eq!((world.pointers().await.len(), log.count(Install)), (1, 0));
    });
}
