//! Takes a transaction from its request to its answer, at the keeper of its first key.

use std::{sync::Arc, time::Duration};

use kruh_messages::txn::Transact;
use kruh_proto::{
    Error, Prefix,
    txn::{Outcome, Transaction},
};

use super::{
    home::{Attempt, Home},
    locking::{Contention, Locking, Stop},
    plan::Plan,
    receipt::{self, Answer, Receipt, StoredReceipt},
    shard::{TxnShard, TxnShards},
    single_key::SingleKeys,
};
use crate::{
    peers::{ClusterClock, Peers},
    platform::{Env, Failure},
    replication::Deposed,
    router::Routers,
    sync::{Backoff, unless},
};

/// However patient its client is, a transaction that waits keeps its locks no longer than this.
const MAX_LOCKING: Duration = Duration::from_secs(30);
const RETRY: Backoff = Backoff::millis(1, 100);

pub(crate) struct Coordinator {
    pub(super) env: Env,
    pub(super) peers: Arc<Peers>,
    pub(super) clock: Arc<ClusterClock>,
    pub(super) routers: Routers,
    pub(super) shards: Arc<TxnShards>,
    pub(super) home: Arc<Home>,
    pub(super) single_keys: Arc<SingleKeys>,
}

/// What is to become of an attempt that has all its locks.
enum Ending {
    Commit(Vec<Outcome>, Vec<StoredReceipt>),
    Abort(Answer),
}

impl Coordinator {
    /// After any error but an unknown outcome, the transaction has had no effect.
    pub async fn run(self: &Arc<Self>, request: Transact) -> Result<Vec<Outcome>, Failure> {
        let Transact { transaction, timeout_ms } = request;
        transaction.check()?;
        let position = transaction.first_key().ok_or_else(Failure::misfit)?.position();
        let deadline = self.env.after(Duration::from_millis(timeout_ms).min(MAX_LOCKING));
        let coordinator = self.clone();
        // A transaction that has locks must end properly even if its client has gone.
        let run = |shard| self.env.detach(coordinator.run_in(shard, transaction, deadline));
        Ok(self.shards.at(position, run).await??)
    }

    async fn run_in(
        self: Arc<Self>,
        shard: Arc<TxnShard>,
        transaction: Transaction,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        let mut plan = Plan::new(&transaction);
        if plan.prefixes.is_empty() && plan.programs.len() == 1 {
            let program = plan.programs.remove(0);
            return self.single_keys.run(&shard, transaction, program, deadline).await;
        }
        Box::pin(self.run_across_keys(&shard, &transaction, &plan, deadline)).await
    }

    async fn run_across_keys(
        &self,
        shard: &Arc<TxnShard>,
        transaction: &Transaction,
        plan: &Plan,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        // A repeat gets its answer even if the other shards cannot be reached.
        if let Some(answer) = earlier_answer(shard, transaction).await? {
            return Ok(answer);
        }
        let position = transaction.first_key().ok_or_else(Failure::misfit)?.position();
        let mut contention = Contention::default();
        let mut backoff = RETRY;
        loop {
            let attempt = Attempt::begin(shard, position);
            let locking = Locking::new(self, plan, attempt.txn, deadline);
            let ending = match unless(shard.keeper.until_over(), locking.run(&mut contention)).await
            {
                Some(Ok(answer)) => self.conclude(shard, transaction, answer, deadline).await,
                Some(Err(Stop::Failed(error))) => Err(error.into()),
                Some(Err(Stop::Retry)) if self.env.now() < deadline => {
                    self.env.metrics.retried_transactions.inc();
                    self.home.abort(attempt, locking.parts()).await;
                    backoff.pause(&self.env).await;
                    continue;
                }
                Some(Err(Stop::Retry)) => {
                    Err(Failure::unavailable("the transaction did not get all its locks in time"))
                }
                None => Err(Deposed.into()),
            };
            return self.end(attempt, locking.parts(), ending).await;
        }
    }

    /// An answer without a commit is true only if this keeper still was the home when the last lock was
    /// granted. Otherwise a later one may have had the first locks freed by then.
    async fn conclude(
        &self,
        shard: &TxnShard,
        transaction: &Transaction,
        answer: Answer,
        deadline: Duration,
    ) -> Result<Ending, Failure> {
        let keeper = &shard.keeper;
        if let Some(answer) = earlier_answer(shard, transaction).await? {
            return Ok(Ending::Abort(answer));
        }
        let mut receipts = Vec::new();
        if let Some(key) = Receipt::key_of(transaction) {
            let now = self.clock.time_before(deadline).await?;
            receipts.push(Receipt::new(transaction, answer.clone()).stored_at(key, now));
            self.home.check_room(keeper, &receipts)?;
        }
        match answer {
            Ok(outcomes) => Ok(Ending::Commit(outcomes, receipts)),
            Err(error) => {
                receipt::issue(keeper, receipts)?;
                keeper.confirm().await?;
                Ok(Ending::Abort(Err(error)))
            }
        }
    }

    async fn end(
        &self,
        attempt: Attempt,
        parts: Vec<Prefix>,
        ending: Result<Ending, Failure>,
    ) -> Result<Answer, Failure> {
        let outcome: Result<Result<_, Error>, _> = match ending {
            Ok(Ending::Commit(outcomes, receipts)) => {
                self.home.commit(attempt, parts, receipts).await?;
                return Ok(Ok(outcomes));
            }
            Ok(Ending::Abort(answer)) => Ok(answer),
            Err(failure) => Err(failure),
        };
        let home = self.home.clone();
        self.env.spawn(async move { home.abort(attempt, parts).await });
        outcome
    }
}

/// What a request with the same idempotency key was answered, if there has been one.
async fn earlier_answer(
    shard: &TxnShard,
    transaction: &Transaction,
) -> Result<Option<Answer>, Failure> {
    let Some(key) = Receipt::key_of(transaction) else { return Ok(None) };
    let Some((receipt, _)) = Receipt::read(&shard.keeper, &key).await? else { return Ok(None) };
    shard.keeper.confirm().await?;
    Ok(Some(receipt.answer_to(transaction)))
}
