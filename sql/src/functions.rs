//! The functions' names, and how many arguments each takes.

use std::ops::RangeInclusive;

use kruh_types::{Error, Scalar};

use crate::{
    Expr, Function,
    calendar::{self, DateFunction},
    expr::WindowFunction,
    json::JsonFunction,
    quote, suggestion,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Aggregate {
    Count,
    Sum,
    Total,
    Avg,
    Min,
    Max,
    Concat,
    Median,
    /// The second argument is a fraction. The result may lie between two values.
    Quantile,
    /// The same, but the result is one of the values.
    DiscreteQuantile,
    /// The second argument is from 0 to 100.
    Percentile,
    Spread {
        is_of_sample: bool,
        is_deviation: bool,
    },
}

/// The functions that are null for text that is not a number as a whole.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Math {
    Acos,
    Acosh,
    Asin,
    Asinh,
    Atan,
    Atan2,
    Atanh,
    Ceil,
    Cos,
    Cosh,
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
    Sinh,
    Tan,
    Tanh,
    Trunc,
}

const DATE_PARTS: [&str; 10] =
    ["year", "quarter", "month", "week", "day", "hour", "minute", "second", "dayofweek", "epoch"];

const MANY: usize = usize::MAX;

type Signature<F> = (&'static str, F, RangeInclusive<usize>);

const AGGREGATES: &[Signature<Aggregate>] = &[
    ("avg", Aggregate::Avg, 1..=1),
    ("count", Aggregate::Count, 0..=1),
    ("group_concat", Aggregate::Concat, 1..=2),
    ("max", Aggregate::Max, 1..=1),
    ("median", Aggregate::Median, 1..=1),
    ("min", Aggregate::Min, 1..=1),
    ("percentile", Aggregate::Percentile, 2..=2),
    ("percentile_cont", Aggregate::Quantile, 2..=2),
    ("percentile_disc", Aggregate::DiscreteQuantile, 2..=2),
    ("quantile", Aggregate::DiscreteQuantile, 2..=2),
    ("quantile_cont", Aggregate::Quantile, 2..=2),
    ("quantile_disc", Aggregate::DiscreteQuantile, 2..=2),
    ("stddev", Aggregate::Spread { is_of_sample: true, is_deviation: true }, 1..=1),
    ("stddev_pop", Aggregate::Spread { is_of_sample: false, is_deviation: true }, 1..=1),
    ("stddev_samp", Aggregate::Spread { is_of_sample: true, is_deviation: true }, 1..=1),
    ("string_agg", Aggregate::Concat, 1..=2),
    ("sum", Aggregate::Sum, 1..=1),
    ("total", Aggregate::Total, 1..=1),
    ("var_pop", Aggregate::Spread { is_of_sample: false, is_deviation: false }, 1..=1),
    ("var_samp", Aggregate::Spread { is_of_sample: true, is_deviation: false }, 1..=1),
    ("variance", Aggregate::Spread { is_of_sample: true, is_deviation: false }, 1..=1),
];

const WINDOWS: &[Signature<WindowFunction>] = &[
    ("cume_dist", WindowFunction::CumeDist, 0..=0),
    ("dense_rank", WindowFunction::DenseRank, 0..=0),
    ("first_value", WindowFunction::FirstValue, 1..=1),
    ("lag", WindowFunction::Lag, 1..=3),
    ("last_value", WindowFunction::LastValue, 1..=1),
    ("lead", WindowFunction::Lead, 1..=3),
    ("nth_value", WindowFunction::NthValue, 2..=2),
    ("ntile", WindowFunction::Ntile, 1..=1),
    ("percent_rank", WindowFunction::PercentRank, 0..=0),
    ("rank", WindowFunction::Rank, 0..=0),
    ("row_number", WindowFunction::RowNumber, 0..=0),
];

/// A function with two names is printed by the first, which must take whatever arguments the second does.
const SCALARS: &[Signature<Function>] = &[
    ("abs", Function::Abs, 1..=1),
    ("acos", Function::Math(Math::Acos), 1..=1),
    ("acosh", Function::Math(Math::Acosh), 1..=1),
    ("asin", Function::Math(Math::Asin), 1..=1),
    ("asinh", Function::Math(Math::Asinh), 1..=1),
    ("atan", Function::Math(Math::Atan), 1..=1),
    ("atan2", Function::Math(Math::Atan2), 2..=2),
    ("atanh", Function::Math(Math::Atanh), 1..=1),
    ("ceil", Function::Math(Math::Ceil), 1..=1),
    ("ceiling", Function::Math(Math::Ceil), 1..=1),
    ("char", Function::Char, 0..=MANY),
    ("coalesce", Function::Coalesce, 2..=MANY),
    ("concat", Function::Concat, 1..=MANY),
    ("concat_ws", Function::ConcatWith, 2..=MANY),
    ("cos", Function::Math(Math::Cos), 1..=1),
    ("cosh", Function::Math(Math::Cosh), 1..=1),
    ("date", Function::Date(DateFunction::Date), 0..=MANY),
    ("date_diff", Function::Date(DateFunction::Difference), 3..=3),
    ("date_minus", Function::Date(DateFunction::Minus), 2..=2),
    ("date_part", Function::Date(DateFunction::Part), 2..=2),
    ("date_shift", Function::Date(DateFunction::Shift), 3..=3),
    ("date_trunc", Function::Date(DateFunction::Truncate), 2..=2),
    ("datetime", Function::Date(DateFunction::DateTime), 0..=MANY),
    ("degrees", Function::Math(Math::Degrees), 1..=1),
    ("exp", Function::Math(Math::Exp), 1..=1),
    ("floor", Function::Math(Math::Floor), 1..=1),
    ("format", Function::Printf, 1..=MANY),
    ("hex", Function::Hex, 1..=1),
    ("ifnull", Function::Coalesce, 2..=2),
    ("iif", Function::If, 2..=3),
    ("if", Function::If, 2..=3),
    ("instr", Function::Instr, 2..=2),
    ("json", Function::Json(JsonFunction::Json), 1..=1),
    ("json_array", Function::Json(JsonFunction::Array), 0..=MANY),
    ("json_array_length", Function::Json(JsonFunction::ArrayLength), 1..=2),
    ("json_extract", Function::Json(JsonFunction::Extract), 2..=MANY),
    ("json_object", Function::Json(JsonFunction::Object), 0..=MANY),
    ("json_quote", Function::Json(JsonFunction::Quote), 1..=1),
    ("json_type", Function::Json(JsonFunction::Type), 1..=2),
    ("json_valid", Function::Json(JsonFunction::Valid), 1..=1),
    ("julianday", Function::Date(DateFunction::JulianDay), 0..=MANY),
    ("left", Function::Left, 2..=2),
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
    ("now", Function::Date(DateFunction::Now), 0..=0),
    ("nullif", Function::NullIf, 2..=2),
    ("octet_length", Function::OctetLength, 1..=1),
    ("pi", Function::Math(Math::Pi), 0..=0),
    ("pow", Function::Math(Math::Pow), 2..=2),
    ("power", Function::Math(Math::Pow), 2..=2),
    ("printf", Function::Printf, 1..=MANY),
    ("quote", Function::Quote, 1..=1),
    ("radians", Function::Math(Math::Radians), 1..=1),
    ("replace", Function::Replace, 3..=3),
    ("right", Function::Right, 2..=2),
    ("round", Function::Round, 1..=2),
    ("rtrim", Function::TrimEnd, 1..=2),
    ("sign", Function::Sign, 1..=1),
    ("sin", Function::Math(Math::Sin), 1..=1),
    ("sinh", Function::Math(Math::Sinh), 1..=1),
    ("split_part", Function::SplitPart, 3..=3),
    ("sqrt", Function::Sqrt, 1..=1),
    ("starts_with", Function::StartsWith, 2..=2),
    ("strftime", Function::Date(DateFunction::Strftime), 1..=MANY),
    ("strpos", Function::Instr, 2..=2),
    ("substr", Function::Substr, 2..=3),
    ("substring", Function::Substr, 2..=3),
    ("tan", Function::Math(Math::Tan), 1..=1),
    ("tanh", Function::Math(Math::Tanh), 1..=1),
    ("time", Function::Date(DateFunction::Time), 0..=MANY),
    ("trim", Function::Trim, 1..=2),
    ("trunc", Function::Math(Math::Trunc), 1..=1),
    ("typeof", Function::TypeOf, 1..=1),
    ("unicode", Function::Unicode, 1..=1),
    ("unixepoch", Function::Date(DateFunction::UnixEpoch), 0..=MANY),
    ("upper", Function::Upper, 1..=1),
];

fn names() -> impl Iterator<Item = &'static str> {
    let aggregates = AGGREGATES.iter().map(|(name, ..)| *name);
    aggregates
        .chain(WINDOWS.iter().map(|(name, ..)| *name))
        .chain(SCALARS.iter().map(|(name, ..)| *name))
}

