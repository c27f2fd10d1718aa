//! Which role may ask for what.

use kruh_proto::{
    Content,
    access::Role,
    client::{IndexOperation, Operation},
    query::QueryKind,
    select,
    txn::{Action, Step},
};

/// The name of an operation in metrics and messages, and the least role that may ask for it.
pub(super) fn name_and_role(operation: &Operation) -> (&'static str, Role) {
    match operation {
        Operation::Get { .. } | Operation::JoinedGets { .. } | Operation::UnconfirmedGet { .. } => {
            ("get", Role::Read)
        }
        Operation::ReadKeys(_) | Operation::Absence { .. } => ("txn", Role::Read),
        // A turn holds up other writers.
        Operation::GetInTurn(_) => ("get", Role::Write),
        Operation::EndTurn(_) => ("end_turn", Role::Write),
        Operation::ListKeys { .. } => ("scan", Role::Read),
        Operation::Witness(_) => ("witness", Role::Read),
        Operation::Write { content: Content::Value(_), .. } | Operation::JoinedPuts { .. } => {
            ("put", Role::Write)
        }
        Operation::Write { content: Content::Tombstone, .. } => ("delete", Role::Write),
        Operation::Transact(transaction) if transaction.only_reads() => ("txn", Role::Read),
        Operation::Transact(transaction) => match &transaction.steps[..] {
            [Step { action: Action::Put(..), .. }] => ("put", Role::Write),
            [Step { action: Action::Delete, .. }] => ("delete", Role::Write),
            [Step { action: Action::Expire(_), .. }] => ("expire", Role::Write),
            [Step { action: Action::Add(_), .. }] => ("add", Role::Write),
            _ => ("txn", Role::Write),
        },
        Operation::PutMany { .. } | Operation::MarkTable(_) => ("put_many", Role::Write),
        Operation::DeletePrefix { .. } => ("delete_prefix", Role::Write),
        Operation::Query { query, .. } => match query.kind {
            QueryKind::Range(_) => ("range", Role::Read),
            QueryKind::TopK(_) => ("topk", Role::Read),
        },
        Operation::Select(select::Request::Change(_)) => ("change", Role::Write),
        Operation::Select(_) => ("query", Role::Read),
        Operation::OpenSnapshot => ("snapshot", Role::Read),
        Operation::Watch(_) => ("watch", Role::Read),
        Operation::Locate { .. } => ("locate", Role::Read),
        Operation::Status | Operation::Ring | Operation::Time => ("status", Role::Read),
        Operation::Tables { .. } => ("tables", Role::Read),
        Operation::Index(IndexOperation::List) => ("index", Role::Read),
        Operation::Index(_) => ("index", Role::Write),
        Operation::Leave { .. } => ("leave", Role::Admin),
        Operation::Scrub(_) => ("scrub", Role::Admin),
        Operation::Recover(_) => ("recover", Role::Admin),
        Operation::Token(_) => ("token", Role::Admin),
    }
}
