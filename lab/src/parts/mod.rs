//! Structures that more than one system is built on.

pub mod dht;
pub mod index;
pub mod linked_ring;
pub mod links;
mod platform;
pub mod prefixes;
pub mod zones;
