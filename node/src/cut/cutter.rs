//! Decides when this node takes a cut. The queries that wait for the whole ring share one. No cut begins
//! while a shard that it needs is known not to answer, since its holds would only stall the others, nor while a
//! keeper rests from the last holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kruh_messages::cut::CutId;
use kruh_proto::{Error, Prefix};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    pins::Pins,
    rounds::{MAX_HOLD, MIN_HOLD, Miss, take_cut},
    taken::Cut,
};
use crate::{
    peers::Peers,
    platform::Env,
    replication::{MAX_BATCH_DELAY, MAX_REST, Replicas},
    router::Router,
    sync::{Backoff, Signal},
};

/// A hold lasts for this many first rounds before it lapses.
const HOLD_ROUNDS: u32 = 4;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A part is probed for this long after a reader has last asked about it.
const PROBE_TIME: Duration = Duration::from_secs(60);
const RETRY: Backoff = Backoff::millis(2, 200);

type Waiter = oneshot::Sender<Result<Arc<Cut>, Miss>>;

pub(crate) struct Cutter {
    pub(super) env: Env,
    pub(super) peers: Arc<Peers>,
    pub(super) router: Arc<Router>,
    pub(super) replicas: Arc<Replicas>,
    pub(super) pins: Arc<Pins>,
    /// The cuts that are being taken or read.
    pub(super) open: Mutex<BTreeSet<CutId>>,
    pub(super) changed: Signal,
    hold: Mutex<Duration>,
    rested_at: Mutex<Duration>,
    /// The parts that are being probed, each with when a reader last asked about it.
    unreached: Mutex<BTreeMap<Prefix, Duration>>,
    /// Who waits for the next cut of the whole ring. `None` while no task is taking those.
    waiting: Mutex<Option<Vec<Waiter>>>,
}

