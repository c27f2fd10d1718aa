//! Who a node is, where it belongs, and whom it knows.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use kruh_proto::{Address, Cluster, Id, Peer, Progress, codec, link::Identity};

use super::{Stored, layout};
use crate::platform::{Changes, Disk, Entropy};

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Membership {
    /// The addresses are remembered so that a restart without `--join` does not found a second cluster.
    Joining(Vec<Address>),
    Of(Cluster),
    Rejoining(Rejoin),
}

/// A cluster that expects a node here, and where to find it. An empty node that knows this joins
/// that cluster as a new node, and neither founds nor joins another.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Rejoin {
    pub cluster: Cluster,
    pub through: Vec<Address>,
}

impl Rejoin {
    /// Writes this membership to an empty disk.
    pub fn store(self, disk: &dyn Disk) -> io::Result<()> {
        disk.commit(Profile::membership_change(&Membership::Rejoining(self)))
    }
}

/// The node's key, made on first use. It is stored among the records and marks, so a node that has
/// lost those cannot come back under its old name and vote.
pub fn identity(disk: &dyn Disk, entropy: &dyn Entropy) -> io::Result<Identity> {
    if let Some(seed) = disk.view().get(layout::IDENTITY)? {
        return Ok(Identity::from_seed(layout::decode(&seed)?));
    }
    let mut seed = [0; 32];
    for chunk in seed.as_chunks_mut().0 {
        *chunk = entropy.random().to_be_bytes();
    }
    disk.commit([(layout::IDENTITY.to_vec(), Some(codec::encode(&seed)))].into())?;
    Ok(Identity::from_seed(seed))
}

pub(crate) struct Profile {
    pub membership: Option<Membership>,
    pub peers: Vec<Peer>,
    pub attended: BTreeSet<u64>,
    pub witnessed: BTreeMap<Id, Progress>,
}

impl Profile {
    pub fn load(disk: &dyn Disk) -> io::Result<Self> {
        let view = disk.view();
        let attended: Vec<u64> = layout::read(&*view, layout::ATTENDED)?.unwrap_or_default();
        let witnessed: Vec<(Id, Progress)> =
            layout::read(&*view, layout::WITNESSED)?.unwrap_or_default();
        Ok(Self {
            membership: layout::read(&*view, layout::MEMBERSHIP)?,
            peers: layout::read(&*view, layout::PEERS)?.unwrap_or_default(),
            attended: attended.into_iter().collect(),
            witnessed: witnessed.into_iter().collect(),
        })
    }

    pub fn membership_change(membership: &Membership) -> Changes {
        [(layout::MEMBERSHIP.to_vec(), Some(membership.to_stored()))].into()
    }

    pub fn attended_change(recoveries: &BTreeSet<u64>) -> Changes {
        [(layout::ATTENDED.to_vec(), Some(codec::encode(recoveries)))].into()
    }

    pub fn witnessed_change(witnessed: &BTreeMap<Id, Progress>) -> Changes {
        [(layout::WITNESSED.to_vec(), Some(Vec::from_iter(witnessed.clone()).to_stored()))].into()
    }

    pub fn peers_change(peers: &[Peer]) -> Changes {
        [(layout::PEERS.to_vec(), Some(peers.to_vec().to_stored()))].into()
    }
}
