//! Keeps the tables right as nodes come and go. A ring at rest sends little but heartbeats.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_proto::{
    Id, Peer,
    peer::{Errand, OverlayRequest, Request},
};

use super::{Overlay, contacts::LONGEST_SILENCE};
use crate::{seam::answer, storage::Profile};

/// Gathers the changes that one join or failure causes into one round of questions.
const STABILISE_PAUSE: Duration = Duration::from_millis(20);
/// How often the things that no event points at are checked.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
const REMEMBER_PAUSE: Duration = Duration::from_millis(100);

impl Overlay {
    pub(super) fn start_upkeep(self: &Arc<Self>) {
        self.env.spawn(self.clone().stabilise());
        self.env.spawn(self.clone().refresh());
        self.env.spawn(self.clone().remember());
        self.env.spawn(self.clone().call_former_address());
        let overlay = self.clone();
        self.env.spawn(async move { overlay.rollback.keep_stored(&overlay.env).await });
    }

    /// Of two nodes that have swapped their addresses, each finds only itself where it expects the
    /// other.
    async fn call_former_address(self: Arc<Self>) {
        while let Some(former) = self.former_self_while_alone() {
            self.reach_whoever_is_at(&former.address).await;
            self.env.sleep(LONGEST_SILENCE).await;
        }
    }

    fn former_self_while_alone(&self) -> Option<&Peer> {
        self.former_self.as_ref().filter(|_| self.tables().leaves().next().is_none())
    }

    /// Reads a leaf's leaf set whenever its pulse says that it has changed.
    async fn stabilise(self: Arc<Self>) {
        let mut read = BTreeMap::new();
        loop {
            self.changed
                .until(|| self.leaf_versions().any(|(leaf, at)| read.get(&leaf.id) != Some(&at)))
                .await;
            let current: Vec<_> = self.leaf_versions().collect();
            for (leaf, _) in current.iter().filter(|(leaf, at)| read.get(&leaf.id) != Some(at)) {
                // Apart, so that one dead candidate does not hold up news of the others.
                let (overlay, leaf) = (self.clone(), leaf.clone());
                self.env.spawn(async move {
                    overlay.learn_from(&leaf, OverlayRequest::Leaves).await;
                });
            }
            read = current.into_iter().map(|(leaf, version)| (leaf.id, version)).collect();
            self.env.sleep(STABILISE_PAUSE).await;
        }
    }

    fn leaf_versions(&self) -> impl Iterator<Item = (Peer, u64)> + use<> {
        let contacts = self.contacts.lock();
        let version = |leaf: &Peer| Some((leaf.clone(), contacts.pulse(leaf.id)?.leaves));
        contacts.tables().leaves().filter_map(version).collect::<Vec<_>>().into_iter()
    }

    async fn refresh(self: Arc<Self>) {
        join_all(self.far_fingers().into_iter().map(|target| self.look_up(target))).await;
        for turn in 0_usize.. {
            self.env.tick(REFRESH_INTERVAL).await;
            let tables = self.tables();
            let nearest =
                if turn % 2 == 0 { tables.leaves().next() } else { tables.leaves().next_back() };
            if let Some(nearest) = nearest {
                self.learn_from(nearest, OverlayRequest::Leaves).await;
            }
            if tables.is_whole_ring() {
                continue;
            }
            let fingers = self.far_fingers();
            if let Some(&target) = fingers.get(turn % fingers.len().max(1)) {
                self.look_up(target).await;
            }
            // A fellow that is no neighbour may have come back at an address that we never heard.
            let missing = self.contacts.lock().fellows_down();
            if let Some(&fellow) = self.env.pick(&missing)
                && let Some(found) = self.find(fellow).await
            {
                self.reach(found).await;
            }
            if let Some(&peer) = self.env.pick(&tables.peers().collect::<Vec<_>>()) {
                // Joining again from afar is what untangles two rings that have merged.
                self.take_place(peer).await;
                self.try_for_nearer_row(peer).await;
            }
        }
    }

    /// The starts of the fingers that lie beyond the leaf set.
    fn far_fingers(&self) -> Vec<Id> {
        let tables = self.tables();
        let starts = (0..Id::BITS).map(|exponent| self.me.id.plus_power_of_two(exponent));
        starts.filter(|&start| !tables.covers(start)).collect()
    }

    async fn look_up(&self, target: Id) {
        if let Ok(routed) = self.route(target, Errand::Nothing).await {
            self.consider(routed.path).await;
        }
    }

    /// Measures one of `peer`'s entries even if its slot here is taken, in case it is nearer.
    async fn try_for_nearer_row(&self, peer: &Peer) {
        let rows = answer!(self.call(peer, &Request::Overlay(OverlayRequest::Rows)).await, Peers);
        if let Some(candidate) = self.env.pick(&rows.unwrap_or_default()) {
            self.reach(candidate.clone()).await;
        }
    }

    /// Keeps the close peers on disk, so that a restart needs no `--join`.
    async fn remember(self: Arc<Self>) {
        let mut stored = Vec::new();
        loop {
            self.changed.until(|| self.worth_remembering() != stored).await;
            stored = self.worth_remembering();
            let (disk, change) = (self.env.disk.clone(), Profile::peers_change(&stored));
            if let Err(error) = self.env.blocking(move || disk.commit(change)).await {
                tracing::error!("cannot store the list of peers: {error}");
            }
            self.env.sleep(REMEMBER_PAUSE).await;
        }
    }

    fn worth_remembering(&self) -> Vec<Peer> {
        let mut peers = self.close_peers();
        peers.push(self.former_self_while_alone().unwrap_or(&self.me).clone());
        peers
    }
}
