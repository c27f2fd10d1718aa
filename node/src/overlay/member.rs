//! Wires together the parts that make a node a member of the ring.

use std::sync::Arc;

use kruh_messages::overlay::Routing;
use kruh_proto::{Cluster, Peer};

use super::{Overlay, join::Joiner, stabilise::Stabiliser};
use crate::{
    peers::{ClusterClock, FailureDetector, Peers, RollbackGuard},
    platform::Env,
};

pub(crate) struct RingMember {
    pub peers: Arc<Peers>,
    pub clock: Arc<ClusterClock>,
    pub detector: Arc<FailureDetector>,
    pub overlay: Arc<Overlay>,
    pub joiner: Joiner,
}

impl RingMember {
    /// `known` is what was stored of the close peers, and of this node.
    pub fn new(
        env: &Env,
        me: Peer,
        cluster: Cluster,
        routing: Routing,
        known: Vec<Peer>,
        rollback: RollbackGuard,
    ) -> Self {
        let former_self =
            known.iter().find(|peer| peer.id == me.id && peer.address != me.address).cloned();
        let peers = Arc::new(Peers::new(env.clone(), me, cluster, known, rollback));
        let clock = Arc::new(ClusterClock::new(env.clone(), peers.clone()));
        let detector = Arc::new(FailureDetector::new(env.clone(), peers.clone(), clock.clone()));
        let overlay = Arc::new(Overlay::new(env.clone(), peers.clone(), routing));
        let stabiliser = Stabiliser::new(
            env.clone(),
            peers.clone(),
            overlay.clone(),
            detector.clone(),
            former_self,
        );
        let joiner = Joiner::new(env.clone(), peers.clone(), detector.clone(), stabiliser.into());
        Self { peers, clock, detector, overlay, joiner }
    }
}
