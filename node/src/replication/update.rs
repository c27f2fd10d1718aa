//! Changes that depend on a record's current value, made by compare-and-swap.

use std::time::Duration;

use bytes::Bytes;
use kruh_proto::{Condition, Content, Error, ErrorKind, Expiry, RecordKey, Version, Write};

use super::{Gateway, gateway::condition_failed};
use crate::seam::Backoff;

const CONFLICT_RETRY: Backoff = Backoff::millis(2, 200);

impl Gateway {
    /// `change` gets the current value, and gives the next one if there is to be one. It is called
    /// again after a conflict or a doubt, so it must not make its change twice.
    pub async fn update<T>(
        &self,
        key: RecordKey,
        deadline: Duration,
        mut change: impl FnMut(Option<&Bytes>) -> Result<(Option<Bytes>, T), Error>,
    ) -> Result<T, Error> {
        let (mut backoff, mut doubt) = (CONFLICT_RETRY, None);
        loop {
            let read = self.read(&key, deadline).await;
            let found = read.map_err(|error| doubt.clone().unwrap_or(error))?;
            let (next, result) = change(found.as_ref().map(|live| &live.value))?;
            let Some(next) = next else { return Ok(result) };
            let is_same = found.map_or(Condition::Absent, |live| Condition::Version(live.version));
            let write = Write::new(key.clone(), Content::Value(next)).only_if(is_same);
            match self.write_one(write, deadline).await {
                Ok(_) => return Ok(result),
                Err(error) if error.kind() == ErrorKind::ConditionFailed => {}
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => doubt = Some(error),
                Err(error) => return Err(doubt.unwrap_or(error)),
            }
            backoff.pause(&self.env).await;
        }
    }

    /// Writes the key's value again with another expiry. `None` if the key has no value.
    pub async fn set_expiry(
        &self,
        key: RecordKey,
        expiry: Option<Expiry>,
        condition: Option<Condition>,
        deadline: Duration,
    ) -> Result<Option<Version>, Error> {
        let mut backoff = CONFLICT_RETRY;
        loop {
            let found = self.read(&key, deadline).await?;
            let current = found.as_ref().map(|live| live.version);
            if condition.is_some_and(|condition| !condition.holds(current)) {
                return Err(condition_failed(current));
            }
            let Some(live) = found else { return Ok(None) };
            let write = Write {
                key: key.clone(),
                content: Content::Value(live.value),
                condition: Some(Condition::Version(live.version)),
                expiry,
            };
            match self.write_one(write, deadline).await {
                Err(error) if error.kind() == ErrorKind::ConditionFailed => {}
                outcome => return outcome.map(Some),
            }
            backoff.pause(&self.env).await;
            if self.env.now() >= deadline {
                return Err(Error::unavailable("other writes kept changing the key"));
            }
        }
    }
}
