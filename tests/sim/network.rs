//! The simulated network. Every message goes through the real codec, and into the run's trace.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash},
    ops::Range,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use kruh_node::seam::{Failure, Network};
use kruh_proto::{
    Address, Cluster, Id, Peer, codec,
    link::{CallError, DialError, Rejection, Welcome},
    peer::{Request, Response},
};
use tokio::time::sleep;

use crate::{process::Process, world::World};

const LATENCY_MILLIS: Range<u64> = 1..4;
/// Long enough to arrive after a takeover or a move.
const LATE_MILLIS: Range<u64> = 100..3000;

/// What becomes of a request.
#[derive(Clone, Copy)]
pub enum Fate {
    Delivered,
    Late(Duration),
    /// Its connection breaks before it arrives.
    Lost,
}

type Script = Box<dyn FnMut(usize, usize, &Request) -> Fate + Send>;

#[derive(Default)]
pub struct Weather {
    /// Messages from the first host to the second vanish.
    pub cuts: BTreeSet<(usize, usize)>,
    /// Of each thousand messages, this many are lost and as many are late.
    pub faults_per_mille: u64,
    pub script: Option<Script>,
    pub trace: DefaultHasher,
    pub requests: u64,
    pub bytes: u64,
}

impl World {
    fn fate(&self) -> Fate {
        let rate = self.weather(|weather| weather.faults_per_mille);
        match self.random(0..1000) {
            dice if dice < rate => Fate::Lost,
            dice if dice < 2 * rate => Fate::Late(self.millis(LATE_MILLIS)),
            _ => Fate::Delivered,
        }
    }

    /// Carries one message. Across a cut it never arrives, and nobody is told.
    async fn carry(&self, from: usize, to: usize, bytes: &[u8], fate: Fate) -> Result<(), Failure> {
        let is_cut = self.weather(|weather| weather.cuts.contains(&(from, to)));
        if is_cut {
            std::future::pending::<()>().await;
        }
        let delay = if let Fate::Late(delay) = fate { delay } else { Duration::ZERO };
        sleep(self.millis(LATENCY_MILLIS) + delay).await;
        let now = self.now();
        self.weather(|weather| {
            (now, from, to, bytes).hash(&mut weather.trace);
            weather.bytes += bytes.len() as u64;
        });
        if let Fate::Lost = fate { Err(broken()) } else { Ok(()) }
    }

    fn answering(&self, host: usize) -> Result<(Process, Welcome), DialError> {
        let process =
            self.process(host).ok_or(DialError::Unreachable("connection refused".to_owned()))?;
        let welcome = process.node.get().ok_or(Rejection::Starting)?.welcome();
        Ok((process, welcome))
    }

    async fn exchange(
        self,
        from: usize,
        cluster: Cluster,
        peer: Peer,
        request: Request,
    ) -> Result<Response, Failure> {
        let (to, sender) = (World::host_at(&peer.address), self.id(from));
        let scripted = self.weather(|weather| {
            weather.requests += 1;
            weather.script.as_mut().map(|script| script(from, to, &request))
        });
        let bytes = codec::encode(&request);
        self.carry(from, to, &bytes, scripted.unwrap_or_else(|| self.fate())).await?;
        let (process, welcome) = self.answering(to)?;
        if welcome.node.id != peer.id {
            return Err(DialError::OtherNode.into());
        }
        if welcome.cluster != cluster {
            return Err(DialError::from(Rejection::OtherCluster(welcome.cluster)).into());
        }
        let (node, request) = (process.node.get().unwrap().clone(), codec::decode(&bytes).unwrap());
        let response = process.run(async move { node.serve_peer(sender, request).await }).await;
        let bytes = codec::encode(&response.ok().flatten().ok_or_else(broken)?);
        self.carry(to, from, &bytes, self.fate()).await?;
        Ok(codec::decode(&bytes).unwrap())
    }
}

fn broken() -> Failure {
    CallError::Lost("the connection broke".to_owned()).into()
}

impl Network for Process {
    fn greet<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<Welcome, DialError>> {
        let (world, to) = (&self.world, World::host_at(address));
        async move {
            sleep(world.millis(LATENCY_MILLIS)).await;
            if world.weather(|weather| {
                weather.cuts.contains(&(self.host, to)) || weather.cuts.contains(&(to, self.host))
            }) {
                return Err(DialError::Unreachable("it does not answer".to_owned()));
            }
            world.answering(to).map(|(_, welcome)| welcome)
        }
        .boxed()
    }

    fn call<'a>(
        &'a self,
        cluster: Cluster,
        peer: &'a Peer,
        request: &'a Request,
    ) -> BoxFuture<'a, Result<Response, Failure>> {
        // Outside the process: a message that is on its way outlives its sender.
        let exchange = tokio::spawn(self.world.clone().exchange(
            self.host,
            cluster,
            peer.clone(),
            request.clone(),
        ));
        async move { exchange.await.expect("the network does not panic") }.boxed()
    }

    /// There are no connections here: each message finds its own way.
    fn hang_up(&self, _: Id) {}
}
