//! What lasts for as long as a query runs at its coordinator.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_messages::{Call, index::Index};
use kruh_proto::{
    Error, Peer, Prefix, RecordKey, TableName, limits, link::CallError, query::Isolation,
};

use super::{report::Report, session::Session};
use crate::{
    cut::Cut,
    engine::{
        Reading, Services,
        operators::{Budget, size_text},
        view::View,
    },
    index::{IndexSource, catalog_key},
    platform::Failure,
    router::Traffic,
    sync::Backoff,
};

const BUSY_RETRY: Backoff = Backoff::millis(5, 50);
/// A node that stays busy may be stopping, and its shards then have other keepers.
const MAX_BUSY_RETRIES: u32 = 3;

pub(crate) struct Execution {
    pub services: Arc<Services>,
    pub view: Arc<View>,
    pub allow_partial: bool,
    /// What the query may hold here. Each other node gives it as much.
    pub budget: Arc<Budget>,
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
    pub fn new(
        services: &Arc<Services>,
        deadline: Duration,
        isolation: Isolation,
        allow_partial: bool,
    ) -> Result<Self, Error> {
        let view = match isolation {
            Isolation::Within(session) => services.leases.renew(session)?,
            Isolation::Snapshot if !allow_partial => services.views.scouting(),
            Isolation::Snapshot | Isolation::Current => services.views.current(),
        };
        Ok(Self {
            view,
            services: services.clone(),
            allow_partial,
            budget: services.worker.workspaces.memory.budget(limits::SELECT_MEMORY_BYTES as u64),
            timeout: deadline.saturating_sub(services.env.now()),
            deadline,
            report: Report::default(),
            missing: Vec::new(),
            session: None,
            _reading: services.readers.enter(),
        })
    }

    /// Takes the query's first snapshot, now that it is about to read. Until then, it needs none.
    pub async fn open_view(&mut self) {
        if self.view.is_unused() {
            let views = &self.services.views;
            let view = views.first(self.give_up().min(views.half_way_to(self.deadline))).await;
            self.use_view(view);
        }
    }

    /// Tells whether the query must run again, in the view that it has now.
    pub async fn replace_spoilt_view(&mut self) -> Result<bool, Error> {
        let next = self.services.views.after(&self.view, self.give_up()).await?;
        let Some(view) = next else { return Ok(false) };
        self.report.totals.steps.clear();
        self.use_view(view);
        Ok(true)
    }

    /// A view in which to search all shards for a table or a column. That is no reason to cut the whole ring.
    pub fn view_of_all(&self) -> Arc<View> {
        if self.view.cut().is_some_and(Cut::is_whole) {
            self.view.clone()
        } else {
            self.services.views.current()
        }
    }

    fn use_view(&mut self, view: Arc<View>) {
        if let Some(cut) = view.cut() {
            self.report.nodes.extend(cut.nodes());
            self.report.totals.rounds += cut.rounds;
        }
        self.view = view;
    }

    pub fn limit_memory(&mut self, bytes: Option<u64>) -> Result<(), Error> {
        let Some(bytes) = bytes else { return Ok(()) };
        if bytes > self.budget.max_bytes as u64 {
            let most = size_text(limits::SELECT_MEMORY_BYTES);
            return Err(Error::invalid(format!("a statement's memory budget is at most {most}")));
        }
        self.budget = self.services.worker.workspaces.memory.budget(bytes);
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

    /// The indexes of `table` that the query can use. Among current records, a row could move past a walk.
    pub async fn ready_indexes(
        &mut self,
        table: &TableName,
        deadline: Duration,
    ) -> Result<Vec<Index>, Error> {
        if self.view.is_current() {
            return Ok(Vec::new());
        }
        let catalog = self.services.catalog.clone();
        match catalog.source_for(table) {
            IndexSource::None => return Ok(Vec::new()),
            IndexSource::Registration(key) => {
                if let Some(stored) = self.read_in_view(key, deadline).await?
                    && let Some(indexes) = catalog.ready_in_registration(&stored, table)?
                {
                    return Ok(indexes);
                }
            }
            IndexSource::Catalog => {}
        }
        catalog.ready_in(self.read_in_view(catalog_key(), deadline).await?.as_ref(), table)
    }

    async fn read_in_view(
        &mut self,
        key: RecordKey,
        deadline: Duration,
    ) -> Result<Option<Bytes>, Error> {
        let mut traffic = Traffic::default();
        let found = self.view.read_all(&[(key, true)], deadline, &mut traffic).await;
        self.report.spent([traffic]);
        Ok(found.map_err(incomplete)?.pop().flatten().map(|live| live.value))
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
