//! The messages about indexes and tables.

use kruh_proto::client::IndexOperation;

use super::*;

#[test]
fn client_messages_keep_their_bytes() {
    let top_k = |algorithm| {
        let kind = QueryKind::TopK(TopK { k: 3, by: "n".into(), ascending: true, algorithm });
        let query = Query {
            table: table(),
            filter: None,
            allow_partial: false,
            isolation: Isolation::Snapshot,
            kind,
        };
        Operation::Query { query: query.into(), cursor: None }
    };
    let operations = [
        top_k(Algorithm::Ta),
        top_k(Algorithm::Bpa),
        top_k(Algorithm::Tput),
        Operation::Tables { isolation: Isolation::Snapshot, after: Some(table()) },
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
