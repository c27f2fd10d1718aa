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
    primary::Primary,
    receipt::{self, Answer, Receipt, StoredReceipt},
    resolver::Resolver,
    shard::{TxnShard, TxnShards},
    single_key::SingleKeys,
};
use crate::{
    peers::{ClusterClock, Peers},
    platform::{Env, Failure},
    replication::{Deposed, MAX_LOCK_WAIT},
    router::Routers,
    sync::{Backoff, unless},
};

pub(super) const RETRY: Backoff = Backoff::millis(1, 100);

pub(crate) struct Coordinator {
    pub(super) env: Env,
    pub(super) peers: Arc<Peers>,
    pub(super) clock: Arc<ClusterClock>,
    pub(super) routers: Routers,
    pub(super) shards: Arc<TxnShards>,
    pub(super) home: Arc<Home>,
    pub(super) resolver: Arc<Resolver>,
    pub(super) single_keys: Arc<SingleKeys>,
}

/// What is to become of an attempt that has all its locks.
pub(super) enum Ending {
    Commit(Vec<Outcome>, Vec<StoredReceipt>),
    Abort(Answer),
}

impl Coordinator {
    /// After any error but an unknown outcome, the transaction has had no effect.
    pub async fn run(self: &Arc<Self>, request: Transact) -> Result<Vec<Outcome>, Failure> {
        let Transact { transaction, timeout_ms } = request;
        transaction.check()?;
        let position = transaction.first_key().ok_or_else(Failure::misfit)?.position();
        let deadline = self.env.after(Duration::from_millis(timeout_ms).min(MAX_LOCK_WAIT));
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
        let mut contention = Contention::new(plan, &shard.keeper);
        let mut backoff = RETRY;
        let parts = plan.parts();
        loop {
            self.until_served(&parts, deadline).await?;
            let attempt = Attempt::begin(shard, position);
            let mut primary = None;
            if transaction.id.is_none()
                && plan.prefixes.is_empty()
                && contention.is_first_and_uncontended()
            {
                primary = Primary::offer(&self.home, &self.resolver, &attempt, &parts);
            }
            let locking = Locking::new(self, plan, attempt.txn, deadline);
            let ending = match unless(shard.keeper.until_over(), locking.run(&mut contention)).await
            {
                Some(Ok(answer)) => self.conclude(shard, transaction, answer, deadline).await,
                // A copy of the request may have committed meanwhile, and be the very cause.
                Some(Err(Stop::Failed(error))) => earlier_answer(shard, transaction)
                    .await
                    .and_then(|earlier| Ok(Ending::Abort(earlier.ok_or(error)?))),
                Some(Err(Stop::Retry)) if self.env.now() < deadline => {
                    self.env.metrics.retried_transactions.inc();
                    self.home.abort(attempt, locking.parts()).await;
                    backoff.pause(&self.env).await;
                    continue;
                }
                Some(Err(Stop::Retry)) => {
                    Err(match self.routers.router.down_among(&parts).first() {
                        Some(part) => self.routers.router.unavailable(part.start()).into(),
                        None => Failure::unavailable(
                            "the transaction did not get all its locks in time",
                        ),
                    })
                }
                None => Err(Deposed.into()),
            };
            return self.end(attempt, primary, locking.parts(), ending).await;
        }
    }

    /// A transaction waits for a shard's keeper without locks, or it would hold up the keys of healthy shards.
    pub(super) async fn until_served(
        &self,
        parts: &[Prefix],
        deadline: Duration,
    ) -> Result<(), Error> {
        let router = &self.routers.router;
        let down = router.down_among(parts);
        let Some(first) = down.first().copied() else { return Ok(()) };
        let missing = self.env.before(deadline, router.probe(down, deadline)).await;
        match missing.unwrap_or(vec![first]).first() {
            Some(part) => Err(router.unavailable(part.start())),
            None => Ok(()),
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
            self.home.admit_receipts(keeper)?;
            receipt::check_room(keeper, &receipts)?;
        }
        match answer {
            Ok(outcomes) => Ok(Ending::Commit(outcomes, receipts)),
            Err(error) => {
                keeper.confirm().await?;
                receipt::issue(keeper, receipts)?;
                keeper.until_chosen().await?;
                Ok(Ending::Abort(Err(error)))
            }
        }
    }

    pub(super) async fn end(
        &self,
        attempt: Attempt,
        primary: Option<Primary>,
        parts: Vec<Prefix>,
        ending: Result<Ending, Failure>,
    ) -> Result<Answer, Failure> {
        let outcome: Result<Result<_, Error>, _> = match ending {
            Ok(Ending::Commit(outcomes, receipts)) => {
                match primary {
                    Some(primary) => primary.commit(attempt, parts).await?,
                    None => self.home.commit(attempt, parts, receipts).await?,
                }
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
    let Some((receipt, _stored)) = Receipt::read(shard, &key).await? else { return Ok(None) };
    shard.keeper.confirm().await?;
    Ok(Some(receipt.answer_to(transaction)))
}
