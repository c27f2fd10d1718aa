//! Transactions, and what their steps give.

use std::time::Duration;

use kruh_proto::{
    Expiry, Key,
    client::{Answer, Operation},
    txn::{self, Action, RequestId, Step},
};

use crate::{
    Bytes, Client, Condition, Error, Number, Record, Table, Version,
    session::{Session, unexpected_answer},
};

/// Steps on any keys and tables, for [`Client::commit`]. They run in order, and each sees the earlier ones.
/// All take effect, or none.
///
/// ```no_run
/// # use kruh_client::{Add, Client, Condition, Error, Transaction};
/// # async fn example(client: Client) -> Result<(), Error> {
/// let (stock, orders) = (client.table("stock")?, client.table("orders")?);
/// let order = Transaction::new()
///     .add(&stock, "lamp", Add::new(-1).field("count").min(0))
///     .put_if(&orders, "1001", r#"{"item": "lamp"}"#, Condition::Absent)
///     .id("order-1001");
/// client.commit(order).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default)]
#[must_use = "a transaction runs only when it is committed"]
pub struct Transaction {
    pub(crate) inner: txn::Transaction,
    /// The first key or id that was refused, which committing reports.
    pub(crate) mistake: Option<Error>,
}

/// Adds to a number at the key's keeper, so that many callers do not conflict. An absent key or field
/// counts as 0.
#[derive(Debug, Clone)]
#[must_use]
pub struct Add(txn::Add);

/// What an add has made of its key.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Added {
    /// The key's new version.
    pub version: Version,
    /// The sum.
    pub number: Number,
}

/// What one step of a transaction gave.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// The record that a get found, if any.
    Found(Option<Record>),
    /// A check or a delete has nothing to tell.
    Done,
    /// The version that a put or an expire has given its key.
    Written(Version),
    /// The result of an add.
    Added(Added),
}

impl Add {
    /// Adds `by`, which may be negative, to the whole value.
    pub fn new(by: impl Into<Number>) -> Self {
        Self(txn::Add::new(by.into().0))
    }

    /// Adds to this column of a row instead. The rest of the row keeps its bytes.
    pub fn field(mut self, name: impl Into<String>) -> Self {
        self.0.field = Some(name.into());
        self
    }

    /// Fails as a condition if the sum would be lower.
    pub fn min(mut self, bound: impl Into<Number>) -> Self {
        self.0.min = Some(bound.into().0);
        self
    }

    /// Fails as a condition if the sum would be higher.
    pub fn max(mut self, bound: impl Into<Number>) -> Self {
        self.0.max = Some(bound.into().0);
        self
    }

    /// A key that the add creates gets the table's [time to live](Table::with_ttl). Any other keeps its own.
    pub(crate) fn in_table(self, table: &Table) -> Action {
        Action::Add(txn::Add { expiry: table.expiry, ..self.0 }.into())
    }
}

impl Transaction {
    /// A transaction without steps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the key's record.
    pub fn get(self, table: &Table, key: impl AsRef<[u8]>) -> Self {
        self.step(table, key.as_ref(), None, Action::Get)
    }

    /// Fails the transaction unless `condition` holds.
    pub fn check(self, table: &Table, key: impl AsRef<[u8]>, condition: Condition) -> Self {
        self.step(table, key.as_ref(), Some(condition), Action::Check)
    }

    /// Fails the transaction if any key starts with `prefix`. All other writes to the table wait for the
    /// transaction, so none can add such a key before it commits.
    pub fn check_prefix_absent(self, table: &Table, prefix: impl AsRef<[u8]>) -> Self {
        self.step(table, prefix.as_ref(), None, Action::CheckPrefixAbsent)
    }

    /// Sets the key's value, with the table's [time to live](Table::with_ttl) if it has one.
    pub fn put(self, table: &Table, key: impl AsRef<[u8]>, value: impl Into<Bytes>) -> Self {
        self.step(table, key.as_ref(), None, Action::Put(value.into(), table.expiry))
    }

    /// Like [`Self::put`], and fails the transaction unless `condition` holds.
    pub fn put_if(
        self,
        table: &Table,
        key: impl AsRef<[u8]>,
        value: impl Into<Bytes>,
        condition: Condition,
    ) -> Self {
        self.step(table, key.as_ref(), Some(condition), Action::Put(value.into(), table.expiry))
    }

