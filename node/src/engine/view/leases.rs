//! The snapshots that this node holds for clients between their requests.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_proto::{Error, select::Cursor};
use parking_lot::Mutex;

use super::View;
use crate::{
    engine::coordinator::{PAUSE_WHEN_CROWDED, READING_TIME, RETURN_TIME},
    platform::Env,
    sync::Signal,
};

const MAX_LEASES: usize = 1024;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Leases {
    env: Env,
    leases: Mutex<BTreeMap<u64, Lease>>,
    opened: Signal,
}

struct Lease {
    view: Arc<View>,
    /// The page of a range that its client needs next.
    page: u64,
    used_at: Duration,
    expires_at: Duration,
}

impl Leases {
    pub fn new(env: Env) -> Self {
        Self { env, leases: Mutex::default(), opened: Signal::default() }
    }

    pub fn open(&self, view: Arc<View>) -> Result<Cursor, Error> {
        view.deliver()?;
        let now = self.env.now();
        let mut leases = self.leases.lock();
        if leases.len() >= MAX_LEASES {
            let longest_paused = leases.iter().min_by_key(|(_, lease)| lease.used_at);
            match longest_paused.filter(|(_, lease)| lease.used_at + PAUSE_WHEN_CROWDED <= now) {
                Some((&session, _)) => drop(leases.remove(&session)),
                None => {
                    return Err(Error::unavailable(format!(
                        "this node holds {MAX_LEASES} snapshots already"
                    )));
                }
            }
        }
        let session = self.env.random();
        leases
            .insert(session, Lease { view, page: 0, used_at: now, expires_at: now + READING_TIME });
        self.opened.notify();
        Ok(Cursor { session, page: 0 })
    }

    pub fn renew(&self, session: u64) -> Result<Arc<View>, Error> {
        let mut leases = self.leases.lock();
        let lease = leases.get_mut(&session).ok_or_else(|| {
            Error::unavailable(
                "the query's snapshot is gone: the node that held it has stopped or restarted, or has \
                 given it up as unread; run the query again",
            )
        })?;

        lease.used_at = self.env.now();
        lease.expires_at = lease.used_at + READING_TIME;
        Ok(lease.view.clone())
    }

    /// Notes that the page at `cursor` has been read, and gives the next. The last page may be asked for
    /// again, but only soon.
    pub fn turn_page(&self, cursor: Cursor, is_last: bool) -> Cursor {
        let next = Cursor { page: cursor.page.saturating_add(1), ..cursor };
        if let Some(lease) = self.leases.lock().get_mut(&cursor.session) {
            lease.page = next.page;
        }
        if is_last {
            self.lose_reader(next);
        }
        next
    }

    pub fn close(&self, session: u64) {
        self.leases.lock().remove(&session);
    }

    /// The connection that was given `cursor` has ended. The lease goes on only if it is soon used over
    /// another, or has been.
    pub fn lose_reader(&self, cursor: Cursor) {
        let mut leases = self.leases.lock();
        if let Some(lease) = leases.get_mut(&cursor.session)
            && lease.page == cursor.page
        {
            lease.expires_at = lease.expires_at.min(self.env.after(RETURN_TIME));
        }
    }

    pub async fn keep_expiring(self: Arc<Self>) {
        loop {
            self.opened.until(|| !self.leases.lock().is_empty()).await;
            self.env.sleep(SWEEP_INTERVAL).await;
            self.leases.lock().retain(|_, lease| self.env.now() < lease.expires_at);
        }
    }
}