fn find<F: Copy>(signatures: &[Signature<F>], name: &str, operands: usize) -> Option<F> {
    let fits = |(known, _, counts): &&Signature<F>| *known == name && counts.contains(&operands);
    signatures.iter().find(fits).map(|(_, function, _)| *function)
}

fn wrong_count(name: &str) -> Error {
    Error::invalid(format!("wrong number of arguments to {name}()"))
}

/// `None` unless the function exists only over a window.
pub(crate) fn window_function(
    name: &str,
    operands: usize,
) -> Result<Option<WindowFunction>, Error> {
    if !WINDOWS.iter().any(|(known, ..)| *known == name) {
        return Ok(None);
    }
    find(WINDOWS, name, operands).map(Some).ok_or_else(|| wrong_count(name))
}

/// `name` is in lower case.
pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    if names().chain(DATE_PARTS).any(|known| known == name) {
        return Ok(());
    }
    let hint = suggestion(name, names());
    Err(Error::invalid(format!("there is no function {}{hint}", quote(name))))
}

pub(crate) fn call(name: &str, is_distinct: bool, mut operands: Vec<Expr>) -> Result<Expr, Error> {
    // DuckDB has a function for each part of a date.
    if DATE_PARTS.contains(&name) {
        operands.insert(0, Expr::Literal(Scalar::Text(name.to_owned().into())));
        return call("date_part", is_distinct, operands);
    }
    if let Some(function) = find(AGGREGATES, name, operands.len()) {
        if is_distinct && function.is_quantile() {
            return Err(Error::invalid(format!("{name}() takes no DISTINCT")));
        }
        let lacks_operand = is_distinct && operands.is_empty();
        if !lacks_operand {
            return Ok(Expr::Aggregate { function, is_distinct, operands });
        }
    }
    let Some(function) = find(SCALARS, name, operands.len()) else {
        return Err(wrong_count(name));
    };
    if is_distinct {
        return Err(Error::invalid(format!(
            "DISTINCT is for aggregates, and this {name}() is none"
        )));
    }
    match function {
        Function::Date(function) => check_date_arguments(function, name, &mut operands)?,
        Function::Json(JsonFunction::Object) if operands.len() % 2 == 1 => {
            return Err(wrong_count(name));
        }
        Function::Json(JsonFunction::Extract | JsonFunction::Type | JsonFunction::ArrayLength) => {
            let is_no_path = |path: &&Expr| matches!(path.literal(), Some(Scalar::Text(text)) if !text.starts_with(b"$"));
            if let Some(path) = operands[1..].iter().find(is_no_path) {
                return Err(Error::invalid(format!(
                    "{} is no path; one starts with $, as in '$.a[0]'",
                    quote(path)
                )));
            }
        }
        _ => {}
    }
    Ok(Expr::call(function, operands))
}

