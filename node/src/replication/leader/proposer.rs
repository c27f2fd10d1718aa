//! Paxos's second phase. Records are chosen once they are on disk at a majority that includes the
//! keeper.
//!
//! One message to a peer carries all that waits for it, in all the shards that the two share. Each
//! proposal in the message is fenced, and answered, by itself.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use kruh_messages::{
    List, Record, Refusal,
    replication::{Proposal, Propose},
};
use kruh_proto::{Content, Id, Peer, RecordKey, codec, limits};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    send_queues::{MAX_BATCH_DELAY, SendQueues},
    term::{Deposed, Term},
};
use crate::{
    peers::Peers,
    platform::{Env, Failure},
    sync::{Backoff, unless},
};

const RETRY: Backoff = Backoff::millis(10, 200);

/// A keeper whose members are up but do not accept steps down after this, so another can try.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(15);

/// A proposal of this size gains nothing by waiting for others, and must not pile up.
const LARGE_BYTES: usize = 16 << 10;
/// A message up to this size takes the link's lane for small frames, where no transfer delays it.
const MESSAGE_BYTES: usize = limits::SMALL_FRAME_BYTES - 64;

pub(crate) struct Proposer {
    env: Env,
    peers: Arc<Peers>,
    queues: SendQueues<Arc<InFlight>>,
    bytes_in_flight: AtomicUsize,
}

impl Proposer {
    pub fn new(env: Env, peers: Arc<Peers>) -> Self {
        Self { env, peers, queues: SendQueues::default(), bytes_in_flight: 0.into() }
    }

    /// The size of the proposals that are not chosen yet, in all shards.
    pub fn bytes_in_flight(&self) -> usize {
        self.bytes_in_flight.load(Relaxed)
    }

    /// Sends `records` to all members, and returns when they are chosen. Otherwise the term ends,
    /// and the records may or may not be chosen later.
    pub async fn choose(
        self: &Arc<Self>,
        term: &Arc<Term>,
        records: Vec<(RecordKey, Record)>,
    ) -> Result<(), Deposed> {
        let (chosen, choice) = oneshot::channel();
        let proposal = Arc::new(term.proposal(records));
        let bytes = codec::encoded_len(&proposal);
        let _counted = Counted::new(&self.bytes_in_flight, bytes);
        let opened = self.env.now();
        let votes = Mutex::new(Votes {
            count: 0,
            includes_keeper: false,
            missing: BTreeSet::new(),
            chosen: Some(chosen),
        });
        let in_flight = Arc::new(InFlight { proposal, bytes, term: term.clone(), opened, votes });
        for member in term.shard.members.iter() {
            let is_urgent = bytes > LARGE_BYTES || term.thrifty.is_urgent(member.id, opened);
            let start = || self.env.spawn(self.clone().send_waiting(member.clone()));
            self.queues.push(member.id, in_flight.clone(), is_urgent, start);
        }
        let choice = self.env.before(opened + CHOICE_TIMEOUT, choice);
        if let Some(Some(Ok(()))) = unless(term.until_over(), choice).await {
            return Ok(());
        }
        term.end();
        Err(Deposed)
    }

    async fn send_waiting(self: Arc<Self>, member: Peer) {
        while let Some((message, is_full)) =
            self.queues.next(&self.env, member.id, take_message).await
        {
            let answered = self.env.detach(self.clone().deliver(member.clone(), message));
            if !is_full {
                self.env.before(self.env.after(MAX_BATCH_DELAY), answered).await;
            }
        }
    }

    async fn deliver(self: Arc<Self>, member: Peer, message: Vec<Arc<InFlight>>) {
        let proposals = message.iter().map(|in_flight| in_flight.proposal.clone()).collect();
        let mut refusals = match self.peers.call(&member, Propose(List(proposals))).await {
            Ok(List(refusals)) => refusals.into_iter(),
            Err(_) => Vec::new().into_iter(),
        };
        for in_flight in message {
            match refusals.next() {
                Some(None) => in_flight.count_vote(member.id),
                Some(Some(refusal)) => {
                    in_flight.term.end_if_superseded(&refusal);
                    if refusal == Refusal::NoRoom {
                        self.peers.note_no_room(member.id);
                    }
                    in_flight.note_missing_vote(&member);
                }
                None => in_flight.note_missing_vote(&member),
            }
        }
    }
}

