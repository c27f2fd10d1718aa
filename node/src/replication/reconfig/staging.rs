//! The receiving side of a transfer. A copy is staged in memory, apart from the node's records and
//! without a vote, until one commit installs it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_messages::{
    Digest, Record, Refusal, Shard,
    overlay::Mode,
    replication::{OpenTransfer, Purpose, Stage, TransferId},
};
use kruh_proto::{Error, Id, Prefix, RecordKey};
use parking_lot::Mutex;

use crate::{
    peers::Peers,
    platform::{Env, Failure, Room},
    replication::{
        acceptor::{
            Acceptor, rules,
            rules::{Install, InstallPart},
        },
        repair::Listing,
    },
    storage::Digests,
};

/// Background transfers are put off while this much may be staged. A transfer that is alone is
/// always admitted.
const BACKGROUND_BYTES: u64 = 128 << 20;
/// No transfer stages more. A shard splits long before it is this large.
const TRANSFER_BYTES: usize = 1 << 30;
const MAX_TRANSFERS: usize = 1024;
/// A sender pauses only to fill the other new members, and to have the plan chosen.
const IDLE_LIFETIME: Duration = Duration::from_secs(60);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

struct Part {
    shard: Shard,
    /// What the node held when the transfer was opened.
    base: Listing,
    /// The digests of the base with the changes.
    digests: Digests,
}

#[derive(Default)]
struct Staged {
    parts: Vec<Part>,
    changes: BTreeMap<RecordKey, Option<Record>>,
    received_bytes: usize,
}

struct IncomingTransfer {
    prefixes: Vec<Prefix>,
    reserved_bytes: u64,
    used_at: Duration,
    staged: Arc<Mutex<Staged>>,
}

pub(crate) struct Staging {
    env: Env,
    peers: Arc<Peers>,
    acceptor: Arc<Acceptor>,
    /// The open transfers, by their senders.
    transfers: Mutex<BTreeMap<(Id, TransferId), IncomingTransfer>>,
}

impl Staging {
    pub fn new(env: Env, peers: Arc<Peers>, acceptor: Arc<Acceptor>) -> Self {
        Self { env, peers, acceptor, transfers: Mutex::default() }
    }

    /// What this node held of `prefix` when the transfer was opened.
    pub fn base(
        &self,
        sender: Id,
        transfer: TransferId,
        prefix: Prefix,
    ) -> Result<Listing, Failure> {
        Ok(self.staged(sender, transfer)?.lock().part(prefix.start())?.base.clone())
    }

    pub async fn stage(
        &self,
        sender: Id,
        Stage { transfer, records }: Stage,
    ) -> Result<(), Failure> {
        let staged = self.staged(sender, transfer)?;
        self.env.blocking(move || staged.lock().stage(records)).await
    }

    pub async fn install(
        &self,
        sender: Id,
        transfer: TransferId,
        digests: &[(Prefix, Digest)],
    ) -> Result<(), Failure> {
        let staged = std::mem::take(&mut *self.staged(sender, transfer)?.lock());
        let installed = match staged.finish(digests) {
            Ok(install) => self.acceptor.install(install).await.map_err(Failure::from),
            Err(failure) => Err(failure),
        };
        self.forget(sender, transfer);
        installed
    }

    pub fn forget(&self, sender: Id, transfer: TransferId) {
        self.transfers.lock().remove(&(sender, transfer));
    }

    /// Drops the transfers whose senders have died or given up.
    pub async fn expire_transfers(&self) {
        loop {
            self.env.tick(EXPIRY_INTERVAL).await;
            let now = self.env.now();
            self.transfers.lock().retain(|&(sender, _), entry| {
                now < entry.used_at + IDLE_LIFETIME && !self.peers.is_down(sender)
            });
        }
    }

