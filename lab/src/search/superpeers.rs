//! What the hybrid systems share. Each peer is the client of one super-peer, which indexes its
//! files and searches for it. The systems differ in the backbone among the super-peers.
//!
//! A newcomer that finds its super-peer full becomes one itself, and takes half of the clients. A
//! super-peer that leaves sends its clients to another. A client does not replace a super-peer that
//! has crashed.

use std::{collections::BTreeSet, marker::PhantomData};

use anyhow::ensure;
use futures::TryFutureExt;

use super::{Peer, Query, Search};
use crate::{
    args::count_in,
    net::{Address, Failed, Item, Message, Sent, every},
    parts::zones::{Zone, Zoned},
    system::{Everyone, Newcomer},
};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "superpeers")]
pub struct Options {
    /// With super-peers: one with this many clients shares them with the next that comes
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = count_in(1, 100_000))]
    pub clients: usize,
}

#[derive(Default)]
pub struct Member<S> {
    pub superpeer: Address,
    /// A super-peer is its own client too.
    pub clients: BTreeSet<Address>,
    pub index: BTreeSet<(Item, Address)>,
    /// A super-peer's place in the backbone.
    pub backbone: S,
}

pub type HybridMessage<S> = Message<Peer<Member<S>>>;

impl<S> Member<S> {
    /// The clients that have `file`.
    pub fn holders(&self, file: Item) -> Vec<Item> {
        self.index
            .range((file, 0)..=(file, Address::MAX))
            .map(|&(_, holder)| holder as Item)
            .collect()
    }

    /// Forgets `clients`, which must be sorted, and their files.
    fn release(&mut self, clients: &[Address]) {
        self.clients.retain(|client| clients.binary_search(client).is_err());
        self.index.retain(|(_, client)| clients.binary_search(client).is_err());
    }
}

impl<V: Clone> Zoned for Peer<Member<Zone<V>>> {
    type Record = V;

    fn zone(&mut self) -> &mut Zone<V> {
        &mut self.memory.backbone
    }
}

/// The network among the super-peers. Each message starts at a super-peer.
pub trait Backbone {
    type State: Default;

    /// Whether there are ever more super-peers than one.
    const GROWS: bool = true;

    /// Makes `newcomer` a super-peer.
    async fn admit(message: &HybridMessage<Self::State>, newcomer: Address) -> Sent;

    /// Takes this super-peer out of the backbone. Returns one that stays, unless this was the last.
    async fn resign(message: &HybridMessage<Self::State>) -> Sent<Option<Address>>;

    async fn search(message: HybridMessage<Self::State>, query: Query, ttl: u32) -> Sent;

    /// Announces that a peer with these files has come, or is going.
    async fn publish(
        _: &HybridMessage<Self::State>,
        _holder: Address,
        _files: &[Item],
        _is_coming: bool,
    ) -> Sent {
        Ok(())
    }

    fn entries(_: &Self::State) -> usize {
        0
    }

    fn check(superpeers: &Everyone<Peer<Member<Self::State>>>) -> anyhow::Result<()>;
}

pub struct Hybrid<B> {
    clients: usize,
    /// The TTL of a flood among super-peers.
    ttl: u32,
    backbone: PhantomData<B>,
}

impl<B> Hybrid<B> {
    pub fn with(options: &Options, ttl: u32) -> Self {
        Self { clients: options.clients, ttl, backbone: PhantomData }
    }
}

/// `client` is told to take `superpeer`, and sends it the names of its files.
async fn attach<S>(
    message: &HybridMessage<S>,
    client: Address,
    superpeer: Address,
) -> Sent<HybridMessage<S>> {
    let mut upload = message.clone();
    upload.pass(client).await?;
    let files = upload.here(|peer| {
        peer.memory.superpeer = superpeer;
        peer.files.clone()
    });
    upload.pass(superpeer).await?;
    upload.here(|peer| {
        peer.memory.clients.insert(client);
        peer.memory.index.extend(files.into_iter().map(|file| (file, client)));
    });
    Ok(upload)
}

