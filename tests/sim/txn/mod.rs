//! Transactions and snapshots, and the verbs in which stories tell of them.

mod history;
mod joined;
mod neighbours;
mod rules;
mod slots;
mod snapshots;
mod stories;
mod traders;

use std::collections::BTreeMap;

use kruh_proto::{
    Condition, Error, OwnRecord, RecordKey, Scalar,
    client::{Answer, Operation},
    query::{Isolation, Query, QueryKind},
    txn::{Action, Add, Outcome, RequestId, Step, Transaction},
};

pub use self::traders::Traders;
use crate::{
    client::{key, query, table, text},
    world::World,
};

fn step(name: &str, action: Action) -> Step {
    Step { table: table(), key: key(name), condition: None, action }
}

pub fn get(name: &str) -> Step {
    step(name, Action::Get)
}

pub fn put(name: &str, value: &str) -> Step {
    step(name, Action::Put(value.to_owned().into(), None))
}

fn delete(name: &str) -> Step {
    step(name, Action::Delete)
}

pub fn add(name: &str, by: i64) -> Step {
    step(name, Action::Add(Add::new(Scalar::Integer(by)).into()))
}

pub fn prefix_absent(prefix: &str) -> Step {
    step(prefix, Action::CheckPrefixAbsent)
}

fn check(name: &str, condition: Condition) -> Step {
    Step { condition: Some(condition), ..step(name, Action::Check) }
}

fn position(name: &str) -> u64 {
    RecordKey::new(&table(), &key(name)).position().top()
}

/// A key, and the hosts that hold it, its keeper first.
struct Placed {
    name: String,
    members: Vec<usize>,
}

impl Placed {
    fn keeper(&self) -> usize {
        self.members[0]
    }
}

impl World {
    pub async fn transact(&self, host: usize, steps: Vec<Step>) -> Result<Vec<Outcome>, Error> {
        self.commit(host, Transaction { steps, id: None }).await
    }

    pub async fn transact_once(
        &self,
        host: usize,
        steps: Vec<Step>,
        id: &str,
    ) -> Result<Vec<Outcome>, Error> {
        self.commit(host, Transaction { steps, id: Some(RequestId::new(id.as_bytes()).unwrap()) })
            .await
    }

    async fn commit(&self, host: usize, transaction: Transaction) -> Result<Vec<Outcome>, Error> {
        match self.ask(host, Operation::Transact(transaction)).await? {
            Answer::Outcomes(outcomes) => Ok(outcomes),
            other => panic!("{other:?}"),
        }
    }

    async fn open_snapshot(&self, host: usize) -> Result<Isolation, Error> {
        match self.ask(host, Operation::OpenSnapshot).await? {
            Answer::Snapshot(cursor) => Ok(Isolation::Within(cursor.session)),
            other => panic!("{other:?}"),
        }
    }

    async fn close_snapshot(&self, host: usize, snapshot: Isolation) {
        let Isolation::Within(session) = snapshot else { return };
        let cursor = kruh_proto::select::Cursor { session, page: 0 };
        let _ = self.ask(host, Operation::Select(kruh_proto::select::Request::Close(cursor))).await;
    }

    /// The whole table.
    async fn scan_with(
        &self,
        host: usize,
        isolation: Isolation,
    ) -> Result<BTreeMap<String, String>, Error> {
        let rows = self
            .rows(host, &Query { isolation, ..query(QueryKind::Range(Default::default())) })
            .await?;
        Ok(rows.iter().map(|row| (text(&row.place.key), text(&row.value))).collect())
    }

    /// Two keys with the value "0", whose shards share no member. The first is locked first.
    async fn two_keys_apart(&self) -> [Placed; 2] {
        let mut seen = Vec::<Placed>::new();
        for name in (0..200).map(|number| format!("k{number}")) {
            let new = Placed { members: self.members(&name).await, name };
            let is_apart =
                |old: &Placed| !old.members.iter().any(|host| new.members.contains(host));
            let Some(place) = seen.iter().position(is_apart) else {
                seen.push(new);
                continue;
            };
            let mut pair = [seen.swap_remove(place), new];
            pair.sort_by_key(|placed| position(&placed.name));
            for placed in &pair {
                self.put(0, &placed.name, "0").await.unwrap();
            }
            return pair;
        }
        panic!("all shards share members; the story needs another seed");
    }

    /// A host that holds none of these keys.
    fn bystander(&self, keys: &[&Placed]) -> usize {
        let is_member = |host: &usize| keys.iter().any(|placed| placed.members.contains(host));
        self.running().into_iter().find(|host| !is_member(host)).unwrap()
    }

    /// Whether a host has any record of this kind, or its tombstone.
    fn stores(&self, host: usize, kind: OwnRecord) -> bool {
        self.disk(host).stored_keys().iter().any(|key| key.is(kind))
    }

    pub async fn until_no_transaction_is_left(&self) {
        self.until(async || {
            // A split that was given up leaves its copy of the table locks, which no keeper reads.
            let starts: Vec<_> = self
                .pointers()
                .await
                .iter()
                .map(|pointer| pointer.shard.id.prefix.start())
                .collect();
            let is_left = |key: &RecordKey| {
                key.is(OwnRecord::Intent)
                    || key.is(OwnRecord::Decision)
                    || (key.is(OwnRecord::TableLocks) && starts.contains(&key.position()))
            };
            let mut keys =
                self.running().into_iter().flat_map(|host| self.disk(host).stored_keys());
            keys.find(is_left).map_or(Ok(()), |key| Err(format!("{key:?} is still stored")))
        })
        .await;
    }
}
