//! Tokens while nodes and the record of their grants come and go.

use std::time::Duration;

use futures::future::join_all;
use kruh_proto::{
    ErrorKind, RecordKey,
    access::{Role, TokenId, TokenOperation},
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
        let create = TokenOperation::Create { role: Role::Read, name: String::new(), ttl_ms };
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
fn tokens_that_are_created_at_once_all_work_and_cost_one_read_a_second() {
    simulate(2, 5, Settings::default(), async |world| {
        let tokens = join_all((0..10).map(|n| world.create_token(n % 5, None))).await;
        world.assert_everywhere(tokens[0], Ok(())).await;
        let log = world.lose(|_, _, _| false);
        let status = |token| world.ask_with(3, Operation::Status, Some(token));
        let answers = join_all(tokens.iter().cycle().take(100).copied().map(status)).await;
        assert!(answers.iter().all(Result::is_ok));
        let of_grants = log.requests(|_, _, kind| kind == Kind::Read).into_iter();
        let name = format!("{:?}", RecordKey::grants());
        assert!(of_grants.filter(|read| format!("{read:?}").contains(&name)).count() <= 1);
    });
}

#[test]
fn without_a_majority_a_known_token_works_and_an_unknown_one_cannot_be_checked() {
    simulate(3, 3, Settings::default().never_replacing(), async |world| {
        let token = world.create_token(0, None).await;
        world.until_tidy().await;
        world.hosts().for_each(|host| world.crash(host));
        world.restart(1);
        world.until(async || world.status(1).await.ok_or("it is starting")).await;
        assert_eq!(world.read_with(1, token).await, Ok(()));
        assert_eq!(world.read_with(1, TokenId(7)).await, Err(ErrorKind::Unavailable));
    });
}

#[test]
fn only_the_first_requests_wait_for_a_record_that_is_out_of_reach() {
    simulate(4, 3, Settings::default().never_replacing(), async |world| {
        let token = world.create_token(0, None).await;
        world.until_tidy().await;
        world.partition(&[1]);
        assert_eq!(world.read_with(1, token).await, Ok(()));
        world
            .until(async || {
                world.ask(0, Operation::Token(TokenOperation::Revoke(token))).await.or_else(
                    |error| {
                        if error.kind() == ErrorKind::Invalid {
                            Ok(Answer::Done)
                        } else {
                            Err(error)
                        }
                    },
                )
            })
            .await;
        let asked = world.now();
        assert_eq!((world.read_with(1, token).await, world.now()), (Ok(()), asked));
        world.heal();
        world.settle().await;
        sleep(Duration::from_secs(1)).await;
        world.assert_everywhere(token, Err(ErrorKind::Denied)).await;
    });
}
