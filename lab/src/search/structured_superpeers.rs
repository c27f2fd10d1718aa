//! Structured super-peers: each owns a range of the hashed names and knows all the others' ranges.
//! A search takes two hops, and a change among the super-peers is told to all of them.
//!
//! Mizrak, Cheng, Kumar and Savage, "Structured superpeers", 2003.
//!
//! Simplified: there is no outer ring. The super-peer itself keeps who has each file of its range,
//! and a range is halved when its owner has too many clients.

use std::collections::BTreeSet;

use anyhow::ensure;

use super::{
    Options, Peer, Query,
    superpeers::{Backbone, Hybrid, Member, Post},
};
use crate::{
    harness::Scenario,
    net::{Address, Item, Sent, every},
    parts::{
        dht::position,
        prefixes::contains,
        zones::{self, Zone},
    },
    report::Measures,
    system::Everyone,
};

/// Their tables together grow as the square of this.
const MAX_FULL_SUPERPEERS: usize = 4000;

pub fn run(scenario: &Scenario, options: &Options) -> anyhow::Result<Measures> {
    let least = scenario.nodes.div_ceil(MAX_FULL_SUPERPEERS);
    ensure!(
        options.superpeers.clients >= least,
        "each super-peer knows all others, so --clients must be at least {least}"
    );
    super::run::<Hybrid<KeyRanges>>(scenario, options)
}

struct KeyRanges;

type Range = Zone<BTreeSet<Address>>;

/// Gives the file's point.
async fn go_to_owner(message: &mut Post<Range>, file: Item) -> Sent<Item> {
    let point = position(file).top();
    let owner = |peer: &mut Peer<Member<Range>>| {
        peer.memory
            .seat
            .neighbours
            .iter()
            .find(|&(_, &range)| contains(range, point))
            .map(|(&owner, _)| vec![owner])
    };
    message.follow(owner).await.map(|()| point)
}

impl Backbone for KeyRanges {
    type Seat = Range;

    async fn admit(message: &Post<Range>, newcomer: Address) -> Sent {
        zones::split(message, newcomer, &|_, _| true).await
    }

    async fn resign(message: &Post<Range>) -> Sent<Option<Address>> {
        zones::vacate(message, &|_, _| true).await
    }

    async fn search(mut message: Post<Range>, query: Query, _: u32) -> Sent {
        let point = go_to_owner(&mut message, query.file).await?;
        let holders =
            message.here(|peer| peer.memory.seat.records.get(&point).cloned().unwrap_or_default());
        message.answer(holders.into_iter().map(|holder| holder as Item).collect()).await.map(drop)
    }

    async fn publish(
        message: &Post<Range>,
        holder: Address,
        files: &[Item],
        is_coming: bool,
    ) -> Sent {
        let publish = async |&file| {
            let mut note = message.clone();
            let point = go_to_owner(&mut note, file).await?;
            note.here(|peer| {
                let holders = peer.memory.seat.records.entry(point).or_default();
                _ = if is_coming { holders.insert(holder) } else { holders.remove(&holder) };
            });
            Ok(())
        };
        every(files.iter().map(publish)).await
    }

    fn entries(range: &Range) -> usize {
        range.neighbours.len() + range.records.values().map(BTreeSet::len).sum::<usize>()
    }

    fn check(superpeers: &Everyone<Peer<Member<Range>>>) -> anyhow::Result<()> {
        let ranges = || superpeers.iter().map(|(&at, peer)| (at, &peer.memory.seat));
        let published = ranges()
            .flat_map(|(_, range)| &range.records)
            .flat_map(|(&point, holders)| holders.iter().map(move |&holder| (point, holder)));
        let shared = superpeers
            .values()
            .flat_map(|peer| &peer.memory.index)
            .map(|&(file, holder)| (position(file).top(), holder));
        ensure!(
            published.collect::<BTreeSet<_>>() == shared.collect(),
            "the ranges do not list what is shared"
        );
        zones::check(&ranges().collect(), &|_, _| true)
    }
}
