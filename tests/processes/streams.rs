//! How streamed answers end, and how they pass a proxy.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use serde_json::Value;

use crate::{
    cluster::{Cluster, Daemon},
    support::{TIMEOUT, items},
};

/// As nginx asks by default. Returns when the answer has begun.
fn ask_in_http_1_0(node: &Daemon, request: &str, body: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&node.http).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let head = format!("Host: {}\r\nContent-Length: {}", node.http, body.len());
    write!(socket, "{request} HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
    socket.peek(&mut [0]).unwrap();
    socket
}

/// The last line, and how the reading failed if it did.
fn read_to_the_end(mut answer: impl Read) -> (String, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let failure = answer.read_to_end(&mut bytes).err().map(|error| error.kind());
    let text = String::from_utf8(bytes).unwrap();
    (text.lines().last().unwrap().to_owned(), failure)
}

fn error_code(line: &str) -> Value {
    serde_json::from_str::<Value>(line).unwrap()["error"]["code"].clone()
}

#[test]
fn an_answer_that_fails_half_way_gives_its_error_and_breaks_the_connection() {
    let mut cluster = Cluster::start(2, &["--replicas=1"]);
    // Later pages are fetched only when the sockets have room, and one page is more than they hold.
    let padding = format!(",\"padding\":\"{}\"}}", "\\\"".repeat(2000));
    cluster.nodes[0].import(&items(5000).replace('}', &padding));
    let (range, sql) =
        ("/v1/tables/default/keys?timeout=3s", "SELECT a.id FROM default a, default b");
    let node = &cluster.nodes[0];

    let (line, failure) = read_to_the_end(ask_in_http_1_0(node, &format!("GET {range}"), ""));
    assert!(line.contains("item04999") && failure.is_none(), "{failure:?}");

    let chunked = [
        node.request("GET", range, &[], b""),
        node.request("POST", "/v1/query?timeout=3s", &[], sql.as_bytes()),
    ];
    let unchunked = ask_in_http_1_0(node, &format!("GET {range}"), "");
    cluster.nodes[1].kill();
    for response in chunked {
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["x-accel-buffering"], "no");
        let (line, failure) = read_to_the_end(response.into_body().into_reader());
        assert!(error_code(&line) == "unavailable" && failure.is_some(), "{line:.200}");
    }
    let (line, failure) = read_to_the_end(unchunked);
    assert_eq!(
        (error_code(&line), failure),
        ("unavailable".into(), Some(ErrorKind::ConnectionReset))
    );
}

#[test]
fn a_crash_resets_a_stream_that_has_no_chunks() {
    let mut cluster = Cluster::start(1, &[]);
    let watch = ask_in_http_1_0(&cluster.nodes[0], "GET /v1/tables/t/watch", "");
    cluster.nodes[0].kill();
    assert_eq!(read_to_the_end(watch).1, Some(ErrorKind::ConnectionReset));
}

#[test]
fn an_event_source_is_told_of_an_outage_without_a_503() {
    let mut cluster = Cluster::start(2, &[]);
    cluster.nodes[1].kill();
    let (node, events) = (&cluster.nodes[0], [("Accept", "text/event-stream")]);
    let watch = "/v1/tables/t/watch?timeout=0";
    assert_eq!(node.http("GET", watch, &[], b"").status, 503);
    let mut response = node.request("GET", watch, &events, b"");
    assert_eq!(response.status(), 200);
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let body = response.body_mut().read_to_string().unwrap();
    assert_eq!(error_code(body.strip_prefix("event: error\ndata: ").unwrap()), "unavailable");
    assert_eq!(node.http("GET", "/v1/tables/t/watch?colour=red", &events, b"").status, 400);
    assert_eq!(node.http("GET", "/v1/tables/t/keys/watch?timeout=0", &events, b"").status, 503);
}
