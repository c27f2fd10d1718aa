//! The network that every system runs on.
//!
//! Nodes lie at random in a square, and a message takes longer the farther it goes. None is lost,
//! but one to a node that is gone fails after a timeout. Only the harness holds the [`Network`];
//! systems get a [`Message`].

mod branches;
pub mod clock;
mod log;
mod message;

use std::sync::Arc;

use parking_lot::Mutex;

use self::clock::Millis;
pub use self::{
    branches::{all, every, spread},
    log::{OperationLog, Purpose, Step},
    message::{Failed, Message, Sent},
};

/// A node's number, in the order of arrival. No number is used twice.
pub type Address = usize;
/// What is stored or sought: a key, a file or a row.
pub type Item = u64;

const MIN_LATENCY: f64 = 5.0;
/// The latency that a distance of one side of the square adds.
const LATENCY_ACROSS: f64 = 15.0;
/// The latency between opposite corners.
pub const MAX_LATENCY: Millis = 27;
const TIMEOUT: Millis = 100;

pub struct Host<N> {
    pub node: N,
    pub is_up: bool,
    /// The messages of queries that have come here.
    pub traffic: u64,
    place: [f64; 2],
}

pub struct Network<N> {
    state: Mutex<State<N>>,
}

struct State<N> {
    hosts: Vec<Host<N>>,
    messages: u64,
}

impl<N> Network<N> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(State { hosts: Vec::new(), messages: 0 }) })
    }

    pub fn add(&self, node: N, place: [f64; 2]) {
        self.state.lock().hosts.push(Host { node, is_up: true, traffic: 0, place });
    }

    pub fn stop(&self, address: Address) {
        self.state.lock().hosts[address].is_up = false;
    }

    /// Shows `look` every node, which no system may see.
    pub fn inspect<T>(&self, look: impl FnOnce(&[Host<N>]) -> T) -> T {
        look(&self.state.lock().hosts)
    }

    pub fn messages(&self) -> u64 {
        self.state.lock().messages
    }

    /// Counts a message, and returns how long it will take.
    fn post(&self, from: Address, to: Address, is_for_query: bool) -> Millis {
        let state = &mut *self.state.lock();
        state.messages += 1;
        state.hosts[to].traffic += u64::from(is_for_query);
        let [from_x, from_y] = state.hosts[from].place;
        let [to_x, to_y] = state.hosts[to].place;
        let distance = ((from_x - to_x).powi(2) + (from_y - to_y).powi(2)).sqrt();
        (MIN_LATENCY + LATENCY_ACROSS * distance).round() as Millis
    }

    fn is_up(&self, address: Address) -> bool {
        self.state.lock().hosts[address].is_up
    }
}
