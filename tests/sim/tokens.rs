//! Tokens while nodes and the record of their grants come and go.

use std::time::Duration;

use futures::future::join_all;
use kruh_proto::{
    ErrorKind, OwnRecord, RecordKey,
    access::{Role, Scope, TokenId, TokenOperation},
    client::{Answer, Operation},
};
use tokio::time::sleep;

use crate::{
    client::{key, table},
    script::Kind,
    world::{Settings, World, simulate},
};

impl World {
    async fn create_token(&self, host: usize, ttl_ms: Option<u64>) -> TokenId {
        let create = TokenOperation::Create {
            role: Role::Read,
            scope: Scope::AllTables,
            name: String::new(),
            ttl_ms,
        };
        match self.ask(host, Operation::Token(create)).await.unwrap() {
            Answer::Token(_, grant) => grant.id,
            other => panic!("{other:?}"),
        }
    }

    async fn read_with(&self, host: usize, token: TokenId) -> Result<(), ErrorKind> {
        let get = Operation::Get { table: table(), key: key("k"), stale: true };
        self.ask_with(host, get, Some(token)).await.map(drop).map_err(|error| error.kind())
    }

    async fn assert_everywhere(&self, token: TokenId, outcome: Result<(), ErrorKind>) {
        for host in self.running() {
            assert_eq!(self.read_with(host, token).await, outcome, "host {host}");
        }
    }
}

#[test]
fn a_token_works_everywhere_from_its_creation_until_it_is_revoked_or_expires() {
    simulate(1, 5, Settings::default(), async |world| {
        let revoked = world.create_token(0, None).await;
        world.assert_everywhere(revoked, Ok(())).await;
        let brief = world.create_token(1, Some(5000)).await;
        world.assert_everywhere(brief, Ok(())).await;
        world.ask(2, Operation::Token(TokenOperation::Revoke(revoked))).await.unwrap();
        world.assert_everywhere(revoked, Err(ErrorKind::Denied)).await;
        world.assert_everywhere(brief, Ok(())).await;
        sleep(Duration::from_secs(5)).await;
        world.assert_everywhere(brief, Err(ErrorKind::Denied)).await;
    });
}

#[test]
fn tokens_that_are_created_at_once_all_work_and_share_one_read() {
    simulate(2, 5, Settings::default(), async |world| {
        let tokens = join_all((0..10).map(|n| world.create_token(n % 5, None))).await;
        world.assert_everywhere(tokens[0], Ok(())).await;
        let log = world.lose(|_, _, _| false);
        let status = |token| world.ask_with(3, Operation::Status, Some(token));
        let answers = join_all(tokens.iter().cycle().take(100).copied().map(status)).await;
        assert!(answers.iter().all(Result::is_ok));
        let of_grants = log.requests(|_, _, kind| kind == Kind::Read).into_iter();
        let name = format!("{:?}", RecordKey::own(OwnRecord::Grants, &[]));
        assert!(of_grants.filter(|read| format!("{read:?}").contains(&name)).count() <= 1);
    });
}

#[test]
fn a_node_that_is_cut_off_takes_no_token_that_may_have_been_revoked() {
    for seed in 0..10 {
        let settings = Settings { bad_clocks: true, ..Settings::default() }.never_replacing();
        simulate(seed, 3, settings, async |world| {
            let (token, cut_off) = (world.create_token(0, None).await, 1 + seed as usize % 2);
            world.until_tidy().await;
            assert_eq!(world.read_with(cut_off, token).await, Ok(()));
            world.partition(&[cut_off]);
            world.until(async || world.ask(0, Operation::Token(TokenOperation::List)).await).await;
            world.ask(0, Operation::Token(TokenOperation::Revoke(token))).await.unwrap();
            assert_eq!(world.read_with(cut_off, token).await, Err(ErrorKind::Unavailable));
            world.heal();
            world.settle().await;
            sleep(Duration::from_secs(2)).await;
            world.assert_everywhere(token, Err(ErrorKind::Denied)).await;
        });
    }
}

#[test]
fn one_wrong_clock_neither_ends_a_token_nor_prolongs_it() {
    const MINUTE_MS: u64 = 60_000;
    for error_ms in [86_400_000, -86_400_000] {
        simulate(5, 3, Settings::default(), async |world| {
            let earlier = world.create_token(0, Some(MINUTE_MS)).await;
            world.process(1).unwrap().set_time_wrong(error_ms);
            let later = world.create_token(1, Some(MINUTE_MS)).await;
            let listed = world.ask(1, Operation::Token(TokenOperation::List)).await;
            assert!(matches!(listed, Ok(Answer::Grants(grants)) if grants.len() == 2));
            for token in [earlier, later] {
                world.assert_everywhere(token, Ok(())).await;
            }
            sleep(Duration::from_millis(MINUTE_MS + 100)).await;
            for token in [earlier, later] {
                world.assert_everywhere(token, Err(ErrorKind::Denied)).await;
            }
        });
    }
}
