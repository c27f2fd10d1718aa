//! The simulated network. Every message goes through the real codec, and into the run's trace.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{Request, Response};
use kruh_node::{
    Node,
    platform::{Failure, Network},
};
use kruh_proto::{
    Address, Id, Peer, codec,
    link::{CallError, Caller, Candidacy, DialError, Introduction, Served, Welcome},
};
use tokio::time::sleep;

use crate::{process::Process, world::World};

const LATENCY_MILLIS: Range<u64> = 1..4;
/// Long enough to arrive after a takeover or a move.
const LATE_MILLIS: Range<u64> = 100..3000;

/// What becomes of a message.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Delivered,
    Late(Duration),
    /// The connection breaks before the message arrives.
    Lost,
    /// The receiver is overloaded. Unless it is a write, the request may have run.
    Busy,
    /// The message arrives again, this much later. No real link does that, and only a client's write relies
    /// on it.
    Repeated(Duration),
}

type Script = Box<dyn FnMut(usize, usize, &Request) -> Fate + Send>;

#[derive(Default)]
pub struct Weather {
    /// Messages from the first host to the second vanish. Faults overlap, so cuts are counted.
    pub cuts: BTreeMap<(usize, usize), usize>,
    /// Of each thousand messages, this many are lost, and as many late, repeated or turned away.
    pub faults_per_mille: u64,
    /// Added to every message.
    pub delay: Duration,
    /// Sees every request, and may decide its fate.
    pub script: Option<Script>,
    pub trace: DefaultHasher,
    pub requests: u64,
    pub bytes: u64,
}

/// A request on its way. There are no links here, so each carries its own introduction.
#[derive(Clone)]
struct Letter {
    sender: Process,
    to: usize,
    introduction: Introduction,
    bytes: Bytes,
}

impl World {
    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        self.weather(|weather| weather.cuts.get(&(from, to)).is_some_and(|&cuts| cuts > 0))
    }

    fn fate(&self) -> Fate {
        let rate = self.weather(|weather| weather.faults_per_mille);
        match if rate == 0 { 0 } else { self.random(0..1000) } {
            dice if dice < rate => Fate::Lost,
            dice if dice < 2 * rate => Fate::Late(self.millis(LATE_MILLIS)),
            dice if dice < 3 * rate => Fate::Repeated(self.millis(0..LATE_MILLIS.end)),
            dice if dice < 4 * rate => Fate::Busy,
            _ => Fate::Delivered,
        }
    }

    /// Carries one message. Across a cut it never arrives, and nobody is told.
    async fn carry(&self, from: usize, to: usize, bytes: &[u8], fate: Fate) -> Result<(), Failure> {
        if self.is_cut(from, to) {
            std::future::pending::<()>().await;
        }
        let late = if let Fate::Late(delay) = fate { delay } else { Duration::ZERO };
        sleep(self.millis(LATENCY_MILLIS) + late + self.weather(|weather| weather.delay)).await;
        let now = self.now();
        self.weather(|weather| {
            (now, from, to, bytes).hash(&mut weather.trace);
            weather.bytes += bytes.len() as u64;
        });
        if let Fate::Lost = fate { Err(broken()) } else { Ok(()) }
    }

    /// What the daemon's listener does with a new link.
    fn answering(
        &self,
        address: &Address,
        sender: &Process,
        caller: &Caller,
    ) -> Result<(Process, Arc<Node>, Welcome), DialError> {
        let host = self.host_at(address.as_str());
        let process = self.process(host).filter(|process| !process.requests.is_closed());
        let process = process.filter(|_| self.address(host) == *address).ok_or_else(refused)?;
        let node = process.node().ok_or_else(|| process.lobby.turn_away(caller))?;
        let welcome = node.welcome(sender.id, caller);
        Ok((process, node, welcome))
    }

    async fn exchange(
        self,
        letter: Letter,
        address: Address,
        fate: Fate,
    ) -> Result<Response, Failure> {
        let Letter { sender, to, introduction, bytes } = letter;
        let (from, cluster, callee) = (sender.host, introduction.cluster, introduction.callee);
        self.carry(from, to, &bytes, fate).await?;
        let (process, node, welcome) =
            self.answering(&address, &sender, &Caller::Peer(introduction))?;
        if welcome.cluster != cluster {
            return Err(DialError::Stranger.into());
        } else if welcome.node.id != callee {
            return Err(DialError::OtherNode.into());
        }
        if let Some(dialler) = sender.node().filter(|_| !self.is_cut(to, from)) {
            dialler.hear_welcome(&welcome);
        }
        let in_progress = process.requests.token();
        let serve = node.serve_peer(sender.id, codec::decode(&bytes).unwrap());
        let bytes = codec::encode(&process.within(serve).await.ok_or_else(broken)?);
        drop(in_progress);
        self.carry(to, from, &bytes, self.fate()).await?;
        Ok(codec::decode(&bytes).unwrap())
    }
}

fn broken() -> Failure {
    CallError::Lost("the connection broke".to_owned()).into()
}

fn refused() -> DialError {
    DialError::Unreachable("connection refused".to_owned())
}

impl Network for Process {
    fn greet<'a>(
        &'a self,
        address: &'a Address,
        candidacy: Option<Candidacy>,
    ) -> BoxFuture<'a, Result<Welcome, DialError>> {
        let world = &self.world;
        async move {
            sleep(world.millis(LATENCY_MILLIS)).await;
            let to = world.host_at(address.as_str());
            if world.is_cut(self.host, to) || world.is_cut(to, self.host) {
                return Err(DialError::Unreachable("it does not answer".to_owned()));
            }
            let answer = world.answering(address, self, &Caller::Newcomer(candidacy));
            sleep(world.millis(LATENCY_MILLIS)).await;
            answer.map(|(_, _, welcome)| welcome)
        }
        .boxed()
    }

    fn call<'a>(
        &'a self,
        peer: &'a Peer,
        request: &'a Request,
    ) -> BoxFuture<'a, Result<Response, Failure>> {
        let (world, from, to) = (&self.world, self.host, self.world.host_at(peer.address.as_str()));
        let scripted = world.weather(|weather| {
            weather.requests += 1;
            weather.script.as_mut().map(|script| script(from, to, request))
        });
        let fate = scripted.filter(|&fate| fate != Fate::Delivered).unwrap_or_else(|| world.fate());
        let introduction = self.node().expect("only a node makes calls").introduce(peer.id);
        let letter =
            Letter { sender: self.clone(), to, introduction, bytes: codec::encode(request) };
        // Outside the process: a message that is on its way outlives its sender.
        let post =
            |letter, fate| tokio::spawn(world.clone().exchange(letter, peer.address.clone(), fate));
        if fate == Fate::Busy {
            if !request.writes() && world.random(0..2) == 0 {
                post(letter, fate);
            }
            return sleep(world.millis(LATENCY_MILLIS))
                .map(|()| Err(CallError::Busy.into()))
                .boxed();
        }
        if let Fate::Repeated(later) = fate
            && !request.writes()
        {
            post(letter.clone(), Fate::Late(later));
        }
        post(letter, fate).map(|answer| answer.unwrap_or_else(|_| Err(broken()))).boxed()
    }

    /// There are no connections here: each message finds its own way.
    fn hang_up(&self, _: Id) {}
}
