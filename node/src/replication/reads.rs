//! Takes a read of one key to its keeper, or a stale one to any copy.

use std::time::Duration;

use kruh_proto::{
    Error, Peer, Pointer, RecordKey,
    peer::{Refusal, ReplicationRequest, Response},
};

use super::{
    Replication,
    gateway::{Gateway, RETRY, at},
    keeper::Read,
    member::Found,
    request,
};
use crate::seam::{Env, Failure, answer};

impl Replication {
    /// The key's current record. Clients mostly come straight to the keeper, so that case is short.
    pub async fn read(&self, key: &RecordKey, deadline: Duration) -> Result<Found, Error> {
        if let Some(keeper) = self.keeper_at(key.position())
            && let Some(Ok(Read::Value(found))) =
                self.env.before(deadline, keeper.read(key, None)).await
        {
            return Ok(found);
        }
        Box::pin(self.gateway.read(key, deadline)).await
    }
}

impl Gateway {
    /// UMS's `retrieve`: with a replica or a copy here, only the version travels unless it differs.
    pub async fn read(&self, key: &RecordKey, deadline: Duration) -> Result<Found, Error> {
        let (position, mut backoff) = (key.position(), RETRY);
        let read = async {
            loop {
                let (keeper, epoch) = self.keeper(position, &mut backoff).await;
                let (own, began) = (self.member.snapshot(), self.env.now());
                let is_held = own.replica_at(position).is_some();
                let copy = self.copies.get(key).filter(|_| !is_held).map(|copy| copy.record);
                let have = match &copy {
                    Some(copy) => Some(copy.version),
                    None if is_held && keeper.id != self.overlay.me.id => {
                        self.member.read_version(own.clone(), key).await.map_err(Failure::from)?
                    }
                    None => None,
                };
                let request = request(ReplicationRequest::Read { key: key.clone(), have });
                let current = match self.overlay.call(&keeper, &request).await {
                    Ok(Response::Unchanged) if copy.is_some() => copy,
                    Ok(Response::Unchanged) if have.is_some() => {
                        self.member.read_live(own, key).await.map_err(Failure::from)?
                    }
                    Ok(Response::Value(current)) => current,
                    Err(Failure::Refused(Refusal::Failed(error))) => {
                        return Err(at(&keeper, &error));
                    }
                    other => {
                        self.redirect(position, epoch, other.err(), &mut backoff).await;
                        continue;
                    }
                };
                if !is_held {
                    self.copies.note(key, &current, began);
                }
                return Ok(current);
            }
        };
        self.env.before(deadline, read).await.unwrap_or_else(|| Err(self.unavailable(position)))
    }

    /// The key as this node's replica has it, or else a recent copy, or else any replica.
    pub async fn read_stale(&self, key: &RecordKey, deadline: Duration) -> Result<Found, Error> {
        let (position, mut backoff) = (key.position(), RETRY);
        let request = request(ReplicationRequest::ReadStale(key.clone()));
        let read = async {
            loop {
                if let Ok(Some(found)) = self.member.read_own(key).await {
                    return found;
                }
                let began = self.env.now();
                if let Some(copy) = self.copies.get(key).filter(|copy| copy.is_fresh(began)) {
                    return Some(copy.record);
                }
                let pointer = self.directory.find(position);
                for holder in pointer.iter().flat_map(|pointer| keeper_last(pointer, &self.env)) {
                    if let Ok(found) = answer!(self.overlay.call(holder, &request).await, Value) {
                        self.copies.note(key, &found, began);
                        return found;
                    }
                }
                self.directory
                    .refresh(position, pointer.as_ref().map(Pointer::epoch), &mut backoff)
                    .await;
            }
        };
        let found =
            self.env.before(deadline, read).await.ok_or_else(|| self.unavailable(position))?;
        // Without a keeper, nobody would delete it.
        let is_overdue = |at_ms| match self.overlay.cluster_time() {
            Some(time) => at_ms <= time.earliest_ms,
            None => at_ms <= self.env.unix_ms(),
        };
        Ok(found.filter(|live| !live.expires_ms.is_some_and(is_overdue)))
    }
}

/// The members from a random one on. The keeper has enough to do.
fn keeper_last<'a>(pointer: &'a Pointer, env: &Env) -> Vec<&'a Peer> {
    let keeper = pointer.keeper();
    let mut members: Vec<_> =
        pointer.shard.members.iter().filter(|it| Some(*it) != keeper).collect();
    env.rotate(&mut members);
    members.into_iter().chain(keeper).collect()
}
