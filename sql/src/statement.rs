//! A `SELECT` as it is written, and its parser.

use kruh_types::{Error, Scalar, TableName, limits};
use sqlparser::tokenizer::Token;

use crate::{Expr, Slots, convert::strict_number, quote, tokens::Tokens};

/// What a misspelt word between clauses may have been meant as.
const CLAUSE_WORDS: [&str; 15] = [
    "FROM", "JOIN", "LEFT", "INNER", "WHERE", "GROUP", "HAVING", "ORDER", "DESC", "LIMIT",
    "OFFSET", "STOP", "BETWEEN", "LIKE", "DISTINCT",
];
/// Words that can be names, but not an alias without `AS`.
const JOIN_WORDS: [&str; 5] = ["CROSS", "INNER", "LEFT", "OUTER", "STOP AFTER"];
const OTHER_STATEMENTS: [&str; 8] =
    ["ALTER", "CREATE", "DELETE", "DROP", "INSERT", "PRAGMA", "REPLACE", "UPDATE"];

#[derive(Debug, Default)]
pub struct Statement {
    pub is_distinct: bool,
    pub items: Vec<Item>,
    pub tables: Vec<Table>,
    pub filter: Option<Expr>,
    pub groups: Vec<Expr>,
    pub having: Option<Expr>,
    pub order: Vec<(Expr, Direction)>,
    pub limit: Option<u64>,
    pub offset: u64,
}

#[derive(Debug)]
pub enum Item {
    /// `*`, or `table.*`.
    All(Option<String>),
    One {
        expr: Expr,
        alias: Option<String>,
        text: String,
    },
}

#[derive(Debug)]
pub struct Table {
    pub name: TableName,
    /// The table's alias, or else its name as written.
    pub label: String,
    /// The table is the right side of a `LEFT JOIN`.
    pub is_optional: bool,
    pub link: Link,
}

/// How a table is joined to those before it.
#[derive(Debug)]
pub enum Link {
    Always,
    On(Expr),
    Using(Vec<String>),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Direction {
    pub descends: bool,
    /// Nulls count as larger than any value, and not as smaller.
    pub nulls_are_largest: bool,
}

impl Statement {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let statement = Tokens::new(text)?.statement()?;
        let terms = [statement.items.len(), statement.groups.len(), statement.order.len()];
        if terms.iter().any(|&terms| terms > limits::SELECT_COLUMNS) {
            let max = limits::SELECT_COLUMNS;
            return Err(Error::invalid(format!("a clause has at most {max} terms")));
        }
        if statement.tables.len() > limits::SELECT_TABLES {
            let max = limits::SELECT_TABLES;
            return Err(Error::invalid(format!("a statement joins at most {max} tables")));
        }
        Ok(statement)
    }

    /// The columns that the statement names, with or without a table.
    pub fn names(&self) -> Vec<&str> {
        let mut exprs = Vec::new();
        let mut names = Vec::new();
        for table in &self.tables {
            match &table.link {
                Link::Always => {}
                Link::On(condition) => exprs.push(condition),
                Link::Using(columns) => names.extend(columns.iter().map(String::as_str)),
            }
        }
        for item in &self.items {
            if let Item::One { expr, .. } = item {
                exprs.push(expr);
            }
        }
        exprs.extend(self.filter.iter().chain(&self.groups).chain(&self.having));
        exprs.extend(self.order.iter().map(|(expr, _)| expr));
        for expr in exprs.into_iter().flat_map(Expr::descendants) {
            if let Expr::Column(name) | Expr::Qualified(_, name) = expr {
                names.push(name);
            }
        }
        names
    }

    pub fn aliases(&self) -> impl Iterator<Item = &str> {
        self.items.iter().filter_map(|item| match item {
            Item::One { alias, .. } => alias.as_deref(),
            Item::All(_) => None,
        })
    }

    /// Whether a `*` stands for the columns of the table at this place in `FROM`.
    pub fn selects_all_of(&self, table: usize) -> bool {
        let is_meant = |label: &String| label.eq_ignore_ascii_case(&self.tables[table].label);
        self.items.iter().any(|item| matches!(item, Item::All(of) if of.iter().all(is_meant)))
    }
}

