//! From text to trees. This file has expressions, which it parses by precedence climbing.

mod bare_dates;
mod calls;
mod query;
mod statements;
mod times;
mod tokens;

use kruh_types::{BigInteger, Error, Scalar, limits};
use sqlparser::tokenizer::Token;

pub use self::tokens::place_in;
use self::tokens::too_deep;
pub(crate) use self::{
    query::stored_table,
    tokens::{Tokens, check_limits, is_reserved},
};
use crate::{Expr, Function, Operator, calendar::Times, expr::SubqueryKind, quote};

/// Predicates such as `IS NULL` stack up without any bracket, so the tree below one has its own limit.
const MAX_OPERAND_HEIGHT: usize = 4 * limits::SQL_DEPTH;

/// How tightly an operator binds, as in SQLite.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Precedence {
    Or,
    And,
    Not,
    Equality,
    Comparison,
    Sum,
    Product,
    Concatenation,
    Operand,
}

impl Operator {
    pub(crate) fn precedence(self) -> Precedence {
        match self {
            Self::Or => Precedence::Or,
            Self::And => Precedence::And,
            Self::Equal | Self::NotEqual => Precedence::Equality,
            Self::Less | Self::LessOrEqual | Self::Greater | Self::GreaterOrEqual => {
                Precedence::Comparison
            }
            Self::Add | Self::Subtract => Precedence::Sum,
            Self::Multiply | Self::Divide | Self::Remainder => Precedence::Product,
            Self::Concatenate | Self::JsonAt | Self::ValueAt => Precedence::Concatenation,
        }
    }

    /// The lowest precedence of a right operand: one level tighter, since operators associate to the left.
    pub(crate) fn right_precedence(self) -> Precedence {
        match self.precedence() {
            Precedence::Or => Precedence::And,
            Precedence::And => Precedence::Not,
            Precedence::Not => Precedence::Equality,
            Precedence::Equality => Precedence::Comparison,
            Precedence::Comparison => Precedence::Sum,
            Precedence::Sum => Precedence::Product,
            Precedence::Product => Precedence::Concatenation,
            Precedence::Concatenation | Precedence::Operand => Precedence::Operand,
        }
    }
}

