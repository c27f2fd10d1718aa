//! Structures that more than one system is built on.

pub mod circle;
pub mod dht;
pub mod index;
pub mod links;
pub mod prefixes;
mod seam;
pub mod zones;
