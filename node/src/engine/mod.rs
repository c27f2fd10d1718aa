//! The query engine: ranges, top-k and SQL all run as one kind of plan.
//!
//! A query reads one snapshot, across all its tables and indexes. Without one, each record that goes into an
//! answer was current at some moment during the query, and none comes twice. The shards that answered must
//! tile the ring.
//!
//! The design is PIER's (Huebsch, Hellerstein, Lanham, Loo, Shenker and Stoica, "Querying the Internet with
//! PIER", 2003). The node that is asked is the coordinator. It hands out tasks: bounded pieces of work that
//! filter, join, aggregate or sort rows where they are. Nothing runs that it has not just asked for, so a
//! query goes no faster than its client reads.
//!
//! | Folder | Job |
//! |---|---|
//! | `planning/` | what a plan needs to know of the data: columns and sizes. Plans themselves are `kruh_sql::plan` |
//! | `view/` | the snapshot that a query reads, and when it needs another |
//! | `access/` | finds a table's rows by key or through indexes, with `top/` for TA, BPA and TPUT |
//! | `operators/` | what happens to rows, on any node: filters, joins, groups and sorts |
//! | `coordinator/` | drives scans, joins and FD, and pages the answer |
//! | `worker/` | runs the tasks, and holds rows between them |

mod access;
mod coordinator;
pub(crate) mod fd;
mod operators;
mod planning;
pub(crate) mod top;
mod view;
mod worker;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_proto::{
    Error, Live, RecordKey, TableName,
    query::{Isolation, Page, Query},
    report::TableSize,
    select,
};
use kruh_sql::{Expr, Statement, unknown_column};

pub use self::coordinator::readers::Reading;
pub(crate) use self::{
    coordinator::readers::Readers,
    view::{Leases, Views},
    worker::Worker,
};
use self::{
    coordinator::{Execution, Sessions, Subject, pages},
    planning::{Schema, describe, tables},
};
use crate::{
    index::{Collector, IndexCatalog},
    overlay::Overlay,
    peers::Peers,
    platform::{Env, Failure},
    replication::Replicas,
    router::Router,
};

/// How long a statement may keep its client waiting, in all.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(600);

/// The rooms that a coordinator works with.
pub(crate) struct Services {
    pub env: Env,
    pub peers: Arc<Peers>,
    pub overlay: Arc<Overlay>,
    pub replicas: Arc<Replicas>,
    pub router: Arc<Router>,
    pub views: Arc<Views>,
    pub leases: Arc<Leases>,
    pub catalog: Arc<IndexCatalog>,
    pub collector: Arc<Collector>,
    pub worker: Arc<Worker>,
    pub readers: Arc<Readers>,
    pub stripe_bytes: u64,
}

pub(crate) struct Engine {
    services: Arc<Services>,
    sessions: Arc<Sessions>,
}

impl Engine {
    pub fn new(services: Services) -> Self {
        services.env.spawn(services.leases.clone().keep_expiring());
        let sessions =
            Sessions::new(services.env.clone(), services.worker.workspaces.memory.clone());
        Self { services: services.into(), sessions: sessions.into() }
    }

    pub fn worker(&self) -> &Worker {
        &self.services.worker
    }

    /// The first page of a range or top-k query, or the one that `cursor` points at.
    pub async fn records_page(
        &self,
        query: &Query,
        cursor: Option<Bytes>,
        deadline: Duration,
    ) -> Result<Page, Error> {
        let execution =
            Execution::new(&self.services, deadline, query.isolation, query.allow_partial)?;
        pages::page(execution, &self.sessions, query, cursor).await
    }

    /// The first page of a statement's answer. A statement that changes rows is not run, and its page says so.
    pub async fn first_page(
        &self,
        select: select::Select,
        deadline: Duration,
    ) -> Result<select::Page, Error> {
        let now_ms = self.services.env.unix_ms();
        match self.start(select, now_ms, false, deadline).await? {
            Some(cursor) => self.sessions.page(cursor, deadline).await,
            None => Ok(select::Page { changes_rows: true, ..select::Page::default() }),
        }
    }

    pub async fn next_page(
        &self,
        cursor: select::Cursor,
        deadline: Duration,
    ) -> Result<select::Page, Error> {
        self.sessions.page(cursor, deadline).await
    }

    pub fn close(&self, cursor: select::Cursor) {
        self.sessions.close(cursor);
        self.services.leases.close(cursor.session);
    }

