//! Real daemons on loopback, driven through the CLI, HTTP and the client crate.

mod cluster;
#[path = "../support.rs"]
mod support;

mod client;
mod daemon;
mod http;
mod keys;
mod membership;
mod queries;
