//! An overlay that keeps its keys in order need only route. Puts and gets follow, as do ranges.

use super::{Options, Overlay, answer_if_held, p_grid, p_tree};
use crate::{
    net::{Item, Message, Sent},
    parts::links::{OrderedNode, RoutingTable},
    system::System,
};

#[derive(clap::Args, Clone)]
pub struct Trees {
    #[command(flatten)]
    pub p_grid: p_grid::Options,

    #[command(flatten)]
    pub p_tree: p_tree::Options,
}

pub trait Ordered: System<Node = OrderedNode<<Self as Ordered>::Table>> {
    type Table: RoutingTable;

    fn new(options: &Trees) -> Self;

    /// Takes the message to the key's owner.
    async fn route(message: &mut Message<Self::Node>, key: Item) -> Sent;
}

impl<S: Ordered> Overlay for S {
    fn new(options: &Options) -> Self {
        Ordered::new(&options.trees)
    }

    async fn put(&self, mut message: Message<S::Node>, key: Item) -> Sent {
        S::route(&mut message, key).await?;
        message.here(|node| node.keys.insert(key));
        Ok(())
    }

    async fn get(&self, mut message: Message<S::Node>, key: Item) -> Sent {
        S::route(&mut message, key).await?;
        answer_if_held(&message, key, |node| node.keys.contains(&key)).await
    }
}
