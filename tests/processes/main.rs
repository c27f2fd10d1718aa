//! Real daemons on loopback, driven through the CLI, HTTP and the client crate.

#[path = "../clients.rs"]
mod clients;
mod cluster;
#[path = "../history.rs"]
mod history;
#[path = "../support.rs"]
mod support;
#[path = "../workload.rs"]
mod workload;

mod bench;
mod client;
mod daemon;
mod disk;
mod faults;
mod files;
mod http;
mod indexes;
mod keys;
mod membership;
mod overload;
mod queries;
mod sql;
