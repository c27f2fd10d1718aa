//! Requests that concern one table.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use kruh_proto::{
    Content, Expiry, Id, Key, Live, Place, RecordKey, Scalar, TableName,
    client::{Answer, Operation},
    cursor::format_cursor,
    txn::{Action, Outcome, RequestId, Step, Transaction},
};
use kruh_types::text::time_at;

use crate::{
    Add, Added, Bytes, Condition, Error, Location, Number, Range, Rows, Score, TopK, Version,
    get::get,
    joiner::send_joined,
    session::{Session, unexpected_answer},
    transaction::transact,
};

/// A key with its value.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// The key.
    pub key: Bytes,
    /// The value, byte for byte as it was written.
    pub value: Bytes,
    /// The version of the write that gave it this value.
    pub version: Version,
    /// When the record expires, by the cluster's clocks.
    pub expires: Option<SystemTime>,
    /// The record's score, in the answer to a top-k query.
    pub score: Option<Score>,
    pub(crate) sorted_by: Scalar,
    /// What the record's range is ordered by, unless that is the key.
    pub(crate) by: Option<Arc<str>>,
}

impl Record {
    pub(crate) fn new(key: Bytes, Live { version, value, expires_ms }: Live) -> Self {
        let expires = expires_ms.map(time_at);
        Self { key, value, version, expires, score: None, sorted_by: Scalar::Null, by: None }
    }

    /// The record's place in a range [by a column](Range::by), for [`Range::cursor`]. Other records
    /// have none.
    pub fn cursor(&self) -> Option<String> {
        let place = Place { value: self.sorted_by.clone(), key: self.key.clone() };
        Some(format_cursor(self.by.as_ref()?, &place))
    }

    /// For Kruh's own CLI: the value by which the query ordered this record.
    #[doc(hidden)]
    pub fn sorted_by(&self) -> &Scalar {
        &self.sorted_by
    }
}

/// A map from keys of 1 to 1,024 bytes to values of up to 4 MiB. Each key is linearizable.
#[derive(Debug, Clone)]
pub struct Table {
    pub(crate) session: Arc<Session>,
    pub(crate) name: TableName,
    pub(crate) expiry: Option<Expiry>,
    pub(crate) id: Option<RequestId>,
}

impl Table {
    pub(crate) fn new(session: Arc<Session>, name: TableName) -> Self {
        Self { session, name, expiry: None, id: None }
    }

    /// The same table, through which every put expires after `ttl`. Any other put clears a key's
    /// expiry.
    pub fn with_ttl(&self, ttl: Duration) -> Result<Self, Error> {
        Ok(Self { expiry: Some(Expiry::after(ttl)?), ..self.clone() })
    }

    /// The same table, through which a put, delete, expire or add has this idempotency key, of 1 to 256 bytes.
    ///
    /// For an hour, a repeat of that write gets the first one's answer and has no effect, so the client also
    /// retries after an unknown outcome. Another write to the same key needs another id.
    pub fn with_id(&self, id: impl AsRef<[u8]>) -> Result<Self, Error> {
        Ok(Self { id: Some(RequestId::new(id.as_ref())?), ..self.clone() })
    }