/// Adds to a sum for as long as it exists.
struct Counted<'a>(&'a AtomicUsize, usize);

impl<'a> Counted<'a> {
    fn new(sum: &'a AtomicUsize, amount: usize) -> Self {
        sum.fetch_add(amount, Relaxed);
        Self(sum, amount)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// Takes the proposals for one message off the queue. Also tells whether the message is full.
fn take_message(waiting: &mut VecDeque<Arc<InFlight>>) -> (Vec<Arc<InFlight>>, bool) {
    let mut message = Vec::new();
    let mut bytes = 0;
    while let Some(next) = waiting.front() {
        bytes += next.bytes;
        if bytes > MESSAGE_BYTES && !message.is_empty() {
            break;
        }
        message.extend(waiting.pop_front());
    }
    (message, bytes > MESSAGE_BYTES)
}

/// A proposal on its way to the members, and who has accepted it.
struct InFlight {
    proposal: Arc<Proposal>,
    /// The size of the proposal in a message.
    bytes: usize,
    term: Arc<Term>,
    opened: Duration,
    votes: Mutex<Votes>,
}

struct Votes {
    /// Each member is counted once, since it is asked again only until it has accepted.
    count: usize,
    includes_keeper: bool,
    /// The members that have refused, or failed to answer, and not accepted since.
    missing: BTreeSet<Id>,
    /// Tells the keeper of the choice, and is `None` after that. The keeper closes the channel when
    /// it gives up.
    chosen: Option<oneshot::Sender<()>>,
}

impl InFlight {
    fn count_vote(&self, member: Id) {
        let mut votes = self.votes.lock();
        let term = &self.term;
        // Whether a majority needs this vote, given that the keeper's own must come anyway.
        let certain_votes = votes.count + usize::from(!votes.includes_keeper);
        if certain_votes < term.shard.members.majority() {
            term.thrifty.note_needed(member, self.opened, term.env.now());
        }
        votes.count += 1;
        votes.missing.remove(&member);
        votes.includes_keeper |= member == self.term.me();
        let is_chosen = votes.includes_keeper && votes.count >= term.shard.members.majority();
        if is_chosen && let Some(chosen) = votes.chosen.take() {
            let _ = chosen.send(());
        }
    }

    /// Notes that `member` has not accepted. The member is asked again while the proposal is open,
    /// and after that repair brings it up to date.
    fn note_missing_vote(self: Arc<Self>, member: &Peer) {
        self.votes.lock().missing.insert(member.id);
        self.term.mark_lagging(member.id);
        self.term.thrifty.note_failed(member.id, self.term.env.now());
        if self.is_open() {
            self.term.env.spawn(self.clone().ask_again(member.clone()));
        }
    }

    async fn ask_again(self: Arc<Self>, member: Peer) {
        let term = &self.term;
        let mut backoff = RETRY;
        loop {
            backoff.pause(&term.env).await;
            if !self.is_open() {
                return;
            }
            let proposal =
                Proposal { is_needed: self.needs(member.id), ..Proposal::clone(&self.proposal) };
            match term.propose_to(&member, proposal.into()).await {
                Ok(()) => return self.count_vote(member.id),
                // Nothing is chosen without the keeper's own vote, so it must not keep others from leading.
                Err(Failure::Refused(refusal))
                    if member.id == term.me() && self.is_hopeless(&refusal) =>
                {
                    return term.end();
                }
                Err(_) => term.mark_lagging(member.id),
            }
        }
    }

    /// Whether the proposal cannot be chosen without `member`. Another that is only slow will do.
    fn needs(&self, member: Id) -> bool {
        let Term { shard, peers, .. } = &*self.term;
        let votes = self.votes.lock();
        let may_accept = |other: &&Peer| {
            other.id != member && !votes.missing.contains(&other.id) && !peers.is_down(other.id)
        };
        member == self.term.me()
            || shard.members.iter().filter(may_accept).count() < shard.members.majority()
    }

    fn is_hopeless(&self, refusal: &Refusal) -> bool {
        match refusal {
            Refusal::Damaged(_) => true,
            // Deletes only wait for merges.
            Refusal::NoRoom => {
                self.proposal.records.iter().any(|(_, record)| record.content != Content::Tombstone)
            }
            _ => false,
        }
    }

    fn is_open(&self) -> bool {
        self.votes.lock().chosen.as_ref().is_some_and(|chosen| !chosen.is_closed())
    }
}
