//! The ring without fingers: a lookup goes from successor to successor, N/2 hops on average.
//!
//! Stoica, Morris, Karger, Kaashoek and Balakrishnan, "Chord", 2001: its simple key location.
//!
//! Simplified: a joiner is linked in at once, and not by stabilisation. There is no list of
//! successors, so one crash cuts the ring. A node owns the keys after its id, not those before.

use std::collections::BTreeSet;

use super::ordered::{Ordered, Trees};
use crate::{
    net::{Item, Message, Sent},
    parts::{
        circle::{self, Seat, Seated},
        links::{InOrder, Link},
    },
    system::{Everyone, Newcomer, System},
};

pub struct ChordSimple;

impl InOrder for Seat {
    fn me(&self) -> Link {
        self.me
    }

    fn keys(&self) -> &BTreeSet<Item> {
        &self.keys
    }

    fn keys_mut(&mut self) -> &mut BTreeSet<Item> {
        &mut self.keys
    }

    fn links(&self) -> impl Iterator<Item = Link> {
        [self.before, self.after].into_iter()
    }
}

impl Seated for Seat {
    fn seat(&self) -> &Seat {
        self
    }

    fn seat_mut(&mut self) -> &mut Seat {
        self
    }
}

impl System for ChordSimple {
    type Node = Seat;

    fn node(&self, newcomer: &Newcomer) -> Seat {
        Seat::new(newcomer)
    }

    async fn join(&self, mut message: Message<Seat>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        message.go(contact).await?;
        Self::route(&mut message, newcomer.id).await?;
        circle::sit_down(&mut message, newcomer).await
    }

    async fn leave(&self, message: Message<Seat>) -> Sent {
        circle::stand_up(&message).await
    }

    fn state(seat: &Seat) -> usize {
        seat.state()
    }

    fn held(seat: &Seat) -> Vec<Item> {
        seat.held()
    }

    fn label(seat: &Seat) -> String {
        format!("{:016x}", seat.me.name)
    }

    fn check(&self, everyone: &Everyone<Seat>) -> anyhow::Result<()> {
        circle::check(everyone)
    }
}

impl Ordered for ChordSimple {
    fn new(_: &Trees) -> Self {
        Self
    }

    async fn route(message: &mut Message<Seat>, key: Item) -> Sent {
        while let Some(next) = message.here(|seat| (!seat.owns(key)).then_some(seat.after.address))
        {
            message.go(next).await?;
        }
        Ok(())
    }
}
