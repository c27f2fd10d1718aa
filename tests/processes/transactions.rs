//! Transactions, adds, idempotency keys and snapshots, as HTTP, the CLI and the client crate offer them.

use std::{fs, io::Read, process::Stdio};

use futures::future::join_all;
use kruh_client::{Add, Client, Condition, Error, ErrorKind, Outcome, Range, Record, Transaction};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, Daemon},
    support::{TIMEOUT, eventually, items},
};

fn post(node: &Daemon, headers: &[(&str, &str)], steps: Value) -> (u16, Value) {
    let reply =
        node.http("POST", "/v1/txn", headers, json!({"steps": steps}).to_string().as_bytes());
    (reply.status, serde_json::from_slice(&reply.body).unwrap())
}

fn client(node: &Daemon) -> Client {
    Client::builder().node(&node.address).timeout(TIMEOUT).build().unwrap()
}

#[test]
fn http_and_the_cli_take_the_same_steps() {
    let cluster = Cluster::start(3, &[]);
    let node = &cluster.nodes[0];
    let steps = json!([
        {"op": "put", "table": "stock", "key": "lamp", "value": {"count": 2}, "if_absent": true},
        {"op": "add", "table": "stock", "key": "lamp", "field": "count", "by": -1, "min": 0},
        {"op": "put", "key_base64": "/w==", "value_base64": "/g==", "ttl": "1h"},
        {"op": "get", "key_base64": "/w=="},
        {"op": "get", "key": "absent"},
        {"op": "delete", "key": "absent"},
    ]);
    let (status, answer) = post(node, &[], steps.clone());
    let results = &answer["results"];
    assert_eq!(
        (status, &results[1]["number"], &results[3]["value_base64"]),
        (200, &json!(1), &json!("/g=="))
    );
    assert!(results[3]["expires"].is_string() && results[3]["version"] == results[2]["version"]);
    assert_eq!((&results[4], &results[5]), (&Value::Null, &json!({"key": "absent"})));

    let (status, refusal) = post(node, &[], steps.clone());
    assert_eq!((status, &refusal["error"]["step"]), (412, &json!(0)));
    let refused = node
        .kruh_with_input(&["txn"], json!({"steps": steps}).to_string())
        .refused(3, "step 0, on \"lamp\" in stock");
    assert_eq!(serde_json::from_slice::<Value>(&refused.stdout).unwrap(), refusal);

    let file = cluster.path("steps.json");
    fs::write(&file, r#"{"steps": [{"op": "get", "key": "lamp"}]}"#).unwrap();
    assert_eq!(
        node.json(&["txn", &file, "-t", "stock"])[0]["results"][0]["value"],
        r#"{"count":1}"#
    );
    node.kruh_with_input(&["txn"], r#"{"steps": [{"op": "get"}]}"#)
        .refused(2, "step 0: a step needs");
    assert_eq!(post(node, &[("If-Match", "*")], json!([{"op": "delete", "key": "k"}])).0, 400);
    assert_eq!(post(node, &[], json!(vec![json!({"op": "get", "key": "k"}); 10_001])).0, 413);
}

#[test]
fn add_is_exact_bounded_and_keeps_an_expiry() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    assert_eq!(
        node.kruh(&["add", "n", "9223372036854775807", "--ttl", "1h"]).text(),
        "9223372036854775807\n"
    );
    let expires = node.json(&["get", "n"])[0]["expires"].clone();
    assert!(
        node.kruh(&["add", "n", "1", "--ttl", "2h", "-o", "json"])
            .text()
            .ends_with("\"number\":9223372036854775808}\n")
    );
    assert!(expires.is_string() && node.json(&["get", "n"])[0]["expires"] == expires);

    node.kruh(&["add", "stock", "-1", "--field", "count", "--min", "0"])
        .refused(3, "below the minimum of 0");
    node.kruh(&["get", "stock"]).expect(1);
    node.kruh(&["put", "name", "lamp"]).expect(0);
    node.kruh(&["add", "name", "1"]).refused(2, "not a number");
    node.kruh(&["add", "n", "one"]).refused(2, "a number is in decimal");
}

#[test]
fn every_write_takes_an_id_through_any_node() {
    let cluster = Cluster::start(3, &[]);
    let [first, second, third] = &cluster.nodes[..] else { unreachable!() };
    let path = "/v1/tables/default/keys/k";
    let version = first.kruh(&["put", "k", "one", "--if-absent", "--id", "a"]).text();
    first.kruh(&["put", "k", "two"]).expect(0);
    let repeat =
        second.http("PUT", path, &[("Idempotency-Key", "\"a\""), ("If-None-Match", "*")], b"one");
    assert!(String::from_utf8(repeat.body).unwrap().contains(version.trim()));
    third.kruh(&["put", "k", "three", "--id", "a"]).refused(2, "used for another request");
    assert_eq!(third.kruh(&["get", "k"]).text(), "two");

    for (method, command) in [("PATCH", &["expire", "k", "1h"][..]), ("DELETE", &["delete", "k"])] {
        first.kruh(&[command, &["--id", method]].concat()).expect(0);
        first.kruh(&["put", "k", "again"]).expect(0);
        let path = if method == "PATCH" { &format!("{path}?ttl=1h") } else { path };
        assert_eq!(second.http(method, path, &[("Idempotency-Key", method)], b"").status, 200);
        assert!(third.json(&["get", "k"])[0]["expires"].is_null());
    }
    for node in &cluster.nodes {
        assert_eq!(node.kruh(&["add", "n", "5", "--id", "a"]).text(), "5\n");
    }
    first
        .kruh(&["delete", "--prefix", "k", "--yes", "--id", "a"])
        .refused(2, "cannot be used with");
    assert_eq!(
        first
            .http("PUT", path, &[("Idempotency-Key", "b"), ("If-None-Match", "\"1.1.1\"")], b"")
            .status,
        400
    );
}

#[tokio::test]
async fn updates_lose_nothing_and_ids_hide_a_crash() {
    let mut cluster = Cluster::start(3, &[]);
    let client = client(&cluster.nodes[0]);
    let table = client.table("t").unwrap();
    let number = |record: &Option<Record>| {
        record
            .as_ref()
            .map_or(0, |record| str::from_utf8(&record.value).unwrap().parse::<i64>().unwrap())
    };
    let keeper = table.locate("a").await.unwrap().keeper;
    let worker = async |worker: usize| {
        for turn in 0..15 {
            let keys = [(&table, "a"), (&table, "b")];
            let update = client.update(&keys, |records| {
                assert_eq!(number(&records[0]), -number(&records[1]));
                let moved =
                    Transaction::new().put(&table, "a", (number(&records[0]) + 1).to_string());
                Ok::<_, Error>(moved.add(&table, "b", Add::new(-1)))
            });
            assert!(matches!(update.await.unwrap()[..], [Outcome::Written(_), Outcome::Added(_)]));
            table.with_id(format!("{worker} {turn}")).unwrap().add("n", Add::new(1)).await.unwrap();
        }
    };
    let crash = async {
        while number(&table.get("n").await.unwrap()) < 20 {}
        cluster.nodes.iter_mut().find(|node| node.address == keeper).unwrap().kill();
    };
    tokio::join!(join_all((0..4).map(worker)), crash);
    for key in ["a", "n"] {
        assert_eq!(number(&table.get(key).await.unwrap()), 60);
    }

    // A condition of the caller's own is its error, and no reason to start again.
    let refuse = |_: &[Option<Record>]| {
        Ok::<_, Error>(Transaction::new().get(&table, "a").check(&table, "n", Condition::Absent))
    };
    let refusal = client.update(&[(&table, "a")], refuse).await.unwrap_err();
    assert_eq!((refusal.kind(), refusal.step()), (ErrorKind::ConditionFailed, Some(1)));
}

#[tokio::test]
async fn queries_that_share_a_snapshot_see_one_moment() {
    let cluster = Cluster::start(3, &[]);
    cluster.nodes[0].import(&items(9000));
    let client = client(&cluster.nodes[1]);
    let table = client.table("default").unwrap();
    let snapshot = client.snapshot().await.unwrap();
    table.drop_table(|_| {}).await.unwrap();
    assert_eq!(
        (snapshot.tables().await.unwrap()[0].rows, client.tables().await.unwrap().len()),
        (9000, 0)
    );
    for range in [Range::all(), Range::all().by("score")] {
        assert_eq!(snapshot.range(&table, range).collect().await.unwrap().len(), 9000);
    }
    snapshot.close().await;
    for node in &cluster.nodes {
        let is_free = || {
            String::from_utf8(node.http("GET", "/metrics", &[], b"").body)
                .unwrap()
                .contains("kruh_pinned_snapshots 0")
        };
        eventually("the snapshot is dropped", || is_free().then_some(()));
    }
}

#[test]
fn a_backup_into_a_file_starts_again_when_its_snapshot_is_lost() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.nodes[0].import(&items(60_000));
    let file = cluster.path("backup");
    let mut backup = cluster.nodes[0]
        .cli(&["backup", &file])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = Pid::from_child(&backup);
    // The backup runs in short steps, so that it is caught half-way however fast it is.
    let mut has_begun = false;
    while !has_begun {
        kill_process(pid, Signal::CONT).unwrap();
        std::thread::yield_now();
        kill_process(pid, Signal::STOP).unwrap();
        let mut files = fs::read_dir(cluster.folder.path()).unwrap().flatten();
        let is_draft =
            |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(".kruh-draft-");
        has_begun = files.any(|entry| is_draft(&entry) && entry.metadata().unwrap().len() > 0);
        assert!(backup.try_wait().unwrap().is_none(), "the backup ended too soon");
    }
    cluster.nodes[0].kill();
    kill_process(pid, Signal::CONT).unwrap();
    let mut said = String::new();
    backup.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    assert!(backup.wait().unwrap().success() && said.contains("starting again"), "{said}");
    assert_eq!(cluster.nodes[1].json(&["restore", "--check", &file])[0]["rows"], 60_000);
}
