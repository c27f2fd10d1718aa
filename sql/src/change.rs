//! What an `INSERT`, `UPDATE` or `DELETE` writes, given the rows of its query and the records that they name.
//!
//! A field that is not assigned keeps its bytes.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kruh_types::{Error, ErrorKind, Key, Scalar, TableName, limits};

use crate::{
    Expr, Fields, Function, Statement,
    calendar::DateFunction,
    json::to_json,
    object,
    plan::{Bindings, misfit, unique},
    quote,
    row::{Meter, Row},
    statement::{Action, Change, Conflict, Core, Item},
    suggestion, text,
};

/// The table by which `ON CONFLICT` names the row that was to be inserted.
const EXCLUDED: &str = "excluded";

/// The writes of one statement, as they add up.
pub struct Changes<'a> {
    change: &'a Change,
    bindings: &'a Bindings,
    /// The names of the values in a row to insert.
    columns: &'a [String],
    /// Each key's new value, or `None` to delete it.
    pub writes: BTreeMap<Key, Option<Bytes>>,
    /// Each row that has been changed, with its value after that or before a delete.
    changed: Vec<(Key, Bytes)>,
    changed_bytes: usize,
}

/// A row that exists, and the one that was to take its place.
struct Conflicting<'a> {
    old: Fields<'a>,
    excluded: Fields<'a>,
}

/// What a statement must keep other writers away from.
#[derive(Clone)]
pub enum Reach {
    /// Its condition allows only these keys, and it reads no other row.
    Keys(Vec<Key>),
    /// It reads no table, and inserts rows with the keys that it computes.
    NewRows,
    /// It searches these tables.
    Tables(BTreeSet<TableName>),
}

impl Statement {
    pub fn reach(&self, bindings: &Bindings) -> Reach {
        let uses = self.mentions.stored_uses;
        match self.named_keys(bindings) {
            _ if uses == 0 => Reach::NewRows,
            Some(keys) if uses == 1 && !self.inserts() && keys.len() <= limits::TXN_STEPS => {
                Reach::Keys(keys)
            }
            _ => Reach::Tables(self.mentions.tables.keys().chain(self.target()).cloned().collect()),
        }
    }

    fn named_keys(&self, bindings: &Bindings) -> Option<Vec<Key>> {
        let change = self.change()?;
        let Core::Select(select) = &change.rows.first else { return None };
        let conjuncts = select.filter.clone()?.into_conjuncts();
        conjuncts
            .iter()
            .find_map(|conjunct| over_record(conjunct, change, bindings, "WHERE").ok()?.keys())
    }

    /// Whether it is an `UPDATE` that sets this column.
    pub fn assigns(&self, name: &str) -> bool {
        let action = self.change().map(|change| &change.action);
        matches!(action, Some(Action::Update { columns }) if columns.iter().any(|own| own.eq_ignore_ascii_case(name)))
    }

    /// Whether it writes the rows of its query as new ones. Otherwise those have the records that it changes.
    pub fn inserts(&self) -> bool {
        self.change().is_some_and(|change| matches!(change.action, Action::Insert { .. }))
    }
}

impl<'a> Changes<'a> {
    /// `names` are those of the query's columns.
    pub fn new(
        statement: &'a Statement,
        bindings: &'a Bindings,
        names: &'a [String],
    ) -> Result<Self, Error> {
        let change = statement.change().ok_or_else(misfit)?;
        let mut changes = Self {
            change,
            bindings,
            columns: names,
            writes: BTreeMap::new(),
            changed: Vec::new(),
            changed_bytes: 0,
        };
        if let Action::Insert { columns, conflict } = &change.action {
            changes.columns = if columns.is_empty() { names } else { columns };
            changes.check_columns(names.len())?;
            changes.check_excluded(conflict)?;
        }
        // A mistake in RETURNING comes out before anything is read.
        changes.answer()?;
        Ok(changes)
    }

