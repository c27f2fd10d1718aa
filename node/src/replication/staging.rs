//! The receiving side of a transfer. A copy is staged in memory, apart from the node's records and
//! without a vote, until one commit installs it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_proto::{
    Error, Id, Prefix, Record, RecordKey, Shard,
    peer::{Digest, Mode, Purpose, Response, Transfer},
};
use parking_lot::Mutex;

use super::{
    compare::Listing,
    member::Member,
    rules::{
        Install, InstallPart, {self},
    },
};
use crate::{
    overlay::Overlay,
    seam::{Env, Failure},
    storage::Tally,
};

/// Background transfers are put off while this much may be staged. One is always let in.
const BACKGROUND_BYTES: u64 = 128 << 20;
/// No transfer stages more. A shard splits long before it is this large.
const TRANSFER_BYTES: usize = 1 << 30;
const MOST_TRANSFERS: usize = 1024;
/// A sender pauses only to fill the other new members, and to have the plan chosen.
const IDLE_LIFETIME: Duration = Duration::from_secs(60);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

struct Part {
    shard: Shard,
    /// What the node held when the transfer was opened.
    base: Listing,
    /// Of the base with the changes.
    tally: Tally,
}

#[derive(Default)]
struct Staged {
    parts: Vec<Part>,
    changes: BTreeMap<RecordKey, Option<Record>>,
    received_bytes: usize,
}

struct Entry {
    prefixes: Vec<Prefix>,
    reserved_bytes: u64,
    used_at: Duration,
    staged: Arc<Mutex<Staged>>,
}

/// The sender, and its number for the transfer.
type TransferId = (Id, u64);

pub(super) struct Staging {
    env: Env,
    overlay: Arc<Overlay>,
    member: Arc<Member>,
    transfers: Mutex<BTreeMap<TransferId, Entry>>,
}

impl Staging {
    pub fn new(env: Env, overlay: Arc<Overlay>, member: Arc<Member>) -> Self {
        Self { env, overlay, member, transfers: Mutex::default() }
    }

    pub async fn answer(&self, from: Id, number: u64, step: Transfer) -> Result<Response, Failure> {
        let id = (from, number);
        match step {
            Transfer::Open { shards, bytes, purpose } => {
                return self.open(id, shards, bytes, purpose).await.map(Response::Opened);
            }
            Transfer::Compare(prefix, compare) => {
                let base = self.staged(id)?.lock().part(prefix.start())?.base.clone();
                return base.answer(&self.env, compare).await;
            }
            Transfer::Stage(records) => {
                let staged = self.staged(id)?;
                self.env.blocking(move || staged.lock().stage(records)).await?;
            }
            Transfer::Install(digests) => {
                let staged = std::mem::take(&mut *self.staged(id)?.lock());
                let installed = async {
                    Ok::<_, Failure>(self.member.install(staged.finish(&digests)?).await?)
                };
                let installed = installed.await;
                self.transfers.lock().remove(&id);
                installed?;
            }
            Transfer::Abandon => drop(self.transfers.lock().remove(&id)),
        }
        Ok(Response::Done)
    }

    /// Drops the transfers whose senders have died or given up.
    pub async fn expire_transfers(&self) {
        loop {
            self.env.tick(EXPIRY_INTERVAL).await;
            let now = self.env.now();
            self.transfers.lock().retain(|&(sender, _), entry| {
                now < entry.used_at + IDLE_LIFETIME && !self.overlay.is_down(sender)
            });
        }
    }

    async fn open(
        &self,
        id: TransferId,
        mut shards: Vec<Shard>,
        bytes: u64,
        purpose: Purpose,
    ) -> Result<Vec<Prefix>, Failure> {
        // The sender may not have heard yet, and this node exits once it finds that no shard needs it.
        if purpose == Purpose::CopyAhead && self.overlay.mode(self.overlay.me.id) == Mode::Leaving {
            return Err(Failure::unavailable("it is leaving"));
        }
        if !is_one_step(&shards)
            || !shards.iter().all(|shard| shard.members.includes(self.overlay.me.id))
        {
            return Err(Error::invalid("those shards cannot be installed here in one step").into());
        }
        let snapshot = self.member.snapshot();
        shards.retain(|shard| rules::may_install(snapshot.mark(shard.id.prefix), shard.id));
        let prefixes: Vec<_> = shards.iter().map(|shard| shard.id.prefix).collect();
        if prefixes.is_empty() {
            return Ok(prefixes);
        }
        let staged = self.admit(id, &prefixes, bytes, purpose == Purpose::HandOver)?;
        let list = move || {
            for shard in shards {
                let base = Listing::of_prefix(snapshot.clone(), shard.id.prefix)?;
                staged.lock().parts.push(Part { shard, tally: Tally::clone(&base.tally), base });
            }
            Ok(prefixes)
        };
        self.env.blocking(list).await
    }