impl Tokens<'_> {
    pub fn expression(&mut self) -> Result<Expr, Error> {
        self.subexpression(Precedence::Or)
    }

    /// An expression whose operators have this precedence or a higher one.
    fn subexpression(&mut self, lowest: Precedence) -> Result<Expr, Error> {
        let mut first = self.operand()?;
        while self.take(&Token::DoubleColon) {
            first =
                Expr::call(Function::Cast(self.type_name()?), vec![self.checked_height(first)?]);
        }
        let mut links = Vec::new();
        loop {
            if let Some(operator) = self.operator()
                && operator.precedence() >= lowest
            {
                self.skip(1);
                let right = self.subexpression(operator.right_precedence())?;
                if Times::AS_WRITTEN.makes_operation(&right, operator)
                    || (links.is_empty() && Times::AS_WRITTEN.makes_operation(&first, operator))
                {
                    let left =
                        self.checked_height(Expr::chain(first, std::mem::take(&mut links)))?;
                    first = self.time_operation(left, operator, right);
                } else {
                    links.push((operator, right));
                }
            } else if lowest <= Precedence::Equality && self.is_at_predicate() {
                let subject = Expr::chain(first, std::mem::take(&mut links));
                first = self.predicate(self.checked_height(subject)?)?;
            } else {
                return Ok(Expr::chain(first, links));
            }
        }
    }

    fn operator(&self) -> Option<Operator> {
        Some(match self.peek(0) {
            Token::Plus => Operator::Add,
            Token::Minus => Operator::Subtract,
            Token::Mul => Operator::Multiply,
            Token::Div => Operator::Divide,
            Token::Mod => Operator::Remainder,
            Token::StringConcat => Operator::Concatenate,
            Token::Arrow => Operator::JsonAt,
            Token::LongArrow => Operator::ValueAt,
            Token::Eq | Token::DoubleEq => Operator::Equal,
            Token::Neq => Operator::NotEqual,
            Token::Lt => Operator::Less,
            Token::LtEq => Operator::LessOrEqual,
            Token::Gt => Operator::Greater,
            Token::GtEq => Operator::GreaterOrEqual,
            _ if self.has_words("AND") => Operator::And,
            _ if self.has_words("OR") => Operator::Or,
            _ => return None,
        })
    }

    fn is_at_predicate(&self) -> bool {
        let words = ["IS", "ISNULL", "NOTNULL", "NOT", "BETWEEN", "IN", "LIKE", "ILIKE", "GLOB"];
        words.iter().any(|word| self.has_words(word))
    }

    fn predicate(&mut self, subject: Expr) -> Result<Expr, Error> {
        if self.take_words("IS") {
            return self.predicate_after_is(subject);
        }
        let is_negated = self.take_words("NOT") || self.has_words("NOTNULL");
        let mut operands = vec![subject];
        let function =
            if self.take_words("NULL") || self.take_words("ISNULL") || self.take_words("NOTNULL") {
                Function::IsNull
            } else if self.take_words("BETWEEN") {
                operands.push(self.subexpression(Precedence::Comparison)?);
                self.expect_words("AND")?;
                operands.push(self.subexpression(Precedence::Comparison)?);
                Times::AS_WRITTEN.align(&mut operands);
                Function::Between
            } else if self.take_words("IN") {
                self.expect(&Token::LParen)?;
                if self.is_at_query(0) {
                    let membership =
                        Expr::Subquery(SubqueryKind::In, self.subquery()?.into(), operands);
                    return Ok(negated_if(is_negated, membership));
                }
                operands.extend(self.arguments()?);
                Function::In
            } else if self.take_words("GLOB") {
                operands.push(self.subexpression(Precedence::Comparison)?);
                Function::Glob
            } else if self.take_words("LIKE") || self.take_words("ILIKE") {
                operands.push(self.subexpression(Precedence::Comparison)?);
                operands.extend(self.escape()?);
                Function::Like
            } else {
                let keywords = ["BETWEEN", "IN", "LIKE", "GLOB", "NULL"];
                return Err(self.unexpected("BETWEEN, IN, LIKE, GLOB or NULL", &keywords));
            };
        Ok(negated_if(is_negated, Expr::call(function, operands)))
    }

    fn predicate_after_is(&mut self, subject: Expr) -> Result<Expr, Error> {
        let has_not = self.take_words("NOT");
        let has_distinct_from = self.take_words("DISTINCT FROM");
        let predicate = match self.subexpression(Precedence::Comparison)? {
            Expr::Literal(Scalar::Null) => Expr::call(Function::IsNull, vec![subject]),
            other => Expr::call(Function::Is, vec![subject, other]),
        };
        Ok(negated_if(has_not != has_distinct_from, predicate))
    }

    fn escape(&mut self) -> Result<Option<Expr>, Error> {
        if !self.take_words("ESCAPE") {
            return Ok(None);
        }
        match self.peek(0) {
            Token::SingleQuotedString(text) if text.chars().count() == 1 => {
                self.operand().map(Some)
            }
            _ => Err(self.unexpected("one character in 'quotes'", &[])),
        }
    }

    fn operand(&mut self) -> Result<Expr, Error> {
        if let Some(literal) = self.literal()? {
            return Ok(literal);
        }
        if let Some(operand) = self.time_operand()? {
            return Ok(operand);
        }
        if let Some(parameter) = self.parameter()? {
            return Ok(parameter);
        }
        if self.take_words("EXISTS") {
            self.expect(&Token::LParen)?;
            return Ok(Expr::Subquery(SubqueryKind::Exists, self.subquery()?.into(), Vec::new()));
        }
        if self.take(&Token::LParen) {
            if self.is_at_query(0) {
                return Ok(Expr::Subquery(
                    SubqueryKind::Value,
                    self.subquery()?.into(),
                    Vec::new(),
                ));
            }
            let inner = self.nested(Self::expression)?;
            if *self.peek(0) == Token::Comma {
                return Err(self.error_here(
                    "a row of several values is not supported; compare them one by one",
                ));
            }
            self.expect(&Token::RParen)?;
            return Ok(inner);
        }
        if self.take(&Token::Plus) {
            return Ok(match self.nested(Self::operand)? {
                literal @ Expr::Literal(_) => literal,
                other => Expr::call(Function::Plus, vec![other]),
            });
        }
        if self.take(&Token::Minus) {
            return Ok(Expr::call(Function::Negate, vec![self.nested(Self::operand)?]));
        }
        if self.take_words("NOT") {
            let operand = self.nested(|tokens| tokens.subexpression(Precedence::Not))?;
            return Ok(Expr::call(Function::Not, vec![operand]));
        }
        if self.take_words("CASE") {
            return self.nested(Self::case);
        }
        self.column_or_call()
    }

    fn literal(&mut self) -> Result<Option<Expr>, Error> {
        let literal = match (self.peek(0), self.peek(1)) {
            (Token::Number(_, false), _) => return self.number("").map(Some),
            // The sign is part of the literal, so that `IN (-1, 2)` is a list of literals.
            (Token::Minus, Token::Number(_, false)) => {
                self.skip(1);
                return self.number("-").map(Some);
            }
            (Token::SingleQuotedString(text), _) => {
                Expr::Literal(Scalar::Text(text.clone().into()))
            }
            _ if self.has_words("NULL") => Expr::Literal(Scalar::Null),
            _ if self.has_words("TRUE") => Expr::Boolean(true),
            _ if self.has_words("FALSE") => Expr::Boolean(false),
            _ => return Ok(None),
        };
        self.skip(1);
        Ok(Some(literal))
    }

    fn number(&mut self, sign: &str) -> Result<Expr, Error> {
        bare_dates::refuse_date(self.text_ahead(), self.follows_comparison())?;
        let mut digits = format!("{sign}{}", self.peek(0));
        self.skip(1);
        if self.is_attached()
            && let Some(suffix) = self.word(0)
        {
            digits.push_str(suffix);
        }
        if let Some(number) = Scalar::number(digits.as_bytes()) {
            return Ok(Expr::Literal(number));
        }
        let cause = if digits[sign.len()..].bytes().all(|byte| byte.is_ascii_digit()) {
            format!("has more than {} digits; as text it needs 'quotes'", BigInteger::MAX_DIGITS)
        } else {
            "is no number; as a name it needs \"quotes\"".to_owned()
        };
        Err(Error::invalid(format!("{} {cause}", quote(digits))))
    }

    /// Parameters are numbered as in SQLite: a new one gets the number after the highest so far.
    fn parameter(&mut self) -> Result<Option<Expr>, Error> {
        let (name, tokens) = match (self.peek(0), self.peek(1)) {
            (Token::Placeholder(text), _) => (text[1..].to_owned(), 1),
            (Token::Colon | Token::AtSign, Token::Word(word)) => (word.value.clone(), 2),
            _ => return Ok(None),
        };
        let known = &self.mentions.parameters;
        let is_number = name.bytes().all(|byte| byte.is_ascii_digit());
        let place = match name.parse::<usize>() {
            _ if name.is_empty() => known.len(),
            Ok(number) => number.wrapping_sub(1),
            Err(_) if is_number => usize::MAX,
            Err(_) => {
                known.iter().position(|own| own.as_ref() == Some(&name)).unwrap_or(known.len())
            }
        };
        if place >= limits::SQL_PARAMETERS {
            return Err(self.error_here(&format!(
                "parameters are numbered from 1 to {}",
                limits::SQL_PARAMETERS
            )));
        }
        if place >= known.len() {
            self.mentions.parameters.resize(place, None);
            self.mentions.parameters.push((!is_number).then_some(name));
        }
        self.skip(tokens);
        Ok(Some(Expr::Parameter(place)))
    }

    fn column_or_call(&mut self) -> Result<Expr, Error> {
        let start = self.offset();
        let name = self.name("an expression")?;
        if self.take(&Token::LParen) {
            return self.call(&name.to_ascii_lowercase());
        }
        let mut path = Vec::new();
        while self.take(&Token::Period) {
            let Token::Word(field) = self.peek(0).clone() else {
                return Err(self.unexpected("a column", &[]));
            };
            self.skip(1);
            path.push(field.value);
        }
        if path.is_empty() {
            self.mention_name(&name, start);
            return Ok(Expr::named(&name));
        }
        let rest = path.join(".");
        self.mention_name(&rest, start);
        self.mention_name(&format!("{name}.{rest}"), start);
        Ok(Expr::Qualified(name, rest))
    }

    fn case(&mut self) -> Result<Expr, Error> {
        let subject = if self.has_words("WHEN") { None } else { Some(self.expression()?) };
        let mut branches = Vec::new();
        while branches.is_empty() || self.has_words("WHEN") {
            self.expect_words("WHEN")?;
            let condition = self.expression()?;
            self.expect_words("THEN")?;
            branches.push((condition, self.expression()?));
        }
        let otherwise =
            if self.take_words("ELSE") { self.expression()? } else { Expr::Literal(Scalar::Null) };
        self.expect_words("END")?;
        let Some(subject) = subject else { return Ok(Expr::Case(branches, otherwise.into())) };
        let mut operands = vec![subject];
        for (value, result) in branches {
            operands.extend([value, result]);
        }
        operands.push(otherwise);
        Ok(Expr::call(Function::Switch, operands))
    }

    /// The heights of nested subqueries add up, so each may have less than the one around it.
    fn checked_height(&self, operand: Expr) -> Result<Expr, Error> {
        let most = MAX_OPERAND_HEIGHT / (1 + self.subqueries);
        if operand.height() > most { Err(too_deep()) } else { Ok(operand) }
    }
}

fn negated_if(is_negated: bool, expr: Expr) -> Expr {
    if is_negated { Expr::call(Function::Not, vec![expr]) } else { expr }
}
