//! Dates and times, which are ISO text or numbers, and always in UTC.
//!
//! SQLite's functions are in `sqlite.rs`. The others follow DuckDB, and take a number for Unix seconds.

mod moment;
mod operators;
mod sqlite;

use kruh_types::Scalar::{self, Integer, Null, Real};

use self::moment::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS};
pub(crate) use self::{
    moment::Moment,
    operators::{Times, is_interval},
};
use crate::{Type, convert::strict_number};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DateFunction {
    Date,
    Time,
    DateTime,
    JulianDay,
    UnixEpoch,
    Strftime,
    /// Binding puts the statement's time in its place.
    Now,
    Part,
    Truncate,
    Difference,
    /// The time, an amount and its unit.
    Shift,
    /// A date less a number of days, or less another date.
    Minus,
    /// An amount and its unit, until the parser has found what they are added to.
    Interval,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    Months(i64),
    Week,
    /// A day or less.
    Milliseconds(i64),
}

/// What `extract` takes besides the units.
const OTHER_PARTS: [&str; 6] = ["dow", "isodow", "doy", "isoyear", "epoch", "dayofweek"];

impl Unit {
    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        Some(match name.strip_suffix('s').unwrap_or(&name) {
            "year" => Self::Months(12),
            "quarter" => Self::Months(3),
            "month" => Self::Months(1),
            "week" => Self::Week,
            "day" => Self::Milliseconds(DAY_MS),
            "hour" => Self::Milliseconds(HOUR_MS),
            "minute" => Self::Milliseconds(MINUTE_MS),
            "second" => Self::Milliseconds(SECOND_MS),
            _ => return None,
        })
    }

    pub fn of(name: &Scalar) -> Option<Self> {
        Self::named(word(name)?)
    }

    pub fn is_within_day(self) -> bool {
        matches!(self, Self::Milliseconds(..DAY_MS))
    }

    fn truncate(self, moment: Moment) -> Option<Moment> {
        let date = moment.date();
        match self {
            Self::Months(months) => {
                let month = i64::from(date.month()) - 1;
                Moment::of_day(date.year().into(), month - month % months + 1, 1)
            }
            Self::Week => {
                moment.midnight().plus(-DAY_MS * i64::from(date.weekday().to_monday_zero_offset()))
            }
            Self::Milliseconds(length) => moment.plus(-moment.unix_ms().rem_euclid(length)),
        }
    }
}

/// Whether `name` is one that the function takes first.
pub(crate) fn is_part(function: DateFunction, name: &Scalar) -> bool {
    let is_other = |name: &str| OTHER_PARTS.iter().any(|part| part.eq_ignore_ascii_case(name));
    Unit::of(name).is_some() || (function == DateFunction::Part && word(name).is_some_and(is_other))
}

/// `None` is null.
pub(crate) fn call(function: DateFunction, operands: &[Scalar]) -> Option<Scalar> {
    match (function, operands) {
        (DateFunction::Part, [name, time]) => part(word(name)?, read(time)?),
        (DateFunction::Truncate, [unit, time]) => {
            let unit = Unit::of(unit)?;
            let start = unit.truncate(read(time)?)?;
            Some(if unit.is_within_day() { start.to_timestamp() } else { start.to_date() })
        }
        (DateFunction::Difference, [unit, start, end]) => {
            difference(Unit::of(unit)?, read(start)?, read(end)?).map(Integer)
        }
        (DateFunction::Shift, [time, amount, unit]) => shift(time, amount, Unit::of(unit)?),
        (DateFunction::Minus, [time, days]) if days.is_number() => {
            shift(time, &Real(-days.nearest_real()?), Unit::Milliseconds(DAY_MS))
        }
        (DateFunction::Minus, [end, start]) => {
            let ms = read(end)?.unix_ms() - read(start)?.unix_ms();
            Some(if ms % DAY_MS == 0 {
                Integer(ms / DAY_MS)
            } else {
                Real(ms as f64 / DAY_MS as f64)
            })
        }
        _ => sqlite::call(function, operands),
    }
}

pub(crate) fn cast(value: &Scalar, to: Type) -> Option<Scalar> {
    let moment = read(value)?;
    Some(if to == Type::Date { moment.to_date() } else { moment.to_timestamp() })
}

fn word(value: &Scalar) -> Option<&str> {
    match value {
        Scalar::Text(text) => str::from_utf8(text).ok(),
        _ => None,
    }
}

/// Unlike SQLite, this takes no 30th of February.
fn read(value: &Scalar) -> Option<Moment> {
    match word(value) {
        Some(text) => {
            Moment::parse(text).filter(|(_, is_exact)| *is_exact).map(|(moment, _)| moment)
        }
        None => Moment::of_seconds(value.nearest_real()?),
    }
}

fn part(name: &str, moment: Moment) -> Option<Scalar> {
    let date = moment.date();
    let ms = moment.unix_ms();
    Some(Integer(match (Unit::named(name), name.to_ascii_lowercase().as_str()) {
        (Some(Unit::Months(12)), _) => date.year().into(),
        (Some(Unit::Months(months)), _) => (i64::from(date.month()) - 1) / months + 1,
        (Some(Unit::Week), _) => date.iso_week_date().week().into(),
        (Some(Unit::Milliseconds(DAY_MS)), _) => date.day().into(),
        (Some(Unit::Milliseconds(length)), _) => ms.rem_euclid(DAY_MS) / length % 60,
        (_, "dow" | "dayofweek") => date.weekday().to_sunday_zero_offset().into(),
        (_, "isodow") => date.weekday().to_monday_one_offset().into(),
        (_, "doy") => date.day_of_year().into(),
        (_, "isoyear") => date.iso_week_date().year().into(),
        (_, "epoch") => return Some(moment.to_seconds()),
        _ => return None,
    }))
}

/// How many starts of the unit lie between the two.
fn difference(unit: Unit, start: Moment, end: Moment) -> Option<i64> {
    let ms = unit.truncate(end)?.unix_ms() - unit.truncate(start)?.unix_ms();
    Some(match unit {
        Unit::Months(months) => end.months() / months - start.months() / months,
        // DuckDB counts whole weeks here.
        Unit::Week => (end.midnight().unix_ms() - start.midnight().unix_ms()) / (7 * DAY_MS),
        Unit::Milliseconds(length) => ms / length,
    })
}

/// The result is of the time's own kind: Unix seconds, a date, or a timestamp.
fn shift(time: &Scalar, amount: &Scalar, unit: Unit) -> Option<Scalar> {
    let moment = read(time)?;
    let amount = match strict_number(amount) {
        Null => return None,
        number => number.nearest_real()?,
    };
    let shifted = match unit {
        Unit::Months(months) => moment.plus_months((amount * months as f64) as i64, true)?,
        Unit::Week => moment.plus((amount * (7 * DAY_MS) as f64).round() as i64)?,
        Unit::Milliseconds(length) => moment.plus((amount * length as f64).round() as i64)?,
    };
    let is_date = word(time).is_some_and(|text| !text.contains(':'));
    Some(match time.is_number() {
        true => shifted.to_seconds(),
        false if is_date && !unit.is_within_day() && shifted == shifted.midnight() => {
            shifted.to_date()
        }
        false => shifted.to_timestamp(),
    })
}
