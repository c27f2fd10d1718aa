//! Confirms that a keeper is still the keeper. One message to a peer serves all the reads that were
//! waiting when it left, in all the shards that the two share.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::FutureExt;
use kruh_proto::{Id, Peer, ShardId, peer::ReplicationRequest};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    lines::{LONGEST_GATHERING, Lines},
    request,
    term::{Deposed, Term},
};
use crate::{
    overlay::Overlay,
    seam::{Env, answer},
};

pub(super) struct Confirmer {
    env: Env,
    overlay: Arc<Overlay>,
    lines: Lines<Arc<Question>>,
}

/// It fails by being dropped, when every member has answered and too few have agreed.
struct Question {
    term: Arc<Term>,
    asked: Duration,
    /// How many more members must agree, and whom to tell then.
    open: Mutex<(usize, Option<oneshot::Sender<()>>)>,
}

impl Confirmer {
    pub fn new(env: Env, overlay: Arc<Overlay>) -> Self {
        Self { env, overlay, lines: Lines::default() }
    }

    /// Succeeds if, after this call, enough members to make a majority with this node had promised
    /// no later round. The caller checks this node's own promise.
    pub fn confirm(
        self: &Arc<Self>,
        term: &Arc<Term>,
    ) -> impl Future<Output = Result<(), Deposed>> + use<> {
        let (confirmed, confirmation) = oneshot::channel();
        let open = Mutex::new((term.shard.members.majority(), Some(confirmed)));
        let question = Arc::new(Question { term: term.clone(), asked: self.env.now(), open });
        question.count(term.me(), question.asked);
        for peer in term.others() {
            let start = || self.env.spawn(self.clone().send_rounds(peer.clone()));
            let is_urgent = term.standby.is_urgent(peer.id, question.asked);
            self.lines.push(peer.id, question.clone(), is_urgent, start);
        }
        confirmation.map(|confirmed| confirmed.map_err(|_| Deposed))
    }

    async fn send_rounds(self: Arc<Self>, peer: Peer) {
        // A read that comes after this joins the next round, never the one that is on its way.
        while let Some(mut questions) = self.lines.next(&self.env, peer.id, std::mem::take).await {
            questions.retain(|question| question.is_open());
            if !questions.is_empty() {
                let answered = self.env.detach(self.clone().ask(peer.clone(), questions));
                self.env.before(self.env.after(LONGEST_GATHERING), answered).await;
            }
        }
    }

    async fn ask(self: Arc<Self>, peer: Peer, questions: VecDeque<Arc<Question>>) {
        let mut terms: Vec<_> = questions.iter().map(|question| question.about()).collect();
        terms.sort_unstable();
        terms.dedup();
        let request = request(ReplicationRequest::Confirm(terms.clone()));
        let refusals = answer!(self.overlay.call(&peer, &request).await, Confirmed);
        let (refusals, now) = (refusals.unwrap_or_default(), self.env.now());
        for question in questions {
            match terms.binary_search(&question.about()).ok().and_then(|at| refusals.get(at)) {
                Some(None) => question.count(peer.id, now),
                Some(Some(refusal)) => question.term.heed(refusal),
                None => question.term.standby.note_failed(peer.id, now),
            }
        }
    }
}

impl Question {
    fn about(&self) -> (ShardId, u64) {
        (self.term.shard.id, self.term.round)
    }

    fn count(&self, member: Id, now: Duration) {
        let (needed, confirmed) = &mut *self.open.lock();
        if *needed > 0 {
            self.term.standby.note_needed(member, self.asked, now);
        }
        *needed = needed.saturating_sub(1);
        confirmed.take_if(|_| *needed == 0).map(|confirmed| confirmed.send(()));
    }

    fn is_open(&self) -> bool {
        self.open.lock().1.as_ref().is_some_and(|confirmed| !confirmed.is_closed())
    }
}
