//! A doubly linked ring, in which each node knows only its predecessor and its successor.

use anyhow::{Result, ensure};

use super::links::{Link, OrderedNode, RoutingTable, around_ring, take_keys};
use crate::{
    net::{Item, Message, Sent},
    system::{Everyone, Newcomer},
};

#[derive(Clone, Copy)]
pub struct RingLinks {
    pub me: Link,
    pub predecessor: Link,
    pub successor: Link,
}

/// A routing table that includes the ring's links.
pub trait OnLinkedRing: RoutingTable {
    fn ring(&self) -> &RingLinks;

    fn ring_mut(&mut self) -> &mut RingLinks;
}

impl RingLinks {
    /// The links of a node that is alone.
    pub fn new(newcomer: &Newcomer) -> Self {
        let me = Link::to(newcomer);
        Self { me, predecessor: me, successor: me }
    }

    pub fn owns(&self, key: Item) -> bool {
        self.me.owns(self.successor, key)
    }
}

impl RoutingTable for RingLinks {
    fn me(&self) -> Link {
        self.me
    }

    fn links(&self) -> impl Iterator<Item = Link> {
        [self.predecessor, self.successor].into_iter()
    }
}

impl OnLinkedRing for RingLinks {
    fn ring(&self) -> &RingLinks {
        self
    }

    fn ring_mut(&mut self) -> &mut RingLinks {
        self
    }
}

/// Puts the newcomer on the ring. `message` starts at the owner of the newcomer's name, and ends at
/// the newcomer.
pub async fn link_in<T: OnLinkedRing>(
    message: &mut Message<OrderedNode<T>>,
    newcomer: &Newcomer,
) -> Sent {
    let me = Link::to(newcomer);
    let (links, keys) = message.here(|owner| {
        let ring = owner.table.ring_mut();
        let links = RingLinks { me, predecessor: ring.me, successor: ring.successor };
        ring.successor = me;
        let keys = take_keys(&mut owner.keys, |key| links.owns(key));
        (links, keys)
    });
    message.go(me.address).await?;
    message.here(|node| {
        *node.table.ring_mut() = links;
        node.keys = keys.into_iter().collect();
    });
    message.tell(links.successor.address, |node| node.table.ring_mut().predecessor = me).await
}

/// Takes the node that `message` is at off the ring. Its predecessor gets its keys.
pub async fn unlink<T: OnLinkedRing>(message: &Message<OrderedNode<T>>) -> Sent {
    let RingLinks { predecessor, successor, .. } = message.here(|node| *node.table.ring());
    let keys = message.here(|node| node.keys.clone());
    let inherit = |node: &mut OrderedNode<T>| {
        node.table.ring_mut().successor = successor;
        node.keys.extend(keys);
    };
    message.tell(predecessor.address, inherit).await?;
    message.tell(successor.address, |node| node.table.ring_mut().predecessor = predecessor).await
}

pub fn check<T: OnLinkedRing>(everyone: &Everyone<OrderedNode<T>>) -> Result<()> {
    for (node, next) in around_ring(everyone.values().copied()) {
        let ring = node.table.ring();
        let is_linked =
            ring.successor == next.table.me() && next.table.ring().predecessor == ring.me;
        ensure!(is_linked, "the ring is cut after {:?}", ring.me);
        node.check_keys(|key| ring.owns(key))?;
    }
    Ok(())
}
