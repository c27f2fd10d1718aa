//! The HTTP API.

use std::io::Write;

use serde_json::Value;
use ureq::{Body, http::Response};

use crate::{
    cluster::{Cluster, Daemon},
    support::{TIMEOUT, column, eventually, items, json_lines},
};

pub struct Reply {
    pub status: u16,
    etag: String,
    pub body: Vec<u8>,
}

impl Daemon {
    /// The body is not read yet.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Response<Body> {
        let agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .timeout_global(Some(TIMEOUT))
            .build()
            .new_agent();
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.http));
        let request =
            headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        agent.run(request.body(body).unwrap()).unwrap()
    }

    pub fn http(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let mut response = self.request(method, path, headers, body);
        let etag =
            response.headers().get("etag").map_or("", |etag| etag.to_str().unwrap()).to_owned();
        let status = response.status().as_u16();
        Reply { status, etag, body: response.body_mut().read_to_vec().unwrap() }
    }
}

impl Reply {
    pub fn error(&self) -> (u16, String) {
        let body: Value = serde_json::from_slice(&self.body).unwrap();
        assert!(body["error"]["message"].is_string());
        (self.status, body["error"]["code"].as_str().unwrap().to_owned())
    }
}

#[test]
fn keys_are_bytes_and_conditions_are_etags() {
    let cluster = Cluster::start(3, &[]);
    let [a, b, c] = &cluster.nodes[..] else { unreachable!() };
    let path = "/v1/tables/T/keys/a/b+%FF%2F";
    let first = a.http("PUT", path, &[("If-None-Match", "*")], b"\0one");
    let read = b.http("GET", "/v1/tables/t/keys?key=a/b%2B%FF/", &[], b"");
    assert_eq!(
        (first.status, read.status, &read.etag, &read.body[..]),
        (200, 200, &first.etag, &b"\0one"[..])
    );

    assert_eq!(
        b.http("PUT", path, &[("If-None-Match", "*")], b"").error(),
        (412, "condition_failed".into())
    );
    let second = b.http("PUT", path, &[("If-Match", &first.etag)], b"two");
    assert_eq!(c.http("DELETE", path, &[("If-Match", &first.etag)], b"").status, 412);
    eventually("every replica has the key", || {
        (c.http("GET", &format!("{path}?stale=true"), &[], b"").status == 200).then_some(())
    });
    assert_eq!(c.http("DELETE", path, &[("If-Match", &second.etag)], b"").status, 200);
    assert_eq!(a.http("GET", path, &[], b"").error(), (404, "not_found".into()));
    assert_eq!(a.http("PUT", path, &[("If-Match", "*")], b"").status, 412);
}

#[test]
fn ranges_stream_as_json_lines() {
    let cluster = Cluster::start(3, &[]);
    cluster.nodes[0].import(&items(9000));
    let get = |path: &str| json_lines(&cluster.nodes[1].http("GET", path, &[], b"").body);
    let keys = |query: &str| column(&get(&format!("/v1/tables/default/keys?{query}")), "key");
    assert_eq!(keys("from=&to=&prefix=&after=&limit=").len(), 9000);
    assert_eq!(keys("from=item00007&to=item00008"), ["item00007", "item00008"]);
    assert_eq!(keys("prefix=item0001&after=item00017&limit=1"), ["item00018"]);
    assert_eq!(keys("by=score&reverse=true&where=score+%3C+1"), ["item00000"]);
    assert_eq!(get("/v1/status")[0]["nodes"].as_array().unwrap().len(), 3);
}

#[test]
fn bad_requests_and_foreign_pages_are_refused() {
    let cluster = Cluster::start(1, &["--http-host=kruh.example"]);
    let node = &cluster.nodes[0];
    let put = |path: &str, headers: &[(&str, &str)]| {
        node.http("PUT", &format!("/v1/tables/{path}"), headers, b"v")
    };
    for path in [
        "t/keys/",
        "t/keys",
        "no%20spaces/keys/k",
        "t/keys/k?colour=red",
        &format!("t/keys/{}", "k".repeat(1025)),
    ] {
        assert_eq!(put(path, &[]).error(), (400, "invalid".into()), "{path}");
    }
    assert_eq!(put("t/keys/k", &[("If-Match", "soon")]).status, 400);
    assert_eq!(
        node.http("PUT", "/v1/tables/t/keys/k", &[], &vec![0; (4 << 20) + 1]).error(),
        (413, "invalid".into())
    );
    assert_eq!(node.http("GET", "/v1/tables/t/keys?from=b&to=a", &[], b"").status, 400);
    assert_eq!(node.http("GET", "/v2", &[], b"").error().0, 404);

    assert_eq!(
        put("t/keys/k", &[("Host", "rebound.example")]).error(),
        (403, "not_allowed".into())
    );
    assert_eq!(put("t/keys/k", &[("Origin", "http://localhost:1")]).status, 403);
    assert_eq!(put("t/keys/k", &[("Origin", "null")]).status, 403);
    assert_eq!(node.http("GET", "/v1/tables/t/keys/k", &[], b"").status, 404);
    assert_eq!(
        put("t/keys/k", &[("Host", "Kruh.example:80"), ("Origin", "http://kruh.example:80")])
            .status,
        200
    );
}

