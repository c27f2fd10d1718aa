//! What a client can ask of a simulated node, and what a test can look at.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use kruh_messages::{
    List, Pointer, Response, Stamp, TermId,
    census::{Census, NodeReport},
    replication::{CopyId, ListStamps, StampPage},
};
use kruh_proto::{
    Condition, Content, Error, Key, Live, RecordKey, TableName, Version,
    access::TokenId,
    client::{Answer, Operation, Request},
    query::{Query, QueryKind, Row},
    report::{Location, Status},
};

use crate::{workload::Store, world::World};

const SHORTEST_TIMEOUT: Duration = Duration::from_secs(3);

pub fn table() -> TableName {
    "t".parse().unwrap()
}

pub fn key(text: &str) -> Key {
    Key::new(text.as_bytes()).unwrap()
}

pub fn text(bytes: &Bytes) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

pub fn records(count: usize) -> Vec<(String, String)> {
    (0..count).map(|n| (format!("key{n:05}"), format!("value {n}"))).collect()
}

pub fn query(kind: QueryKind) -> Query {
    Query {
        table: table(),
        filter: None,
        allow_partial: false,
        isolation: Default::default(),
        kind,
    }
}

pub type Page = kruh_proto::query::Page<Vec<Row>>;

impl World {
    pub async fn ask(&self, host: usize, operation: Operation) -> Result<Answer, Error> {
        if self.settings().joins_requests
            && let Some(answer) = self.ask_joined(host, &operation).await.transpose()
        {
            return answer;
        }
        self.ask_with(host, operation, None).await
    }

    /// `None` if the request must be sent alone.
    async fn ask_joined(
        &self,
        host: usize,
        operation: &Operation,
    ) -> Result<Option<Answer>, Error> {
        if let Operation::Get { table, key, stale: false } = operation
            && self.random(0..2) == 0
            && let Some(found) = self
                .witnessed_get([host, self.pick(&Vec::from_iter(self.hosts()))], table, key)
                .await
        {
            return Ok(Some(Answer::Value(found)));
        }
        let joined = match operation.clone() {
            Operation::Get { table, key, stale: false } => {
                Operation::JoinedGets { table, keys: vec![key] }
            }
            Operation::Write {
                table,
                key,
                content: Content::Value(value),
                condition: None,
                expiry,
            } => Operation::JoinedPuts { table, records: vec![(key, value, expiry)] },
            _ => return Ok(None),
        };
        match self.ask_with(host, joined, None).await? {
            Answer::Values(mut values) => Ok(values.remove(0).map(Answer::Value)),
            Answer::Versions(mut versions) => {
                Ok(versions.remove(0).transpose()?.map(Answer::Written))
            }
            other => panic!("{other:?}"),
        }
    }

    /// A get as the Rust client makes it in one round trip. `None` if the two hosts do not vouch for an answer.
    pub async fn witnessed_get(
        &self,
        [keeper, witness]: [usize; 2],
        table: &TableName,
        key: &Key,
    ) -> Option<Option<Live>> {
        let get = Operation::UnconfirmedGet { table: table.clone(), key: key.clone() };
        let ask_witness = Operation::Witness(RecordKey::new(table, key).position());
        match tokio::join!(
            self.ask_with(keeper, get, None),
            self.ask_with(witness, ask_witness, None)
        ) {
            (Ok(Answer::Unconfirmed(Some((term, found)))), Ok(Answer::Witnessed(promised))) => {
                (promised == Some(term) && keeper != witness).then_some(found)
            }
            _ => None,
        }
    }

    pub async fn ask_with(
        &self,
        host: usize,
        operation: Operation,
        token: Option<TokenId>,
    ) -> Result<Answer, Error> {
        if self
            .process(host)
            .is_none_or(|process| process.node().is_none() || process.requests.is_closed())
        {
            return Err(Error::unavailable("connection refused"));
        }
        // Only requests for data are made by the impatient.
        let is_for_data = matches!(
            operation,
            Operation::Get { .. }
                | Operation::Write { .. }
                | Operation::JoinedGets { .. }
                | Operation::UnconfirmedGet { .. }
                | Operation::Witness(_)
                | Operation::JoinedPuts { .. }
        );
        let timeout = self.settings().timeout.max(if is_for_data {
            Duration::ZERO
        } else {
            SHORTEST_TIMEOUT
        });
        let request = Request { timeout_ms: timeout.as_millis() as u64, operation };
        let response =
            self.on_node(host, async move |node| node.serve_client(request, token).await);
        let response = tokio::time::timeout(2 * timeout, response).await.ok().flatten();
        response
            .map_or_else(|| Err(Error::outcome_unknown("no answer")), |response| response.outcome)
    }

