//! What Kruh's daemon and its clients must agree on: ids, versions, limits, messages, their
//! encoding, and the authenticated connection that carries them.
//!
//! This crate is internal to Kruh: its Rust API is not stable. Programs use `kruh-client`.

pub mod access;
pub mod client;
pub mod codec;
pub mod cursor;
pub mod index;
pub mod limits;
pub mod link;
pub mod peer;
pub mod query;
pub mod report;
pub mod select;
pub mod text;
pub mod watch;

mod error;
mod key;
mod node;
mod record;
mod ring;
mod scalar;
mod shard;

pub use error::{Error, ErrorKind};
pub use key::{Key, RecordKey, TableName};
pub use node::{Address, Cluster, Peer, Progress, Zone};
pub use record::{Condition, Content, Epoch, Expiry, Live, Rank, Record, Stamp, Version, Write};
pub use ring::{Id, Prefix};
pub use scalar::{BigInteger, IBig, Scalar};
pub use shard::{Members, Plan, Pointer, Shard, ShardId};
