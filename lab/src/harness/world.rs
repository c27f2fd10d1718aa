//! One system on its network.

use std::{ops::Deref, sync::Arc};

use anyhow::Result;
use futures::{FutureExt, future::LocalBoxFuture};

use super::Membership;
use crate::{
    net::{Address, Host, Item, Message, Network, OperationLog, Purpose, Sent, clock::Millis},
    system::{Everyone, Newcomer, System},
};

pub struct World<S: System> {
    pub system: S,
    network: Arc<Network<S::Node>>,
    membership: Membership,
}

impl<S: System> Deref for World<S> {
    type Target = Membership;

    fn deref(&self) -> &Membership {
        &self.membership
    }
}

impl<S: System> World<S> {
    pub(super) fn new(system: S, membership: Membership) -> Self {
        Self { system, network: Network::new(), membership }
    }

    /// Starts an operation that is not measured.
    pub fn start(&self, origin: Address) -> Message<S::Node> {
        self.network.start(origin, Purpose::Upkeep)
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&[Host<S::Node>]) -> T) -> T {
        self.network.inspect(look)
    }

    pub(super) fn logged<'a>(
        &'a self,
        origin: Address,
        purpose: Purpose,
        work: impl AsyncFnOnce(Message<S::Node>) -> Sent + 'a,
    ) -> Logged<'a> {
        let message = self.network.start(origin, purpose);
        async move {
            let outcome = work(message.clone()).await;
            (outcome, self.network.log(&message))
        }
        .boxed_local()
    }
}

/// An operation under way, which ends with its outcome and its log.
pub(super) type Logged<'a> = LocalBoxFuture<'a, (Sent, OperationLog)>;

/// What the harness sees of one node.
pub(super) struct NodeStats {
    pub state: usize,
    pub held: Vec<Item>,
    pub traffic: u64,
}

/// A world without its system's types, so that the harness is compiled once and not for each
/// system.
pub(super) trait DynWorld {
    fn membership(&self) -> &Membership;
    fn overlaps_joins(&self) -> bool;
    fn settles_in(&self) -> Millis;
    fn messages(&self) -> u64;
    fn join<'a>(&'a self, newcomer: &'a Newcomer, place: [f64; 2]) -> Logged<'a>;
    fn leave(&self, at: Address) -> Logged<'_>;
    fn stop(&self, at: Address);
    fn maintain(&self, at: Address) -> LocalBoxFuture<'_, bool>;
    fn stats_of(&self, at: Address) -> NodeStats;
    fn label(&self, at: Address) -> String;
    fn check(&self) -> Result<()>;
}

impl<S: System> DynWorld for World<S> {
    fn membership(&self) -> &Membership {
        &self.membership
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

    fn join<'a>(&'a self, newcomer: &'a Newcomer, place: [f64; 2]) -> Logged<'a> {
        self.network.add(self.system.node(newcomer), place);
        self.logged(newcomer.address, Purpose::Upkeep, async |message| {
            self.system.join(message, newcomer).await
        })
    }

    fn leave(&self, at: Address) -> Logged<'_> {
        self.logged(at, Purpose::Upkeep, async |message| self.system.leave(message).await)
    }

    fn stop(&self, at: Address) {
        self.network.stop(at);
    }

    fn maintain(&self, at: Address) -> LocalBoxFuture<'_, bool> {
        self.system.maintain(self.start(at)).boxed_local()
    }

    fn stats_of(&self, at: Address) -> NodeStats {
        self.inspect(|hosts| {
            let Host { node, traffic, .. } = &hosts[at];
            NodeStats { state: S::state(node), held: S::held(node), traffic: *traffic }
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
