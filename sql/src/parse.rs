//! From tokens to the tree of an expression, by precedence climbing.

use kruh_types::{BigInteger, Error, Scalar, limits};
use sqlparser::tokenizer::Token;

use crate::{
    Expr, Function, Operator, Type, dates, functions, quote,
    tokens::{Tokens, too_deep},
};

/// Tests such as `IS NULL` stack up without any bracket, so the tree below one is measured.
const TALLEST_OPERAND: usize = 4 * limits::SQL_DEPTH;

/// How tightly an operator binds, as in SQLite.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Rank {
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
    /// Its own rank, and the lowest that its right operand may have.
    pub(crate) fn ranks(self) -> (Rank, Rank) {
        match self {
            Self::Or => (Rank::Or, Rank::And),
            Self::And => (Rank::And, Rank::Not),
            Self::Equal | Self::NotEqual => (Rank::Equality, Rank::Comparison),
            Self::Less | Self::LessOrEqual | Self::Greater | Self::GreaterOrEqual => {
                (Rank::Comparison, Rank::Sum)
            }
            Self::Add | Self::Subtract => (Rank::Sum, Rank::Product),
            Self::Multiply | Self::Divide | Self::Remainder => (Rank::Product, Rank::Concatenation),
            Self::Concatenate => (Rank::Concatenation, Rank::Operand),
        }
    }
}

impl Tokens<'_> {
    pub fn expression(&mut self) -> Result<Expr, Error> {
        self.at_least(Rank::Or)
    }

    /// An expression whose operators have this rank or a higher one.
    fn at_least(&mut self, lowest: Rank) -> Result<Expr, Error> {
        let (mut first, mut links) = (self.operand()?, Vec::new());
        loop {
            if let Some(operator) = self.operator().filter(|next| next.ranks().0 >= lowest) {
                self.skip(1);
                links.push((operator, self.at_least(operator.ranks().1)?));
            } else if lowest <= Rank::Equality && self.is_at_test() {
                first = self.test(Expr::chain(first, std::mem::take(&mut links)))?;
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

    fn is_at_test(&self) -> bool {
        let words = ["IS", "ISNULL", "NOTNULL", "NOT", "BETWEEN", "IN", "LIKE", "GLOB"];
        words.iter().any(|word| self.has_words(word))
    }

    fn test(&mut self, subject: Expr) -> Result<Expr, Error> {
        if subject.height() > TALLEST_OPERAND {
            return Err(too_deep());
        }
        if self.take_words("IS") {
            return self.identity(subject);
        }
        let is_negated = self.take_words("NOT") || self.has_words("NOTNULL");
        let mut operands = vec![subject];
        let function = if ["NULL", "ISNULL", "NOTNULL"].iter().any(|word| self.take_words(word)) {
            Function::IsNull
        } else if self.take_words("BETWEEN") {
            operands.push(self.at_least(Rank::Comparison)?);
            self.expect_words("AND")?;
            operands.push(self.at_least(Rank::Comparison)?);
            Function::Between
        } else if self.take_words("IN") {
            self.expect(&Token::LParen)?;
            operands.extend(self.arguments()?);
            Function::In
        } else if self.take_words("GLOB") {
            operands.push(self.at_least(Rank::Comparison)?);
            Function::Glob
        } else if self.take_words("LIKE") {
            operands.push(self.at_least(Rank::Comparison)?);
            operands.extend(self.escape()?);
            Function::Like
        } else {
            let keywords = ["BETWEEN", "IN", "LIKE", "GLOB", "NULL"];
            return Err(self.unexpected("BETWEEN, IN, LIKE, GLOB or NULL", &keywords));
        };
        Ok(negated_if(is_negated, Expr::call(function, operands)))
    }

    /// What follows `IS`.
    fn identity(&mut self, subject: Expr) -> Result<Expr, Error> {
        let is_negated = self.take_words("NOT") != self.take_words("DISTINCT FROM");
        let test = match self.at_least(Rank::Comparison)? {
            Expr::Literal(Scalar::Null) => Expr::call(Function::IsNull, vec![subject]),
            other => Expr::call(Function::Is, vec![subject, other]),
        };
        Ok(negated_if(is_negated, test))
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
        if self.take(&Token::LParen) {
            let inner = self.nested(Self::expression)?;
            return self.expect(&Token::RParen).map(|()| inner);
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
            return Ok(negated_if(true, self.nested(|tokens| tokens.at_least(Rank::Not))?));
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
        dates::refuse_date(self.text_ahead(), self.follows_comparison())?;
        let mut digits = format!("{sign}{}", self.peek(0));
        self.skip(1);
        digits.push_str(self.word(0).filter(|_| self.is_attached()).unwrap_or_default());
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

    fn column_or_call(&mut self) -> Result<Expr, Error> {
        let name = self.take_name().ok_or_else(|| self.unexpected("an expression", &[]))?;
        if self.take(&Token::Period) {
            let Token::Word(column) = self.peek(0).clone() else {
                return Err(self.unexpected("a column", &[]));
            };
            self.skip(1);
            return Ok(Expr::Qualified(name, column.value));
        }
        if !self.take(&Token::LParen) {
            return Ok(Expr::named(&name));
        }
        let name = name.to_ascii_lowercase();
        if name == "cast" {
            return self.nested(Self::cast);
        }
        functions::check_name(&name)?;
        let is_distinct = !self.take_words("ALL") && self.take_words("DISTINCT");
        if name == "count" && *self.peek(1) == Token::RParen {
            self.take(&Token::Mul);
        }
        functions::call(&name, is_distinct, self.arguments()?)
    }

    /// Expressions up to and with a closing bracket.
    fn arguments(&mut self) -> Result<Vec<Expr>, Error> {
        if self.take(&Token::RParen) {
            return Ok(Vec::new());
        }
        let arguments = self.nested(|tokens| tokens.list(Self::expression))?;
        self.expect(&Token::RParen).map(|()| arguments)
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
        let branches = branches.into_iter().flat_map(|(value, result)| [value, result]);
        let operands = [subject].into_iter().chain(branches).chain([otherwise]);
        Ok(Expr::call(Function::Switch, operands.collect()))
    }

    fn cast(&mut self) -> Result<Expr, Error> {
        let operand = self.expression()?;
        self.expect_words("AS")?;
        let name = self.word(0).unwrap_or_default().to_ascii_uppercase();
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let to = match () {
            () if has(&["INT"]) => Type::Integer,
            () if has(&["CHAR", "CLOB", "TEXT"]) => Type::Text,
            () if has(&["REAL", "FLOA", "DOUB"]) => Type::Real,
            () if has(&["NUMERIC", "DECIMAL", "BOOL"]) => Type::Numeric,
            () => {
                let types = ["INTEGER", "REAL", "NUMERIC", "TEXT"];
                return Err(self.unexpected("INTEGER, REAL, NUMERIC or TEXT", &types));
            }
        };
        self.skip(1);
        // As in SQLite, the rest of `DOUBLE PRECISION` or `DECIMAL(5, 2)` has no effect.
        self.take_words("PRECISION");
        if self.take(&Token::LParen) {
            self.arguments()?;
        }
        self.expect(&Token::RParen)?;
        Ok(Expr::call(Function::Cast(to), vec![operand]))
    }
}

fn negated_if(is_negated: bool, expr: Expr) -> Expr {
    if is_negated { Expr::call(Function::Not, vec![expr]) } else { expr }
}
