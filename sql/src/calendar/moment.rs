//! A moment in the years 0 to 9999, to the millisecond, and its ISO text.

use jiff::{SignedDuration, civil::Date};
use kruh_types::Scalar;

pub(super) const SECOND_MS: i64 = 1000;
pub(super) const MINUTE_MS: i64 = 60 * SECOND_MS;
pub(super) const HOUR_MS: i64 = 60 * MINUTE_MS;
pub(super) const DAY_MS: i64 = 24 * HOUR_MS;

const EPOCH: Date = Date::constant(1970, 1, 1);
const FIRST_MS: i64 = -62_167_219_200_000;
const LAST_MS: i64 = 253_402_300_799_999;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Moment(i64);

impl Moment {
    pub fn of_ms(unix_ms: i64) -> Option<Self> {
        (FIRST_MS..=LAST_MS).contains(&unix_ms).then_some(Self(unix_ms))
    }

    pub fn of_seconds(seconds: f64) -> Option<Self> {
        Self::of_ms((seconds * SECOND_MS as f64).round() as i64)
    }

    /// A day past the month's end counts on into the next.
    pub fn of_day(year: i64, month: i64, day: i64) -> Option<Self> {
        let first = Date::new(year.try_into().ok()?, month.try_into().ok()?, 1).ok()?;
        Self::of_ms(first.duration_since(EPOCH).as_secs() * SECOND_MS + (day - 1) * DAY_MS)
    }

    /// Reads a date, a time of day or both, with any zone's offset. Also tells whether the text has a date that exists.
    pub fn parse(text: &str) -> Option<(Self, bool)> {
        let mut rest = text.trim_ascii_end().as_bytes();
        if rest.get(2) == Some(&b':') {
            return Some((Self::of_day(2000, 1, 1)?.plus(time_of_day(rest)?)?, false));
        }
        let year = take_digits(&mut rest, 4, 9999)?;
        rest = rest.strip_prefix(b"-")?;
        let month = take_digits(&mut rest, 2, 12)?;
        rest = rest.strip_prefix(b"-")?;
        let day = take_digits(&mut rest, 2, 31).filter(|&day| day > 0)?;
        let midnight = Self::of_day(year, month, day)?;
        let exists = day <= 28 || i64::from(midnight.date().day()) == day;
        let time = &rest[rest.iter().take_while(|byte| matches!(byte, b' ' | b'T')).count()..];
        Some((midnight.plus(if time.is_empty() { 0 } else { time_of_day(time)? })?, exists))
    }

    pub fn unix_ms(self) -> i64 {
        self.0
    }

    pub fn date(self) -> Date {
        EPOCH.saturating_add(SignedDuration::from_hours(24 * self.0.div_euclid(DAY_MS)))
    }

    pub fn midnight(self) -> Self {
        Self(self.0 - self.0.rem_euclid(DAY_MS))
    }

    /// The months since the start of the year 0.
    pub fn months(self) -> i64 {
        let date = self.date();
        12 * i64::from(date.year()) + i64::from(date.month()) - 1
    }

    pub fn plus(self, ms: i64) -> Option<Self> {
        Self::of_ms(self.0.checked_add(ms)?)
    }

    /// A day that the month lacks becomes its last if `stays_in_month`, and else counts on into the next.
    pub fn plus_months(self, months: i64, stays_in_month: bool) -> Option<Self> {
        let months = self.months().checked_add(months)?;
        let first = Self::of_day(months.div_euclid(12), months.rem_euclid(12) + 1, 1)?;
        let last_day = if stays_in_month { first.date().days_in_month() } else { i8::MAX };
        first.plus(
            i64::from(self.date().day().min(last_day) - 1) * DAY_MS + self.0.rem_euclid(DAY_MS),
        )
    }

    /// The hour, minute, second and millisecond.
    pub fn clock(self) -> [i64; 4] {
        let ms = self.0.rem_euclid(DAY_MS);
        [ms / HOUR_MS, ms / MINUTE_MS % 60, ms / SECOND_MS % 60, ms % SECOND_MS]
    }

    pub fn time_text(self, has_fraction: bool) -> String {
        let [hour, minute, second, ms] = self.clock();
        let fraction = if has_fraction { format!(".{ms:03}") } else { String::new() };
        format!("{hour:02}:{minute:02}:{second:02}{fraction}")
    }

    pub fn to_date(self) -> Scalar {
        Scalar::Text(self.date().to_string().into())
    }

    pub fn to_timestamp(self) -> Scalar {
        Scalar::Text(format!("{} {}", self.date(), self.time_text(self.0 % SECOND_MS != 0)).into())
    }

    pub fn to_seconds(self) -> Scalar {
        match self.0 % SECOND_MS {
            0 => Scalar::Integer(self.0 / SECOND_MS),
            _ => Scalar::Real(self.0 as f64 / SECOND_MS as f64),
        }
    }
}

/// The milliseconds from midnight in UTC that all of `HH:MM[:SS[.SSS]][zone]` stands for.
fn time_of_day(mut rest: &[u8]) -> Option<i64> {
    let mut ms = take_digits(&mut rest, 2, 24)? * HOUR_MS;
    rest = rest.strip_prefix(b":")?;
    ms += take_digits(&mut rest, 2, 59)? * MINUTE_MS;
    if let Some(seconds) = rest.strip_prefix(b":") {
        rest = seconds;
        ms += take_digits(&mut rest, 2, 59)? * SECOND_MS;
        if let [b'.', b'0'..=b'9', ..] = rest {
            let (fraction, after) = rest
                .split_at(1 + rest[1..].iter().take_while(|byte| byte.is_ascii_digit()).count());
            let fraction: f64 = str::from_utf8(fraction).ok()?.parse().ok()?;
            ms += ((fraction * SECOND_MS as f64).round() as i64).min(SECOND_MS - 1);
            rest = after;
        }
    }
    match rest.trim_ascii_start() {
        [] | [b'Z' | b'z'] => Some(ms),
        [sign @ (b'+' | b'-'), zone @ ..] => {
            rest = zone;
            let mut offset = take_digits(&mut rest, 2, 14)? * HOUR_MS;
            if !rest.is_empty() {
                rest = rest.strip_prefix(b":").unwrap_or(rest);
                offset += take_digits(&mut rest, 2, 59)? * MINUTE_MS;
            }
            rest.is_empty().then_some(if *sign == b'+' { ms - offset } else { ms + offset })
        }
        _ => None,
    }
}

fn take_digits(rest: &mut &[u8], count: usize, max: i64) -> Option<i64> {
    let digits = rest.split_off(..count).filter(|digits| digits.iter().all(u8::is_ascii_digit))?;
    Some(digits.iter().fold(0, |number, digit| 10 * number + i64::from(digit - b'0')))
        .filter(|&number| number <= max)
}
