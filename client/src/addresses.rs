//! The addresses at which a client can enter its cluster, and the order in which it tries them.

use std::collections::VecDeque;

use kruh_proto::Address;
use parking_lot::Mutex;

/// Enough to outlast any failure that the cluster itself survives.
const MAX_LEARNT: usize = 16;

pub(crate) struct Addresses {
    given: Vec<Address>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The addresses that nodes have told of, the newest first. Some may be out of reach from here.
    learnt: VecDeque<Address>,
    /// The last address that failed a request.
    avoided: Option<Address>,
}

impl Addresses {
    pub fn new(given: Vec<Address>) -> Self {
        Self { given, state: Mutex::default() }
    }

    pub fn given(&self) -> &[Address] {
        &self.given
    }

    pub fn learn(&self, address: &Address) {
        let learnt = &mut self.state.lock().learnt;
        if !self.given.contains(address) && !learnt.contains(address) {
            learnt.push_front(address.clone());
            learnt.truncate(MAX_LEARNT);
        }
    }

    /// Makes the next dial prefer another node.
    pub fn avoid(&self, address: &Address) {
        let mut state = self.state.lock();
        state.avoided = Some(address.clone());
        if let Some(index) = state.learnt.iter().position(|learnt| learnt == address) {
            state.learnt.rotate_left(index + 1);
        }
    }

    /// The given addresses come first, from the one behind the last that failed. If there is only
    /// that one, a learnt address goes ahead of it, a different one each time.
    pub fn in_order(&self) -> Vec<Address> {
        let mut state = self.state.lock();
        let mut order = self.given.clone();
        let failed = order.iter().position(|given| state.avoided.as_ref() == Some(given));
        if let Some(failed) = failed {
            order.rotate_left(failed + 1);
        }
        order.extend(state.learnt.iter().cloned());
        if failed.is_some() && self.given.len() == 1 && !state.learnt.is_empty() {
            order.swap(0, 1);
            state.learnt.rotate_left(1);
        }
        order
    }
}
