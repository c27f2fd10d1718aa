//! Reads many keys at once, in all the shards that this node keeps.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use kruh_proto::RecordKey;

use super::{Keeper, Latest, Replication};

/// The latest records of some keys.
pub(crate) struct Kept {
    pub shards: Vec<(Arc<Keeper>, Latest)>,
    /// For each key, the place of its shard in `shards`.
    pub places: Vec<Option<usize>>,
}

impl Replication {
    pub fn kept(&self, keys: &[RecordKey]) -> Kept {
        let mut by_shard = BTreeMap::new();
        for (at, key) in keys.iter().enumerate() {
            if let Some(keeper) = self.keeper_at(key.position()) {
                by_shard.entry(keeper.shard().id).or_insert((keeper, Vec::new())).1.push(at);
            }
        }
        let mut kept = Kept { shards: Vec::new(), places: vec![None; keys.len()] };
        for (keeper, own) in by_shard.into_values() {
            if let Ok(latest) = keeper.latest(own.iter().map(|&at| &keys[at])) {
                own.iter().for_each(|&at| kept.places[at] = Some(kept.shards.len()));
                kept.shards.push((keeper, latest));
            }
        }
        kept
    }
}

impl Kept {
    /// Forgets the keys of the shards in which this node cannot confirm that it is the keeper.
    pub async fn confirm(&mut self) {
        let confirms: Vec<_> = self.shards.iter().map(|(keeper, _)| keeper.confirm()).collect();
        let confirmed = join_all(confirms).await;
        for place in &mut self.places {
            place.take_if(|place| confirmed[*place].is_err());
        }
    }
}
