//! Lets the keeper that runs a statement find out that the client has left, since the statement holds up other writers.

use std::{collections::BTreeSet, time::Duration};

use kruh_messages::txn::IsAwaited;
use kruh_proto::Peer;
use parking_lot::Mutex;

use crate::{peers::Peers, platform::Env};

const ENQUIRY_INTERVAL: Duration = Duration::from_secs(1);

/// The statements for which a client waits at this node.
#[derive(Default)]
pub(crate) struct Awaited(Mutex<Tickets>);

#[derive(Default)]
struct Tickets {
    last: u64,
    open: BTreeSet<u64>,
}

/// A client's request holds this, and drops it when the client leaves.
pub(super) struct Waiting<'a> {
    awaited: &'a Awaited,
    pub ticket: u64,
}

impl Awaited {
    pub(super) fn begin(&self) -> Waiting<'_> {
        let Tickets { last, open } = &mut *self.0.lock();
        *last += 1;
        open.insert(*last);
        Waiting { awaited: self, ticket: *last }
    }

    pub fn has(&self, ticket: u64) -> bool {
        self.0.lock().open.contains(&ticket)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.awaited.0.lock().open.remove(&self.ticket);
    }
}

/// Returns once no client waits at `asker` with this ticket, or that node is down.
pub(super) async fn until_abandoned(env: &Env, peers: &Peers, asker: &Peer, ticket: u64) {
    loop {
        env.sleep(ENQUIRY_INTERVAL).await;
        let is_awaited =
            peers.call_until(env.after(ENQUIRY_INTERVAL), asker, IsAwaited(ticket)).await;
        if !is_awaited.unwrap_or_else(|_| !peers.is_down(asker.id)) {
            return;
        }
    }
}
