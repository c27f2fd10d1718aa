//! Snapshots: a cut is the state of some shards at one moment, with every transaction whole or absent.
//!
//! A cut takes two rounds and no clock. Each keeper pins its records and opens a hold, during which it
//! reveals nothing newer. Once all are pinned, each ends its hold and confirms its term. So whatever is in
//! the cut began before the last pin, and whatever is not is revealed after it. This is a consistent
//! global state (Chandy and Lamport, "Distributed snapshots: determining global states of distributed
//! systems", 1985), in which holds stand in for markers, since clients also talk to each other.
//! `docs/internals/snapshots.md` states the protocol.
//!
//! | File | Job |
//! |---|---|
//! | `cutter.rs` | when cuts are taken, and who shares them |
//! | `rounds.rs` | the two rounds of one cut |
//! | `catch_up.rs` | brings the coordinator's own replicas to the state of the cut |
//! | `taken.rs` | a cut that has been taken: who holds each part, and how that is read |
//! | `pins.rs` | a node's parts of all cuts |
//! | `records.rs` | reads a pin, or the current records in its place |
//! | `sweeper.rs` | drops the pins that nobody reads any more |

mod catch_up;
mod cutter;
mod pins;
mod records;
mod rounds;
mod sweeper;
mod taken;

pub(crate) use self::{
    cutter::Cutter,
    pins::Pins,
    records::Records,
    sweeper::keep_sweeping,
    taken::{Cut, Preference, Unread},
};
