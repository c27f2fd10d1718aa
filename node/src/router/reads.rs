//! Takes a read of one key to its keeper, or a stale one to any copy.

use std::{sync::Arc, time::Duration};

use kruh_messages::{
    Pointer, Refusal,
    replication::{Current, Read, ReadStale},
};
use kruh_proto::{Error, Live, Peer, RecordKey};

use super::{RETRY, Router, hot_keys::HotKeys};
use crate::{
    peers::{ClusterClock, Peers},
    platform::{Env, Failure},
    replication::{Acceptor, Replicas},
};

pub(crate) struct Reader {
    env: Env,
    peers: Arc<Peers>,
    clock: Arc<ClusterClock>,
    router: Arc<Router>,
    acceptor: Arc<Acceptor>,
    replicas: Arc<Replicas>,
    pub(in crate::router) hot_keys: HotKeys,
}

impl Reader {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        clock: Arc<ClusterClock>,
        router: Arc<Router>,
        acceptor: Arc<Acceptor>,
        replicas: Arc<Replicas>,
        hot_cache_bytes: usize,
    ) -> Self {
        Self {
            env,
            peers,
            clock,
            router,
            acceptor,
            replicas,
            hot_keys: HotKeys::new(hot_cache_bytes),
        }
    }

    /// The key's current record. Clients mostly come straight to the keeper, so that case is short.
    pub async fn read(&self, key: &RecordKey, deadline: Duration) -> Result<Option<Live>, Error> {
        if let Some(keeper) = self.replicas.keeper_at(key.position())
            && let Some(Ok(Current::Value(found))) =
                self.env.before(deadline, keeper.read(key, None)).await
        {
            return Ok(found);
        }
        Box::pin(self.ask_keeper(key, deadline)).await
    }

    /// This is UMS's `retrieve`: with a replica or a copy here, only the version travels unless it
    /// differs.
    async fn ask_keeper(&self, key: &RecordKey, deadline: Duration) -> Result<Option<Live>, Error> {
        let position = key.position();
        let mut backoff = RETRY;
        let mut is_replica_readable = true;
        let mut is_locked = false;
        let read = async {
            loop {
                let (keeper, epoch) = self.router.keeper(position, &mut backoff).await;
                let own = self.acceptor.snapshot();
                let began = self.env.now();
                let is_held = own.replica_at(position).is_some();
                let copy =
                    if is_held { None } else { self.hot_keys.get(key).map(|copy| copy.record) };
                let have = match &copy {
                    Some(copy) => Some(copy.version),
                    None if is_held && is_replica_readable && keeper.id != self.peers.me.id => {
                        self.acceptor.read_version(own.clone(), key).await.ok().flatten()
                    }
                    None => None,
                };

                let reply = self.peers.call(&keeper, Read { key: key.clone(), have }).await;
                is_locked = matches!(reply, Err(Failure::Refused(Refusal::Locked)));
                let current = match reply {
                    // The keeper has waited already.
                    _ if is_locked => continue,
                    Ok(Current::Unchanged) if copy.is_some() => copy,
                    Ok(Current::Unchanged) if have.is_some() => {
                        let Ok(live) = self.acceptor.read_live(own, key).await else {
                            is_replica_readable = false;
                            continue;
                        };
                        live
                    }
                    Ok(Current::Value(current)) => current,
                    Err(failure @ Failure::Refused(Refusal::Failed(_))) => {
                        return Err(failure.at(&keeper));
                    }
                    other => {
                        self.router.redirect(position, epoch, other.err(), &mut backoff).await;
                        continue;
                    }
                };
                if !is_held {
                    self.hot_keys.note(key, &current, began);
                }
                return Ok(current);
            }
        };
        let found = self.env.before(deadline, read).await;
        match found {
            Some(found) => found,
            None if is_locked => Err(Error::unavailable(Refusal::Locked)),
            None => Err(self.router.unavailable(position)),
        }
    }

    /// The key as this node's replica has it, or else a recent copy, or else any replica.
    pub async fn read_stale(
        &self,
        key: &RecordKey,
        deadline: Duration,
    ) -> Result<Option<Live>, Error> {
        let position = key.position();
        let mut backoff = RETRY;

        let read = async {
            loop {
                if let Ok(Some(found)) = self.acceptor.read_own(key).await {
                    return found;
                }
                let began = self.env.now();
                if let Some(copy) = self.hot_keys.get(key).filter(|copy| copy.is_fresh(began)) {
                    return Some(copy.record);
                }
                let pointer = self.router.directory.find(position);
                for holder in pointer.iter().flat_map(|pointer| keeper_last(pointer, &self.env)) {
                    if let Ok(found) = self.peers.call(holder, ReadStale(key.clone())).await {
                        self.hot_keys.note(key, &found, began);
                        return found;
                    }
                }
                self.router
                    .directory
                    .refresh(position, pointer.as_ref().map(Pointer::epoch), &mut backoff)
                    .await;
            }
        };
        let Some(found) = self.env.before(deadline, read).await else {
            return Err(self.router.unavailable(position));
        };
        // Without a keeper, nobody would delete a key that has expired.
        let is_overdue = |at_ms| match self.clock.time() {
            Some(time) => at_ms <= time.earliest_ms,
            None => at_ms <= self.env.unix_ms(),
        };
        Ok(found.filter(|live| !live.expires_ms.is_some_and(is_overdue)))
    }

    /// The pointer of the keeper that serves `key` now.
    pub async fn locate(&self, key: &RecordKey, deadline: Duration) -> Result<Pointer, Error> {
        let position = key.position();
        let mut backoff = RETRY;
        let locate = async {
            loop {
                self.read(key, deadline).await?;
                // The read proves only the keeper, which may have stayed while the members changed.
                let (keeper, _) = self.router.keeper(position, &mut backoff).await;
                if keeper.id == self.peers.me.id
                    || self.router.directory.ask(&[keeper], position).await
                {
                    return Ok::<_, Error>(self.router.directory.find(position));
                }
                backoff.pause(&self.env).await;
            }
        };
        match self.env.before(deadline, locate).await {
            Some(Ok(Some(pointer))) => Ok(pointer),
            Some(Err(error)) => Err(error),
            Some(Ok(None)) | None => Err(self.router.unavailable(position)),
        }
    }
}

/// The members, starting at a random one. The keeper comes last, since it is the busiest.
fn keeper_last<'a>(pointer: &'a Pointer, env: &Env) -> Vec<&'a Peer> {
    let keeper = pointer.keeper();
    let mut members: Vec<_> =
        pointer.shard.members.iter().filter(|member| Some(*member) != keeper).collect();
    env.rotate(&mut members);
    members.into_iter().chain(keeper).collect()
}
