//! The real node code on a simulated network, disk and clock. A run is a function of its seed.
//! `docs/internals/testing.md` tells how to choose seeds and sizes.

mod client;
mod disk;
#[path = "../history.rs"]
mod history;
mod nemesis;
mod network;
mod process;
mod script;
#[path = "../workload.rs"]
mod workload;
mod world;

mod availability;
mod expiry;
mod founding;
mod hand_overs;
mod hostile_peer;
mod index;
mod mishaps;
mod overlay;
mod queries;
mod random_faults;
mod recover;
mod rollback;
mod rules;
mod scale;
mod shortcuts;
mod sql;
mod store;
mod stories;
mod tokens;
mod txn;
mod upgrade;
mod watch;
mod zones;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