async fn send_clients<S>(
    message: &HybridMessage<S>,
    clients: Vec<Address>,
    superpeer: Address,
) -> Sent {
    every(clients.iter().map(|&client| attach(message, client, superpeer).map_ok(drop))).await?;
    message.here(|peer| peer.memory.release(&clients));
    Ok(())
}

pub async fn go_to_superpeer<S>(message: &mut HybridMessage<S>) -> Sent {
    let superpeer = message.here(|peer| peer.memory.superpeer);
    message.go(superpeer).await
}

impl<B: Backbone> Search for Hybrid<B> {
    type Memory = Member<B::State>;

    fn new(options: &super::Options) -> Self {
        Self::with(&options.superpeers, options.ttl)
    }

    fn entries(member: &Self::Memory) -> usize {
        member.clients.len().max(1) + member.index.len() + B::entries(&member.backbone)
    }

    async fn search(&self, mut message: HybridMessage<B::State>, query: Query) -> Sent {
        go_to_superpeer(&mut message).await?;
        B::search(message, query, self.ttl).await
    }

    async fn join(&self, mut message: HybridMessage<B::State>, newcomer: &Newcomer) -> Sent {
        let me = newcomer.address;
        let mut superpeer = me;
        if let Some(contact) = newcomer.contact {
            message.go(contact).await?;
            go_to_superpeer(&mut message).await?;
            let host = message.at();
            if B::GROWS && message.here(|peer| peer.memory.clients.len()) > self.clients {
                B::admit(&message, me).await?;
                let half = message.here(|peer| {
                    let others =
                        peer.memory.clients.iter().copied().filter(|&client| client != host);
                    others.skip(1).step_by(2).collect()
                });
                send_clients(&message, half, me).await?;
            } else {
                superpeer = host;
            }
        }
        let at_superpeer = attach(&message, me, superpeer).await?;
        B::publish(&at_superpeer, me, &newcomer.files, true).await
    }

    async fn leave(&self, mut message: HybridMessage<B::State>) -> Sent {
        let me = message.at();
        let files = message.here(|peer| peer.files.clone());
        go_to_superpeer(&mut message).await?;
        message.here(|peer| peer.memory.release(&[me]));
        B::publish(&message, me, &files, false).await?;
        if message.at() != me {
            return Ok(());
        }
        let clients = message.here(|peer| Vec::from_iter(peer.memory.clients.iter().copied()));
        let heir = match B::resign(&message).await? {
            Some(heir) => heir,
            None => {
                let heir = *clients.first().ok_or(Failed)?;
                let backbone = message.here(|peer| std::mem::take(&mut peer.memory.backbone));
                message.tell(heir, |peer| peer.memory.backbone = backbone).await?;
                heir
            }
        };
        send_clients(&message, clients, heir).await
    }

    fn check(&self, everyone: &Everyone<Peer<Self::Memory>>) -> anyhow::Result<()> {
        let mut superpeers = everyone.clone();
        superpeers.retain(|&address, peer| peer.memory.superpeer == address);
        let clients = superpeers
            .iter()
            .flat_map(|(&at, peer)| peer.memory.clients.iter().map(move |&client| (client, at)));
        let belong = everyone.iter().map(|(&address, peer)| (address, peer.memory.superpeer));
        ensure!(
            clients.collect::<BTreeSet<_>>() == belong.collect(),
            "clients and super-peers disagree"
        );
        for (address, peer) in &superpeers {
            let files = peer
                .memory
                .clients
                .iter()
                .flat_map(|client| everyone[client].files.iter().map(|&file| (file, *client)));
            ensure!(peer.memory.index == files.collect(), "node {address} has a wrong index");
        }
        B::check(&superpeers)
    }
}

/// A super-peer answers for its clients.
pub async fn answer_for_clients<S>(message: &HybridMessage<S>, query: Query) -> Sent {
    let holders = message.here(|peer| peer.memory.holders(query.file));
    if !holders.is_empty() {
        message.answer(holders).await?;
    }
    Ok(())
}