    /// The key's current record.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>, Error> {
        self.read(key.as_ref(), false).await
    }

    /// The key's record as some replica has it. That needs no majority, but it may be out of date,
    /// or come from a write whose outcome is still open.
    pub async fn get_stale(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>, Error> {
        self.read(key.as_ref(), true).await
    }

    /// Sets the key's value. When this returns, it is on disk at a majority of the replicas.
    pub async fn put(
        &self,
        key: impl AsRef<[u8]>,
        value: impl Into<Bytes>,
    ) -> Result<Version, Error> {
        self.write(key.as_ref(), Content::Value(value.into()), None).await
    }

    /// Sets the key's value if `condition` holds, or fails with [`ErrorKind::ConditionFailed`].
    pub async fn put_if(
        &self,
        key: impl AsRef<[u8]>,
        value: impl Into<Bytes>,
        condition: Condition,
    ) -> Result<Version, Error> {
        self.write(key.as_ref(), Content::Value(value.into()), Some(condition)).await
    }

    /// Removes the key, and succeeds also if the key is absent.
    pub async fn delete(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        self.write(key.as_ref(), Content::Tombstone, None).await.map(drop)
    }

    /// Removes the key if `condition` holds, or fails with [`ErrorKind::ConditionFailed`].
    pub async fn delete_if(
        &self,
        key: impl AsRef<[u8]>,
        condition: Condition,
    ) -> Result<(), Error> {
        self.write(key.as_ref(), Content::Tombstone, Some(condition)).await.map(drop)
    }

    /// Has the key expire after `ttl`, or with `None` never, and keeps its value. This is a write,
    /// and gives the key's new version, or `None` if there is no such key.
    pub async fn expire(
        &self,
        key: impl AsRef<[u8]>,
        ttl: Option<Duration>,
    ) -> Result<Option<Version>, Error> {
        self.set_expiry(key.as_ref(), ttl, None).await
    }

    /// Like [`Self::expire`] if `condition` holds, or fails with [`ErrorKind::ConditionFailed`].
    pub async fn expire_if(
        &self,
        key: impl AsRef<[u8]>,
        ttl: Option<Duration>,
        condition: Condition,
    ) -> Result<Option<Version>, Error> {
        self.set_expiry(key.as_ref(), ttl, Some(condition)).await
    }

    /// Adds to the number that the key holds. Adds to one key never conflict, however many there are.
    ///
    /// A key that this creates gets the table's [time to live](Self::with_ttl). Any other keeps its expiry.
    pub async fn add(&self, key: impl AsRef<[u8]>, add: Add) -> Result<Added, Error> {
        self.add_with(key.as_ref(), add, None).await
    }

    /// Like [`Self::add`] if `condition` holds, or fails with [`ErrorKind::ConditionFailed`].
    pub async fn add_if(
        &self,
        key: impl AsRef<[u8]>,
        add: Add,
        condition: Condition,
    ) -> Result<Added, Error> {
        self.add_with(key.as_ref(), add, Some(condition)).await
    }

    /// The records in a range. A table that does not exist is empty.
    pub fn range(&self, range: Range) -> Rows {
        Rows::new(self, range.into_query(&self.name))
    }

    /// The records with the highest scores. A table that does not exist is an error.
    pub fn top_k(&self, top_k: TopK) -> Rows {
        Rows::new(self, Ok(top_k.into_query(&self.name)))
    }

    /// Looks the key's shard up hop by hop, and tells the route and the replicas.
    pub async fn locate(&self, key: impl AsRef<[u8]>) -> Result<Location, Error> {
        let operation =
            Operation::Locate { table: self.name.clone(), key: Key::new(key.as_ref())? };
        match self.session.request(operation, None).await? {
            Answer::Location(location) => Ok(location.0),
            _ => Err(unexpected_answer()),
        }
    }

    async fn read(&self, key: &[u8], stale: bool) -> Result<Option<Record>, Error> {
        let key = Key::new(key)?;
        let record = |live| Record::new(key.bytes().clone(), live);
        if !stale {
            return Ok(get(&self.session, &self.name, &key).await?.map(record));
        }
        // Stale reads go to the given node, whose replicas and copies take load off the keepers.
        let operation = Operation::Get { table: self.name.clone(), key: key.clone(), stale };
        match Box::pin(self.session.request(operation, None)).await? {
            Answer::Value(found) => Ok(found.map(record)),
            _ => Err(unexpected_answer()),
        }
    }

    async fn write(
        &self,
        key: &[u8],
        content: Content,
        condition: Option<Condition>,
    ) -> Result<Version, Error> {
        if self.id.is_some() {
            let outcome = self.step(key, condition, Action::write(content, self.expiry)).await?;
            // Nobody is told a delete's version.
            return Ok(outcome.version().unwrap_or(Version::ZERO));
        }
        let key = Key::new(key)?;
        content.check_size()?;
        let (position, deadline, expiry) =
            (self.position(&key), self.session.deadline(), self.expiry);
        if let (Content::Value(value), None) = (&content, condition) {
            let put = (key.clone(), value.clone(), expiry);
            if let Some(written) =
                send_joined(&self.session, &self.name, position, put, deadline).await
            {
                return written;
            }
        }
        let operation =
            Operation::Write { table: self.name.clone(), key, content, condition, expiry };
        let keeper = self.session.keeper_of(position);
        match Box::pin(self.session.request_until(operation, keeper, deadline)).await? {
            Answer::Written(version) => Ok(version),
            _ => Err(Error::outcome_unknown(unexpected_answer())),
        }
    }

    async fn add_with(
        &self,
        key: &[u8],
        add: Add,
        condition: Option<Condition>,
    ) -> Result<Added, Error> {
        match self.step(key, condition, add.in_table(self)).await? {
            Outcome::Added(version, sum) => Ok(Added { version, number: Number(sum) }),
            _ => Err(Error::outcome_unknown(unexpected_answer())),
        }
    }

    async fn set_expiry(
        &self,
        key: &[u8],
        ttl: Option<Duration>,
        condition: Option<Condition>,
    ) -> Result<Option<Version>, Error> {
        let expiry = ttl.map(Expiry::after).transpose()?;
        Ok(self.step(key, condition, Action::Expire(expiry)).await?.version())
    }

    async fn step(
        &self,
        key: &[u8],
        condition: Option<Condition>,
        action: Action,
    ) -> Result<Outcome, Error> {
        let step = Step { table: self.name.clone(), key: Key::new(key)?, condition, action };
        let mut outcomes =
            transact(&self.session, Transaction::of_one(step, self.id.clone())).await?;
        Ok(outcomes.remove(0))
    }

    fn position(&self, key: &Key) -> Id {
        RecordKey::position_in(&self.name, key)
    }
}
