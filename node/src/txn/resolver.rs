//! Sees each transaction that holds something in a shard through to its verdict.
//!
//! The verdict normally comes from the coordinator. If that has crashed, only asking the home ends the
//! transaction, so its locks last about as long as the home's takeover.

use std::{sync::Arc, time::Duration};

use kruh_messages::txn::{AskVerdict, TxnId, Verdict};

use super::{
    held::{End, Held},
    shard::TxnShard,
};
use crate::{
    background::Background,
    platform::{Env, Room},
    router::Writer,
    sync::unless,
};

/// Most transactions have ended after this long. One that keeps others waiting is then asked about.
pub(super) const PATIENCE: Duration = Duration::from_millis(50);
/// One that keeps nobody waiting is asked about this often.
pub(super) const IDLE_PATIENCE: Duration = Duration::from_secs(1);
const ASK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Resolver {
    pub(super) env: Env,
    pub(super) writer: Arc<Writer>,
    pub(super) background: Arc<Background>,
}

impl Resolver {
    /// What `txn` holds in the shard, which may be nothing yet.
    pub(super) fn held(self: &Arc<Self>, shard: &Arc<TxnShard>, txn: TxnId) -> Arc<Held> {
        let mut all = shard.held.lock();
        let begin = || {
            let held = Arc::new(Held::new(txn, &shard.keeper));
            self.env.spawn(self.clone().resolve(shard.clone(), held.clone()));
            held
        };
        all.entry(txn).or_insert_with(begin).clone()
    }

    async fn resolve(self: Arc<Self>, shard: Arc<TxnShard>, held: Arc<Held>) {
        let work = async {
            unless(held.until_decided(), self.keep_asking(&shard, &held)).await;
            // A keeper whose own disk refuses a row stops, and would then serve no read either.
            while self.env.disk.room(0) == Room::None && held.has_rows_to_write().await {
                self.env.sleep(IDLE_PATIENCE).await;
            }
            held.carry_out_verdict(&shard).await
        };
        let end = unless(shard.keeper.until_over(), work).await.and_then(Result::ok);
        shard.held.lock().remove(&held.txn());
        held.end(end.unwrap_or(End::Otherwise));
    }

    async fn keep_asking(&self, shard: &TxnShard, held: &Held) {
        let txn = held.txn();
        let job = self
            .background
            .job("learning a transaction's verdict", Some(shard.keeper.shard().id.prefix));
        let mut asked_at = self.env.now();
        loop {
            self.env.sleep(PATIENCE).await;
            if !held.is_wanted() && self.env.now() < asked_at + IDLE_PATIENCE {
                continue;
            }
            let ticket = held.gate.last_ticket();
            let deadline = self.env.after(ASK_TIMEOUT);
            let ask = self.writer.call_keeper(txn.position(), deadline, |_| AskVerdict(txn));
            let verdict = Box::pin(ask).await;
            job.record(&verdict);
            match verdict {
                Ok(Verdict::Undecided) => held.gate.admit(ticket),
                Ok(verdict) => return held.decide(verdict == Verdict::Committed),
                Err(_) => {}
            }
            asked_at = self.env.now();
        }
    }
}
