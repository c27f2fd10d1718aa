//! The syntax of dates and times.

use kruh_types::{Error, Scalar};
use sqlparser::tokenizer::Token;

use super::Tokens;
use crate::{
    Expr, Function, Operator, Type,
    calendar::{self, DateFunction, Times, Unit, is_interval},
    quote,
};

impl Tokens<'_> {
    /// `DATE '…'`, `TIMESTAMP '…'`, `INTERVAL …`, or a word for the present time.
    pub(super) fn time_operand(&mut self) -> Result<Option<Expr>, Error> {
        let Some(word) = self.word(0).map(str::to_ascii_uppercase) else { return Ok(None) };
        let now = || vec![Expr::call(Function::Date(DateFunction::Now), Vec::new())];
        let operand = match (word.as_str(), self.peek(1).clone()) {
            ("DATE" | "TIMESTAMP", Token::SingleQuotedString(text)) => {
                let to = if word == "DATE" { Type::Date } else { Type::Timestamp };
                self.skip(1);
                let literal = Scalar::Text(text.clone().into());
                if calendar::cast(&literal, to).is_none() {
                    return Err(self.error_here(&format!(
                        "{} is no date; write it as '2024-12-31'",
                        quote(text)
                    )));
                }
                Expr::call(Function::Cast(to), vec![Expr::Literal(literal)])
            }
            (
                "INTERVAL",
                Token::SingleQuotedString(_)
                | Token::Number(..)
                | Token::LParen
                | Token::Placeholder(_),
            ) => {
                self.skip(1);
                return self.interval().map(Some);
            }
            ("CURRENT_DATE", _) => Expr::call(Function::Cast(Type::Date), now()),
            ("CURRENT_TIME", _) => Expr::call(Function::Date(DateFunction::Time), now()),
            ("CURRENT_TIMESTAMP", _) => {
                let whole_seconds = Expr::call(Function::Date(DateFunction::DateTime), now());
                Expr::call(Function::Cast(Type::Timestamp), vec![whole_seconds])
            }
            _ => return Ok(None),
        };
        self.skip(1);
        Ok(Some(operand))
    }

    fn interval(&mut self) -> Result<Expr, Error> {
        let mut amount = self.nested(Self::operand)?;
        let mut unit = self.word(0).filter(|word| Unit::named(word).is_some()).map(str::to_owned);
        self.skip(unit.is_some().into());
        if let Expr::Literal(Scalar::Text(text)) = &amount {
            let text = String::from_utf8_lossy(text).into_owned();
            let (number, word) = text.trim().split_once(' ').unwrap_or((&text, ""));
            unit = if word.is_empty() { unit } else { Some(word.trim().to_owned()) };
            amount = Expr::Literal(Scalar::number(number.as_bytes()).unwrap_or(Scalar::Null));
        }
        match unit
            .filter(|unit| Unit::named(unit).is_some() && amount.literal() != Some(&Scalar::Null))
        {
            Some(unit) => {
                self.loose_intervals += 1;
                Ok(Expr::call(Function::Date(DateFunction::Interval), vec![amount, text(&unit)]))
            }
            None => {
                Err(self
                    .error_here("an interval is one number and one unit, as in INTERVAL '3 days'"))
            }
        }
    }

    /// `left operator right`, where one of the two is known to be a date, a time or an interval.
    pub(super) fn time_operation(&mut self, left: Expr, operator: Operator, right: Expr) -> Expr {
        let uses_interval = match operator {
            Operator::Add => is_interval(&left) || is_interval(&right),
            _ => operator == Operator::Subtract && is_interval(&right),
        };
        self.loose_intervals -= usize::from(uses_interval);
        Times::AS_WRITTEN.operation(left, operator, right)
    }
}

fn text(text: &str) -> Expr {
    Expr::Literal(Scalar::Text(text.to_owned().into()))
}
