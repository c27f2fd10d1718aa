//! Broadcast along the fingers, which asks each node once (El-Ansary, Alima, Brand and Haridi,
//! "Efficient broadcast in structured P2P networks", 2003).
//!
//! A node cuts its arc of the ring at the peers that it knows there, and hands each the piece up to
//! the next. A ring that fits the leaf set takes one level. A node may be missed while the ring
//! changes, so callers check what the answers cover.

use std::time::Duration;

use futures::future::join_all;
use kruh_messages::Call;
use kruh_proto::{Id, Peer};

use super::Overlay;
use crate::{peers::LEAVES_EACH_SIDE, platform::Failure};

/// Asks the nodes after this one and before `until`, or all others if that is this node's id.
/// `call_for` makes the call for a piece that ends before the given id. Each reply stands for a
/// piece.
pub(crate) async fn broadcast<C: Call>(
    overlay: &Overlay,
    until: Id,
    deadline: Duration,
    call_for: impl Fn(Id) -> C,
) -> Vec<C::Reply> {
    let me = overlay.peers.me.id;
    let tables = overlay.peers.tables();
    let mut heads: Vec<_> =
        tables.leaves_and_fingers().filter(|peer| is_between(me, peer.id, until)).collect();
    heads.sort_by_key(|peer| me.distance_to(peer.id));
    heads.dedup_by_key(|peer| peer.id);
    let mut asks = Vec::new();
    for (place, &head) in heads.iter().enumerate() {
        let end = heads.get(place + 1).map_or(until, |next| next.id);
        asks.push(ask_piece(overlay, head.clone(), end, deadline, &call_for));
    }
    join_all(asks).await.into_iter().flatten().collect()
}

/// If the first node of a piece fails, the next one stands in for it.
async fn ask_piece<C: Call>(
    overlay: &Overlay,
    mut head: Peer,
    until: Id,
    deadline: Duration,
    call_for: impl Fn(Id) -> C,
) -> Option<C::Reply> {
    let Overlay { env, peers, .. } = overlay;
    let mut failed = Vec::new();
    loop {
        match peers.call_until(deadline, &head, call_for(until)).await {
            Ok(reply) => return Some(reply),
            Err(Failure::Refused(_)) => return None,
            Err(_) if failed.len() >= LEAVES_EACH_SIDE || env.now() >= deadline => return None,
            Err(_) => failed.push(head.id),
        }
        let lookup = overlay.route_from(&peers.me, head.id, failed.clone());
        let Some(Ok(mut routed)) = env.before(deadline, lookup).await else { return None };
        let next = routed.path.pop()?;
        if !is_between(head.id, next.id, until) {
            return None;
        }
        head = next;
    }
}

/// Whether `id` comes strictly between the two, clockwise. Equal ends enclose the whole ring.
fn is_between(from: Id, id: Id, until: Id) -> bool {
    id != from && (from == until || from.distance_to(id) < from.distance_to(until))
}