    pub async fn open(&self, sender: Id, open: OpenTransfer) -> Result<Vec<Prefix>, Failure> {
        let OpenTransfer { transfer, mut shards, bytes, purpose } = open;
        // A node that is leaving exits once no shard needs it, so it must not join one. The sender
        // may not have heard of the leave yet.
        if purpose == Purpose::CopyAhead && self.peers.mode(self.peers.me.id) == Mode::Leaving {
            return Err(Failure::unavailable("it is leaving"));
        }
        if purpose == Purpose::CopyAhead && self.env.disk.room(0) < Room::Enough {
            return Err(Refusal::NoRoom.into());
        }
        if !is_one_step(&shards)
            || !shards.iter().all(|shard| shard.members.includes(self.peers.me.id))
        {
            return Err(Error::invalid("those shards cannot be installed here in one step").into());
        }
        let snapshot = self.acceptor.snapshot();
        shards.retain(|shard| rules::may_install(snapshot.mark(shard.id.prefix), shard.id));
        let prefixes: Vec<_> = shards.iter().map(|shard| shard.id.prefix).collect();
        if prefixes.is_empty() {
            return Ok(prefixes);
        }
        let staged =
            self.admit(sender, transfer, &prefixes, bytes, purpose == Purpose::HandOver)?;
        let list = move || {
            for shard in shards {
                let base = Listing::of_prefix(snapshot.clone(), shard.id.prefix)?;
                let digests = Digests::clone(&base.digests);
                staged.lock().parts.push(Part { shard, base, digests });
            }
            Ok(prefixes)
        };
        self.env.blocking(list).await
    }

    fn admit(
        &self,
        sender: Id,
        transfer: TransferId,
        prefixes: &[Prefix],
        bytes: u64,
        is_urgent: bool,
    ) -> Result<Arc<Mutex<Staged>>, Failure> {
        let mut transfers = self.transfers.lock();
        let overlaps = |entry: &IncomingTransfer| {
            entry.prefixes.iter().any(|other| prefixes.iter().any(|prefix| prefix.overlaps(*other)))
        };
        // A sender that starts again has given up its earlier try, and may have restarted since.
        if !is_urgent {
            transfers.retain(|&(other, _), entry| other != sender || !overlaps(entry));
        }
        let reserved =
            transfers.values().fold(bytes, |sum, entry| sum.saturating_add(entry.reserved_bytes));
        let is_full = reserved > BACKGROUND_BYTES && !transfers.is_empty();
        if transfers.len() >= MAX_TRANSFERS || (!is_urgent && is_full) {
            return Err(Refusal::Busy.into());
        }
        let staged = Arc::<Mutex<Staged>>::default();
        let prefixes = prefixes.to_vec();
        let used_at = self.env.now();
        transfers.insert(
            (sender, transfer),
            IncomingTransfer { prefixes, reserved_bytes: bytes, used_at, staged: staged.clone() },
        );
        Ok(staged)
    }

    fn staged(&self, sender: Id, transfer: TransferId) -> Result<Arc<Mutex<Staged>>, Failure> {
        let mut transfers = self.transfers.lock();
        let entry = transfers
            .get_mut(&(sender, transfer))
            .ok_or_else(|| Failure::unavailable("the transfer has expired"))?;
        entry.used_at = self.env.now();
        Ok(entry.staged.clone())
    }
}

/// Whether these are one shard, or the two halves of one.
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
            let position = key.position();
            let staged = self.changes.get(&key).cloned();
            let part = self.part(position)?;
            let old = match staged {
                Some(staged) => staged.as_ref().map(Record::stamp),
                None if part.base.digests.total().bytes == 0 => None,
                None => part.base.snapshot.stamp(&key)?,
            };
            part.digests.replace(position, &key, old, record.as_ref().map(Record::stamp));
            self.changes.insert(key, record);
        }
        Ok(())
    }

    /// The digests prove that what is staged is exactly the sender's snapshot.
    fn finish(self, digests: &[(Prefix, Digest)]) -> Result<Install, Failure> {
        let staged =
            self.parts.iter().map(|part| (part.shard.id.prefix, part.digests.total().digest));
        if !staged.eq(digests.iter().copied()) {
            return Err(Failure::unavailable("the staged copy differs from its source"));
        }
        let finish = |part: Part| InstallPart::new(part.shard, part.digests, &part.base.snapshot);
        Ok(Install { parts: self.parts.into_iter().map(finish).collect(), changes: self.changes })
    }
}
