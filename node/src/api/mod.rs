//! What a node does for a client, whichever way the request came.

mod bulk;
mod grants;
mod indexes;
mod leave;
mod locate;
mod recover;
mod status;
mod tokens;

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use kruh_proto::{
    Error, RecordKey, Write,
    access::TokenId,
    client::{Answer, Operation, Request, Response},
    link::{Secret, Served},
    report::Json,
};

use self::{leave::Departure, tokens::Grants};
use crate::{
    index::Indexes,
    overlay::{ClusterTime, Overlay},
    query::{Queries, Work},
    replication::Replication,
    seam::Env,
    select::Selects,
    watch::Watches,
};

pub(crate) struct Api {
    env: Env,
    overlay: Arc<Overlay>,
    replication: Arc<Replication>,
    indexes: Arc<Indexes>,
    queries: Arc<Queries>,
    selects: Arc<Selects>,
    watches: Arc<Watches>,
    secret: Option<Secret>,
    departure: Departure,
    grants: Grants,
}

impl Api {
    pub fn new(
        env: Env,
        secret: Option<Secret>,
        (overlay, replication, indexes): (Arc<Overlay>, Arc<Replication>, Arc<Indexes>),
        (queries, selects, watches): (Arc<Queries>, Arc<Selects>, Arc<Watches>),
    ) -> Self {
        let (departure, grants) = Default::default();
        Self {
            env,
            overlay,
            replication,
            indexes,
            queries,
            selects,
            watches,
            secret,
            departure,
            grants,
        }
    }

    pub fn start(self: &Arc<Self>) {
        self.env.spawn(self.clone().upgrade_grants());
    }

    /// A caller without a `token` may do anything.
    pub async fn serve(self: &Arc<Self>, request: Request, token: Option<TokenId>) -> Response {
        let position = match &request.operation {
            Operation::Get { table, key, stale: false }
            | Operation::Write { table, key, .. }
            | Operation::Expire { table, key, .. } => Some(RecordKey::new(table, key).position()),
            _ => None,
        };
        let ((name, needed), began) = (request.operation.kind(), self.env.now());
        let deadline = began.saturating_add(Duration::from_millis(request.timeout_ms));
        let role = match token {
            Some(token) => self.role_of(token, deadline).await,
            None => Ok(needed),
        };
        let waits = request.waits();
        let mut outcome = match role {
            Ok(role) if role >= needed => self.run(request.operation, deadline).await,
            Ok(role) => Err(Error::denied(format!(
                "this needs the role {needed}, and the token has the role {role}"
            ))),
            Err(error) => Err(error),
        };
        // What has happened during the wait is not for a token that has ended meanwhile.
        if let Some(token) = token.filter(|_| waits && outcome.is_ok()) {
            outcome = self.role_of(token, deadline).await.and(outcome);
        }
        let failure = outcome.as_ref().err().map(Error::kind);
        self.env.metrics.count_request(name, failure, self.env.now() - began);
        Response {
            outcome,
            shortcut: position.and_then(|position| self.replication.gateway.shortcut(position)),
        }
    }

    async fn cluster_time(&self, deadline: Duration) -> Result<ClusterTime, Error> {
        let time = self.env.before(deadline, self.overlay.until_cluster_time()).await;
        time.ok_or_else(|| Error::unavailable("no other node's clock can be read to tell the time"))
    }

    /// All but the most frequent operation are boxed, or it would carry the largest one's state.
    async fn run(
        self: &Arc<Self>,
        operation: Operation,
        deadline: Duration,
    ) -> Result<Answer, Error> {
        let gateway = &self.replication.gateway;
        Ok(match operation {
            Operation::Get { table, key, stale: false } => {
                Answer::Value(self.replication.read(&RecordKey::new(&table, &key), deadline).await?)
            }
            Operation::Get { table, key, stale: true } => Answer::Value(
                gateway.read_stale(&RecordKey::new(&table, &key), deadline).boxed().await?,
            ),
            Operation::Write { table, key, content, condition, expiry } => {
                content.check_size()?;
                let write = Write { key: RecordKey::new(&table, &key), content, condition, expiry };
                Answer::Written(gateway.write_one(write, deadline).boxed().await?)
            }
            Operation::Expire { table, key, expiry, condition } => {
                let key = RecordKey::new(&table, &key);
                match gateway.set_expiry(key, expiry, condition, deadline).boxed().await? {
                    Some(version) => Answer::Written(version),
                    None => Answer::Value(None),
                }
            }
            Operation::PutMany { table, records } => {
                self.put_many(&table, records, deadline).boxed().await?;
                Answer::Done
            }
            Operation::Query { query, cursor } => {
                Answer::Page(self.queries.page(&query, cursor, deadline).boxed().await?)
            }
            Operation::Locate { table, key } => Answer::Location(Json(
                self.locate(&RecordKey::new(&table, &key), deadline).boxed().await?,
            )),
            Operation::Select(request) => {
                Answer::Selected(self.selects.page(request, deadline).boxed().await?)
            }
            Operation::Tables { after } => {
                let tables = async { self.queries.tables(after, &mut Work::new(deadline)).await };
                Answer::Tables(Json(tables.boxed().await?))
            }
            Operation::Index(operation) => {
                Answer::Indexes(Json(self.index(operation, deadline).boxed().await?))
            }
            Operation::Watch(poll) => {
                Answer::News(self.watches.poll(poll, deadline).boxed().await?)
            }
            Operation::DeletePrefix { table, prefix, cursor } => {
                self.delete_prefix(table, prefix, cursor, deadline).boxed().await?
            }
            Operation::Status => Answer::Status(Json(self.ring(deadline).boxed().await?.status)),
            Operation::Ring => Answer::Ring(Json(self.ring(deadline).boxed().await?)),
            Operation::Time => {
                Answer::Time { unix_ms: self.cluster_time(deadline).boxed().await?.earliest_ms }
            }
            Operation::Token(operation) => self.token(operation, deadline).boxed().await?,
            Operation::Leave { force } => self.leave(force, deadline).boxed().await?,
            Operation::Recover(Json(accepted)) => {
                self.recover(&accepted, deadline).boxed().await?;
                Answer::Done
            }
        })
    }
}
