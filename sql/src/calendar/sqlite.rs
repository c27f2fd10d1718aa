//! SQLite's functions of dates: a time, and then modifiers.

use std::fmt::Write;

use kruh_types::Scalar::{self, Integer, Real, Text};

use super::{
    DateFunction, Moment, Unit,
    moment::{DAY_MS, SECOND_MS},
    word,
};
use crate::convert::strict_number;

/// The Unix epoch, in milliseconds of Julian days.
const JULIAN_EPOCH_MS: i64 = 210_866_760_000_000;
/// The modifier `auto` takes a number for a Julian day if it is below this.
const JULIAN_DAYS: f64 = 5_373_484.5;

struct Modified {
    moment: Moment,
    /// What `floor` goes back to, after months were added to a day that the result's month lacks.
    within_month: Option<Moment>,
    has_fraction: bool,
}

pub(super) fn call(function: DateFunction, operands: &[Scalar]) -> Option<Scalar> {
    let (format, operands) =
        operands.split_at_checked(usize::from(function == DateFunction::Strftime))?;
    let Modified { moment, has_fraction, .. } = modified(operands)?;
    Some(match function {
        DateFunction::Date => moment.to_date(),
        DateFunction::Time => Text(moment.time_text(has_fraction).into()),
        DateFunction::DateTime => {
            Text(format!("{} {}", moment.date(), moment.time_text(has_fraction)).into())
        }
        DateFunction::JulianDay => Real(julian_day(moment)),
        DateFunction::UnixEpoch if has_fraction => Real(moment.unix_ms() as f64 / SECOND_MS as f64),
        DateFunction::UnixEpoch => Integer(moment.unix_ms().div_euclid(SECOND_MS)),
        DateFunction::Strftime => Text(strftime(word(&format[0])?, moment)?.into()),
        _ => return None,
    })
}

fn julian_day(moment: Moment) -> f64 {
    (moment.unix_ms() + JULIAN_EPOCH_MS) as f64 / DAY_MS as f64
}

fn modified(operands: &[Scalar]) -> Option<Modified> {
    let (time, mut modifiers) = operands.split_first()?;
    let first = modifiers.first().and_then(word).unwrap_or_default().to_ascii_lowercase();
    let moment = match (strict_number(time).nearest_real(), first.as_str()) {
        (Some(seconds), "unixepoch") => Moment::of_seconds(seconds)?,
        (Some(seconds), "auto") if !(0.0..JULIAN_DAYS).contains(&seconds) => {
            Moment::of_seconds(seconds)?
        }
        (Some(days), _) => {
            Moment::of_ms(((days * DAY_MS as f64).round() as i64).checked_sub(JULIAN_EPOCH_MS)?)?
        }
        (None, "unixepoch" | "julianday") => return None,
        (None, _) => Moment::parse(word(time)?)?.0,
    };
    if ["unixepoch", "julianday", "auto"].contains(&first.as_str()) {
        modifiers = &modifiers[1..];
    }
    let mut state = Modified { moment, within_month: None, has_fraction: false };
    for modifier in modifiers {
        state.apply(&word(modifier)?.to_ascii_lowercase())?;
    }
    Some(state)
}

impl Modified {
    fn apply(&mut self, modifier: &str) -> Option<()> {
        let moment = self.moment;
        let within_month = self.within_month.take();
        self.moment = match modifier {
            "subsec" | "subsecond" => {
                self.has_fraction = true;
                moment
            }
            // Every node counts in UTC.
            "utc" | "localtime" | "ceiling" => moment,
            "floor" => within_month.unwrap_or(moment),
            "start of day" => moment.midnight(),
            "start of month" => Unit::Months(1).truncate(moment)?,
            "start of year" => Unit::Months(12).truncate(moment)?,
            _ => match modifier.split_once(' ')? {
                ("weekday", day) => {
                    let day = day.trim().parse::<i64>().ok().filter(|day| (0..7).contains(day))?;
                    let today = i64::from(moment.date().weekday().to_sunday_zero_offset());
                    moment.plus((day - today).rem_euclid(7) * DAY_MS)?
                }
                (amount, unit) => {
                    self.shift(Scalar::number(amount.as_bytes())?.nearest_real()?, unit.trim())?
                }
            },
        };
        Some(())
    }

    fn shift(&mut self, amount: f64, unit: &str) -> Option<Moment> {
        let ms = |amount: f64, length: i64| (amount * length as f64).round() as i64;
        match Unit::named(unit)? {
            Unit::Milliseconds(length) => self.moment.plus(ms(amount, length)),
            Unit::Months(months @ (1 | 12)) => {
                let whole = (amount as i64).checked_mul(months)?;
                let rest = ms(amount.fract(), DAY_MS * if months == 1 { 30 } else { 365 });
                self.within_month = self.moment.plus_months(whole, true)?.plus(rest);
                self.moment.plus_months(whole, false)?.plus(rest)
            }
            Unit::Months(_) | Unit::Week => None,
        }
    }
}

fn strftime(format: &str, moment: Moment) -> Option<String> {
    let date = moment.date();
    let [hour, minute, second, ms] = moment.clock();
    let twelve_hours = (hour + 11) % 12 + 1;
    let week_from = |first_day: i8| (date.day_of_year() + 6 - i16::from(first_day)) / 7;
    let mut text = String::new();
    let mut chars = format.chars();
    while let Some(next) = chars.next() {
        if next != '%' {
            text.push(next);
            continue;
        }
        let written = match chars.next()? {
            'd' => write!(text, "{:02}", date.day()),
            'e' => write!(text, "{:2}", date.day()),
            'f' => write!(text, "{second:02}.{ms:03}"),
            'F' => write!(text, "{date}"),
            'G' => write!(text, "{:04}", date.iso_week_date().year()),
            'g' => write!(text, "{:02}", date.iso_week_date().year() % 100),
            'H' => write!(text, "{hour:02}"),
            'I' => write!(text, "{twelve_hours:02}"),
            'j' => write!(text, "{:03}", date.day_of_year()),
            'J' => write!(text, "{}", julian_day(moment)),
            'k' => write!(text, "{hour:2}"),
            'l' => write!(text, "{twelve_hours:2}"),
            'm' => write!(text, "{:02}", date.month()),
            'M' => write!(text, "{minute:02}"),
            'p' => text.write_str(if hour < 12 { "AM" } else { "PM" }),
            'P' => text.write_str(if hour < 12 { "am" } else { "pm" }),
            'R' => write!(text, "{hour:02}:{minute:02}"),
            's' => write!(text, "{}", moment.unix_ms().div_euclid(SECOND_MS)),
            'S' => write!(text, "{second:02}"),
            'T' => text.write_str(&moment.time_text(false)),
            'u' => write!(text, "{}", date.weekday().to_monday_one_offset()),
            'U' => write!(text, "{:02}", week_from(date.weekday().to_sunday_zero_offset())),
            'V' => write!(text, "{:02}", date.iso_week_date().week()),
            'w' => write!(text, "{}", date.weekday().to_sunday_zero_offset()),
            'W' => write!(text, "{:02}", week_from(date.weekday().to_monday_zero_offset())),
            'Y' => write!(text, "{:04}", date.year()),
            '%' => text.write_str("%"),
            _ => return None,
        };
        written.ok()?;
    }
    Some(text)
}
