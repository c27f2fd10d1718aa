//! What a node does for a client, whichever front end the request came through.
//!
//! Every front end turns its requests into a `kruh_proto::client::Operation`, so roles and tables are checked, acts are logged and
//! metrics are counted here, once. Nothing here knows of HTTP or of links.

mod audit;
mod awaited;
mod bulk;
mod census;
mod changes;
mod grants;
mod indexes;
mod joined;
mod leave;
mod listing;
mod locate;
mod mend;
mod policy;
mod recover;
mod scrub;
mod status;
mod tokens;
mod turns;
mod witness;

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use kruh_messages::{Write, engine::MarkTable, replication::FindAbsence};
use kruh_proto::{
    Error, ErrorKind, Key, Live, RecordKey, TableName,
    access::{Grant, Role, Scope, TokenId},
    client::{Answer, Operation, Request, Response},
    limits,
    link::Served,
    query::Isolation,
    report::{Json, Ring, TableSize},
    select,
    txn::{Outcome, Transaction},
};

pub(crate) use self::{
    audit::Audit,
    census::Reporter,
    changes::Changer,
    joined::Joined,
    leave::{Departure, Reason},
    listing::Lister,
    locate::Locator,
    mend::Mender,
    tokens::Tokens,
    turns::Turns,
    witness::Witness,
};
use crate::{
    engine::Engine,
    index::IndexCatalog,
    peers::ClusterClock,
    platform::{Env, Failure},
    router::Routers,
    txn::Plan,
    watch::Polls,
};

pub(crate) struct Api {
    pub env: Env,
    pub clock: Arc<ClusterClock>,
    pub routers: Routers,
    pub catalog: Arc<IndexCatalog>,
    pub engine: Arc<Engine>,
    pub changer: Changer,
    pub polls: Arc<Polls>,
    pub tokens: Arc<Tokens>,
    pub audit: Audit,
    pub reporter: Arc<Reporter>,
    pub locator: Locator,
    pub joined: Joined,
    pub lister: Lister,
    pub turns: Arc<Turns>,
    pub witness: Witness,
    pub departure: Arc<Departure>,
    /// The depth at which `recover` cuts a part of the ring of which nothing is left.
    pub first_depth: u8,
}

impl Api {
    /// A caller without a `token` may do anything.
    pub async fn serve(&self, request: Request, token: Option<TokenId>) -> Response {
        let position = match &request.operation {
            Operation::Get { table, key, stale: false } | Operation::Write { table, key, .. } => {
                Some(RecordKey::position_in(table, key))
            }
            Operation::Transact(transaction) => transaction.first_key().map(|key| key.position()),
            _ => None,
        };
        let (name, needed) = policy::name_and_role(&request.operation);
        let began = self.env.now();
        let deadline = began.saturating_add(Duration::from_millis(request.timeout_ms));
        let waits = request.waits();
        let operation = request.operation;
        let mut outcome = match self.admit(token, needed, Some(&operation), deadline).await {
            Ok(grant) => {
                self.audit.note_request(grant.as_deref(), &operation);
                self.run(operation, grant.as_deref(), deadline).await
            }
            Err(error) => Err(error),
        };
        // A token may have ended during the wait, and then must not learn what has happened since.
        if waits && outcome.is_ok() {
            outcome = self.admit(token, needed, None, deadline).await.and(outcome);
        }
        self.count(name, &outcome, self.env.now() - began);
        Response {
            outcome,
            shortcut: position.and_then(|position| self.routers.router.shortcut(position)),
        }
    }

    /// Fails unless the token is valid, has the role `needed`, and is for the tables that `operation` names.
    pub async fn admit(
        &self,
        token: Option<TokenId>,
        needed: Role,
        operation: Option<&Operation>,
        deadline: Duration,
    ) -> Result<Option<Arc<Grant>>, Error> {
        let Some(id) = token else { return Ok(None) };
        let grant = self.tokens.grant_of(id, deadline).await;
        let grant = grant.inspect_err(|error| self.note_if_refusal(token, None, error))?;
        let allowed = grant.role.check(needed).and_then(|()| {
            operation.map_or(Ok(()), |operation| policy::check_tables(operation, &grant.scope))
        });
        allowed.inspect_err(|error| self.note_if_refusal(token, Some(&grant), error))?;
        Ok(Some(grant))
    }

    fn note_if_refusal(&self, token: Option<TokenId>, grant: Option<&Grant>, error: &Error) {
        if error.kind() == ErrorKind::Denied {
            self.audit.note_refusal(token, grant, error);
        }
    }

