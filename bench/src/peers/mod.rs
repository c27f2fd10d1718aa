//! Each store's servers, and its native client.

pub mod etcd;
pub mod kademlia;
pub mod kruh;
