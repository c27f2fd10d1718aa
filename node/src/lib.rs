//! A Kruh node, apart from the operating system. `kruhd` and the simulation both run this code,
//! each with its own implementation of the [`seam`].
//!
//! This crate's Rust API is internal to Kruh and not stable. Programs use `kruh-client`.

pub mod parts;
pub mod seam;

mod api;
mod founding;
mod index;
mod node;
mod overlay;
mod query;
mod replication;
mod select;
mod sql;
mod storage;
mod watch;

pub use founding::Lobby;
pub use node::{Config, Fatal, Node};
pub use overlay::JoinError;
pub use replication::Tuning;
pub use storage::{Rejoin, identity, is_record};
