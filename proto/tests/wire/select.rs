//! The messages of SQL statements.

use kruh_proto::{Prefix, Scalar, client, report::Json, select::*};

use super::assert_pinned;

const CURSOR: Cursor = Cursor { session: 300, page: 2 };

fn values() -> Vec<Scalar> {
    vec![Scalar::Null, Scalar::Integer(-2), Scalar::Real(0.5), Scalar::Text("t".into())]
}

#[test]
fn client_requests_keep_their_bytes() {
    let start = |join| {
        let (memory_bytes, deadline_ms) = (Some(4), Some(5));
        Request::Start(Select {
            sql: "S".into(),
            parameters: vec![
                (None, Scalar::Boolean(true)),
                (Some("n".into()), Scalar::Json("[]".into())),
            ],
            allow_partial: true,
            isolation: kruh_proto::query::Isolation::Current,
            join,
            memory_bytes,
            deadline_ms,
            scope: kruh_proto::access::Scope::AllTables,
        })
    };
    let mut requests = Vec::from([Join::Auto, Join::Broadcast, Join::Rehash].map(start));
    requests.extend([
        Request::Next(CURSOR),
        Request::Close(CURSOR),
        Request::Change(Select::default()),
    ]);
    assert_pinned(
        "statements",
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
        changes_rows: true,
    };
    assert_pinned("pages of statements", &[client::Answer::Selected(page)]);
}
