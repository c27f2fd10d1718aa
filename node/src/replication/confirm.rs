//! Confirms that a keeper is still the keeper. One message to a peer serves all the reads that were
//! waiting when it left, in all the shards that the two share.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_proto::{
    Id, Peer, ShardId,
    peer::{Refusal, ReplicationRequest},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    request,
    term::{Deposed, Term},
};
use crate::{
    overlay::Overlay,
    seam::{Env, answer},
};

/// Those who wait, by shard and round. Each is told the refusal, if there is one.
type Waiting = BTreeMap<(ShardId, u64), Vec<oneshot::Sender<Option<Refusal>>>>;

pub(super) struct Confirmer {
    env: Env,
    overlay: Arc<Overlay>,
    /// A peer has an entry while a task is sending to it.
    waiting: Mutex<BTreeMap<Id, Waiting>>,
}

impl Confirmer {
    pub fn new(env: Env, overlay: Arc<Overlay>) -> Self {
        Self { env, overlay, waiting: Mutex::default() }
    }

    /// Succeeds if, after this call began, enough members to make a majority with this node had
    /// promised no later round. The caller checks this node's own promise.
    pub async fn confirm(self: &Arc<Self>, term: &Term) -> Result<(), Deposed> {
        let mut answers: FuturesUnordered<_> =
            term.others().map(|peer| self.enqueue(peer, term)).collect();
        let mut needed = term.shard.members.majority() - 1;
        while needed > 0 {
            match answers.next().await.ok_or(Deposed)? {
                Ok(None) => needed -= 1,
                Ok(Some(refusal)) => term.heed(&refusal),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn enqueue(self: &Arc<Self>, peer: &Peer, term: &Term) -> oneshot::Receiver<Option<Refusal>> {
        let (waiter, answer) = oneshot::channel();
        let mut waiting = self.waiting.lock();
        if !waiting.contains_key(&peer.id) {
            self.env.spawn(self.clone().send_rounds(peer.clone()));
        }
        waiting
            .entry(peer.id)
            .or_default()
            .entry((term.shard.id, term.round))
            .or_default()
            .push(waiter);
        answer
    }

    async fn send_rounds(self: Arc<Self>, peer: Peer) {
        while let Some(round) = self.next_round(peer.id) {
            let request = request(ReplicationRequest::Confirm(round.keys().copied().collect()));
            let refusals = answer!(self.overlay.call(&peer, &request).await, Confirmed);
            for (waiters, refusal) in round.into_values().zip(refusals.unwrap_or_default()) {
                waiters.into_iter().for_each(|waiter| drop(waiter.send(refusal.clone())));
            }
        }
    }

    /// A read that comes after this joins the next round, never the one that is on its way.
    fn next_round(&self, peer: Id) -> Option<Waiting> {
        let mut waiting = self.waiting.lock();
        let round = waiting.remove(&peer).filter(|round| !round.is_empty())?;
        waiting.insert(peer, Waiting::new());
        Some(round)
    }
}
