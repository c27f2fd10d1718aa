//! Entering the ring, for the first time or after a restart.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use kruh_messages::overlay::{Admission, Admit, NodeState};
use kruh_proto::{
    Address, Cluster, Peer,
    link::{DialError, Rejection, Welcome},
};

use super::stabilise::Stabiliser;
use crate::{
    peers::{CALL_TIMEOUT, FailureDetector, Peers, TICK},
    platform::{Env, Failure},
    sync::{Backoff, unless},
};

const JOIN_RETRY: Backoff = Backoff::millis(20, 300);
/// Nodes are often started together, so a short wait for one is not worth a line in the log.
const QUIET_TRIES: u32 = 16;
/// A restarting node waits this long for a remembered peer to object before it takes part.
const OBJECTION_WAIT: Duration = Duration::from_secs(1);
/// Time for a new name to appear in DNS.
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Why this node must not take part.
#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error("cannot join through {0}: {1}")]
    Rejected(Address, Rejection),
    #[error(
        "the node at {0} belongs to another cluster, {1}, than this data directory; \
         a node that is to join it needs an empty one"
    )]
    OtherCluster(Address, Cluster),
    #[error(
        "the node at {0} runs with the same identity, so one of the two data directories is a clone; \
         only the one that has run all along may be used"
    )]
    Clone(Address),
    #[error("{peer} cannot reach this node at its advertised address {advertised}: {cause}")]
    Unreachable { peer: Address, advertised: Address, cause: String },
}

/// Asks `addresses` until one answers for a cluster. If a certain one is `wanted`, whatever else
/// answers is passed over, since those addresses are only remembered.
pub(crate) async fn find_cluster(
    env: &Env,
    addresses: &[Address],
    wanted: Option<Cluster>,
) -> Result<Welcome, JoinError> {
    let mut greetings: FuturesUnordered<_> =
        addresses.iter().map(|address| greet(env, address)).collect();
    loop {
        let greeted = greetings.next().await.expect("there is an address to join through");
        let refusal = match greeted {
            Ok(welcome) if wanted.is_none_or(|wanted| wanted == welcome.cluster) => {
                return Ok(welcome);
            }
            Ok(other) => JoinError::OtherCluster(other.node.address, other.cluster),
            Err(refusal) => refusal,
        };
        if wanted.is_none() || greetings.is_empty() {
            return Err(refusal);
        }
    }
}

async fn greet(env: &Env, address: &Address) -> Result<Welcome, JoinError> {
    let mut backoff = JOIN_RETRY;
    loop {
        match env.network.greet(address, None).await {
            Ok(welcome) => return Ok(welcome),
            Err(DialError::Rejected(rejection)) if !rejection.is_passing() => {
                return Err(JoinError::Rejected(address.clone(), rejection));
            }
            Err(error) if backoff.tries() == QUIET_TRIES => {
                tracing::warn!("cannot join through {address} yet, and will keep trying: {error}");
            }
            Err(_) => {}
        }
        backoff.pause(env).await;
    }
}

pub(crate) struct Joiner {
    env: Env,
    peers: Arc<Peers>,
    detector: Arc<FailureDetector>,
    stabiliser: Arc<Stabiliser>,
}

