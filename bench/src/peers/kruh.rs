//! Kruh's daemons with their default settings, unless a measurement names others.

use std::{ffi::OsString, process::Command, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use kruh_client::{Client, Range, Table, Transaction};

use crate::{
    Settings,
    driver::Store,
    servers::{Servers, free_ports},
};

pub const TABLE: &str = "default";
/// Filling a node with a million keys takes a while.
const TIMEOUT: Duration = Duration::from_secs(600);

pub struct Cluster {
    pub servers: Servers,
    pub addresses: Vec<String>,
    /// The program that starts a node, and its first arguments.
    command_line: Vec<OsString>,
}

impl Cluster {
    pub async fn start(settings: &Settings, nodes: usize) -> Result<Self> {
        Self::start_with(settings, nodes, &[], &[]).await
    }

    /// `wrapper` is a command that runs the daemon as the same process.
    pub async fn start_with(
        settings: &Settings,
        nodes: usize,
        wrapper: &[&str],
        flags: &[&str],
    ) -> Result<Self> {
        let mut command_line: Vec<_> = wrapper.iter().map(OsString::from).collect();
        command_line.push(settings.binary("kruhd")?.into());
        command_line.extend(flags.iter().map(OsString::from));
        let mut cluster = Self { servers: Servers::new()?, addresses: Vec::new(), command_line };
        for _ in 0..nodes {
            cluster.add().await?;
        }
        cluster.settle().await?;
        Ok(cluster)
    }

    /// Returns when the new node answers.
    pub async fn add(&mut self) -> Result<()> {
        self.add_with(&[]).await
    }

    pub async fn add_with(&mut self, flags: &[String]) -> Result<()> {
        let address = format!("127.0.0.1:{}", free_ports::<1>()?[0]);
        let mut command = Command::new(&self.command_line[0]);
        command.args(&self.command_line[1..]).arg("--data-dir").arg(self.servers.next_data_dir());
        command.args(["--listen", &address, "--http", "off"]).args(flags);
        command.args(self.addresses.first().map(|first| format!("--join={first}")));
        self.servers.start(command)?;
        self.servers.until(async || Ok(Client::connect(&address).await?)).await?;
        self.addresses.push(address);
        Ok(())
    }

    pub async fn settle(&self) -> Result<()> {
        Ok(self.client(0)?.wait_for_nodes(self.addresses.len()).await.map(drop)?)
    }

    /// A new client, which is given only this node.
    pub fn table(&self, node: usize) -> Result<Table> {
        Ok(self.client(node)?.table(TABLE)?)
    }

    pub fn client(&self, node: usize) -> Result<Client> {
        Ok(Client::builder().node(&self.addresses[node]).timeout(TIMEOUT).build()?)
    }
}

impl Store for Table {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        Ok(Table::put(self, key, value).await.map(drop)?)
    }

    async fn put_batch(&self, records: Vec<(String, Bytes)>) -> Result<()> {
        Ok(self.put_many(records).await?)
    }

    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        Ok(Table::get(self, key).await?.map(|record| record.value))
    }

    async fn scan(&self, first: &str, last: &str) -> Result<Vec<Bytes>> {
        let records = self.range(Range::all().start(first).end(last)).collect().await?;
        Ok(records.into_iter().map(|record| record.value).collect())
    }
}

/// A table, with the client that its transactions need.
pub struct Kruh {
    client: Client,
    table: Table,
}

impl Kruh {
    pub fn new(client: Client) -> Result<Self> {
        Ok(Self { table: client.table(TABLE)?, client })
    }
}

impl Store for Kruh {
    async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        Store::put(&self.table, key, value).await
    }

    async fn put_batch(&self, records: Vec<(String, Bytes)>) -> Result<()> {
        self.table.put_batch(records).await
    }

    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        Store::get(&self.table, key).await
    }

    async fn scan(&self, first: &str, last: &str) -> Result<Vec<Bytes>> {
        self.table.scan(first, last).await
    }

    async fn put_together(&self, records: [(String, Bytes); 2]) -> Result<()> {
        let mut transaction = Transaction::new();
        for (key, value) in records {
            transaction = transaction.put(&self.table, key, value);
        }
        Ok(self.client.commit(transaction).await.map(drop)?)
    }
}
