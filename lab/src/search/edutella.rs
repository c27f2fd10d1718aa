//! Edutella: the super-peers form a hypercube. One that gets a query along some dimension passes it
//! on only along the higher ones, so each gets it exactly once, within log N hops.
//!
//! Nejdl and others, "Super-peer-based routing and clustering strategies for RDF-based peer-to-peer
//! networks", 2003, on HyperCuP by Schlosser, Sintek, Decker and Nejdl, 2002.
//!
//! Simplified: there are no indices of schemas, so a query goes to all. A super-peer that stands in
//! for vacant corners has a whole subcube.

use kruh_proto::Prefix;

use super::{
    Peer, Query,
    superpeers::{Backbone, HybridMessage, Member, answer_for_clients},
};
use crate::{
    net::{Address, Sent, spread},
    parts::{
        prefixes::{bits, other_side},
        zones::{self, Zone},
    },
    system::Everyone,
};

pub struct Hypercube;

pub type Corners = Zone<()>;

/// Whether some corner of one subcube is next to some corner of the other.
fn are_adjacent(one: Prefix, other: Prefix) -> bool {
    let depth = one.depth().min(other.depth());
    let differences = (bits(one) ^ bits(other)).unbounded_shr(64 - u32::from(depth));
    differences.count_ones() == 1
}

/// The branches of a broadcast that has come along the dimensions below `first`: for each further
/// one, the neighbours that can take it on, and the dimension at which they begin.
pub fn branches(corners: &Corners, first: u8) -> Vec<(Vec<Address>, u8)> {
    let across = |dimension| {
        corners.neighbours_in(other_side(corners.prefix, dimension)).map(|(at, _)| at).collect()
    };
    (first..corners.prefix.depth()).map(|dimension| (across(dimension), dimension + 1)).collect()
}

impl Backbone for Hypercube {
    type State = Corners;

    async fn admit(message: &HybridMessage<Corners>, newcomer: Address) -> Sent {
        zones::split(message, newcomer, &are_adjacent).await
    }

    async fn resign(message: &HybridMessage<Corners>) -> Sent<Option<Address>> {
        zones::vacate(message, &are_adjacent).await
    }

    async fn search(message: HybridMessage<Corners>, query: Query, _: u32) -> Sent {
        // A branch is one of `branches`, or `None` for the super-peer's own answer.
        let start = (message.clone(), Some((vec![message.at()], 0)));
        spread(vec![start], async |(mut message, branch): (HybridMessage<Corners>, _)| {
            let Some((choices, first)) = branch else {
                answer_for_clients(&message, query).await?;
                return Ok(Vec::new());
            };
            message.go_to_first(choices).await?;
            let onward = message.here(|peer| branches(&peer.memory.backbone, first));
            let mut next: Vec<_> =
                onward.into_iter().map(|branch| (message.clone(), Some(branch))).collect();
            next.push((message, None));
            Ok(next)
        })
        .await;
        Ok(())
    }

    fn entries(corners: &Corners) -> usize {
        corners.neighbours.len()
    }

    fn check(superpeers: &Everyone<Peer<Member<Corners>>>) -> anyhow::Result<()> {
        let subcubes = superpeers.iter().map(|(&at, peer)| (at, &peer.memory.backbone)).collect();
        zones::check(&subcubes, &are_adjacent)
    }
}
