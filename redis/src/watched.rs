//! The keys that a connection watches, and whether any has been written since.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use kruh_proto::{
    Condition, Error, Key, TableName, Version,
    client::{Absence, Answer, Operation},
    limits,
    txn::Step,
};

use crate::{
    draft::{Access, Draft, Name, Needs},
    misfit,
};

/// How many keys' keepers are asked about an absence at a time.
const CONCURRENT_REQUESTS: usize = 64;

pub(crate) struct Watched {
    seen: BTreeMap<Name, Seen>,
    /// A `WATCH` has failed, or a key has changed while it ran.
    is_spoilt: bool,
}

/// A key as it was at its `WATCH`.
enum Seen {
    Value(Version),
    /// An absent key has no version, and looks the same again after it has been set and deleted.
    Absent(Absence),
}

impl Watched {
    pub fn new() -> Self {
        Self { seen: BTreeMap::new(), is_spoilt: false }
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.seen.keys()
    }

    pub fn held_bytes(&self) -> usize {
        self.seen.len() * limits::KEY_BYTES
    }

    pub async fn add(
        &mut self,
        access: Access,
        table: &TableName,
        keys: &[Bytes],
    ) -> Result<(), Error> {
        let added = self.read(access, table, keys).await;
        // A client may have sent its `EXEC` already.
        self.is_spoilt |= added.is_err();
        added
    }

    /// Whether each key is as at its `WATCH` in the draft, which must have read them all.
    pub fn has_same_versions_in(&self, draft: &Draft) -> bool {
        let is_same = |(name, seen): (&Name, &Seen)| match seen {
            Seen::Value(version) => draft.version(name) == Some(*version),
            Seen::Absent(_) => draft.version(name).is_none(),
        };
        !self.is_spoilt && self.seen.iter().all(is_same)
    }

    pub fn absence_of(&self, name: &Name) -> Option<Absence> {
        match self.seen.get(name)? {
            Seen::Absent(absence) => Some(*absence),
            Seen::Value(_) => None,
        }
    }

    /// Has a transaction that writes fail if an absent key has had a value meanwhile.
    pub fn guard_absent_keys(&self, steps: &mut [Step]) {
        for step in steps.iter_mut().filter(|step| step.condition == Some(Condition::Absent)) {
            if let Some(absence) = self.absence_of(&(step.table.clone(), step.key.clone())) {
                step.condition = Some(Condition::AbsentSince(absence.until));
            }
        }
    }

    /// The same test after commands that have only read, and so have locked nothing.
    pub async fn have_stayed_absent(&self, access: &Access) -> Result<bool, Error> {
        let absent = self.names().filter_map(|name| Some((name.clone(), self.absence_of(name)?)));
        let (names, earlier): (_, Vec<_>) = absent.unzip();
        let mut pairs = absences(access, names).await?.into_iter().zip(earlier);
        Ok(pairs.all(|(now, earlier)| now.is_some_and(|now| now.continues(earlier))))
    }

    async fn read(
        &mut self,
        access: Access,
        table: &TableName,
        keys: &[Bytes],
    ) -> Result<(), Error> {
        let mut needs = Needs::default();
        for key in keys {
            needs.add((table.clone(), Key::try_from(key.clone())?), false);
        }
        needs.keys.retain(|name, _| !self.seen.contains_key(name));
        if self.seen.len() + needs.keys.len() > limits::TXN_STEPS {
            return Err(Error::invalid(format!("at most {} keys are watched", limits::TXN_STEPS)));
        }
        let mut draft = Draft::new(access);
        draft.load(&needs).await?;
        let mut absent = Vec::new();
        for name in needs.keys.into_keys() {
            if let Some(version) = draft.version(&name) {
                self.seen.insert(name, Seen::Value(version));
            } else {
                absent.push(name);
            }
        }
        let found = absences(&draft.access, absent.clone()).await?;
        for (name, absence) in absent.into_iter().zip(found) {
            if let Some(absence) = absence {
                self.seen.insert(name, Seen::Absent(absence));
            } else {
                self.is_spoilt = true;
            }
        }
        Ok(())
    }
}

/// One for each key, which is `None` if the key has a value.
async fn absences(access: &Access, names: Vec<Name>) -> Result<Vec<Option<Absence>>, Error> {
    let ask = |(table, key)| async move {
        match access.ask(Operation::Absence { table, key }).await? {
            Answer::Absence(absence) => Ok(absence),
            _ => Err(misfit()),
        }
    };
    stream::iter(names).map(ask).buffered(CONCURRENT_REQUESTS).try_collect().await
}