    /// Whether a row that is written over still expires when it would have.
    pub fn keeps_expiry(&self) -> bool {
        !matches!(self.change.action, Action::Insert { conflict: Conflict::Replace, .. })
    }

    /// The key that a row of the query is for. A number stands for its text.
    pub fn key_of(&self, row: &[Scalar]) -> Result<Key, Error> {
        let is_insert = matches!(self.change.action, Action::Insert { .. });
        let place =
            self.columns.iter().position(|name| is_insert && Expr::named(name) == Expr::Key);
        let key = text(&row[place.unwrap_or(0)])
            .ok_or_else(|| Error::invalid("a row's `_key` cannot be null"))?;
        Key::new(&key)
    }

    /// Takes a row of the query. `stored` is the value that its key had before the statement.
    pub fn take(&mut self, row: &[Scalar], stored: Option<&Bytes>) -> Result<(), Error> {
        let key = self.key_of(row)?;
        let old = || stored.cloned().unwrap_or_default();
        let new = match &self.change.action {
            Action::Delete => None,
            Action::Update { columns } => {
                Some(assigned(&key, old(), columns.iter().zip(&row[1..]))?)
            }
            Action::Insert { conflict, .. } => {
                let fields =
                    self.columns.iter().zip(row).filter(|(name, _)| Expr::named(name) != Expr::Key);
                let new = assigned(&key, "{}".into(), fields)?;
                let old = self.writes.get(&key).map_or(stored, Option::as_ref);
                match old
                    .map_or(Ok(Some(new.clone())), |old| self.resolve(conflict, &key, old, &new))?
                {
                    Some(value) => Some(value),
                    None => return Ok(()),
                }
            }
        };
        let value = new.clone().unwrap_or_else(old);
        self.changed_bytes += key.bytes().len() + value.len();
        if self.changed_bytes > limits::TXN_BYTES {
            return Err(too_large());
        }
        self.changed.push((key.clone(), value));
        self.writes.insert(key, new);
        Ok(())
    }

    /// The names of the answer's columns, and its rows.
    pub fn answer(&self) -> Result<(Vec<String>, Vec<Vec<Scalar>>), Error> {
        if self.change.returning.is_empty() {
            return Ok((
                vec!["rows".to_owned()],
                vec![vec![Scalar::Integer(self.changed.len() as i64)]],
            ));
        }
        let mut outputs = Vec::new();
        for item in &self.change.returning {
            match item {
                Item::All(_) => outputs
                    .extend(self.all_columns().into_iter().map(|name| (Expr::named(&name), name))),
                Item::One { expr, alias, text } => {
                    let expr = over_record(expr, self.change, self.bindings, "RETURNING")?;
                    let name = alias.as_deref().or(expr.name()).unwrap_or(text).to_owned();
                    outputs.push((expr, name));
                }
            }
            if outputs.len() > limits::SELECT_COLUMNS {
                return Err(Error::invalid(format!(
                    "RETURNING has at most {} columns",
                    limits::SELECT_COLUMNS
                )));
            }
        }
        let mut rows = Vec::new();
        let mut bytes = 0;
        for (key, value) in &self.changed {
            let row = Fields::new(key.bytes(), value);
            let values: Vec<_> = outputs.iter().map(|(expr, _)| expr.output(&row)).collect();
            row.work()?;
            bytes += values.iter().map(|value| size_of::<i64>() + value.size()).sum::<usize>();
            if bytes > limits::TXN_BYTES {
                return Err(too_large());
            }
            rows.push(values);
        }
        Ok((unique(outputs.into_iter().map(|(_, name)| name).collect()), rows))
    }

    fn check_columns(&self, values: usize) -> Result<(), Error> {
        let has = |wanted: Expr| self.columns.iter().any(|name| Expr::named(name) == wanted);
        if !has(Expr::Key) {
            return Err(Error::invalid(
                "an INSERT needs the column `_key`, as in INSERT INTO t (_key, a) VALUES ('k', 1)",
            ));
        }
        if has(Expr::Value) && self.columns.len() > 2 {
            return Err(Error::invalid(
                "`_value` is the whole row, so an INSERT of it has no other column but `_key`",
            ));
        }
        if self.columns.len() != values {
            return Err(Error::invalid(format!(
                "the INSERT names {} columns, and has {values} values",
                self.columns.len()
            )));
        }
        Ok(())
    }

