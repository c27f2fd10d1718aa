//! Lets the workload drive real nodes through the client crate.

use std::time::Duration;

use kruh_client::{Client, Condition, Error, Range, Record, Table, Version};

use crate::{
    support::eventually,
    workload::{Store, Workload},
};

const CLIENTS: usize = 8;

/// One client for each node.
pub struct Clients(Vec<Table>);

impl Clients {
    pub fn new(addresses: impl IntoIterator<Item = String>, timeout: Duration) -> Self {
        let client = |address| Client::builder().node(address).timeout(timeout).build().unwrap();
        Self(
            addresses.into_iter().map(|address| client(address).table("faults").unwrap()).collect(),
        )
    }

    /// Runs `workload` while `operate` runs, then has each node read all keys, and checks the
    /// history. `operate` leaves the nodes that `choices` name running.
    pub fn check(&self, workload: &Workload, choices: &[u64], operate: impl FnOnce() + Send) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (done, is_done) = tokio::sync::oneshot::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(|| (operate(), drop(done)));
            runtime.block_on(workload.during(self, CLIENTS, async { _ = is_done.await }));
        });
        for &choice in choices {
            eventually("all keys can be read", || {
                runtime.block_on(workload.scan(self, choice)).ok()
            });
        }
        assert!(workload.check() > 50, "so few writes prove little");
    }

    fn table(&self, choice: u64) -> &Table {
        &self.0[choice as usize % self.0.len()]
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

impl Store for Clients {
    async fn read_at(&self, choice: u64, key: &str) -> Result<Option<(Version, String)>, Error> {
        Ok(self.table(choice).get(key).await?.map(|record| (record.version, text(&record.value))))
    }

    async fn write_at(
        &self,
        choice: u64,
        key: &str,
        value: Option<&str>,
        condition: Option<Condition>,
    ) -> Result<Option<Version>, Error> {
        let table = self.table(choice);
        match (value.map(str::to_owned), condition) {
            (Some(value), Some(condition)) => table.put_if(key, value, condition).await.map(Some),
            (Some(value), None) => table.put(key, value).await.map(Some),
            (None, Some(condition)) => table.delete_if(key, condition).await.map(|()| None),
            (None, None) => table.delete(key).await.map(|()| None),
        }
    }

    async fn scan_at(&self, choice: u64) -> Result<Vec<(String, Version, String)>, Error> {
        let row = |record: &Record| (text(&record.key), record.version, text(&record.value));
        Ok(self.table(choice).range(Range::all()).collect().await?.iter().map(row).collect())
    }
}
