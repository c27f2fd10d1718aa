//! What a node does for a client, whichever way the request came.

mod indexes;
mod leave;
mod recover;
mod status;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::FutureExt;
use kruh_proto::{
    Content, Error, ErrorKind, Key, Peer, RecordKey, TableName, Write,
    client::{Answer, Operation, Request, Response},
    limits,
    peer::Errand,
    report::{Json, Location},
};

use self::leave::Departure;
use crate::{
    index::Indexes,
    overlay::Overlay,
    query::{Queries, Work},
    replication::Replication,
    seam::Env,
    select::Selects,
};

pub(crate) struct Api {
    env: Env,
    overlay: Arc<Overlay>,
    replication: Arc<Replication>,
    indexes: Arc<Indexes>,
    queries: Arc<Queries>,
    selects: Arc<Selects>,
    departure: Departure,
}

impl Api {
    pub fn new(
        env: Env,
        overlay: Arc<Overlay>,
        replication: Arc<Replication>,
        indexes: Arc<Indexes>,
        queries: Arc<Queries>,
        selects: Arc<Selects>,
    ) -> Self {
        Self {
            env,
            overlay,
            replication,
            indexes,
            queries,
            selects,
            departure: Departure::default(),
        }
    }

    pub async fn serve(self: &Arc<Self>, request: Request) -> Response {
        let position = match &request.operation {
            Operation::Get { table, key, stale: false } | Operation::Write { table, key, .. } => {
                Some(RecordKey::new(table, key).position())
            }
            _ => None,
        };
        let deadline = self.env.after(Duration::from_millis(request.timeout_ms));
        let outcome = self.run(request.operation, deadline).await;
        Response {
            outcome,
            shortcut: position.and_then(|position| self.replication.gateway.shortcut(position)),
        }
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
            Operation::Write { table, key, content, condition } => {
                content.check_size()?;
                let write = Write { key: RecordKey::new(&table, &key), content, condition };
                Answer::Written(gateway.write_one(write, deadline).boxed().await?)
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
            Operation::Status => Answer::Status(Json(self.status(deadline).boxed().await?)),
            Operation::Leave { force } => self.leave(force, deadline).boxed().await?,
            Operation::Recover(Json(accepted)) => {
                self.recover(&accepted, deadline).boxed().await?;
                Answer::Done
            }
        })
    }

    async fn put_many(
        &self,
        table: &TableName,
        records: Vec<(Key, Bytes)>,
        deadline: Duration,
    ) -> Result<(), Error> {
        let put = |(key, value)| Write {
            key: RecordKey::new(table, &key),
            content: Content::Value(value),
            condition: None,
        };
        let writes: Vec<_> = records.into_iter().map(put).collect();
        writes.iter().try_for_each(|write| write.content.check_size())?;
        // What a keeper sends on is larger than what came in, and must still fit a frame.
        let bytes: usize =
            writes.iter().map(|write| write.key.bytes().len() + write.content.size()).sum();
        if writes.len() > limits::BATCH_RECORDS || bytes > limits::FRAME_BYTES / 2 {
            return Err(Error::new(ErrorKind::TooLarge, "the batch is too large"));
        }
        let outcomes = self.replication.gateway.write(writes, deadline).await;
        let errors = || outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        let in_doubt = errors().find(|error| error.kind() == ErrorKind::OutcomeUnknown);
        match in_doubt.or(errors().next()) {
            None => Ok(()),
            Some(error) if in_doubt.is_some() || outcomes.iter().all(Result::is_err) => {
                Err(error.clone())
            }
            Some(error) => Err(Error::new(
                ErrorKind::OutcomeUnknown,
                format!("only some records were written: {error}"),
            )),
        }
    }

    async fn locate(&self, key: &RecordKey, deadline: Duration) -> Result<Location, Error> {
        let pointer = self.replication.gateway.locate(key, deadline).await?;
        let lookup =
            self.env.before(deadline, self.overlay.route(key.position(), Errand::Nothing)).await;
        let routed =
            lookup.ok_or_else(|| Error::unavailable("the lookup did not end in time"))??;
        let address = |peer: &Peer| self.overlay.latest(peer).address.to_string();
        let mut location = Location::default();
        location.position = key.position().to_string();
        location.hops = routed.path.iter().skip(1).map(address).collect();
        location.keeper = pointer.keeper().map(address).unwrap_or_default();
        location.members = pointer.shard.members.iter().map(address).collect();
        location.shard = pointer.shard.id.prefix.to_string();
        location.routing = self.overlay.routing.to_string();
        Ok(location)
    }
}
