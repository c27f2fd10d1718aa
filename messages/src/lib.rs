//! The messages between Kruh's nodes. Clients never see them.
//!
//! Each request is a type that implements [`Call`], which names its reply. The table in `call.rs` has
//! them all. Any call can also be answered with a [`Refusal`].
//!
//! This crate is internal to Kruh: its Rust API is not stable.

pub mod census;
pub mod cut;
pub mod engine;
pub mod index;
pub mod overlay;
pub mod replication;
pub mod txn;
pub mod watch;

mod call;
mod record;
mod shard;

pub use self::{
    call::{Call, List, Refusal, Request, Response},
    record::{Digest, Rank, Record, Stamp, Write},
    shard::{Members, Pointer, Shard, ShardId, ShardPlan, TermId},
};
