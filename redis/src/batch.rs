//! Runs commands as one transaction: reads what they need, has them make a draft, and commits that. After a conflict
//! it starts again, so clients see none.

use std::{sync::Arc, time::Duration};

use kruh_proto::{
    Error, ErrorKind, Scalar,
    access::Role,
    client::{Answer, Operation},
    txn::{self, Step, Transaction},
};
use tokio::time::sleep;

use crate::{
    commands::{self, Call},
    draft::{Access, Draft, Miss, Needs, out_of_time},
    misfit,
    reply::{Fault, Outcome, Reply},
    watched::Watched,
};

/// Commands that may look at more bytes than this get a thread, so that they hold up no other connection.
const INLINE_BYTES: usize = 256 << 10;
/// The longest pause after a conflict. Most need none, since drafts take turns.
const MAX_PAUSE: Duration = Duration::from_millis(20);

pub(crate) async fn run_one(access: Access, call: Call) -> Outcome {
    if let Some(step) = commands::as_add(&call)
        && let Some(sum) = add_at_keeper(&access, step).await?
    {
        return Ok(Reply::Integer(sum));
    }
    let replies = run(access, vec![call], &Watched::new()).await?;
    replies.and_then(|mut replies| replies.pop()).ok_or_else(|| Fault::from(misfit()))
}

/// A keeper runs all the adds that wait for a key together, so a hot counter is not fought over. `None` if the
/// step has failed, and a draft is to tell how Redis would answer.
async fn add_at_keeper(access: &Access, step: Step) -> Result<Option<i64>, Error> {
    match access.ask(Operation::Transact(Transaction::of_one(step, None))).await {
        Ok(Answer::Outcomes(outcomes)) => match outcomes[..] {
            [txn::Outcome::Added(_, Scalar::Integer(sum))] => Ok(Some(sum)),
            _ => Err(Error::outcome_unknown(misfit())),
        },
        Ok(_) => Err(Error::outcome_unknown(misfit())),
        Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::ConditionFailed) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// A reply for each call, or `None` if a watched key has changed. After any error but an unknown outcome, nothing is written.
pub(crate) async fn run(
    access: Access,
    calls: Vec<Call>,
    watched: &Watched,
) -> Result<Option<Vec<Reply>>, Error> {
    let mut needs = Needs::default();
    calls.iter().for_each(|call| call.add_needs(&mut needs));
    // The keys that are only watched come last, since commands are less likely to fight over them.
    let mut contested = needs.keys.keys().next().cloned();
    watched.names().for_each(|name| needs.add(name.clone(), false));
    if calls.iter().any(Call::is_script) {
        // A script costs time even if it asks the node nothing.
        access.backend.check_role(Role::Read, access.time_left()).await?;
    }
    let may_write = calls.iter().any(|call| call.command.writes);
    let calls = Arc::<[Call]>::from(calls);
    let mut pause = Duration::ZERO;
    loop {
        let mut draft = Draft::new(access.clone());
        if let Some(name) = contested.as_ref().filter(|_| may_write) {
            let is_only_read = needs.keys.keys().all(|needed| needed == name);
            draft.take_turn(name, is_only_read).await?;
        }
        draft.load(&needs).await?;
        if !watched.has_same_versions_in(&draft) {
            return Ok(None);
        }
        let (draft, replies, mut steps) = evaluate(draft, &calls).await?;
        let writes = steps.iter().any(|step| step.action.writes());
        if writes {
            watched.guard_absent_keys(&mut steps);
        }
        match draft.commit(steps).await {
            Ok(()) if writes => return Ok(Some(replies)),
            Ok(()) => return Ok(watched.have_stayed_absent(&access).await?.then_some(replies)),
            Err(Miss::Conflict(Some(name))) if watched.absence_of(&name).is_some() => {
                return Ok(None);
            }
            Err(Miss::Conflict(name)) => contested = name,
            Err(Miss::Failed(error)) => return Err(error),
        }
        if !pause.is_zero() {
            sleep(pause.mul_f64(rand::random())).await;
        }
        pause = (2 * pause).clamp(Duration::from_millis(1), MAX_PAUSE);
    }
}

type Evaluated = (Draft, Vec<Reply>, Vec<Step>);

async fn evaluate(draft: Draft, calls: &Arc<[Call]>) -> Result<Evaluated, Error> {
    let work = calls.iter().map(|call| call.work_bytes(draft.read_bytes()));
    if work.fold(0, usize::saturating_add) <= INLINE_BYTES {
        return run_calls(draft, calls);
    }
    let (server, calls) = (draft.access.server.clone(), calls.clone());
    let time_left = draft.access.time_left();
    let has_script = calls.iter().any(Call::is_script);
    let threads = if has_script { &server.scripts.threads } else { &server.threads };
    threads.run(time_left, move || run_calls(draft, &calls)).await?
}

fn run_calls(mut draft: Draft, calls: &[Call]) -> Result<Evaluated, Error> {
    let mut replies = Vec::with_capacity(calls.len());
    let mut reply_bytes = 0;
    for call in calls {
        let reply = call.run(&mut draft)?;
        reply_bytes += reply.footprint();
        replies.push(reply);
        draft.access.check_reply_bytes(reply_bytes)?;
        draft.check_size()?;
        if replies.len() < calls.len() && draft.access.time_left().is_zero() {
            return Err(out_of_time());
        }
    }
    // The replies are about to be copied for sending, and that cannot be refused once they have taken effect.
    drop(draft.access.take_share(reply_bytes)?);
    let steps = draft.steps();
    Ok((draft, replies, steps))
}
