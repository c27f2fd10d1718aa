//! The network that every system runs on.
//!
//! Nodes lie at random in a square, and a message takes longer the farther it goes. None is lost,
//! but one to a node that is gone fails after a timeout. Only the harness holds the [`Network`];
//! systems get a [`Message`].

mod bill;
mod branches;
pub mod clock;
mod message;

use std::sync::Arc;

use parking_lot::Mutex;

use self::clock::Millis;
pub use self::{
    bill::{Bill, Purpose, Step},
    branches::{all, every, spread},
    message::{Failed, Message, Sent},
};

/// A node's number, in the order of arrival. It is never used again.
pub type Address = usize;
/// What is stored or sought: a key, a file or a row.
pub type Item = u64;

const LEAST_LATENCY: f64 = 5.0;
const LATENCY_ACROSS: f64 = 15.0;
/// Between opposite corners.
pub const MAX_LATENCY: Millis = 27;
const TIMEOUT: Millis = 100;

pub struct Host<N> {
    pub node: N,
    pub is_up: bool,
    /// The messages of queries that have come here.
    pub traffic: u64,
    place: [f64; 2],
}

pub struct Network<N>(Mutex<State<N>>);

struct State<N> {
    hosts: Vec<Host<N>>,
    messages: u64,
}

impl<N> Network<N> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { hosts: Vec::new(), messages: 0 })))
    }

    pub fn add(&self, node: N, place: [f64; 2]) {
        self.0.lock().hosts.push(Host { node, is_up: true, traffic: 0, place });
    }

    pub fn stop(&self, address: Address) {
        self.0.lock().hosts[address].is_up = false;
    }

    /// The global view.
    pub fn inspect<T>(&self, look: impl FnOnce(&[Host<N>]) -> T) -> T {
        look(&self.0.lock().hosts)
    }

    pub fn messages(&self) -> u64 {
        self.0.lock().messages
    }

    /// Counts a message, and tells how long it will take.
    fn post(&self, from: Address, to: Address, is_for_query: bool) -> Millis {
        let state = &mut *self.0.lock();
        state.messages += 1;
        state.hosts[to].traffic += u64::from(is_for_query);
        let [[from_x, from_y], [to_x, to_y]] = [from, to].map(|end| state.hosts[end].place);
        let distance = ((from_x - to_x).powi(2) + (from_y - to_y).powi(2)).sqrt();
        (LEAST_LATENCY + LATENCY_ACROSS * distance).round() as Millis
    }

    fn is_up(&self, address: Address) -> bool {
        self.0.lock().hosts[address].is_up
    }
}
