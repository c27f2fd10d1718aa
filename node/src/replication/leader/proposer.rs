//! Paxos's second phase. Records are chosen once they are on disk at a majority that includes the
//! keeper.
//!
//! One message to a peer carries all that waits for it, in all the shards that the two share. Each
//! proposal in the message is fenced, and answered, by itself.

use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use kruh_messages::{
    List, Refusal,
    replication::{Proposal, Propose},
};
use kruh_proto::{Id, Peer, limits};
use parking_lot::Mutex;

use super::{
    in_flight::{InFlight, Learner},
    send_queues::{SendQueues, send_batch},
    term::{Deposed, Term},
};
use crate::{peers::Peers, platform::Env, sync::unless};

/// A proposal of this size gains nothing by waiting for others, and must not pile up.
const LARGE_BYTES: usize = 16 << 10;
/// A message up to this size takes the link's lane for small frames, where no transfer delays it.
const MESSAGE_BYTES: usize = limits::SMALL_FRAME_BYTES - 64;
/// With fewer unanswered messages, a member's disk would idle while its answer and the next message travel.
const MESSAGES_IN_FLIGHT: usize = 3;

pub(crate) struct Proposer {
    env: Env,
    peers: Arc<Peers>,
    queues: SendQueues<Arc<InFlight>>,
    /// How many messages each member has yet to answer, if any.
    unanswered: Mutex<BTreeMap<Id, usize>>,
    bytes_in_flight: Arc<AtomicUsize>,
}

impl Proposer {
    pub fn new(env: Env, peers: Arc<Peers>) -> Self {
        Self {
            env,
            peers,
            queues: SendQueues::default(),
            unanswered: Mutex::default(),
            bytes_in_flight: Arc::default(),
        }
    }

    /// The size of the proposals that are not chosen yet, in all shards.
    pub fn bytes_in_flight(&self) -> usize {
        self.bytes_in_flight.load(Relaxed)
    }

    /// Sends a proposal to all members, and returns when its records are chosen. Otherwise the term ends,
    /// and the records may or may not be chosen later.
    pub async fn choose(
        self: &Arc<Self>,
        term: &Arc<Term>,
        proposal: Proposal,
    ) -> Result<(), Deposed> {
        let open = AbandonOnDrop(self.propose(term, proposal, None));
        let outcome = self.env.before(open.0.deadline(), open.0.outcome());
        if let Some(Some(Ok(()))) = unless(term.until_over(), outcome).await {
            return Ok(());
        }
        term.end();
        Err(Deposed)
    }

    /// Sends a proposal to all members. The caller must abandon it if the term ends, and end the
    /// term at the proposal's deadline.
    pub(super) fn propose(
        self: &Arc<Self>,
        term: &Arc<Term>,
        proposal: Proposal,
        learner: Option<(Weak<dyn Learner>, u64)>,
    ) -> Arc<InFlight> {
        let in_flight = Arc::new(InFlight::new(term, proposal, learner, &self.bytes_in_flight));
        for member in term.shard.members.iter() {
            let is_urgent = in_flight.bytes > LARGE_BYTES
                || term.thrifty.is_urgent(member.id, in_flight.opened);
            let start = || self.env.spawn(self.clone().send_waiting(member.clone()));
            self.queues.push(member.id, in_flight.clone(), is_urgent, start);
        }
        in_flight
    }

    async fn send_waiting(self: Arc<Self>, member: Peer) {
        while let Some((message, is_full)) =
            self.queues.next(&self.env, member.id, take_message).await
        {
            let delivery = self.clone().deliver(member.clone(), message);
            let unanswered = self.note_sent(member.id);
            if is_full || unanswered < MESSAGES_IN_FLIGHT {
                self.env.spawn(delivery);
            } else {
                send_batch(&self.env, delivery).await;
            }
        }
    }

    /// Returns how many messages `member` now has to answer.
    fn note_sent(&self, member: Id) -> usize {
        let mut unanswered = self.unanswered.lock();
        let count = unanswered.entry(member).or_default();
        *count += 1;
        *count
    }

    fn note_answered(&self, member: Id) {
        if let Entry::Occupied(mut count) = self.unanswered.lock().entry(member) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    async fn deliver(self: Arc<Self>, member: Peer, message: Vec<Arc<InFlight>>) {
        let proposals = message.iter().map(|in_flight| in_flight.proposal.clone()).collect();
        let mut refusals = match self.peers.call(&member, Propose(List(proposals))).await {
            Ok(List(refusals)) => refusals.into_iter(),
            Err(_) => Vec::new().into_iter(),
        };
        self.note_answered(member.id);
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

struct AbandonOnDrop(Arc<InFlight>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.abandon();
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
