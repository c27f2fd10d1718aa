//! Tokens. One record lists their grants, and each node looks at it at most once a second.
//!
//! While that record does not answer, a node goes by the newest copy that it can find. Otherwise
//! one lost shard would lock every token out of all the others.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_proto::{
    Error, Live, RecordKey, Version,
    access::{Grant, Role, TokenId, TokenOperation},
    client::Answer,
    codec,
    text::{format_time, time_at},
};
use parking_lot::Mutex;

use super::Api;
use crate::seam::Signal;

const MOST_TOKENS: usize = 1024;
const NAME_BYTES: usize = 100;
/// How long a node goes by what it has read. A revocation waits this out.
const TRUSTED: Duration = Duration::from_secs(1);
/// How long a token that is known waits for the record. It outlasts most takeovers.
const PATIENCE: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Grants {
    known: Mutex<Known>,
    changed: Signal,
}

#[derive(Default)]
struct Known {
    version: Option<Version>,
    grants: Vec<Grant>,
    /// When the last read that succeeded began.
    as_of: Option<Duration>,
    is_reading: bool,
    /// The read in progress has taken longer than [`PATIENCE`].
    is_overdue: bool,
}

impl Api {
    /// The role of a token whose key has been proved.
    pub async fn role_of(self: &Arc<Self>, id: TokenId, deadline: Duration) -> Result<Role, Error> {
        let (asked_at, mut outcome) = (self.env.now(), None);
        let decided = self.grants.changed.until(|| {
            outcome = self.judge_token(id, asked_at);
            outcome.is_some()
        });
        self.env.before(deadline, decided).await;
        outcome.unwrap_or_else(|| {
            let cause = self.replication.gateway.unavailable(RecordKey::grants().position());
            Err(Error::unavailable(format!("the token cannot be checked: {cause}")))
        })
    }

    /// If what is known does not settle it, this sees that the record is being read.
    fn judge_token(
        self: &Arc<Self>,
        id: TokenId,
        asked_at: Duration,
    ) -> Option<Result<Role, Error>> {
        let mut known = self.grants.known.lock();
        let is_fresh = known.as_of.is_some_and(|as_of| asked_at < as_of + TRUSTED);
        match known.grants.iter().find(|grant| grant.id == id) {
            Some(grant) if is_fresh || known.is_overdue => return Some(self.unless_expired(grant)),
            // It may have been created a moment ago, so an earlier read proves nothing.
            None if known.as_of >= Some(asked_at) => {
                return Some(Err(Error::denied(format!("token {id} is revoked, or has expired"))));
            }
            _ => {}
        }
        if !std::mem::replace(&mut known.is_reading, true) {
            self.env.spawn(self.clone().read_grants());
        }
        None
    }

    fn unless_expired(&self, grant: &Grant) -> Result<Role, Error> {
        match grant.expires_ms.filter(|_| grant.has_expired(self.env.unix_ms())) {
            Some(at_ms) => Err(Error::denied(format!(
                "token {} expired at {}",
                grant.id,
                format_time(time_at(at_ms))
            ))),
            None => Ok(grant.role),
        }
    }

    /// It goes on until it has the current record.
    async fn read_grants(self: Arc<Self>) {
        let read = async {
            loop {
                let (began, deadline) = (self.env.now(), self.env.after(READ_TIMEOUT));
                let found = self.replication.gateway.read(&RecordKey::grants(), deadline).await;
                match found.and_then(decode) {
                    Ok(found) => return (found, Some(began)),
                    Err(_) => self.env.sleep(PATIENCE).await,
                }
            }
        };
        let ((version, grants), as_of) = tokio::select! {
            biased;
            read = read => read,
            never = self.follow_copies() => never,
        };
        *self.grants.known.lock() = Known { version, grants, as_of, ..Known::default() };
        self.grants.changed.notify();
    }

    async fn follow_copies<Never>(&self) -> Never {
        loop {
            self.env.sleep(PATIENCE / 2).await;
            let (key, deadline) = (RecordKey::grants(), self.env.after(PATIENCE / 2));
            let found = self.replication.gateway.read_stale(&key, deadline).await.and_then(decode);
            self.env.scheduler.sleep_until(deadline).await;
            let known = &mut *self.grants.known.lock();
            if let Some(newer) = found.ok().filter(|found| found.0 > known.version) {
                (known.version, known.grants) = newer;
            }
            known.is_overdue = true;
            self.grants.changed.notify();
        }
    }

    pub(super) async fn token(
        &self,
        operation: TokenOperation,
        deadline: Duration,
    ) -> Result<Answer, Error> {
        let secret = self.secret.as_ref().ok_or_else(|| {
            Error::invalid("this cluster lets anyone in; tokens need nodes with --secret-file")
        })?;
        match operation {
            TokenOperation::List => {
                let found = self.replication.gateway.read(&RecordKey::grants(), deadline).await?;
                Ok(Answer::Grants(decode(found)?.1))
            }
            TokenOperation::Create { role, name, ttl_ms } => {
                let (id, created_ms) = (TokenId(self.env.random()), self.env.unix_ms());
                let expires_ms = ttl_ms.map(|ttl_ms| created_ms.saturating_add(ttl_ms));
                let grant = Grant { id, role, name, created_ms, expires_ms };
                self.change_grants(deadline, |grants| add(grants, &grant)).await?;
                Ok(Answer::Token(secret.token(id).reveal(), grant))
            }
            TokenOperation::Revoke(id) => {
                let mut was_listed = false;
                let remove = |grants: &mut Vec<Grant>| {
                    was_listed |= grants.extract_if(.., |grant| grant.id == id).count() > 0;
                    was_listed
                        .then_some(())
                        .ok_or(Error::invalid(format!("there is no token {id}")))
                };
                self.change_grants(deadline, remove).await?;
                self.env.sleep(TRUSTED).await;
                Ok(Answer::Done)
            }
        }
    }

    async fn change_grants(
        &self,
        deadline: Duration,
        mut change: impl FnMut(&mut Vec<Grant>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let next = |stored: Option<&Bytes>| {
            let mut grants = grants_in(stored)?;
            change(&mut grants).map(|()| (Some(codec::encode(&grants)), ()))
        };
        self.replication.gateway.update(RecordKey::grants(), deadline, next).await
    }
}

fn decode(found: Option<Live>) -> Result<(Option<Version>, Vec<Grant>), Error> {
    let (version, value) = found.map(|live| (live.version, live.value)).unzip();
    Ok((version, grants_in(value.as_ref())?))
}

fn grants_in(stored: Option<&Bytes>) -> Result<Vec<Grant>, Error> {
    stored.map_or(Ok(Vec::new()), |stored| codec::decode(stored).map_err(Error::unavailable))
}

/// It also forgets the grants that have expired.
fn add(grants: &mut Vec<Grant>, new: &Grant) -> Result<(), Error> {
    grants.retain(|grant| grant.id != new.id && !grant.has_expired(new.created_ms));
    if grants.len() >= MOST_TOKENS {
        return Err(Error::invalid(format!("a cluster has at most {MOST_TOKENS} tokens")));
    }
    if new.name.len() > NAME_BYTES {
        return Err(Error::invalid(format!("a token's name has at most {NAME_BYTES} bytes")));
    }
    grants.push(new.clone());
    Ok(())
}
