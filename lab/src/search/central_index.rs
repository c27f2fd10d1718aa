//! A central index: one server knows who has what. A search is two messages, and all of them go to
//! that one node.
//!
//! Napster, 1999, which has no paper.
//!
//! Simplified: the server is the first peer, and may crash like any other. If it leaves, a client
//! takes its place.

use anyhow::ensure;

use super::{
    Peer, Query,
    superpeers::{Backbone, HybridMessage, Member, answer_for_clients},
};
use crate::{
    net::{Address, Failed, Sent},
    system::Everyone,
};

pub struct Server;

impl Backbone for Server {
    type State = ();
    const GROWS: bool = false;

    async fn admit(_: &HybridMessage<()>, _: Address) -> Sent {
        Err(Failed)
    }

    async fn resign(_: &HybridMessage<()>) -> Sent<Option<Address>> {
        Ok(None)
    }

    async fn search(message: HybridMessage<()>, query: Query, _: u32) -> Sent {
        answer_for_clients(&message, query).await
    }

    fn check(servers: &Everyone<Peer<Member<()>>>) -> anyhow::Result<()> {
        ensure!(servers.len() == 1, "there are {} servers", servers.len());
        Ok(())
    }
}
