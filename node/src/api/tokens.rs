//! Tokens. One record lists their grants, and a node that has read it holds a short lease on it.
//!
//! A revocation waits out every lease. So once it has returned no node takes the token, not even
//! one that is cut off: a node that cannot read the record takes no token at all.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_proto::{
    Error,
    access::{Grant, TokenId, TokenOperation},
    client::Answer,
    link::Secret,
};
use kruh_types::text::{format_time, time_at};
use parking_lot::Mutex;

use super::grants::{GrantList, grants_key};
use crate::{
    peers::ClusterClock, platform::Env, replication::Replicas, router::Routers, sync::Signal,
};

/// How long a node trusts the grants that it has read.
const LEASE: Duration = Duration::from_millis(500);
/// This wait outlasts a lease even on a clock that runs at half the speed.
const REVOCATION_WAIT: Duration = LEASE.saturating_mul(2);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Cache {
    grants: BTreeMap<TokenId, Arc<Grant>>,
    /// When the last read that succeeded began.
    as_of: Option<Moment>,
    is_reading: bool,
}

/// A moment by both clocks, since the monotonic one stands still while the machine is suspended.
#[derive(Clone, Copy)]
struct Moment {
    now: Duration,
    unix_ms: u64,
}

impl Moment {
    fn is_within_lease_of(self, read: Self) -> bool {
        self.now < read.now + LEASE
            && self.unix_ms.abs_diff(read.unix_ms) < LEASE.as_millis() as u64
    }
}

pub(crate) struct Tokens {
    env: Env,
    clock: Arc<ClusterClock>,
    routers: Routers,
    secret: Option<Secret>,
    cache: Mutex<Cache>,
    changed: Signal,
}

impl Tokens {
    pub fn new(
        env: Env,
        clock: Arc<ClusterClock>,
        routers: Routers,
        secret: Option<Secret>,
    ) -> Self {
        Self { env, clock, routers, secret, cache: Mutex::default(), changed: Signal::default() }
    }

    /// The grant of a token whose key has been proved.
    pub async fn grant_of(
        self: &Arc<Self>,
        id: TokenId,
        deadline: Duration,
    ) -> Result<Arc<Grant>, Error> {
        let asked = self.moment();
        let mut outcome = None;
        let decided = self.changed.until(|| {
            outcome = self.judge_token(id, asked);
            outcome.is_some()
        });
        self.env.before(deadline, decided).await;
        let Some(outcome) = outcome else {
            let cause = self.routers.router.unavailable(grants_key().position());
            return Err(Error::unavailable(format!("the token cannot be checked: {cause}")));
        };
        let grant = outcome?;
        if let Some(at_ms) = grant.expires_ms
            && at_ms <= self.clock.time_before(deadline).await?.latest_ms
        {
            let at = format_time(time_at(at_ms));
            return Err(Error::denied(format!("token {id} expired at {at}")));
        }
        Ok(grant)
    }

    /// The token's grant, which may have expired. If the cache does not settle that, this returns `None` and makes
    /// sure that the record is being read.
    fn judge_token(
        self: &Arc<Self>,
        id: TokenId,
        asked: Moment,
    ) -> Option<Result<Arc<Grant>, Error>> {
        let mut cache = self.cache.lock();
        let is_read_since = cache.as_of.is_some_and(|read| read.now >= asked.now);
        let is_leased = cache.as_of.is_some_and(|read| asked.is_within_lease_of(read));
        match cache.grants.get(&id) {
            Some(grant) if is_leased || is_read_since => {
                return Some(Ok(grant.clone()));
            }
            // The token may have been created a moment ago, so an earlier read proves nothing.
            None if is_read_since => {
                return Some(Err(Error::denied(format!("token {id} is revoked, or has expired"))));
            }
            _ => {}
        }
        if !cache.is_reading {
            cache.is_reading = true;
            self.env.spawn(self.clone().renew_lease());
        }
        None
    }

