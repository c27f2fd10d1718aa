//! One system on its network.

use std::{ops::Deref, sync::Arc};

use anyhow::Result;
use futures::{FutureExt, future::LocalBoxFuture};

use super::Crowd;
use crate::{
    net::{Address, Bill, Host, Item, Message, Network, Purpose, Sent, clock::Millis},
    system::{Everyone, Newcomer, System},
};

pub struct World<S: System> {
    pub system: S,
    network: Arc<Network<S::Node>>,
    crowd: Crowd,
}

impl<S: System> Deref for World<S> {
    type Target = Crowd;

    fn deref(&self) -> &Crowd {
        &self.crowd
    }
}

impl<S: System> World<S> {
    pub(super) fn new(system: S, crowd: Crowd) -> Self {
        Self { system, network: Network::new(), crowd }
    }

    /// For work that is not measured.
    pub fn start(&self, origin: Address) -> Message<S::Node> {
        self.network.start(origin, Purpose::Upkeep)
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&[Host<S::Node>]) -> T) -> T {
        self.network.inspect(look)
    }

    pub(super) fn billed<'a>(
        &'a self,
        origin: Address,
        purpose: Purpose,
        work: impl AsyncFnOnce(Message<S::Node>) -> Sent + 'a,
    ) -> Billed<'a> {
        let message = self.network.start(origin, purpose);
        async move { (work(message.clone()).await, self.network.bill(&message)) }.boxed_local()
    }
}

pub(super) type Billed<'a> = LocalBoxFuture<'a, (Sent, Bill)>;

/// What the harness sees of one node.
pub(super) struct Sight {
    pub state: usize,
    pub held: Vec<Item>,
    pub traffic: u64,
}

/// A world without its system's types, so that the harness is compiled once and not for each.
pub(super) trait Nodes {
    fn crowd(&self) -> &Crowd;
    fn overlaps_joins(&self) -> bool;
    fn settles_in(&self) -> Millis;
    fn messages(&self) -> u64;
    fn join<'a>(&'a self, newcomer: &'a Newcomer, place: [f64; 2]) -> Billed<'a>;
    fn leave(&self, at: Address) -> Billed<'_>;
    fn stop(&self, at: Address);
    fn tend(&self, at: Address) -> LocalBoxFuture<'_, bool>;
    fn look_at(&self, at: Address) -> Sight;
    fn label(&self, at: Address) -> String;
    fn check(&self) -> Result<()>;
}

impl<S: System> Nodes for World<S> {
    fn crowd(&self) -> &Crowd {
        &self.crowd
    }

    fn overlaps_joins(&self) -> bool {
        S::OVERLAPS_JOINS
    }

    fn settles_in(&self) -> Millis {
        S::SETTLES_IN
    }

    fn messages(&self) -> u64 {
        self.network.messages()
    }

    fn join<'a>(&'a self, newcomer: &'a Newcomer, place: [f64; 2]) -> Billed<'a> {
        self.network.add(self.system.node(newcomer), place);
        self.billed(newcomer.address, Purpose::Upkeep, async |message| {
            self.system.join(message, newcomer).await
        })
    }

    fn leave(&self, at: Address) -> Billed<'_> {
        self.billed(at, Purpose::Upkeep, async |message| self.system.leave(message).await)
    }

    fn stop(&self, at: Address) {
        self.network.stop(at);
    }

    fn tend(&self, at: Address) -> LocalBoxFuture<'_, bool> {
        self.system.tend(self.start(at)).boxed_local()
    }

    fn look_at(&self, at: Address) -> Sight {
        self.inspect(|hosts| {
            let Host { node, traffic, .. } = &hosts[at];
            Sight { state: S::state(node), held: S::held(node), traffic: *traffic }
        })
    }

    fn label(&self, at: Address) -> String {
        self.inspect(|hosts| S::label(&hosts[at].node))
    }

    fn check(&self) -> Result<()> {
        self.inspect(|hosts| {
            let mut everyone = Everyone::new();
            everyone.extend(self.members().iter().map(|&at| (at, &hosts[at].node)));
            self.system.check(&everyone)
        })
    }
}
