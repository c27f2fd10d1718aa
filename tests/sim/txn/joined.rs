//! Gets and puts that a client has joined: what a keeper serves, and what it leaves to be sent alone.

use std::pin::pin;

use kruh_messages::{ShardId, TermId, replication};
use kruh_proto::{
    ErrorKind, Live, Version,
    client::{Answer, Operation},
    limits,
};

use super::rules::{is_stuck, with_two_keys};
use crate::{
    client::{key, records, table, text},
    script::Kind::*,
    world::{Settings, World, simulate},
};

impl World {
    async fn get_joined(&self, host: usize, names: &[&str]) -> Vec<Option<Option<Live>>> {
        let keys = names.iter().map(|name| key(name)).collect();
        match self.ask(host, Operation::JoinedGets { table: table(), keys }).await.unwrap() {
            Answer::Values(values) => values,
            other => panic!("{other:?}"),
        }
    }

    /// Gives each key its own name as its value.
    async fn put_joined(
        &self,
        host: usize,
        names: &[&str],
    ) -> Vec<Option<Result<Version, ErrorKind>>> {
        let records = names.iter().map(|&name| (key(name), name.to_owned().into(), None)).collect();
        match self.ask(host, Operation::JoinedPuts { table: table(), records }).await.unwrap() {
            Answer::Versions(versions) => versions
                .into_iter()
                .map(|version| Some(version?.map_err(|error| error.kind())))
                .collect(),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn each_request_is_served_by_its_keeper_alone_and_in_its_place() {
    simulate(1, 3, Settings::default(), async |world| {
        let records = records(limits::JOINED_REQUESTS);
        let names: Vec<_> = records.iter().map(|(name, _)| name.as_str()).collect();
        let mut served = 0;
        for host in world.hosts() {
            let versions = world.put_joined(host, &names).await;
            let values = world.get_joined(host, &names).await;
            for ((name, version), value) in names.iter().zip(versions).zip(values) {
                let found = value.map(|live| live.map(|live| (live.version, text(&live.value))));
                assert_eq!(
                    found,
                    version.map(|version| Some((version.unwrap(), name.to_string())))
                );
                served += usize::from(found.is_some());
            }
        }
        assert_eq!(served, names.len());
        let keys = vec![key("k"); limits::JOINED_REQUESTS + 1];
        let refusal =
            world.ask(0, Operation::JoinedGets { table: table(), keys }).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::TooLarge);
    });
}

#[test]
fn a_key_with_an_intent_and_a_table_with_an_index_are_left_alone() {
    with_two_keys(2, async |world, first, second, _| {
        let (keeper, names) = (second.keeper(), [second.name.as_str()]);
        world.commit_half_applied(&first, &second).await;
        assert_eq!(world.get_joined(keeper, &names).await, [None]);
        assert_eq!(world.put_joined(keeper, &names).await, [None]);
        world.heal();
        world.until_no_transaction_is_left().await;
        assert!(world.put_joined(keeper, &names).await[0].is_some());
        world.create_index("_value").await;
        assert_eq!(world.put_joined(keeper, &names).await, [None]);
    });
}

#[test]
fn no_joined_get_shows_a_write_in_doubt_or_comes_from_a_keeper_that_is_cut_off() {
    with_two_keys(3, async |world, placed, _, _| {
        let (keeper, names) = (placed.keeper(), [placed.name.as_str()]);
        world.lose(|_, _, kind| kind == Confirm);
        assert_eq!(world.get_joined(keeper, &names).await, [None]);
        world.lose(|_, _, kind| kind == Accept);
        let mut put = pin!(world.put_joined(keeper, &names));
        assert!(is_stuck(&mut put).await);
        assert_eq!(world.stale(keeper, &placed.name).await.unwrap(), placed.name);
        assert_eq!(world.get_joined(keeper, &names).await, [None]);
        assert_eq!(put.await, [Some(Err(ErrorKind::OutcomeUnknown))]);
    });
}

#[test]
fn only_a_member_that_has_promised_no_later_term_witnesses_a_get() {
    with_two_keys(4, async |world, placed, _, _| {
        let (old, name) = (placed.keeper(), key(&placed.name));

        let mut witnesses = 0;
        for host in world.hosts().filter(|host| *host != old) {
            let found = world.witnessed_get([old, host], &table(), &name).await;
            assert_eq!(found.is_some(), placed.members.contains(&host));
            witnesses += usize::from(found.is_some());
        }
        assert_eq!(witnesses, 2);

        // A member promises a rival, and the keeper does not hear of it.
        let get = Operation::UnconfirmedGet { table: table(), key: name.clone() };
        let Ok(Answer::Unconfirmed(Some((term, _)))) = world.ask(old, get.clone()).await else {
            panic!()
        };
        let shard = ShardId { prefix: term.shard, generation: term.epoch.generation };
        world.lose(|_, _, kind| kind != Overlay);
        world
            .deliver(
                placed.members[1],
                replication::Promise(TermId { shard, round: term.epoch.round + 1 }),
            )
            .await;
        assert!(matches!(world.ask(old, get).await, Ok(Answer::Unconfirmed(Some(_)))));
        assert_eq!(world.witnessed_get([old, placed.members[1]], &table(), &name).await, None);
    });
}
