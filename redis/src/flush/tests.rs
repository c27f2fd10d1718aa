use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use kruh_proto::{access::TokenId, link::Budget};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::sleep,
};

use super::*;
use crate::{Backend, Server};

const TIMEOUT: Duration = Duration::from_millis(2500);
const PAGE_TIME: Duration = Duration::from_secs(1);

/// Its one table has so many pages.
struct Node {
    pages: AtomicU32,
    budget: Budget,
}

impl Backend for Node {
    fn ask(&self, operation: Operation, _: Duration) -> BoxFuture<'_, Result<Answer, Error>> {
        assert!(matches!(operation, Operation::DeletePrefix { .. }));
        let delete_page = |()| {
            let cursor = (self.pages.fetch_sub(1, Relaxed) > 1).then(Bytes::new);
            Ok(Answer::Deleted { keys: 1, cursor })
        };
        sleep(PAGE_TIME).map(delete_page).boxed()
    }

    fn token(&self) -> Option<TokenId> {
        None
    }

    fn needs_token(&self) -> bool {
        false
    }

    fn log_in(&self, _: &str, _: Duration) -> BoxFuture<'_, Result<Arc<dyn Backend>, Error>> {
        unreachable!()
    }

    fn check_role(&self, _: Role, _: Duration) -> BoxFuture<'_, Result<(), Error>> {
        async { Ok(()) }.boxed()
    }

    fn unix_ms(&self) -> u64 {
        0
    }

    fn budget(&self) -> &Budget {
        &self.budget
    }
}

async fn begin_flush(pages: u32) -> (Arc<Node>, DuplexStream) {
    let node = Arc::new(Node { pages: pages.into(), budget: Budget::new(1 << 20) });
    let server = Arc::new(Server::new(node.clone(), TIMEOUT, <_>::default()));
    let (mut client, socket) = tokio::io::duplex(4096);
    tokio::spawn(async move { server.serve(socket, || {}).await });
    client.write_all(b"FLUSHDB\r\n").await.unwrap();
    (node, client)
}

#[tokio::test(start_paused = true)]
async fn a_long_flush_ends_when_its_client_leaves() {
    let (node, client) = begin_flush(100).await;
    sleep(PAGE_TIME.mul_f64(5.5)).await;
    drop(client);
    sleep(200 * PAGE_TIME).await;
    assert_eq!(node.pages.load(Relaxed), 95);
}

#[tokio::test(start_paused = true)]
async fn a_long_flush_goes_on_while_its_client_sends_more() {
    let (node, mut client) = begin_flush(100).await;
    sleep(2 * TIMEOUT).await;
    client.write_all(b"QUIT\r\n").await.unwrap();
    let mut replies = String::new();
    client.read_to_string(&mut replies).await.unwrap();
    assert_eq!((&*replies, node.pages.load(Relaxed)), ("+OK\r\n+OK\r\n", 0));
}

#[tokio::test]
async fn only_the_flushes_of_one_table_wait_for_each_other() {
    let (flushes, [one, other]) = (Flushes::default(), [1, 2].map(table_of_database));
    let first = flushes.take_turn(&one).await;
    assert!(flushes.take_turn(&other).now_or_never().is_some());
    assert!(flushes.take_turn(&one).now_or_never().is_none());
    drop(first);
    assert!(flushes.take_turn(&one).now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_short_flush_is_answered_even_if_its_client_has_stopped_sending() {
    let (node, mut client) = begin_flush(2).await;
    client.shutdown().await.unwrap();
    let mut replies = String::new();
    client.read_to_string(&mut replies).await.unwrap();
    assert_eq!((&*replies, node.pages.load(Relaxed)), ("+OK\r\n", 0));
}

#[test]
fn only_the_tables_of_numbered_databases_are_flushed_with_all() {
    assert!(["default", "db1", "db15", "db4000000000"].into_iter().all(is_database));
    assert!(!["db0", "db01", "db", "db1x", "db-1", "users"].into_iter().any(is_database));
}
