//! Gets and puts that a client has joined into one request.
//!
//! They share its task, its timer and its message, and each still has an outcome of its own. Only the
//! plain ones are served here: those whose keeper this node is, and that meet no transaction, index or
//! slow disk. The client sends the others alone. A put that is stamped cannot be left out, so the answer waits
//! for the slowest of the puts' shards. A bulk write's plain puts are stamped here too.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryFutureExt, stream::FuturesUnordered};
use kruh_messages::{Write, replication::WriteOutcome};
use kruh_proto::{
    Content, Error, ErrorKind, Id, Key, Live, RecordKey, TableName, Version, client::Put, limits,
};

use crate::{
    platform::Env,
    replication::{Keeper, Replicas},
    storage::Snapshot,
    write::WritePath,
};

/// The gets of a shard that takes longer to confirm its keeper are left to be sent alone.
const MAX_CONFIRMATION: Duration = Duration::from_millis(500);
/// An answer takes no more values once it has this much.
const ANSWER_BYTES: usize = 256 << 10;
/// So many keys are looked up side by side, which is about as many misses of its cache as a processor can overlap.
const LOOKUPS_AT_ONCE: usize = 16;

pub(crate) struct Joined {
    pub env: Env,
    pub replicas: Arc<Replicas>,
    pub write_path: Arc<WritePath>,
}

/// `None` for a write that was not stamped.
type PutOutcome = Option<Result<Version, Error>>;

pub(super) struct Stamped<F> {
    /// Gives an outcome for each of the writes.
    pub outcomes: F,
    /// The writes that were not stamped, in their order.
    pub left: Vec<Write>,
}

/// The places of one shard's keys in a request.
struct Group {
    keeper: Arc<Keeper>,
    places: Vec<usize>,
}

impl Joined {
    pub(super) async fn get(
        &self,
        table: &TableName,
        keys: &[Key],
        deadline: Duration,
    ) -> Result<Vec<Option<Option<Live>>>, Error> {
        check_count(keys.len())?;
        let keys = RecordKey::all_in(table, keys.iter());
        let groups = self.by_keeper(keys.iter());
        // The snapshot is taken after the keepers, so that it includes each keeper's takeover.
        let snapshot = self.replicas.own_snapshot();
        let mut confirmations = FuturesUnordered::new();
        for Group { keeper, mut places } in groups {
            places.retain(|&place| keeper.is_at_rest(&keys[place]));
            confirmations.push(keeper.confirm_term(&snapshot).map_ok(|()| places));
        }
        let mut is_confirmed = vec![false; keys.len()];
        let confirm_each = async {
            while let Some(confirmed) = confirmations.next().await {
                confirmed.into_iter().flatten().for_each(|place| is_confirmed[place] = true);
            }
        };
        self.env.before(deadline.min(self.env.after(MAX_CONFIRMATION)), confirm_each).await;
        // The values are read last, so that waiting requests hold none.
        let snapshot = snapshot.without_waiting();
        Ok(self.env.computing(move || read_cached(&snapshot, &keys, &is_confirmed)).await)
    }

    pub(super) async fn put(
        &self,
        table: &TableName,
        records: Vec<Put>,
        deadline: Duration,
    ) -> Result<Vec<PutOutcome>, Error> {
        check_count(records.len())?;
        Ok(self.stamp(table, writes_of(table, records), deadline).outcomes.await)
    }

    /// Stamps the writes that this node keeps, and that need not wait.
    pub(super) fn stamp(
        &self,
        table: &TableName,
        writes: Vec<Write>,
        deadline: Duration,
    ) -> Stamped<impl Future<Output = Vec<PutOutcome>>> {
        let groups = self.by_keeper(writes.iter().map(|write| &write.key));
        let mut writes: Vec<_> = writes.into_iter().map(Some).collect();
        let mut outcomes = vec![None; writes.len()];
        let mut choices = Vec::new();
        let mut of_shard = Vec::new();
        for Group { keeper, mut places } in groups {
            places.retain(|&place| {
                writes[place].as_ref().is_some_and(|write| keeper.locks.is_free(&write.key))
            });
            of_shard.extend(places.iter().filter_map(|&place| writes[place].take()));
            match self.write_path.stamp_at_once(&keeper, table, &mut of_shard) {
                Some(chosen) => choices.push((chosen, places)),
                None => {
                    for (place, write) in places.into_iter().zip(of_shard.drain(..)) {
                        writes[place] = Some(write);
                    }
                }
            }
        }
        // Each shard is waited for by itself, so that a slow one leaves only its own outcomes unknown.
        let outcomes = async move {
            for (chosen, places) in choices {
                let mut of_shard =
                    self.env.before(deadline, chosen).await.unwrap_or_default().into_iter();
                for place in places {
                    outcomes[place] = Some(match of_shard.next() {
                        Some(WriteOutcome::Chosen(version)) => Ok(version),
                        _ => Err(Error::outcome_unknown(
                            "its keeper stepped down, or had no majority's answer in time",
                        )),
                    });
                }
            }
            outcomes
        };
        Stamped { outcomes, left: writes.into_iter().flatten().collect() }
    }

    fn by_keeper<'a>(&self, keys: impl Iterator<Item = &'a RecordKey>) -> Vec<Group> {
        let mut positions: Vec<_> =
            keys.enumerate().map(|(place, key)| (key.coarse_position().top(), place)).collect();
        positions.sort_unstable();
        let mut groups: Vec<Group> = Vec::new();
        for (top, place) in positions {
            let position = Id::from_top(top);
            match groups.last_mut() {
                Some(last) if last.keeper.shard().id.prefix.contains(position) => {
                    last.places.push(place)
                }
                _ => groups.extend(
                    self.replicas
                        .keeper_at(position)
                        .map(|keeper| Group { keeper, places: vec![place] }),
                ),
            }
        }
        // A client's writes to one shard get their versions in the order in which it made them.
        groups.iter_mut().for_each(|group| group.places.sort_unstable());
        groups
    }
}

pub(super) fn writes_of(table: &TableName, records: Vec<Put>) -> Vec<Write> {
    let keys = RecordKey::all_in(table, records.iter().map(|(key, ..)| key));
    let write =
        |(key, (_, value, expiry))| Write { expiry, ..Write::new(key, Content::Value(value)) };
    keys.into_iter().zip(records).map(write).collect()
}

fn check_count(requests: usize) -> Result<(), Error> {
    if requests > limits::JOINED_REQUESTS {
        let cause = format!("at most {} requests may be joined", limits::JOINED_REQUESTS);
        return Err(Error::new(ErrorKind::TooLarge, cause));
    }
    Ok(())
}

/// A read that fails is left out. Sent alone, it waits for the disk or names its error.
fn read_cached(
    snapshot: &Snapshot,
    keys: &[RecordKey],
    is_wanted: &[bool],
) -> Vec<Option<Option<Live>>> {
    let mut bytes = 0;
    let mut found = vec![None; keys.len()];
    let wanted: Vec<_> = (0..keys.len()).filter(|&place| is_wanted[place]).collect();
    for places in wanted.chunks(LOOKUPS_AT_ONCE) {
        let keys: Vec<_> = places.iter().map(|&place| &keys[place]).collect();
        for (&place, live) in places.iter().zip(snapshot.all_live(&keys)) {
            let Ok(live) = live else { continue };
            bytes += live.as_ref().map_or(0, |live| live.value.len());
            found[place] = Some(live);
            if bytes >= ANSWER_BYTES {
                return found;
            }
        }
    }
    found
}
