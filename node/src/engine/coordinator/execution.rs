//! What lasts for as long as a query runs at its coordinator.

use std::{sync::Arc, time::Duration};

use kruh_messages::{Call, index::Index};
use kruh_proto::{Error, Peer, Prefix, TableName, limits, link::CallError};

use super::{report::Report, session::Session};
use crate::{
    engine::{Reading, Services, operators::size_text},
    platform::Failure,
    router::Traffic,
    sync::Backoff,
};

const BUSY_RETRY: Backoff = Backoff::millis(5, 50);
/// A node that stays busy may be stopping, and its shards then have other keepers.
const MAX_BUSY_RETRIES: u32 = 3;

pub(crate) struct Execution {
    pub services: Arc<Services>,
    pub allow_partial: bool,
    /// The most that the query may hold at any one node.
    pub memory_bytes: u64,
    /// The client's timeout: how long a node may take to answer, or a shard to get a keeper.
    pub timeout: Duration,
    /// When the client stops waiting. A query that has a session outlives its requests, and has none.
    pub deadline: Duration,
    pub report: Report,
    /// The parts of the ring that the answer goes without.
    pub missing: Vec<Prefix>,
    session: Option<Arc<Session>>,
    _reading: Reading,
}

impl Execution {
    pub fn new(services: &Arc<Services>, deadline: Duration, allow_partial: bool) -> Self {
        Self {
            services: services.clone(),
            allow_partial,
            memory_bytes: limits::SELECT_MEMORY_BYTES as u64,
            timeout: deadline.saturating_sub(services.env.now()),
            deadline,
            report: Report::default(),
            missing: Vec::new(),
            session: None,
            _reading: services.readers.enter(),
        }
    }

    pub fn limit_memory(&mut self, bytes: Option<u64>) -> Result<(), Error> {
        if bytes.is_some_and(|bytes| bytes > self.memory_bytes) {
            let most = size_text(limits::SELECT_MEMORY_BYTES);
            return Err(Error::invalid(format!("a statement's memory budget is at most {most}")));
        }
        self.memory_bytes = bytes.unwrap_or(self.memory_bytes);
        Ok(())
    }

    pub fn move_into(&mut self, session: Arc<Session>) {
        self.session = Some(session);
        self.deadline = Duration::MAX;
    }

    /// Sends what `call` makes. A node that is busy has done nothing, so it is asked again: it may
    /// hold rows that no other node has.
    pub async fn call<C: Call>(
        &self,
        node: &Peer,
        call: impl Fn() -> C,
    ) -> Result<C::Reply, Failure> {
        let deadline = self.after(self.timeout);
        let mut backoff = BUSY_RETRY;
        loop {
            match self.services.peers.call_until(deadline, node, call()).await {
                Err(Failure::Call(CallError::Busy)) if backoff.tries() < MAX_BUSY_RETRIES => {}
                outcome => return outcome,
            }
            backoff.pause(&self.services.env).await;
        }
    }

    /// When to go on without the shards that have not answered, or to fail. A partial answer needs some
    /// of the time for itself.
    pub fn give_up(&self) -> Duration {
        self.after(if self.allow_partial { self.timeout / 2 } else { self.timeout })
    }

    pub fn after(&self, duration: Duration) -> Duration {
        self.services.env.after(duration).min(self.deadline)
    }

    pub fn go_without(&mut self, shards: Vec<Prefix>) -> Result<(), Error> {
        if let Some(gap) = shards.first()
            && !self.allow_partial
        {
            return Err(incomplete(self.services.router.unavailable(gap.start())));
        }
        self.missing.extend(shards);
        Ok(())
    }

    /// The indexes of `table` that queries can use.
    pub async fn ready_indexes(
        &mut self,
        table: &TableName,
        deadline: Duration,
    ) -> Result<Vec<Index>, Error> {
        let mut traffic = Traffic::default();
        let indexes = self.services.catalog.ready(table, deadline, &mut traffic).await;
        self.report.spent([traffic]);
        indexes.map_err(incomplete)
    }

    /// Returns when more work is of use to the client.
    pub async fn until_wanted(&self) {
        if let Some(session) = &self.session {
            session.report(self.report.explain(), &self.missing);
            session.until_wanted().await;
        }
    }
}

pub(crate) fn incomplete(cause: Error) -> Error {
    Error::unavailable(format!("the answer would be incomplete: {cause}"))
}
