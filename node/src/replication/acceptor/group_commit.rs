//! Group commit: all the decisions that are waiting, in any shard, reach the disk with one sync.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use kruh_messages::Refusal;
use kruh_proto::Error;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::lone_writer::{self, LoneWriter};
use crate::{
    platform::{Disk, Env},
    storage::{Changes, History, Snapshot, StampCache, Transaction},
    sync::{Signal, unless},
};

/// A commit takes no more decisions once it has this much, so that none waits for a huge one.
const GROUP_BYTES: usize = 16 << 20;

/// A node whose commit takes this long leaves its shards to others. Large commits on a busy disk
/// take a second or two.
const STALL: Duration = Duration::from_secs(4);

/// Between commits the snapshot is taken anew this often, or it would keep the files that merges replace.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);

/// One element for each rule that was applied, which is `None` unless the rule refused.
type Refusals = Vec<Option<Refusal>>;

type Rules = Box<dyn FnOnce(&mut Transaction) -> Refusals + Send>;

/// The reply is sent only once the rules' changes, and all before them, are durable and published.
type Reply = oneshot::Sender<(Refusals, Snapshot)>;

/// What a decision asks of its commit.
#[derive(Clone, Copy)]
pub(crate) enum Share {
    /// Room for about so many records, with so many bytes.
    Room { records: usize, bytes: usize },
    /// A commit of its own.
    All,
}

impl Share {
    pub const NONE: Self = Self::Room { records: 0, bytes: 0 };
}

/// The decisions of one commit.
#[derive(Default)]
struct Group {
    rules: Vec<Rules>,
    records: usize,
    bytes: usize,
}

struct Pending {
    rules: Rules,
    share: Share,
    reply: Reply,
}

pub(crate) struct GroupCommit {
    /// Fires when a promise rises, a replica comes or goes, or the disk stalls or resumes.
    pub changed: Signal,
    env: Env,
    durable: Mutex<Snapshot>,
    history: Arc<History>,
    is_stalled: Mutex<bool>,
    queue: Mutex<VecDeque<Pending>>,
    queued: Signal,
}

/// The outcome of one commit.
struct Committed {
    decisions: Vec<Refusals>,
    is_reshaped: bool,
    snapshot: Snapshot,
    stamps: StampCache,
}

impl GroupCommit {
    pub fn new(env: Env, stored: Snapshot, history: Arc<History>) -> Self {
        Self {
            changed: Signal::default(),
            env,
            durable: Mutex::new(stored),
            history,
            is_stalled: Mutex::new(false),
            queue: Mutex::default(),
            queued: Signal::default(),
        }
    }

    pub fn durable(&self) -> Snapshot {
        self.durable.lock().clone()
    }

    /// A quick look at [`Self::durable`], without the cost of a copy.
    pub fn inspect<T>(&self, look: impl FnOnce(&Snapshot) -> T) -> T {
        look(&self.durable.lock())
    }

    pub fn is_stalled(&self) -> bool {
        *self.is_stalled.lock()
    }

    /// Applies `rules` in the next commit, and returns once that is durable.
    pub async fn submit(
        &self,
        share: Share,
        rules: impl FnOnce(&mut Transaction) -> Refusals + Send + 'static,
    ) -> Result<(Refusals, Snapshot), Refusal> {
        // Callers give up and try again, so the queue would grow for as long as the stall lasts.
        if self.is_stalled() {
            return Err(Refusal::Failed(Error::unavailable("its disk has stalled")));
        }
        let (reply, decided) = oneshot::channel();
        self.queue.lock().push_back(Pending { rules: Box::new(rules), share, reply });
        self.queued.notify();
        match decided.await {
            Ok(decided) => Ok(decided),
            // The commit failed, so the node is about to exit. What reached the disk is unknown,
            // and silence is the only answer that is true either way.
            Err(_) => std::future::pending().await,
        }
    }

    /// Commits all waiting decisions together, over and over, until the disk fails.
    pub async fn run(&self) -> io::Error {
        let mut cache = StampCache::default();
        let mut lone_writer = LoneWriter::default();
        loop {
            if self.queue.lock().is_empty() {
                let queued = self.queued.until(|| !self.queue.lock().is_empty());
                if unless(self.env.tick(REFRESH_INTERVAL), queued).await.is_none() {
                    self.durable.lock().refresh(&*self.env.disk);
                    continue;
                }
            }
            let (group, replies) = self.take_group();
            let disk = self.env.disk.clone();
            let history = self.history.clone();
            let base = self.durable();
            let began = self.env.now();
            let committing =
                self.env.committing(move || commit(group, base, cache, &*disk, &history));
            let Committed { decisions, is_reshaped, snapshot, stamps } =
                match self.watch_for_stall(committing).await {
                    Ok(committed) => committed,
                    Err(error) => return error,
                };
            self.env.metrics.commit_seconds.observe((self.env.now() - began).as_secs_f64());
            cache = stamps;
            if lone_writer.note_commit(self.env.now(), !self.queue.lock().is_empty()) {
                self.env.scheduler.stay_awake(lone_writer::MAX_GAP);
            }
            *self.durable.lock() = snapshot.clone();
            if is_reshaped {
                self.changed.notify();
            }
            for (reply, refusals) in replies.into_iter().zip(decisions) {
                let _ = reply.send((refusals, snapshot.clone()));
            }
        }
    }

    async fn watch_for_stall<T>(&self, commit: impl Future<Output = T>) -> T {
        let mut commit = std::pin::pin!(commit);
        if let Some(outcome) = self.env.before(self.env.after(STALL), &mut commit).await {
            return outcome;
        }
        tracing::warn!("the disk has stalled: a commit is taking over {STALL:?}");
        self.set_stalled(true);
        let outcome = commit.await;
        self.set_stalled(false);
        outcome
    }

    fn set_stalled(&self, is_stalled: bool) {
        *self.is_stalled.lock() = is_stalled;
        self.changed.notify();
    }

    fn take_group(&self) -> (Group, Vec<Reply>) {
        let mut queue = self.queue.lock();
        let mut group = Group::default();
        let mut replies = Vec::new();
        while group.bytes < GROUP_BYTES
            && let Some(pending) =
                queue.pop_front_if(|next| replies.is_empty() || !matches!(next.share, Share::All))
        {
            group.rules.push(pending.rules);
            replies.push(pending.reply);
            let Share::Room { records, bytes } = pending.share else { break };
            group.records += records;
            group.bytes += bytes;
        }
        (group, replies)
    }
}

fn commit(
    group: Group,
    base: Snapshot,
    mut stamps: StampCache,
    disk: &dyn Disk,
    history: &History,
) -> io::Result<Committed> {
    let mut transaction = Transaction::new(base);
    transaction.reserve(group.records, group.bytes);
    let decisions = transaction.through(&mut stamps, |transaction| {
        group.rules.into_iter().map(|rules| rules(transaction)).collect()
    });
    let is_reshaped = transaction.is_reshaped();
    let has_changes = !transaction.is_empty();
    let progress = if has_changes { history.next_commit() } else { Changes::default() };
    let snapshot = transaction.commit(disk, progress)?;
    if has_changes {
        history.count_commit();
    }
    Ok(Committed { decisions, is_reshaped, snapshot, stamps })
}
