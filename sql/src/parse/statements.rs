//! From tokens to a whole statement.

use kruh_types::{Error, Scalar};
use sqlparser::tokenizer::Token;

use super::{Tokens, query::stored_table};
use crate::{
    Expr, Statement, quote,
    statement::{
        Action, Body, Change, Conflict, Core, Item, JoinKind, Link, Query, Rows, Select, Table,
    },
};

/// What a misspelt word between clauses may have been meant as.
const CLAUSE_WORDS: [&str; 17] = [
    "FROM",
    "JOIN",
    "LEFT",
    "INNER",
    "WHERE",
    "GROUP",
    "HAVING",
    "ORDER",
    "DESC",
    "LIMIT",
    "OFFSET",
    "STOP",
    "BETWEEN",
    "LIKE",
    "DISTINCT",
    "UNION",
    "RETURNING",
];
const NO_SCHEMA: &str =
    "a table begins with its first row, and `kruh index` and `kruh drop` do the rest";
const LISTING: &str =
    "`kruh tables` lists the tables, and a SELECT * with LIMIT 1 shows the columns of one";
const ONE_TRANSACTION: &str = "each statement is a transaction by itself";
const UNSUPPORTED: [(&str, &str); 11] = [
    ("TRUNCATE", "DELETE FROM removes the rows, and `kruh drop` the table"),
    ("ALTER", NO_SCHEMA),
    ("CREATE", NO_SCHEMA),
    ("DROP", NO_SCHEMA),
    ("PRAGMA", LISTING),
    ("DESCRIBE", LISTING),
    ("SHOW", LISTING),
    ("EXPLAIN", "run the SELECT with --explain"),
    ("BEGIN", ONE_TRANSACTION),
    ("COMMIT", ONE_TRANSACTION),
    ("ROLLBACK", ONE_TRANSACTION),
];

