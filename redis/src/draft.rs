//! The keys that some commands have read, and what they have made of them.
//!
//! A draft takes effect as one transaction, on the condition that every key that it has read is unchanged. One that has read
//! a single snapshot and written nothing needs no commit.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use kruh_proto::{
    Condition, Content, Error, ErrorKind, Expiry, Key, Live, TableName, Version,
    client::{Answer, Operation, Turn},
    limits,
    link::Share,
    txn::{Action, Step, Transaction},
};
use tokio::time::Instant;

use crate::{
    Backend, Server, blind_writes::Fate, entry::Entry, hash::Hash, keyspace, misfit, reply::Fault,
};

/// The most that a draft may have read, and also the most that it may hold for writing.
pub(crate) const MAX_BYTES: usize = 4 * limits::TXN_BYTES;

pub(crate) type Name = (TableName, Key);

/// A client's way to the node, until a deadline.
#[derive(Clone)]
pub(crate) struct Access {
    pub server: Arc<Server>,
    pub backend: Arc<dyn Backend>,
    pub deadline: Instant,
    /// The most that one draft may read, and the most that its replies may hold.
    pub max_bytes: usize,
}

/// What must be read before some commands can run.
#[derive(Default)]
pub(crate) struct Needs {
    /// Each key with whether its value is needed, or only its version and expiry.
    pub keys: BTreeMap<Name, bool>,
    /// All keys that start with one of these are needed.
    pub prefixes: BTreeSet<Name>,
}

pub(crate) struct Draft {
    pub access: Access,
    read: BTreeMap<Name, Read>,
    prefixes: BTreeSet<Name>,
    written: Written,
    /// How many moments the reads are from.
    loads: usize,
    read_bytes: usize,
    shares: Vec<Share>,
    turn: Option<Turn>,
    now_ms: Option<u64>,
}

struct Read {
    found: Option<(Version, Entry)>,
    has_value: bool,
}

/// The writes so far, each with its footprint. `None` is a delete.
#[derive(Clone, Default)]
pub(crate) struct Written {
    entries: BTreeMap<Name, (Option<Entry>, usize)>,
    bytes: usize,
}

/// Why a draft has not taken effect, or may not have.
pub(crate) enum Miss {
    /// This key has changed since it was read.
    Conflict(Option<Name>),
    Failed(Error),
}

impl Access {
    pub fn new(server: Arc<Server>, backend: Arc<dyn Backend>) -> Self {
        let deadline = Instant::now() + server.timeout;
        Self { server, backend, deadline, max_bytes: MAX_BYTES }
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// No commit is begun with less time, since one that runs out of time has an unknown outcome.
    pub fn least_commit_time(&self) -> Duration {
        self.server.timeout / 10
    }

    pub async fn ask(&self, operation: Operation) -> Result<Answer, Error> {
        self.backend.ask(operation, self.time_left()).await
    }

    /// Sends an operation whose loss does no harm, without waiting.
    pub fn tell(&self, operation: Operation) {
        let (backend, timeout) = (self.backend.clone(), self.server.timeout);
        tokio::spawn(async move { backend.ask(operation, timeout).await });
    }

    pub fn check_reply_bytes(&self, bytes: usize) -> Result<(), Error> {
        if bytes > self.max_bytes {
            return Err(too_large(format!("answers with at most {} MiB", self.max_bytes >> 20)));
        }
        Ok(())
    }

    pub fn take_share(&self, bytes: usize) -> Result<Share, Error> {
        let share = self.backend.budget().take_alone(bytes);
        share.ok_or_else(|| Error::unavailable("this node is overloaded"))
    }
}

impl Needs {
    pub fn add(&mut self, name: Name, needs_value: bool) {
        *self.keys.entry(name).or_default() |= needs_value;
    }
}

impl Draft {
    pub fn new(access: Access) -> Self {
        Self {
            access,
            read: BTreeMap::new(),
            prefixes: BTreeSet::new(),
            written: Written::default(),
            loads: 0,
            read_bytes: 0,
            shares: Vec::new(),
            turn: None,
            now_ms: None,
        }
    }

    /// Waits until the drafts that have asked for `name` earlier are done with it, and reads it.
    pub async fn take_turn(&mut self, name: &Name, is_only_read: bool) -> Result<(), Error> {
        let (table, key) = name.clone();
        let turn = Turn { table, key, ticket: rand::random() };
        let Answer::Value(found) = self.access.ask(Operation::GetInTurn(turn.clone())).await?
        else {
            return Err(misfit());
        };
        self.turn = Some(turn);
        // With other keys, this one is read again in their snapshot.
        if is_only_read { self.note_load([(name.clone(), true, found)]) } else { Ok(()) }
    }

