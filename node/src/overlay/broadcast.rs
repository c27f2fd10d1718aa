//! Broadcast along the fingers (El-Ansary et al. 2003).
//!
//! A node cuts its arc of the ring at the peers that it knows there, and hands each the piece up to
//! the next. So every node is asked once, and a ring that fits the leaf set takes one level. A
//! node may be missed while the ring changes; callers check what the answers cover.

use std::time::Duration;

use futures::future::join_all;
use kruh_proto::{
    Id, Peer,
    peer::{Question, Request, Response},
};

use super::{LEAVES_EACH_SIDE, Overlay};
use crate::seam::Failure;

impl Overlay {
    /// Asks the nodes after this one and before `until`; all others if that is this node's id.
    /// Each answer stands for a whole piece of the arc.
    pub async fn ask_arc(
        &self,
        until: Id,
        question: &Question,
        deadline: Duration,
    ) -> Vec<Response> {
        let tables = self.tables();
        let inside = |peer: &&Peer| is_between(self.me.id, peer.id, until);
        let mut heads: Vec<_> = tables.leaves_and_fingers().filter(inside).collect();
        heads.sort_by_key(|peer| self.me.id.distance_to(peer.id));
        heads.dedup_by_key(|peer| peer.id);
        let ends = heads.iter().skip(1).map(|peer| peer.id).chain([until]);
        let pieces = heads.iter().zip(ends);
        let asks =
            pieces.map(|(&head, until)| self.ask_piece(head.clone(), until, question, deadline));
        join_all(asks.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    /// If the first node of a piece fails, the next one stands in for it.
    async fn ask_piece(
        &self,
        mut head: Peer,
        until: Id,
        question: &Question,
        deadline: Duration,
    ) -> Option<Response> {
        let request = Request::Broadcast { until, question: question.clone() };
        let mut failed = Vec::new();
        loop {
            match self.call_until(deadline, &head, &request).await {
                Ok(response) => return Some(response),
                Err(Failure::Refused(_)) => return None,
                Err(_) if failed.len() >= LEAVES_EACH_SIDE || self.env.now() >= deadline => {
                    return None;
                }
                Err(_) => failed.push(head.id),
            }
            let lookup = self.route_from(&self.me, head.id, failed.clone());
            let next = self.env.before(deadline, lookup).await?.ok()?.path.pop()?;
            head = Some(next).filter(|next| is_between(head.id, next.id, until))?;
        }
    }
}

/// Whether `id` comes strictly between the two, clockwise. Equal ends enclose the whole ring.
fn is_between(from: Id, id: Id, until: Id) -> bool {
    id != from && (from == until || from.distance_to(id) < from.distance_to(until))
}
