//! Sends each keeper its own records of a batch, and those without a known keeper to the home node.
//!
//! A write cannot be sent again once it has left, and the client has no heartbeats. So it makes sure that a keeper
//! answers before it entrusts it with a part, and asks the home node about one that takes long.

use std::collections::BTreeMap;

use futures::future::join_all;
use kruh_proto::{
    Id, Key, RecordKey, TableName,
    client::{Answer, Operation, Put},
    limits,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Error,
    session::{KEEPER_TIMEOUT, Node, Session, unexpected_answer},
};

/// When each keeper last took a part, if that was lately.
#[derive(Default)]
pub(crate) struct LiveKeepers(Mutex<BTreeMap<Id, Instant>>);

impl LiveKeepers {
    fn has(&self, keeper: Id) -> bool {
        self.0.lock().get(&keeper).is_some_and(|heard_at| heard_at.elapsed() < KEEPER_TIMEOUT)
    }

    fn note(&self, keeper: Id) {
        let mut live = self.0.lock();
        live.retain(|_, heard_at| heard_at.elapsed() < KEEPER_TIMEOUT);
        live.insert(keeper, Instant::now());
    }
}

pub(crate) async fn put_batch(
    session: &Session,
    table: &TableName,
    records: Vec<Put>,
) -> Result<(), Error> {
    let placed = records.into_iter().map(|put| (RecordKey::position_in(table, &put.0), put));
    let parts = session.keeper_cache.by_keeper(placed.collect());
    let sends: Vec<_> = parts
        .into_iter()
        .map(|(keeper, records)| put_part(session, table, keeper, records))
        .collect();
    Error::of_batch(&join_all(sends).await)
}

pub(crate) fn put_bytes((key, value, _): &Put) -> usize {
    key.bytes().len() + value.len()
}

/// Sends one keeper's records, in as many requests as it takes.
async fn put_part(
    session: &Session,
    table: &TableName,
    mut keeper: Option<Node>,
    records: Vec<Put>,
) -> Result<(), Error> {
    let mut unsent = records.into_iter();
    let mut has_begun = false;
    loop {
        let fitting = session.batch_sizer.next_records(1, unsent.len());
        let Some(records) = limits::batches_of(fitting, &mut unsent, put_bytes).next() else {
            return Ok(());
        };
        let count = records.len();
        let started = Instant::now();
        let deadline = session.deadline();
        keeper = if_answering(session, keeper).await;
        let outcome = put_request(session, table, keeper.clone(), records, deadline).await;
        outcome.map_err(|error| if has_begun { error.after_some_writes() } else { error })?;
        session.batch_sizer.learn(count, started.elapsed(), session.timeout);
        has_begun = true;
    }
}

/// `None` leaves the records to the home node.
async fn if_answering(session: &Session, keeper: Option<Node>) -> Option<Node> {
    let keeper = keeper.filter(|keeper| !session.is_home(keeper))?;
    if !session.live_keepers.has(keeper.id) && !answers(session, &keeper).await {
        session.keeper_cache.forget(keeper.id);
        return None;
    }
    Some(keeper)
}

async fn put_request(
    session: &Session,
    table: &TableName,
    keeper: Option<Node>,
    records: Vec<Put>,
    deadline: Instant,
) -> Result<(), Error> {
    let (first_key, ..) = records[0].clone();
    let watched = keeper.clone();
    let operation = Operation::PutMany { table: table.clone(), records };
    let (answer, node) = tokio::select! {
        biased;
        answered = session.exchange(operation, keeper, None, deadline) => answered?,
        () = until_replaced(session, table, &first_key, watched) => {
            return Err(Error::outcome_unknown("its keeper did not answer, and has been replaced"));
        }
    };
    let Answer::AllWritten(shortcuts) = answer else {
        return Err(Error::outcome_unknown(unexpected_answer()));
    };
    session.live_keepers.note(node.id);
    shortcuts.into_iter().for_each(|shortcut| session.learn(shortcut, &node));
    Ok(())
}

async fn answers(session: &Session, node: &Node) -> bool {
    let wait = KEEPER_TIMEOUT.min(session.timeout / 4);
    // A node answers this from its memory, and does not count it as a request.
    let ping = node.ask(Operation::Witness(Id::ZERO), wait);
    matches!(timeout(wait, ping).await, Ok(Ok(_)))
}

/// A get through the home node teaches the client who keeps the key now. A keeper that has only handed the shard
/// on still answers, and will pass the part on.
async fn until_replaced(session: &Session, table: &TableName, key: &Key, keeper: Option<Node>) {
    let Some(keeper) = keeper else { return std::future::pending().await };
    let position = RecordKey::position_in(table, key);
    loop {
        sleep(KEEPER_TIMEOUT).await;
        let get = Operation::Get { table: table.clone(), key: key.clone(), stale: false };
        let has_other = session.request(get, None).await.is_ok()
            && session.keeper_cache.keeper_id(position).is_some_and(|id| id != keeper.id);
        if has_other && !answers(session, &keeper).await {
            return;
        }
    }
}
