//! Three nodes of libp2p's Kademlia, which keep their records in memory. A put waits for a majority,
//! and a get takes the first record that it finds. It has no ranges, and no batches.

use std::{collections::HashMap, net::Ipv4Addr, process::Command, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use futures::{StreamExt, future::try_join_all};
use libp2p::{
    Multiaddr, Swarm, SwarmBuilder,
    kad::{
        self, Event, GetRecordOk, Mode, QueryId, QueryResult, Quorum, Record, RecordKey,
        store::{MemoryStore, MemoryStoreConfig},
    },
    multiaddr::Protocol,
    noise,
    swarm::SwarmEvent,
    tcp, yamux,
};
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::{
    driver::Store,
    servers::{Servers, free_ports},
};

/// A node drops the streams of a connection past 32, and is late in counting the closed ones.
const MAX_QUERIES: usize = 16;

type Node = Swarm<kad::Behaviour<MemoryStore>>;
type Reply = oneshot::Sender<Result<Option<Bytes>>>;
/// A put if it has a value.
type Query = (RecordKey, Option<Bytes>, Reply);

pub struct Kademlia {
    queries: mpsc::UnboundedSender<Query>,
    turns: Semaphore,
}

fn node(mode: Mode) -> Result<Node> {
    let behaviour = |key: &libp2p::identity::Keypair| {
        let (id, mut config) = (key.public().to_peer_id(), kad::Config::new(kad::PROTOCOL_NAME));
        config.set_replication_factor(3.try_into().expect("it is not zero"));
        let room = MemoryStoreConfig { max_records: usize::MAX, ..MemoryStoreConfig::default() };
        kad::Behaviour::with_config(id, MemoryStore::with_config(id, room), config)
    };
    let mut node = SwarmBuilder::with_new_identity()
        .with_tokio()
        .with_tcp(tcp::Config::default(), noise::Config::new, yamux::Config::default)?
        .with_behaviour(behaviour)?
        .with_swarm_config(|config| config.with_idle_connection_timeout(Duration::from_secs(3600)))
        .build();
    node.behaviour_mut().set_mode(Some(mode));
    Ok(node)
}

fn address(port: u16) -> Multiaddr {
    Multiaddr::from(Ipv4Addr::LOCALHOST).with(Protocol::Tcp(port))
}

pub async fn serve(port: u16) -> Result<()> {
    let mut node = node(Mode::Server)?;
    node.listen_on(address(port))?;
    while node.next().await.is_some() {}
    Ok(())
}

pub async fn start() -> Result<(Servers, Kademlia)> {
    let (mut servers, mut client) = (Servers::new()?, node(Mode::Client)?);
    for port in free_ports::<3>()? {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["kademlia-node", &port.to_string()]);
        servers.start(command)?;
        servers.until(async || introduce(&mut client, address(port)).await).await?;
    }
    let (queries, queue) = mpsc::unbounded_channel();
    tokio::spawn(run_queries(client, queue));
    Ok((servers, Kademlia { queries, turns: Semaphore::new(MAX_QUERIES) }))
}

async fn introduce(client: &mut Node, address: Multiaddr) -> Result<()> {
    client.dial(address.clone())?;
    loop {
        match client.select_next_some().await {
            SwarmEvent::ConnectionEstablished { peer_id, .. } => {
                client.behaviour_mut().add_address(&peer_id, address);
                return Ok(());
            }
            SwarmEvent::OutgoingConnectionError { error, .. } => bail!(error),
            _ => {}
        }
    }
}

async fn run_queries(mut client: Node, mut queue: mpsc::UnboundedReceiver<Query>) {
    let mut waiting: HashMap<QueryId, Reply> = HashMap::new();
    loop {
        tokio::select! {
            query = queue.recv() => {
                let Some((key, value, reply)) = query else { return };
                waiting.insert(begin(&mut client, key, value), reply);
            }
            event = client.select_next_some() => {
                if let SwarmEvent::Behaviour(Event::OutboundQueryProgressed { id, result, .. }) = event
                    && let Some(reply) = waiting.remove(&id)
                {
                    client.behaviour_mut().query_mut(&id).iter_mut().for_each(|query| query.finish());
                    let _ = reply.send(outcome(result));
                }
            }
        }
    }
}

fn begin(client: &mut Node, key: RecordKey, value: Option<Bytes>) -> QueryId {
    let kademlia = client.behaviour_mut();
    let Some(value) = value else { return kademlia.get_record(key) };
    let record = Record::new(key.clone(), value.into());
    let query = kademlia.put_record(record, Quorum::Majority).expect("the store has room");
    // The client would otherwise answer its own gets.
    kademlia.remove_record(&key);
    query
}

fn outcome(result: QueryResult) -> Result<Option<Bytes>> {
    match result {
        QueryResult::PutRecord(Ok(_)) => Ok(None),
        QueryResult::GetRecord(Ok(GetRecordOk::FoundRecord(found))) => {
            Ok(Some(found.record.value.into()))
        }
        other => Err(anyhow!("a query of Kademlia failed: {other:?}")),
    }
}

impl Kademlia {
    async fn query(&self, key: &str, value: Option<Bytes>) -> Result<Option<Bytes>> {
        let (_turn, (reply, answer)) = (self.turns.acquire().await?, oneshot::channel());
        self.queries.send((RecordKey::new(&key), value, reply)).ok().context("its client ended")?;
        answer.await?
    }
}

impl Store for Kademlia {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        self.query(key, Some(value)).await.map(drop)
    }

    async fn put_batch(&self, records: Vec<(String, Bytes)>) -> Result<()> {
        let puts = records.iter().map(|(key, value)| self.put(key, value.clone()));
        try_join_all(puts).await.map(drop)
    }

    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.query(key, None).await
    }

    async fn scan(&self, _: &str, _: &str) -> Result<Vec<Bytes>> {
        bail!("Kademlia has no ranges")
    }
}