#[test]
fn a_page_behind_a_proxy_is_let_in_if_its_origin_is_named() {
    let cluster = Cluster::start(1, &["--http-host=kruh.example,one.example:443"]);
    for (origin, status) in [
        ("https://kruh.example", 200),
        ("http://KRUH.example:8080", 200),
        ("https://one.example", 200),
        ("http://one.example", 403),
        ("https://one.example:8443", 403),
        ("https://kruh.example.other.example", 403),
        ("https://sub.kruh.example", 403),
        ("ftp://kruh.example", 403),
        ("http://localhost", 403),
        ("http://127.0.0.1:1", 403),
    ] {
        let reply =
            cluster.nodes[0].http("PUT", "/v1/tables/t/keys/k", &[("Origin", origin)], b"v");
        assert_eq!(reply.status, status, "{origin}");
    }
}

#[test]
fn what_would_be_misread_or_ignored_is_refused() {
    let cluster = Cluster::start(1, &[]);
    let (node, key) = (&cluster.nodes[0], "/v1/tables/t/keys/k");
    assert_eq!(node.http("PUT", key, &[("Content-Encoding", "Identity")], b"whole").status, 200);
    for (method, path) in [("PUT", key), ("POST", "/v1/query")] {
        let send = |header| node.request(method, path, &[header], b"SELECT 1 FROM t");
        assert_eq!(send(("Content-Range", "bytes 5-19/20")).status(), 400);
        for coding in ["gzip", "identity, br"] {
            let refusal = send(("Content-Encoding", coding));
            assert_eq!(refusal.status(), 415);
            assert_eq!(refusal.headers()["accept-encoding"], "identity");
        }
    }
    assert_eq!(node.http("PUT", &format!("{key}?ttl="), &[], b"").status, 400);
    let mut socket = std::net::TcpStream::connect(&node.http).unwrap();
    write!(socket, "PUT {key}?ttl=1m HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
    let reply = std::io::read_to_string(socket).unwrap();
    assert!(reply.starts_with("HTTP/1.0 411") && reply.contains("PATCH"), "{reply}");
    assert_eq!(node.http("GET", key, &[], b"").body, b"whole");
    for query in ["text&from=a", "by=_value&after=k", "cursor=AA", "by=%FF"] {
        let reply = node.http("GET", &format!("/v1/tables/t/keys?{query}"), &[], b"");
        assert_eq!(reply.error(), (400, "invalid".into()), "{query}");
    }
}

#[test]
fn preconditions_take_weak_tags_and_lists() {
    let cluster = Cluster::start(1, &[]);
    let (node, key) = (&cluster.nodes[0], "/v1/tables/t/keys/k");
    // TAG is the current one. Then come the statuses of a read and of a write.
    for (header, tags, read, write) in [
        ("If-Match", "TAG", 200, 200),
        ("If-Match", "*", 200, 200),
        ("If-Match", "\"a,b\", W/\"c\",, TAG", 200, 200),
        ("If-Match", "W/TAG", 412, 412),
        ("If-Match", "\"9.9.9\", \"other\"", 412, 412),
        ("If-None-Match", "TAG", 304, 412),
        ("If-None-Match", "*", 304, 412),
        ("If-None-Match", "\"9.9.9\", W/TAG", 304, 412),
        ("If-None-Match", "W/\"9.9.9\", \"other\"", 200, 200),
        ("If-None-Match", "\"open", 400, 400),
    ] {
        for (method, status) in [("GET", read), ("HEAD", read), ("PUT", write), ("DELETE", write)] {
            let etag = node.http("PUT", key, &[], b"old").etag;
            let reply = node.http(method, key, &[(header, &tags.replace("TAG", &etag))], b"");
            assert_eq!(reply.status, status, "{method} with {header}: {tags}");
            if status == 304 {
                assert_eq!((&reply.etag, &reply.body[..]), (&etag, &b""[..]));
            }
            let is_written = status == 200 && ["PUT", "DELETE"].contains(&method);
            assert_eq!(node.http("GET", key, &[], b"").etag != etag, is_written);
        }
    }
    let etag = node.http("PUT", key, &[], b"old").etag;
    let both = [("If-Match", "\"9.9.9\""), ("If-None-Match", &*etag)];
    assert_eq!(node.http("GET", key, &both, b"").status, 412);
    let absent = "/v1/tables/t/keys/absent";
    assert_eq!(node.http("GET", absent, &[("If-Match", "*")], b"").status, 404);
    assert_eq!(node.http("PUT", absent, &[("If-None-Match", &etag)], b"").status, 200);
}

#[test]
fn of_writers_with_one_list_of_tags_one_wins() {
    let cluster = Cluster::start(1, &[]);
    let (node, key) = (&cluster.nodes[0], "/v1/tables/t/keys/k");
    let race = |header: (&str, &str)| {
        let mut statuses = std::thread::scope(|scope| {
            let put = || node.http("PUT", key, &[header], b"new").status;
            [(); 4].map(|()| scope.spawn(put)).map(|writer| writer.join().unwrap())
        });
        statuses.sort_unstable();
        statuses
    };
    for _ in 0..10 {
        let etag = node.http("PUT", key, &[], b"old").etag;
        assert_eq!(race(("If-Match", &format!("\"9.9.9\", {etag}"))), [200, 412, 412, 412]);
        assert_eq!(race(("If-None-Match", &etag)), [200; 4]);
    }
}
