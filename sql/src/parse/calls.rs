//! From tokens to the call of a function, with what may follow it: `FILTER`, `WITHIN GROUP` and `OVER`.

use kruh_types::{Error, Scalar};
use sqlparser::tokenizer::Token;

use super::Tokens;
use crate::{
    Expr, Function, Type,
    expr::{Bound, Frame, FrameUnit, Window, WindowClause, WindowFunction},
    functions,
};

impl Tokens<'_> {
    /// `name` is in lower case, and its bracket has been taken.
    pub(super) fn call(&mut self, name: &str) -> Result<Expr, Error> {
        match name {
            "cast" => return self.nested(Self::cast),
            "extract" => return self.nested(Self::extract),
            _ => functions::check_name(name).map_err(|error| self.placed(error, 2))?,
        }
        let is_distinct = self.take_distinct();
        if name == "count" && *self.peek(1) == Token::RParen {
            self.take(&Token::Mul);
        }
        let mut arguments =
            if name == "substring" { self.nested(Self::substring)? } else { self.arguments()? };
        if self.take_words("WITHIN GROUP") {
            self.expect(&Token::LParen)?;
            self.expect_words("ORDER BY")?;
            arguments.insert(0, self.nested(Self::expression)?);
            self.take_words("ASC");
            self.expect(&Token::RParen)?;
        }
        if let Some(function) = functions::window_function(name, arguments.len())? {
            self.expect_words("OVER")?;
            return self.over(function, arguments);
        }
        let mut call = functions::call(name, is_distinct, arguments)?;
        let Expr::Aggregate { function, is_distinct, operands } = &mut call else {
            return Ok(call);
        };
        if self.has_words("FILTER") && *self.peek(1) == Token::LParen {
            self.skip(2);
            self.expect_words("WHERE")?;
            let condition = self.nested(Self::expression)?;
            self.expect(&Token::RParen)?;
            // Every aggregate passes over nulls.
            if operands.is_empty() {
                operands.push(Expr::Literal(Scalar::Integer(1)));
            }
            let value = operands.remove(0);
            operands.insert(
                0,
                Expr::Case(vec![(condition, value)], Expr::Literal(Scalar::Null).into()),
            );
        }
        if self.has_words("OVER") && !matches!(self.peek(1), Token::Comma | Token::EOF) {
            self.skip(1);
            let function =
                WindowFunction::Aggregate { function: *function, is_distinct: *is_distinct };
            return self.over(function, std::mem::take(operands));
        }
        Ok(call)
    }

    /// A list of expressions, and the bracket that closes it.
    pub(super) fn arguments(&mut self) -> Result<Vec<Expr>, Error> {
        if self.take(&Token::RParen) {
            return Ok(Vec::new());
        }
        let arguments = self.nested(|tokens| tokens.list(Self::expression))?;
        self.expect(&Token::RParen)?;
        Ok(arguments)
    }

    fn substring(&mut self) -> Result<Vec<Expr>, Error> {
        let mut arguments = self.list(Self::expression)?;
        if let Some(start) = self.clause("FROM", Self::expression)? {
            arguments.push(start);
            arguments.extend(self.clause("FOR", Self::expression)?);
        }
        self.expect(&Token::RParen)?;
        Ok(arguments)
    }

    fn extract(&mut self) -> Result<Expr, Error> {
        let part = match self.peek(0) {
            Token::Word(word) => word.value.clone(),
            Token::SingleQuotedString(text) => text.clone(),
            _ => return Err(self.unexpected("a part of a date, such as YEAR", &[])),
        };
        self.skip(1);
        self.expect_words("FROM")?;
        let time = self.expression()?;
        self.expect(&Token::RParen)?;
        functions::call("date_part", false, vec![Expr::Literal(Scalar::Text(part.into())), time])
    }

    fn cast(&mut self) -> Result<Expr, Error> {
        let operand = self.expression()?;
        self.expect_words("AS")?;
        let to = self.type_name()?;
        self.expect(&Token::RParen)?;
        Ok(Expr::call(Function::Cast(to), vec![operand]))
    }

    pub(super) fn type_name(&mut self) -> Result<Type, Error> {
        let name = self.word(0).unwrap_or_default().to_ascii_uppercase();
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let to = if has(&["INT"]) && name != "INTERVAL" {
            Type::Integer
        } else if has(&["CHAR", "CLOB", "TEXT"]) {
            Type::Text
        } else if has(&["REAL", "FLOA", "DOUB"]) {
            Type::Real
        } else if has(&["NUMERIC", "DECIMAL", "BOOL"]) {
            Type::Numeric
        } else if name == "DATE" {
            Type::Date
        } else if name == "TIMESTAMP" || name == "DATETIME" {
            Type::Timestamp
        } else {
            let types = ["INTEGER", "REAL", "NUMERIC", "TEXT", "DATE", "TIMESTAMP"];
            return Err(self.unexpected("INTEGER, REAL, NUMERIC, TEXT, DATE or TIMESTAMP", &types));
        };
        self.skip(1);
        // As in SQLite, the rest of `DOUBLE PRECISION` or `DECIMAL(5, 2)` has no effect.
        self.take_words("PRECISION");
        if self.take(&Token::LParen) {
            self.arguments()?;
        }
        Ok(to)
    }

    fn over(&mut self, function: WindowFunction, arguments: Vec<Expr>) -> Result<Expr, Error> {
        let clause = if *self.peek(0) == Token::LParen {
            self.window_clause()?
        } else {
            WindowClause { base: Some(self.name("a window")?), ..WindowClause::default() }
        };
        Ok(Expr::Window(Window { function, arguments, clause }.into()))
    }

    pub(super) fn named_window(&mut self) -> Result<(String, WindowClause), Error> {
        let name = self.name("a name")?;
        self.expect_words("AS")?;
        Ok((name, self.window_clause()?))
    }

    fn window_clause(&mut self) -> Result<WindowClause, Error> {
        self.expect(&Token::LParen)?;
        let clause = self.nested(|tokens| {
            let has_no_base =
                ["PARTITION", "ROWS", "RANGE", "GROUPS"].iter().any(|word| tokens.has_words(word));
            Ok(WindowClause {
                base: if has_no_base { None } else { tokens.take_name() },
                partition: tokens
                    .clause("PARTITION BY", |tokens| tokens.list(Self::expression))?
                    .unwrap_or_default(),
                order: tokens.clause("ORDER BY", Self::terms)?.unwrap_or_default(),
                frame: tokens.frame()?,
            })
        })?;
        self.expect(&Token::RParen)?;
        Ok(clause)
    }

    fn frame(&mut self) -> Result<Option<Frame>, Error> {
        let units =
            [("ROWS", FrameUnit::Rows), ("RANGE", FrameUnit::Range), ("GROUPS", FrameUnit::Groups)];
        let Some((_, unit)) = units.into_iter().find(|(word, _)| self.take_words(word)) else {
            return Ok(None);
        };
        let has_end = self.take_words("BETWEEN");
        let start = self.bound(unit, "UNBOUNDED PRECEDING")?;
        let mut end = Bound::Current;
        if has_end {
            self.expect_words("AND")?;
            end = self.bound(unit, "UNBOUNDED FOLLOWING")?;
        }
        if matches!(
            (&start, &end),
            (Bound::Following(_), Bound::Current)
                | (Bound::Following(_) | Bound::Current, Bound::Preceding(_))
        ) {
            return Err(self.error_here("the frame ends before it starts"));
        }
        if !self.take_words("EXCLUDE NO OTHERS") && self.has_words("EXCLUDE") {
            return Err(self.error_here("`EXCLUDE` is not supported"));
        }
        Ok(Some(Frame { unit, start, end }))
    }

    fn bound(&mut self, unit: FrameUnit, unbounded: &str) -> Result<Bound, Error> {
        if self.take_words(unbounded) {
            return Ok(Bound::Unbounded);
        }
        if self.take_words("CURRENT ROW") {
            return Ok(Bound::Current);
        }
        let distance = match self.peek(0) {
            Token::Number(digits, _) => Scalar::number(digits.as_bytes()),
            _ => None,
        };
        let distance = distance
            .filter(|distance| unit == FrameUnit::Range || matches!(distance, Scalar::Integer(_)));
        let Some(distance) = distance else {
            return Err(
                self.unexpected(&format!("{unbounded}, CURRENT ROW or a whole number"), &[])
            );
        };
        self.skip(1);
        if self.take_words("PRECEDING") {
            return Ok(Bound::Preceding(distance));
        }
        self.expect_words("FOLLOWING")?;
        Ok(Bound::Following(distance))
    }
}
