//! A node's part in a statement that another runs, or that it runs itself.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_proto::{
    Error, Peer,
    peer::Request,
    select::{Entry, Input, Output, PeerRequest, PeerResponse, Pile, Task},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Selects,
    pass::Pass,
    piles::Holding,
    plan::{Program, misfit},
    sink::Sink,
};
use crate::seam::{Failure, answer};

/// How often a node that holds rows for an attempt asks whether that still runs.
const ENQUIRY_INTERVAL: Duration = Duration::from_secs(5);
/// One lost answer must not end a statement.
const MOST_UNANSWERED: u32 = 3;

impl Selects {
    pub async fn handle(self: &Arc<Self>, request: PeerRequest) -> Result<PeerResponse, Failure> {
        match request {
            PeerRequest::Run(task) => return self.run(*task).await,
            PeerRequest::Hold { attempt, owner, memory_bytes, pile, entries } => {
                let holding = self
                    .holding(attempt)
                    .unwrap_or_else(|| self.adopt(attempt, owner, memory_bytes));
                self.work(move || holding.hold(pile, &entries)).await?;
            }
            PeerRequest::Add { attempt, pile, entries } => {
                let holding = self.holding(attempt).ok_or_else(lost_rows)?;
                self.env.blocking(move || holding.add(pile, &entries)).await?;
            }
            PeerRequest::Release(attempt) => drop(self.holdings.lock().remove(&attempt)),
            PeerRequest::Enquire(attempt) => {
                let is_own = |holding: Arc<Holding>| holding.owner.id == self.overlay.me.id;
                return Ok(PeerResponse::Running(self.holding(attempt).is_some_and(is_own)));
            }
        }
        Ok(PeerResponse::Done)
    }

    pub(super) async fn call(
        &self,
        deadline: Duration,
        peer: &Peer,
        request: PeerRequest,
    ) -> Result<PeerResponse, Failure> {
        answer!(self.overlay.call_until(deadline, peer, &Request::Select(request)).await, Select)
    }

    fn holding(&self, attempt: u64) -> Option<Arc<Holding>> {
        self.holdings.lock().get(&attempt).cloned()
    }

    /// Holds rows for another node's attempt until it releases them, or no longer vouches for it.
    fn adopt(self: &Arc<Self>, attempt: u64, owner: Peer, memory_bytes: u64) -> Arc<Holding> {
        let holding = Arc::new(Holding::new(owner.clone(), self.memory.budget(memory_bytes)));
        self.holdings.lock().insert(attempt, holding.clone());
        let this = self.clone();
        self.env.spawn(async move {
            let mut unanswered = 0;
            // This node's own attempts are not adopted, so one that names it has ended.
            while unanswered < MOST_UNANSWERED && owner.id != this.overlay.me.id {
                this.env.sleep(ENQUIRY_INTERVAL).await;
                if this.holding(attempt).is_none() {
                    return;
                }
                let deadline = this.env.after(ENQUIRY_INTERVAL);
                unanswered = match this.call(deadline, &owner, PeerRequest::Enquire(attempt)).await
                {
                    Ok(PeerResponse::Running(true)) => 0,
                    Ok(_) => break,
                    Err(_) => unanswered + 1,
                };
            }
            this.holdings.lock().remove(&attempt);
        });
        holding
    }

    async fn run(&self, task: Task) -> Result<PeerResponse, Failure> {
        let (first_join, pile) = match task.input {
            Input::Table { step: 0, .. } | Input::Pile(Pile::Table(_)) => {
                (1, Pile::Joined(task.until))
            }
            Input::Table { step, .. } => (task.until, Pile::Table(step)),
            Input::Pile(Pile::Joined(step)) => (step, Pile::Joined(task.until)),
        };
        let holding = self.holding(task.attempt);
        let held = |pile| holding.as_ref().and_then(|holding| holding.pile(pile)).ok_or(pile);
        let joins =
            (first_join..task.until).map(|step| Ok((step.into(), held(Pile::Table(step))?)));
        let joins = match joins.collect::<Result<Vec<_>, _>>() {
            Ok(joins) => joins,
            Err(pile) => return Ok(PeerResponse::Lacks(pile)),
        };
        let (table, rows) = match &task.input {
            Input::Table { within, .. } => {
                (Some(self.replication.current_snapshot(within).await), None)
            }
            Input::Pile(pile) => (None, Some(held(*pile).map_err(|_| lost_rows())?)),
        };

        let (env, attempt, output) = (self.env.clone(), task.attempt, task.output.clone());
        let pass = move || {
            let program = Program::from_recipe(&task.recipe)?;
            let end = env.after(Duration::from_millis(task.slice_ms));
            let is_late = || env.now() > end;
            let sink = Sink::new(&program, &task.output, pile, task.quota)?;
            let (pass, steps) = (Pass::new(&program, &joins, sink, &is_late), program.steps.len());
            match (task.input, table, rows) {
                _ if usize::from(task.until) > steps => Err(misfit().into()),
                (Input::Table { step, reverse, .. }, Some(table), _)
                    if usize::from(step) < steps =>
                {
                    pass.over_table(step.into(), table, &task.start, reverse)
                }
                (Input::Pile(_), _, Some(rows)) => {
                    Ok(pass.over_pile(first_join.into(), &rows, &task.start)?)
                }
                _ => Err(misfit().into()),
            }
        };
        let mut batch = self.work(pass).await?;
        if let Output::Rehash(nodes) = output {
            self.rehash(attempt, pile, std::mem::take(&mut batch.entries), &nodes).await?;
        }
        Ok(PeerResponse::Ran(batch))
    }

    /// Sends each entry to the node at which all rows with its key meet.
    async fn rehash(
        &self,
        attempt: u64,
        pile: Pile,
        entries: Vec<Entry>,
        nodes: &[Peer],
    ) -> Result<(), Error> {
        let mut shares = vec![Vec::new(); nodes.len()];
        for entry in entries {
            let node = xxh3_64_with_seed(&entry.key, attempt).checked_rem(nodes.len() as u64);
            shares[node.ok_or_else(misfit)? as usize].push(entry);
        }
        let mut sends = Vec::new();
        for (node, entries) in nodes.iter().zip(shares).filter(|(_, entries)| !entries.is_empty()) {
            let request = Request::Select(PeerRequest::Add { attempt, pile, entries });
            sends.push(async move {
                self.overlay.call(node, &request).await.map_err(|cause| at(node, cause))
            });
        }
        join_all(sends).await.into_iter().try_for_each(|sent| sent.map(drop))
    }
}

pub(super) fn lost_rows() -> Error {
    Error::unavailable("it no longer holds the statement's rows")
}

/// Names the node in a failure that is its own, and not the statement's.
pub(super) fn at(node: &Peer, failure: Failure) -> Error {
    match Error::from(failure) {
        error if error.kind() == kruh_proto::ErrorKind::Unavailable => {
            Error::unavailable(format!("{}: {error}", node.address))
        }
        error => error,
    }
}