    /// `excluded` has only the columns that are inserted, so any other is a mistake.
    fn check_excluded(&self, conflict: &Conflict) -> Result<(), Error> {
        let Conflict::Update { assignments, filter } = conflict else { return Ok(()) };
        let is_inserted = |name: &str| {
            let outermost = name.split('.').next().unwrap_or(name);
            let has = |own: &String| {
                own.eq_ignore_ascii_case(name)
                    || own.eq_ignore_ascii_case(outermost)
                    || Expr::named(own) == Expr::Value
            };
            Expr::named(name) == Expr::Value || self.columns.iter().any(has)
        };
        for part in
            assignments.iter().map(|(_, expr)| expr).chain(filter).flat_map(Expr::descendants)
        {
            if let Expr::Qualified(table, name) = part
                && table.eq_ignore_ascii_case(EXCLUDED)
                && !is_inserted(name)
            {
                let hint = suggestion(name, self.columns.iter().map(String::as_str));
                return Err(Error::invalid(format!(
                    "{} is none of the inserted columns{hint}",
                    quote(part)
                )));
            }
        }
        Ok(())
    }

    /// What `*` stands for: the fields of the changed rows, as in a `SELECT`.
    fn all_columns(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let mut columns = Vec::new();
        for (key, value) in &self.changed {
            let row = Fields::new(key.bytes(), value);
            let whole = ["_key", "_value"].into_iter().filter(|_| row.names().next().is_none());
            columns.extend(
                row.names()
                    .chain(whole)
                    .filter(|name| seen.insert((*name).to_owned()))
                    .map(str::to_owned),
            );
        }
        if columns.is_empty() { vec!["_key".to_owned(), "_value".to_owned()] } else { columns }
    }

    /// The value that a key gets if it has one already. `None` leaves it alone.
    fn resolve(
        &self,
        conflict: &Conflict,
        key: &Key,
        old: &Bytes,
        new: &Bytes,
    ) -> Result<Option<Bytes>, Error> {
        let (assignments, filter) = match conflict {
            Conflict::Fail => {
                let cause = format!(
                    "condition not met: the key {} exists; ON CONFLICT says what to do then",
                    shown(key)
                );
                return Err(Error::new(ErrorKind::ConditionFailed, cause));
            }
            Conflict::Ignore => return Ok(None),
            Conflict::Replace => return Ok(Some(new.clone())),
            Conflict::Update { assignments, filter } => (assignments, filter),
        };
        let row = Conflicting {
            old: Fields::new(key.bytes(), old),
            excluded: Fields::new(key.bytes(), new),
        };
        let evaluate = |expr: &Expr| {
            Ok::<_, Error>(
                over_record(expr, self.change, self.bindings, "ON CONFLICT")?.output(&row),
            )
        };
        let holds = filter
            .as_ref()
            .map(evaluate)
            .transpose()?
            .is_none_or(|truth| Expr::Literal(truth).holds(&row));
        let values: Vec<_> =
            assignments.iter().map(|(_, expr)| evaluate(expr)).collect::<Result<_, _>>()?;
        row.old.work()?;
        holds
            .then(|| {
                assigned(
                    key,
                    old.clone(),
                    assignments.iter().map(|(column, _)| column).zip(&values),
                )
            })
            .transpose()
    }
}

/// The same expression over one row of the table that is changed.
fn over_record(
    expr: &Expr,
    change: &Change,
    bindings: &Bindings,
    clause: &str,
) -> Result<Expr, Error> {
    let bound = expr.rewrite(&mut |part| match part {
        Expr::Parameter(_) | Expr::Call(Function::Date(DateFunction::Now), _) => {
            bindings.value_of(part).map(Some)
        }
        Expr::Subquery(..) | Expr::Aggregate { .. } | Expr::Window(_) => Err(Error::invalid(
            format!("{clause} sees only one row, so it cannot have {}", quote(part)),
        )),
        _ => Ok(None),
    })?;
    bound.over_record(Some(&change.label))
}

