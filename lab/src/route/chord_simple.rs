//! The ring without fingers: a lookup goes from successor to successor, N/2 hops on average.
//!
//! Stoica, Morris, Karger, Kaashoek and Balakrishnan, "Chord", 2001: its simple key location.
//!
//! Simplified: a joiner is linked in at once, and not by stabilisation. There is no list of
//! successors, so one crash cuts the ring. A node owns the keys after its id, not those before.

use super::ordered::{Ordered, Trees};
use crate::{
    net::{Item, Message, Sent},
    parts::{
        linked_ring::{self, RingLinks},
        links::OrderedNode,
    },
    system::{Everyone, Newcomer, System},
};

pub struct ChordSimple;

type Node = OrderedNode<RingLinks>;

impl System for ChordSimple {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        Node::new(RingLinks::new(newcomer))
    }

    async fn join(&self, mut message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        message.go(contact).await?;
        Self::route(&mut message, newcomer.id).await?;
        linked_ring::link_in(&mut message, newcomer).await
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        linked_ring::unlink(&message).await
    }

    fn state(node: &Node) -> usize {
        node.state()
    }

    fn held(node: &Node) -> Vec<Item> {
        node.held()
    }

    fn label(node: &Node) -> String {
        format!("{:016x}", node.table.me.name)
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        linked_ring::check(everyone)
    }
}

impl Ordered for ChordSimple {
    type Table = RingLinks;

    fn new(_: &Trees) -> Self {
        Self
    }

    async fn route(message: &mut Message<Node>, key: Item) -> Sent {
        while !message.here(|node| node.table.owns(key)) {
            let successor = message.here(|node| node.table.successor);
            message.go(successor.address).await?;
        }
        Ok(())
    }
}