impl Tokens<'_> {
    pub fn statement(mut self) -> Result<Statement, Error> {
        if let Some((word, advice)) = UNSUPPORTED.into_iter().find(|(word, _)| self.has_words(word))
        {
            return Err(Error::invalid(format!("`{word}` is not supported; {advice}")));
        }
        if *self.peek(0) == Token::LBrace {
            return Err(Error::invalid(
                "a statement is plain SQL, and this looks like JSON; over HTTP, that needs the type application/json",
            ));
        }
        let with = self.common_tables()?;
        let body = match self.change()? {
            Some(mut change) => {
                let is_target = |name: &str| name.eq_ignore_ascii_case(change.table.as_str());
                if !matches!(change.action, Action::Insert { .. })
                    && with.iter().any(|table| is_target(&table.name))
                {
                    return Err(Error::invalid(format!(
                        "{} is the table that is changed, so WITH cannot have another of that name",
                        quote(&change.table)
                    )));
                }
                change.rows.with.splice(..0, with);
                Body::Change(change.into())
            }
            None => Body::Query(Query { with, ..self.query_after_with()? }),
        };
        let mut has_ended = false;
        while self.take(&Token::SemiColon) {
            has_ended = true;
        }
        if has_ended && *self.peek(0) != Token::EOF {
            return Err(self.error_here("a request has one statement, and here is a second"));
        }
        self.expect_end("the next clause or the end", &CLAUSE_WORDS)?;
        Ok(Statement { body, mentions: self.mentions })
    }

    fn change(&mut self) -> Result<Option<Change>, Error> {
        let mut change = if self.take_words("INSERT OR REPLACE") || self.take_words("REPLACE") {
            self.insert(Conflict::Replace)?
        } else if self.take_words("INSERT OR IGNORE") {
            self.insert(Conflict::Ignore)?
        } else if self.take_words("INSERT") {
            self.insert(Conflict::Fail)?
        } else if self.take_words("UPDATE") {
            let table = self.target()?;
            self.expect_words("SET")?;
            let (columns, values) = self.assignments()?.into_iter().unzip();
            self.search(table, Action::Update { columns }, values)?
        } else if self.take_words("DELETE") {
            self.expect_words("FROM")?;
            let table = self.target()?;
            self.search(table, Action::Delete, Vec::new())?
        } else {
            return Ok(None);
        };
        change.returning =
            self.clause("RETURNING", |tokens| tokens.list(Self::item))?.unwrap_or_default();
        Ok(Some(change))
    }

    /// The table's name and its label.
    fn target(&mut self) -> Result<(String, String), Error> {
        let name = self.table_name()?;
        let alias = if self.is_at_query(0) { None } else { self.alias()? };
        Ok((name.clone(), alias.unwrap_or(name)))
    }

    fn insert(&mut self, mut conflict: Conflict) -> Result<Change, Error> {
        self.expect_words("INTO")?;
        let (name, label) = self.target()?;
        let columns = if self.is_at_query(1) { Vec::new() } else { self.names_in_brackets()? };
        check_distinct(&columns)?;
        let mut rows = self.query()?;
        if let Core::Values(values) = &mut rows.first {
            values.iter_mut().flatten().for_each(keep_boolean);
        }
        if self.take_words("ON CONFLICT") {
            if self.names_in_brackets()?.iter().any(|name| Expr::named(name) != Expr::Key) {
                return Err(Error::invalid("only `_key` is unique, so only that can conflict"));
            }
            self.expect_words("DO")?;
            conflict = Conflict::Ignore;
            if !self.take_words("NOTHING") {
                self.expect_words("UPDATE SET")?;
                let assignments = self.assignments()?;
                conflict = Conflict::Update {
                    assignments,
                    filter: self.clause("WHERE", Self::expression)?,
                };
            }
        }
        let action = Action::Insert { columns, conflict };
        Ok(Change { table: stored_table(&name)?, label, action, rows, returning: Vec::new() })
    }

    fn assignments(&mut self) -> Result<Vec<(String, Expr)>, Error> {
        let assignments = self.list(|tokens| {
            let column = tokens.name("a column")?;
            if *tokens.peek(0) == Token::Period {
                return Err(tokens
                    .error_here("SET takes a whole column, without a table or a nested field"));
            }
            if Expr::named(&column) == Expr::Key {
                return Err(Error::invalid(
                    "a row's `_key` cannot be changed; insert a new row, and delete this one",
                ));
            }
            tokens.expect(&Token::Eq)?;
            let mut value = tokens.expression()?;
            keep_boolean(&mut value);
            Ok((column, value))
        })?;
        check_distinct(assignments.iter().map(|(column, _)| column))?;
        Ok(assignments)
    }

    /// The rest of an `UPDATE` or `DELETE`.
    fn search(
        &mut self,
        (name, label): (String, String),
        action: Action,
        values: Vec<Expr>,
    ) -> Result<Change, Error> {
        let table = stored_table(&name)?;
        let item = |expr| Item::One { expr, alias: None, text: String::new() };
        let rows = Rows::Named(name);
        let source = Table {
            rows,
            label: label.clone(),
            columns: Vec::new(),
            join: JoinKind::Inner,
            link: Link::Always,
        };
        let select = Select {
            items: [Expr::Key].into_iter().chain(values).map(item).collect(),
            tables: vec![source],
            filter: self.clause("WHERE", Self::expression)?,
            ..Select::default()
        };
        self.mention_select(&select);
        Ok(Change {
            table,
            label,
            action,
            rows: Query::of(Core::Select(select.into())),
            returning: Vec::new(),
        })
    }
}

/// `TRUE` is stored as `true`, and not as the 1 that it is in an expression.
fn keep_boolean(value: &mut Expr) {
    if let Expr::Boolean(truth) = *value {
        *value = Expr::Literal(Scalar::Boolean(truth));
    }
}

fn check_distinct<'a>(columns: impl IntoIterator<Item = &'a String>) -> Result<(), Error> {
    let mut seen = std::collections::BTreeSet::new();
    match columns.into_iter().find(|column| !seen.insert(column.to_ascii_lowercase())) {
        Some(column) => Err(Error::invalid(format!("the column {} is given twice", quote(column)))),
        None => Ok(()),
    }
}
