//! Three etcd nodes with their default settings.

use std::process::Command;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use etcd_client::{Client, GetOptions, KvClient, Txn, TxnOp};
use futures::future::try_join_all;

use crate::{
    driver::Store,
    servers::{Servers, free_ports},
};

/// The most that etcd takes by default.
const TRANSACTION_KEYS: usize = 128;

pub struct Etcd(KvClient);

pub fn version() -> Result<String> {
    let output = Command::new("etcd").arg("--version").output();
    let output = output.context("cannot run `etcd`; put version 3.5 or newer on PATH")?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}

/// The client gets all three nodes, and balances over them, or else only the leader.
pub async fn start(is_pinned: bool) -> Result<(Servers, Etcd)> {
    let urls = free_ports::<6>()?.map(|port| format!("http://127.0.0.1:{port}"));
    let (client_urls, peer_urls) = urls.split_at(3);
    let members: Vec<_> = (0..).zip(peer_urls).map(|(at, url)| format!("node{at}={url}")).collect();
    let mut servers = Servers::new()?;
    for (at, (client_url, peer_url)) in client_urls.iter().zip(peer_urls).enumerate() {
        let mut command = Command::new("etcd");
        command.arg("--data-dir").arg(servers.next_data_dir());
        command.args(["--name", &format!("node{at}"), "--initial-cluster", &members.join(",")]);
        command.args(["--listen-client-urls", client_url, "--advertise-client-urls", client_url]);
        command.args(["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]);
        // Otherwise etcd spends time on a warning about each slow request.
        command.args(["--log-level", "error"]);
        servers.start(command)?;
    }
    let leader = servers.until(async || leader(client_urls).await).await?;
    let client = if is_pinned { leader } else { Client::connect(client_urls, None).await? };
    Ok((servers, Etcd(client.kv_client())))
}

async fn leader(urls: &[String]) -> Result<Client> {
    for url in urls {
        let mut client = Client::connect([url], None).await?;
        let status = client.status().await?;
        if status.header().is_some_and(|header| header.member_id() == status.leader()) {
            return Ok(client);
        }
    }
    bail!("etcd has no leader")
}

impl Store for Etcd {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        Ok(self.0.clone().put(key, value, None).await.map(drop)?)
    }

    async fn put_batch(&self, records: Vec<(String, Bytes)>) -> Result<()> {
        let put = |(key, value): &(String, Bytes)| TxnOp::put(&**key, &**value, None);
        let transaction = async |records: &[_]| {
            self.0.clone().txn(Txn::new().and_then(Vec::from_iter(records.iter().map(put)))).await
        };
        Ok(try_join_all(records.chunks(TRANSACTION_KEYS).map(transaction)).await.map(drop)?)
    }

    async fn put_together(&self, records: [(String, Bytes); 2]) -> Result<()> {
        self.put_batch(records.into()).await
    }

    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let found = self.0.clone().get(key, None).await?.take_kvs().pop();
        Ok(found.map(|record| record.into_key_value().1.into()))
    }

    async fn scan(&self, first: &str, last: &str) -> Result<Vec<Bytes>> {
        let range = GetOptions::new().with_range(format!("{last}\0"));
        let records = self.0.clone().get(first, Some(range)).await?.take_kvs();
        Ok(records.into_iter().map(|record| record.into_key_value().1.into()).collect())
    }
}