    /// A put, or a delete if there is no value.
    pub async fn write(
        &self,
        host: usize,
        name: &str,
        value: Option<&str>,
        condition: Option<Condition>,
    ) -> Result<Version, Error> {
        let content =
            value.map_or(Content::Tombstone, |value| Content::Value(value.to_owned().into()));
        let write =
            Operation::Write { table: table(), key: key(name), content, condition, expiry: None };
        match self.ask(host, write).await? {
            Answer::Written(version) => Ok(version),
            other => panic!("{other:?}"),
        }
    }

    pub async fn put(&self, host: usize, name: &str, value: &str) -> Result<Version, Error> {
        self.write(host, name, Some(value), None).await
    }

    pub async fn load(&self, host: usize, records: &[(String, String)]) {
        for batch in records.chunks(4096) {
            let records =
                batch.iter().map(|(name, value)| (key(name), value.clone().into(), None)).collect();
            self.ask(host, Operation::PutMany { table: table(), records }).await.unwrap();
        }
    }

    pub async fn read(
        &self,
        host: usize,
        name: &str,
        stale: bool,
    ) -> Result<Option<(Version, String)>, Error> {
        match self.ask(host, Operation::Get { table: table(), key: key(name), stale }).await? {
            Answer::Value(found) => Ok(found.map(|live| (live.version, text(&live.value)))),
            other => panic!("{other:?}"),
        }
    }

    pub async fn get(&self, host: usize, name: &str) -> Result<Option<String>, Error> {
        Ok(self.read(host, name, false).await?.map(|(_, value)| value))
    }

    pub async fn page(
        &self,
        host: usize,
        query: &Query,
        cursor: Option<Bytes>,
    ) -> Result<Page, Error> {
        match self.ask(host, Operation::Query { query: query.clone().into(), cursor }).await? {
            Answer::Page(page) => Ok(page.unpack().unwrap()),
            other => panic!("{other:?}"),
        }
    }

    pub async fn pages(&self, host: usize, query: &Query) -> Result<Vec<Page>, Error> {
        let mut pages = vec![self.page(host, query, None).await?];
        while let Some(cursor) = pages.last().and_then(|page| page.cursor.clone()) {
            pages.push(self.page(host, query, Some(cursor)).await?);
        }
        Ok(pages)
    }

    /// The rows of `page` and of all pages after it.
    pub async fn rest(
        &self,
        host: usize,
        query: &Query,
        mut page: Page,
    ) -> Result<Vec<Row>, Error> {
        let mut rows = page.rows;
        while page.cursor.is_some() {
            page = self.page(host, query, page.cursor).await?;
            rows.append(&mut page.rows);
        }
        if let Some(cursor) = page.session {
            let _ =
                self.ask(host, Operation::Select(kruh_proto::select::Request::Close(cursor))).await;
        }
        Ok(rows)
    }

    pub async fn rows(&self, host: usize, query: &Query) -> Result<Vec<Row>, Error> {
        self.rest(host, query, self.page(host, query, None).await?).await
    }

    /// The whole table, in the order of keys.
    pub async fn scan(&self, host: usize) -> Result<Vec<(String, String)>, Error> {
        let rows = self.rows(host, &query(QueryKind::Range(Default::default()))).await?;
        Ok(rows.iter().map(|row| (text(&row.place.key), text(&row.value))).collect())
    }

    pub async fn status(&self, host: usize) -> Option<Status> {
        match self.ask(host, Operation::Status).await.ok()? {
            Answer::Status(status) => Some(status.0),
            other => panic!("{other:?}"),
        }
    }

    pub async fn locate(&self, host: usize, name: &str) -> Location {
        match self.ask(host, Operation::Locate { table: table(), key: key(name) }).await.unwrap() {
            Answer::Location(location) => location.0,
            other => panic!("{other:?}"),
        }
    }

    /// The hosts that hold a key, its keeper first.
    pub async fn members(&self, name: &str) -> Vec<usize> {
        let Location { keeper, mut members, .. } = self.locate(self.running()[0], name).await;
        members.sort_by_key(|member| *member != keeper);
        members.iter().map(|member| self.host_at(member)).collect()
    }

    pub async fn three_members(&self, key: &str) -> [usize; 3] {
        self.members(key).await.try_into().unwrap()
    }

    /// The copies of records that all running nodes hold.
    pub async fn copies(&self) -> u64 {
        self.status(self.running()[0]).await.unwrap().nodes.iter().map(|node| node.records).sum()
    }

