//! The bytes of SQL's messages in protocol version 2.

use std::fmt::Debug;

use kruh_proto::{
    Id, Peer, Prefix, Scalar, client, codec, peer, query::Quota, report::Json, select::*,
};
use serde::{Serialize, de::DeserializeOwned};

/// One message a line, in hexadecimal. Lines are only ever added at the end of a section.
const PINNED: &str = include_str!("select-wire.txt");

const CURSOR: Cursor = Cursor { statement: 300, page: 2 };

fn peer() -> Peer {
    Peer { id: Id([0xa4; 20]), address: "a:1".parse().unwrap(), zone: None }
}

fn values() -> Vec<Scalar> {
    vec![Scalar::Null, Scalar::Integer(-2), Scalar::Real(0.5), Scalar::Text("t".into())]
}

fn entries() -> Vec<Entry> {
    vec![Entry { key: "k".into(), row: Tuple::pack(&values()).0 }]
}

fn position() -> Position {
    Position { key: "k".into(), matches: vec![(3, true)] }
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

#[test]
fn peer_requests_keep_their_bytes() {
    let run = |input, output| {
        let columns = vec![Columns(vec!["c".into()])];
        PeerRequest::Run(Box::new(Task {
            attempt: 1,
            recipe: Recipe { planner: 2, sql: "S".into(), columns, order: vec![1, 0] },
            input,
            until: 3,
            output,
            start: position(),
            quota: Quota { rows: 4, bytes: 5 },
            slice_ms: 6,
        }))
    };
    let window = Window { after: Some("a".into()), before: Some("b".into()), rows: Some(7) };
    let requests = [
        run(Input::Table { step: 1, within: vec![Prefix::RING], reverse: true }, Output::Nothing),
        run(Input::Pile(Pile::Joined(1)), Output::Pile),
        run(Input::Pile(Pile::Joined(1)), Output::Rehash(vec![peer()])),
        run(Input::Pile(Pile::Joined(1)), Output::Rows),
        run(Input::Pile(Pile::Joined(1)), Output::Sorted(window)),
        run(Input::Pile(Pile::Joined(1)), Output::Groups),
        PeerRequest::Hold {
            attempt: 1,
            owner: peer(),
            memory_bytes: 2,
            pile: Pile::Table(3),
            entries: entries(),
        },
        PeerRequest::Add { attempt: 1, pile: Pile::Joined(2), entries: entries() },
        PeerRequest::Release(1),
        PeerRequest::Enquire(1),
    ];
    assert_pinned("peer requests", &requests.map(peer::Request::Select));
}

#[test]
fn peer_responses_keep_their_bytes() {
    let batch = Batch {
        covered: vec![Prefix::RING],
        entries: entries(),
        next: Some(position()),
        surprises: Columns(vec!["c".into()]),
        rows_read: 1,
        rows_kept: 2,
        rows_joined: vec![3],
    };
    let responses = [
        PeerResponse::Done,
        PeerResponse::Ran(batch),
        PeerResponse::Lacks(Pile::Table(1)),
        PeerResponse::Running(true),
    ];
    assert_pinned("peer responses", &responses.map(peer::Response::Select));
}

#[test]
fn partial_groups_keep_their_bytes() {
    let accumulators = vec![
        Accumulator::Empty,
        Accumulator::Count(1),
        Accumulator::Sum {
            count: 2,
            integers: Scalar::integer((-1_i128 << 70).into()),
            reals: Some((0.5, 0.25)),
        },
        Accumulator::Least(Scalar::Integer(3)),
        Accumulator::Greatest(Scalar::Integer(4)),
    ];
    let member = Partial::Member { aggregate: 1, value: Scalar::Integer(2), rows: 3 };
    assert_pinned("partial groups", &[Partial::Group { values: values(), accumulators }, member]);
}