impl Cutter {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        router: Arc<Router>,
        replicas: Arc<Replicas>,
        pins: Arc<Pins>,
    ) -> Self {
        Self {
            env,
            peers,
            router,
            replicas,
            pins,
            open: Mutex::default(),
            changed: Signal::default(),
            hold: Mutex::new(MIN_HOLD),
            rested_at: Mutex::default(),
            unreached: Mutex::default(),
            waiting: Mutex::default(),
        }
    }

    /// A cut that has at least `parts`, of a moment during this call.
    pub async fn cut(
        self: &Arc<Self>,
        parts: &[Prefix],
        deadline: Duration,
    ) -> Result<Arc<Cut>, Error> {
        let mut unreached = Vec::new();
        let tries = async {
            let mut backoff = RETRY;
            loop {
                // A transaction's home may have been what the last try lacked.
                let needed = [parts, &unreached].concat();
                let is_answering = || {
                    unreached = self.unreached_among(&needed);
                    unreached.is_empty()
                };
                self.changed.until(is_answering).await;
                let outcome = match parts {
                    [Prefix::RING] => self.next_whole().await,
                    _ => {
                        self.until_rested().await;
                        self.take(parts.to_vec()).await
                    }
                };
                match outcome {
                    Ok(cut) => return cut,
                    Err(Miss::Unreached(parts)) => unreached = parts,
                    Err(Miss::Void) => backoff.pause(&self.env).await,
                }
            }
        };
        let cut = self.env.before(deadline, tries).await;
        cut.ok_or_else(|| match unreached.first() {
            Some(part) => self.router.unavailable(part.start()),
            None => self.router.unavailable_among(parts),
        })
    }

    /// A cut of the whole ring, unless some shard does not answer.
    pub async fn whole_if_reachable(self: &Arc<Self>, deadline: Duration) -> Option<Arc<Cut>> {
        let tries = async {
            let mut backoff = RETRY;
            while self.unreached_among(&[Prefix::RING]).is_empty() {
                match self.next_whole().await {
                    Ok(cut) => return Some(cut),
                    Err(Miss::Unreached(_)) => break,
                    Err(Miss::Void) => backoff.pause(&self.env).await,
                }
            }
            None
        };
        self.env.before(deadline, tries).await.flatten()
    }

    /// Those of `cuts` that this node still reads.
    pub fn open_among(&self, mut cuts: Vec<CutId>) -> Vec<CutId> {
        let open = self.open.lock();
        cuts.retain(|cut| open.contains(cut));
        cuts
    }

    /// Returns when the cuts that this node has taken or has a part in, as of now, are no longer read.
    pub async fn until_read(&self) {
        let own = self.open.lock().clone();
        self.pins.until_dropped().await;
        self.changed.until(|| self.open.lock().is_disjoint(&own)).await;
    }

    pub(super) fn hold(&self) -> Duration {
        *self.hold.lock()
    }

    /// The hold grows slowly, since one round that waited for a frozen node says nothing of the next.
    pub(super) fn note_first_round(&self, took: Duration) {
        let mut hold = self.hold.lock();
        *hold = (took * HOLD_ROUNDS).clamp(*hold * 3 / 4, *hold * 2).clamp(MIN_HOLD, MAX_HOLD);
    }

    pub(super) fn note_rest(&self, rest: Duration) {
        let mut rested_at = self.rested_at.lock();
        *rested_at = self.env.after(rest.min(MAX_REST)).max(*rested_at);
    }

    async fn until_rested(&self) {
        let rest = self.rested_at.lock().saturating_sub(self.env.now());
        if !rest.is_zero() {
            self.env.sleep(rest).await;
        }
    }

    fn unreached_among(&self, parts: &[Prefix]) -> Vec<Prefix> {
        let mut among = Vec::new();
        for (probed, asked_at) in self.unreached.lock().iter_mut() {
            if parts.iter().any(|part| part.overlaps(*probed)) {
                *asked_at = self.env.now();
                among.push(*probed);
            }
        }
        among
    }

    async fn take(self: &Arc<Self>, parts: Vec<Prefix>) -> Result<Arc<Cut>, Miss> {
        let outcome = take_cut(self, parts).await;
        if let Err(Miss::Unreached(parts)) = &outcome {
            let mut unreached = self.unreached.lock();
            let new: Vec<_> = parts
                .iter()
                .copied()
                .filter(|part| unreached.insert(*part, self.env.now()).is_none())
                .collect();
            self.env.spawn(self.clone().probe(new));
        }
        outcome.map(Arc::new)
    }

    /// Waits until `parts` have keepers again, or no reader has asked about them for some time.
    async fn probe(self: Arc<Self>, mut parts: Vec<Prefix>) {
        while !parts.is_empty() {
            let missing = self.router.probe(parts.clone(), self.env.after(PROBE_INTERVAL)).await;
            let mut unreached = self.unreached.lock();
            parts.retain(|part| {
                let is_wanted = unreached
                    .get(part)
                    .is_some_and(|asked_at| self.env.now() < *asked_at + PROBE_TIME);
                let goes_on = is_wanted && missing.iter().any(|gap| gap.overlaps(*part));
                if !goes_on {
                    unreached.remove(part);
                }
                goes_on
            });
            self.changed.notify();
        }
    }

    async fn next_whole(self: &Arc<Self>) -> Result<Arc<Cut>, Miss> {
        let (waiter, outcome) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            if waiting.is_none() {
                self.env.spawn(self.clone().take_whole_cuts());
            }
            waiting.get_or_insert_default().push(waiter);
        }
        outcome.await.unwrap_or(Err(Miss::Void))
    }

    /// A query that comes while a cut is being taken waits for the next. That one also waits briefly for
    /// the readers of the last, since a cut costs as much as several short scans.
    async fn take_whole_cuts(self: Arc<Self>) {
        loop {
            self.until_rested().await;
            let waiters = {
                let mut waiting = self.waiting.lock();
                let mut waiters = waiting.take().unwrap_or_default();
                waiters.retain(|waiter| !waiter.is_closed());
                if waiters.is_empty() {
                    return;
                }
                *waiting = Some(Vec::new());
                waiters
            };
            let unreached = self.unreached_among(&[Prefix::RING]);
            let outcome = if unreached.is_empty() {
                self.take(vec![Prefix::RING]).await
            } else {
                Err(Miss::Unreached(unreached))
            };
            let id = outcome.as_ref().ok().map(|cut| cut.id);
            for waiter in waiters {
                let _ = waiter.send(outcome.clone());
            }
            drop(outcome);
            let read = self.changed.until(|| id.is_none_or(|id| !self.open.lock().contains(&id)));
            self.env.before(self.env.after(MAX_BATCH_DELAY), read).await;
        }
    }
}
