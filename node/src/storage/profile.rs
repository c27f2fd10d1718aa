//! Who a node is, where it belongs, and whom it knows.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use kruh_proto::{Address, Cluster, Id, Peer, Progress, codec, link::Identity};
use serde::{Deserialize, Serialize};

use super::layout;
use crate::seam::{Changes, Disk, Entropy};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Membership {
    /// Remembered so that a restart without `--join` does not found a second cluster.
    Joining(Vec<Address>),
    Of(Cluster),
    Rejoining(Rejoin),
}

/// A cluster that expects a node here, and where to find it. An empty node that knows this joins
/// that cluster as a new node, and neither founds nor joins another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rejoin {
    pub cluster: Cluster,
    pub through: Vec<Address>,
}

impl Rejoin {
    /// Writes it to an empty disk.
    pub fn store(self, disk: &dyn Disk) -> io::Result<()> {
        disk.commit(Profile::membership_change(&Membership::Rejoining(self)))
    }
}

/// The node's key, made on first use. It is stored among the records and marks, so a node that has
/// lost those cannot come back under its old name and vote.
pub fn identity(disk: &dyn Disk, entropy: &dyn Entropy) -> io::Result<Identity> {
    if let Some(seed) = layout::read(&*disk.view(), layout::IDENTITY)? {
        return Ok(Identity::from_seed(seed));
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
        Ok(Self {
            membership: layout::read(&*view, layout::MEMBERSHIP)?,
            peers: layout::read(&*view, layout::PEERS)?.unwrap_or_default(),
            attended: layout::read(&*view, layout::ATTENDED)?.unwrap_or_default(),
            witnessed: layout::read(&*view, layout::WITNESSED)?.unwrap_or_default(),
        })
    }

    pub fn membership_change(membership: &Membership) -> Changes {
        [(layout::MEMBERSHIP.to_vec(), Some(codec::encode(membership)))].into()
    }

    pub fn attended_change(recoveries: &BTreeSet<u64>) -> Changes {
        [(layout::ATTENDED.to_vec(), Some(codec::encode(recoveries)))].into()
    }

    pub fn witnessed_change(witnessed: &BTreeMap<Id, Progress>) -> Changes {
        [(layout::WITNESSED.to_vec(), Some(codec::encode(witnessed)))].into()
    }

    pub fn peers_change(peers: &[Peer]) -> Changes {
        [(layout::PEERS.to_vec(), Some(codec::encode(&peers)))].into()
    }
}
