//! Commits the drafts of several connections as one transaction, if they only write.
//!
//! A pipeline is a transaction so that its writes keep their order. That costs much for each shard that it touches, and
//! little for each further key there. Drafts that have read nothing cannot fail for each other's sake, and those that
//! wait at the same time may take effect in any order.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use kruh_proto::{
    Error, ErrorKind,
    access::TokenId,
    client::Operation,
    txn::{Action, Step, Transaction},
};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use crate::draft::Access;

/// A larger group would gain little, and its intents would outgrow the shards' slots.
const GROUP_STEPS: usize = 1536;
const GROUP_BYTES: usize = 640 << 10;
/// The next group grows while the last is under way, but no longer than this, since that may be waiting for a lock.
const MAX_GROUP_DELAY: Duration = Duration::from_millis(250);

/// A group runs with one token's rights. A token has a queue while a task is sending its groups.
#[derive(Default)]
pub(crate) struct BlindWrites(Mutex<BTreeMap<Option<TokenId>, VecDeque<Waiting>>>);

struct Waiting {
    access: Access,
    steps: Vec<Step>,
    bytes: usize,
    /// Dropping this says that the steps have had no effect.
    outcome: oneshot::Sender<Result<(), Error>>,
}

impl BlindWrites {
    /// `None` if the steps have had no effect, and are to be committed alone.
    pub async fn commit(
        self: &Arc<Self>,
        access: &Access,
        steps: &[Step],
    ) -> Option<Result<(), Error>> {
        let is_blind =
            |step: &Step| step.condition.is_none() && matches!(step.action, Action::Put(..));
        let bytes = steps.iter().map(Step::size).sum();
        if !steps.iter().all(is_blind) || steps.len() > GROUP_STEPS || bytes > GROUP_BYTES {
            return None;
        }
        let (outcome, decided) = oneshot::channel();
        let waiting = Waiting { access: access.clone(), steps: steps.to_vec(), bytes, outcome };
        let token = access.backend.token();
        let start_sending = || {
            tokio::spawn(self.clone().send_groups(token));
            VecDeque::new()
        };
        self.0.lock().entry(token).or_insert_with(start_sending).push_back(waiting);
        decided.await.ok()
    }

    async fn send_groups(self: Arc<Self>, token: Option<TokenId>) {
        while let Some(group) = self.take_group(token) {
            let _ = timeout(MAX_GROUP_DELAY, tokio::spawn(send(group))).await;
        }
    }

    /// `None` means that the queue was empty, and is gone.
    fn take_group(&self, token: Option<TokenId>) -> Option<Vec<Waiting>> {
        let mut queues = self.0.lock();
        let queue = queues.get_mut(&token)?;
        let mut group = Vec::new();
        let (mut steps, mut bytes) = (0, 0);
        while let Some(next) = queue.pop_front_if(|next| {
            steps + next.steps.len() <= GROUP_STEPS && bytes + next.bytes <= GROUP_BYTES
        }) {
            steps += next.steps.len();
            bytes += next.bytes;
            group.push(next);
        }
        if group.is_empty() {
            queues.remove(&token);
            return None;
        }
        Some(group)
    }
}