    /// All the rows that a statement reads, as one page. `None` as soon as their number and bytes no longer `fit`.
    pub async fn whole_answer(
        &self,
        select: select::Select,
        now_ms: u64,
        fit: impl Fn(usize, usize) -> bool,
        deadline: Duration,
    ) -> Result<Option<select::Page>, Error> {
        let time_left = deadline.saturating_sub(self.services.env.now());
        let select = select::Select { deadline_ms: Some(time_left.as_millis() as u64), ..select };
        let mut whole = select::Page {
            next: self.start(select, now_ms, true, deadline).await?,
            ..select::Page::default()
        };
        let mut bytes = 0;
        while let Some(cursor) = whole.next {
            let mut page = self.sessions.page(cursor, Duration::MAX).await?;
            bytes += page.rows.iter().map(|row| row.0.len()).sum::<usize>();
            whole.rows.append(&mut page.rows);
            whole = select::Page { rows: whole.rows, ..page };
            let fits = fit(whole.rows.len(), bytes);
            if !fits || whole.next.is_none() {
                self.sessions.close(cursor);
                return Ok(fits.then_some(whole));
            }
        }
        Ok(Some(whole))
    }

    /// Opens a session for the statement's query. `None` if the statement changes rows, unless that is expected.
    async fn start(
        &self,
        select: select::Select,
        now_ms: u64,
        expects_change: bool,
        deadline: Duration,
    ) -> Result<Option<select::Cursor>, Error> {
        let mut execution =
            Execution::new(&self.services, deadline, select.isolation, select.allow_partial)?;
        execution.limit_memory(select.memory_bytes)?;
        let allowed = select.deadline_ms.map_or(DEFAULT_DEADLINE, Duration::from_millis);
        let join = select.join;
        let own = self.services.replicas.own_snapshot();
        let sample = move || {
            let statement = Statement::parse(&select.sql)?;
            if statement.target().is_some() && !expects_change {
                return Ok::<_, Failure>(None);
            }
            Schema::sample(select, statement, now_ms, &own).map(Some)
        };
        let Some(schema) = self.services.worker.compute(sample).await? else { return Ok(None) };
        self.sessions
            .open(execution, Subject::Statement(schema.into(), join), allowed)
            .await
            .map(Some)
    }

    /// Ends a table that has no rows left.
    pub async fn forget_table(&self, table: &TableName, deadline: Duration) -> Result<(), Error> {
        tables::unmark(&self.services, table, deadline).await
    }

    /// The records of some keys at one moment. Each key comes with whether its value is wanted.
    pub async fn read_keys(
        &self,
        keys: &[(RecordKey, bool)],
        deadline: Duration,
    ) -> Result<Vec<Option<Live>>, Error> {
        self.services.views.read_keys(keys, deadline).await
    }

    /// Takes a snapshot of everything, and holds it for the queries that name its session.
    pub async fn open_snapshot(&self, deadline: Duration) -> Result<select::Cursor, Error> {
        let view = self.services.views.whole(deadline).await?;
        self.services.leases.open(view)
    }

    pub fn count_reader(&self) -> Reading {
        self.services.readers.enter()
    }

    pub fn lose_reader(&self, cursor: select::Cursor) {
        self.sessions.lose_reader(cursor);
        self.services.leases.lose_reader(cursor);
    }

    /// The next tables by name.
    pub async fn tables(
        &self,
        after: Option<TableName>,
        isolation: Isolation,
        deadline: Duration,
    ) -> Result<Vec<TableSize>, Error> {
        let mut execution = Execution::new(&self.services, deadline, isolation, false)?;
        loop {
            execution.open_view().await;
            let tables =
                tables::list(&self.services, &execution.view, after.clone(), deadline).await;
            if !execution.replace_spoilt_view().await? {
                return tables;
            }
        }
    }

    /// Fails if the table has rows and none has this column. The error ends with `advice`, unless
    /// there is a similar column to suggest.
    pub async fn check_column(
        &self,
        table: &TableName,
        column: &str,
        advice: &str,
        deadline: Duration,
    ) -> Result<(), Error> {
        let names = Expr::named(column).columns();
        let mut execution = Execution::new(&self.services, deadline, Isolation::Current, false)?;
        let observed = describe(&mut execution, table, &names).await?;
        if observed.rows > 0 && !observed.has_all(&names) {
            return Err(unknown_column(column, &observed.sampled, advice));
        }
        Ok(())
    }
}
