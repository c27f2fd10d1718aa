//! `INSERT`, `UPDATE` and `DELETE`, each as one transaction.
//!
//! A statement that names its keys reads them, and writes on the condition that none has changed. Otherwise it
//! tries again, and in the end runs as a search, so that none starves. A statement that searches goes to one keeper, which locks its tables before they are read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use kruh_messages::txn::RunSearch;
use kruh_proto::{
    Condition, Error, ErrorKind, Expiry, Id, Key, Live, RecordKey, TableName, limits,
    select::{Page, Select, Tuple},
    txn::{Action, Step, Transaction},
};
use kruh_sql::{
    Statement,
    change::{Changes, Reach, too_large},
    plan::Bindings,
};
use tokio::sync::Mutex;

use super::awaited::{Awaited, until_abandoned};
use crate::{
    engine::Engine,
    peers::Peers,
    platform::{Env, Failure},
    router::Writer,
    sync::{Backoff, unless},
    txn::{Coordinator, Search, run_search},
};

const RETRY: Backoff = Backoff::millis(1, 20);
/// How long a statement that names its keys tries to do without its table's lock.
const PATIENCE: Duration = Duration::from_secs(1);
/// Statements that have met a conflict wait in one of so many queues, by their first key.
const QUEUES: usize = 64;

pub(crate) struct Changer {
    pub awaited: Awaited,
    env: Env,
    peers: Arc<Peers>,
    engine: Arc<Engine>,
    writer: Arc<Writer>,
    coordinator: Arc<Coordinator>,
    queues: [Mutex<()>; QUEUES],
}

/// A statement that changes rows.
struct Change {
    env: Env,
    engine: Arc<Engine>,
    select: Select,
    statement: Statement,
    bindings: Bindings,
    table: TableName,
    reach: Reach,
}

type Records = BTreeMap<Key, Option<Live>>;

impl Changer {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        engine: Arc<Engine>,
        writer: Arc<Writer>,
        coordinator: Arc<Coordinator>,
    ) -> Self {
        let queues = std::array::from_fn(|_| Mutex::default());
        Self { awaited: Awaited::default(), env, peers, engine, writer, coordinator, queues }
    }

    /// After any error but an unknown outcome, the statement has had no effect. `note_search` is told the table
    /// of an `UPDATE` or a `DELETE` that searches.
    pub async fn run(
        &self,
        select: Select,
        note_search: impl FnOnce(&TableName),
        deadline: Duration,
    ) -> Result<Page, Error> {
        let change = self.parse(select).await?;
        if matches!(change.reach, Reach::Tables(_)) && !change.statement.inserts() {
            note_search(&change.table);
        }
        if !matches!(change.reach, Reach::Tables(_))
            && let Some(answer) = self.run_on_keys(&change, deadline).await?
        {
            return Ok(answer);
        }
        let waiting = self.awaited.begin();
        let request = |_| RunSearch {
            asker: self.peers.me.clone(),
            ticket: waiting.ticket,
            select: change.select.clone(),
            timeout_ms: self.writer.keepers_timeout_ms(deadline),
        };
        self.writer.call_keeper(change.home(), deadline, request).await.map_err(|failure| {
            match failure {
                failure if failure.is_in_doubt() => {
                    Error::outcome_unknown(format!("its keeper: {failure}"))
                }
                failure => failure.into(),
            }
        })
    }

    /// Runs a statement that searches, if this node keeps its home.
    pub async fn search(
        &self,
        RunSearch { select, timeout_ms, asker, ticket }: RunSearch,
    ) -> Result<Page, Failure> {
        let change = self.parse(select).await?;
        let tables = match &change.reach {
            Reach::Tables(tables) => tables.clone(),
            Reach::Keys(_) | Reach::NewRows => BTreeSet::from([change.table.clone()]),
        };
        let home = change.home();
        let peers = self.peers.clone();
        let steps = Box::new(move |deadline| {
            let (change, peers, asker) = (change.clone(), peers.clone(), asker.clone());
            async move {
                let abandoned = until_abandoned(&change.env, &peers, &asker, ticket);
                let steps = unless(abandoned, change.clone().steps(deadline)).await;
                steps.unwrap_or_else(|| Err(Error::unavailable("its client seems to have left")))
            }
            .boxed()
        });
        let search = Search { tables, steps };
        run_search(&self.coordinator, home, search, Duration::from_millis(timeout_ms)).await
    }

    async fn parse(&self, select: Select) -> Result<Arc<Change>, Error> {
        let (env, engine) = (self.env.clone(), self.engine.clone());
        let now_ms = self.env.unix_ms();
        self.engine
            .worker()
            .compute(move || Change::new(env, engine, select, now_ms).map(Arc::new))
            .await
    }

    /// `None` if other writers keep getting in between.
    async fn run_on_keys(
        &self,
        change: &Arc<Change>,
        deadline: Duration,
    ) -> Result<Option<Page>, Error> {
        let give_way = self.env.after(PATIENCE.min(deadline.saturating_sub(self.env.now()) / 4));
        let mut backoff = RETRY;
        let mut turn = None;
        loop {
            let (steps, answer) = change.clone().steps(deadline).await?;
            let transaction = Transaction { steps, id: None };
            let Some(first_key) = transaction.first_key() else { return Ok(Some(answer)) };
            transaction.check()?;
            match self.writer.transact(&transaction, deadline).await {
                Ok(_) => return Ok(Some(answer)),
                Err(error) if error.kind() != ErrorKind::ConditionFailed => return Err(error),
                Err(_) => self.env.metrics.retried_transactions.inc(),
            };
            if turn.is_some() {
                backoff.pause(&self.env).await;
            } else {
                let queue = &self.queues[first_key.position().top() as usize % QUEUES];
                turn = self.env.before(give_way, queue.lock()).await;
            }
            if self.env.now() >= give_way {
                return Ok(None);
            }
        }
    }
}

