//! Shards: who holds them, who keeps them, and what they become next.

use std::{fmt, ops::Deref, sync::Arc};

use kruh_proto::{Epoch, Id, Peer, Prefix, limits};
use serde::{Deserialize, Serialize};

/// One keeper's claim to a shard. Its round is Paxos's ballot number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TermId {
    pub shard: ShardId,
    pub round: u64,
}

impl TermId {
    pub fn epoch(self) -> Epoch {
        Epoch { generation: self.shard.generation, round: self.round }
    }
}

/// One generation of one prefix.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShardId {
    pub prefix: Prefix,
    pub generation: u64,
}

impl ShardId {
    /// A recovery skips all the generations that lost nodes may have reached.
    const RECOVERY_SHIFT: u32 = 32;

    /// The generation with which this recovery starts a shard again.
    pub fn rebuilt(prefix: Prefix, recovery: u64) -> Option<Self> {
        Some(Self { prefix, generation: recovery.checked_mul(1 << Self::RECOVERY_SHIFT)? })
    }

    /// Whether its members began from their own records, which may differ.
    pub fn is_rebuilt(self) -> bool {
        self.recovery() > 0 && Self::rebuilt(self.prefix, self.recovery()) == Some(self)
    }

    /// The recovery that this generation descends from, or zero.
    pub fn recovery(self) -> u64 {
        self.generation >> Self::RECOVERY_SHIFT
    }
}

impl fmt::Debug for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}#{}", self.prefix, self.generation)
    }
}

/// The distinct nodes that hold a generation, in the order in which they are preferred as keeper.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Peer>")]
pub struct Members(Arc<[Peer]>);

impl Members {
    pub fn majority(&self) -> usize {
        self.len() / 2 + 1
    }

    pub fn find(&self, id: Id) -> Option<&Peer> {
        self.iter().find(|member| member.id == id)
    }

    pub fn includes(&self, id: Id) -> bool {
        self.find(id).is_some()
    }

    pub fn others(&self, me: Id) -> impl Iterator<Item = &Peer> {
        self.iter().filter(move |member| member.id != me)
    }

    /// Whether `peers` are these nodes, in any order and at any address.
    pub fn are(&self, peers: &[Peer]) -> bool {
        self.len() == peers.len() && peers.iter().all(|peer| self.includes(peer.id))
    }
}

impl Deref for Members {
    type Target = [Peer];

    fn deref(&self) -> &[Peer] {
        &self.0
    }
}

impl TryFrom<Vec<Peer>> for Members {
    type Error = &'static str;

    fn try_from(peers: Vec<Peer>) -> Result<Self, Self::Error> {
        if !(1..=usize::from(limits::REPLICAS)).contains(&peers.len()) {
            return Err("a shard has too few or too many members");
        }
        if (1..peers.len()).any(|at| peers[..at].iter().any(|peer| peer.id == peers[at].id)) {
            return Err("a shard names a member twice");
        }
        Ok(Self(peers.into()))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub id: ShardId,
    pub members: Members,
}

impl Shard {
    pub fn epoch(&self, round: u64) -> Epoch {
        Epoch { generation: self.id.generation, round }
    }

    /// The shards of the next generation.
    pub fn after(&self, plan: &ShardPlan) -> Vec<Self> {
        let next = |prefix, members: &Members| Self {
            id: ShardId { prefix, generation: self.id.generation.saturating_add(1) },
            members: members.clone(),
        };
        match plan {
            ShardPlan::Move(members) => vec![next(self.id.prefix, members)],
            ShardPlan::Split => {
                let children = self.id.prefix.children().into_iter().flatten();
                children.map(|child| next(child, &self.members)).collect()
            }
        }
    }
}

/// How a shard's next generation differs from this one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShardPlan {
    Move(Members),
    Split,
}

/// Where a shard was last known to be. A stale pointer costs a redirect, never a wrong answer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    pub shard: Shard,
    /// The keeper's round and id. Only a keeper whose takeover has ended sets them, so they also
    /// prove that a majority of this generation is installed.
    pub keeper: Option<(u64, Id)>,
}

impl Pointer {
    /// Of two pointers to overlapping prefixes, the one with the higher epoch is newer.
    pub fn epoch(&self) -> Epoch {
        self.shard.epoch(self.keeper.map_or(0, |(round, _)| round))
    }

    pub fn keeper(&self) -> Option<&Peer> {
        self.shard.members.find(self.keeper?.1)
    }
}
