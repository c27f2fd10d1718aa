//! The bytes of clients' messages in protocol version 8, and what the decoder makes of damaged ones.

#[path = "wire/access.rs"]
mod access_control;
#[path = "wire/index.rs"]
mod indexes;
#[path = "wire/select.rs"]
mod statements;
#[path = "wire/watch.rs"]
mod watches;

use std::fmt::Debug;

use bytes::Bytes;
use kruh_proto::{
    client::{self, Answer, Operation},
    query::*,
    report::Json,
    txn::{Action, Add, Outcome, RequestId, Step, Transaction},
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

fn table() -> TableName {
    "t".parse().unwrap()
}

fn key() -> Key {
    Key::new(b"k").unwrap()
}

fn live() -> Live {
    Live { version: VERSION, value: "v".into(), expires_ms: Some(8) }
}

fn place() -> Place {
    Place { value: Scalar::Real(0.5), key: "k".into() }
}

fn row() -> Row {
    Row { place: place(), value: "v".into(), version: VERSION, expires_ms: Some(8) }
}

/// Receipts keep a hash of the steps' bytes. If those change, a repeat across the upgrade is refused.
fn transaction() -> Transaction {
    let expiry = Some(Expiry::AfterMs(8));
    let [min, max] = [0, 9].map(|bound| Some(Scalar::Integer(bound)));
    let add =
        Add { by: Scalar::Real(0.5), field: Some("f".into()), min, max, expiry, is_strict: true };
    let actions = [
        Action::Get,
        Action::Check,
        Action::CheckPrefixAbsent,
        Action::Put("v".into(), expiry),
        Action::Delete,
        Action::Add(add.into()),
        Action::Expire(expiry),
        Action::CheckNoOtherKeys,
    ];
    let step =
        |action| Step { table: table(), key: key(), condition: Some(Condition::Present), action };
    Transaction { steps: actions.map(step).into(), id: Some(RequestId::new(b"i").unwrap()) }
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
        query: Query {
            table: table(),
            filter: Some("f".into()),
            allow_partial: true,
            isolation: Isolation::Within(4),
            kind,
        }
        .into(),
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
        write(Content::Value("v".into()), Condition::Absent),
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
        Operation::Transact(transaction()),
        Operation::Time,
        Operation::Scrub(7),
        Operation::OpenSnapshot,
        Operation::ReadKeys(vec![(table(), key(), true)]),
        Operation::GetInTurn(client::Turn { table: table(), key: key(), ticket: 7 }),
        Operation::EndTurn(client::Turn { table: table(), key: key(), ticket: 7 }),
        Operation::ListKeys { table: table(), from: 7, count: 3 },
        Operation::JoinedGets { table: table(), keys: vec![key()] },
        Operation::JoinedPuts { table: table(), records: vec![(key(), "v".into(), None)] },
        Operation::UnconfirmedGet { table: table(), key: key() },
        Operation::Witness(peer().id),
        Operation::Absence { table: table(), key: key() },
        Operation::MarkTable(table()),
        write(Content::Tombstone, Condition::AbsentSince(VERSION)),
    ];
    operations.map(|operation| client::Request { timeout_ms: 9, operation }).into()
}

fn client_responses() -> Vec<client::Response> {
    use ErrorKind::*;
    let page = Page {
        rows: kruh_proto::PackedRows::pack(&[row()]),
        cursor: Some("c".into()),
        session: Some(select::Cursor { session: 300, page: 2 }),
        missing: vec![prefix()],
        explain: Json(Default::default()),
    };
    let term = client::Term { shard: prefix(), epoch: VERSION.parts().0 };
    let shortcut = client::Shortcut { shard: prefix(), keeper: peer(), witness: Some(peer()) };
    let answers = [
        Answer::Value(Some(live())),
        Answer::Written(VERSION),
        Answer::Done,
        Answer::Page(page),
        Answer::Location(Json(Default::default())),
        Answer::Status(Json(Default::default())),
        Answer::Leaving { shards: 1 },
        Answer::Time { unix_ms: 6 },
        Answer::Snapshot(select::Cursor { session: 4, page: 0 }),
        Answer::Outcomes(vec![
            Outcome::Found(Some(live())),
            Outcome::Done,
            Outcome::Written(VERSION),
            Outcome::Added(VERSION, Scalar::Integer(1)),
        ]),
        Answer::Values(vec![None, Some(None), Some(Some(live()))]),
        Answer::Versions(vec![None, Some(Ok(VERSION)), Some(Err(Error::outcome_unknown("x")))]),
        Answer::Unconfirmed(Some((term, Some(live())))),
        Answer::Witnessed(Some(term)),
        Answer::AllWritten(vec![shortcut.clone()]),
        Answer::Records(vec![None, Some(live())]),
        Answer::Keys(client::KeyPage { keys: vec!["k".into()], next: Some(8) }),
        Answer::Absence(Some(client::Absence { since: Version::ZERO, until: VERSION })),
    ];
    let errors = [Invalid, TooLarge, ConditionFailed, Unavailable, OutcomeUnknown, Denied]
        .map(|kind| Err(Error::new(kind, "m")));

    let respond = |outcome| client::Response { outcome, shortcut: Some(shortcut.clone()) };
    answers.map(Ok).into_iter().chain(errors).map(respond).collect()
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
fn a_claimed_length_allocates_nothing() {
    let huge = codec::encode(&(1_u64 << 40));
    assert!(codec::decode::<Bytes>(&huge).is_err());
    assert!(codec::decode::<String>(&huge).is_err());
    let list = |length| codec::encode(&vec![Scalar::Null; length]);
    assert!(select::Tuple::unpack(&list(limits::LIST_ELEMENTS)).is_ok());
    assert!(select::Tuple::unpack(&list(limits::LIST_ELEMENTS + 1)).is_err());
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
        mut bytes in prop::sample::select(["client requests", "index operations", "watch operations"].map(pinned).concat()),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        decodes_or_is_refused::<client::Request>(&bytes);

    }
}
