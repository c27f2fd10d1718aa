//! The file `lifeline`: who this node is, and how to find its cluster. It lies outside the store, so that
//! a node whose store cannot be opened can still have a new one take its place.

use std::{fs, io, path::Path};

use kruh_node::Rejoin;
use kruh_proto::{Cluster, Id};
use serde::{Deserialize, Serialize};

use crate::data_dir::write_whole;

pub const NAME: &str = "lifeline";

/// The file has these fields as JSON. They are plain values, since data format 2 fixes them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Lifeline {
    node: [u8; 20],
    cluster_id: u64,
    replicas: u8,
    through: Vec<String>,
    /// The last recovery that the node knew of.
    pub recovery: u64,
}

impl Lifeline {
    pub fn new(node: Id, Rejoin { cluster, through }: &Rejoin, recovery: u64) -> Self {
        let through = through.iter().map(ToString::to_string).collect();
        Self { node: node.0, cluster_id: cluster.id, replicas: cluster.replicas, through, recovery }
    }

    pub fn exists(data_dir: &Path) -> bool {
        data_dir.join(NAME).exists()
    }

    pub fn read(data_dir: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(data_dir.join(NAME))?)?)
    }

    pub fn write(&self, data_dir: &Path) -> io::Result<()> {
        write_whole(data_dir, NAME, &serde_json::to_vec(self)?)
    }

    /// Whether other nodes have copies of this one's records.
    pub fn has_copies_elsewhere(&self) -> bool {
        self.replicas > 1 && !self.through.is_empty()
    }

    pub fn node(&self) -> Id {
        Id(self.node)
    }

    pub fn rejoin(&self) -> io::Result<Rejoin> {
        let cluster = Cluster { id: self.cluster_id, replicas: self.replicas };
        let through: Result<_, _> = self.through.iter().map(|address| address.parse()).collect();
        Ok(Rejoin { cluster, through: through.map_err(io::Error::other)? })
    }
}
