//! What the node that a watcher polls exchanges with the keepers.

use kruh_proto::{Peer, Prefix, codec::list, watch::Poll};
use serde::{Deserialize, Serialize};

/// Goes to a keeper, which answers at once, and notifies `subscriber` at the next write.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FetchUpdates {
    pub subscriber: Peer,
    pub poll: Poll,
    /// The keeper stops once its answer has this size.
    pub bytes: u32,
}

/// Comes from a keeper: these watches may have news in its shard.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notify {
    pub shard: Prefix,
    #[serde(deserialize_with = "list")]
    pub watches: Vec<u64>,
}
