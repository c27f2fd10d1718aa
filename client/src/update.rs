//! Read, modify and write: a transaction that is made from what some keys hold.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Client, Condition, Error, ErrorKind, Outcome, Record, Table, Transaction};

/// After a conflict the pause is random, up to this many times what the last try took. It does not grow with
/// the tries, or those who have lost most often would be the least likely to win.
const PAUSE_IN_TRIES: u32 = 8;
const MAX_PAUSE: Duration = Duration::from_millis(200);

impl Client {
    /// Reads `keys` at one moment, has `change` make a transaction from their records, and commits that if
    /// none of the keys has changed. Otherwise it starts again, until the client's timeout has passed. Each
    /// request of the last try has that timeout too.
    ///
    /// So `change` may be called many times, and the transaction takes effect once. The outcomes, and the
    /// step of an error, are those of the transaction that `change` made last. One without steps ends the
    /// update. Where an [`Add`](crate::Add) will do, prefer that, since it never has to start again.
    ///
    /// ```no_run
    /// # use kruh_client::{Client, Error, Transaction};
    /// # async fn example(client: Client) -> Result<(), Error> {
    /// let seats = client.table("seats")?;
    /// let keys = [(&seats, "1A"), (&seats, "1B")];
    /// let swap = client.update(&keys, |records| {
    ///     let [Some(left), Some(right)] = records else { return Ok::<_, Error>(Transaction::new()) };
    ///     let swap = Transaction::new().put(&seats, "1A", right.value.clone());
    ///     Ok(swap.put(&seats, "1B", left.value.clone()))
    /// });
    /// swap.await?;
    /// # Ok(()) }
    /// ```
    pub async fn update<K: AsRef<[u8]>, E: From<Error>>(
        &self,
        keys: &[(&Table, K)],
        mut change: impl FnMut(&[Option<Record>]) -> Result<Transaction, E>,
    ) -> Result<Vec<Outcome>, E> {
        let deadline = Instant::now() + self.session.timeout;
        loop {
            let began = Instant::now();
            let records = self.read_all(keys).await?;
            let changes = change(&records)?;
            if changes.inner.id.is_some() {
                return Err(Error::invalid("an update makes its own idempotency keys").into());
            }
            if changes.inner.steps.is_empty() && changes.mistake.is_none() {
                return Ok(Vec::new());
            }
            match self.commit(guarded(keys, &records, changes)?).await {
                Ok(mut outcomes) => return Ok(outcomes.split_off(keys.len())),
                Err(error) => match error.step().map(|step| step.checked_sub(keys.len())) {
                    Some(None) if error.kind() == ErrorKind::ConditionFailed => {}
                    Some(Some(step)) => return Err(renumbered(error, step).into()),
                    _ => return Err(error.into()),
                },
            }
            if Instant::now() >= deadline {
                return Err(
                    Error::unavailable("other writes kept changing the update's keys").into()
                );
            }
            sleep((began.elapsed() * PAUSE_IN_TRIES).min(MAX_PAUSE).mul_f64(rand::random())).await;
        }
    }

    async fn read_all<K: AsRef<[u8]>>(
        &self,
        keys: &[(&Table, K)],
    ) -> Result<Vec<Option<Record>>, Error> {
        let reads =
            keys.iter().fold(Transaction::new(), |reads, (table, key)| reads.get(table, key));
        let record = |outcome| match outcome {
            Outcome::Found(record) => record,
            _ => None,
        };
        Ok(self.commit(reads).await?.into_iter().map(record).collect())
    }
}

/// `changes`, behind a check of each key's version. Its new id lets the client retry an unknown outcome.
fn guarded<K: AsRef<[u8]>>(
    keys: &[(&Table, K)],
    records: &[Option<Record>],
    changes: Transaction,
) -> Result<Transaction, Error> {
    if let Some(mistake) = changes.mistake {
        return Err(mistake);
    }
    let mut guarded = Transaction::new().id(rand::random::<u128>().to_be_bytes());
    for ((table, key), record) in keys.iter().zip(records) {
        let version = record.as_ref().map(|record| record.version);
        guarded = guarded.check(table, key, version.map_or(Condition::Absent, Condition::Version));
    }
    guarded.inner.steps.extend(changes.inner.steps);
    Ok(guarded)
}

/// The caller knows nothing of the checks, so its steps count from 0.
fn renumbered(error: Error, step: usize) -> Error {
    let message = error.to_string();
    let error = match message.split_once(", on ") {
        Some((_, rest)) => Error::new(error.kind(), format!("step {step}, on {rest}")),
        None => error,
    };
    error.in_step(step as u32)
}
