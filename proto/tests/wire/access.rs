//! The messages about tokens.

use kruh_proto::access::{Grant, Role, Scope, TokenId, TokenOperation};

use super::*;

#[test]
fn token_messages_keep_their_bytes() {
    let create = |role| TokenOperation::Create {
        role,
        scope: Scope::AllTables,
        name: "n".into(),
        ttl_ms: Some(8),
    };
    let others = [TokenOperation::List, TokenOperation::Revoke(TokenId(5))];
    let operations = [Role::Read, Role::Write, Role::Admin].map(create).into_iter().chain(others);
    assert_pinned("token operations", &operations.map(Operation::Token).collect::<Vec<_>>());

    let (id, role, name) = (TokenId(5), Role::Write, "n".into());
    let grant = Grant {
        id,
        role,
        scope: Scope::Tables(vec![table()]),
        name,
        created_ms: 7,
        expires_ms: Some(8),
    };
    assert_pinned(
        "token answers",
        &[Answer::Token("t".into(), grant.clone()), Answer::Grants(vec![grant])],
    );
    assert_eq!(RecordKey::own(kruh_proto::OwnRecord::Grants, &[]).bytes()[..], [4]);
}