/// Also puts the present time in place of `'now'`, or of no time at all.
fn check_date_arguments(
    function: DateFunction,
    name: &str,
    operands: &mut Vec<Expr>,
) -> Result<(), Error> {
    use DateFunction::*;
    let now = Expr::Call(Function::Date(Now), Vec::new());
    let is_format = |operand: &Expr| matches!(operand.literal(), Some(Scalar::Text(text)) if text.contains(&b'%'));
    match (function, &operands[..]) {
        // DuckDB has the format last.
        (Strftime, [time, format]) if is_format(format) && !is_format(time) => operands.swap(0, 1),
        (Part, [_, Expr::Call(Function::Date(Minus), _)]) => {
            return Err(Error::invalid(
                "the difference of two times is in days; for another unit, write date_diff('second', start, end)",
            ));
        }
        _ => {}
    }
    match function {
        Part | Truncate | Difference => match operands[0].literal() {
            Some(part) if !calendar::is_part(function, part) => {
                let part = quote(&operands[0]);
                return Err(Error::invalid(format!(
                    "{name}() takes a unit from 'second' to 'year', and {part} is none"
                )));
            }
            _ => {}
        },
        Date | Time | DateTime | JulianDay | UnixEpoch | Strftime => {
            let place = usize::from(function == Strftime);
            match operands.get(place).map(Expr::literal) {
                None => operands.push(now),
                Some(Some(Scalar::Text(text))) if text.eq_ignore_ascii_case(b"now") => {
                    operands[place] = now
                }
                _ => {}
            }
        }
        Now | Shift | Minus | Interval => {}
    }
    Ok(())
}

impl Function {
    /// `None` for an operator.
    pub(crate) fn name(self) -> Option<&'static str> {
        SCALARS.iter().find(|(_, function, _)| *function == self).map(|(name, ..)| *name)
    }
}

impl WindowFunction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Aggregate { function, .. } => function.name(),
            _ => {
                WINDOWS
                    .iter()
                    .find(|(_, function, _)| *function == self)
                    .expect("each has a name")
                    .0
            }
        }
    }
}

impl Aggregate {
    pub(crate) fn is_quantile(self) -> bool {
        matches!(self, Self::Median | Self::Quantile | Self::DiscreteQuantile | Self::Percentile)
    }

    pub fn name(self) -> &'static str {
        let signature = AGGREGATES.iter().find(|(_, function, _)| *function == self);
        signature.expect("each aggregate has a name").0
    }
}
