//! The real node code on a simulated network, disk and clock. A run is a function of its seed.
//!
//! `SEEDS=100..200` chooses the seeds of the random runs, `SEEDS=7` replays one, and `RUST_LOG=debug`
//! shows what the nodes did.

mod client;
mod history;
mod network;
mod process;
mod world;

mod overlay;
mod queries;
mod random_faults;
mod stories;