async fn send(mut group: Vec<Waiting>) {
    let steps = group.iter_mut().flat_map(|waiting| std::mem::take(&mut waiting.steps)).collect();
    let is_alone = group.len() == 1;
    let access = &group[0].access;
    // One draft's key may be out of reach, and then the others need time to commit without it.
    let time = if is_alone { access.time_left() } else { access.time_left() / 2 };
    let transaction = Operation::Transact(Transaction { steps, id: None });
    let outcome = access.backend.ask(transaction, time).await.map(drop);
    let has_no_effect = matches!(&outcome, Err(error) if error.kind() != ErrorKind::OutcomeUnknown);
    if is_alone || !has_no_effect {
        for waiting in group {
            let _ = waiting.outcome.send(outcome.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{
        FutureExt,
        future::{BoxFuture, join_all},
    };
    use kruh_proto::{Key, client::Answer, link::Budget};
    use tokio::time::Instant;

    use super::*;
    use crate::{Backend, Server};

    /// Each transaction's token and keys.
    type Log = Arc<Mutex<Vec<(u64, String)>>>;

    /// Fails a transaction that has the key `u` as unavailable, and one with `?` as in doubt.
    struct Node(u64, Log);

    impl Backend for Node {
        fn ask(&self, operation: Operation, _: Duration) -> BoxFuture<'_, Result<Answer, Error>> {
            let Operation::Transact(Transaction { steps, .. }) = operation else { panic!() };
            let keys = String::from_iter(steps.iter().map(|step| char::from(step.key.bytes()[0])));
            self.1.lock().push((self.0, keys.clone()));
            let outcome = if keys.contains('u') {
                Err(Error::unavailable("down"))
            } else if keys.contains('?') {
                Err(Error::outcome_unknown("lost"))
            } else {
                Ok(Answer::Outcomes(Vec::new()))
            };
            async { outcome }.boxed()
        }

        fn token(&self) -> Option<TokenId> {
            Some(TokenId(self.0))
        }

        fn needs_token(&self) -> bool {
            unreachable!()
        }

        fn log_in(&self, _: &str, _: Duration) -> BoxFuture<'_, Result<Arc<dyn Backend>, Error>> {
            unreachable!()
        }

        fn check_token(&self, _: Duration) -> BoxFuture<'_, Result<(), Error>> {
            unreachable!()
        }

        fn unix_ms(&self) -> u64 {
            unreachable!()
        }

        fn budget(&self) -> &Budget {
            unreachable!()
        }
    }

    type Outcome = Option<Result<(), ErrorKind>>;

    /// Commits these drafts at once, each with a token and keys of one letter.
    async fn commit_all(drafts: &[(u64, &str)]) -> (Vec<Outcome>, Vec<(u64, String)>) {
        let (log, time) = (Log::default(), Duration::from_secs(60));
        let server = Arc::new(Server::new(Arc::new(Node(0, log.clone())), time, <_>::default()));
        let put = |letter: u8| Step {
            table: "t".parse().unwrap(),
            key: Key::new(&[letter]).unwrap(),
            condition: None,
            action: Action::Put("v".into(), None),
        };
        let commit = async |&(token, keys): &(u64, &str)| {
            let backend = Arc::new(Node(token, log.clone()));
            let deadline = Instant::now() + time;
            let access = Access { server: server.clone(), backend, deadline, max_bytes: 0 };
            let steps = Vec::from_iter(keys.bytes().map(put));
            let outcome = server.blind_writes.commit(&access, &steps).await;
            outcome.map(|outcome| outcome.map_err(|error| error.kind()))
        };
        let outcomes = join_all(drafts.iter().map(commit)).await;
        (outcomes, log.lock().clone())
    }

    #[tokio::test]
    async fn only_drafts_of_one_token_share_a_transaction() {
        let (outcomes, sent) = commit_all(&[(1, "ab"), (2, "cd"), (1, "ea")]).await;
        assert_eq!(outcomes, [Some(Ok(())); 3]);
        assert_eq!(sent, [(1, "abea".to_owned()), (2, "cd".to_owned())]);
    }

    #[tokio::test]
    async fn a_failed_group_is_tried_again_apart_unless_it_may_have_taken_effect() {
        assert_eq!(commit_all(&[(1, "ab"), (1, "cu")]).await.0, [None, None]);
        assert_eq!(commit_all(&[(1, "cu")]).await.0, [Some(Err(ErrorKind::Unavailable))]);
        let in_doubt = Some(Err(ErrorKind::OutcomeUnknown));
        assert_eq!(commit_all(&[(1, "ab"), (1, "c?")]).await.0, [in_doubt; 2]);
    }
}