    fn admit(
        &self,
        id: TransferId,
        prefixes: &[Prefix],
        bytes: u64,
        urgent: bool,
    ) -> Result<Arc<Mutex<Staged>>, Failure> {
        let mut transfers = self.transfers.lock();
        let overlaps = |entry: &Entry| {
            entry.prefixes.iter().any(|other| prefixes.iter().any(|prefix| prefix.overlaps(*other)))
        };
        // A sender that starts again has given up its earlier try, and may have restarted since.
        transfers.retain(|&(sender, _), entry| urgent || sender != id.0 || !overlaps(entry));
        let reserved =
            transfers.values().fold(bytes, |sum, entry| sum.saturating_add(entry.reserved_bytes));
        let is_full = reserved > BACKGROUND_BYTES && !transfers.is_empty();
        if transfers.len() >= MOST_TRANSFERS || (!urgent && is_full) {
            return Err(Failure::unavailable("it is busy with other transfers"));
        }
        let staged = Arc::<Mutex<Staged>>::default();
        let (prefixes, used_at) = (prefixes.to_vec(), self.env.now());
        transfers
            .insert(id, Entry { prefixes, reserved_bytes: bytes, used_at, staged: staged.clone() });
        Ok(staged)
    }

    fn staged(&self, id: TransferId) -> Result<Arc<Mutex<Staged>>, Failure> {
        let mut transfers = self.transfers.lock();
        let entry = transfers
            .get_mut(&id)
            .ok_or_else(|| Failure::unavailable("the transfer has expired"))?;
        entry.used_at = self.env.now();
        Ok(entry.staged.clone())
    }
}

/// One shard, or the two halves of one.
fn is_one_step(shards: &[Shard]) -> bool {
    match shards {
        [_] => true,
        [low, high] => {
            low.id.prefix.parent().and_then(Prefix::children)
                == Some([low.id.prefix, high.id.prefix])
        }
        _ => false,
    }
}

impl Staged {
    fn part(&mut self, position: Id) -> Result<&mut Part, Failure> {
        let part = self.parts.iter_mut().find(|part| part.shard.id.prefix.contains(position));
        part.ok_or_else(|| Error::invalid("that lies outside the transfer").into())
    }

    fn stage(&mut self, records: Vec<(RecordKey, Option<Record>)>) -> Result<(), Failure> {
        for (key, record) in records {
            self.received_bytes +=
                key.bytes().len() + record.as_ref().map_or(0, |new| new.content.size());
            if self.received_bytes > TRANSFER_BYTES {
                return Err(Error::invalid("the transfer is too large").into());
            }
            let (position, staged) = (key.position(), self.changes.get(&key).cloned());
            let part = self.part(position)?;
            let old = match staged {
                Some(staged) => staged.as_ref().map(Record::stamp),
                None if part.base.tally.total().bytes == 0 => None,
                None => part.base.snapshot.stamp(&key)?,
            };
            part.tally.replace(position, &key, old, record.as_ref().map(Record::stamp));
            self.changes.insert(key, record);
        }
        Ok(())
    }

    /// The digests prove that what is staged is exactly the sender's snapshot.
    fn finish(self, digests: &[(Prefix, Digest)]) -> Result<Install, Failure> {
        let staged =
            self.parts.iter().map(|part| (part.shard.id.prefix, part.tally.total().digest));
        if !staged.eq(digests.iter().copied()) {
            return Err(Failure::unavailable("the staged copy differs from its source"));
        }
        let finish = |part: Part| InstallPart::new(part.shard, part.tally, &part.base.snapshot);
        Ok(Install { parts: self.parts.into_iter().map(finish).collect(), changes: self.changes })
    }
}