    /// Reads what is needed and has not been read yet.
    pub async fn load(&mut self, needs: &Needs) -> Result<(), Error> {
        for prefix in &needs.prefixes {
            if !self.is_listed(prefix) {
                self.load_prefix(prefix).await?;
                self.prefixes.insert(prefix.clone());
            }
        }
        let mut keys = Vec::new();
        for (name, &needs_value) in &needs.keys {
            if !self.knows(name, needs_value) {
                keys.push((name.0.clone(), name.1.clone(), needs_value));
            }
        }
        let operation = match &keys[..] {
            [] => return Ok(()),
            [(table, key, true)] => {
                Operation::Get { table: table.clone(), key: key.clone(), stale: false }
            }
            _ => Operation::ReadKeys(keys.clone()),
        };
        let records = match self.access.ask(operation).await? {
            Answer::Value(found) => vec![found],
            Answer::Records(records) if records.len() == keys.len() => records,
            _ => return Err(misfit()),
        };
        let found = keys.into_iter().zip(records);
        self.note_load(found.map(|((table, key, has_value), live)| ((table, key), has_value, live)))
    }

    pub fn has_loaded(&self, needs: &Needs) -> bool {
        needs.prefixes.iter().all(|prefix| self.is_listed(prefix))
            && needs.keys.iter().all(|(name, &needs_value)| self.knows(name, needs_value))
    }

    fn knows(&self, name: &Name, needs_value: bool) -> bool {
        let is_read = self.read.get(name).is_some_and(|read| read.has_value || !needs_value);
        is_read || self.written.entries.contains_key(name) || self.is_listed(name)
    }

    /// Whether all keys under a prefix of `name` have been read. If it was not among them, it was read as absent.
    fn is_listed(&self, name: &Name) -> bool {
        self.prefixes.iter().any(|prefix| is_under(name, prefix))
    }

    fn has_read(&self, name: &Name) -> bool {
        self.read.contains_key(name) || self.is_listed(name)
    }

    async fn load_prefix(&mut self, (table, prefix): &Name) -> Result<(), Error> {
        let mut pages = keyspace::Pages::new(self.access.clone(), table, prefix.bytes().clone());
        while let Some(rows) = pages.next().await? {
            let mut found = Vec::new();
            for row in rows {
                let live =
                    Live { version: row.version, value: row.value, expires_ms: row.expires_ms };
                found.push(((table.clone(), row.place.key.try_into()?), true, Some(live)));
            }
            self.note_load(found)?;
        }
        Ok(())
    }

    fn note_load(
        &mut self,
        records: impl IntoIterator<Item = (Name, bool, Option<Live>)>,
    ) -> Result<(), Error> {
        let mut bytes = 0;
        for (name, has_value, live) in records {
            bytes += live.as_ref().map_or(0, |live| live.value.len());
            let mut found = live.map(|live| (live.version, Entry::stored(&live)));
            // Commands may have seen an earlier read. If this one differs, the commit must fail.
            if self.has_read(&name) && self.version(&name) != found.as_ref().map(|found| found.0) {
                found = Some((Version::ZERO, Entry::string(Bytes::new(), None)));
            }
            self.read.insert(name, Read { found, has_value });
        }
        self.loads += 1;
        self.read_bytes += bytes;
        self.check_size()?;
        self.shares.push(self.access.take_share(bytes)?);
        Ok(())
    }

    /// Fails once the draft holds far more than it could commit.
    pub fn check_size(&self) -> Result<(), Error> {
        if self.read.len().max(self.written.entries.len()) > limits::TXN_STEPS {
            return Err(too_large(format!("has at most {} keys", limits::TXN_STEPS)));
        }
        if self.prefixes.len() > limits::TXN_PREFIXES {
            return Err(too_large(format!(
                "has at most {} patterns of KEYS",
                limits::TXN_PREFIXES
            )));
        }
        if self.read_bytes > self.access.max_bytes || self.written.bytes > MAX_BYTES {
            return Err(too_large(format!("holds at most {} MiB of values", MAX_BYTES >> 20)));
        }
        Ok(())
    }

    pub fn read_bytes(&self) -> usize {
        self.read_bytes
    }

    /// The version that a key had when it was read.
    pub fn version(&self, name: &Name) -> Option<Version> {
        self.read.get(name)?.found.as_ref().map(|(version, _)| *version)
    }

    /// As in Redis, time stands still for the commands of one transaction.
    pub fn now_ms(&mut self) -> u64 {
        *self.now_ms.get_or_insert_with(|| self.access.backend.unix_ms())
    }

    /// The key as the commands so far have left it. It must have been loaded or written.
    pub fn get(&self, name: &Name) -> Option<&Entry> {
        match self.written.entries.get(name) {
            Some((written, _)) => written.as_ref(),
            None => self.read.get(name)?.found.as_ref().map(|(_, entry)| entry),
        }
    }

    pub fn bytes(&self, name: &Name) -> Option<Bytes> {
        self.get(name).map(|entry| entry.bytes().clone())
    }

    pub fn editable_string(&self, name: &Name) -> Result<Option<&Bytes>, Fault> {
        self.get(name).map(Entry::editable_string).transpose()
    }

    pub fn hash(&self, name: &Name) -> Result<Option<&Hash>, Fault> {
        self.get(name).map(Entry::hash).transpose()
    }

