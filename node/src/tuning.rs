//! Settings that affect only speed and placement, never safety.

use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Tuning {
    /// How long a member may be down before its replicas are rebuilt elsewhere.
    pub replace_after: Duration,
    /// How long a member must have been up before a keeper hands a shard over to it.
    pub hand_over_after: Duration,
    /// A new cluster has 2^`first_depth` shards.
    pub first_depth: u8,
    /// A shard splits above this size.
    pub shard_bytes: u64,
    /// A node that scans a whole table by itself gives this much to a thread at a time.
    pub stripe_bytes: u64,
    /// A shard above this size takes no new idempotency keys.
    pub max_bytes_for_receipts: u64,
    /// Shards split when the ring has grown so that nodes would hold fewer.
    pub min_shards_a_node: u8,
    /// How long tombstones gather before they are purged.
    pub purge_after: Duration,
    /// Nodes that share a shard send no heartbeat until they have been silent for this long.
    pub heartbeat_pause: Duration,
    /// A leaf of an index splits above this many entries.
    pub leaf_entries: usize,
    /// The room for copies of hot keys.
    pub hot_cache_bytes: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            // Longer than a reboot.
            replace_after: Duration::from_secs(60),
            // A node that keeps crashing gets no shard, and one that has returned has caught up by then.
            hand_over_after: Duration::from_secs(30),
            // 64 shards spread evenly over a small cluster, which then need not split any.
            first_depth: 6,
            // A transfer gathers a whole shard in memory.
            shard_bytes: 32 << 20,
            stripe_bytes: 8 << 20,
            // The receipts of one key cannot be split apart. This is about two million of them.
            max_bytes_for_receipts: 256 << 20,
            // With fewer, the nodes' loads differ too much.
            min_shards_a_node: 8,
            // A purge reads the shard's stamps, and a watcher that lists learns less of purged deletes.
            purge_after: Duration::from_secs(30),
            // One at every tick, so that a keeper that freezes is replaced in about a second.
            heartbeat_pause: Duration::ZERO,
            // An edit rewrites its leaf, and a range reads one for about every 80 rows.
            leaf_entries: 128,
            // Room for a few of the largest values.
            hot_cache_bytes: 32 << 20,
        }
    }
}
