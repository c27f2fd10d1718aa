//! Has records chosen: on disk at a majority of the members that includes the keeper.

use std::{sync::Arc, time::Duration};

use kruh_proto::{
    Id, Peer, Record, RecordKey, codec,
    peer::{Fenced, Proposal, Refusal},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::term::{Deposed, Term};
use crate::seam::{Backoff, done, unless};

const RETRY: Backoff = Backoff::millis(10, 200);
/// A keeper whose members are up but do not accept steps down after this, so another can try.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(15);
const LARGE_BYTES: usize = 16 << 10;

/// Records on their way to the members, and who has accepted them.
pub(super) struct Ballot {
    pub proposal: Arc<Proposal>,
    /// Of the proposal in a message.
    pub bytes: usize,
    term: Arc<Term>,
    opened: Duration,
    votes: Mutex<Votes>,
}

struct Votes {
    /// Each member is counted once, since it is asked again only until it has accepted.
    count: usize,
    includes_keeper: bool,
    /// It is used up by the choice, and closed when the keeper gives up.
    chosen: Option<oneshot::Sender<()>>,
}

impl Term {
    /// Sends `records` to all members, and returns when they are chosen. Otherwise the term ends,
    /// and it stays open whether they ever will be.
    pub async fn choose(
        self: &Arc<Self>,
        records: Vec<(RecordKey, Record)>,
    ) -> Result<(), Deposed> {
        let (chosen, choice) = oneshot::channel();
        let proposal = Arc::new(Proposal { shard: self.shard.id, round: self.round, records });
        let votes = Mutex::new(Votes { count: 0, includes_keeper: false, chosen: Some(chosen) });
        let (bytes, opened) = (codec::encoded_len(&proposal), self.env.now());
        let ballot = Arc::new(Ballot { proposal, bytes, term: self.clone(), opened, votes });
        for member in self.shard.members.iter() {
            // What fills a message gains nothing by waiting, and must not pile up.
            let is_urgent = bytes > LARGE_BYTES || self.standby.is_urgent(member.id, opened);
            self.courier.send(member, ballot.clone(), is_urgent);
        }
        let choice = self.env.before(opened + CHOICE_TIMEOUT, choice);
        let is_chosen = unless(self.until_over(), choice).await == Some(Some(Ok(())));
        is_chosen.then_some(()).ok_or(Deposed).inspect_err(|_| self.end())
    }
}

impl Ballot {
    pub fn count(&self, member: Id) {
        let (mut votes, term) = (self.votes.lock(), &self.term);
        if votes.count + usize::from(!votes.includes_keeper) < term.shard.members.majority() {
            term.standby.note_needed(member, self.opened, term.env.now());
        }
        votes.count += 1;
        votes.includes_keeper |= member == self.term.me();
        if votes.includes_keeper && votes.count >= self.term.shard.members.majority() {
            votes.chosen.take().map(|chosen| chosen.send(()));
        }
    }

    /// The member has not accepted. It is asked again until the matter is settled, and repair does
    /// the rest.
    pub fn miss(self: Arc<Self>, member: &Peer, refusal: Option<Refusal>) {
        refusal.inspect(|refusal| self.term.heed(refusal));
        self.term.mark_lagging(member.id);
        self.term.standby.note_failed(member.id, self.term.env.now());
        if self.is_open() {
            self.term.env.spawn(self.clone().ask_again(member.clone()));
        }
    }

    async fn ask_again(self: Arc<Self>, member: Peer) {
        let (term, mut backoff) = (&self.term, RETRY);
        loop {
            backoff.pause(&term.env).await;
            if !self.is_open() {
                return;
            }
            let records = self.proposal.records.clone();
            match done(term.ask(&member, Fenced::Accept(records)).await) {
                Ok(()) => return self.count(member.id),
                Err(_) => term.mark_lagging(member.id),
            }
        }
    }

    fn is_open(&self) -> bool {
        self.votes.lock().chosen.as_ref().is_some_and(|chosen| !chosen.is_closed())
    }
}
