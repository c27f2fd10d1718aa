//! Intents in a shard's slots, which outlast their transactions for a moment, and are copied by a split.

use std::time::Duration;

use kruh_messages::Request;
use kruh_proto::{OwnRecord, RecordKey};
use tokio::time::sleep;

use super::{
    get, position, prefix_absent, put,
    rules::{A_MOMENT, is_stuck, with_two_keys},
};
use crate::{
    client::{key, records, table},
    script::Kind::*,
    world::{Settings, simulate},
};

/// After this long a spent intent is deleted anyway.
const SPENT_LIFE: Duration = Duration::from_secs(1);

#[test]
fn a_spent_intent_is_deleted_before_its_rows_tombstone_is_purged() {
    let mut settings = Settings::default().never_replacing();
    settings.tuning.first_depth = 5;
    settings.tuning.purge_after = Duration::ZERO;
    simulate(1, 7, settings, async |world| {
        let [home, other] = world.two_keys_apart().await;
        let bystander = world.bystander(&[&home, &other]);
        world.until_tidy().await;
        // The decision stays, since the other keeper never hears of it.
        world.lose(|_, _, kind| matches!(kind, Resolve | AskVerdict));
        let began = world.now();
        let steps = vec![put(&home.name, "1"), put(&other.name, "1")];
        world.transact_once(home.keeper(), steps, "id").await.unwrap();
        world.write(bystander, &home.name, None, None).await.unwrap();
        let row = RecordKey::new(&table(), &key(&home.name));
        while world.disk(home.keeper()).stored_keys().contains(&row) {
            sleep(Duration::from_millis(5)).await;
        }
        assert!(world.now() < began + SPENT_LIFE, "the story needs another seed");

        world.crash(home.keeper());
        world.heal();
        assert_eq!(world.served(bystander, &home.name).await, None);
        assert_eq!(world.served(bystander, &other.name).await.unwrap(), "1");
    });
}

#[test]
fn a_spent_primary_does_not_void_a_later_table_lock() {
    with_two_keys(2, async |world, first, second, bystander| {
        let steps = vec![put(&first.name, "1"), put(&second.name, "1")];
        world.transact(bystander, steps).await.unwrap();
        sleep(A_MOMENT).await;
        world.lose(|_, _, kind| kind == AskVerdict || kind == Resolve);
        world.transact(bystander, vec![put(&second.name, "2"), prefix_absent("p")]).await.unwrap();

        world.crash(first.keeper());
        assert_eq!(world.served(bystander, &first.name).await.unwrap(), "1");
        assert!(is_stuck(world.put(bystander, &first.name, "2")).await);
    });
}

#[test]
fn a_takeover_keeps_only_the_last_intent_of_a_row() {
    with_two_keys(3, async |world, first, second, bystander| {
        let steps = vec![put(&first.name, "1"), put(&second.name, "1")];
        world.transact(bystander, steps).await.unwrap();
        sleep(A_MOMENT).await;
        // This intent is too large for the spent one's slot, and its shard hears no verdict.
        let large = "2".repeat(10_000);
        let members = first.members.clone();
        world.lose(move |_, to, kind| {
            kind == AskVerdict || (kind == Resolve && members.contains(&to))
        });
        let steps = vec![get(&second.name), put(&first.name, &large)];
        world.transact(bystander, steps).await.unwrap();

        world.crash(first.keeper());
        let mut read = Box::pin(world.served(bystander, &first.name));
        assert!(tokio::time::timeout(20 * A_MOMENT, &mut read).await.is_err());
        world.heal();
        assert_eq!(read.await.unwrap(), large);
    });
}

/// A key whose position has exactly this many leading bits in common with that of `name`.
fn neighbour(name: &str, common_bits: u32) -> String {
    let mut names = (0..).map(|number| format!("n{number}"));
    names.find(|new| (position(new) ^ position(name)).leading_zeros() == common_bits).unwrap()
}

#[test]
fn a_written_row_stays_locked_while_its_slot_is_needed_for_another() {
    with_two_keys(4, async |world, first, written, bystander| {
        let read = neighbour(&written.name, 8);
        world.lose(|_, _, kind| matches!(kind, Resolve | AskVerdict));
        let steps = vec![put(&first.name, "1"), put(&written.name, "1"), get(&read)];
        world.transact(bystander, steps).await.unwrap();
        // The row is chosen, and the slot's delete reaches only the keeper's disk.
        world.lose_records(|key| key.is(OwnRecord::Intent), |_: &Request| false);
        assert_eq!(world.served(written.keeper(), &written.name).await.unwrap(), "1");

        world.crash(written.keeper());
        world.lose(|_, _, kind| matches!(kind, Resolve | AskVerdict));
        assert_eq!(world.served(bystander, &written.name).await.unwrap(), "1");
        let mut delete = Box::pin(world.write(bystander, &written.name, None, None));
        assert!(is_stuck(&mut delete).await);
        world.heal();
        delete.await.unwrap();
    });
}

#[test]
fn intents_that_share_a_slot_follow_their_rows_into_both_halves_of_a_shard() {
    let mut settings = Settings { timeout: Duration::from_secs(25), ..Settings::default() };
    settings.tuning.shard_bytes = 2000;
    simulate(9, 7, settings.never_replacing(), async |world| {
        let [first, second] = world.two_keys_apart().await;
        let shard_of = async |name: &str| {
            let row = RecordKey::new(&table(), &key(name)).position();
            let shards = world.pointers().await.into_iter().map(|pointer| pointer.shard.id.prefix);
            shards.filter(|shard| shard.contains(row)).max_by_key(|shard| shard.depth())
        };
        let whole = shard_of(&second.name).await.unwrap();
        let third = neighbour(&second.name, whole.depth().into());
        world.lose(|_, _, kind| matches!(kind, Resolve | AskVerdict));
        let steps = vec![put(&first.name, "1"), put(&second.name, "1"), put(&third, "1")];
        world.transact(first.keeper(), steps).await.unwrap();

        let mut filling = records(2000);
        filling.retain(|(name, _)| (position(name) ^ position(&second.name)).leading_zeros() >= 3);
        world.load(0, &filling).await;
        let is_split = async || shard_of(&second.name).await.filter(|&shard| shard != whole);
        world.until(async || is_split().await.ok_or("no such split yet")).await;
        world.heal();
        assert_eq!(world.both(0, &first, &second).await, ["1", "1"]);
        assert_eq!(world.served(0, &third).await.unwrap(), "1");
        world.until_no_transaction_is_left().await;
    });
}
