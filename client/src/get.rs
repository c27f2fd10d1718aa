//! The three ways of a current get. Each leaves the get to the next if it cannot serve it.
//!
//! | A get that | Goes |
//! |---|---|
//! | has few others beside it | to the keeper and a witness at once, in one round trip |
//! | has many | joined with them, so that they share a message and the keeper's confirmation |
//! | must wait, or has no known keeper | alone, to any node |

use std::{pin::pin, sync::Arc, time::Duration};

use futures::future::maybe_done;
use kruh_proto::{
    Id, Key, Live, RecordKey, TableName,
    client::{Answer, Operation, Response},
};
use tokio::time::{Instant, timeout_at};

use crate::{
    Error,
    joiner::send_joined,
    session::{Session, unexpected_answer},
};

/// With more gets than this under way, sharing messages gains more than a round trip does.
const FEW_GETS: usize = 4;
/// A witness may take this much longer than the keeper, or twice as long.
const WITNESS_WAIT: Duration = Duration::from_millis(10);

pub(crate) async fn get(
    session: &Arc<Session>,
    table: &TableName,
    key: &Key,
) -> Result<Option<Live>, Error> {
    let deadline = session.deadline();
    let position = RecordKey::position_in(table, key);
    let (_open, others) = session.open_gets.begin();
    let mut way = Witnessed::NotTried;
    if others < FEW_GETS {
        way = Box::pin(witnessed(session, table, key, position, deadline)).await?;
    }
    match way {
        Witnessed::Current(found) => return Ok(found),
        Witnessed::Declined => {}
        Witnessed::NotTried => {
            if let Some(found) = send_joined(session, table, position, key.clone(), deadline).await
            {
                return found;
            }
        }
    }
    let operation = Operation::Get { table: table.clone(), key: key.clone(), stale: false };
    match Box::pin(session.request_until(operation, session.keeper_of(position), deadline)).await? {
        Answer::Value(found) => Ok(found),
        _ => Err(unexpected_answer()),
    }
}

enum Witnessed {
    Current(Option<Live>),
    /// The get must wait, or the shard has changed. Its answer to a lone get tells who has it now.
    Declined,
    NotTried,
}

async fn witnessed(
    session: &Session,
    table: &TableName,
    key: &Key,
    position: Id,
    deadline: Instant,
) -> Result<Witnessed, Error> {
    let cache = &session.keeper_cache;
    let Some((keeper, witness)) = cache.keeper_of(position).zip(cache.witness_of(position)) else {
        return Ok(Witnessed::NotTried);
    };
    let began = Instant::now();
    let get = Operation::UnconfirmedGet { table: table.clone(), key: key.clone() };
    let mut testimony =
        pin!(maybe_done(witness.ask(Operation::Witness(position), session.timeout)));
    let hear_witness = async {
        testimony.as_mut().await;
        std::future::pending().await
    };
    let (answer, answered_by) = tokio::select! {
        biased;
        answered = session.exchange(get, Some(keeper), None, deadline) => answered?,
        never = hear_witness => never,
    };
    let Answer::Unconfirmed(Some((term, found))) = answer else { return Ok(Witnessed::Declined) };
    let late = deadline.min(Instant::now() + WITNESS_WAIT.max(began.elapsed()));
    let _ = timeout_at(late, testimony.as_mut()).await;
    match testimony.take_output() {
        // After a failure of the keeper's link, the get may have gone to the witness itself.
        Some(Ok(Response { outcome: Ok(Answer::Witnessed(promised)), .. })) => {
            let is_current = promised == Some(term) && answered_by.id != witness.id;
            Ok(if is_current { Witnessed::Current(found) } else { Witnessed::Declined })
        }
        _ => {
            cache.note_late_witness();
            Ok(Witnessed::Declined)
        }
    }
}
