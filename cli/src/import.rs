//! `import`: checks a whole file, and only then writes it, in pipelined batches.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_client::{Bytes, Error, Table};
use kruh_import::{FileError, Import, Plan, Source};
use tokio::sync::mpsc;

use crate::{
    failure::{Exit, Failure},
    output::{Output, note, progress_bar},
    queries::has_records,
    resend,
};

/// A batch gives each of 64 shards enough rows to be worth a message.
const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 2 << 20;
const BATCHES_IN_FLIGHT: usize = 4;

type Batch = Vec<(Vec<u8>, Bytes)>;

pub async fn run(
    table: &Table,
    timeout: Duration,
    import: Import,
    output: &mut Output,
) -> Result<(), Failure> {
    let plan = Plan::check(Source::open(&import.file, import.encoding)?, &import)?;
    for line in plan.summary() {
        note(line);
    }
    if import.dry_run {
        return output.rows_done("would import", plan.rows);
    }
    if plan.numbers_its_keys() && has_records(table).await? {
        note(
            "  the table has rows already; those of another file, or version of it, stay beside these",
        );
    }
    let total = plan.rows;
    let bar = progress_bar(plan.rows, "rows");

    let (sender, mut batches) = mpsc::channel(1);
    let reader = tokio::task::spawn_blocking(move || read_batches(&plan, &sender));
    let mut in_flight = FuturesUnordered::new();
    let mut written = 0;
    let mut failure = None;
    loop {
        tokio::select! {
            Some(batch) = batches.recv(), if failure.is_none() && in_flight.len() < BATCHES_IN_FLIGHT => {
                in_flight.push(write(table, batch, timeout));
            }
            Some(outcome) = in_flight.next() => match outcome.map_err(Failure::from) {
                Ok(rows) => {
                    written += rows;
                    bar.inc(rows);
                }
                Err(failed) if failure.is_none() || failed.exit == Exit::OutcomeUnknown => failure = Some(failed),
                Err(_) => {}
            },
            else => break,
        }
    }
    drop(batches);
    drop(bar);
    let read = reader.await.expect("reading does not panic");
    let advice = match failure {
        Some(_) => "the same import again finishes the job",
        None => "without --key, a file that has changed is imported beside them",
    };
    match failure.or(read.err().map(Failure::from)) {
        None => output.rows_done("imported", written),
        Some(failure) if written == 0 && failure.exit != Exit::OutcomeUnknown => Err(failure),
        Some(Failure { message, .. }) => {
            let state = match written {
                0 => format!("Some of the {total} rows may be written"),
                _ => format!("At least {written} of {total} rows are written"),
            };
            Err(Failure::new(Exit::OutcomeUnknown, format!("{message}. {state}; {advice}")))
        }
    }
}

/// Tells how many rows the batch has.
async fn write(table: &Table, batch: Batch, timeout: Duration) -> Result<u64, Error> {
    let put = async || table.put_many(batch.iter().map(|(key, value)| (key, value.clone()))).await;
    resend::until_known(timeout, put).await?;
    Ok(batch.len() as u64)
}

fn read_batches(plan: &Plan, batches: &mpsc::Sender<Batch>) -> Result<(), FileError> {
    let send = |batch| batches.blocking_send(batch).map_err(FileError::new);
    let mut batch = Batch::new();
    let mut bytes = 0;
    plan.for_each_record(|key, value| {
        bytes += key.len() + value.len();
        batch.push((key, value.into()));
        if batch.len() < BATCH_ROWS && bytes < BATCH_BYTES {
            return Ok(());
        }
        bytes = 0;
        send(std::mem::take(&mut batch))
    })?;
    if batch.is_empty() { Ok(()) } else { send(batch) }
}
