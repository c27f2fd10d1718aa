//! ReadIndex: before it answers a read, a keeper confirms with a majority that it is still the
//! keeper (Ongaro, "Consensus: bridging theory and practice", 2014, section 6.4). That needs no
//! clock.
//!
//! One message to a peer serves all the reads that were waiting when it left, in all the shards
//! that the two share.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::FutureExt;
use kruh_messages::{List, replication::Confirm};
use kruh_proto::{Id, Peer};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    send_queues::{SendQueues, send_batch},
    term::{Deposed, Term},
};
use crate::{peers::Peers, platform::Env};

pub(crate) struct ReadIndex {
    env: Env,
    peers: Arc<Peers>,
    queues: SendQueues<Arc<Confirmation>>,
}

impl ReadIndex {
    pub fn new(env: Env, peers: Arc<Peers>) -> Self {
        Self { env, peers, queues: SendQueues::default() }
    }

    /// Succeeds if, after this call, enough members to make a majority with this node had promised
    /// no later round. The caller checks this node's own promise.
    pub fn confirm(
        self: &Arc<Self>,
        term: &Arc<Term>,
    ) -> impl Future<Output = Result<(), Deposed>> + use<> {
        let (confirmed, outcome) = oneshot::channel();
        let votes =
            Mutex::new(Votes { needed: term.shard.members.majority(), confirmed: Some(confirmed) });
        let confirmation =
            Arc::new(Confirmation { term: term.clone(), asked: self.env.now(), votes });
        confirmation.count_vote(term.me(), confirmation.asked);
        for peer in term.others() {
            let start = || self.env.spawn(self.clone().send_rounds(peer.clone()));
            let is_urgent = term.thrifty.is_urgent(peer.id, confirmation.asked);
            self.queues.push(peer.id, confirmation.clone(), is_urgent, start);
        }
        outcome.map(|confirmed| confirmed.map_err(|_| Deposed))
    }

    async fn send_rounds(self: Arc<Self>, peer: Peer) {
        // A read that comes after this joins the next round, never the one that is on its way.
        while let Some(mut confirmations) =
            self.queues.next(&self.env, peer.id, std::mem::take).await
        {
            confirmations.retain(|confirmation| confirmation.is_open());
            if !confirmations.is_empty() {
                send_batch(&self.env, self.clone().ask(peer.clone(), confirmations)).await;
            }
        }
    }

    async fn ask(self: Arc<Self>, peer: Peer, confirmations: VecDeque<Arc<Confirmation>>) {
        let mut terms: Vec<_> =
            confirmations.iter().map(|confirmation| confirmation.term.id()).collect();
        terms.sort_unstable();
        terms.dedup();
        let reply = self.peers.call(&peer, Confirm(List(terms.clone()))).await;
        let refusals = reply.map_or(Vec::new(), |List(refusals)| refusals);
        let now = self.env.now();
        for confirmation in confirmations {
            let place = terms.binary_search(&confirmation.term.id()).ok();
            match place.and_then(|place| refusals.get(place)) {
                Some(None) => confirmation.count_vote(peer.id, now),
                Some(Some(refusal)) => confirmation.term.end_if_superseded(refusal),
                None => confirmation.term.thrifty.note_failed(peer.id, now),
            }
        }
    }
}

/// A confirmation fails by being dropped, when every member has answered and too few have agreed.
struct Confirmation {
    term: Arc<Term>,
    asked: Duration,
    votes: Mutex<Votes>,
}

struct Votes {
    /// How many more members must agree.
    needed: usize,
    confirmed: Option<oneshot::Sender<()>>,
}

impl Confirmation {
    fn count_vote(&self, member: Id, now: Duration) {
        let mut votes = self.votes.lock();
        if votes.needed == 0 {
            return;
        }
        self.term.thrifty.note_needed(member, self.asked, now);
        votes.needed -= 1;
        if votes.needed == 0
            && let Some(confirmed) = votes.confirmed.take()
        {
            let _ = confirmed.send(());
        }
    }

    fn is_open(&self) -> bool {
        self.votes.lock().confirmed.as_ref().is_some_and(|confirmed| !confirmed.is_closed())
    }
}