    /// Joined requests count one by one, but for those that will be sent again alone.
    fn count(&self, name: &'static str, outcome: &Result<Answer, Error>, took: Duration) {
        let metrics = &self.env.metrics;
        match outcome {
            Ok(Answer::Unconfirmed(None) | Answer::Witnessed(_)) => {}
            Ok(Answer::Values(values)) => {
                metrics.count_requests(name, None, took, values.iter().flatten().count())
            }
            Ok(Answer::Versions(versions)) => {
                let unknown = versions.iter().flatten().filter(|version| version.is_err()).count();
                metrics.count_requests(
                    name,
                    None,
                    took,
                    versions.iter().flatten().count() - unknown,
                );
                metrics.count_requests(name, Some(ErrorKind::OutcomeUnknown), took, unknown);
            }
            _ => metrics.count_requests(name, outcome.as_ref().err().map(Error::kind), took, 1),
        }
    }

    /// Every operation but a plain get is boxed, or each get's future would be as large as the largest.
    async fn run(
        &self,
        operation: Operation,
        grant: Option<&Grant>,
        deadline: Duration,
    ) -> Result<Answer, Error> {
        let scope = scope_of(grant);
        let Routers { reader, writer, .. } = &self.routers;
        Ok(match operation {
            Operation::Get { table, key, stale: false } => {
                Answer::Value(reader.read(&RecordKey::new(&table, &key), deadline).await?)
            }
            Operation::Get { table, key, stale: true } => Answer::Value(
                reader.read_stale(&RecordKey::new(&table, &key), deadline).boxed().await?,
            ),
            Operation::Write { table, key, content, condition, expiry } => {
                content.check_size()?;
                let write = Write { key: RecordKey::new(&table, &key), content, condition, expiry };
                Answer::Written(writer.write_one(write, deadline).boxed().await?)
            }
            Operation::JoinedGets { table, keys } => {
                Answer::Values(self.joined.get(&table, &keys, deadline).boxed().await?)
            }
            Operation::UnconfirmedGet { table, key } => {
                Answer::Unconfirmed(self.witness.read_unconfirmed(&RecordKey::new(&table, &key)))
            }
            Operation::Witness(position) => Answer::Witnessed(self.witness.promised_term(position)),
            Operation::JoinedPuts { table, records } => {
                Answer::Versions(self.joined.put(&table, records, deadline).boxed().await?)
            }
            Operation::ReadKeys(keys) => {
                Answer::Records(self.read_keys(&keys, deadline).boxed().await?)
            }
            Operation::Absence { table, key } => {
                let key = RecordKey::new(&table, &key);
                let find =
                    writer.call_keeper_idempotent(key.position(), deadline, FindAbsence(key));
                Answer::Absence(find.boxed().await?)
            }
            Operation::MarkTable(table) => {
                let position = RecordKey::start_of(&table).position();
                writer.call_keeper_idempotent(position, deadline, MarkTable(table)).boxed().await?;
                Answer::Done
            }
            Operation::GetInTurn(turn) => {
                Answer::Value(self.turns.get(turn, deadline).boxed().await?)
            }
            Operation::EndTurn(turn) => {
                self.turns.end(turn).boxed().await;
                Answer::Done
            }
            Operation::ListKeys { table, from, count } => {
                Answer::Keys(self.lister.list(&table, from, count, deadline).boxed().await?)
            }
            Operation::Transact(transaction) => {
                Answer::Outcomes(self.transact(transaction, deadline).boxed().await?)
            }
            Operation::PutMany { table, records } => Answer::AllWritten(
                bulk::put_many(&self.routers, &self.joined, &table, records, deadline)
                    .boxed()
                    .await?,
            ),
            Operation::Query { query, cursor } => {
                Answer::Page(self.engine.records_page(&query, cursor, deadline).boxed().await?)
            }
            Operation::Locate { table, key } => Answer::Location(Json(
                self.locator.locate(&RecordKey::new(&table, &key), deadline).boxed().await?,
            )),
            Operation::Select(request) => {
                let page = self.statement_page(request, grant, deadline).boxed().await;
                let token = grant.map(|grant| grant.id);
                Answer::Selected(
                    page.inspect_err(|error| self.note_if_refusal(token, grant, error))?,
                )
            }
            Operation::OpenSnapshot => {
                Answer::Snapshot(self.engine.open_snapshot(deadline).boxed().await?)
            }
            Operation::Tables { after, isolation } => {
                Answer::Tables(Json(self.tables(after, isolation, scope, deadline).boxed().await?))
            }
            Operation::Index(operation) => {
                let mut indexes =
                    indexes::run(&self.catalog, &self.engine, operation, deadline).boxed().await?;
                indexes.retain(|index| scope.includes(&index.table));
                Answer::Indexes(Json(indexes))
            }
            Operation::Watch(poll) => Answer::News(self.polls.poll(poll, deadline).boxed().await?),
            Operation::DeletePrefix { table, prefix, cursor, even_if_changed } => {
                bulk::delete_prefix(
                    &self.engine,
                    writer,
                    table,
                    prefix,
                    cursor,
                    even_if_changed,
                    deadline,
                )
                .boxed()
                .await?
            }
            Operation::Status => {
                Answer::Status(Json(self.ring(scope, deadline).boxed().await?.status))
            }
            Operation::Ring => Answer::Ring(Json(self.ring(scope, deadline).boxed().await?)),
            Operation::Time => Answer::Time {
                unix_ms: self.clock.time_before(deadline).boxed().await?.earliest_ms,
            },
            Operation::Token(operation) => self.tokens.run(operation, deadline).boxed().await?,
            Operation::Leave { force } => self.departure.leave(force, deadline).boxed().await?,
            Operation::Scrub(request) => Answer::Scrub(Json(
                scrub::progress(&self.reporter, self.first_depth, request, deadline)
                    .boxed()
                    .await?,
            )),
            Operation::Recover(Json(accepted)) => {
                recover::recover(&self.reporter, self.first_depth, &accepted, deadline)
                    .boxed()
                    .await?;
                Answer::Done
            }
        })
    }

