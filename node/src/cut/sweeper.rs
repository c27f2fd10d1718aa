//! Drops the pins whose coordinator has gone without a word, and those that take too much memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::{
    List,
    cut::{AskCuts, CutId},
};
use kruh_proto::Id;

use super::pins::Pins;
use crate::{peers::Peers, platform::Env};

const INTERVAL: Duration = Duration::from_secs(1);
/// A pin that nobody has read for this long is asked about.
const IDLE: Duration = Duration::from_secs(2);
/// A coordinator that has not answered for this long has gone. A lost answer must not end a query.
const MAX_SILENCE: Duration = Duration::from_secs(15);
/// A pin keeps the store's buffers of its moment in memory, and pins of different moments keep different
/// ones. This leaves room for several.
const MAX_MEMORY_BYTES: u64 = 512 << 20;

pub(crate) async fn keep_sweeping(env: Env, peers: Arc<Peers>, pins: Arc<Pins>) {
    let mut silent_since = BTreeMap::<Id, Duration>::new();
    loop {
        pins.changed.until(|| pins.count() > 0).await;
        env.sleep(INTERVAL).await;
        for cut in beyond_memory(&pins) {
            pins.drop_cut(cut);
        }

        let mut idle = BTreeMap::new();
        for (id, pin) in pins.pins.lock().iter().filter(|(_, pin)| pin.used_at + IDLE <= env.now())
        {
            let (_, cuts) =
                idle.entry(pin.coordinator.id).or_insert((pin.coordinator.clone(), Vec::new()));
            cuts.push(id.cut);
        }
        silent_since.retain(|coordinator, _| idle.contains_key(coordinator));
        let deadline = env.after(IDLE);
        let asks: Vec<_> = idle
            .values()
            .map(|(coordinator, cuts)| {
                peers.call_until(deadline, coordinator, AskCuts(List(cuts.clone())))
            })
            .collect();
        for ((coordinator, cuts), reply) in idle.values().zip(join_all(asks).await) {
            let open = match reply {
                Ok(List(open)) => {
                    silent_since.remove(&coordinator.id);
                    BTreeSet::from_iter(open)
                }
                Err(_)
                    if env.now()
                        < *silent_since.entry(coordinator.id).or_insert(env.now())
                            + MAX_SILENCE =>
                {
                    continue;
                }
                Err(_) => BTreeSet::new(),
            };
            cuts.iter().filter(|cut| !open.contains(cut)).for_each(|&cut| pins.drop_cut(cut));
        }
    }
}

/// The cuts for which there is no memory left, once those that were read more recently have theirs.
fn beyond_memory(pins: &Pins) -> Vec<CutId> {
    let pins = pins.pins.lock();
    let mut by_use: Vec<_> = pins.iter().collect();
    by_use.sort_by_key(|(_, pin)| std::cmp::Reverse(pin.used_at));
    let mut kept = BTreeSet::new();
    let mut bytes = 0;
    let mut beyond = Vec::new();
    for (id, pin) in by_use {
        let own: Vec<_> =
            pin.snapshot.memory_tables().filter(|(table, _)| !kept.contains(table)).collect();
        let own_bytes: u64 = own.iter().map(|(_, size)| size).sum();
        if bytes > 0 && bytes + own_bytes > MAX_MEMORY_BYTES {
            beyond.push(id.cut);
        } else {
            bytes += own_bytes;
            kept.extend(own.into_iter().map(|(table, _)| table));
        }
    }
    beyond
}
