//! Watches and expiry, through the CLI and server-sent events.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufRead, BufReader, Lines},
    process::Child,
};

use serde_json::Value;
use ureq::BodyReader;

use crate::{
    cluster::{Cluster, Daemon},
    support::{column, eventually, items, json_lines},
};

/// Server-sent events.
pub struct Events(Lines<BufReader<BodyReader<'static>>>);

impl Events {
    pub fn open(node: &Daemon, path: &str, headers: &[(&str, &str)]) -> Self {
        let response = node.request("GET", path, headers, b"");
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let mut events = Self(BufReader::new(response.into_body().into_reader()).lines());
        events.expect("start");
        events
    }

    fn next(&mut self) -> Option<(String, Value)> {
        let mut field = |name| {
            let line = self.0.by_ref().map(Result::unwrap).find(|line| line.len() > 1)?;
            Some(line.strip_prefix(name).unwrap().to_owned())
        };
        Some((field("event: ")?, field("data: ")?.parse().unwrap()))
    }

    #[track_caller]
    pub fn expect(&mut self, name: &str) -> Value {
        let (found, data) = self.next().unwrap();
        assert_eq!(found, name, "{data}");
        data
    }
}

/// `kruh watch`, which prints into files.
struct Watching(Child, String);

impl Watching {
    fn start(node: &Daemon, path: String, args: &[&str]) -> Self {
        let [out, err] = ["", ".err"].map(|end| File::create(format!("{path}{end}")).unwrap());
        let mut command = node.cli(&["watch", "-o", "json"]);
        let watching = Self(command.args(args).stdout(out).stderr(err).spawn().unwrap(), path);
        eventually("it has caught up", || watching.stderr().contains("caught up").then_some(()));
        watching
    }

    fn stderr(&self) -> String {
        fs::read_to_string(format!("{}.err", self.1)).unwrap()
    }

    /// The last value of each key that it has printed, which is null after a delete.
    fn values(&self) -> BTreeMap<String, String> {
        let printed = fs::read_to_string(&self.1).unwrap();
        let events = json_lines(printed.rsplit_once('\n').unwrap_or_default().0.as_bytes());
        assert!(events.iter().all(|it| it["value"].is_string() != (it["deleted"] == true)));
        column(&events, "key").into_iter().zip(column(&events, "value")).collect()
    }

    fn until_it_has(&self, wanted: &[(&str, &str)]) {
        let is_wanted = |values: &BTreeMap<String, String>| {
            values.iter().map(|(key, value)| (&**key, &**value)).eq(wanted.iter().copied())
        };
        eventually(&format!("the watch has {wanted:?}"), || Some(self.values()).filter(is_wanted));
    }
}

impl Drop for Watching {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_watch_outlives_keepers_and_sees_keys_expire() {
    let mut cluster = Cluster::start(3, &[]);
    let put = |cluster: &Cluster, args: &[&str]| {
        eventually("a put", || {
            (cluster.nodes[0].kruh(&[&["put"], args].concat()).code == Some(0)).then_some(())
        })
    };
    put(&cluster, &["a/old", "0"]);
    put(&cluster, &["b", "unseen"]);
    let watching = Watching::start(&cluster.nodes[0], cluster.path("watch"), &["--prefix", "a/"]);
    assert_eq!(watching.values().len(), 1);

    put(&cluster, &["a/kept", "1", "--ttl", "1s"]);
    put(&cluster, &["a/kept", "2"]);
    put(&cluster, &["a/brief", "3", "--ttl", "1s"]);
    watching.until_it_has(&[("a/brief", "null"), ("a/kept", "2"), ("a/old", "0")]);
    cluster.nodes[1].kruh(&["get", "a/brief"]).expect(1);

    cluster.add();
    cluster.settle();
    cluster.nodes[1].kill();
    put(&cluster, &["a/old", "4", "--ttl", "100ms"]);
    put(&cluster, &["a/kept", "5"]);
    watching.until_it_has(&[("a/brief", "null"), ("a/kept", "5"), ("a/old", "null")]);
}

#[test]
fn a_watch_that_cannot_go_on_says_so() {
    let mut cluster = Cluster::start(2, &[]);
    let mut watching = Watching::start(&cluster.nodes[0], cluster.path("watch"), &["--timeout=5s"]);
    let mut events = Events::open(&cluster.nodes[0], "/v1/tables/t/watch?timeout=5s", &[]);
    events.expect("caught_up");
    cluster.nodes[1].kill();
    assert_eq!(events.expect("error")["error"]["code"], "unavailable");
    assert!(events.0.any(|line| line.is_err()), "it ended like a whole answer");
    assert_eq!(eventually("it ends", || watching.0.try_wait().unwrap()).code(), Some(4));
    assert!(watching.stderr().contains("no majority"), "{}", watching.stderr());
}

#[test]
fn events_keep_values_as_text_and_end_when_the_node_stops() {
    let mut cluster = Cluster::start(1, &[]);
    let (node, tricky) = (&mut cluster.nodes[0], "1\n\nevent: delete\ndata: {}");
    node.kruh(&["put", "k", tricky]).expect(0);
    let mut events = Events::open(node, "/v1/tables/default/watch?prefix=k", &[]);
    assert_eq!(events.expect("put")["value"], tricky);
    events.expect("caught_up");
    node.http("PUT", "/v1/tables/default/keys/k?ttl=1h", &[], b"\xff");
    let put = events.expect("put");
    assert!(put["value_base64"] == "/w==" && put["expires"].is_string(), "{put}");
    node.kruh(&["delete", "k"]).expect(0);
    assert_eq!(events.expect("delete")["key"], "k");
    node.terminate();
    assert_eq!(events.expect("error")["error"]["code"], "unavailable");
}

#[test]
fn a_watcher_that_reads_nothing_holds_up_no_writer_and_then_catches_up() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let mut events = Events::open(node, "/v1/tables/default/watch", &[]);
    events.expect("caught_up");
    // More than the sockets between them hold.
    let padding = format!(",\"padding\":\"{}\"}}", "x".repeat(4000));
    node.import(&items(3000).replace('}', &padding));
    let keys: std::collections::BTreeSet<_> =
        (0..3000).map(|_| events.expect("put")["key"].to_string()).collect();
    assert_eq!(keys.len(), 3000);
}

#[test]
fn an_expiry_is_shown_and_checked() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.kruh(&["put", "k", "v", "--ttl", "1h"]).expect(0);
    let expires = node.json(&["get", "k"])[0]["expires"].clone();
    let by_http = node.request("GET", "/v1/tables/default/keys/k", &[], b"");
    assert_eq!(by_http.headers()["kruh-expires"], expires.as_str().unwrap());
    assert_eq!(node.json(&["range"])[0]["expires"], expires);
    node.kruh(&["put", "k", "w", "--ttl", "0"]).refused(2, "at least");
    assert_eq!(node.http("PUT", "/v1/tables/default/keys/k?ttl=soon", &[], b"w").status, 400);
    assert_eq!(node.kruh(&["get", "k"]).text(), "v");
}

#[test]
fn a_patch_sets_or_clears_an_expiry_and_keeps_the_value() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let patch = |query: &str, headers: &[(&str, &str)], body: &[u8]| {
        node.http("PATCH", &format!("/v1/tables/default/keys/k?{query}"), headers, body)
    };
    assert_eq!(patch("ttl=1h", &[], b"").status, 404);
    assert_eq!(patch("ttl=1h", &[("If-Match", "*")], b"").status, 404);
    node.kruh(&["put", "k", "v"]).expect(0);
    for (ttl, expires) in [("ttl=1h", true), ("ttl=never", false)] {
        let answer = json_lines(&patch(ttl, &[], b"").body).remove(0);
        assert_eq!(patch("", &[], b"").status, 400);
        assert_eq!(patch("ttl=2h", &[], b"{}").status, 400);
        assert_eq!(patch("ttl=2h", &[("If-Match", "\"9.9.9\"")], b"").status, 412);
        let record = node.json(&["get", "k"]).remove(0);
        assert_eq!((&record["value"], &record["version"]), (&"v".into(), &answer["version"]));
        assert_eq!(record["expires"].is_string(), expires);
    }
}
