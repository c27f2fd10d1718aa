//! A system's only way into the network.
//!
//! A protocol is an async function that travels with its message: its variables are the message's
//! content, and it can touch only the state of the node at which the message is.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;

use super::{Address, Item, Network, OperationLog, Purpose, Step, TIMEOUT, clock, log::Answer};

/// The addressee is gone, or there is no way on.
#[derive(Debug)]
pub struct Failed;

pub type Sent<T = ()> = Result<T, Failed>;

/// One query, join, leave or round of maintenance. All copies of a message share it.
struct Operation<N> {
    network: Arc<Network<N>>,
    origin: Address,
    purpose: Purpose,
    log: Mutex<OperationLog>,
}

pub struct Message<N> {
    operation: Arc<Operation<N>>,
    at: Address,
    hops: u32,
}

impl<N> Clone for Message<N> {
    fn clone(&self) -> Self {
        Self { operation: self.operation.clone(), ..*self }
    }
}

impl<N> Network<N> {
    /// Starts an operation at the node `origin`, with a log of its own.
    pub fn start(self: &Arc<Self>, origin: Address, purpose: Purpose) -> Message<N> {
        let operation = Operation { network: self.clone(), origin, purpose, log: Mutex::default() };
        Message { operation: Arc::new(operation), at: origin, hops: 0 }
    }

    pub fn log(&self, message: &Message<N>) -> OperationLog {
        message.operation.log.lock().clone()
    }
}

impl<N> Message<N> {
    pub fn at(&self) -> Address {
        self.at
    }

    pub fn origin(&self) -> Address {
        self.operation.origin
    }

    pub fn hops(&self) -> u32 {
        self.hops
    }

    /// Whether the node that the message is at still runs.
    pub fn is_alive(&self) -> bool {
        self.operation.network.is_up(self.at)
    }

    /// Runs `action` on the state of the node that the message is at.
    pub fn here<T>(&self, action: impl FnOnce(&mut N) -> T) -> T {
        action(&mut self.operation.network.state.lock().hosts[self.at].node)
    }

    /// Makes one hop. If that fails, the message is still where it was.
    pub async fn go(&mut self, to: Address) -> Sent {
        if to != self.at {
            self.travel(to, Some(self.hops + 1)).await?;
            self.hops += 1;
            let mut log = self.operation.log.lock();
            log.hops = log.hops.max(self.hops);
        }
        Ok(())
    }

    /// Moves without counting a hop, as a reply does.
    pub async fn pass(&mut self, to: Address) -> Sent {
        if to == self.at { Ok(()) } else { self.travel(to, None).await }
    }

    /// Hops to the first of `choices` that is up.
    pub async fn go_to_first(&mut self, choices: impl IntoIterator<Item = Address>) -> Sent {
        for to in choices {
            if self.go(to).await.is_ok() {
                return Ok(());
            }
        }
        Err(Failed)
    }

    /// Routes the message. Each node gives its choices for the next hop, best first, or `None` if
    /// the route ends there. No node is tried twice.
    pub async fn follow(
        &mut self,
        mut next_hops: impl FnMut(&mut N) -> Option<Vec<Address>>,
    ) -> Sent {
        let mut tried = BTreeSet::from([self.at]);
        'route: while let Some(choices) = self.here(&mut next_hops) {
            for to in choices {
                let is_untried = tried.insert(to);
                if is_untried && self.go(to).await.is_ok() {
                    continue 'route;
                }
            }
            return Err(Failed);
        }
        Ok(())
    }

    /// Sends one message, upon which `to` does `action`.
    pub async fn tell(&self, to: Address, action: impl FnOnce(&mut N)) -> Sent {
        let mut copy = self.clone();
        copy.pass(to).await?;
        copy.here(action);
        Ok(())
    }

    /// Tells all `recipients` at once, and ignores those that are gone.
    pub async fn tell_all(
        &self,
        recipients: impl IntoIterator<Item = Address>,
        action: impl Fn(&mut N),
    ) {
        super::all(recipients.into_iter().map(|to| self.tell(to, &action))).await;
    }

    /// Sends a request, upon which `to` does `action`, and waits for the reply.
    pub async fn ask<T>(&self, to: Address, action: impl FnOnce(&mut N) -> T) -> Sent<T> {
        let mut copy = self.clone();
        copy.pass(to).await?;
        let reply = copy.here(action);
        copy.pass(self.at).await?;
        Ok(reply)
    }

    /// Sends results straight to the origin, and returns the message that has arrived there.
    pub async fn answer(&self, items: Vec<Item>) -> Sent<Self> {
        let mut copy = self.clone();
        copy.pass(self.origin()).await?;
        self.operation.log.lock().answers.push(Answer {
            items,
            hops: self.hops,
            arrived: clock::now(),
        });
        Ok(copy)
    }

    /// Whether any answer has arrived. Only the origin may ask, since no other node could know.
    pub fn has_answer(&self) -> bool {
        assert_eq!(self.at, self.origin());
        !self.operation.log.lock().answers.is_empty()
    }

    /// Starts another round, whose hops count on from the longest chain that it has waited for.
    pub fn next_round(&self) -> Self {
        Self { hops: self.operation.log.lock().hops, ..self.clone() }
    }

    async fn travel(&mut self, to: Address, hop: Option<u32>) -> Sent {
        let Operation { network, purpose, log, .. } = &*self.operation;
        let sent = clock::now();
        log.lock().messages += 1;
        let latency = network.post(self.at, to, *purpose != Purpose::Upkeep);
        clock::sleep(latency).await;
        let is_lost = !network.is_up(to);
        if *purpose == Purpose::TracedQuery {
            log.lock().trace.push(Step { sent, from: self.at, to, hop, is_lost });
        }
        if is_lost {
            clock::sleep_until(sent + TIMEOUT).await;
            return Err(Failed);
        }
        self.at = to;
        Ok(())
    }
}
