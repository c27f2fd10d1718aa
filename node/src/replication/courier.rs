//! Takes a keeper's records to the members. One message to a peer carries all that waits for it, in
//! all the shards that the two share. Each part is fenced, and answered, by itself.

use std::{collections::VecDeque, sync::Arc};

use kruh_proto::{Peer, limits, peer::ReplicationRequest};

use super::{
    ballot::Ballot,
    lines::{LONGEST_GATHERING, Lines},
    request,
};
use crate::{
    overlay::Overlay,
    seam::{Env, answer},
};

/// Up to here a message takes the link's lane for small frames, where no transfer is in its way.
const MESSAGE_BYTES: usize = limits::SMALL_FRAME_BYTES - 64;

pub(super) struct Courier {
    env: Env,
    overlay: Arc<Overlay>,
    lines: Lines<Arc<Ballot>>,
}

impl Courier {
    pub fn new(env: Env, overlay: Arc<Overlay>) -> Self {
        Self { env, overlay, lines: Lines::default() }
    }

    pub fn send(self: &Arc<Self>, member: &Peer, ballot: Arc<Ballot>, is_urgent: bool) {
        let start = || self.env.spawn(self.clone().send_waiting(member.clone()));
        self.lines.push(member.id, ballot, is_urgent, start);
    }

    async fn send_waiting(self: Arc<Self>, member: Peer) {
        while let Some((ballots, is_full)) = self.lines.next(&self.env, member.id, fill).await {
            let answered = self.env.detach(self.clone().deliver(member.clone(), ballots));
            if !is_full {
                self.env.before(self.env.after(LONGEST_GATHERING), answered).await;
            }
        }
    }

    async fn deliver(self: Arc<Self>, member: Peer, ballots: Vec<Arc<Ballot>>) {
        let proposals = ballots.iter().map(|ballot| ballot.proposal.clone()).collect();
        let request = request(ReplicationRequest::Propose(proposals));
        let refusals = answer!(self.overlay.call(&member, &request).await, Confirmed);
        let mut refusals = refusals.into_iter().flatten();
        for ballot in ballots {
            match refusals.next() {
                Some(None) => ballot.count(member.id),
                refusal => ballot.miss(&member, refusal.flatten()),
            }
        }
    }
}

/// The ballots of one message, and whether it had no room for all.
fn fill(waiting: &mut VecDeque<Arc<Ballot>>) -> (Vec<Arc<Ballot>>, bool) {
    let mut bytes = 0;
    let fitting = waiting.iter().take_while(|ballot| {
        bytes += ballot.bytes;
        bytes <= MESSAGE_BYTES
    });
    let count = fitting.count().max(1);
    (waiting.drain(..count).collect(), bytes > MESSAGE_BYTES)
}