impl Tokens<'_> {
    fn statement(&mut self) -> Result<Statement, Error> {
        if let Some(word) = OTHER_STATEMENTS.iter().find(|word| self.has_words(word)) {
            return Err(Error::invalid(format!("`{word}` is not supported; only SELECT is")));
        }
        if let Some(word) = ["DESCRIBE", "SHOW"].iter().find(|word| self.has_words(word)) {
            return Err(Error::invalid(format!(
                "`{word}` is not supported; `kruh tables` lists the tables, and a SELECT * with \
                 LIMIT 1 shows the columns of one"
            )));
        }
        if *self.peek(0) == Token::LBrace {
            return Err(Error::invalid("a statement is plain SQL, and this looks like JSON"));
        }
        if self.has_words("EXPLAIN") {
            return Err(Error::invalid(
                "`EXPLAIN` is not supported; run the SELECT with --explain",
            ));
        }
        self.expect_words("SELECT")?;
        if self.has_words("TOP") && matches!(self.peek(1), Token::Number(..)) {
            return Err(Error::invalid("`TOP` is not supported; end the SELECT with LIMIT"));
        }
        let is_distinct = self.take_distinct();
        let mut statement = Statement {
            is_distinct,
            items: self.list(Self::item)?,
            tables: self.clause("FROM", Self::tables)?.unwrap_or_default(),
            filter: self.clause("WHERE", Self::expression)?,
            groups: self
                .clause("GROUP BY", |tokens| tokens.list(Self::expression))?
                .unwrap_or_default(),
            having: self.clause("HAVING", Self::expression)?,
            order: self.clause("ORDER BY", |tokens| tokens.list(Self::term))?.unwrap_or_default(),
            ..Statement::default()
        };
        let mut has_offset = false;
        if self.take_words("LIMIT") || self.take_words("STOP AFTER") {
            statement.limit = self.count()?;
            has_offset = self.take(&Token::Comma);
            if has_offset {
                statement.offset = statement.limit.unwrap_or(0);
                statement.limit = self.count()?;
            }
        }
        if !has_offset && self.take_words("OFFSET") {
            statement.offset = self.count()?.unwrap_or(0);
        }
        while self.take(&Token::SemiColon) {}
        self.expect_end("the next clause or the end", &CLAUSE_WORDS)?;
        Ok(statement)
    }

    fn clause<T>(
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

    fn item(&mut self) -> Result<Item, Error> {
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
        Ok(Item::One { expr, text, alias: self.alias()? })
    }

    fn alias(&mut self) -> Result<Option<String>, Error> {
        if self.take_words("AS") {
            if let Token::SingleQuotedString(name) = self.peek(0).clone() {
                self.skip(1);
                return Ok(Some(name));
            }
            return self.take_name().map(Some).ok_or_else(|| self.unexpected("a name", &[]));
        }
        let ends_item = matches!(self.peek(1), Token::Comma | Token::EOF)
            || self.word(1).is_some_and(|word| word.eq_ignore_ascii_case("FROM"));
        let starts_unsupported = self.is_at_unsupported_word() && !ends_item;
        let starts_join = JOIN_WORDS.iter().any(|words| self.has_words(words));
        let starts_offset = self.has_words("OFFSET") && matches!(self.peek(1), Token::Number(..));
        if starts_unsupported || starts_join || starts_offset {
            return Ok(None);
        }
        Ok(self.take_name())
    }

    fn tables(&mut self) -> Result<Vec<Table>, Error> {
        let mut tables = vec![self.table(false)?];
        loop {
            let is_optional = self.take_words("LEFT OUTER") || self.take_words("LEFT");
            if is_optional || self.take_words("INNER") || self.take_words("CROSS") {
                self.expect_words("JOIN")?;
            } else if !(self.take(&Token::Comma) || self.take_words("JOIN")) {
                return Ok(tables);
            }
            let mut table = self.table(is_optional)?;
            if self.take_words("ON") {
                table.link = Link::On(self.expression()?);
            } else if self.take_words("USING") {
                self.expect(&Token::LParen)?;
                let name = |tokens: &mut Self| {
                    tokens.take_name().ok_or_else(|| tokens.unexpected("a column", &[]))
                };
                table.link = Link::Using(self.list(name)?);
                self.expect(&Token::RParen)?;
            }
            tables.push(table);
        }
    }

    /// A table's name may have hyphens and start with a digit, and so be several tokens.
    fn table(&mut self, is_optional: bool) -> Result<Table, Error> {
        if *self.peek(0) == Token::LParen {
            return Err(Error::invalid("a subquery or bracket in FROM is not supported"));
        }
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
        while !is_quoted && self.is_attached() && is_part(self) {
            self.skip(1);
            name = self.text_since(start).to_owned();
            if name.len() > limits::NAME_CHARS {
                break;
            }
        }
        let parsed = name.parse().map_err(|cause| {
            Error::invalid(format!("there is no table {}: {cause}", quote(&name)))
        })?;
        let label = self.alias()?.unwrap_or(name);
        Ok(Table { name: parsed, label, is_optional, link: Link::Always })
    }

    fn term(&mut self) -> Result<(Expr, Direction), Error> {
        let expr = self.expression()?;
        let descends = !self.take_words("ASC") && self.take_words("DESC");
        let are_first = self.take_words("NULLS FIRST");
        let are_last = !are_first && self.take_words("NULLS LAST");
        let nulls_are_largest = if descends { are_first } else { are_last };
        Ok((expr, Direction { descends, nulls_are_largest }))
    }

    /// A number of rows, or `None` for a negative one, which means no limit.
    fn count(&mut self) -> Result<Option<u64>, Error> {
        let expr = self.expression()?;
        match strict_number(&expr.evaluate(&Slots::new(&[]))) {
            Scalar::Integer(count) if expr.is_constant() => Ok(count.try_into().ok()),
            Scalar::BigInteger(count) if expr.is_constant() => {
                Ok((count.nearest_real() > 0.0).then_some(u64::MAX))
            }
            Scalar::Real(count) if expr.is_constant() && count.fract() == 0.0 => {
                Ok((count >= 0.0).then_some(count as u64))
            }
            _ => Err(Error::invalid(format!(
                "LIMIT, OFFSET and STOP AFTER take a whole number, and {} is none",
                quote(expr)
            ))),
        }
    }
}
