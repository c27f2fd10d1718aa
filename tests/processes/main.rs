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

mod access;
mod audit;
mod backup;
mod bench;
mod client;
mod daemon;
mod disk;
mod examples;
mod faults;
mod files;
mod formats;
mod founding;
mod http;
mod indexes;
mod keys;
mod membership;
mod monitoring;
mod openapi;
mod overload;
mod queries;
mod redis;
mod removal;
mod rollback;
mod scopes;
mod shell;
mod sql;
mod statements;
mod streams;
mod transactions;
mod watch;
