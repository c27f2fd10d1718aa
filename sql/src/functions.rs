//! The functions' names, and how many arguments each takes.

use std::ops::RangeInclusive;

use kruh_types::Error;

use crate::{Expr, Function, quote, suggestion};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Aggregate {
    Count,
    Sum,
    Total,
    Avg,
    Min,
    Max,
    Concat,
}

/// The functions that are null for text that is not a number as a whole.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Math {
    Acos,
    Asin,
    Atan,
    Atan2,
    Ceil,
    Cos,
    Degrees,
    Exp,
    Floor,
    Ln,
    Log,
    Log2,
    Mod,
    Pi,
    Pow,
    Radians,
    Sin,
    Tan,
    Trunc,
}

const MANY: usize = usize::MAX;

type Signature<F> = (&'static str, F, RangeInclusive<usize>);

const AGGREGATES: &[Signature<Aggregate>] = &[
    ("avg", Aggregate::Avg, 1..=1),
    ("count", Aggregate::Count, 0..=1),
    ("group_concat", Aggregate::Concat, 1..=2),
    ("max", Aggregate::Max, 1..=1),
    ("min", Aggregate::Min, 1..=1),
    ("sum", Aggregate::Sum, 1..=1),
    ("total", Aggregate::Total, 1..=1),
];

/// A function with two names is printed by the first, which must take whatever arguments the second does.
const SCALARS: &[Signature<Function>] = &[
    ("abs", Function::Abs, 1..=1),
    ("acos", Function::Math(Math::Acos), 1..=1),
    ("asin", Function::Math(Math::Asin), 1..=1),
    ("atan", Function::Math(Math::Atan), 1..=1),
    ("atan2", Function::Math(Math::Atan2), 2..=2),
    ("ceil", Function::Math(Math::Ceil), 1..=1),
    ("ceiling", Function::Math(Math::Ceil), 1..=1),
    ("char", Function::Char, 0..=MANY),
    ("coalesce", Function::Coalesce, 2..=MANY),
    ("concat", Function::Concat, 1..=MANY),
    ("concat_ws", Function::ConcatWith, 2..=MANY),
    ("cos", Function::Math(Math::Cos), 1..=1),
    ("degrees", Function::Math(Math::Degrees), 1..=1),
    ("exp", Function::Math(Math::Exp), 1..=1),
    ("floor", Function::Math(Math::Floor), 1..=1),
    ("hex", Function::Hex, 1..=1),
    ("ifnull", Function::Coalesce, 2..=2),
    ("iif", Function::If, 3..=3),
    ("instr", Function::Instr, 2..=2),
    ("length", Function::Length, 1..=1),
    ("ln", Function::Math(Math::Ln), 1..=1),
    ("log", Function::Math(Math::Log), 1..=2),
    ("log10", Function::Math(Math::Log), 1..=1),
    ("log2", Function::Math(Math::Log2), 1..=1),
    ("lower", Function::Lower, 1..=1),
    ("ltrim", Function::TrimStart, 1..=2),
    ("max", Function::Max, 2..=MANY),
    ("min", Function::Min, 2..=MANY),
    ("mod", Function::Math(Math::Mod), 2..=2),
    ("nullif", Function::NullIf, 2..=2),
    ("octet_length", Function::OctetLength, 1..=1),
    ("pi", Function::Math(Math::Pi), 0..=0),
    ("pow", Function::Math(Math::Pow), 2..=2),
    ("power", Function::Math(Math::Pow), 2..=2),
    ("radians", Function::Math(Math::Radians), 1..=1),
    ("replace", Function::Replace, 3..=3),
    ("round", Function::Round, 1..=2),
    ("rtrim", Function::TrimEnd, 1..=2),
    ("sign", Function::Sign, 1..=1),
    ("sin", Function::Math(Math::Sin), 1..=1),
    ("sqrt", Function::Sqrt, 1..=1),
    ("substr", Function::Substr, 2..=3),
    ("substring", Function::Substr, 2..=3),
    ("tan", Function::Math(Math::Tan), 1..=1),
    ("trim", Function::Trim, 1..=2),
    ("trunc", Function::Math(Math::Trunc), 1..=1),
    ("typeof", Function::TypeOf, 1..=1),
    ("unicode", Function::Unicode, 1..=1),
    ("upper", Function::Upper, 1..=1),
];

fn names() -> impl Iterator<Item = &'static str> {
    AGGREGATES.iter().map(|(name, ..)| *name).chain(SCALARS.iter().map(|(name, ..)| *name))
}

/// `name` is in lower case.
pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    if names().any(|known| known == name) {
        return Ok(());
    }
    let hint = suggestion(name, names());
    Err(Error::invalid(format!("there is no function {}{hint}", quote(name))))
}

pub(crate) fn call(name: &str, is_distinct: bool, operands: Vec<Expr>) -> Result<Expr, Error> {
    fn find<F: Copy>(signatures: &[Signature<F>], name: &str, operands: usize) -> Option<F> {
        let fits =
            |(known, _, counts): &&Signature<F>| *known == name && counts.contains(&operands);
        signatures.iter().find(fits).map(|(_, function, _)| *function)
    }
    if let Some(function) = find(AGGREGATES, name, operands.len()) {
        if operands.get(1).is_some_and(|separator| separator.literal().is_none()) {
            return Err(Error::invalid(format!("the separator of {name}() must be a literal")));
        }
        let lacks_operand = is_distinct && operands.is_empty();
        if !lacks_operand {
            return Ok(Expr::Aggregate { function, is_distinct, operands });
        }
    }
    let Some(function) = find(SCALARS, name, operands.len()) else {
        return Err(Error::invalid(format!("wrong number of arguments to {name}()")));
    };
    if is_distinct {
        return Err(Error::invalid(format!(
            "DISTINCT is for aggregates, and this {name}() is none"
        )));
    }
    Ok(Expr::call(function, operands))
}

impl Function {
    /// `None` for an operator.
    pub(crate) fn name(self) -> Option<&'static str> {
        SCALARS.iter().find(|(_, function, _)| *function == self).map(|(name, ..)| *name)
    }
}

impl Aggregate {
    pub fn name(self) -> &'static str {
        let signature = AGGREGATES.iter().find(|(_, function, _)| *function == self);
        signature.expect("each aggregate has a name").0
    }
}
