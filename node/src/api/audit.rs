//! The log's lines on who has asked for a destructive or administrative act, and who was refused.
//!
//! An act is logged before it begins, so that neither a crash nor a client that leaves can hide it. No line has a value,
//! a statement's text or a secret.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use kruh_proto::{
    Error, TableName,
    access::{Grant, TokenId, TokenOperation},
    client::{IndexOperation, Operation},
};
use parking_lot::Mutex;

use crate::platform::Env;

/// One caller's refusals are logged up to this number in each period.
const REFUSALS_IN_PERIOD: u64 = 10;
const PERIOD: Duration = Duration::from_secs(60);
/// So many acts are remembered, in case they go on in further requests.
const REMEMBERED_ACTS: usize = 64;
/// A longer prefix or column is cut.
const QUOTED_BYTES: usize = 100;

pub(crate) struct Audit {
    env: Env,
    has_secret: bool,
    /// Each line with its time.
    acts: Mutex<VecDeque<(String, Duration)>>,
    /// Those who have shown no valid token share the key `None`.
    refusals: Mutex<BTreeMap<Option<TokenId>, Refusals>>,
}

struct Refusals {
    period_ends: Duration,
    count: u64,
}

impl Audit {
    pub fn new(env: Env, has_secret: bool) -> Self {
        Self { env, has_secret, acts: Mutex::default(), refusals: Mutex::default() }
    }

    /// Logs a request that has been allowed, if it is such an act.
    pub fn note_request(&self, grant: Option<&Grant>, operation: &Operation) {
        let Some(act) = describe(operation) else { return };
        let line = format!("{} asks to {act}", self.caller(grant));
        let now = self.env.now();
        let mut acts = self.acts.lock();
        let is_logged = acts.iter().any(|(earlier, at)| *earlier == line && now < *at + PERIOD);
        if is_logged && may_continue_an_act(operation) {
            return;
        }
        tracing::info!("audit: {line}");
        acts.truncate(REMEMBERED_ACTS - 1);
        acts.push_front((line, now));
    }

    /// Logs an `UPDATE` or a `DELETE` that locks its tables to search them.
    pub fn note_search(&self, grant: Option<&Grant>, table: &TableName) {
        let caller = self.caller(grant);
        tracing::info!(
            "audit: {caller} asks to update or delete rows of the table \"{table}\" by a search"
        );
    }

    /// There is no `grant` for a `token` that has ended.
    pub fn note_refusal(&self, token: Option<TokenId>, grant: Option<&Grant>, cause: &Error) {
        let now = self.env.now();
        let mut refusals = self.refusals.lock();
        refusals.retain(|_, refusals| now < refusals.period_ends);
        let Refusals { count, .. } =
            refusals.entry(token).or_insert(Refusals { period_ends: now + PERIOD, count: 0 });
        *count += 1;
        if *count > REFUSALS_IN_PERIOD {
            return;
        }
        let caller = match (token, grant) {
            (None, _) => "a caller without a valid token".to_owned(),
            (Some(id), None) => format!("token {id}"),
            (Some(_), grant) => self.caller(grant),
        };
        let notice = if *count == REFUSALS_IN_PERIOD {
            "; its further refusals are not logged for up to a minute"
        } else {
            ""
        };
        tracing::info!("audit: refused {caller}: {cause}{notice}");
    }

    fn caller(&self, grant: Option<&Grant>) -> String {
        match grant {
            Some(Grant { id, name, .. }) if name.is_empty() => format!("token {id}"),
            Some(Grant { id, name, .. }) => format!("token {id} ({name:?})"),
            None if self.has_secret => "a holder of the secret".to_owned(),
            None => "a client".to_owned(),
        }
    }
}

fn describe(operation: &Operation) -> Option<String> {
    Some(match operation {
        Operation::DeletePrefix { table, prefix, even_if_changed, .. } if prefix.is_empty() => {
            let verb = if *even_if_changed { "flush" } else { "drop" };
            format!("{verb} the table \"{table}\"")
        }
        Operation::DeletePrefix { table, prefix, .. } => {
            format!("delete the keys that start with {} in the table \"{table}\"", quote(prefix))
        }
        Operation::Index(IndexOperation::Create { table, column, .. }) => {
            format!("create an index on {} in the table \"{table}\"", quote(column.as_bytes()))
        }
        Operation::Index(IndexOperation::Drop { table, column }) => {
            format!("drop the index on {} in the table \"{table}\"", quote(column.as_bytes()))
        }
        Operation::Token(TokenOperation::Create { role, scope, name, .. }) => {
            let name = quote(name.as_bytes());
            format!("create the token {name} with the role {role} for {scope}")
        }
        Operation::Token(TokenOperation::Revoke(id)) => format!("revoke token {id}"),
        Operation::Leave { force: false } => "have this node leave".to_owned(),
        Operation::Leave { force: true } => "have this node leave by force".to_owned(),
        Operation::Scrub(number) => format!("run scrub {number:x}"),
        Operation::Recover(_) => "recover the lost shards".to_owned(),
        _ => return None,
    })
}

/// Whether the request may be for an act's next page, or for its progress.
fn may_continue_an_act(operation: &Operation) -> bool {
    matches!(
        operation,
        Operation::DeletePrefix { cursor: Some(_), .. }
            | Operation::Leave { .. }
            | Operation::Scrub(_)
    )
}

fn quote(text: &[u8]) -> String {
    let ending = if text.len() > QUOTED_BYTES { "…" } else { "" };
    format!("{:?}{ending}", String::from_utf8_lossy(&text[..text.len().min(QUOTED_BYTES)]))
}
