//! Transactions: any steps on any keys take effect together, and are strictly serializable.
//!
//! A transaction is one request, as in Sinfonia (Aguilera, Merchant, Shah, Veitch and Karamanolis,
//! "Sinfonia: a new paradigm for building scalable distributed systems", 2007). It runs by two-phase
//! locking and two-phase commit with presumed abort (Mohan, Lindsay and Obermarck, "Transaction
//! management in the R* distributed database management system", 1986). Intents and decisions are
//! replicated records like any other, so they outlast takeovers, moves and splits. Clocks bound only how
//! long anyone waits. `docs/internals/transactions.md` states the protocol.
//!
//! | File | Job |
//! |---|---|
//! | `coordinator.rs`, `plan.rs`, `locking.rs` | take a transaction from its request to its answer |
//! | `single_key.rs` | runs the waiting transactions of one key together |
//! | `search.rs` | locks whole tables for a statement, and only then learns its steps |
//! | `home.rs`, `receipt.rs` | decisions, and the answers that are kept for idempotency keys |
//! | `primary.rs` | commits by writing the first key's row, in place of a decision |
//! | `participant.rs`, `held.rs`, `resolver.rs` | a keeper's locks and intents, until the verdict |
//! | `rows.rs`, `read_budget.rs`, `program.rs` | what the steps read, and what they make of it |
//! | `shard.rs`, `takeover.rs`, `forms.rs` | one term's state, and the records from which it begins |

mod coordinator;
mod forms;
mod held;
mod home;
mod intents;
mod locking;
mod participant;
mod plan;
mod primary;
mod program;
mod read_budget;
mod receipt;
mod resolver;
mod rows;
mod search;
mod shard;
mod single_key;
mod takeover;

use std::sync::Arc;

pub(crate) use self::{
    coordinator::Coordinator,
    plan::Plan,
    search::{Search, run_search},
    shard::TxnShards,
};
use self::{
    home::Home, participant::Participant, resolver::Resolver, single_key::SingleKeys,
    takeover::Takeover,
};
use crate::{
    background::Background, index::IndexWriter, overlay::RingMember, platform::Env,
    replication::Replicas, router::Routers,
};

/// Wires the roles together. A caller is handed only the role that it needs.
pub(crate) struct Transactions {
    pub shards: Arc<TxnShards>,
    pub coordinator: Arc<Coordinator>,
    pub participant: Arc<Participant>,
    pub home: Arc<Home>,
    pub takeover: Arc<Takeover>,
}

impl Transactions {
    pub fn new(
        env: &Env,
        ring: &RingMember,
        replicas: &Arc<Replicas>,
        routers: &Routers,
        indexes: &Arc<IndexWriter>,
        background: &Arc<Background>,
        max_bytes_for_receipts: u64,
    ) -> Self {
        let shards = Arc::new(TxnShards::new(env, replicas.clone()));
        let resolver = Arc::new(Resolver {
            env: env.clone(),
            writer: routers.writer.clone(),
            background: background.clone(),
        });
        let home = Arc::new(Home {
            env: env.clone(),
            peers: ring.peers.clone(),
            router: routers.router.clone(),
            max_bytes_for_receipts,
            shards: shards.clone(),
            background: background.clone(),
        });
        let participant = Arc::new(Participant {
            env: env.clone(),
            clock: ring.clock.clone(),
            replicas: replicas.clone(),
            shards: shards.clone(),
            indexes: indexes.clone(),
            resolver: resolver.clone(),
        });
        let single_keys = Arc::new(SingleKeys {
            env: env.clone(),
            clock: ring.clock.clone(),
            indexes: indexes.clone(),
            resolver: resolver.clone(),
            home: home.clone(),
        });
        let coordinator = Arc::new(Coordinator {
            env: env.clone(),
            peers: ring.peers.clone(),
            clock: ring.clock.clone(),
            routers: routers.clone(),
            shards: shards.clone(),
            home: home.clone(),
            resolver: resolver.clone(),
            single_keys,
        });
        let takeover =
            Takeover { env: env.clone(), shards: shards.clone(), resolver, home: home.clone() };
        Self { shards, coordinator, participant, home, takeover: takeover.into() }
    }
}
