//! The messages about indexes, tables and rows by key. The catalog and trie nodes in them are also
//! stored in these bytes.

use kruh_proto::index::*;

use super::*;

fn entry(value: Scalar) -> Entry {
    Entry::new(&value, &key())
}

fn index() -> Index {
    Index { id: 5, table: table(), column: "n".into() }
}

fn split() -> Split {
    let values = [Scalar::Null, Scalar::Integer((1 << 60) + 1), Scalar::Text("a\0".into())];
    Split { entries: values.map(|value| (entry(value), VERSION)).into(), cuts: vec![" ".into()] }
}

#[test]
fn client_messages_keep_their_bytes() {
    let top_k = |algorithm| {
        let kind = QueryKind::TopK(TopK { k: 3, by: "n".into(), ascending: true, algorithm });
        let query = Query { table: table(), filter: None, allow_partial: false, kind };
        Operation::Query { query: query.into(), cursor: None }
    };
    let operations = [
        top_k(Algorithm::Ta),
        top_k(Algorithm::Bpa),
        top_k(Algorithm::Tput),
        Operation::Tables { after: Some(table()) },
        Operation::Index(IndexOperation::Create {
            table: table(),
            column: "n".into(),
            force: true,
        }),
        Operation::Index(IndexOperation::Drop { table: table(), column: "n".into() }),
        Operation::Index(IndexOperation::List),
    ];
    assert_pinned("index operations", &operations);
    let answers = [
        Answer::Tables(Json(vec![Default::default()])),
        Answer::Indexes(Json(vec![Default::default()])),
    ];
    assert_pinned("index answers", &answers);
}

#[test]
fn peer_messages_keep_their_bytes() {
    let steps = [
        Step::Read,
        Step::Edit(Edit::Insert, vec![(entry(Scalar::Real(-0.5)), VERSION)]),
        Step::Edit(Edit::Remove, Vec::new()),
        Step::Create(split().entries),
        Step::Seal,
    ];
    let catalog = Catalog { revision: 6, indexes: vec![index()], building: vec![5], spread: 4 };
    let fetch = Fetch {
        table: table(),
        keys: vec![key()],
        by: By::Column("n".into()),
        filter: Some("f".into()),
        bytes: 9,
    };
    let write = Write::new(record_key(), Content::Tombstone);
    let requests = [
        peer::Request::Write { writes: vec![write], patience_ms: 9 },
        peer::Request::Index(IndexRequest::Steps(5, steps.map(|step| (Span::all(), step)).into())),
        peer::Request::Index(IndexRequest::Register { within: vec![prefix()], catalog }),
        peer::Request::Index(IndexRequest::Suspect(index(), vec![entry(Scalar::Null)])),
        peer::Request::Query(QueryRequest::Describe {
            within: vec![prefix()],
            table: table(),
            names: vec!["n".into()],
            after: Some(key()),
        }),
        peer::Request::Query(QueryRequest::Tables { within: vec![prefix()], after: Some(table()) }),
        peer::Request::Query(QueryRequest::Fetch(fetch.into())),
    ];
    assert_pinned("index requests", &requests);

    let stepped = [
        Stepped::Done(Some(split())),
        Stepped::Found(Some(TrieNode::Leaf(split().entries))),
        Stepped::Found(Some(TrieNode::Splitting(split()))),
        Stepped::Found(Some(TrieNode::Inner(split().cuts))),
        Stepped::Dropped,
    ];
    let found = Some((record().rank, Scalar::Integer(1)));
    let fetched = Fetched {
        shard: prefix(),
        issued: VERSION,
        ticket: VERSION,
        stability: Stability::Movable,
        found,
        value: Some("v".into()),
        expires_ms: Some(8),
    };
    let responses = [
        peer::Response::Tables { covered: vec![prefix()], sizes: vec![(table(), 1, 2)] },
        peer::Response::Stepped(stepped.map(Some).into()),
        peer::Response::Registered { covered: vec![prefix()], unbuilt: vec![(5, 0.5)] },
        peer::Response::Fetched { rows: vec![Some(fetched), None], examined: Examined::default() },
    ];
    assert_pinned("index responses", &responses);
}

#[test]
fn records_keep_their_keys_and_positions() {
    let keys = [
        RecordKey::catalog(),
        RecordKey::registration(prefix()),
        RecordKey::trie_node(5, &Span::all()),
    ];
    assert_pinned("index keys", &keys.map(|key| (key.position(), key)));
}
