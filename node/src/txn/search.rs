//! A transaction that searches for the rows that it changes. It locks whole tables first, so that no row can come
//! to match meanwhile, and only then learns its steps.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use kruh_proto::{
    Error, Id, Prefix, TableName,
    select::Page,
    txn::{Step, Transaction},
};

use super::{
    coordinator::{Coordinator, Ending, RETRY},
    home::Attempt,
    locking::{Contention, Locking, Stop},
    plan::Plan,
    shard::TxnShard,
};
use crate::{
    platform::Failure,
    replication::{Deposed, MAX_LOCK_WAIT},
    sync::unless,
};

/// Some steps, and what the client is told if they take effect.
type Found = BoxFuture<'static, Result<(Vec<Step>, Page), Error>>;

pub(crate) struct Search {
    /// The tables that it reads or writes.
    pub tables: BTreeSet<TableName>,
    /// Reads the tables as they are now, before a deadline.
    pub steps: Box<dyn Fn(Duration) -> Found + Send + Sync>,
}

/// Runs `search` if this node keeps `home`. After any error but an unknown outcome, it has had no effect.
pub(crate) async fn run_search(
    coordinator: &Arc<Coordinator>,
    home: Id,
    search: Search,
    timeout: Duration,
) -> Result<Page, Failure> {
    let deadline = coordinator.env.after(timeout.min(MAX_LOCK_WAIT));
    let owned = coordinator.clone();
    // A transaction that has locks must end properly even if its client has gone.
    let run = |shard| {
        coordinator.env.detach(async move { run_in(&owned, &shard, home, &search, deadline).await })
    };
    coordinator.shards.at(home, run).await
}

async fn run_in(
    coordinator: &Coordinator,
    shard: &Arc<TxnShard>,
    home: Id,
    search: &Search,
    deadline: Duration,
) -> Result<Page, Failure> {
    let env = &coordinator.env;
    let mut backoff = RETRY;
    loop {
        coordinator.until_served(&[Prefix::RING], deadline).await?;
        let attempt = Attempt::begin(shard, home);
        let prepared = prepare(coordinator, &attempt, search, backoff.tries() > 0, deadline);
        let failure = match unless(shard.keeper.until_over(), prepared).await {
            Some(Ok((ending, answer))) => {
                coordinator.end(attempt, None, vec![Prefix::RING], Ok(ending)).await??;
                return Ok(answer);
            }
            Some(Err(Stop::Retry)) if env.now() < deadline => None,
            Some(Err(Stop::Retry)) => {
                Some(Failure::unavailable("the statement did not get its tables' locks in time"))
            }
            Some(Err(Stop::Failed(error))) => Some(error.into()),
            None => Some(Deposed.into()),
        };
        coordinator.home.abort(attempt, vec![Prefix::RING]).await;
        failure.map_or(Ok(()), Err)?;
        env.metrics.retried_transactions.inc();
        backoff.pause(env).await;
    }
}

/// Takes all the locks, and has the intents chosen.
async fn prepare(
    coordinator: &Coordinator,
    attempt: &Attempt,
    search: &Search,
    waits: bool,
    deadline: Duration,
) -> Result<(Ending, Page), Stop> {
    let no_steps = Plan::new(&Transaction::default());
    Locking::new(coordinator, &no_steps, attempt.txn, deadline)
        .run_tables(&search.tables, waits)
        .await?;
    let (steps, answer) = (search.steps)(deadline).await.map_err(Stop::Failed)?;
    if steps.is_empty() {
        return Ok((Ending::Abort(Ok(Vec::new())), answer));
    }
    let transaction = Transaction { steps, id: None };
    transaction.check().map_err(Stop::Failed)?;
    let plan = Plan::new(&transaction);
    let mut contention = Contention::new(&plan, &attempt.shard.keeper);
    let locked =
        Locking::new(coordinator, &plan, attempt.txn, deadline).run(&mut contention).await?;
    // Under the tables' locks, a step's condition fails only if its row has expired.
    let outcomes = locked.map_err(|_| Stop::Retry)?;
    Ok((Ending::Commit(outcomes, Vec::new()), answer))
}
