//! Where a key lives, how a lookup gets there, and what each member holds for it.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_messages::{overlay::RouteAction, replication::ReadStale};
use kruh_proto::{
    Error, Peer, RecordKey,
    report::{Location, ReplicaStatus},
};

use crate::{overlay::Overlay, peers::Peers, platform::Env, router::Reader};

/// A member that takes longer is shown as down.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Locator {
    env: Env,
    peers: Arc<Peers>,
    overlay: Arc<Overlay>,
    reader: Arc<Reader>,
}

impl Locator {
    pub fn new(env: Env, peers: Arc<Peers>, overlay: Arc<Overlay>, reader: Arc<Reader>) -> Self {
        Self { env, peers, overlay, reader }
    }

    pub async fn locate(&self, key: &RecordKey, deadline: Duration) -> Result<Location, Error> {
        let pointer = self.reader.locate(key, deadline).await?;
        let lookup = self.overlay.route(key.position(), RouteAction::Nothing);
        let Some(routed) = self.env.before(deadline, lookup).await else {
            return Err(Error::unavailable("the lookup did not end in time"));
        };
        let routed = routed?;
        let members = &pointer.shard.members;
        let address = |peer| self.address(peer);
        let give_up = deadline.min(self.env.after(MEMBER_TIMEOUT));
        let copies: Vec<_> =
            members.iter().map(|member| self.copy_at(member, key, give_up)).collect();
        let mut location = Location::default();
        location.replicas = join_all(copies).await;
        location.position = key.position().to_string();
        location.start = self.peers.me.address.to_string();
        location.hops = routed.path.iter().skip(1).map(address).collect();
        location.keeper = pointer.keeper().map(address).unwrap_or_default();
        location.members = members.iter().map(address).collect();
        location.shard = pointer.shard.id.prefix.to_string();
        location.routing = self.overlay.routing.to_string();
        Ok(location)
    }

    async fn copy_at(&self, member: &Peer, key: &RecordKey, give_up: Duration) -> ReplicaStatus {
        let found = self.peers.call_until(give_up, member, ReadStale(key.clone())).await;
        let mut copy = ReplicaStatus::default();
        copy.node = self.address(member);
        copy.up = found.is_ok();
        copy.version = found.ok().flatten().map(|live| live.version.to_string());
        copy
    }

    fn address(&self, peer: &Peer) -> String {
        self.peers.latest(peer).address.to_string()
    }
}