    /// Removes the key, if it is there.
    pub fn delete(self, table: &Table, key: impl AsRef<[u8]>) -> Self {
        self.step(table, key.as_ref(), None, Action::Delete)
    }

    /// Like [`Self::delete`], and fails the transaction unless `condition` holds.
    pub fn delete_if(self, table: &Table, key: impl AsRef<[u8]>, condition: Condition) -> Self {
        self.step(table, key.as_ref(), Some(condition), Action::Delete)
    }

    /// Adds to a number, as [`Table::add`] does.
    pub fn add(self, table: &Table, key: impl AsRef<[u8]>, add: Add) -> Self {
        self.step(table, key.as_ref(), None, add.in_table(table))
    }

    /// Like [`Self::add`], and fails the transaction unless `condition` holds.
    pub fn add_if(
        self,
        table: &Table,
        key: impl AsRef<[u8]>,
        add: Add,
        condition: Condition,
    ) -> Self {
        self.step(table, key.as_ref(), Some(condition), add.in_table(table))
    }

    /// Has the key expire after `ttl`, or with `None` never, and keeps its value. The outcome is
    /// [`Outcome::Written`], or `Found(None)` if there is no such key.
    pub fn expire(self, table: &Table, key: impl AsRef<[u8]>, ttl: Option<Duration>) -> Self {
        match ttl.map(Expiry::after).transpose() {
            Ok(expiry) => self.step(table, key.as_ref(), None, Action::Expire(expiry)),
            Err(error) => self.refuse_step(error),
        }
    }

    /// Sets an idempotency key, of 1 to 256 bytes. For an hour, a repeat of the transaction then gets the
    /// first one's answer and has no effect, so the client also retries after an unknown outcome.
    pub fn id(mut self, id: impl AsRef<[u8]>) -> Self {
        match RequestId::new(id.as_ref()) {
            Ok(id) => self.inner.id = Some(id),
            Err(error) => self.mistake = self.mistake.or(Some(error)),
        }
        self
    }

    fn step(
        mut self,
        table: &Table,
        key: &[u8],
        condition: Option<Condition>,
        action: Action,
    ) -> Self {
        let key = match Key::new(key) {
            Ok(key) => key,
            Err(error) => return self.refuse_step(error),
        };
        self.inner.steps.push(Step { table: table.name.clone(), key, condition, action });
        self
    }

    fn refuse_step(mut self, error: Error) -> Self {
        self.mistake = self.mistake.or(Some(error.in_step(self.inner.steps.len() as u32)));
        self
    }
}

impl Client {
    /// Runs the transaction, and gives one outcome for each step. If a step fails, nothing is written, and
    /// [`Error::step`] tells which it was. Transactions on the same keys wait for each other, and never
    /// fail for that.
    pub async fn commit(&self, transaction: Transaction) -> Result<Vec<Outcome>, Error> {
        let Transaction { inner, mistake } = transaction;
        if let Some(mistake) = mistake {
            return Err(mistake);
        }
        let keys: Vec<_> = inner.steps.iter().map(|step| step.key.bytes().clone()).collect();
        let outcome = |(key, outcome)| match outcome {
            txn::Outcome::Found(found) => Outcome::Found(found.map(|live| Record::new(key, live))),
            txn::Outcome::Done => Outcome::Done,
            txn::Outcome::Written(version) => Outcome::Written(version),
            txn::Outcome::Added(version, sum) => {
                Outcome::Added(Added { version, number: Number(sum) })
            }
        };
        Ok(keys.into_iter().zip(self.transact(inner).await?).map(outcome).collect())
    }

    /// For Kruh's own CLI: runs steps that were read from JSON.
    #[doc(hidden)]
    pub async fn transact(
        &self,
        transaction: txn::Transaction,
    ) -> Result<Vec<txn::Outcome>, Error> {
        transact(&self.session, transaction).await
    }
}

pub(crate) async fn transact(
    session: &Session,
    transaction: txn::Transaction,
) -> Result<Vec<txn::Outcome>, Error> {
    transaction.check()?;
    let steps = transaction.steps.len();
    let position = transaction.first_key().map(|key| key.position());
    match session.request(Operation::Transact(transaction), position).await? {
        Answer::Outcomes(outcomes) if outcomes.len() == steps => Ok(outcomes),
        _ => Err(Error::outcome_unknown(unexpected_answer())),
    }
}