    /// The pointers of all shards that have a keeper.
    pub async fn pointers(&self) -> Vec<Pointer> {
        let keepers =
            self.census(self.running()[0]).await.into_iter().flat_map(|report| report.keeps);
        let mut pointers: Vec<_> = keepers.map(|keeper| keeper.pointer).collect();
        pointers.sort_by_key(|pointer| pointer.shard.id);
        pointers
    }

    /// Has a node leave, and waits until it has ended.
    pub async fn leave(&self, host: usize) {
        self.until(async || match self.process(host) {
            Some(_) => Err(format!(
                "host {host} is still leaving: {:?}",
                self.ask(host, Operation::Leave { force: true }).await
            )),
            None => Ok(()),
        })
        .await;
    }

    /// Asks a node as a peer would, but outside the network.
    pub async fn inspect(&self, host: usize, request: kruh_messages::Request) -> Option<Response> {
        let from = self.id(host);
        self.on_node(host, async move |node| node.serve_peer(from, request).await).await
    }

    pub async fn census(&self, host: usize) -> Vec<NodeReport> {
        self.try_census(host).await.expect("the node runs")
    }

    async fn try_census(&self, host: usize) -> Option<Vec<NodeReport>> {
        match self
            .inspect(host, Census { until: self.id(host), recovery: None, scrub: None }.into())
            .await?
        {
            Response::Census(List(reports)) => Some(reports),
            other => panic!("{other:?}"),
        }
    }

    /// Waits until all running members of each shard hold the same records, without any tombstone,
    /// and no disk has any other record.
    pub async fn until_tidy(&self) {
        self.until(async || {
            // A node that has found its disk damaged may be starting again just now.
            let reports = self.try_census(self.running()[0]).await.ok_or("the node has ended")?;
            for report in &reports {
                let held: u64 = report.holds.iter().map(|held| held.records).sum();
                let stored = self.disk(self.host_at(report.peer.address.as_str())).stored_records();
                if stored != held {
                    return Err(format!(
                        "{} stores {stored} records for {held}",
                        report.peer.address
                    ));
                }
            }
            for keeper in reports.iter().flat_map(|report| &report.keeps) {
                let (shard, round) = (keeper.pointer.shard.id, keeper.pointer.epoch().round);
                let mut replicas = BTreeSet::new();
                for member in keeper.pointer.shard.members.iter() {
                    let copy = CopyId::Replica(TermId { shard, round });
                    let request =
                        ListStamps { copy, buckets: (0..=u8::MAX).collect(), after: None }.into();
                    let is_live = |(_, stamp): &(RecordKey, Stamp)| stamp.value_bytes.is_some();
                    match self.inspect(self.host_at(member.address.as_str()), request).await {
                        Some(Response::ListStamps(StampPage { stamps, .. }))
                            if stamps.iter().all(is_live) =>
                        {
                            replicas.insert(format!("{stamps:?}"))
                        }
                        Some(other) => {
                            return Err(format!("{} has {other:?} in {shard:?}", member.address));
                        }
                        None => continue,
                    };
                }
                if replicas.len() != 1 {
                    return Err(format!("the replicas of {shard:?} differ: {replicas:?}"));
                }
            }
            Ok(())
        })
        .await;
    }
}

impl World {
    pub fn chosen(&self, choice: u64) -> usize {
        let hosts = self.hosts().end;
        let mut from_choice = (0..hosts).map(|step| (choice as usize % hosts + step) % hosts);
        let takes_requests = |&host: &usize| {
            self.process(host)
                .is_some_and(|process| process.node().is_some() && !process.requests.is_closed())
        };
        from_choice.find(takes_requests).unwrap_or(0)
    }
}

/// Like real clients, these go on to another node when one refuses the connection.
impl Store for World {
    async fn read_at(&self, choice: u64, key: &str) -> Result<Option<(Version, String)>, Error> {
        self.read(self.chosen(choice), key, false).await
    }

    async fn write_at(
        &self,
        choice: u64,
        key: &str,
        value: Option<&str>,
        condition: Option<Condition>,
    ) -> Result<Option<Version>, Error> {
        self.write(self.chosen(choice), key, value, condition).await.map(Some)
    }

    async fn scan_at(&self, choice: u64) -> Result<Vec<(String, Version, String)>, Error> {
        let rows =
            self.rows(self.chosen(choice), &query(QueryKind::Range(Default::default()))).await?;
        Ok(rows.iter().map(|row| (text(&row.place.key), row.version, text(&row.value))).collect())
    }
}
