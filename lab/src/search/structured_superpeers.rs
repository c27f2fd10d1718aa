//! Structured super-peers: each owns a range of the hashed names and knows all the others' ranges.
//! A search takes two hops, and a change among the super-peers is told to all of them.
//!
//! Mizrak, Cheng, Kumar and Savage, "Structured superpeers", 2003.
//!
//! Simplified: there is no outer ring. The super-peer itself keeps who has each file of its range,
//! and a range is halved when its owner has too many clients.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;

use super::{
    Options, Peer, Query,
    superpeers::{Backbone, Hybrid, HybridMessage, Member},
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

/// The super-peers are bounded, since their tables together grow as the square of their number.
const MAX_FULL_SUPERPEERS: usize = 4000;

pub fn run(scenario: &Scenario, options: &Options) -> anyhow::Result<Measures> {
    let min_clients = scenario.nodes.div_ceil(MAX_FULL_SUPERPEERS);
    ensure!(
        options.superpeers.clients >= min_clients,
        "each super-peer knows all others, so --clients must be at least {min_clients}"
    );
    super::run::<Hybrid<KeyRanges>>(scenario, options)
}

struct KeyRanges;

type Range = Zone<BTreeSet<Address>>;

/// Takes the message to the super-peer whose range has the file, and returns the file's point.
async fn go_to_owner(message: &mut HybridMessage<Range>, file: Item) -> Sent<Item> {
    let point = position(file).top();
    let next_hops = |peer: &mut Peer<Member<Range>>| {
        let ranges = &peer.memory.backbone.neighbours;
        let (&owner, _) = ranges.iter().find(|&(_, &range)| contains(range, point))?;
        Some(vec![owner])
    };
    message.follow(next_hops).await?;
    Ok(point)
}

impl Backbone for KeyRanges {
    type State = Range;

    async fn admit(message: &HybridMessage<Range>, newcomer: Address) -> Sent {
        zones::split(message, newcomer, &|_, _| true).await
    }

    async fn resign(message: &HybridMessage<Range>) -> Sent<Option<Address>> {
        zones::vacate(message, &|_, _| true).await
    }

    async fn search(mut message: HybridMessage<Range>, query: Query, _: u32) -> Sent {
        let point = go_to_owner(&mut message, query.file).await?;
        let holders = message
            .here(|peer| peer.memory.backbone.records.get(&point).cloned().unwrap_or_default());
        message.answer(holders.into_iter().map(|holder| holder as Item).collect()).await.map(drop)
    }

    async fn publish(
        message: &HybridMessage<Range>,
        holder: Address,
        files: &[Item],
        is_coming: bool,
    ) -> Sent {
        let publish = async |&file| {
            let mut note = message.clone();
            let point = go_to_owner(&mut note, file).await?;
            note.here(|peer| {
                let holders = peer.memory.backbone.records.entry(point).or_default();
                if is_coming {
                    holders.insert(holder);
                } else {
                    holders.remove(&holder);
                }
            });
            Ok(())
        };
        every(files.iter().map(publish)).await
    }

    fn entries(range: &Range) -> usize {
        range.neighbours.len() + range.records.values().map(BTreeSet::len).sum::<usize>()
    }

    fn check(superpeers: &Everyone<Peer<Member<Range>>>) -> anyhow::Result<()> {
        let mut ranges = BTreeMap::new();
        let mut published = BTreeSet::new();
        let mut shared = BTreeSet::new();
        for (&at, peer) in superpeers {
            ranges.insert(at, &peer.memory.backbone);
            for (&point, holders) in &peer.memory.backbone.records {
                published.extend(holders.iter().map(|&holder| (point, holder)));
            }
            for &(file, holder) in &peer.memory.index {
                shared.insert((position(file).top(), holder));
            }
        }
        ensure!(published == shared, "the ranges do not list what is shared");
        zones::check(&ranges, &|_, _| true)
    }
}
