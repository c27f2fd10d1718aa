//! Watches, at the node that a watcher polls. It waits until a keeper rings, and then asks the
//! keepers that rang. Rings can be lost, so now and then it asks them all.

mod updates;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kruh_proto::{
    Error, Id, Prefix, limits,
    peer::{Mode, Request, Response},
    watch::{Cursor, Entry, News, PeerRequest, Poll, Update},
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    overlay::Overlay,
    replication::Replication,
    seam::{Env, Failure, Signal, unless},
};

/// The most by which a lost ring delays a change.
const ROUND_INTERVAL: Duration = Duration::from_secs(3);
/// How long a shard without a keeper holds up the news of the others.
const KEEPER_PATIENCE: Duration = Duration::from_millis(250);
/// A node that is about to exit waits for the requests in progress.
const STOPPING_WAIT: Duration = Duration::from_millis(50);
const MOST_WATCHES: usize = 16_384;
/// Further parts wait for the next poll.
const MOST_PARTS_ASKED: usize = 1024;
/// One write can wake every watch, and each may read a largest value.
const CONCURRENT_READS: usize = 2;
const IDLE: Duration = Duration::from_secs(15);
const SMALLEST_QUOTA_BYTES: usize = 16 << 10;

pub(crate) struct Watches {
    env: Env,
    overlay: Arc<Overlay>,
    replication: Arc<Replication>,
    waiting: Mutex<BTreeMap<u64, Arc<Waiter>>>,
    reading: Semaphore,
}

#[derive(Default)]
struct Waiter {
    state: Mutex<Due>,
    rung: Signal,
}

impl Waiter {
    fn is_in_use(&self, now: Duration) -> bool {
        now < self.state.lock().round_at + IDLE
    }
}

/// What is to be asked for one watch.
#[derive(Default)]
struct Due {
    parts: BTreeSet<Prefix>,
    round_at: Duration,
    /// As of the last round. A keeper that dies rings nobody.
    membership: u64,
    /// Where the news in the last answer leads. A poll that is not there has not had that answer.
    handed: Vec<Cursor>,
}

impl Due {
    fn repeat_lost_news(&mut self, poll: &Poll) {
        let lost = self.handed.drain(..).filter(|next| poll.cursor(next.part) != Some(*next));
        self.parts.extend(lost.map(|next| next.part));
    }
}

impl Watches {
    pub fn new(env: Env, overlay: Arc<Overlay>, replication: Arc<Replication>) -> Self {
        let reading = Semaphore::new(CONCURRENT_READS);
        Self { env, overlay, replication, waiting: Mutex::default(), reading }
    }

    pub async fn handle(&self, from: Id, request: PeerRequest) -> Result<Response, Failure> {
        match request {
            PeerRequest::Fetch { gateway, .. } if gateway.id != from => {
                Err(Error::invalid("a node can have only itself rung").into())
            }
            PeerRequest::Fetch { gateway, poll, bytes } => {
                poll.check()?;
                self.updates(&gateway, poll, bytes as usize).await.map(Response::Updates)
            }
            PeerRequest::Ring { shard, watches } => {
                let waiting = self.waiting.lock();
                for waiter in watches.iter().filter_map(|watch| waiting.get(watch)) {
                    waiter.state.lock().parts.insert(shard);
                    waiter.rung.notify();
                }
                Ok(Response::Done)
            }
        }
    }

    pub async fn poll(&self, poll: Poll, deadline: Duration) -> Result<News, Error> {
        poll.check()?;
        let waiter = self.waiter(poll.watch)?;
        waiter.state.lock().repeat_lost_news(&poll);
        if !poll.cursors.iter().any(|cursor| cursor.is_behind) {
            self.until_due(&waiter, deadline).await;
        }
        let parts = self.take_due(&waiter, &poll);
        let asked: f64 = parts.iter().map(|part| part.share()).sum();
        let ask = |keeper, within: Vec<Prefix>| {
            let share = within.iter().map(|part| part.share()).sum::<f64>() / asked;
            let bytes = ((limits::BATCH_BYTES as f64 * share) as usize).max(SMALLEST_QUOTA_BYTES);
            let mut cursors: Vec<_> = within.iter().filter_map(|&part| poll.cursor(part)).collect();
            cursors.sort_by_key(|cursor| *cursor.part.span().start());
            let request = Request::Watch(PeerRequest::Fetch {
                gateway: self.overlay.me.clone(),
                poll: Poll { watch: poll.watch, topic: poll.topic.clone(), cursors },
                bytes: bytes as u32,
            });
            async move {
                match self.overlay.call_until(deadline, &keeper, &request).await? {
                    Response::Updates(updates) => {
                        Ok((updates.iter().map(|update| update.next.part).collect(), updates))
                    }
                    _ => Err(Failure::misfit()),
                }
            }
        };
        let (gateway, give_up) =
            (&self.replication.gateway, deadline.min(self.env.after(KEEPER_PATIENCE)));
        let coverage = gateway.cover(parts, give_up, ask).await?;
        let mut updates: Vec<_> = coverage.answers.into_iter().flat_map(|(_, all)| all).collect();
        let left_out = self.trim(&mut updates);
        let obstacle = coverage.missing.first().map(|part| gateway.unavailable(part.start()));
        let (mut due, news) =
            (waiter.state.lock(), updates.iter().filter(|it| !it.entries.is_empty()));
        due.parts.extend(left_out.chain(coverage.missing));
        due.handed = news.map(|update| update.next).collect();
        Ok(News { updates, obstacle })
    }

