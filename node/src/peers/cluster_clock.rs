//! Tells the cluster's time from the [`Clocks`] of the right peers, and names a clock that is off.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_proto::{Error, Id};
use parking_lot::{Mutex, MutexGuard};

use super::{
    Peers,
    clocks::{Clocks, ClusterTime, describe_clock_error, error_ms},
    contacts::Contacts,
};
use crate::platform::Env;

pub(crate) struct ClusterClock {
    env: Env,
    peers: Arc<Peers>,
    clocks: Mutex<Clocks>,
}

impl ClusterClock {
    pub fn new(env: Env, peers: Arc<Peers>) -> Self {
        Self { env, peers, clocks: Mutex::default() }
    }

    /// The cluster's time, or `None` until heartbeats have read enough of the peers' clocks.
    pub fn time(&self) -> Option<ClusterTime> {
        let contacts = self.peers.contacts.lock();
        let clocks = self.clocks();
        let mut offsets_ms = Vec::new();
        let mut awaits_reading = false;
        for peer in contacts.leaves_and_fellows() {
            match trusted_offset_ms(&contacts, &clocks, peer) {
                Some(offset_ms) => offsets_ms.push(offset_ms),
                None => awaits_reading |= contacts.down(peer).is_none(),
            }
        }
        if offsets_ms.is_empty() {
            // With one copy of each shard there are no fellows, and only the peers that are
            // remembered tell that this node is not all that is left of its cluster. After
            // a recovery it may well be, and waiting for a second clock would never end.
            let has_lost_peers = self.peers.cluster.replicas == 1
                && contacts.own_state().recovery == 0
                && contacts.close_peers().len() >= 2;
            if awaits_reading || contacts.has_fellows() || has_lost_peers {
                return None;
            }
        }
        let time = clocks.time(&offsets_ms);
        if time.is_in_doubt() && awaits_reading { None } else { Some(time) }
    }

    pub async fn until_time(&self) -> ClusterTime {
        loop {
            if let Some(time) = self.time() {
                return time;
            }
            self.peers.changed.until(|| self.time().is_some()).await;
        }
    }

    pub async fn time_before(&self, deadline: Duration) -> Result<ClusterTime, Error> {
        let time = self.env.before(deadline, self.until_time()).await;
        time.ok_or_else(|| Error::unavailable("no other node's clock can be read to tell the time"))
    }

    /// How far this node's clock is ahead of its peers'.
    pub fn error_ms(&self) -> i64 {
        clock_error_of(self.peers.me.id, &self.clock_offsets_ms())
    }

    /// Logs each clock, this node's included, when it goes wrong and when it is right again.
    pub(super) fn report(&self) {
        let is_quiet = {
            let clocks = self.clocks();
            clocks.all_agree() && clocks.reported.is_empty()
        };
        if is_quiet {
            return;
        }
        let offsets_ms = self.clock_offsets_ms();
        if offsets_ms.len() == 1 {
            return;
        }
        let contacts = self.peers.contacts.lock();
        let mut clocks = self.clocks();
        for &node in offsets_ms.keys() {
            let Some(address) = contacts.state(node).map(|state| &state.peer.address) else {
                continue;
            };
            match describe_clock_error(clock_error_of(node, &offsets_ms)) {
                Some(error) if clocks.reported.insert(node) => {
                    tracing::warn!("the clock of node {address} is {error} its peers'");
                }
                None if clocks.reported.remove(&node) => {
                    tracing::info!("the clock of node {address} agrees with its peers' again");
                }
                _ => {}
            }
        }
    }

    /// Lock the contacts first, if both are needed.
    pub(super) fn clocks(&self) -> MutexGuard<'_, Clocks> {
        let mut clocks = self.clocks.lock();
        clocks.observe(self.env.now(), self.env.unix_ms());
        clocks
    }

    /// The trusted offsets of the close peers, and zero for this node.
    fn clock_offsets_ms(&self) -> BTreeMap<Id, i64> {
        let contacts = self.peers.contacts.lock();
        let clocks = self.clocks();
        let mut offsets_ms = BTreeMap::from([(self.peers.me.id, 0)]);
        for peer in contacts.leaves_and_fellows() {
            if let Some(offset_ms) = trusted_offset_ms(&contacts, &clocks, peer) {
                offsets_ms.insert(peer, offset_ms);
            }
        }
        offsets_ms
    }
}

/// A peer that is down still counts for the median until its offset is outdated.
fn trusted_offset_ms(contacts: &Contacts, clocks: &Clocks, peer: Id) -> Option<i64> {
    if contacts.down(peer).is_some() && clocks.is_outdated(peer) {
        return None;
    }
    clocks.offset_ms(peer)
}

fn clock_error_of(node: Id, offsets_ms: &BTreeMap<Id, i64>) -> i64 {
    let others = offsets_ms.iter().filter(|&(&other, _)| other != node);
    error_ms(offsets_ms[&node], others.map(|(_, &offset_ms)| offset_ms).collect())
}
