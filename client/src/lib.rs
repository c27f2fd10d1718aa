//! The async client for Kruh, a self-organising key-value and table store. The client runs on
//! Tokio.
//!
//! ```no_run
#![doc = include_str!("../examples/quickstart.rs")]
//! ```
//!
//! A [`Client`] needs the address of any one node. The client learns which node keeps each shard
//! and then goes there directly; where it cannot reach that node, the one it was given passes
//! requests on.
//!
//! Reads are retried until the timeout. So is a write with an idempotency key, which takes effect at
//! most once. Any other write is retried only while it certainly has had no effect; otherwise it
//! fails with [`ErrorKind::OutcomeUnknown`].
//!
//! A [`Transaction`] changes several keys at once, and [`Client::update`] does so by what they hold.

#![warn(missing_docs)]

mod addresses;
mod batch_sizer;
mod bulk;
mod client;
mod get;
mod index;
mod joiner;
mod keeper_cache;
mod number;
mod open_requests;
mod parameter;
mod put_batch;
mod query;
mod scrub;
mod select;
mod server_cursor;
mod session;
mod snapshot;
mod table;
mod transaction;
mod update;
mod watch;

pub use bytes::Bytes;
pub use client::{Builder, Client};
pub use kruh_proto::{
    Condition, Error, ErrorKind, Version,
    link::{Secret, Token},
    report::{
        Explain, IndexStatus, Location, LostShard, NodeScrub, NodeStatus, ReplicaStatus, Scrub,
        Status, TableSize, Work, ZoneStatus,
    },
};
pub use number::Number;
pub use parameter::Parameter;
pub use query::{Algorithm, Range, Rows, Score, TopK};
pub use select::{Join, Row, Select, Selection, Value};
pub use snapshot::Snapshot;
pub use table::{Record, Table};
pub use transaction::{Add, Added, Outcome, Transaction};
pub use watch::{Event, Watch};
