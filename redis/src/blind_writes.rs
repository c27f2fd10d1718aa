//! Commits the drafts of several connections as one transaction, if they only write.
//!
//! A pipeline is a transaction so that its writes keep their order. That costs much for each shard that it touches, and
//! little for each further key there. Drafts that have read nothing cannot fail for each other's sake, and those that
//! wait at the same time may take effect in any order.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use kruh_proto::{
    Error, ErrorKind, TableName,
    access::TokenId,
    client::Operation,
    txn::{Action, Step, Transaction},
};
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use crate::draft::Access;

/// A larger group would gain little, and its intents would outgrow the shards' slots.
const GROUP_STEPS: usize = 1536;
const GROUP_BYTES: usize = 640 << 10;
/// A group that takes longer may be waiting for a lock or a shard. Until it ends, drafts commit alone, so that only those
/// with such a key wait.
const STALL: Duration = Duration::from_millis(250);

/// The longest that a group waits for the clients of the last one to come back.
const MAX_GATHERING: Duration = Duration::from_millis(2);

/// A group runs with one token's rights, and in one table, so that no other table's lock holds it up.
type Scope = (Option<TokenId>, TableName);

/// A scope has a queue while a task is sending its groups.
#[derive(Default)]
pub(crate) struct BlindWrites(Mutex<BTreeMap<Scope, Queue>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Waiting>,
    /// This is never cleared, since a stalled queue stays empty, and goes when its group ends.
    is_stalled: bool,
    /// Dropping this wakes the task that sends, which is due once so many drafts wait.
    gathering: Option<(usize, oneshot::Sender<()>)>,
}

struct Waiting {
    access: Access,
    steps: Vec<Step>,
    bytes: usize,
    fate: oneshot::Sender<Fate>,
}

#[derive(Clone)]
pub(crate) enum Fate {
    Ended(Result<(), Error>),
    /// The steps have had no effect.
    CommitAlone,
}

impl BlindWrites {
    /// There must be at least one step.
    pub async fn commit(self: &Arc<Self>, access: &Access, steps: &[Step]) -> Fate {
        let table = &steps[0].table;
        let fits = |step: &Step| {
            step.condition.is_none()
                && matches!(step.action, Action::Put(..))
                && step.table == *table
        };
        let bytes = steps.iter().map(Step::size).sum();
        if !steps.iter().all(fits) || steps.len() > GROUP_STEPS || bytes > GROUP_BYTES {
            return Fate::CommitAlone;
        }
        let (fate, decided) = oneshot::channel();
        let waiting = Waiting { access: access.clone(), steps: steps.to_vec(), bytes, fate };
        self.enqueue((access.backend.token(), table.clone()), waiting);
        let in_doubt = |_| Fate::Ended(Err(Error::outcome_unknown("the node is stopping")));
        decided.await.unwrap_or_else(in_doubt)
    }

    fn enqueue(self: &Arc<Self>, scope: Scope, waiting: Waiting) {
        let mut queues = self.0.lock();
        let queue = queues.entry(scope).or_insert_with_key(|scope| {
            tokio::spawn(self.clone().send_groups(scope.clone()));
            Queue::default()
        });
        if queue.is_stalled {
            return waiting.end(Fate::CommitAlone);
        }
        queue.waiting.push_back(waiting);
        queue.gathering.take_if(|(drafts, _)| queue.waiting.len() >= *drafts);
    }

    async fn send_groups(self: Arc<Self>, scope: Scope) {
        while let Some(group) = self.take_group(&scope) {
            let (drafts, began) = (group.len(), Instant::now());
            let mut sending = pin!(send(group));
            if timeout(STALL, &mut sending).await.is_err() {
                self.note_stall(&scope);
                sending.await;
            } else if let Some(gathered) = self.gather(&scope, drafts) {
                let _ = timeout(MAX_GATHERING.min(began.elapsed() / 4), gathered).await;
            }
        }
    }

    /// Clients that have just been answered mostly write again at once. Unless a group waits for them, they take turns
    /// with the others in groups of half the size. Meanwhile the keepers are still writing the last group's rows.
    fn gather(&self, scope: &Scope, answered: usize) -> Option<oneshot::Receiver<()>> {
        let mut queues = self.0.lock();
        let queue = queues.get_mut(scope)?;
        let steps: usize = queue.waiting.iter().map(|waiting| waiting.steps.len()).sum();
        if steps >= GROUP_STEPS {
            return None;
        }
        let (wake, gathered) = oneshot::channel();
        queue.gathering = Some((queue.waiting.len() + answered, wake));
        Some(gathered)
    }

    fn note_stall(&self, scope: &Scope) {
        if let Some(queue) = self.0.lock().get_mut(scope) {
            queue.is_stalled = true;
            queue.waiting.drain(..).for_each(|waiting| waiting.end(Fate::CommitAlone));
        }
    }

    /// `None` means that the queue was empty, and is gone.
    fn take_group(&self, scope: &Scope) -> Option<Vec<Waiting>> {
        let mut queues = self.0.lock();
        let queue = &mut queues.get_mut(scope)?.waiting;
        let mut group = Vec::new();
        let (mut steps, mut bytes) = (0, 0);
        while let Some(next) = queue.pop_front_if(|next| {
            steps + next.steps.len() <= GROUP_STEPS && bytes + next.bytes <= GROUP_BYTES
        }) {
            // A group has only as much time as its most hurried draft.
            if next.access.time_left() < next.access.server.timeout / 2 {
                next.end(Fate::CommitAlone);
                continue;
            }
            steps += next.steps.len();
            bytes += next.bytes;
            group.push(next);
        }
        if group.is_empty() {
            queues.remove(scope);
            return None;
        }
        Some(group)
    }
}

impl Waiting {
    fn end(self, fate: Fate) {
        let _ = self.fate.send(fate);
    }
}

async fn send(mut group: Vec<Waiting>) {
    let steps = group.iter_mut().flat_map(|waiting| std::mem::take(&mut waiting.steps)).collect();
    let accesses = group.iter().map(|waiting| &waiting.access);
    let Some(access) = accesses.min_by_key(|access| access.deadline) else { return };
    let is_alone = group.len() == 1;
    // One draft's key may be out of reach, and then the others need time to commit without it.
    let reserve = if is_alone { Duration::ZERO } else { 2 * access.least_commit_time() };
    let transaction = Operation::Transact(Transaction { steps, id: None });
    let time = access.time_left().saturating_sub(reserve);
    let fate = match access.backend.ask(transaction, time).await {
        Err(error) if !is_alone && error.kind() != ErrorKind::OutcomeUnknown => Fate::CommitAlone,
        outcome => Fate::Ended(outcome.map(drop)),
    };
    group.into_iter().for_each(|waiting| waiting.end(fate.clone()));
}

#[cfg(test)]
mod tests;
