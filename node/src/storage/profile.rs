//! Who a node is, where it belongs, and whom it knows.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use kruh_proto::{Address, Cluster, Id, Peer, Progress, codec, link::Identity};
use kruh_store::View;

use super::{Changes, Stored, layout};
use crate::platform::{Disk, Entropy};

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Membership {
    /// The addresses are remembered so that a restart without `--join` does not found a second
    /// cluster.
    Joining(Vec<Address>),
    Of(Cluster),
    Rejoining(Rejoin),
}

/// A cluster that expects a node here, and where to find it. An empty node that knows this joins
/// that cluster as a new node, and neither founds nor joins another.
#[derive(Debug, Clone, PartialEq)]
pub struct Rejoin {
    pub cluster: Cluster,
    pub through: Vec<Address>,
}

impl Rejoin {
    /// Writes this membership to an empty disk. The cluster may give the replicas of the node `former`
    /// to others at once, since that one never returns.
    pub fn store(self, disk: &dyn Disk, former: Id) -> io::Result<()> {
        let mut changes = Profile::membership_change(&Membership::Rejoining(self));
        changes.extend(Changes::of(layout::FORMER_ID, former.to_stored()));
        disk.commit(changes.into())
    }
}

/// The node's key, made on first use. The key is stored among the records and marks, so a node that
/// has lost those cannot come back under its old name and vote.
pub fn identity(disk: &dyn Disk, entropy: &dyn Entropy) -> io::Result<Identity> {
    if let Some(seed) = disk.view().get(layout::STATE, layout::IDENTITY)? {
        return Ok(Identity::from_seed(layout::decode(&seed)?));
    }
    let mut seed = [0; 32];
    for chunk in seed.as_chunks_mut().0 {
        *chunk = entropy.random().to_be_bytes();
    }
    disk.commit(Changes::of(layout::IDENTITY, codec::encode(&seed)).into())?;
    Ok(Identity::from_seed(seed))
}

pub(crate) struct Profile {
    pub membership: Option<Membership>,
    pub peers: Vec<Peer>,
    /// The addresses that the node had for joining. It calls them again whenever it starts alone.
    pub sponsors: Vec<Address>,
    /// The id that this node has given up.
    pub former: Option<Id>,
    /// The recoveries in which this node has taken part.
    pub attended: BTreeSet<u64>,
    /// How far each peer was last seen to have got, for the rollback guard.
    pub witnessed: BTreeMap<Id, Progress>,
}

impl Profile {
    pub fn load(view: &View) -> io::Result<Self> {
        let attended: Vec<u64> = layout::read(view, layout::ATTENDED)?.unwrap_or_default();
        let witnessed: Vec<(Id, Progress)> =
            layout::read(view, layout::WITNESSED)?.unwrap_or_default();
        Ok(Self {
            membership: layout::read(view, layout::MEMBERSHIP)?,
            peers: layout::read(view, layout::PEERS)?.unwrap_or_default(),
            sponsors: layout::read(view, layout::SPONSORS)?.unwrap_or_default(),
            former: layout::read(view, layout::FORMER_ID)?,
            attended: attended.into_iter().collect(),
            witnessed: witnessed.into_iter().collect(),
        })
    }

    pub fn membership_change(membership: &Membership) -> Changes {
        Changes::of(layout::MEMBERSHIP, membership.to_stored())
    }

    pub fn attended_change(recoveries: &BTreeSet<u64>) -> Changes {
        Changes::of(layout::ATTENDED, codec::encode(recoveries))
    }

    pub fn witnessed_change(witnessed: &BTreeMap<Id, Progress>) -> Changes {
        Changes::of(layout::WITNESSED, Vec::from_iter(witnessed.clone()).to_stored())
    }

    pub fn sponsors_change(sponsors: &[Address]) -> Changes {
        Changes::of(layout::SPONSORS, sponsors.to_vec().to_stored())
    }

    pub fn peers_change(peers: &[Peer]) -> Changes {
        Changes::of(layout::PEERS, peers.to_vec().to_stored())
    }
}
