//! Runs a query in a session, as often as it takes to come to its last row.
//!
//! Until the client has rows, a try can be thrown away for another: when a node that held rows is lost, when
//! its view is spoilt, when the keepers meet columns that the plan did not know of, or when its rows outgrow
//! the memory for them.

use kruh_proto::{Error, ErrorKind, select::Join};
use kruh_sql::plan::{RecordQuery, Strategy};

use super::{
    attempt::{Abort, Attempt},
    execution::Execution,
    plan_run::{Destination, PlanRun, Purpose},
    program::run_statement,
    session::Session,
};
use crate::{engine::planning::Schema, sync::Backoff};

const MAX_TRIES: u32 = 5;
const RETRY: Backoff = Backoff::millis(50, 1000);

/// What a client has asked, with what has been learnt about it so far.
pub(crate) enum Subject {
    Statement(Box<Schema>, Join),
    Records(Box<RecordQuery>),
}

/// What one try takes over from those before it.
#[derive(Default)]
pub(super) struct Try {
    pub strategy: Strategy,
    /// The keepers sort the rows, since those are too many for the coordinator.
    pub sorts_in_runs: bool,
    /// The try can no longer be thrown away: the client has rows, or this is the last plan.
    pub is_final: bool,
}

pub(crate) async fn run(
    mut execution: Execution,
    mut subject: Subject,
    session: &Session,
) -> Result<(), Error> {
    let env = execution.services.env.clone();
    let mut backoff = RETRY;
    let mut current_try = Try::default();
    // Each table can ask for one more plan. Only one that keeps gaining columns comes to the last.
    let mut plans_left = match &subject {
        Subject::Statement(schema, _) => {
            MAX_TRIES as usize + schema.table_count().saturating_sub(1)
        }
        Subject::Records(_) => MAX_TRIES as usize,
    };
    loop {
        execution.report.restart();
        execution.until_wanted().await;
        current_try.is_final = plans_left == 1;
        let outcome = match &mut subject {
            Subject::Statement(schema, join) => {
                run_statement(&mut execution, schema, *join, &mut current_try, session).await
            }
            Subject::Records(query) => {
                let attempt = Attempt::for_records(&mut execution, query)?;
                let destination = Destination::Client { session, names: &[] };
                PlanRun {
                    attempt,
                    purpose: Purpose::Records(query),
                    destination,
                    current_try: &mut current_try,
                }
                .run()
                .await
            }
        };
        let is_last = backoff.tries() + 1 == MAX_TRIES;
        let may_spill = matches!(subject, Subject::Statement(..))
            && current_try.strategy == Strategy::Distributed
            && !current_try.is_final;
        match outcome {
            Ok(()) => break,
            Err(Abort::Lost(cause)) if current_try.is_final || is_last => {
                return Err(Error::unavailable(format!(
                    "the query lost a node half-way ({cause}); run it again"
                )));
            }
            Err(Abort::Lost(_)) => backoff.pause(&env).await,
            Err(Abort::Failed(error)) if error.kind() == ErrorKind::TooLarge && may_spill => {
                current_try = Try { strategy: Strategy::Central, ..Try::default() };
            }
            Err(Abort::Failed(error)) if error.kind() == ErrorKind::TooLarge => {
                return Err(Error::invalid(error));
            }
            Err(Abort::Failed(error)) if execution.view.check().is_ok() => return Err(error),
            Err(Abort::Failed(error)) if execution.view.is_lost() => {
                if is_last {
                    return Err(error);
                }
                backoff.pause(&env).await;
            }
            Err(Abort::Failed(_)) => {}
            Err(Abort::Replan) => plans_left -= 1,
            Err(Abort::Overflow) => current_try.sorts_in_runs = true,
        }
        execution.replace_spoilt_view().await?;
    }
    session.report(execution.report.explain(), &execution.missing);
    Ok(())
}
