//! Transactions on one key, such as adds to a counter. All that wait for the key run as one group, in
//! order, and only the last value is written. So a hot key is batched, and not fought over.
//!
//! A group is an ordinary write, unless it has receipts. A takeover could keep the row and lose those, so
//! then the group commits as one transaction.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{Record, Refusal, Write, txn::Program};
use kruh_proto::{
    Error, ErrorKind, RecordKey, limits,
    txn::{Transaction, reads_too_much},
};
use tokio::sync::oneshot;

use super::{
    home::{Attempt, Home},
    participant::admit,
    program::{ReadsTooMuch, Row, Runner, needs_time, reads_value},
    receipt::{self, Answer, Receipt, StoredReceipt},
    resolver::Resolver,
    rows::{Doubts, Rows},
    shard::TxnShard,
};
use crate::{
    index::IndexWriter,
    peers::{ClusterClock, ClusterTime},
    platform::{Env, Failure},
    replication::{Deposed, Keeper, LockGuard},
};

const MAX_GROUP: usize = 512;
/// What a step counts for besides the value that it reads. A group closes at a batch's size, which
/// bounds its work and its decision.
const STEP_BYTES: usize = 256;

/// The requests that wait for one key, by their tickets. While a key has a queue, a task serves it.
#[derive(Default)]
pub(super) struct Queue {
    tickets: u64,
    waiting: BTreeMap<u64, Request>,
}

struct Request {
    transaction: Transaction,
    program: Program,
    deadline: Duration,
    reply: oneshot::Sender<Result<Answer, Failure>>,
}

/// What the requests of a group have come to, before anything is stamped.
struct Group {
    /// One for each of the first requests. The others must wait for the next group.
    answers: Vec<Answer>,
    draft: Option<Record>,
    receipts: Vec<StoredReceipt>,
    doubts: Doubts,
}

/// Succeeds once a group's answers may be shown.
type Durable = BoxFuture<'static, Result<(), Failure>>;

pub(crate) struct SingleKeys {
    pub(super) env: Env,
    pub(super) clock: Arc<ClusterClock>,
    pub(super) indexes: Arc<IndexWriter>,
    pub(super) resolver: Arc<Resolver>,
    pub(super) home: Arc<Home>,
}

impl SingleKeys {
    pub(super) async fn run(
        self: &Arc<Self>,
        shard: &Arc<TxnShard>,
        transaction: Transaction,
        program: Program,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        let key = program.key.clone();
        let (reply, mut answer) = oneshot::channel();
        let ticket = {
            let mut queues = shard.queues.lock();
            let queue = queues.entry(key.clone()).or_insert_with(|| {
                self.env.spawn(self.clone().serve(shard.clone(), key.clone()));
                Queue::default()
            });
            queue.tickets += 1;
            queue.waiting.insert(queue.tickets, Request { transaction, program, deadline, reply });
            queue.tickets
        };
        // A request that is dropped unanswered has had no effect, and its keeper has stopped.
        if let Some(answer) = self.env.before(deadline, &mut answer).await {
            return answer.map_err(|_| Deposed)?;
        }
        let withdrawn =
            shard.queues.lock().get_mut(&key).and_then(|queue| queue.waiting.remove(&ticket));
        match withdrawn {
            Some(_) => Err(Keeper::locked_too_long()),
            None => answer.await.map_err(|_| Deposed)?,
        }
    }

    async fn serve(self: Arc<Self>, shard: Arc<TxnShard>, key: RecordKey) {
        let is_empty =
            || shard.queues.lock().get(&key).is_none_or(|queue| queue.waiting.is_empty());
        while !is_empty()
            && let Ok(guard) = shard.keeper.lock_keys([&key].into_iter(), Duration::MAX).await
        {
            self.serve_group(&shard, &key, guard).await;
        }
        shard.queues.lock().remove(&key);
    }

    async fn serve_group(&self, shard: &Arc<TxnShard>, key: &RecordKey, guard: LockGuard) {
        let mut requests = Vec::new();
        if let Some(queue) = shard.queues.lock().get_mut(key) {
            requests.extend(std::iter::from_fn(|| queue.waiting.pop_first()).take(MAX_GROUP));
        }
        let Some(deadline) = requests.iter().map(|(_, request)| request.deadline).max() else {
            return;
        };
        let mut answers = Vec::new();
        let stamped = async {
            let mut group = self.evaluate(shard, key, &requests, deadline).await?;
            answers = std::mem::take(&mut group.answers);
            if let Some(queue) = shard.queues.lock().get_mut(key) {
                queue.waiting.extend(requests.drain(answers.len()..));
            }
            if group.receipts.is_empty() {
                self.write(&shard.keeper, key, group.draft, deadline).await
            } else {
                self.commit(shard, key, group, guard, deadline).await
            }
        };
        let stamped = stamped.await;
        self.env.spawn(async move {
            let outcome = async { stamped?.await }.await;
            let mut answers = answers.into_iter();
            for (_, request) in requests {
                let reply = match (outcome.clone(), answers.next()) {
                    (Ok(()), Some(answer)) => Ok(answer),
                    // A request that failed has had no effect, whatever became of the others.
                    (Err(failure), Some(Err(_))) if is_unknown(&failure) => Err(Deposed.into()),
                    (Err(failure), _) => Err(failure),
                    (Ok(()), None) => Err(Deposed.into()),
                };
                let _ = request.reply.send(reply);
            }
        });
    }

