//! Ranges on the overlays of `route` that keep their keys in order.

use super::{Options, Range, Ranges};
use crate::{
    net::{Item, Message, Sent, every, spread},
    parts::links::{Link, RoutingTable, best_first},
    route::{Overlay, ordered::Ordered, p_grid::PGrid},
};

async fn put_each<S: Overlay>(system: &S, message: Message<S::Node>, keys: &[Item]) -> Sent {
    every(keys.iter().map(|&key| system.put(message.clone(), key))).await
}

enum Branch {
    Answer,
    /// The walk goes on from the key that it has reached. On a ring, the first node's name may be
    /// above it.
    Onward(Item),
}

impl<S: Ordered> Ranges for S {
    fn new(options: &Options) -> Self {
        Ordered::new(&options.trees)
    }

    async fn store(&self, message: Message<S::Node>, keys: &[Item]) -> Sent {
        put_each(self, message, keys).await
    }

    /// The query walks from the owner of the range's start, from neighbour to neighbour. A
    /// neighbour that is gone is skipped by the next link.
    async fn range(&self, mut message: Message<S::Node>, range: &Range) -> Sent {
        // If that owner is gone, the walk starts where the route has ended.
        let _ = S::route(&mut message, *range.start()).await;
        let answer_and_go_on = |message: Message<_>, reached| {
            vec![(message.clone(), Branch::Answer), (message, Branch::Onward(reached))]
        };
        let first = answer_and_go_on(message, *range.start());
        spread(first, async |(mut message, branch): (Message<S::Node>, _)| {
            let Branch::Onward(reached) = branch else {
                let keys = message.here(|node| node.keys.range(range.clone()).copied().collect());
                message.answer(keys).await?;
                return Ok(Vec::new());
            };
            let is_ahead = |link: &Link| reached < link.name && link.name <= *range.end();
            let onward = message
                .here(|node| best_first(node.table.links().filter(is_ahead), |link| link.name));
            message.go_to_first(onward).await?;
            let name = message.here(|node| node.table.me().name);
            Ok(if name > reached { answer_and_go_on(message, name) } else { Vec::new() })
        })
        .await;
        Ok(())
    }
}

impl Ranges for PGrid {
    fn new(options: &Options) -> Self {
        Self { options: options.trees.p_grid.clone() }
    }

    async fn store(&self, message: Message<Self::Node>, keys: &[Item]) -> Sent {
        put_each(self, message, keys).await
    }

    async fn range(&self, message: Message<Self::Node>, range: &Range) -> Sent {
        Self::shower(message, range).await;
        Ok(())
    }
}
