//! Numbers as people spell them. A number reaches JSON digit by digit, so nothing is rounded.

use super::json::{INFINITY, NEGATIVE_INFINITY};

const SPACES: [char; 4] = [' ', '\u{a0}', '\u{2009}', '\u{202f}'];
const APOSTROPHES: [char; 2] = ['\'', '’'];
/// With fewer digits than this, an integer is exact in queries and a real is finite.
const SAFE_DIGITS: usize = 300;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Decimal {
    /// 1,250.5
    #[value(alias = ".")]
    Point,
    /// 1.250,5
    #[value(alias = ",")]
    Comma,
}

pub struct Number<'a> {
    pub is_negative: bool,
    pub has_plus: bool,
    /// The thousands separator.
    pub grouping: Option<char>,
    pub fraction: Option<&'a str>,
    whole: &'a str,
    exponent: &'a str,
}

impl<'a> Number<'a> {
    /// Codes such as `007` are no numbers, and neither is an integer too long to compare exactly.
    pub fn parse(cell: &'a str, decimal: Decimal) -> Option<Self> {
        let (mark, other_mark) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
        let cell = cell.trim();
        let unsigned = cell.strip_prefix(['-', '−', '+']).unwrap_or(cell);
        if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == mark) {
            return None;
        }
        let has_plus = cell.starts_with('+');
        let (digits, exponent) =
            unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
        let (whole, fraction) = match digits.split_once(mark) {
            Some((whole, fraction)) => (whole, Some(fraction)),
            None => (digits, None),
        };
        let grouping = whole.chars().find(|character| !character.is_ascii_digit());
        let is_grouped_by = |by: char| {
            let fits = |(index, group): (usize, &str)| {
                are_digits(group) && (group.len() == 3 || (index == 0 && group.len() < 3))
            };
            (by == other_mark || SPACES.contains(&by) || APOSTROPHES.contains(&by))
                && whole.split(by).enumerate().all(fits)
        };
        let is_exponent = |power: &str| are_digits(power.strip_prefix(['-', '+']).unwrap_or(power));
        let is_well_formed = (whole == "0" || !whole.starts_with('0'))
            && grouping.is_none_or(is_grouped_by)
            && fraction.is_none_or(are_digits)
            && exponent.get(1..).is_none_or(is_exponent);
        let is_negative = unsigned.len() < cell.len() && !has_plus;
        let number = Self { is_negative, has_plus, grouping, fraction, whole, exponent };
        (is_well_formed && number.is_in_range()).then_some(number)
    }

    pub fn write_json(&self, json: &mut Vec<u8>) {
        if self.is_negative {
            json.push(b'-');
        }
        if self.whole.is_empty() {
            json.push(b'0');
        }
        json.extend(self.whole.bytes().filter(u8::is_ascii_digit));
        if let Some(fraction) = self.fraction {
            json.push(b'.');
            json.extend_from_slice(fraction.as_bytes());
        }
        json.extend_from_slice(self.exponent.as_bytes());
    }

    fn is_in_range(&self) -> bool {
        let spelt = || {
            let mut json = Vec::new();
            self.write_json(&mut json);
            String::from_utf8(json).expect("a number is ASCII")
        };
        match (self.fraction, self.exponent) {
            (_, "") if self.whole.len() < SAFE_DIGITS => true,
            (None, "") => false,
            _ => spelt().parse().is_ok_and(f64::is_finite),
        }
    }
}

pub fn is_number(cell: &str) -> bool {
    [Decimal::Point, Decimal::Comma].into_iter().any(|mark| Number::parse(cell, mark).is_some())
}

/// The JSON for `inf` or `-Infinity`, as Python, R and JavaScript write them, or for Kruh's
/// `9e999`.
pub fn infinity(cell: &str) -> Option<&'static str> {
    let cell = cell.trim();
    let word = cell.strip_prefix(['-', '+']).unwrap_or(cell);
    if !["inf", "infinity", INFINITY].iter().any(|known| word.eq_ignore_ascii_case(known)) {
        return None;
    }
    Some(if cell.starts_with('-') { NEGATIVE_INFINITY } else { INFINITY })
}

/// Whether the cell starts as numbers, codes, times and most dates do.
pub fn starts_like_number(cell: &str) -> bool {
    let unsigned = cell.trim_start_matches(['-', '−', '+', '.', ',']);
    unsigned.starts_with(|first: char| first.is_ascii_digit())
}

/// Whether the cell is only digits. Such a cell is no number if it has leading zeros or too many
/// digits.
pub fn is_code(cell: &str) -> bool {
    are_digits(cell.strip_prefix('-').unwrap_or(cell))
}

/// A number with something around it, such as `$12`, `12 %`, `(12)` or `12-`.
pub fn is_decorated_number(cell: &str) -> bool {
    let bare = cell.trim_matches(|character: char| !character.is_alphanumeric());
    bare.len() < cell.len() && is_number(bare)
}

fn are_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
