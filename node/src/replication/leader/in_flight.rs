//! A proposal on its way to the members: who has accepted it, and who waits for that.
//!
//! It has no task and no timer of its own. The vote that completes its majority tells its [`Learner`].

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use kruh_messages::{Refusal, replication::Proposal};
use kruh_proto::{Content, Id, Peer, codec};
use parking_lot::Mutex;

use super::term::{Deposed, Term};
use crate::{
    platform::Failure,
    sync::{Backoff, Signal},
};

const RETRY: Backoff = Backoff::millis(10, 200);

/// A keeper whose members are up but do not accept steps down after this, so another can try.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(15);

/// Hears first that a proposal is chosen, and must then [report](InFlight::report_chosen) it.
pub(super) trait Learner: Send + Sync {
    fn learn(self: Arc<Self>, number: u64, chosen: Arc<InFlight>);
}

pub(super) struct InFlight {
    pub proposal: Arc<Proposal>,
    /// The size of the proposal in a message.
    pub bytes: usize,
    pub term: Arc<Term>,
    pub opened: Duration,
    /// The learner, with its own number for the proposal. Without one, a choice is reported at once.
    learner: Option<(Weak<dyn Learner>, u64)>,
    /// The node's sum of the sizes of its open proposals.
    open_bytes: Arc<AtomicUsize>,
    state: Mutex<State>,
    ended: Signal,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// Each member is counted once, since it is asked again only until it has accepted.
    votes: usize,
    has_keepers_vote: bool,
    /// The members that have refused, or failed to answer, and not accepted since.
    missing: BTreeSet<Id>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Open,
    /// Only the learner knows so far.
    Chosen,
    Reported,
    /// The records may or may not be chosen later.
    Abandoned,
}

impl InFlight {
    pub fn new(
        term: &Arc<Term>,
        proposal: Proposal,
        learner: Option<(Weak<dyn Learner>, u64)>,
        open_bytes: &Arc<AtomicUsize>,
    ) -> Self {
        let bytes = codec::encoded_len(&proposal);
        open_bytes.fetch_add(bytes, Relaxed);
        Self {
            proposal: proposal.into(),
            bytes,
            term: term.clone(),
            opened: term.env.now(),
            learner,
            open_bytes: open_bytes.clone(),
            state: Mutex::default(),
            ended: Signal::default(),
        }
    }

    /// When the term must end, if the proposal is still open.
    pub fn deadline(&self) -> Duration {
        self.opened + CHOICE_TIMEOUT
    }

    pub fn is_open(&self) -> bool {
        self.phase() == Phase::Open
    }

    /// Waits until the proposal is reported as chosen, or abandoned.
    pub async fn outcome(&self) -> Result<(), Deposed> {
        self.ended.until(|| matches!(self.phase(), Phase::Reported | Phase::Abandoned)).await;
        if self.phase() == Phase::Reported { Ok(()) } else { Err(Deposed) }
    }

    pub fn report_chosen(&self) {
        self.state.lock().phase = Phase::Reported;
        self.ended.notify();
    }

    /// Gives the proposal up, unless it is chosen.
    pub fn abandon(&self) {
        if self.close(Phase::Abandoned) {
            self.ended.notify();
        }
    }

    pub fn count_vote(self: Arc<Self>, member: Id) {
        let term = &self.term;
        let majority = term.shard.members.majority();
        let mut state = self.state.lock();
        // Whether a majority needs this vote, given that the keeper's own must come anyway.
        let certain_votes = state.votes + usize::from(!state.has_keepers_vote);
        if certain_votes < majority {
            term.thrifty.note_needed(member, self.opened, term.env.now());
        }
        state.votes += 1;
        state.missing.remove(&member);
        state.has_keepers_vote |= member == term.me();
        let has_majority = state.has_keepers_vote && state.votes >= majority;
        drop(state);
        if !has_majority || !self.close(Phase::Chosen) {
            return;
        }
        match self
            .learner
            .as_ref()
            .and_then(|(learner, number)| Some((learner.upgrade()?, *number)))
        {
            Some((learner, number)) => learner.learn(number, self),
            None => self.report_chosen(),
        }
    }

    /// Notes that `member` has not accepted. The member is asked again while the proposal is open,
    /// and after that repair brings it up to date.
    pub fn note_missing_vote(self: Arc<Self>, member: &Peer) {
        self.state.lock().missing.insert(member.id);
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
                Ok(()) => return self.clone().count_vote(member.id),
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
        let state = self.state.lock();
        let may_accept = |other: &&Peer| {
            other.id != member && !state.missing.contains(&other.id) && !peers.is_down(other.id)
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

    fn phase(&self) -> Phase {
        self.state.lock().phase
    }

    /// Goes on to `next` if the proposal is open, and tells whether it was.
    fn close(&self, next: Phase) -> bool {
        let mut state = self.state.lock();
        let is_open = state.phase == Phase::Open;
        if is_open {
            state.phase = next;
            self.open_bytes.fetch_sub(self.bytes, Relaxed);
        }
        is_open
    }
}