impl Change {
    fn new(env: Env, engine: Arc<Engine>, select: Select, now_ms: u64) -> Result<Self, Error> {
        let statement = Statement::parse(&select.sql)?;
        let parameters = statement.parameters_from(&select.parameters)?;
        let bindings = Bindings { parameters, now_ms, ..Bindings::default() };
        let table = statement
            .target()
            .cloned()
            .ok_or_else(|| Error::invalid("the statement changes no rows"))?;
        if !select.reads_own_snapshot() {
            return Err(Error::invalid(
                "a statement that changes rows needs all shards, and a snapshot of its own",
            ));
        }
        select.scope.check(&table)?;
        let mut reach = statement.reach(&bindings);
        // Any other name is one of `WITH`, or the query is refused. Its table must not be locked meanwhile.
        if let Reach::Tables(tables) = &mut reach {
            tables.retain(|table| select.scope.includes(table.as_str()));
        }
        Ok(Self { env, engine, select, statement, bindings, table, reach })
    }

    /// All searches of one table have the same coordinator, so they queue for its first lock.
    fn home(&self) -> Id {
        RecordKey::start_of(&self.table).position()
    }

    /// What to write, on the condition that the records are still as they were read, and the answer if they are.
    async fn steps(self: Arc<Self>, deadline: Duration) -> Result<(Vec<Step>, Page), Error> {
        let mut backoff = RETRY;
        loop {
            // The query sees named keys after this read and before the commit, so it sees these very versions.
            let mut records = match &self.reach {
                Reach::Keys(keys) => self.read(keys.iter().cloned().collect(), deadline).await?,
                _ => Records::new(),
            };
            let query = self.query(deadline).await?;
            let change = self.clone();
            let list_keys = move || change.keys_in(&query).map(|keys| (keys, query));
            let (keys, query) = self.engine.worker().compute(list_keys).await?;
            if !matches!(self.reach, Reach::Keys(_)) {
                records = self.read(keys.clone(), deadline).await?;
            }
            // A row has come or gone between the two reads.
            let is_stored = |key| matches!(records.get(key), Some(Some(_)));
            if self.statement.inserts() || keys.iter().all(is_stored) {
                let change = self.clone();
                return self.engine.worker().compute(move || change.apply(query, &records)).await;
            }
            backoff.pause(&self.env).await;
        }
    }

    /// All the rows of the statement's query, as one page.
    async fn query(&self, deadline: Duration) -> Result<Page, Error> {
        let fits = |rows, bytes| rows <= limits::TXN_STEPS && bytes <= limits::TXN_BYTES;
        let rows = self
            .engine
            .whole_answer(self.select.clone(), self.bindings.now_ms, fits, deadline)
            .await?;
        rows.ok_or_else(too_large)
    }

    fn changes<'a>(&'a self, query: &'a Page) -> Result<Changes<'a>, Error> {
        Changes::new(&self.statement, &self.bindings, &query.columns)
    }

    fn keys_in(&self, query: &Page) -> Result<BTreeSet<Key>, Error> {
        let changes = self.changes(query)?;
        query.rows.iter().map(|Tuple(row)| changes.key_of(&Tuple::unpack(row)?)).collect()
    }

    async fn read(&self, keys: BTreeSet<Key>, deadline: Duration) -> Result<Records, Error> {
        if keys.is_empty() {
            return Ok(Records::new());
        }
        let wanted: Vec<_> =
            keys.iter().map(|key| (RecordKey::new(&self.table, key), true)).collect();
        match self.engine.read_keys(&wanted, deadline).await {
            Err(error) if error.kind() == ErrorKind::TooLarge => Err(too_large()),
            records => Ok(keys.into_iter().zip(records?).collect()),
        }
    }

    fn apply(&self, query: Page, records: &Records) -> Result<(Vec<Step>, Page), Error> {
        let mut changes = self.changes(&query)?;
        for Tuple(row) in &query.rows {
            let row = Tuple::unpack(row)?;
            let stored = records.get(&changes.key_of(&row)?).and_then(Option::as_ref);
            changes.take(&row, stored.map(|live| &live.value))?;
        }
        let mut steps = Vec::new();
        for (key, record) in records.iter().filter(|_| !changes.writes.is_empty()) {
            let expires_ms =
                record.as_ref().and_then(|live| live.expires_ms).filter(|_| changes.keeps_expiry());
            let action = match changes.writes.get(key) {
                Some(Some(value)) => Action::Put(value.clone(), expires_ms.map(Expiry::AtMs)),
                Some(None) => Action::Delete,
                None => Action::Check,
            };
            let condition = Some(
                record.as_ref().map_or(Condition::Absent, |live| Condition::Version(live.version)),
            );
            steps.push(Step { table: self.table.clone(), key: key.clone(), condition, action });
        }
        let (columns, rows) = changes.answer()?;
        if steps.iter().map(Step::size).sum::<usize>() > limits::TXN_BYTES {
            return Err(too_large());
        }
        let rows = rows.iter().map(|row| Tuple::pack(row)).collect();
        Ok((steps, Page { columns, rows, explain: query.explain.clone(), ..Page::default() }))
    }
}
