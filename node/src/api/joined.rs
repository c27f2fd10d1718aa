//! Gets and puts that a client has joined into one request.
//!
//! They share its task, its timer and its message, and each still has an outcome of its own. Only the
//! plain ones are served here: those whose keeper this node is, and that meet no transaction, index or
//! slow disk. The client sends the others alone. A put that is stamped cannot be left out, so the answer waits
//! for the slowest of the puts' shards.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryFutureExt, stream::FuturesUnordered};
use kruh_messages::{Write, replication::WriteOutcome};
use kruh_proto::{
    Content, Error, ErrorKind, Expiry, Key, Live, RecordKey, TableName, Version, limits,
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

pub(crate) struct Joined {
    pub env: Env,
    pub replicas: Arc<Replicas>,
    pub write_path: Arc<WritePath>,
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
        let keys: Vec<_> = keys.iter().map(|key| RecordKey::new(table, key)).collect();
        let groups = self.by_keeper(&keys)?;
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
        records: Vec<(Key, Bytes, Option<Expiry>)>,
        deadline: Duration,
    ) -> Result<Vec<Option<Result<Version, Error>>>, Error> {
        let keys: Vec<_> = records.iter().map(|(key, ..)| RecordKey::new(table, key)).collect();
        let mut choices = Vec::new();
        let mut outcomes = vec![None; keys.len()];
        for Group { keeper, mut places } in self.by_keeper(&keys)? {
            places.retain(|&place| keeper.locks.is_free(&keys[place]));
            let write = |&place: &usize| {
                let (_, value, expiry) = &records[place];
                Write {
                    expiry: *expiry,
                    ..Write::new(keys[place].clone(), Content::Value(value.clone()))
                }
            };
            if let Some(chosen) =
                self.write_path.stamp_at_once(&keeper, table, places.iter().map(write).collect())
            {
                places.iter().for_each(|&place| outcomes[place] = Some(WriteOutcome::Unknown));
                choices.push((chosen, places));
            }
        }

        // Each shard is waited for by itself, so that a slow one leaves only its own outcomes unknown.
        let mut chosen: FuturesUnordered<_> = choices
            .into_iter()
            .map(|(chosen, places)| chosen.map(|outcomes| (outcomes, places)))
            .collect();
        let note_each = async {
            while let Some((of_shard, places)) = chosen.next().await {
                places
                    .into_iter()
                    .zip(of_shard)
                    .for_each(|(place, outcome)| outcomes[place] = Some(outcome));
            }
        };
        self.env.before(deadline, note_each).await;
        let answer = |outcome| match outcome? {
            WriteOutcome::Chosen(version) => Some(Ok(version)),
            WriteOutcome::Unknown => Some(Err(Error::outcome_unknown(
                "its keeper stepped down, or had no majority's answer in time",
            ))),
            WriteOutcome::NotStamped | WriteOutcome::ConditionFailed(_) => None,
        };
        Ok(outcomes.into_iter().map(answer).collect())
    }

    fn by_keeper(&self, keys: &[RecordKey]) -> Result<Vec<Group>, Error> {
        if keys.len() > limits::JOINED_REQUESTS {
            let cause = format!("at most {} requests may be joined", limits::JOINED_REQUESTS);
            return Err(Error::new(ErrorKind::TooLarge, cause));
        }
        let mut groups = BTreeMap::new();
        for (place, key) in keys.iter().enumerate() {
            if let Some(keeper) = self.replicas.keeper_at(key.position()) {
                let shard = keeper.shard().id.prefix;
                groups
                    .entry(shard)
                    .or_insert(Group { keeper, places: Vec::new() })
                    .places
                    .push(place);
            }
        }
        Ok(groups.into_values().collect())
    }
}

/// A read that fails is left out. Sent alone, it waits for the disk or names its error.
fn read_cached(
    snapshot: &Snapshot,
    keys: &[RecordKey],
    is_wanted: &[bool],
) -> Vec<Option<Option<Live>>> {
    let mut bytes = 0;
    let mut found = Vec::with_capacity(keys.len());
    for (key, &is_wanted) in keys.iter().zip(is_wanted) {
        let live = if is_wanted && bytes < ANSWER_BYTES { snapshot.live(key).ok() } else { None };
        bytes += live.iter().flatten().map(|live| live.value.len()).sum::<usize>();
        found.push(live);
    }
    found
}
