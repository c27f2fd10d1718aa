//! A keeper's batches of writes, from their proposal until they are reported as chosen.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use kruh_messages::Record;
use kruh_proto::RecordKey;
use parking_lot::Mutex;

use super::{
    Holds,
    in_flight::{InFlight, Learner},
    issued::Issued,
    proposer::Proposer,
    term::{Deposed, Term},
};

pub(super) struct Pipeline {
    pub issued: Mutex<Issued>,
    term: Arc<Term>,
    proposer: Arc<Proposer>,
    holds: Arc<Holds>,
    /// Whether a task [watches](Self::watch) the batches. It changes only while `issued` is locked.
    is_watched: AtomicBool,
}

impl Pipeline {
    pub fn new(term: Arc<Term>, proposer: Arc<Proposer>, holds: Arc<Holds>) -> Self {
        Self { issued: Mutex::default(), term, proposer, holds, is_watched: false.into() }
    }

    /// The batch goes on even if its client has gone.
    pub fn propose(self: &Arc<Self>, records: Vec<(RecordKey, Record)>) -> Arc<InFlight> {
        let mut issued = self.issued.lock();
        if !self.is_watched.swap(true, Relaxed) {
            self.term.env.spawn(self.clone().watch());
        }
        let learner = Arc::downgrade(self);
        let proposal = self.term.proposal(records);
        issued.add_batch(|number| {
            self.proposer.propose(&self.term, proposal, Some((learner, number)))
        })
    }

    /// The batches that have not been reported as chosen.
    pub fn in_flight(&self) -> Vec<Arc<InFlight>> {
        self.issued.lock().in_flight().cloned().collect()
    }

    /// Ends the term if a batch stays open for too long, and abandons the open ones when it ends. So one timer
    /// serves them all.
    async fn watch(self: Arc<Self>) {
        let env = &self.term.env;
        loop {
            let deadline = {
                let issued = self.issued.lock();
                let Some(oldest) = issued.in_flight().find(|batch| batch.is_open()) else {
                    self.is_watched.store(false, Relaxed);
                    return;
                };
                oldest.deadline()
            };
            if deadline <= env.now() {
                self.term.end();
            }
            if env.before(deadline, self.term.until_over()).await.is_some() {
                // They stay in flight, so that all who wait for them later fail too. No new one can follow.
                self.issued.lock().in_flight().for_each(|batch| batch.abandon());
                return;
            }
        }
    }

    fn report_chosen(&self, number: u64, batch: &InFlight) {
        self.issued.lock().forget_batch(number);
        batch.report_chosen();
    }
}

impl Learner for Pipeline {
    fn learn(self: Arc<Self>, number: u64, batch: Arc<InFlight>) {
        if !self.holds.any_open() {
            return self.report_chosen(number, &batch);
        }
        let pipeline = self.clone();
        self.term.env.spawn(async move {
            pipeline.holds.until_ended().await;
            pipeline.report_chosen(number, &batch);
        });
    }
}

pub(super) async fn all_chosen(
    batches: impl IntoIterator<Item = Arc<InFlight>>,
) -> Result<(), Deposed> {
    for batch in batches {
        batch.outcome().await?;
    }
    Ok(())
}
