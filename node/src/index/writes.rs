//! A write at its keeper: the new entries first, then the row. The old entries go afterwards.

use std::{
    collections::{BTreeMap, btree_map},
    sync::Arc,
    time::Duration,
};

use kruh_proto::{
    Content, Error, Id, Write,
    index::{Edit, Ticket},
    peer::{Refusal, WriteOutcome},
};

use super::{
    Indexes,
    entries::{Entries, check_spellings, entries_of},
    ward::{Registration, Ward},
};
use crate::seam::Failure;

/// Writes whose entries are on their way. While it exists, none of those is removed.
struct Intent<'a> {
    indexes: &'a Arc<Indexes>,
    ward: &'a Arc<Ward>,
    registration: Arc<Registration>,
    ticket: Ticket,
    /// For each write, in order.
    entries: Vec<Entries>,
    /// What is handed to the sweep in the end.
    suspects: Option<Entries>,
}

impl Indexes {
    pub async fn write(
        self: &Arc<Self>,
        writes: Vec<Write>,
        patience: Duration,
    ) -> Result<Vec<WriteOutcome>, Failure> {
        writes.iter().try_for_each(|write| write.content.check_size())?;
        if !writes.iter().all(|write| write.key.is_users() || write.key.is_shared()) {
            return Err(Error::invalid("only its keeper writes such a record").into());
        }
        let position = writes.first().map_or(Id::ZERO, |write| write.key.position());
        self.write_at(position, writes, self.env.after(patience)).await.map_err(|failure| {
            match failure {
                Failure::Refused(Refusal::NotKeeper(_)) => self.replication.not_keeper(position),
                failure => failure,
            }
        })
    }

    async fn write_at(
        self: &Arc<Self>,
        position: Id,
        writes: Vec<Write>,
        deadline: Duration,
    ) -> Result<Vec<WriteOutcome>, Failure> {
        let ward =
            self.ward(&self.replication.keeper_at(position).ok_or(Refusal::NotKeeper(None))?)?;
        if writes.iter().any(|write| write.key.is_users() && write.content != Content::Tombstone) {
            self.replication.check_room(ward.keeper.shard())?;
        }
        let outcomes = loop {
            let (mut intent, missing) = Intent::new(self, &ward, &writes)?;
            if !missing.is_empty() {
                let inserted = Box::pin(self.edit(Edit::Insert, intent.ticket, missing, deadline));
                inserted.await.map_err(|error| {
                    Error::new(
                        error.kind(),
                        format!("an index of the table cannot take the row: {error}"),
                    )
                })?;
            }
            let state = ward.state.lock();
            // An index that was registered meanwhile may have taken its snapshot already.
            if state.registration.revision == intent.registration.revision {
                intent.suspects = Some(intent.replaced(&writes)?);
                break ward.keeper.issue(writes)?;
            }
        };
        Ok(outcomes.await)
    }
}

impl<'a> Intent<'a> {
    /// Also gives the entries that the indexes may lack.
    fn new(
        indexes: &'a Arc<Indexes>,
        ward: &'a Arc<Ward>,
        writes: &[Write],
    ) -> Result<(Self, Entries), Failure> {
        let mut state = ward.state.lock();
        let (registration, prefix) = (state.registration.clone(), ward.keeper.shard().id.prefix);
        let (mut entries, mut missing) = (Vec::new(), Entries::new());
        if !registration.indexes.is_empty() {
            let latest = ward.keeper.latest(writes.iter().map(|write| &write.key))?;
            let built = || {
                registration
                    .indexes
                    .iter()
                    .filter(|index| !registration.unbuilt.contains_key(&index.id))
            };
            for Write { key, content, .. } in writes {
                let value = content.value().filter(|_| prefix.contains(key.position()));
                check_spellings(&registration.indexes, key, value)?;
                let new = entries_of(&registration.indexes, key, value);
                if !new.is_empty() {
                    let present = entries_of(built(), key, latest.value(key)?.as_ref());
                    missing.extend(new.difference(&present).cloned());
                }
                entries.push(new);
            }
        }
        for entry in entries.iter().flatten() {
            *state.intended.entry(entry.clone()).or_default() += 1;
        }
        let ticket = ward.ticket(&mut state);
        Ok((Self { indexes, ward, registration, ticket, entries, suspects: None }, missing))
    }

    /// The entries that stamping `writes` now may leave without a row.
    fn replaced(&self, writes: &[Write]) -> Result<Entries, Failure> {
        let (mut suspects, indexes) = (Entries::new(), &self.registration.indexes);
        if indexes.is_empty() {
            return Ok(suspects);
        }
        let is_indexed = |(write, _): &(&Write, _)| {
            write
                .key
                .split()
                .is_some_and(|(table, _)| indexes.iter().any(|index| index.table == table))
        };
        let indexed: Vec<_> = writes.iter().zip(&self.entries).filter(is_indexed).collect();
        if indexed.is_empty() {
            return Ok(suspects);
        }
        let latest = self.ward.keeper.latest(indexed.iter().map(|(write, _)| &write.key))?;
        let mut earlier = BTreeMap::new();
        for (Write { key, condition, .. }, new) in indexed {
            let old = match earlier.insert(key, new) {
                Some(old) => old.clone(),
                None => entries_of(indexes, key, latest.value(key)?.as_ref()),
            };
            suspects.extend(old.difference(new).cloned());
            suspects.extend(new.difference(&old).filter(|_| condition.is_some()).cloned());
        }
        Ok(suspects)
    }
}

impl Drop for Intent<'_> {
    fn drop(&mut self) {
        let own = || self.entries.iter().flatten().cloned();
        let mut state = self.ward.state.lock();
        for entry in own() {
            if let btree_map::Entry::Occupied(mut count) = state.intended.entry(entry) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        drop(state);
        self.indexes.suspect(self.ward, self.suspects.take().unwrap_or_else(|| own().collect()));
    }
}
