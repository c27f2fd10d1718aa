//! What the two ends of a new link tell each other about themselves.

use serde::{Deserialize, Serialize};

use crate::{Address, Cluster, Id, Peer, Progress, codec::list};

/// Who dials.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Caller {
    Client,
    /// A node of a cluster.
    Peer(Introduction),
    /// A node that looks for a cluster to join. It may also ask for a vote to found one.
    Newcomer(Option<Candidacy>),
}

impl Caller {
    pub fn is_peer(&self) -> bool {
        matches!(self, Self::Peer(_))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    pub cluster: Cluster,
    /// Where the caller listens.
    pub address: Address,
    /// The node that the caller expects to answer.
    pub callee: Id,
    /// How far the caller knows that node to have got.
    pub remembered: Option<Progress>,
    /// The last recovery that the caller knows of.
    pub recovery: u64,
}

/// One try of an empty node to be elected the founder of a cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidacy {
    pub node: Id,
    pub address: Address,
    /// Random, and different for each try.
    pub attempt: u64,
}

/// Who answered.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    pub node: Peer,
    pub cluster: Cluster,
    /// The last recovery that this node knows of, which a node that joins through it has not
    /// missed.
    pub recovery: u64,
    /// For a peer: how far this node knows that peer to have got.
    pub remembered: Option<Progress>,
    /// For a client: some other nodes, to turn to if this one fails.
    #[serde(deserialize_with = "list")]
    pub neighbours: Vec<Address>,
}

impl Welcome {
    /// As many of the longest addresses as fit a frame of the handshake.
    pub const MAX_NEIGHBOURS: usize = 8;

    /// The welcome of a node that knows no other.
    pub fn new(node: Peer, cluster: Cluster) -> Self {
        Self { node, cluster, recovery: 0, remembered: None, neighbours: Vec::new() }
    }
}

/// Why two ends will not talk, as told to the one that dialled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Rejection {
    /// This variant stays the first, so that every release can read it.
    #[error(
        "it speaks protocol versions {0} to {1}, and this release speaks none of them; upgrade all nodes and clients to one release"
    )]
    Version(u16, u16),
    #[error("it needs the cluster secret (--secret-file), or from a client a token (--token-file)")]
    SecretNeeded,
    #[error("it has a different secret")]
    WrongSecret,
    #[error("it runs without a secret, and a secret or token was given here")]
    NoSecret,
    #[error("it belongs to another cluster, {0}")]
    OtherCluster(Cluster),
    #[error("it has not joined a cluster yet")]
    Starting,
    #[error("its disk is full, and it waits for room")]
    DiskFull,
    #[error("the token was not made with its secret")]
    WrongToken,
    #[error("a token lets in only clients")]
    TokenOfPeer,
    #[error("it is empty, and waits for the other nodes of --expect")]
    Expecting {
        node: Id,
        /// The founder that the node has voted for.
        vote: Option<Candidacy>,
    },
}

impl Rejection {
    /// Whether the cause is temporary, so that dialling again may succeed.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Starting | Self::DiskFull | Self::Expecting { .. })
    }
}
