//! The bytes of SQL's messages in protocol version 3.

use std::fmt::Debug;

use kruh_proto::{Prefix, Scalar, client, codec, report::Json, select::*};
use serde::{Serialize, de::DeserializeOwned};

/// One message a line, in hexadecimal. Lines are only ever added at the end of a section.
const PINNED: &str = include_str!("select-wire.txt");

const CURSOR: Cursor = Cursor { session: 300, page: 2 };

fn values() -> Vec<Scalar> {
    vec![Scalar::Null, Scalar::Integer(-2), Scalar::Real(0.5), Scalar::Text("t".into())]
}

/// Reports may gain fields, so the pinned bytes must decode to the messages, not the reverse.
fn assert_pinned<T: Serialize + DeserializeOwned + PartialEq + Debug>(
    section: &str,
    messages: &[T],
) {
    let lines = PINNED.lines().skip_while(|line| *line != section).skip(1);
    let decode = |line: &str| {
        let byte = |at| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
        codec::decode(&(0..line.len()).step_by(2).map(byte).collect::<Vec<_>>()).unwrap()
    };
    let decoded: Vec<T> = lines.take_while(|line| !line.is_empty()).map(decode).collect();
    let hex = |message| format!("{:x}\n", codec::encode(message));
    assert!(decoded == messages, "\n{section}\n{}", messages.iter().map(hex).collect::<String>());
}

#[test]
fn client_requests_keep_their_bytes() {
    let start = |join| {
        let (memory_bytes, deadline_ms) = (Some(4), Some(5));
        Request::Start(Select {
            sql: "S".into(),
            allow_partial: true,
            join,
            memory_bytes,
            deadline_ms,
        })
    };
    let mut requests = Vec::from([Join::Auto, Join::Broadcast, Join::Rehash].map(start));
    requests.extend([Request::Next(CURSOR), Request::Close(CURSOR)]);
    assert_pinned(
        "client requests",
        &Vec::from_iter(requests.into_iter().map(client::Operation::Select)),
    );
}

#[test]
fn pages_keep_their_bytes() {
    let page = Page {
        columns: vec!["c".into()],
        rows: vec![Tuple::pack(&values())],
        next: Some(CURSOR),
        missing: vec![Prefix::RING],
        explain: Json::default(),
    };
    assert_pinned("pages", &[client::Answer::Selected(page)]);
}