    /// Reads the record into the cache, and retries until that succeeds.
    async fn renew_lease(self: Arc<Self>) {
        loop {
            let began = self.moment();
            if let Ok(list) = self.read_grants(self.env.after(READ_TIMEOUT)).await {
                let grants =
                    list.grants.into_iter().map(|grant| (grant.id, grant.into())).collect();
                *self.cache.lock() = Cache { grants, as_of: Some(began), is_reading: false };
                self.changed.notify();
                return;
            }
            self.env.scheduler.sleep_until(began.now + RETRY_PAUSE).await;
        }
    }

    pub async fn run(
        &self,
        operation: TokenOperation,
        deadline: Duration,
    ) -> Result<Answer, Error> {
        let secret = self.secret()?;
        match operation {
            TokenOperation::List => {
                let mut list = self.read_grants(deadline).await?;
                list.remove_expired(self.clock.time_before(deadline).await?.earliest_ms);
                Ok(Answer::Grants(list.grants))
            }
            TokenOperation::Create { role, scope, name, ttl_ms } => {
                let time = self.clock.time_before(deadline).await?;
                if ttl_ms.is_some() && time.is_in_doubt() {
                    return Err(Error::unavailable(
                        "the nodes' clocks disagree, so the token might outlive its time; \
                         `kruh status` names the clocks",
                    ));
                }
                let id = TokenId(self.env.random());
                let created_ms = time.latest_ms;
                let expires_ms = ttl_ms.map(|ttl_ms| created_ms.saturating_add(ttl_ms));
                let grant = Grant { id, role, scope, name, created_ms, expires_ms };
                let add = |list: &mut GrantList| {
                    list.remove_expired(time.earliest_ms);
                    list.add(&grant)
                };
                self.change_grants(deadline, add).await?;
                Ok(Answer::Token(secret.token(id).reveal(), grant))
            }
            TokenOperation::Revoke(id) => {
                // The change may be retried, and an earlier attempt may have removed the token.
                let mut was_listed = false;
                let remove = |list: &mut GrantList| {
                    was_listed |= list.remove(id);
                    if was_listed {
                        Ok(())
                    } else {
                        Err(Error::invalid(format!("there is no token {id}")))
                    }
                };
                self.change_grants(deadline, remove).await?;
                self.env.sleep(REVOCATION_WAIT).await;
                Ok(Answer::Done)
            }
        }
    }

    /// Stamps the grants of data format 1 with the present secret's fingerprint, so that a new secret
    /// also ends them in the list. Any node that holds such a record does this, in one write.
    pub async fn upgrade_grants(self: Arc<Self>, replicas: Arc<Replicas>) {
        let Ok(secret) = self.secret() else { return };
        let live = replicas.read_stale(&grants_key()).await.ok().flatten();
        let stored = live.as_ref().map(|live| &live.value);
        if !GrantList::decode(stored, secret).is_ok_and(|list| list.lacks_fingerprints) {
            return;
        }
        while self.change_grants(self.env.after(READ_TIMEOUT), |_| Ok(())).await.is_err() {
            self.env.sleep(RETRY_PAUSE).await;
        }
    }

    async fn read_grants(&self, deadline: Duration) -> Result<GrantList, Error> {
        let found = self.routers.reader.read(&grants_key(), deadline).await?;
        GrantList::decode(found.as_ref().map(|live| &live.value), self.secret()?)
    }

    async fn change_grants(
        &self,
        deadline: Duration,
        mut change: impl FnMut(&mut GrantList) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let secret = self.secret()?;
        let next = |stored: Option<&Bytes>| {
            let mut list = GrantList::decode(stored, secret)?;
            change(&mut list)?;
            Ok((Some(list.encode(secret)), ()))
        };
        self.routers.writer.update(grants_key(), deadline, next).await
    }

    fn secret(&self) -> Result<&Secret, Error> {
        self.secret.as_ref().ok_or_else(|| {
            Error::invalid("this cluster lets anyone in; tokens need nodes with --secret-file")
        })
    }

    fn moment(&self) -> Moment {
        Moment { now: self.env.now(), unix_ms: self.env.unix_ms() }
    }
}