    /// How many watches have polled this node lately.
    pub fn count(&self) -> usize {
        let mut waiting = self.waiting.lock();
        waiting.retain(|_, waiter| waiter.is_in_use(self.env.now()));
        waiting.len()
    }

    fn waiter(&self, watch: u64) -> Result<Arc<Waiter>, Error> {
        let (mut waiting, now) = (self.waiting.lock(), self.env.now());
        if !waiting.contains_key(&watch) {
            waiting.retain(|_, waiter| waiter.is_in_use(now));
            if waiting.len() >= MOST_WATCHES {
                return Err(Error::unavailable(format!("this node has {MOST_WATCHES} watches")));
            }
        }
        let new = || Waiter {
            state: Due { round_at: now, ..Due::default() }.into(),
            ..Waiter::default()
        };
        Ok(waiting.entry(watch).or_insert_with(|| new().into()).clone())
    }

    /// It leaves half the time for the keepers' answers.
    async fn until_due(&self, waiter: &Waiter, deadline: Duration) {
        let (round_at, membership) = {
            let due = waiter.state.lock();
            (due.round_at, due.membership)
        };
        let mut longest = deadline.saturating_sub(self.env.now()) / 2;
        if self.overlay.mode(self.overlay.me.id) == Mode::Stopping {
            longest = longest.min(STOPPING_WAIT);
        }
        let is_rung = waiter.rung.until(|| !waiter.state.lock().parts.is_empty());
        let is_reshaped = self.overlay.changed.until(|| self.overlay.membership() != membership);
        self.env.before(round_at.min(self.env.after(longest)), unless(is_reshaped, is_rung)).await;
    }

    /// The parts of those cursors that may have news.
    fn take_due(&self, waiter: &Waiter, poll: &Poll) -> Vec<Prefix> {
        let (mut due, membership) = (waiter.state.lock(), self.overlay.membership());
        let mut rung = std::mem::take(&mut due.parts);
        if self.env.now() >= due.round_at || membership != due.membership {
            (due.round_at, due.membership) = (self.env.after(ROUND_INTERVAL), membership);
            rung = [Prefix::RING].into();
        }
        let is_rung = |part: Prefix| {
            rung.range(part.subtree()).next().is_some()
                || part.ancestors().any(|ancestor| rung.contains(&ancestor))
        };
        let cursors = poll.cursors.iter().filter(|cursor| cursor.is_behind || is_rung(cursor.part));
        let mut parts: Vec<_> = cursors.map(|cursor| cursor.part).collect();
        if parts.len() > MOST_PARTS_ASKED {
            self.env.rotate(&mut parts);
            due.parts.extend(parts.drain(MOST_PARTS_ASKED..));
        }
        parts
    }

    /// Each keeper may exceed its quota by a record, and together they could exceed a frame. Gives
    /// the parts that must wait, which are not always the same ones.
    fn trim(&self, updates: &mut Vec<Update>) -> impl Iterator<Item = Prefix> + use<> {
        self.env.rotate(updates);
        let mut bytes = 0;
        let fits = |update: &&Update| {
            let has_room = bytes < 2 * limits::BATCH_BYTES;
            bytes += update.entries.iter().map(Entry::size).sum::<usize>();
            has_room
        };
        let kept = updates.iter().take_while(fits).count();
        updates.split_off(kept).into_iter().map(|update| update.next.part)
    }
}
