//! The two rounds of one cut.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::cut::{EndHold, HoldEnded, PinId, PinShards, PinnedShards};
use kruh_proto::{Peer, Prefix};

use super::{
    catch_up,
    cutter::Cutter,
    taken::{Cut, Holder},
};
use crate::{platform::Failure, storage::Snapshot};

/// A frozen keeper stalls the others' writes for one hold, so that is as short as the network allows.
pub(super) const MIN_HOLD: Duration = Duration::from_millis(25);
pub(super) const MAX_HOLD: Duration = Duration::from_secs(2);
/// How long a cut looks for keepers. By then its holds have mostly lapsed.
const SEARCH_TIME: Duration = Duration::from_secs(1);

const END_HOLD_TRIES: u32 = 3;

/// Why there is no cut.
#[derive(Clone)]
pub(super) enum Miss {
    /// No keeper has answered for these parts.
    Unreached(Vec<Prefix>),
    /// A hold has lapsed, or a term has ended. Another try is likely to succeed.
    Void,
}

struct Pinned {
    holder: Holder,
    reply: PinnedShards,
}

pub(super) async fn take_cut(cutter: &Arc<Cutter>, parts: Vec<Prefix>) -> Result<Cut, Miss> {
    let began = cutter.env.now();
    let mut cut = Cut::begin(cutter);
    let first_round = FirstRound { cutter, hold: cutter.hold(), pins: AtomicU32::new(0) };
    let pinned = first_round.pin(&mut cut, parts).await?;

    // A draft is in the cut exactly if its commit is, so its home must be in the cut too.
    let shards = BTreeSet::from_iter(pinned.iter().flat_map(Pinned::shards));
    let writers = pinned.iter().flat_map(|pinned| &pinned.reply.writers);
    let mut homes = BTreeSet::from_iter(writers.map(|txn| Prefix::point(txn.position())));
    homes
        .retain(|home| !shards.range(..=home).next_back().is_some_and(|shard| shard.covers(*home)));
    let pinned_homes = first_round.pin(&mut cut, homes.into_iter().collect()).await?;
    cutter.note_first_round(cutter.env.now() - began);

    let all = || pinned.iter().chain(&pinned_homes);
    let commits = BTreeSet::from_iter(all().flat_map(|pinned| &pinned.reply.commits));
    // This is taken before the holds end, so that the keepers know of every write in it.
    let own = cutter.replicas.own_snapshot();
    let mut differing = differing_shards(&own, &pinned).into_iter();
    let mut ends = Vec::new();
    for Pinned { holder, reply } in all() {
        let committed = reply.writers.iter().filter(|txn| commits.contains(txn)).copied().collect();
        let differing = differing.next().unwrap_or_default();
        ends.push(end_hold(
            cutter,
            &holder.node,
            EndHold { pin: holder.pin, committed, differing },
        ));
    }
    let mut recent = Vec::new();
    for ended in join_all(ends).await {
        recent.extend(ended.ok_or(Miss::Void)?.recent);
    }
    let own = catch_up::apply(&cutter.env, own, recent).await;
    let mut holders = BTreeMap::new();
    for Pinned { holder, reply } in pinned {
        holders.extend(
            reply.shards.into_iter().map(|(shard, digest)| (shard, (holder.clone(), digest))),
        );
    }
    cut.complete(holders, own);
    Ok(cut)
}

/// For each pin, the shards in which `own` is to catch up. There are none unless it could then stand in for them all.
fn differing_shards(own: &Snapshot, pins: &[Pinned]) -> Vec<Vec<Prefix>> {
    let mut differing = vec![Vec::new(); pins.len()];
    let mut count = 0;
    for (pinned, of_pin) in pins.iter().zip(&mut differing) {
        for &(shard, digest) in &pinned.reply.shards {
            if catch_up::is_equal(own, shard, digest) {
                continue;
            }
            count += 1;
            if count > catch_up::MAX_SHARDS
                || digest.is_none()
                || own.replica_covering(shard).is_none()
            {
                return Vec::new();
            }
            of_pin.push(shard);
        }
    }
    differing
}

/// `None` if the pin is not valid. A message that is lost costs less to send again than a new cut.
async fn end_hold(cutter: &Cutter, node: &Peer, end: EndHold) -> Option<HoldEnded> {
    for _ in 0..END_HOLD_TRIES {
        match cutter.peers.call(node, end.clone()).await {
            Err(Failure::Call(_)) => {}
            Err(_) => return None,
            Ok(ended) => {
                cutter.note_rest(Duration::from_millis(ended.rest_ms));
                return ended.is_valid.then_some(ended);
            }
        }
    }
    None
}

impl Pinned {
    fn shards(&self) -> impl Iterator<Item = Prefix> {
        self.reply.shards.iter().map(|(shard, _)| *shard)
    }
}

struct FirstRound<'a> {
    cutter: &'a Cutter,
    hold: Duration,
    pins: AtomicU32,
}

impl FirstRound<'_> {
    async fn pin(&self, cut: &mut Cut, parts: Vec<Prefix>) -> Result<Vec<Pinned>, Miss> {
        let Cutter { env, peers, router, .. } = self.cutter;
        let shared = &*cut;
        let ask = |node: Peer, within| async move {
            let pin = PinId { cut: shared.id, number: self.pins.fetch_add(1, Relaxed) };
            shared.note_asked(&node);
            let request = PinShards {
                pin,
                coordinator: peers.me.clone(),
                within,
                hold_ms: self.hold.as_millis() as u64,
            };
            let reply = peers.call(&node, request).await?;
            let pinned = Pinned { holder: Holder { node, pin }, reply };
            Ok((pinned.shards().collect(), pinned))
        };
        let coverage =
            router.cover(parts, env.after(SEARCH_TIME), ask).await.map_err(|_| Miss::Void)?;
        if !coverage.missing.is_empty() {
            return Err(Miss::Unreached(coverage.missing));
        }
        cut.rounds += coverage.rounds;
        Ok(coverage.answers.into_iter().map(|(_, pinned)| pinned).collect())
    }
}
