//! Where a key lives, how a lookup gets there, and what each member holds for it.

use std::time::Duration;

use futures::future::join_all;
use kruh_proto::{
    Error, Peer, RecordKey,
    peer::{Errand, ReplicationRequest, Request},
    report::{Location, ReplicaStatus},
};

use super::Api;
use crate::seam::answer;

/// A member that takes longer is shown as down.
const MEMBER_PATIENCE: Duration = Duration::from_secs(1);

impl Api {
    pub(super) async fn locate(
        &self,
        key: &RecordKey,
        deadline: Duration,
    ) -> Result<Location, Error> {
        let pointer = self.replication.gateway.locate(key, deadline).await?;
        let lookup =
            self.env.before(deadline, self.overlay.route(key.position(), Errand::Nothing)).await;
        let routed =
            lookup.ok_or_else(|| Error::unavailable("the lookup did not end in time"))??;
        let (members, address) = (&pointer.shard.members, |peer| self.address(peer));
        let give_up = deadline.min(self.env.after(MEMBER_PATIENCE));
        let copies: Vec<_> = members.iter().map(|it| self.copy_at(it, key, give_up)).collect();
        let mut location = Location::default();
        location.replicas = join_all(copies).await;
        location.position = key.position().to_string();
        location.start = self.overlay.me.address.to_string();
        location.hops = routed.path.iter().skip(1).map(address).collect();
        location.keeper = pointer.keeper().map(address).unwrap_or_default();
        location.members = members.iter().map(address).collect();
        location.shard = pointer.shard.id.prefix.to_string();
        location.routing = self.overlay.routing.to_string();
        Ok(location)
    }

    async fn copy_at(&self, member: &Peer, key: &RecordKey, give_up: Duration) -> ReplicaStatus {
        let request = Request::Replication(ReplicationRequest::ReadStale(key.clone()));
        let found = answer!(self.overlay.call_until(give_up, member, &request).await, Value);
        let mut copy = ReplicaStatus::default();
        (copy.node, copy.up) = (self.address(member), found.is_ok());
        copy.version = found.ok().flatten().map(|live| live.version.to_string());
        copy
    }

    fn address(&self, peer: &Peer) -> String {
        self.overlay.latest(peer).address.to_string()
    }
}
