//! Notices a date without quotes. SQL reads `day > 2024-01-01` as `day > 2022`, which is true of
//! every row or of none.
//!
//! A date is two or three groups of digits, joined by one kind of separator with no space around
//! it. So `2024 - 1 - 1` is always arithmetic, and so is `3600/60/60`, which names no day.

use kruh_types::Error;

use crate::quote;

/// Refuses `text` if it starts with a date. Behind a comparison, where a date is likely and
/// arithmetic on literals is not, it also refuses the doubtful shapes, such as `2024-10`.
pub(crate) fn refuse_date(text: &str, is_compared: bool) -> Result<(), Error> {
    let Some(length) = date_length(text, is_compared) else { return Ok(()) };
    let date = &text[..length + time_length(&text[length..])];
    Err(Error::invalid(format!(
        "{} looks like a date, which is text and needs quotes: write '{date}', spelt as the rows \
         spell it. For arithmetic, put spaces around the operators",
        quote(date)
    )))
}

fn date_length(text: &str, is_compared: bool) -> Option<usize> {
    let mut groups = vec![leading_digits(text)];
    let mut length = groups[0].len();
    let separator = text[length..].chars().next().filter(|next| "-/.".contains(*next))?;
    while groups.len() < 3
        && let Some(group) = text[length..].strip_prefix(separator).map(leading_digits)
        && !group.is_empty()
    {
        length += 1 + group.len();
        groups.push(group);
    }
    // The last group may be only the start of a real, as in `2024-1-1.5`.
    if text[length..].starts_with(['.', 'e', 'E']) {
        return None;
    }
    // Nobody writes arithmetic with leading zeros, so those need not even make a valid date.
    let is_padded = groups.iter().any(|group| group.len() == 2 && group.starts_with('0'));
    let is_date = match groups[..] {
        [year, first, second] | [first, second, year]
            if year.len() == 4 && first.len() <= 2 && second.len() <= 2 =>
        {
            // `1024/8/8` divides, but hardly anything subtracts like `1066-10-14`.
            let is_year = separator != '/' || is_recent(year) || year == "9999";
            is_padded || is_year && are_day_and_month(first, second)
        }
        [first, second, year] if first.len() <= 2 && second.len() <= 2 && year.len() == 2 => {
            is_padded || is_compared && are_day_and_month(first, second)
        }
        [year, month] | [month, year] if year.len() == 4 && month.len() == 2 => {
            separator != '.'
                && is_recent(year)
                && is_within(month, 12)
                && (is_padded || is_compared)
        }
        _ => false,
    };
    is_date.then_some(length)
}

/// The length of the time of day that `text` starts with, such as `T10:30:00+02:00`, or 0.
fn time_length(text: &str) -> usize {
    /// Nine digits of a fraction and a zone fit in this.
    const MAX_TIME_BYTES: usize = 24;
    let Some(time) = text.strip_prefix(['T', 't', ' ']) else { return 0 };
    if !time[leading_digits(time).len()..].starts_with(':') {
        return 0;
    }
    let is_of_time = |byte: &u8| byte.is_ascii_digit() || b":.+-Zz".contains(byte);
    1 + time.bytes().take(MAX_TIME_BYTES).take_while(is_of_time).count()
}

fn leading_digits(text: &str) -> &str {
    &text[..text.bytes().take_while(u8::is_ascii_digit).count()]
}

fn is_recent(year: &str) -> bool {
    year.parse().is_ok_and(|year| (1500..2200).contains(&year))
}

/// Whether the two are a day and a month, in either order.
fn are_day_and_month(first: &str, second: &str) -> bool {
    is_within(first, 31) && is_within(second, 12) || is_within(first, 12) && is_within(second, 31)
}

fn is_within(digits: &str, last: u32) -> bool {
    digits.parse().is_ok_and(|number| (1..=last).contains(&number))
}
