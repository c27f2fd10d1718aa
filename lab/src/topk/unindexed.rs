//! Top-k on the networks of `search`, in which rows stay with the peers that brought them.

use super::{Options, Ranking, Row, TopK};
use crate::{
    net::{Address, Item, Message, Sent},
    search::{Peer, Search, Searching},
    system::{Everyone, Newcomer, System},
};

pub type Node<R> = Peer<<<R as Ranker>::Network as Search>::Memory>;

pub trait Ranker: Sized {
    type Network: Search;

    fn new(options: &Options) -> (Self, Self::Network);

    /// The peer to which `peer` gives its rows when it leaves.
    fn heir(peer: &Node<Self>) -> Option<Address>;

    async fn top(&self, message: Message<Node<Self>>, ranking: &Ranking) -> Sent;
}

pub struct AtPeers<R: Ranker> {
    ranker: R,
    network: Searching<R::Network>,
}

pub fn own_best<M>(peer: &Peer<M>, ranking: &Ranking) -> Vec<Row> {
    ranking.best(peer.rows.iter().copied().map(Row))
}

impl<R: Ranker> System for AtPeers<R> {
    type Node = Node<R>;

    fn node(&self, newcomer: &Newcomer) -> Node<R> {
        self.network.node(newcomer)
    }

    async fn join(&self, message: Message<Node<R>>, newcomer: &Newcomer) -> Sent {
        self.network.join(message, newcomer).await
    }

    async fn leave(&self, message: Message<Node<R>>) -> Sent {
        if let Some(heir) = message.here(|peer| R::heir(peer)) {
            let rows = message.here(|peer| std::mem::take(&mut peer.rows));
            message.tell(heir, |peer| peer.rows.extend(rows)).await?;
        }
        self.network.leave(message).await
    }

    fn state(peer: &Node<R>) -> usize {
        Searching::<R::Network>::state(peer)
    }

    fn held(peer: &Node<R>) -> Vec<Item> {
        peer.rows.clone()
    }

    fn label(peer: &Node<R>) -> String {
        format!("{} rows", peer.rows.len())
    }

    fn check(&self, everyone: &Everyone<Node<R>>) -> anyhow::Result<()> {
        self.network.check(everyone)
    }
}

impl<R: Ranker> TopK for AtPeers<R> {
    const LEAVES_ROWS_IN_PLACE: bool = true;

    fn new(options: &Options) -> Self {
        let (ranker, network) = R::new(options);
        Self { ranker, network: Searching { strategy: network } }
    }

    async fn store(&self, message: Message<Node<R>>, rows: &[Row]) -> Sent {
        message.here(|peer| peer.rows.extend(rows.iter().map(|row| row.0)));
        Ok(())
    }

    async fn top(&self, message: Message<Node<R>>, ranking: &Ranking) -> Sent {
        self.ranker.top(message, ranking).await
    }
}
