//! `bench`: loads a table of its own, runs a mix of requests on it, and checks all that it reads.

mod args;
mod checker;
mod requests;
mod timings;

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures::{TryStreamExt, stream::FuturesUnordered};
use kruh_client::Client;

pub use self::args::Bench;
use self::{
    requests::{Operation, Requests},
    timings::Phase,
};
use crate::{
    failure::{Exit, Failure},
    interrupt::Interrupt,
    output::{Output, note, progress_bar},
};

const BATCH_KEYS: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;
const BATCHES_IN_FLIGHT: usize = 4;
/// A client that cannot connect fails at once, so without a pause the workers would spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub async fn run(
    client: &Client,
    timeout: Duration,
    args: Bench,
    output: &mut Output,
) -> Result<(), Failure> {
    args.check()?;
    let nodes = client.status().await?.nodes_up();
    let name = format!("bench-{:016x}", rand::random::<u64>());
    note(format_args!("{args}, in the table {name}; nodes up: {nodes}"));
    let requests = Requests::new(client.table(&name)?, &args);
    let loaded = Cell::new(0);
    let phase = Phase::start();
    let mut outcome = unless_interrupted(load(&requests, &args, &phase, &loaded)).await;
    let mut rows = phase.end();
    if outcome.is_ok() {
        let phase = Phase::start();
        outcome = unless_interrupted(mix(&requests, &args, &phase, timeout)).await;
        rows.extend(phase.end());
    }
    let printed = timings::print(rows, output).and_then(|()| output.flush());
    if outcome.as_ref().is_err_and(|failure| failure.exit == Exit::WrongAnswer) || args.keep {
        note(format_args!("the table {name} is kept"));
    } else if let Err(failure) = unless_interrupted(clear(&requests, loaded.get())).await {
        let message = format!("some keys may be left in the table {name}: {}", failure.message);
        if outcome.is_ok() {
            return Err(Failure::new(failure.exit, message));
        }
        note(message);
    }
    outcome.and(printed)
}

async fn unless_interrupted(
    work: impl Future<Output = Result<(), Failure>>,
) -> Result<(), Failure> {
    let interrupt = Interrupt::listen().map_err(Failure::input)?;
    tokio::select! {
        outcome = work => outcome,
        () = interrupt.wait() => Err(Failure::new(Exit::Interrupted, "interrupted")),
    }
}

/// Runs `workers` copies of `worker` concurrently, until the first failure.
async fn in_parallel(
    workers: usize,
    worker: impl AsyncFn() -> Result<(), Failure>,
) -> Result<(), Failure> {
    let workers: FuturesUnordered<_> = (0..workers).map(|_| worker()).collect();
    // All workers would share this one task's cooperative budget in Tokio, and be polled in vain
    // once it is spent.
    tokio::task::unconstrained(workers.try_collect()).await
}

/// `loaded` counts the keys that may have been written.
async fn load(
    requests: &Requests,
    args: &Bench,
    phase: &Phase,
    loaded: &Cell<usize>,
) -> Result<(), Failure> {
    let bar = progress_bar(args.keys as u64, "keys loaded");
    let batch_keys = (BATCH_BYTES / args.value_size).clamp(1, BATCH_KEYS);
    let worker = async || {
        while loaded.get() < args.keys {
            let keys = loaded.get()..args.keys.min(loaded.get() + batch_keys);
            loaded.set(keys.end);
            let count = keys.len() as u64;
            let sent = Instant::now();
            requests.load(keys).await?;
            phase.succeeded(Operation::Load, count, sent);
            bar.inc(count);
        }
        Ok(())
    };
    in_parallel(BATCHES_IN_FLIGHT, worker).await
}

/// A request that fails is counted, and the rest go on unless none has succeeded for `timeout`. A
/// wrong answer ends them all.
async fn mix(
    requests: &Requests,
    args: &Bench,
    phase: &Phase,
    timeout: Duration,
) -> Result<(), Failure> {
    let first_failure = Cell::new(None);
    let worker = async || {
        while phase.started.elapsed() < args.duration {
            let request = args.workload.pick();
            let sent = Instant::now();
            match requests.run(request).await {
                Ok(operation) => phase.succeeded(operation, 1, sent),
                Err(failure) => {
                    phase.failed(request.into(), sent);
                    if failure.exit == Exit::WrongAnswer || phase.without_success() >= timeout {
                        return Err(failure);
                    }
                    first_failure.set(first_failure.take().or(Some(failure)));
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
        Ok(())
    };
    let bar = progress_bar(100, "%");
    let show_progress = async {
        loop {
            let before = phase.requests();
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let rate = (phase.requests() - before) as f64 / PROGRESS_INTERVAL.as_secs_f64();
            bar.set_message(format!("%, {rate:.0} requests a second"));
            bar.set_position(
                (100.0 * phase.started.elapsed().div_duration_f64(args.duration)) as u64,
            );
        }
    };
    tokio::select! {
        outcome = in_parallel(args.concurrency, worker) => outcome?,
        never = show_progress => never,
    }
    drop(bar);
    match first_failure.take() {
        Some(Failure { exit, message }) => {
            Err(Failure::new(exit, format!("some requests failed, the first with: {message}")))
        }
        None => Ok(()),
    }
}

async fn clear(requests: &Requests, keys: usize) -> Result<(), Failure> {
    let bar = progress_bar(keys as u64, "keys deleted");
    requests.drop_table(|deleted| bar.set_position(deleted)).await
}