impl Joiner {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        detector: Arc<FailureDetector>,
        stabiliser: Arc<Stabiliser>,
    ) -> Self {
        Self { env, peers, detector, stabiliser }
    }

    /// Finds this node's place through the peers that it remembers, and starts the upkeep. If none
    /// of those peers is up, this node starts alone and finds them later. If none admits it, the
    /// result is the address of a peer that cannot reach it, if there is one.
    ///
    /// A node that `has_stored_votes` from an earlier start first gives its peers time to show that
    /// its data directory was rolled back.
    pub async fn enter(&self, has_stored_votes: bool) -> Result<Option<Address>, JoinError> {
        let started = self.env.now();
        self.env.spawn(self.detector.clone().send_heartbeats());
        let remembered = self.peers.close_peers();
        let mut asks: FuturesUnordered<_> = remembered
            .iter()
            .map(|peer| async move { (peer, self.ask_admission(peer).await) })
            .collect();
        let mut unreachable_from = None;
        let first_to_admit = async {
            while let Some((peer, admitted)) = asks.next().await {
                match admitted {
                    Ok(true) => return Ok(Some(peer)),
                    Ok(false) => {}
                    Err(JoinError::Unreachable { peer, .. }) => unreachable_from = Some(peer),
                    Err(refusal) => return Err(refusal),
                }
            }
            Ok(None)
        };
        let admitted = self.env.before(self.env.after(OBJECTION_WAIT), first_to_admit).await;
        if let Some(bootstrap) = admitted.unwrap_or(Ok(None))? {
            unreachable_from = None;
            self.env
                .before(self.env.after(OBJECTION_WAIT), self.stabiliser.join_ring(bootstrap))
                .await;
        }
        // Any remembered peer may know of a recovery that this node has missed.
        let all_tried = self.peers.changed.until(|| !self.peers.has_untried());
        self.env.before(self.env.after(TICK), all_tried).await;
        self.peers.take_part(has_stored_votes, &remembered, started).await;
        self.detector.probe_close_peers();
        self.stabiliser.start();
        Ok(unreachable_from)
    }

    /// Joins the ring of whichever of `addresses` answers first, however long that takes.
    pub async fn join_through(&self, addresses: &[Address]) -> Result<(), JoinError> {
        let mut joins: FuturesUnordered<_> =
            addresses.iter().map(|address| self.join_at(address)).collect();
        let started = self.env.now();
        while let Some(joined) = joins.next().await {
            match joined {
                Ok(true) => break,
                Ok(false) => {}
                // Whatever turns up at an old address later must not end a node that is serving.
                Err(refusal @ (JoinError::Rejected(..) | JoinError::OtherCluster(..)))
                    if self.env.now() > started + OBJECTION_WAIT
                        && self.peers.tables().leaves().next().is_some() =>
                {
                    tracing::warn!("{refusal}; this node goes on with the peers that it has");
                }
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(())
    }

    /// Calls all of a new node's sponsors for as long as it is alone. The one that answered
    /// first may have gone before the node was admitted, and nobody else knows of it.
    pub async fn call_sponsors_while_alone(&self, sponsors: &[Address]) {
        if sponsors.is_empty() {
            return;
        }
        let keep_calling = async |address| loop {
            self.env.sleep(OBJECTION_WAIT).await;
            self.detector.reach_whoever_is_at(address).await;
        };
        let calls: Vec<_> = sponsors.iter().map(keep_calling).collect();
        let has_peer = self.peers.changed.until(|| self.peers.tables().leaves().next().is_some());
        unless(join_all(calls), has_peer).await;
    }

    /// Joins through one address. The result is `false` if the address is this node's own, as when
    /// all nodes are given the same list.
    async fn join_at(&self, address: &Address) -> Result<bool, JoinError> {
        let mut backoff = JOIN_RETRY;
        let mut give_up = None;
        loop {
            let Welcome { node, cluster, .. } = greet(&self.env, address).await?;
            if cluster != self.peers.cluster {
                return Err(JoinError::OtherCluster(address.clone(), cluster));
            }
            if node.id == self.peers.me.id {
                if node != self.peers.me {
                    return Err(JoinError::Clone(node.address));
                }
                return Ok(false);
            }
            // The given address is known to work, which the advertised one is not.
            let asked = Peer { address: address.clone(), ..node.clone() };
            match self.ask_admission(&asked).await {
                Ok(true) if self.stabiliser.join_ring(&node).await => {
                    tracing::info!("joined through {address}");
                    return Ok(true);
                }
                Ok(true) if backoff.tries() == QUIET_TRIES => tracing::warn!(
                    "cannot join yet: {address} advertises {}, and cannot be reached there",
                    node.address
                ),
                Ok(_) => {}
                Err(refusal @ JoinError::Unreachable { .. }) => {
                    let deadline = *give_up.get_or_insert(self.env.after(UNREACHABLE_TIMEOUT));
                    if self.env.now() >= deadline {
                        return Err(refusal);
                    }
                }
                Err(refusal) => return Err(refusal),
            }
            backoff.pause(&self.env).await;
        }
    }

    /// Asks `peer` to check this node's identity and address. The result is `false` if there was no
    /// answer.
    async fn ask_admission(&self, peer: &Peer) -> Result<bool, JoinError> {
        let admit = Admit(self.peers.own_state());
        let Some(result) = self.peers.call_address(CALL_TIMEOUT, peer, admit).await else {
            return Ok(false);
        };
        match result {
            Ok(Admission::Admitted) => Ok(true),
            Ok(Admission::Clone(original)) => Err(JoinError::Clone(original.address)),
            Ok(Admission::Unreachable(cause)) => Err(JoinError::Unreachable {
                peer: peer.address.clone(),
                advertised: self.peers.me.address.clone(),
                cause: cause.replace(char::is_control, " "),
            }),
            Err(Failure::Dial(DialError::Rejected(rejection))) if !rejection.is_passing() => {
                Err(JoinError::Rejected(peer.address.clone(), rejection))
            }
            Err(_) => Ok(false),
        }
    }

    /// Checks that a joining node can be reached at its advertised address, and is no clone of a
    /// running one.
    pub async fn on_admit(&self, joiner: NodeState) -> Admission {
        if joiner.peer.id == self.peers.me.id {
            return Admission::Clone(self.peers.me.clone());
        }
        let is_another = |state: &NodeState| state.incarnation != joiner.incarnation;
        let known = self.peers.up(joiner.peer.id);
        if let Some(known) = known.filter(|known| known.address != joiner.peer.address)
            && self.detector.heartbeat(&known).await.is_ok_and(|state| is_another(&state))
        {
            return Admission::Clone(known);
        }
        match self.detector.heartbeat(&joiner.peer).await {
            Ok(state) if is_another(&state) => Admission::Clone(state.peer),
            Ok(_) => Admission::Admitted,
            Err(failure) => Admission::Unreachable(failure.to_string()),
        }
    }
}