    async fn statement_page(
        &self,
        request: select::Request,
        grant: Option<&Grant>,
        deadline: Duration,
    ) -> Result<select::Page, Error> {
        let scoped = |select| select::Select { scope: scope_of(grant).clone(), ..select };
        match request {
            select::Request::Start(select) => {
                self.engine.first_page(scoped(select), deadline).await
            }
            select::Request::Next(cursor) => self.engine.next_page(cursor, deadline).await,
            select::Request::Change(select) => {
                let note_search = |table: &TableName| self.audit.note_search(grant, table);
                self.changer.run(scoped(select), note_search, deadline).boxed().await
            }
            select::Request::Close(cursor) => {
                self.engine.close(cursor);
                Ok(select::Page::default())
            }
        }
    }

    /// A scope has too few tables to fill a page, so its answer is always the last.
    async fn tables(
        &self,
        mut after: Option<TableName>,
        isolation: Isolation,
        scope: &Scope,
        deadline: Duration,
    ) -> Result<Vec<TableSize>, Error> {
        let mut shown = Vec::new();
        loop {
            let page = self.engine.tables(after, isolation, deadline).await?;
            after =
                page.get(limits::TABLES_IN_PAGE - 1).map(|last| last.table.parse()).transpose()?;
            shown.extend(page.into_iter().filter(|size| scope.includes(&size.table)));
            if after.is_none() || *scope == Scope::AllTables {
                return Ok(shown);
            }
        }
    }

    async fn read_keys(
        &self,
        keys: &[(TableName, Key, bool)],
        deadline: Duration,
    ) -> Result<Vec<Option<Live>>, Error> {
        if keys.len() > limits::TXN_STEPS {
            let cause = format!("at most {} keys are read at one moment", limits::TXN_STEPS);
            return Err(Error::new(ErrorKind::TooLarge, cause));
        }
        let keys =
            keys.iter().map(|(table, key, has_value)| (RecordKey::new(table, key), *has_value));
        self.engine.read_keys(&Vec::from_iter(keys), deadline).await
    }

    async fn transact(
        &self,
        transaction: Transaction,
        deadline: Duration,
    ) -> Result<Vec<Outcome>, Error> {
        transaction.check()?;
        let outcome = if transaction.only_reads() {
            let plan = Plan::new(&transaction);
            plan.answer_from(self.engine.read_keys(&plan.keys(), deadline).await?)
        } else {
            self.routers.writer.transact(&transaction, deadline).await
        };
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Unavailable if transaction.id.is_some() => Error::unavailable(format!(
                "{error}; an earlier request with this idempotency key may still have taken effect"
            )),
            _ => transaction.explain(error),
        })
    }

    async fn ring(&self, scope: &Scope, deadline: Duration) -> Result<Ring, Failure> {
        status::ring(&self.reporter, &self.catalog, scope, self.first_depth, deadline).await
    }
}

fn scope_of(grant: Option<&Grant>) -> &Scope {
    grant.map_or(&Scope::AllTables, |grant| &grant.scope)
}
