//! Chord: each node knows the first node at every power of two of distance around the ring, so each
//! hop at least halves what is left.
//!
//! Stoica, Morris, Karger, Kaashoek and Balakrishnan, "Chord", 2001.
//!
//! This is the daemon's overlay, with its joins, heartbeats and repairs. It also has 16 leaves and
//! keeps Pastry's rows, and its answers come back along the route.

use kruh_messages::overlay::Routing;

use super::hashed::{Hashed, Table};

pub type Chord = Hashed<Fingers>;

pub struct Fingers;

impl Table for Fingers {
    const ROUTING: Routing = Routing::Chord;
}