    /// The keys that start with a prefix that has been loaded.
    pub fn keys_under<'a>(&'a self, prefix: &'a Name) -> impl Iterator<Item = &'a Key> {
        let is_wanted = |name: &&Name| is_under(name, prefix);
        let read = self.read.range(prefix..).map(|(name, _)| name).take_while(is_wanted);
        let written =
            self.written.entries.range(prefix..).map(|(name, _)| name).take_while(is_wanted);
        let names = BTreeSet::from_iter(read.chain(written));
        names.into_iter().filter(|name| self.get(name).is_some()).map(|(_, key)| key)
    }

    pub fn set(&mut self, name: Name, entry: Option<Entry>) {
        let bytes = entry.as_ref().map_or(0, Entry::footprint);
        self.written.bytes += bytes;
        if let Some((_, replaced_bytes)) = self.written.entries.insert(name, (entry, bytes)) {
            self.written.bytes -= replaced_bytes;
        }
    }

    /// Gives the key a new value, and keeps its expiry.
    pub fn replace_bytes(&mut self, name: Name, bytes: Bytes) {
        let expiry = self.get(&name).and_then(|entry| entry.expiry);
        self.set(name, Some(Entry::string(bytes, expiry)));
    }

    /// [`Self::hash`] must have found the key to be a hash, or absent.
    pub fn edit_hash(&mut self, name: Name, edit: impl FnOnce(&mut Hash)) {
        // An entry that is taken out is not shared, so its fields need no copy.
        let entry = match self.written.entries.get_mut(&name) {
            Some((written, _)) => written.take(),
            None => self.get(&name).cloned(),
        };
        self.set(name, Entry::edit_hash(entry, edit));
    }

    pub fn savepoint(&self) -> Written {
        self.written.clone()
    }

    pub fn roll_back(&mut self, savepoint: Written) {
        self.written = savepoint;
    }

    /// What is left to do for the draft to take effect.
    pub fn steps(&self) -> Vec<Step> {
        if self.written.entries.is_empty() && self.loads <= 1 {
            return Vec::new();
        }
        let step = |(table, key): &Name, condition, action| Step {
            table: table.clone(),
            key: key.clone(),
            condition,
            action,
        };
        let is_unchanged = |name: &Name| {
            let condition = self.version(name).map_or(Condition::Absent, Condition::Version);
            self.has_read(name).then_some(condition)
        };
        let mut steps = Vec::new();
        for (name, (entry, _)) in &self.written.entries {
            let action = match entry {
                Some(entry) => Action::Put(entry.bytes().clone(), entry.expiry),
                None => Action::Delete,
            };
            steps.push(step(name, is_unchanged(name), action));
        }
        // The check of a prefix names the key that is just that prefix, and so does not cover it.
        let read = BTreeSet::from_iter(self.read.keys().chain(&self.prefixes));
        for name in read.into_iter().filter(|name| !self.written.entries.contains_key(name)) {
            steps.push(step(name, is_unchanged(name), Action::Check));
        }
        steps.extend(self.prefixes.iter().map(|name| step(name, None, Action::CheckNoOtherKeys)));
        steps
    }

    pub async fn commit(self, steps: Vec<Step>) -> Result<(), Miss> {
        let names: Vec<_> =
            steps.iter().map(|step| (step.table.clone(), step.key.clone())).collect();
        let operation = match &steps[..] {
            [] => return Ok(()),
            [Step { condition: Some(Condition::AbsentSince(_)), .. }] => {
                Operation::Transact(Transaction { steps, id: None })
            }
            [only @ Step { action: Action::Put(value, expiry), .. }] => {
                write(only, Content::Value(value.clone()), *expiry)
            }
            [only @ Step { action: Action::Delete, .. }] => write(only, Content::Tombstone, None),
            _ => match self.access.server.blind_writes.commit(&self.access, &steps).await {
                Fate::Ended(outcome) => return outcome.map_err(Miss::Failed),
                Fate::CommitAlone => Operation::Transact(Transaction { steps, id: None }),
            },
        };
        if self.access.time_left() < self.access.least_commit_time() {
            return Err(Miss::Failed(out_of_time()));
        }
        match self.access.ask(operation).await {
            Ok(_) => Ok(()),
            Err(error) if error.kind() == ErrorKind::ConditionFailed => {
                Err(Miss::Conflict(names.into_iter().nth(error.step().unwrap_or(0))))
            }
            Err(error) => Err(Miss::Failed(error)),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(turn) = self.turn.take() {
            self.access.tell(Operation::EndTurn(turn));
        }
    }
}

fn is_under((table, key): &Name, prefix: &Name) -> bool {
    *table == prefix.0 && key.bytes().starts_with(prefix.1.bytes())
}

fn write(step: &Step, content: Content, expiry: Option<Expiry>) -> Operation {
    let Step { table, key, condition, .. } = step.clone();
    Operation::Write { table, key, content, condition, expiry }
}

pub(crate) fn out_of_time() -> Error {
    Error::unavailable(
        "it did not get to commit in time: a node was slow, or others kept changing its keys",
    )
}

fn too_large(limit: String) -> Error {
    Error::new(ErrorKind::TooLarge, format!("a command, a MULTI or a script {limit}"))
}
