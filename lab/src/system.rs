//! What every system does, whatever its family: its nodes join and leave.

use std::collections::BTreeMap;

use crate::net::{Address, Item, Message, Sent, clock::Millis};

/// All that a node knows when it starts.
pub struct Newcomer {
    pub address: Address,
    /// A random number, of which a system makes what it needs: an id, a name or a point.
    pub id: u64,
    /// Some node that has joined; `None` for the first.
    pub contact: Option<Address>,
    /// The nodes that the graph links the newcomer to, if there is a graph.
    pub neighbours: Vec<Address>,
    pub files: Vec<Item>,
}

/// The global view of the nodes that are up, for checks.
pub type Everyone<'a, N> = BTreeMap<Address, &'a N>;

pub trait System {
    type Node;

    /// Whether the protocol lets many nodes join at once.
    const OVERLAPS_JOINS: bool = false;
    /// How long nodes that work in the background need to catch up with a change.
    const SETTLES_IN: Millis = 0;

    /// The state of a node that is alone.
    fn node(&self, newcomer: &Newcomer) -> Self::Node;

    /// `message` starts at the newcomer.
    async fn join(&self, message: Message<Self::Node>, newcomer: &Newcomer) -> Sent;

    /// The last node never leaves.
    async fn leave(&self, message: Message<Self::Node>) -> Sent;

    /// A node's periodic work. Returns whether anything changed.
    async fn maintain(&self, _: Message<Self::Node>) -> bool {
        false
    }

    /// The number of links and other entries that the node keeps in order to find things.
    fn state(node: &Self::Node) -> usize;

    /// The data that is lost with the node, unless others have copies.
    fn held(node: &Self::Node) -> Vec<Item>;

    /// The node's place in the structure, for traces.
    fn label(node: &Self::Node) -> String;

    /// Checks the structure's invariants, which hold whenever nothing joins or leaves, until a
    /// crash.
    fn check(&self, everyone: &Everyone<Self::Node>) -> anyhow::Result<()>;
}
