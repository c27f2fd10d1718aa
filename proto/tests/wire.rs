//! The bytes of protocol version 2, and what the decoder makes of damaged ones.

#[path = "wire/access.rs"]
mod access_control;
#[path = "wire/index.rs"]
mod indexes;
#[path = "wire/watch.rs"]
mod watches;

use std::fmt::Debug;

use bytes::Bytes;
use kruh_proto::{
    client::{self, Answer, Operation},
    peer::{self, *},
    query::*,
    report::Json,
    *,
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde::{Serialize, de::DeserializeOwned};

/// One message a line, in hexadecimal. Lines are only ever added at the end of a section.
const PINNED: &str = include_str!("wire.txt");

const EPOCH: Epoch = Epoch { generation: 2, round: 300 };
const VERSION: Version = Version::new(EPOCH, 7);
const ID: Id = Id([0xa4; 20]);

fn peer() -> Peer {
    Peer { id: ID, address: "a:1".parse().unwrap(), zone: Some("z".parse().unwrap()) }
}

fn prefix() -> Prefix {
    Prefix::around(ID, 6)
}

fn shard() -> Shard {
    Shard {
        id: ShardId { prefix: prefix(), generation: 2 },
        members: vec![peer()].try_into().unwrap(),
    }
}

fn pointer() -> Pointer {
    Pointer { shard: shard(), keeper: Some((3, ID)) }
}

fn pulse(mode: Mode) -> Pulse {
    Pulse {
        peer: peer(),
        incarnation: 1,
        mode,
        leaves: 2,
        resignations: 3,
        has_room: true,
        recovery: 4,
        commits: 5,
        unix_ms: 6,
    }
}

fn table() -> TableName {
    "t".parse().unwrap()
}

fn key() -> Key {
    Key::new(b"k").unwrap()
}

fn record_key() -> RecordKey {
    RecordKey::new(&table(), &key())
}

fn record() -> Record {
    Record {
        rank: Rank { accepted: EPOCH, version: VERSION },
        content: Content::Value("v".into()),
        expires_ms: Some(8),
    }
}

fn place() -> Place {
    Place { value: Scalar::Real(0.5), key: "k".into() }
}

fn row() -> Row {
    Row { place: place(), value: "v".into(), version: VERSION, expires_ms: Some(8) }
}

fn sort(by: By) -> Box<Sort> {
    Box::new(Sort {
        table: table(),
        by,
        values: Bounds {
            from: Some(Scalar::Integer(-1)),
            to: Some(Scalar::Text("x".into())),
            prefix: None,
        },
        filter: Some("f".into()),
        order: Order { values_descend: true, keys_descend: false },
        after: Some(Place { value: Scalar::Null, ..place() }),
        limit: Some(4),
        scored: true,
        timeout_ms: 5,
    })
}

fn client_requests() -> Vec<client::Request> {
    let write = |content, condition| Operation::Write {
        table: table(),
        key: key(),
        content,
        condition: Some(condition),
        expiry: Some(Expiry::AfterMs(8)),
    };
    let query = |kind| Operation::Query {
        query: Query { table: table(), filter: Some("f".into()), allow_partial: true, kind }.into(),
        cursor: Some("c".into()),
    };
    let [from, to, prefix] = ["a", "b", "p"].map(|text| Some(text.into()));
    let range = Range {
        by: Some("n".into()),
        from,
        to,
        prefix,
        text: true,
        after: Some(key()),
        cursor: Some("c".into()),
        limit: Some(3),
        reverse: false,
    };
    let top_k =
        |algorithm| QueryKind::TopK(TopK { k: 3, by: "n".into(), ascending: true, algorithm });
    let operations = [
        Operation::Get { table: table(), key: key(), stale: true },
        write(record().content, Condition::Absent),
        write(Content::Tombstone, Condition::Present),
        write(Content::Tombstone, Condition::Version(VERSION)),
        Operation::PutMany {
            table: table(),
            records: vec![(key(), "v".into(), Some(Expiry::AtMs(8)))],
        },
        query(QueryKind::Range(range)),
        query(top_k(Algorithm::Auto)),
        query(top_k(Algorithm::Fd)),
        Operation::Locate { table: table(), key: key() },
        Operation::Status,
        Operation::Leave { force: true },
        Operation::Recover(Json(Default::default())),
        Operation::Expire {
            table: table(),
            key: key(),
            expiry: Some(Expiry::AfterMs(8)),
            condition: Some(Condition::Version(VERSION)),
        },
        Operation::Time,
    ];
    operations.map(|operation| client::Request { timeout_ms: 9, operation }).into()
}

fn client_responses() -> Vec<client::Response> {
    use ErrorKind::*;
    let page = Page {
        rows: vec![row()],
        cursor: Some("c".into()),
        missing: vec![prefix()],
        explain: Json(Default::default()),
    };
    let answers = [
        Answer::Value(record().into_live()),
        Answer::Written(VERSION),
        Answer::Done,
        Answer::Page(page),
        Answer::Location(Json(Default::default())),
        Answer::Status(Json(Default::default())),
        Answer::Leaving { shards: 1 },
        Answer::Time { unix_ms: 6 },
    ];
    let errors = [Invalid, TooLarge, ConditionFailed, Unavailable, OutcomeUnknown, Denied]
        .map(|kind| Err(Error::new(kind, "m")));
    let respond = |outcome| client::Response { outcome, shortcut: Some((prefix(), peer())) };
    answers.map(Ok).into_iter().chain(errors).map(respond).collect()
}

fn peer_requests() -> Vec<peer::Request> {
    use ReplicationRequest as Replication;
    let route = |routing, errand| {
        OverlayRequest::Route(Route { target: ID, routing, visited: vec![ID], errand })
    };
    let overlay = [
        OverlayRequest::Heartbeat(Some(pulse(Mode::Serving))),
        OverlayRequest::Admit(pulse(Mode::Leaving)),
        OverlayRequest::Leaves,
        OverlayRequest::Rows,
        route(Routing::Pastry, Errand::Nothing),
        route(Routing::Chord, Errand::Publish(pointer())),
        route(Routing::Chord, Errand::Find),
    ];
    let fenced = |request| Replication::Fenced { shard: shard().id, round: 3, request };
    let open = |purpose| {
        Replication::Transfer(1, Transfer::Open { shards: vec![shard()], bytes: 2, purpose })
    };
    let replication = [
        Replication::Where(ID),
        Replication::Announce(pointer()),
        Replication::Nudge(shard().id),
        Replication::Survey(shard().id),
        fenced(Fenced::Promise),
        fenced(Fenced::Digest),
        fenced(Fenced::Compare(Compare::List { buckets: vec![1, 255], after: Some(record_key()) })),
        fenced(Fenced::Fetch(vec![RecordKey::plan(prefix())])),
        fenced(Fenced::Stamps(vec![record_key()])),
        fenced(Fenced::Accept(vec![(record_key(), record())])),
        fenced(Fenced::Purge(vec![(record_key(), record().stamp())])),
        Replication::Confirm(vec![(shard().id, 3)]),
        open(Purpose::CopyAhead),
        open(Purpose::HandOver),
        open(Purpose::CatchUp),
        Replication::Transfer(1, Transfer::Compare(prefix(), Compare::Buckets)),
        Replication::Transfer(1, Transfer::Stage(vec![(record_key(), Some(record()))])),
        Replication::Transfer(1, Transfer::Install(vec![(prefix(), 1 << 100)])),
        Replication::Transfer(1, Transfer::Abandon),
        Replication::Retire(shard().id),
        Replication::Read { key: record_key(), have: Some(VERSION) },
        Replication::ReadStale(record_key()),
        Replication::Rebuild(vec![shard()]),
        Replication::Propose(vec![
            peer::Proposal { shard: shard().id, round: 3, records: vec![(record_key(), record())] }
                .into(),
        ]),
        Replication::Vouch(vec![(prefix(), 1 << 100)]),
    ];
    let (quota, [from, to, after]) =
        (Quota { rows: 1, bytes: 2 }, ["a", "b", "c"].map(|text| Some(text.into())));
    let scan = Scan {
        table: table(),
        keys: Bounds { from, to, prefix: None },
        after,
        reverse: true,
        filter: None,
        quota,
    };
    let queries = [
        QueryRequest::Scan { within: vec![prefix()], scan: scan.into() },
        QueryRequest::Sort { within: vec![prefix()], sort: sort(By::Column("n".into())) },
        QueryRequest::ReadRun { run: 1, after: Some(place()), quota },
        QueryRequest::ReleaseRun(1),
    ];
    let questions =
        [Question::Census, Question::Sort(sort(By::Expression("n".into()))), Question::Attend(1)];
    (overlay.map(peer::Request::Overlay).into_iter())
        .chain(replication.map(peer::Request::Replication))
        .chain(queries.map(peer::Request::Query))
        .chain(questions.map(|question| peer::Request::Broadcast { until: ID, question }))
        .collect()
}

fn peer_responses() -> Vec<peer::Response> {
    use WriteOutcome::*;
    use peer::Response as R;
    let examined =
        Examined { rows: 1, columns_found: vec!["a".into()], columns_sampled: vec!["b".into()] };
    let batch = Batch { rows: vec![row()], frontier: Some(place()), examined: examined.clone() };
    let run = Run { holder: ID, id: 1, rows: 2, scores: vec![(Scalar::Integer(3), 4)] };
    let keeps = vec![KeeperReport { pointer: pointer(), lagging: vec![ID], changing: true }];
    let report = NodeReport {
        release: "1".into(),
        peer: peer(),
        mode: Mode::Serving,
        has_room: true,
        attended: 1,
        peers: 2,
        holds: vec![Holding {
            shard: shard(),
            records: 3,
            planned: Some(shard().members),
            is_superseded: true,
        }],
        keeps,
        down: vec![(peer(), "m".into())],
        clock_error_ms: -1,
        set_aside: Vec::new(),
    };
    let standing = |role| R::Standing(Standing { promised_round: 3, role });
    vec![
        R::Done,
        R::Refused(Refusal::Promised(EPOCH)),
        R::Refused(Refusal::NotKeeper(Some(pointer()))),
        R::Refused(Refusal::Failed(Error::invalid("m"))),
        R::Pulse(pulse(Mode::Stopping)),
        R::Admission(Admission::Admitted),
        R::Admission(Admission::Clone(peer())),
        R::Admission(Admission::Unreachable("m".into())),
        R::Peers(vec![peer()]),
        R::Routed(Routed { path: vec![peer()], around: Vec::new(), found: Some(pointer()) }),
        R::Pointer(None),
        standing(Role::Leads),
        standing(Role::Follows(ID)),
        standing(Role::Free),
        standing(Role::Unwilling),
        R::Digest(1),
        R::Buckets(vec![1]),
        R::Stamps(vec![(record_key(), record().stamp())]),
        R::Listed { stamps: vec![(record_key(), record().stamp())], is_last: true },
        R::Records(vec![(record_key(), None)]),
        R::Confirmed(vec![None, Some(Refusal::Mark(2))]),
        R::Opened(vec![prefix()]),
        R::Unchanged,
        R::Value(record().into_live()),
        R::Written(vec![Chosen(VERSION), ConditionFailed(None), NotStamped, Unknown]),
        R::Scanned { covered: vec![prefix()], batch: batch.clone() },
        R::Sorted(Sorted { runs: vec![run], covered: vec![prefix()], nodes: vec![ID], examined }),
        R::Batch(batch),
        R::Census(vec![report]),
        R::Vouched(vec![prefix()]),
    ]
}

fn pinned(section: &str) -> Vec<Vec<u8>> {
    let lines = PINNED
        .lines()
        .skip_while(|line| *line != section)
        .skip(1)
        .take_while(|line| !line.is_empty());
    let byte =
        |digits: &[u8]| u8::from_str_radix(std::str::from_utf8(digits).unwrap(), 16).unwrap();
    lines.map(|line| line.as_bytes().chunks(2).map(byte).collect()).collect()
}

/// Reports may gain fields, so the pinned bytes must decode to the messages, not the reverse.
fn assert_pinned<T: Serialize + DeserializeOwned + PartialEq + Debug>(
    section: &str,
    messages: &[T],
) {
    let hex = |message| format!("{:x}\n", codec::encode(message));
    let decoded: Result<Vec<T>, _> =
        pinned(section).iter().map(|bytes| codec::decode(bytes)).collect();
    assert!(
        decoded.is_ok_and(|decoded| decoded == messages),
        "{section}\n{}",
        messages.iter().map(hex).collect::<String>()
    );
}

#[test]
fn client_requests_keep_their_bytes() {
    assert_pinned("client requests", &client_requests());
}

#[test]
fn client_responses_keep_their_bytes() {
    assert_pinned("client responses", &client_responses());
}

#[test]
fn peer_requests_keep_their_bytes() {
    assert_pinned("peer requests", &peer_requests());
}

#[test]
fn peer_responses_keep_their_bytes() {
    assert_pinned("peer responses", &peer_responses());
}

#[test]
fn plans_keep_their_bytes() {
    assert_pinned("plans", &[Plan::Move(shard().members), Plan::Split]);
}

#[test]
fn a_claimed_length_allocates_nothing() {
    let huge = codec::encode(&(1_u64 << 40));
    assert!(codec::decode::<Bytes>(&huge).is_err());
    assert!(codec::decode::<String>(&huge).is_err());
    let list = |length| codec::encode(&peer::Response::Confirmed(vec![None; length]));
    assert!(codec::decode::<peer::Response>(&list(limits::LIST_ELEMENTS)).is_ok());
    assert!(codec::decode::<peer::Response>(&list(limits::LIST_ELEMENTS + 1)).is_err());
}

/// Whatever decodes is a valid message, so it survives another round trip.
fn decodes_or_is_refused<T: Serialize + DeserializeOwned + PartialEq + Debug>(bytes: &[u8]) {
    if let Ok(message) = codec::decode::<T>(bytes) {
        assert_eq!(codec::decode::<T>(&codec::encode(&message)).unwrap(), message);
    }
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_request_decodes_or_is_refused(
        mut bytes in prop::sample::select(["client requests", "peer requests", "index requests", "watch operations", "watch requests"].map(pinned).concat()),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        decodes_or_is_refused::<client::Request>(&bytes);
        decodes_or_is_refused::<peer::Request>(&bytes);
    }
}