    async fn evaluate(
        &self,
        shard: &TxnShard,
        key: &RecordKey,
        requests: &[(u64, Request)],
        deadline: Duration,
    ) -> Result<Group, Failure> {
        let keeper = &shard.keeper;
        let requests = || requests.iter().map(|(_, request)| request);
        let wants_value = requests().any(|request| reads_value(&request.program.steps));
        let (mut row, doubts) = Rows::read_one(shard, key, wants_value).await?;
        let mut time = None;
        if requests()
            .any(|request| request.transaction.id.is_some() || needs_time(&request.program.steps))
        {
            time = Some(self.clock.time_before(deadline).await?);
        }
        let mut answers = Vec::new();
        let mut receipts = BTreeMap::<RecordKey, Receipt>::new();
        let mut bytes = 0;
        for request in requests() {
            if bytes >= limits::BATCH_BYTES {
                break;
            }
            let transaction = &request.transaction;
            let receipt_key = Receipt::key_of(transaction);
            if let Some(receipt_key) = &receipt_key {
                let earlier = match receipts.get(receipt_key) {
                    Some(receipt) => Some((receipt.clone(), Bytes::new())),
                    None => Receipt::read(shard, receipt_key).await?,
                };
                if let Some((receipt, stored)) = earlier {
                    bytes += stored.len();
                    answers.push(receipt.answer_to(transaction));
                    continue;
                }
                if let Err(full @ Failure::Refused(Refusal::Failed(_))) =
                    self.home.admit_receipts(keeper)
                {
                    answers.push(Err(full.into()));
                    continue;
                }
            }
            let (answer, read_bytes) = self.run_steps(keeper, &request.program, &mut row, time);
            bytes += read_bytes + STEP_BYTES * transaction.steps.len();
            // As across keys, only an answer that a step gave is kept.
            if let Some(key) = receipt_key
                && answer.as_ref().err().is_none_or(|error| error.step().is_some())
            {
                receipts.insert(key, Receipt::new(transaction, answer.clone()));
            }
            answers.push(answer);
        }
        let stored = |(key, receipt): (RecordKey, Receipt)| Some(receipt.stored_at(key, time?));
        let receipts = receipts.into_iter().filter_map(stored).collect();
        Ok(Group { answers, draft: row.draft(keeper), receipts, doubts })
    }

    /// The answer to one request, and the bytes that its steps have read.
    fn run_steps(
        &self,
        keeper: &Arc<Keeper>,
        program: &Program,
        row: &mut Row,
        time: Option<ClusterTime>,
    ) -> (Answer, usize) {
        let mut runner = Runner {
            next_version: || keeper.next_version(),
            time,
            read_bytes_left: limits::TXN_BYTES,
        };
        let mut next = row.clone();
        let answer = match runner.run(&program.steps, &mut next) {
            Ok(result) => result.failure.map_or(Ok(result.outcomes), Err),
            Err(ReadsTooMuch) => Err(reads_too_much()),
        };
        // A row that an index would refuse must not fail the whole group.
        let answer = answer.and_then(|outcomes| {
            self.indexes.check_row(keeper, &program.key, next.written_value())?;
            *row = next;
            Ok(outcomes)
        });
        (answer, limits::TXN_BYTES - runner.read_bytes_left)
    }

    /// Stamps the row as a put would. The next group need not wait until it is chosen.
    async fn write(
        &self,
        keeper: &Arc<Keeper>,
        key: &RecordKey,
        draft: Option<Record>,
        deadline: Duration,
    ) -> Result<Durable, Failure> {
        let Some(draft) = draft else {
            let keeper = keeper.clone();
            return Ok(async move { Ok(keeper.confirm().await?) }.boxed());
        };
        if let Some(value) = draft.content.value() {
            keeper.check_room(value.len())?;
        }
        let writes = [Write::new(key.clone(), draft.content.clone())];
        let mut entered = self.indexes.enter(keeper, &writes, deadline).await?;
        entered.note_stamped(&writes);
        let chosen = keeper.issue_drafts(vec![(key.clone(), draft)])?;
        let unknown =
            |Deposed| Error::outcome_unknown("its keeper stepped down before it was chosen").into();
        Ok(chosen.map(move |chosen| chosen.map_err(unknown)).boxed())
    }

    /// Stamps the row's intent. The result commits that together with the receipts.
    async fn commit(
        &self,
        shard: &Arc<TxnShard>,
        key: &RecordKey,
        group: Group,
        guard: LockGuard,
        deadline: Duration,
    ) -> Result<Durable, Failure> {
        let keeper = shard.keeper.clone();
        let Group { draft, receipts, doubts, .. } = group;
        receipt::check_room(&keeper, &receipts)?;
        doubts.settle(&keeper).await?;
        let drafts = vec![(key.clone(), draft)];
        let entered = admit(&self.indexes, &keeper, &drafts, deadline).await?;
        let attempt = Attempt::begin(shard, key.position());
        let held = self.resolver.held(shard, attempt.txn);
        let mut holdings = held.unused_holdings();
        holdings.guard = guard;
        holdings.entries.push(entered);
        held.intend(shard, &mut holdings, drafts)?;
        let home = self.home.clone();
        let commit = async move {
            keeper.until_chosen().await?;
            home.commit(attempt, vec![keeper.shard().id.prefix], receipts).await
        };
        Ok(commit.boxed())
    }
}

fn is_unknown(failure: &Failure) -> bool {
    Error::from(failure.clone()).kind() == ErrorKind::OutcomeUnknown
}
