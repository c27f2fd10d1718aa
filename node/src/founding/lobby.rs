//! What a node learns from the callers that it has to turn away, and what it tells them.

use kruh_proto::{
    Id,
    link::{Caller, Candidacy, Introduction, Rejection},
};
use parking_lot::Mutex;

use crate::{storage::Rejoin, sync::Signal};

/// The lobby exists before the node does, since calls come while the node has no cluster.
#[derive(Default)]
pub struct Lobby {
    state: Mutex<State>,
    called: Signal,
}

#[derive(Default)]
struct State {
    /// The last call from a cluster that this node is not part of.
    call: Option<Rejoin>,
    /// This node's id, while it takes part in electing a founder.
    voter: Option<Id>,
    vote: Option<Candidacy>,
}

impl Lobby {
    /// Answers a caller who comes before there is a node.
    pub fn turn_away(&self, caller: &Caller) -> Rejection {
        if let Caller::Peer(introduction) = caller {
            self.note_call(introduction);
        }
        let mut state = self.state.lock();
        let Some(node) = state.voter else { return Rejection::Starting };
        if let Caller::Newcomer(Some(candidacy)) = caller
            && state.vote.is_none()
        {
            state.vote = Some(candidacy.clone());
        }
        Rejection::Expecting { node, vote: state.vote.clone() }
    }

    pub(crate) fn note_call(&self, introduction: &Introduction) {
        let through = vec![introduction.address.clone()];
        self.state.lock().call = Some(Rejoin { cluster: introduction.cluster, through });
        self.called.notify();
    }

    /// Waits for a node of some cluster to call, in the belief that one of its peers is here.
    pub(crate) async fn next_call(&self) -> Rejoin {
        loop {
            if let Some(call) = self.state.lock().call.take() {
                return call;
            }
            self.called.until(|| self.state.lock().call.is_some()).await;
        }
    }

    pub(super) fn set_voter(&self, voter: Option<Id>) {
        self.state.lock().voter = voter;
    }

    pub(super) fn vote(&self) -> Option<Candidacy> {
        self.state.lock().vote.clone()
    }

    /// Votes for this node's own candidacy unless the vote is taken, and tells whether it has the vote.
    pub(super) fn stand(&self, candidacy: &Candidacy) -> bool {
        let mut state = self.state.lock();
        let vote = state.vote.get_or_insert_with(|| candidacy.clone());
        vote == candidacy
    }

    pub(super) fn release_vote(&self) {
        self.state.lock().vote = None;
    }
}
