//! Which role may ask for what, and which tables that touches.

use kruh_proto::{
    Content, Error,
    access::{Role, Scope},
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

/// Fails if the operation names a table outside `scope`. Each operation is listed, so that no new one is let through unseen.
pub(super) fn check_tables(operation: &Operation, scope: &Scope) -> Result<(), Error> {
    match operation {
        Operation::Get { table, .. }
        | Operation::JoinedGets { table, .. }
        | Operation::UnconfirmedGet { table, .. }
        | Operation::Absence { table, .. }
        | Operation::ListKeys { table, .. }
        | Operation::Locate { table, .. }
        | Operation::Write { table, .. }
        | Operation::JoinedPuts { table, .. }
        | Operation::PutMany { table, .. }
        | Operation::MarkTable(table)
        | Operation::DeletePrefix { table, .. }
        | Operation::Index(
            IndexOperation::Create { table, .. } | IndexOperation::Drop { table, .. },
        ) => scope.check(table),
        Operation::GetInTurn(turn) | Operation::EndTurn(turn) => scope.check(&turn.table),
        Operation::ReadKeys(keys) => keys.iter().try_for_each(|(table, ..)| scope.check(table)),
        Operation::Transact(transaction) => {
            transaction.steps.iter().try_for_each(|step| scope.check(&step.table))
        }
        Operation::Query { query, .. } => scope.check(&query.table),
        Operation::Watch(poll) => scope.check(&poll.topic.table),
        // A statement takes the scope along, since only its planner knows which of its names are stored tables.
        Operation::Select(_) => Ok(()),
        // The other tables are left out of these answers.
        Operation::Tables { .. }
        | Operation::Index(IndexOperation::List)
        | Operation::Status
        | Operation::Ring => Ok(()),
        Operation::Witness(_) | Operation::OpenSnapshot | Operation::Time => Ok(()),
        // These need the role admin, which is for all tables.
        Operation::Leave { .. }
        | Operation::Scrub(_)
        | Operation::Recover(_)
        | Operation::Token(_) => Ok(()),
    }
}
