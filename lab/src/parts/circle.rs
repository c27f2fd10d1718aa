//! A bare ring, in which each node knows the one before and the one after it.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::links::{InOrder, Link, around_ring, check_keys, take_keys};
use crate::{
    net::{Item, Message, Sent},
    system::{Everyone, Newcomer},
};

pub struct Seat {
    pub me: Link,
    pub before: Link,
    pub after: Link,
    pub keys: BTreeSet<Item>,
}

pub trait Seated: InOrder {
    fn seat(&self) -> &Seat;

    fn seat_mut(&mut self) -> &mut Seat;
}

impl Seat {
    pub fn new(newcomer: &Newcomer) -> Self {
        let me = Link::to(newcomer);
        Self { me, before: me, after: me, keys: BTreeSet::new() }
    }

    pub fn owns(&self, key: Item) -> bool {
        self.me.owns(self.after, key)
    }
}

/// `message` is at the owner of the newcomer's name, and ends at the newcomer.
pub async fn sit_down<N: Seated>(message: &mut Message<N>, newcomer: &Newcomer) -> Sent {
    let mut seat = Seat::new(newcomer);
    let me = seat.me;
    message.here(|node| {
        let host = node.seat_mut();
        (seat.before, seat.after) = (host.me, std::mem::replace(&mut host.after, me));
        seat.keys.extend(take_keys(&mut host.keys, |key| me.owns(seat.after, key)));
    });
    let after = seat.after.address;
    message.go(me.address).await?;
    message.here(|node| *node.seat_mut() = seat);
    message.tell(after, |node| node.seat_mut().before = me).await
}

pub async fn stand_up<N: Seated>(message: &Message<N>) -> Sent {
    let (before, after, keys) = message.here(|node| {
        let seat = node.seat();
        (seat.before, seat.after, seat.keys.clone())
    });
    let inherit = |node: &mut N| {
        node.seat_mut().after = after;
        node.seat_mut().keys.extend(keys);
    };
    message.tell(before.address, inherit).await?;
    message.tell(after.address, |node| node.seat_mut().before = before).await
}

pub fn check<N: Seated>(everyone: &Everyone<N>) -> Result<()> {
    for (node, next) in around_ring(everyone.values().copied()) {
        let is_linked = node.seat().after == next.me() && next.seat().before == node.me();
        ensure!(is_linked, "the ring is cut after {:?}", node.me());
        check_keys(node, |key| node.seat().owns(key))?;
    }
    Ok(())
}
