//! A Kruh node, apart from the operating system. `kruhd` and the simulation both run this code,
//! each with its own implementation of the [`platform`]. `docs/code-map.md` is a tour of it.
//!
//! This crate's Rust API is internal to Kruh and not stable. Programs use `kruh-client`.

pub mod parts;
pub mod platform;

mod api;
mod background;
mod cut;
mod dispatch;
mod engine;
mod founding;
mod health;
mod index;
mod metrics;
mod node;
mod overlay;
mod peers;
mod replication;
mod rooms;
mod router;
mod storage;
mod sync;
mod tuning;
mod txn;
mod watch;
mod write;

pub use self::{
    engine::Reading,
    founding::Lobby,
    metrics::Metrics,
    node::{Config, Fatal, Node},
    overlay::JoinError,
    storage::{Rejoin, format_1, identity, stored_keys},
    tuning::Tuning,
};
