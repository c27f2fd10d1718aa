//! Callers that send garbage, hold sockets, never read, or ask too much. Others are still served.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use futures::future::join_all;
use kruh_client::{Client, ErrorKind};
use kruh_proto::{
    Key,
    client::{Operation, Request, Response},
    link::{self, CallError, Caller, Identity},
    txn::{Transaction, json},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    cluster::Cluster,
    support::{TIMEOUT, eventually},
};

const LARGE: usize = 4 << 20;

fn connect(address: &str) -> TcpStream {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    TcpStream::connect(address).unwrap()
}

#[test]
fn garbage_and_idle_sockets_neither_harm_a_node_nor_fill_its_log() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let quiet = node.log();
    // More than may be in their handshake at once.
    let mut idle: Vec<_> = (0..700).map(|_| connect(&node.address)).collect();
    let _idle_over_http: Vec<_> = (0..100).map(|_| connect(&node.http)).collect();
    for garbage in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        &[0xff; 4096],
        b"\x13/multistream/1.0.0\n\x07/noise\n\0\x02ab",
        b"\x13/multistream/1.0.0\n\x0a/kruh/tls\n\x16\x03\x01\0\x02ab",
    ] {
        for address in [&node.address, &node.http] {
            connect(address).write_all(garbage).unwrap();
        }
    }
    node.kruh(&["put", "k", "v"]).expect(0);
    assert_eq!(node.http("GET", "/v1/tables/default/keys/k", &[], b"").status, 200);
    for socket in &mut idle {
        assert_eq!(socket.read(&mut [0]).unwrap(), 0, "the node hangs up");
    }
    assert_eq!(node.log(), quiet);
}

#[test]
fn http_callers_that_never_read_or_never_finish_use_up_only_their_budget() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.kruh_with_input(&["put", "large"], vec![7; LARGE]).expect(0);
    let request =
        format!("GET /v1/tables/default/keys/large HTTP/1.1\r\nHost: {}\r\n\r\n", node.http);
    // The system's buffers take the first answer or two.
    let mut deaf = Vec::new();
    while node.http("GET", "/v1/tables/default/keys/large", &[], b"").status == 200 {
        assert!(deaf.len() < 200, "their answers would take {} MiB", 4 * deaf.len());
        for _ in 0..10 {
            deaf.push(connect(&node.http));
            deaf.last().unwrap().write_all(request.repeat(8).as_bytes()).unwrap();
        }
    }
    node.kruh(&["put", "small", "v"]).expect(0);
    assert_eq!(node.http("GET", "/v1/tables/default/keys/small", &[], b"").status, 200);
    assert_eq!(node.kruh(&["get", "large"]).expect(0).stdout.len(), LARGE);
    drop(deaf);
    eventually("their budget is free again", || {
        (node.http("GET", "/v1/tables/default/keys/large", &[], b"").status == 200).then_some(())
    });

    let announce = request
        .replace("GET", "PUT")
        .replace("\r\n\r\n", &format!("\r\nContent-Length: {LARGE}\r\n\r\nx"));
    let mut slow: Vec<_> = (0..100).map(|_| connect(&node.http)).collect();
    slow.iter_mut().for_each(|socket| socket.write_all(announce.as_bytes()).unwrap());
    assert_eq!(node.http("PUT", "/v1/tables/default/keys/large", &[], &vec![8; LARGE]).status, 200);
}

#[tokio::test]
async fn a_link_that_asks_for_too_much_at_once_is_told_to_wait() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.kruh_with_input(&["put", "large"], vec![7; LARGE]).expect(0);
    let address = node.address.parse().unwrap();
    let (link, _) =
        link::dial(&address, None, &Identity::generate(), None, Caller::Client).await.unwrap();
    let (table, key) = ("default".parse().unwrap(), Key::new(b"large").unwrap());
    let get = Request {
        timeout_ms: TIMEOUT.as_millis() as u64,
        operation: Operation::Get { table, key, stale: false },
    };

    // The requests leave, and then this thread blocks, so that no answer is read.
    let answers =
        join_all((0..2000).map(|_| async { link.call::<Response>(&get).await.map(drop) }));
    let other_client = async {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        assert_eq!(node.kruh(&["get", "large"]).expect(0).stdout.len(), LARGE);
    };
    let (answers, ()) = tokio::join!(answers, other_client);
    let busy = answers.iter().filter(|answer| **answer == Err(CallError::Busy)).count();
    let served = answers.iter().filter(|answer| answer.is_ok()).count();
    assert!(busy + served == 2000 && (1..200).contains(&served), "{busy} busy, {served} served");
}

#[tokio::test]
async fn the_large_answers_of_commits_that_nobody_reads_are_not_all_kept() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.kruh_with_input(&["put", "large"], vec![7; LARGE]).expect(0);
    let address = node.address.parse().unwrap();
    let (link, _) =
        link::dial(&address, None, &Identity::generate(), None, Caller::Client).await.unwrap();
    let request = |read: &str| {
        let text = format!(
            r#"{{"steps": [{{"op": "add", "key": "n", "by": 1}}, {{"op": "get", "key": "{read}"}}]}}"#
        );
        let steps = json::parse_steps(text.as_bytes(), &"default".parse().unwrap()).unwrap();
        Request {
            timeout_ms: TIMEOUT.as_millis() as u64,
            operation: Operation::Transact(Transaction { steps, id: None }),
        }
    };
    // The node now expects small answers, and lets many requests in.
    for _ in 0..50 {
        link.call::<Response>(&request("small")).await.unwrap();
    }
    let large = request("large");
    let answers =
        join_all((0..60).map(|_| async { link.call::<Response>(&large).await.map(drop) }));
    let deaf = async {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        eventually("all have committed", || {
            (node.kruh(&["get", "n"]).stdout.starts_with(b"110")).then_some(())
        });
    };
    let (answers, ()) = tokio::join!(answers, deaf);
    let served = answers.iter().filter(|answer| answer.is_ok()).count();
    let unknown = answers.iter().filter(|answer| matches!(answer, Err(CallError::Lost(_)))).count();
    // A link has 64 MiB, and the system's buffers take a few more.
    assert!(
        served + unknown == 60 && (1..30).contains(&served),
        "{served} served, {unknown} unknown"
    );
}

#[tokio::test]
async fn more_writes_than_the_nodes_can_take_are_put_off_and_none_is_lost() {
    let cluster = Cluster::start(3, &[]);
    let client =
        Client::builder().node(&cluster.nodes[0].address).timeout(TIMEOUT).build().unwrap();
    let table = client.table("t").unwrap();
    let puts = join_all((0..12_000).map(|n| table.put(n.to_string(), n.to_string()))).await;
    let stored = table.range(kruh_client::Range::all()).collect().await.unwrap();
    let stored: std::collections::BTreeSet<_> =
        stored.into_iter().map(|record| record.value).collect();
    for (n, put) in puts.into_iter().enumerate() {
        match put.map_err(|error| error.kind()) {
            Ok(_) => assert!(stored.contains(n.to_string().as_bytes())),
            Err(ErrorKind::Unavailable) => assert!(!stored.contains(n.to_string().as_bytes())),
            Err(kind) => assert_eq!(kind, ErrorKind::OutcomeUnknown),
        }
    }
    assert!(stored.len() > 10_000);
}
