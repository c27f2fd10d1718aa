//! Tokens. One record lists their grants, and each node looks at it at most once a second.
//!
//! While that record has no majority, a node goes by the newest copy that it can find. Otherwise
//! one lost shard would lock every token out of all the others.

use std::time::Duration;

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

const MOST_TOKENS: usize = 1024;
const NAME_BYTES: usize = 100;
/// How long a node goes by what it has read. A revocation waits this out.
const TRUSTED: Duration = Duration::from_secs(1);
/// For the record's keeper, and again for any copy.
const READ_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Grants {
    known: Mutex<Known>,
    /// Requests that wait for the record share one read.
    reading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    version: Option<Version>,
    grants: Vec<Grant>,
    /// When the last try to read it began.
    tried_at: Option<Duration>,
    /// When the last read from its keeper began.
    current_at: Option<Duration>,
}

impl Api {
    /// The role of a token whose key has been proved.
    pub async fn role_of(&self, id: TokenId, deadline: Duration) -> Result<Role, Error> {
        let asked_at = self.env.now();
        let look = || {
            let known = self.grants.known.lock();
            match known.grants.iter().find(|grant| grant.id == id) {
                Some(grant) if known.tried_at.is_some_and(|at| asked_at < at + TRUSTED) => {
                    Some(self.unless_expired(grant))
                }
                // It may have been created a moment ago, so an earlier read proves nothing.
                None if known.current_at >= Some(asked_at) => {
                    Some(Err(Error::denied(format!("token {id} is revoked, or has expired"))))
                }
                _ => None,
            }
        };
        if let Some(outcome) = look() {
            return outcome;
        }
        let refresh = async {
            loop {
                let _turn = self.grants.reading.lock().await;
                match look() {
                    Some(outcome) => return outcome,
                    None => self.refresh_grants().await,
                }
            }
        };
        Box::pin(self.env.before(deadline, refresh)).await.unwrap_or_else(|| {
            let cause = self.replication.gateway.unavailable(RecordKey::grants().position());
            Err(Error::unavailable(format!("the token cannot be checked: {cause}")))
        })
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

    async fn refresh_grants(&self) {
        let (gateway, key, began) =
            (&self.replication.gateway, RecordKey::grants(), self.env.now());
        let current = gateway.read(&key, self.env.after(READ_PATIENCE)).await.and_then(decode);
        let (found, is_current) = match current {
            Ok(found) => (Ok(found), true),
            Err(_) => {
                // Also when the failure came at once, so that callers do not spin.
                self.env.scheduler.sleep_until(began + READ_PATIENCE).await;
                let stale = gateway.read_stale(&key, self.env.after(READ_PATIENCE));
                (stale.await.and_then(decode), false)
            }
        };
        let known = &mut *self.grants.known.lock();
        if let Some(found) = found.ok().filter(|found| is_current || found.0 > known.version) {
            (known.version, known.grants) = found;
        }
        known.tried_at = Some(began);
        known.current_at = is_current.then_some(began).or(known.current_at);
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
