//! Watches, at the node that a watcher polls. The node waits until keepers notify it, and then asks
//! those keepers. Notifications can be lost, so now and then it asks them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kruh_messages::{
    List,
    overlay::Mode,
    watch::{FetchUpdates, Notify},
};
use kruh_proto::{
    Error, Prefix, limits,
    watch::{Cursor, Entry, News, Poll, Update},
};
use parking_lot::Mutex;

use crate::{
    peers::Peers,
    platform::Env,
    router::Router,
    sync::{Signal, unless},
};

/// The most by which a lost notification delays a change.
const ROUND_INTERVAL: Duration = Duration::from_secs(3);
/// How long a shard without a keeper holds up the news of the others.
const KEEPER_TIMEOUT: Duration = Duration::from_millis(250);
/// A stopping node holds a poll only this long, since it exits only after the requests in progress.
const STOPPING_WAIT: Duration = Duration::from_millis(50);
const MAX_WATCHES: usize = 16_384;
/// Further parts wait for the next poll.
const MAX_PARTS_ASKED: usize = 1024;

const IDLE: Duration = Duration::from_secs(15);
const MIN_QUOTA_BYTES: usize = 16 << 10;

struct Waiter {
    state: Mutex<WatchState>,
    notified: Signal,
}

impl Waiter {
    fn is_in_use(&self, now: Duration) -> bool {
        now < self.state.lock().round_at + IDLE
    }
}

/// What is to be asked for one watch.
#[derive(Default)]
struct WatchState {
    /// The parts that may have news.
    parts: BTreeSet<Prefix>,
    /// When all keepers are to be asked next.
    round_at: Duration,
    /// The membership at the last round. A change starts a new round, since a keeper that dies
    /// notifies nobody.
    membership: u64,
    /// The cursors that came with the news in the last answer. If the next poll has another cursor,
    /// the watcher did not get that answer.
    last_cursors: Vec<Cursor>,
}

impl WatchState {
    fn repeat_lost_news(&mut self, poll: &Poll) {
        for next in self.last_cursors.drain(..) {
            if poll.cursor(next.part) != Some(next) {
                self.parts.insert(next.part);
            }
        }
    }
}

pub(crate) struct Polls {
    env: Env,
    peers: Arc<Peers>,
    router: Arc<Router>,
    waiting: Mutex<BTreeMap<u64, Arc<Waiter>>>,
}

impl Polls {
    pub fn new(env: Env, peers: Arc<Peers>, router: Arc<Router>) -> Self {
        Self { env, peers, router, waiting: Mutex::default() }
    }

    pub fn notify(&self, Notify { shard, watches }: Notify) {
        let waiting = self.waiting.lock();
        for waiter in watches.iter().filter_map(|watch| waiting.get(watch)) {
            waiter.state.lock().parts.insert(shard);
            waiter.notified.notify();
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
            let bytes = ((limits::BATCH_BYTES as f64 * share) as usize).max(MIN_QUOTA_BYTES);
            let mut cursors: Vec<_> = within.iter().filter_map(|&part| poll.cursor(part)).collect();
            cursors.sort_by_key(|cursor| *cursor.part.span().start());
            let fetch = FetchUpdates {
                subscriber: self.peers.me.clone(),
                poll: Poll { watch: poll.watch, topic: poll.topic.clone(), cursors },
                bytes: bytes as u32,
            };
            async move {
                let List(updates) = self.peers.call_until(deadline, &keeper, fetch).await?;
                Ok((updates.iter().map(|update| update.next.part).collect(), updates))
            }
        };
        let give_up = deadline.min(self.env.after(KEEPER_TIMEOUT));
        let coverage = self.router.cover(parts, give_up, ask).await?;
        let mut updates: Vec<_> = coverage.answers.into_iter().flat_map(|(_, all)| all).collect();
        let left_out = self.trim(&mut updates);
        let obstacle = coverage.missing.first().map(|part| self.router.unavailable(part.start()));
        let news = updates.iter().filter(|update| !update.entries.is_empty());
        let mut state = waiter.state.lock();
        state.parts.extend(left_out.chain(coverage.missing));
        state.last_cursors = news.map(|update| update.next).collect();
        Ok(News { updates, obstacle })
    }

    /// How many watches have polled this node lately.
    pub fn count(&self) -> usize {
        let mut waiting = self.waiting.lock();
        waiting.retain(|_, waiter| waiter.is_in_use(self.env.now()));
        waiting.len()
    }

    fn waiter(&self, watch: u64) -> Result<Arc<Waiter>, Error> {
        let mut waiting = self.waiting.lock();
        let now = self.env.now();
        if !waiting.contains_key(&watch) {
            waiting.retain(|_, waiter| waiter.is_in_use(now));
            if waiting.len() >= MAX_WATCHES {
                return Err(Error::unavailable(format!("this node has {MAX_WATCHES} watches")));
            }
        }
        let waiter = waiting.entry(watch).or_insert_with(|| {
            let state = WatchState { round_at: now, ..WatchState::default() };
            Arc::new(Waiter { state: Mutex::new(state), notified: Signal::default() })
        });
        Ok(waiter.clone())
    }

    /// Waits for a notification or the next round. Half the time is left for the keepers' answers.
    async fn until_due(&self, waiter: &Waiter, deadline: Duration) {
        let (round_at, membership) = {
            let state = waiter.state.lock();
            (state.round_at, state.membership)
        };
        let mut longest = deadline.saturating_sub(self.env.now()) / 2;
        if self.peers.mode(self.peers.me.id) == Mode::Stopping {
            longest = longest.min(STOPPING_WAIT);
        }
        let is_notified = waiter.notified.until(|| !waiter.state.lock().parts.is_empty());
        let has_membership_changed =
            self.peers.changed.until(|| self.peers.membership() != membership);
        let wake_at = round_at.min(self.env.after(longest));
        self.env.before(wake_at, unless(has_membership_changed, is_notified)).await;
    }

    /// The parts of those cursors that may have news.
    fn take_due(&self, waiter: &Waiter, poll: &Poll) -> Vec<Prefix> {
        let mut state = waiter.state.lock();
        let membership = self.peers.membership();
        let mut notified = std::mem::take(&mut state.parts);
        if self.env.now() >= state.round_at || membership != state.membership {
            state.round_at = self.env.after(ROUND_INTERVAL);
            state.membership = membership;
            notified = [Prefix::RING].into();
        }
        let is_notified = |part: Prefix| {
            notified.range(part.subtree()).next().is_some()
                || part.ancestors().any(|ancestor| notified.contains(&ancestor))
        };
        let cursors =
            poll.cursors.iter().filter(|cursor| cursor.is_behind || is_notified(cursor.part));
        let mut parts: Vec<_> = cursors.map(|cursor| cursor.part).collect();
        if parts.len() > MAX_PARTS_ASKED {
            self.env.rotate(&mut parts);
            state.parts.extend(parts.drain(MAX_PARTS_ASKED..));
        }
        parts
    }

    /// Each keeper may exceed its quota by a record, and together they could exceed a frame. So
    /// this cuts `updates` short at a random place, and returns the parts that must wait.
    fn trim(&self, updates: &mut Vec<Update>) -> impl Iterator<Item = Prefix> + use<> {
        self.env.rotate(updates);
        let mut bytes = 0;
        let mut kept = 0;
        while kept < updates.len() && bytes < 2 * limits::BATCH_BYTES {
            bytes += updates[kept].entries.iter().map(Entry::size).sum::<usize>();
            kept += 1;
        }
        updates.split_off(kept).into_iter().map(|update| update.next.part)
    }
}
