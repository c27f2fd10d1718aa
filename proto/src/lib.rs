//! What Kruh's daemon and its clients must agree on: ids, versions, limits, messages, their
//! encoding, and the authenticated connection that carries them.
//!
//! This crate is internal to Kruh: its Rust API is not stable. Programs use `kruh-client`.

pub mod access;
pub mod client;
pub mod cursor;
pub mod link;
pub mod query;
pub mod report;
pub mod select;
pub mod txn;
pub mod watch;

mod node;
mod packed_rows;
mod record;
mod record_key;
mod ring;

pub use kruh_types::{
    BigInteger, Error, ErrorKind, IBig, Key, KeyRange, Place, Scalar, TableName, codec, limits,
};
pub use node::{Address, Cluster, Peer, Progress, Zone};
pub use packed_rows::{PackedRows, RowPacker};
pub use record::{Condition, Content, Epoch, Expiry, Live, Version};
pub use record_key::{OwnRecord, RecordKey};
pub use ring::{Id, Prefix};
