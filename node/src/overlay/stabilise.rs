//! Chord's stabilisation: keeps the tables right as nodes come and go. A ring at rest sends little
//! but heartbeats.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_messages::{
    Call, List,
    overlay::{GetLeaves, GetRows, RouteAction},
};
use kruh_proto::{Id, Peer};

use super::Overlay;
use crate::{
    peers::{FailureDetector, MAX_SILENCE, Peers},
    platform::Env,
    storage::Profile,
};

/// Gathers the changes that one join or failure causes into one round of questions.
const STABILISE_PAUSE: Duration = Duration::from_millis(20);
/// How often the tables are checked for faults that no heartbeat reveals.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
const REMEMBER_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Stabiliser {
    env: Env,
    peers: Arc<Peers>,
    overlay: Arc<Overlay>,
    detector: Arc<FailureDetector>,
    /// This node as its peers last knew it, if it has come back at another address.
    former_self: Option<Peer>,
}

impl Stabiliser {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        overlay: Arc<Overlay>,
        detector: Arc<FailureDetector>,
        former_self: Option<Peer>,
    ) -> Self {
        Self { env, peers, overlay, detector, former_self }
    }

    pub(super) fn start(self: &Arc<Self>) {
        self.env.spawn(self.clone().stabilise());
        self.env.spawn(self.clone().refresh());
        self.env.spawn(self.clone().remember());
        self.env.spawn(self.clone().call_former_address());
    }

    /// Calls this node's former address while it is alone. Of two nodes that have swapped their
    /// addresses, each finds only itself where it expects the other.
    async fn call_former_address(self: Arc<Self>) {
        while let Some(former) = self.former_self_while_alone() {
            self.detector.reach_whoever_is_at(&former.address).await;
            self.env.sleep(MAX_SILENCE).await;
        }
    }

    fn former_self_while_alone(&self) -> Option<&Peer> {
        let former = self.former_self.as_ref()?;
        let is_alone = self.peers.tables().leaves().next().is_none();
        is_alone.then_some(former)
    }

    /// Reads a leaf's leaf set whenever its state says that it has changed.
    async fn stabilise(self: Arc<Self>) {
        let mut read = BTreeMap::new();
        loop {
            let is_unread = |(leaf, version): &(Peer, u64)| read.get(&leaf.id) != Some(version);
            self.peers.changed.until(|| self.peers.leaf_versions().iter().any(is_unread)).await;
            let current = self.peers.leaf_versions();
            for (leaf, _) in current.iter().filter(|leaf| is_unread(leaf)) {
                // Each leaf has a task, so that one dead candidate does not hold up news of the
                // others.
                let stabiliser = self.clone();
                let leaf = leaf.clone();
                self.env.spawn(async move { stabiliser.learn_from(&leaf, GetLeaves).await });
            }
            read = current.into_iter().map(|(leaf, version)| (leaf.id, version)).collect();
            self.env.sleep(STABILISE_PAUSE).await;
        }
    }

    async fn refresh(self: Arc<Self>) {
        join_all(self.far_fingers().into_iter().map(|target| self.look_up(target))).await;
        for turn in 0_usize.. {
            self.env.tick(REFRESH_INTERVAL).await;
            let tables = self.peers.tables();
            let nearest =
                if turn % 2 == 0 { tables.leaves().next() } else { tables.leaves().next_back() };
            if let Some(nearest) = nearest {
                self.learn_from(nearest, GetLeaves).await;
            }
            if tables.is_whole_ring() {
                continue;
            }
            let fingers = self.far_fingers();
            if let Some(&target) = fingers.get(turn % fingers.len().max(1)) {
                self.look_up(target).await;
            }
            // A fellow that is no neighbour may have come back at an address that this node has
            // never heard.
            let missing = self.peers.fellows_down();
            if let Some(&fellow) = self.env.pick(&missing)
                && let Some(found) = self.overlay.find(fellow).await
            {
                self.detector.reach(found).await;
            }
            if let Some(&peer) = self.env.pick(&tables.peers().collect::<Vec<_>>()) {
                // Joining again from afar is what untangles two rings that have merged.
                self.join_ring(peer).await;
                self.try_for_nearer_row(peer).await;
            }
        }
    }

    /// The starts of the fingers that lie beyond the leaf set.
    fn far_fingers(&self) -> Vec<Id> {
        let tables = self.peers.tables();
        let starts = (0..Id::BITS).map(|exponent| self.peers.me.id.plus_power_of_two(exponent));
        starts.filter(|&start| !tables.covers(start)).collect()
    }

    async fn look_up(&self, target: Id) {
        if let Ok(routed) = self.overlay.route(target, RouteAction::Nothing).await {
            self.consider(routed.path).await;
        }
    }

    /// Measures one of `peer`'s entries even if its slot here is taken, in case it is nearer.
    async fn try_for_nearer_row(&self, peer: &Peer) {
        if let Ok(List(rows)) = self.peers.call(peer, GetRows).await
            && let Some(candidate) = self.env.pick(&rows)
        {
            self.detector.reach(candidate.clone()).await;
        }
    }

    /// Keeps the close peers on disk, so that a restart needs no `--join`.
    async fn remember(self: Arc<Self>) {
        let mut stored = Vec::new();
        loop {
            self.peers.changed.until(|| self.worth_remembering() != stored).await;
            stored = self.worth_remembering();
            if let Err(error) = self.env.store(Profile::peers_change(&stored)).await {
                tracing::error!("cannot store the list of peers: {error}");
            }
            self.env.sleep(REMEMBER_PAUSE).await;
        }
    }

    fn worth_remembering(&self) -> Vec<Peer> {
        let mut peers = self.peers.close_peers();
        peers.push(self.former_self_while_alone().unwrap_or(&self.peers.me).clone());
        peers
    }

    /// Looks this node's own id up through `bootstrap`, and takes its successor's whole leaf set in
    /// one step. The nodes on the way supply rows, as in Pastry.
    pub(super) async fn join_ring(&self, bootstrap: &Peer) -> bool {
        self.detector.reach(bootstrap.clone()).await;
        let me = self.peers.me.id;
        let Ok(routed) = self.overlay.route_from(bootstrap, me, vec![me]).await else {
            return false;
        };
        self.consider(routed.around).await;
        if !self.peers.tables().is_whole_ring() {
            join_all(routed.path.iter().map(|hop| self.learn_from(hop, GetRows))).await;
        }
        true
    }

    /// Asks `peer` for some of the nodes that it knows, and tries those that would be of use.
    async fn learn_from(&self, peer: &Peer, call: impl Call<Reply = List<Peer>>) {
        if let Ok(List(peers)) = self.peers.call(peer, call).await {
            self.consider(peers).await;
        }
    }

    async fn consider(&self, peers: Vec<Peer>) {
        /// More than any table of a real ring holds.
        const MAX_CONSIDERED: usize = 256;
        let tables = self.peers.tables();
        let wanted = peers.into_iter().filter(|peer| tables.wants(peer.id)).take(MAX_CONSIDERED);
        let wanted: BTreeMap<_, _> = wanted.map(|peer| (peer.id, peer)).collect();
        join_all(wanted.into_values().map(|peer| self.detector.reach(peer))).await;
    }
}
