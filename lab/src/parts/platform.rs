//! The platform on which the daemon's overlay runs in the lab: its network, scheduler and entropy.
//!
//! The daemon's code does not carry a [`Message`]. So each of its tasks is polled on behalf of one,
//! which tells where its calls start and in whose log they count. A task inherits the message of
//! the task that spawns it.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{Request, Response};
use kruh_node::platform::{Entropy, Env, Failure, Job, MemoryDisk, Network, Scheduler};
use kruh_proto::{
    Address, Cluster, Id, Peer,
    link::{CallError, Candidacy, DialError, Welcome},
};
use parking_lot::Mutex;
use rand::RngExt;

use super::dht::{Record, RingNode};
use crate::net::{self, Message, clock};

pub const CLUSTER: Cluster = Cluster { id: 1, replicas: 1 };

pub struct Platform<R> {
    /// The message on whose behalf the daemon's code is being polled.
    current: Arc<Mutex<Option<Message<RingNode<R>>>>>,
}

impl<R> Clone for Platform<R> {
    fn clone(&self) -> Self {
        Self { current: self.current.clone() }
    }
}

pub fn address(address: net::Address) -> Address {
    format!("{address}:1").parse().expect("a number is a host's name")
}

pub fn locate(address: &Address) -> net::Address {
    address.host().parse().expect("every address is made by `address`")
}

impl<R: Record> Platform<R> {
    pub fn new() -> Self {
        Self { current: Arc::default() }
    }

    pub fn env(&self) -> Env {
        let platform = Arc::new(self.clone());
        let disk = Arc::new(MemoryDisk::default());
        Env {
            network: platform.clone(),
            scheduler: platform.clone(),
            entropy: platform,
            disk,
            metrics: Arc::default(),
        }
    }

    /// Runs the daemon's code at the node where `message` is. `None` if that node stops first.
    pub async fn on_behalf<T>(
        &self,
        message: Message<RingNode<R>>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut work = pin!(work);
        let mut held = Some(message);
        poll_fn(|context| {
            if !held.as_ref().is_some_and(Message::is_alive) {
                return Poll::Ready(None);
            }
            std::mem::swap(&mut held, &mut self.current.lock());
            let outcome = work.as_mut().poll(context);
            std::mem::swap(&mut held, &mut self.current.lock());
            outcome.map(Some)
        })
        .await
    }

    fn message(&self) -> Message<RingNode<R>> {
        self.current.lock().clone().expect("the daemon's code runs on behalf of a message")
    }

    async fn exchange(&self, peer: &Peer, request: &Request) -> Result<Response, Failure> {
        let mut message = self.message();
        let caller = message.at();
        let from = message.here(|node| node.id());
        let to = locate(&peer.address);
        let arrived = match request {
            Request::Route(_) | Request::RankArc(_) => message.go(to).await,
            _ => message.pass(to).await,
        };
        arrived.map_err(|_| gone())?;
        let serving = message.here(|node| node.serve(from, request.clone()));
        let broken = || CallError::Lost("the node has stopped".to_owned());
        let response = self.on_behalf(message.clone(), serving).await.ok_or_else(broken)?;
        message.pass(caller).await.map_err(|_| broken())?;
        Ok(response)
    }
}

fn gone() -> DialError {
    DialError::Unreachable("it does not answer".to_owned())
}

impl<R: Record> Network for Platform<R> {
    fn greet<'a>(
        &'a self,
        address: &'a Address,
        _: Option<Candidacy>,
    ) -> BoxFuture<'a, Result<Welcome, DialError>> {
        async {
            let node = self.message().ask(locate(address), |node| node.ring.me().clone()).await;
            Ok(Welcome::new(node.map_err(|_| gone())?, CLUSTER))
        }
        .boxed()
    }

    fn call<'a>(
        &'a self,
        peer: &'a Peer,
        request: &'a Request,
    ) -> BoxFuture<'a, Result<Response, Failure>> {
        self.exchange(peer, request).boxed()
    }

    /// The lab's network has no connections to close.
    fn hang_up(&self, _: Id) {}
}

impl<R: Record> Scheduler for Platform<R> {
    fn now(&self) -> Duration {
        Duration::from_millis(clock::now())
    }

    fn unix_ms(&self) -> u64 {
        clock::now()
    }

    fn sleep_until(&self, time: Duration) -> BoxFuture<'static, ()> {
        clock::sleep_until(time.as_millis().try_into().unwrap_or(u64::MAX)).boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let platform = self.clone();
        let message = self.message();
        clock::spawn(async move { _ = platform.on_behalf(message, task).await }.boxed());
    }

    fn spawn_blocking(&self, job: Job) {
        job();
    }
}

impl<R: Record> Entropy for Platform<R> {
    fn random(&self) -> u64 {
        clock::random(|rng| rng.random())
    }
}