impl Row for Conflicting<'_> {
    fn get(&self, leaf: &Expr) -> Scalar {
        match leaf.name().and_then(|name| name.split_once('.')) {
            Some((table, column)) if table.eq_ignore_ascii_case(EXCLUDED) => {
                self.excluded.get(&Expr::named(column))
            }
            _ => self.old.get(leaf),
        }
    }

    fn meter(&self) -> &Meter {
        self.old.meter()
    }
}

/// The record's value with these fields set, or all of it for `_value`.
fn assigned<'a>(
    key: &Key,
    mut value: Bytes,
    assignments: impl Iterator<Item = (&'a String, &'a Scalar)>,
) -> Result<Bytes, Error> {
    for (column, new) in assignments {
        if Expr::named(column) == Expr::Value {
            value = match new {
                Scalar::Null => {
                    return Err(Error::invalid(
                        "a row's `_value` cannot be null; DELETE removes a row",
                    ));
                }
                Scalar::Text(text) => text.clone(),
                other => to_json(other),
            };
            continue;
        }
        let Some(members) = object::members(&value) else {
            let key = shown(key);
            return Err(Error::invalid(format!(
                "the value of {key} is not a JSON object, so it has no fields; set `_value`"
            )));
        };
        let json = to_json(new);
        value = match object::find(members.iter().map(|member| &*member.name), column) {
            Some(place) => members[place].replaced_in(&value, &json),
            None => object::with_member(&value, !members.is_empty(), column, &json),
        }
        .into();
        if value.len() > limits::VALUE_BYTES {
            return Err(limits::value_too_large());
        }
    }
    Ok(value)
}

/// The error for a statement that changes more than a transaction may.
pub fn too_large() -> Error {
    let cause = format!(
        "a statement changes at most {} rows and {} MiB, so this one has changed nothing; split it, as by \
         `WHERE _key IN (SELECT _key FROM … WHERE … LIMIT 5000)` or by ranges of `_key`",
        limits::TXN_STEPS,
        limits::TXN_BYTES >> 20
    );
    Error::new(ErrorKind::TooLarge, cause)
}

fn shown(key: &Key) -> String {
    quote(String::from_utf8_lossy(key.bytes()))
}

#[test]
fn only_a_statement_that_may_read_a_stored_table_searches() {
    let searches = |sql: &str| {
        let reach = Statement::parse(sql).unwrap().reach(&Bindings::default());
        matches!(reach, Reach::Tables(_))
    };
    let insert = "INSERT INTO t (_key) SELECT * FROM v";
    for (common, reads_stored) in [
        ("v AS (VALUES ('a'))", false),
        ("u AS (VALUES ('a')), V AS (SELECT * FROM u JOIN U)", false),
        ("v (n) AS (SELECT 1 UNION SELECT n + 1 FROM v WHERE n < 3)", false),
        ("v AS (SELECT a FROM u)", true),
        ("v AS (SELECT a FROM v)", true),
        ("v AS (SELECT a FROM v UNION SELECT a FROM v)", true),
        ("v AS (SELECT 1 UNION SELECT (SELECT a FROM v))", true),
        ("u AS (WITH v AS (VALUES (1)) SELECT * FROM v)", true),
        ("v AS (WITH v AS (SELECT a FROM u) SELECT 1 UNION SELECT a FROM v)", true),
    ] {
        assert_eq!(searches(&format!("WITH {common} {insert}")), reads_stored, "{common}");
    }
    let update = "UPDATE t SET a = (SELECT * FROM v) WHERE _key = 'k'";
    assert!(!searches(&format!("WITH v AS (VALUES (1)) {update}")) && searches(update));
}
