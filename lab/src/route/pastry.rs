//! Pastry: each hop goes to a near node that shares one more hexadecimal digit with the key, and
//! the leaf set makes the last one.
//!
//! Rowstron and Druschel, "Pastry", 2001.
//!
//! This is the daemon's overlay, as it routes by default. A key belongs to the first node after it
//! and not to the closest, and there is no neighbourhood set. It also keeps Chord's fingers.

use kruh_messages::overlay::Routing;

use super::hashed::{Hashed, Table};

pub type Pastry = Hashed<Rows>;

pub struct Rows;

impl Table for Rows {
    const ROUTING: Routing = Routing::Pastry;
}
