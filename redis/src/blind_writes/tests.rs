use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use kruh_proto::{Key, access::Role, client::Answer, link::Budget};
use tokio::time::{Instant, sleep};

use super::*;
use crate::{Backend, Server};

/// Each transaction's token and keys.
type Log = Arc<Mutex<Vec<(u64, String)>>>;

const TIMEOUT: Duration = Duration::from_secs(10);
const SLOW: Duration = Duration::from_millis(20);

/// Fails a transaction that has the key `u` as unavailable, and one with `?` as in doubt. One with `w` takes all its time,
/// and one with `s` is slow.
struct Node(u64, Log);

impl Backend for Node {
    fn ask(&self, operation: Operation, time: Duration) -> BoxFuture<'_, Result<Answer, Error>> {
        let Operation::Transact(Transaction { steps, .. }) = operation else { panic!() };
        let keys = String::from_iter(steps.iter().map(|step| char::from(step.key.bytes()[0])));
        self.1.lock().push((self.0, keys.clone()));
        let delay = if keys.contains('w') { time } else { SLOW * u32::from(keys.contains('s')) };
        let outcome = if keys.contains(['u', 'w']) {
            Err(Error::unavailable("down"))
        } else if keys.contains('?') {
            Err(Error::outcome_unknown("lost"))
        } else {
            Ok(Answer::Outcomes(Vec::new()))
        };
        sleep(delay).map(|()| outcome).boxed()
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

    fn check_role(&self, _: Role, _: Duration) -> BoxFuture<'_, Result<(), Error>> {
        unreachable!()
    }

    fn unix_ms(&self) -> u64 {
        unreachable!()
    }

    fn budget(&self) -> &Budget {
        unreachable!()
    }
}

/// `None` if the draft is to be committed alone.
type Outcome = Option<Result<(), ErrorKind>>;

struct Door {
    server: Arc<Server>,
    log: Log,
}

impl Door {
    fn new() -> Self {
        let log = Log::default();
        let server = Server::new(Arc::new(Node(0, log.clone())), TIMEOUT, <_>::default());
        Self { server: server.into(), log }
    }

    /// Each key is one letter, and capitals are in a table of their own.
    async fn commit(&self, token: u64, keys: &str, time_left: Duration) -> Outcome {
        let put = |letter: u8| Step {
            table: if letter.is_ascii_uppercase() { "capitals" } else { "t" }.parse().unwrap(),
            key: Key::new(&[letter]).unwrap(),
            condition: None,
            action: Action::Put("v".into(), None),
        };
        let backend = Arc::new(Node(token, self.log.clone()));
        let deadline = Instant::now() + time_left;
        let access = Access { server: self.server.clone(), backend, deadline, max_bytes: 0 };
        let steps = Vec::from_iter(keys.bytes().map(put));
        match self.server.blind_writes.commit(&access, &steps).await {
            Fate::Ended(outcome) => Some(outcome.map_err(|error| error.kind())),
            Fate::CommitAlone => None,
        }
    }

    async fn commit_all(&self, drafts: &[(u64, &str)]) -> Vec<Outcome> {
        join_all(drafts.iter().map(|&(token, keys)| self.commit(token, keys, TIMEOUT))).await
    }

    fn sent(&self) -> Vec<String> {
        self.log.lock().iter().map(|(token, keys)| format!("{token}: {keys}")).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn only_drafts_of_one_token_and_table_share_a_transaction() {
    let door = Door::new();
    let outcomes = door.commit_all(&[(1, "ab"), (2, "cd"), (1, "AB"), (1, "ea")]).await;
    assert_eq!(outcomes, [Some(Ok(())); 4]);
    assert_eq!(door.commit(1, "aB", TIMEOUT).await, None);
    assert_eq!(door.sent(), ["1: abea", "2: cd", "1: AB"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_group_is_tried_again_apart_unless_it_may_have_taken_effect() {
    let door = Door::new();
    assert_eq!(door.commit_all(&[(1, "ab"), (1, "cu")]).await, [None, None]);
    assert_eq!(door.commit_all(&[(1, "cu")]).await, [Some(Err(ErrorKind::Unavailable))]);
    let in_doubt = Some(Err(ErrorKind::OutcomeUnknown));
    assert_eq!(door.commit_all(&[(1, "ab"), (1, "c?")]).await, [in_doubt; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_hurried_draft_does_not_shorten_the_time_of_others() {
    let door = Door::new();
    let outcomes = tokio::join!(door.commit(1, "ab", TIMEOUT / 4), door.commit(1, "cd", TIMEOUT));
    assert_eq!(outcomes, (None, Some(Ok(()))));
    assert_eq!(door.sent(), ["1: cd"]);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_group_takes_no_others_with_it_and_leaves_its_own_drafts_time() {
    let (door, start) = (Door::new(), Instant::now());
    let stalled = async { (door.commit_all(&[(1, "ab"), (1, "cw")]).await, start.elapsed()) };
    let later = async {
        sleep(STALL / 2).await;
        let queued = door.commit(1, "de", TIMEOUT).await;
        (vec![queued, door.commit(1, "fg", TIMEOUT).await], start.elapsed())
    };
    let (stalled, later) = tokio::join!(stalled, later);
    assert_eq!(stalled, (vec![None, None], TIMEOUT * 4 / 5));
    assert_eq!(later, (vec![None, None], STALL));
    assert_eq!(door.commit(1, "hi", TIMEOUT).await, Some(Ok(())));
    assert_eq!(door.sent(), ["1: abcw", "1: hi"]);
}

#[tokio::test(start_paused = true)]
async fn a_group_waits_briefly_for_the_clients_of_the_last_one() {
    for comes_back in [true, false] {
        let (door, start) = (Door::new(), Instant::now());
        let first = async {
            door.commit(1, "as", TIMEOUT).await;
            if comes_back {
                door.commit(1, "de", TIMEOUT).await;
            }
        };
        let second = async {
            sleep(SLOW / 2).await;
            door.commit(1, "bc", TIMEOUT).await
        };
        assert_eq!(tokio::join!(first, second).1, Some(Ok(())));
        let expected = if comes_back { ("1: bcde", SLOW) } else { ("1: bc", SLOW + MAX_GATHERING) };
        assert_eq!((&*door.sent()[1], start.elapsed()), expected);
    }
}
