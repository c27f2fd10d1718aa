//! A system's only way into the network.
//!
//! A protocol is an async function that travels with its message: its variables are the message's
//! content, and it can touch only the state of the node at which the message is.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;

use super::{Address, Bill, Item, Network, Purpose, Step, TIMEOUT, bill::Answer, clock};

/// The addressee is gone, or there is no way on.
#[derive(Debug)]
pub struct Failed;

pub type Sent<T = ()> = Result<T, Failed>;

/// What all copies of a message share.
struct RouteAction<N> {
    network: Arc<Network<N>>,
    origin: Address,
    purpose: Purpose,
    bill: Mutex<Bill>,
}

pub struct Message<N> {
    action: Arc<RouteAction<N>>,
    at: Address,
    hops: u32,
}

impl<N> Clone for Message<N> {
    fn clone(&self) -> Self {
        Self { action: self.action.clone(), ..*self }
    }
}

impl<N> Network<N> {
    /// Something for the node at `origin` to do, with a bill of its own.
    pub fn start(self: &Arc<Self>, origin: Address, purpose: Purpose) -> Message<N> {
        let action = RouteAction { network: self.clone(), origin, purpose, bill: Mutex::default() };
        Message { action: Arc::new(action), at: origin, hops: 0 }
    }

    pub fn bill(&self, message: &Message<N>) -> Bill {
        message.action.bill.lock().clone()
    }
}

impl<N> Message<N> {
    pub fn at(&self) -> Address {
        self.at
    }

    pub fn origin(&self) -> Address {
        self.action.origin
    }

    pub fn hops(&self) -> u32 {
        self.hops
    }

    /// Whether the node that it is at still runs.
    pub fn is_alive(&self) -> bool {
        self.action.network.is_up(self.at)
    }

    pub fn here<T>(&self, action: impl FnOnce(&mut N) -> T) -> T {
        action(&mut self.action.network.0.lock().hosts[self.at].node)
    }

    /// One hop. If it fails, the message is still where it was.
    pub async fn go(&mut self, to: Address) -> Sent {
        if to != self.at {
            self.travel(to, Some(self.hops + 1)).await?;
            self.hops += 1;
            let mut bill = self.action.bill.lock();
            bill.hops = bill.hops.max(self.hops);
        }
        Ok(())
    }

    /// A message that is no hop of the route, such as a reply.
    pub async fn pass(&mut self, to: Address) -> Sent {
        if to == self.at { Ok(()) } else { self.travel(to, None).await }
    }

    pub async fn go_to_first(&mut self, choices: impl IntoIterator<Item = Address>) -> Sent {
        for to in choices {
            if self.go(to).await.is_ok() {
                return Ok(());
            }
        }
        Err(Failed)
    }

    /// Routes. Each node gives its choices for the next hop, best first, or `None` if the route
    /// ends there. No node is tried twice.
    pub async fn follow(
        &mut self,
        mut choices: impl FnMut(&mut N) -> Option<Vec<Address>>,
    ) -> Sent {
        let mut tried = BTreeSet::from([self.at]);
        while let Some(choices) = self.here(&mut choices) {
            self.go_to_first(choices.into_iter().filter(|&to| tried.insert(to))).await?;
        }
        Ok(())
    }

    /// One message, upon which `to` does `action`.
    pub async fn tell(&self, to: Address, action: impl FnOnce(&mut N)) -> Sent {
        let mut copy = self.clone();
        copy.pass(to).await?;
        copy.here(action);
        Ok(())
    }

    /// Tells them all at once. Those that are gone are passed over.
    pub async fn tell_all(&self, all: impl IntoIterator<Item = Address>, action: impl Fn(&mut N)) {
        super::all(all.into_iter().map(|to| self.tell(to, &action))).await;
    }

    /// A question and its reply.
    pub async fn ask<T>(&self, to: Address, action: impl FnOnce(&mut N) -> T) -> Sent<T> {
        let mut copy = self.clone();
        copy.pass(to).await?;
        let reply = copy.here(action);
        copy.pass(self.at).await?;
        Ok(reply)
    }

    /// Sends results straight to the origin, and gives the message that has arrived there.
    pub async fn answer(&self, items: Vec<Item>) -> Sent<Self> {
        let mut copy = self.clone();
        copy.pass(self.origin()).await?;
        self.action.bill.lock().answers.push(Answer {
            items,
            hops: self.hops,
            arrived: clock::now(),
        });
        Ok(copy)
    }

    /// Only the origin knows this.
    pub fn has_answer(&self) -> bool {
        assert_eq!(self.at, self.origin());
        !self.action.bill.lock().answers.is_empty()
    }

    /// The start of another round, whose hops count on from all that it has waited for.
    pub fn next_round(&self) -> Self {
        Self { hops: self.action.bill.lock().hops, ..self.clone() }
    }

    async fn travel(&mut self, to: Address, hop: Option<u32>) -> Sent {
        let (RouteAction { network, purpose, bill, .. }, sent) = (&*self.action, clock::now());
        bill.lock().messages += 1;
        clock::sleep(network.post(self.at, to, *purpose != Purpose::Upkeep)).await;
        let is_lost = !network.is_up(to);
        if *purpose == Purpose::TracedQuery {
            bill.lock().trace.push(Step { sent, from: self.at, to, hop, is_lost });
        }
        if is_lost {
            clock::sleep_until(sent + TIMEOUT).await;
            return Err(Failed);
        }
        self.at = to;
        Ok(())
    }
}
