//! From tokens to a query.

use std::sync::Arc;

use kruh_types::{Error, TableName, limits};
use sqlparser::tokenizer::Token;

use super::Tokens;
use crate::{
    Direction, Expr, quote,
    statement::{CommonTable, Core, Item, JoinKind, Link, Query, Rows, Select, SetOperator, Table},
};

/// Words that can be names, but not an alias without `AS`.
const CLAUSE_STARTS: [&str; 12] = [
    "CROSS",
    "INNER",
    "LEFT",
    "OUTER",
    "STOP AFTER",
    "RIGHT JOIN",
    "RIGHT OUTER",
    "FULL JOIN",
    "FULL OUTER",
    "RETURNING",
    "SET",
    "ON CONFLICT",
];
const JOINS: [(&str, JoinKind); 5] = [
    ("LEFT", JoinKind::Left),
    ("RIGHT", JoinKind::Right),
    ("FULL", JoinKind::Full),
    ("INNER", JoinKind::Inner),
    ("CROSS", JoinKind::Inner),
];
const SET_OPERATORS: [(&str, SetOperator); 4] = [
    ("UNION ALL", SetOperator::UnionAll),
    ("UNION", SetOperator::Union),
    ("INTERSECT", SetOperator::Intersect),
    ("EXCEPT", SetOperator::Except),
];

impl Tokens<'_> {
    /// Whether a query starts so many tokens ahead. `WITH` and `VALUES` can also be columns.
    pub(super) fn is_at_query(&self, ahead: usize) -> bool {
        let is = |ahead, wanted: &str| {
            self.word(ahead).is_some_and(|word| word.eq_ignore_ascii_case(wanted))
        };
        let names_table = is(ahead + 1, "RECURSIVE")
            || is(ahead + 2, "AS")
            || *self.peek(ahead + 2) == Token::LParen;
        is(ahead, "SELECT")
            || (is(ahead, "VALUES") && *self.peek(ahead + 1) == Token::LParen)
            || (is(ahead, "WITH") && matches!(self.peek(ahead + 1), Token::Word(_)) && names_table)
    }

    /// A query, and the bracket that closes it.
    pub(super) fn subquery(&mut self) -> Result<Query, Error> {
        self.subqueries += 1;
        let query = self.nested(Self::query)?;
        self.subqueries -= 1;
        self.expect(&Token::RParen)?;
        Ok(query)
    }

    pub(super) fn query(&mut self) -> Result<Query, Error> {
        let outer = self.common_names.len();
        let with = self.common_tables()?;
        let query = Query { with, ..self.query_after_with()? };
        self.common_names.truncate(outer);
        Ok(query)
    }

    pub(super) fn common_tables(&mut self) -> Result<Vec<Arc<CommonTable>>, Error> {
        if !self.take_words("WITH") {
            return Ok(Vec::new());
        }
        // As in SQLite, a table is recursive if it names itself.
        self.take_words("RECURSIVE");
        self.list(|tokens| {
            let name = tokens.name("a name")?;
            let columns = tokens.names_in_brackets()?;
            tokens.expect_words("AS")?;
            let _ = tokens.take_words("MATERIALIZED") || tokens.take_words("NOT MATERIALIZED");
            tokens.expect(&Token::LParen)?;
            let table = CommonTable { name, columns, query: tokens.subquery()? };
            // Its name was not in scope yet, so its recursive steps have been counted, unless another has that name.
            if !tokens.is_common(&table.name) && !table.query.has_common(&table.name) {
                tokens.mentions.stored_uses -= table.recursive_steps();
            }
            tokens.common_names.push(table.name.clone());
            Ok(Arc::new(table))
        })
    }

    fn is_common(&self, name: &str) -> bool {
        self.common_names.iter().any(|common| common.eq_ignore_ascii_case(name))
    }

    pub(super) fn query_after_with(&mut self) -> Result<Query, Error> {
        let mut query = Query::of(self.core()?);
        while let Some((_, operator)) =
            SET_OPERATORS.into_iter().find(|(words, _)| self.take_words(words))
        {
            self.take_words("DISTINCT");
            query.rest.push((operator, self.core()?));
        }
        query.order = self.clause("ORDER BY", Self::terms)?.unwrap_or_default();
        if self.take_words("LIMIT") || self.take_words("STOP AFTER") {
            query.limit = Some(self.expression()?);
            if self.take(&Token::Comma) {
                query.offset = query.limit.replace(self.expression()?);
            }
        }
        if query.offset.is_none() {
            query.offset = self.clause("OFFSET", Self::expression)?;
        }
        Ok(query)
    }

    fn core(&mut self) -> Result<Core, Error> {
        if self.take(&Token::LParen) {
            return Ok(Core::Query(self.subquery()?.into()));
        }
        if self.take_words("VALUES") {
            let row = |tokens: &mut Self| {
                tokens.expect(&Token::LParen)?;
                let row = tokens.nested(|tokens| tokens.list(Self::expression))?;
                tokens.expect(&Token::RParen)?;
                check_terms(row)
            };
            return Ok(Core::Values(self.list(row)?));
        }
        self.expect_words("SELECT")?;
        if self.has_words("TOP") && matches!(self.peek(1), Token::Number(..)) {
            return Err(Error::invalid("`TOP` is not supported; end the SELECT with LIMIT"));
        }
        let select = Select {
            is_distinct: self.take_distinct(),
            items: check_terms(self.list(Self::item)?)?,
            tables: self.clause("FROM", Self::tables)?.unwrap_or_default(),
            filter: self.clause("WHERE", Self::expression)?,
            groups: check_terms(
                self.clause("GROUP BY", |tokens| tokens.list(Self::expression))?
                    .unwrap_or_default(),
            )?,
            having: self.clause("HAVING", Self::expression)?,
            windows: self
                .clause("WINDOW", |tokens| tokens.list(Self::named_window))?
                .unwrap_or_default(),
        };
        self.mention_select(&select);
        Ok(Core::Select(select.into()))
    }

    pub(super) fn mention_select(&mut self, select: &Select) {
        let mut labels = Vec::new();
        for table in &select.tables {
            let Rows::Named(name) = &table.rows else { continue };
            *self.mentions.uses.entry(name.to_ascii_lowercase()).or_default() += 1;
            self.mentions.stored_uses += usize::from(!self.is_common(name));
            let Ok(name) = name.parse::<TableName>() else { continue };
            let is_meant = |label: &String| label.eq_ignore_ascii_case(&table.label);
            let is_listed = select
                .items
                .iter()
                .any(|item| matches!(item, Item::All(of) if of.iter().all(is_meant)));
            *self.mentions.tables.entry(name.clone()).or_default() |= is_listed;
            labels.push((table.label.clone(), name));
        }
        for table in &select.tables {
            if let Link::On(condition) = &table.link {
                self.mentions.conditions.push((condition.clone(), labels.clone()));
            }
        }
        self.mentions.conditions.extend(select.filter.clone().map(|filter| (filter, labels)));
    }

    pub(super) fn clause<T>(
        &mut self,
        words: &str,
        parse: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let mut words = words.split(' ');
        let Some(first) = words.next() else { return Ok(None) };
        if !self.take_words(first) {
            return Ok(None);
        }
        for word in words {
            self.expect_words(word)?;
        }
        parse(self).map(Some)
    }

    pub(super) fn item(&mut self) -> Result<Item, Error> {
        if self.take(&Token::Mul) {
            return Ok(Item::All(None));
        }
        if let Token::Word(table) = self.peek(0).clone()
            && *self.peek(1) == Token::Period
            && *self.peek(2) == Token::Mul
        {
            self.skip(3);
            return Ok(Item::All(Some(table.value)));
        }
        let start = self.offset();
        let expr = self.expression()?;
        let text = self.text_since(start).to_owned();
        if self.is_attached() && self.text_ahead().starts_with('[') {
            return Err(self.error_here("an array's element is written as in `tags ->> 0`"));
        }
        let alias = self.alias()?;
        self.mentions.aliases.extend(alias.clone());
        Ok(Item::One { expr, text, alias })
    }

    pub(super) fn alias(&mut self) -> Result<Option<String>, Error> {
        if self.take_words("AS") {
            if let Token::SingleQuotedString(name) = self.peek(0).clone() {
                self.skip(1);
                return Ok(Some(name));
            }
            return self.name("a name").map(Some);
        }
        let is_before = |wanted: &str, ahead| {
            self.word(ahead).is_some_and(|word| word.eq_ignore_ascii_case(wanted))
        };
        let ends_item = matches!(self.peek(1), Token::Comma | Token::EOF) || is_before("FROM", 1);
        let starts_clause = (self.is_at_unsupported_word() && !ends_item)
            || CLAUSE_STARTS.iter().any(|words| self.has_words(words))
            || (self.has_words("OFFSET")
                && !ends_item
                && !matches!(self.peek(1), Token::Word(_) | Token::RParen))
            || (self.has_words("WINDOW") && is_before("AS", 2));
        Ok(if starts_clause { None } else { self.take_name() })
    }

    /// Nothing, unless a bracket comes next.
    pub(super) fn names_in_brackets(&mut self) -> Result<Vec<String>, Error> {
        if !self.take(&Token::LParen) {
            return Ok(Vec::new());
        }
        let names = self.list(|tokens| tokens.name("a column"))?;
        self.expect(&Token::RParen)?;
        check_terms(names)
    }

    fn tables(&mut self) -> Result<Vec<Table>, Error> {
        // Joins go from the left, so brackets around the first ones change nothing.
        let mut tables = if *self.peek(0) == Token::LParen && !self.is_at_bracketed_query() {
            self.skip(1);
            let tables = self.nested(Self::tables)?;
            self.expect(&Token::RParen)?;
            tables
        } else {
            vec![self.table(JoinKind::Inner)?]
        };
        loop {
            let kind = JOINS.into_iter().find(|(word, _)| self.take_words(word));
            if kind.is_some() {
                self.take_words("OUTER");
                self.expect_words("JOIN")?;
            } else if !(self.take(&Token::Comma) || self.take_words("JOIN")) {
                return Ok(tables);
            }
            let mut table = self.table(kind.map_or(JoinKind::Inner, |(_, kind)| kind))?;
            if !self.has_words("ON CONFLICT") && self.take_words("ON") {
                table.link = Link::On(self.expression()?);
            } else if self.take_words("USING") {
                let start = self.offset();
                let names = self.names_in_brackets()?;
                if names.is_empty() {
                    return Err(self.unexpected("`(`", &[]));
                }
                names.iter().for_each(|name| self.mention_name(name, start));
                table.link = Link::Using(names);
            }
            tables.push(table);
            if tables.len() > limits::SELECT_TABLES {
                let max = limits::SELECT_TABLES;
                return Err(Error::invalid(format!("a statement joins at most {max} tables")));
            }
        }
    }

    fn is_at_bracketed_query(&self) -> bool {
        let brackets =
            (0..limits::SQL_DEPTH).take_while(|&ahead| *self.peek(ahead) == Token::LParen).count();
        self.is_at_query(brackets)
    }

    fn table(&mut self, join: JoinKind) -> Result<Table, Error> {
        let (rows, name) = if *self.peek(0) == Token::LParen {
            if !self.is_at_bracketed_query() {
                return Err(self
                    .error_here("only the first joins can be in brackets; make these a subquery"));
            }
            self.skip(1);
            (Rows::Query(self.subquery()?.into()), String::new())
        } else if self.has_words("json_each") && *self.peek(1) == Token::LParen {
            self.skip(2);
            let arguments = self.arguments()?;
            if !(1..=2).contains(&arguments.len()) {
                return Err(Error::invalid("wrong number of arguments to json_each()"));
            }
            (Rows::Each(arguments), "json_each".to_owned())
        } else {
            let name = self.table_name()?;
            (Rows::Named(name.clone()), name)
        };
        let alias = self.alias()?;
        let columns = if alias.is_some() { self.names_in_brackets()? } else { Vec::new() };
        Ok(Table { rows, label: alias.unwrap_or(name), columns, join, link: Link::Always })
    }

    /// A table's name may have hyphens and start with a digit, and so be several tokens.
    pub(super) fn table_name(&mut self) -> Result<String, Error> {
        let start = self.offset();
        let is_quoted = matches!(self.peek(0), Token::Word(word) if word.quote_style.is_some());
        let mut name = match self.take_name() {
            Some(name) => name,
            None if matches!(self.peek(0), Token::Number(..)) => {
                self.skip(1);
                self.text_since(start).to_owned()
            }
            None => return Err(self.unexpected("a table", &[])),
        };
        let is_part = |tokens: &Self| {
            tokens.word(0).is_some() || matches!(tokens.peek(0), Token::Number(..) | Token::Minus)
        };
        while !is_quoted && self.is_attached() && is_part(self) && name.len() <= limits::NAME_CHARS
        {
            self.skip(1);
            name = self.text_since(start).to_owned();
        }
        Ok(name)
    }

    pub(super) fn terms(&mut self) -> Result<Vec<(Expr, Direction)>, Error> {
        check_terms(self.list(Self::term)?)
    }

    fn term(&mut self) -> Result<(Expr, Direction), Error> {
        let expr = self.expression()?;
        let descends = !self.take_words("ASC") && self.take_words("DESC");
        let are_first = self.take_words("NULLS FIRST");
        let are_last = !are_first && self.take_words("NULLS LAST");
        let nulls_are_largest = if descends { are_first } else { are_last };
        Ok((expr, Direction { descends, nulls_are_largest }))
    }
}

pub(crate) fn stored_table(name: &str) -> Result<TableName, Error> {
    name.parse()
        .map_err(|cause| Error::invalid(format!("there is no table {}: {cause}", quote(name))))
}

fn check_terms<T>(terms: Vec<T>) -> Result<Vec<T>, Error> {
    if terms.len() > limits::SELECT_COLUMNS {
        return Err(Error::invalid(format!(
            "a clause has at most {} terms",
            limits::SELECT_COLUMNS
        )));
    }
    Ok(terms)
}
