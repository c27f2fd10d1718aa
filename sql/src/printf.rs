//! SQLite's `printf`, for `%d`, `%f`, `%e`, `%s`, `%x` and their kin.

use std::{iter::Peekable, str::Chars};

use kruh_types::{
    Scalar::{self, Null},
    limits,
};

use crate::{
    arithmetic,
    convert::{integer, real, text, whole},
    strings,
};

/// More digits than this are not asked for in earnest.
const MAX_PRECISION: usize = 100;

struct Conversion {
    flags: String,
    width: usize,
    precision: Option<usize>,
}

/// `None` for a conversion that it does not know. Like a join, this stops once the text is longer than a value may be.
pub(crate) fn printf(format: &str, mut values: impl Iterator<Item = Scalar>) -> Option<Scalar> {
    let mut printed = Vec::new();
    let mut chars = format.chars().peekable();
    while let Some(next) = chars.next().filter(|_| printed.len() <= limits::VALUE_BYTES) {
        if next != '%' || chars.next_if_eq(&'%').is_some() {
            printed.extend(next.encode_utf8(&mut [0; 4]).as_bytes());
            continue;
        }
        let conversion = Conversion {
            flags: std::iter::from_fn(|| chars.next_if(|flag| "-+ 0,!#".contains(*flag))).collect(),
            width: take_number(&mut chars).min(limits::VALUE_BYTES + 1),
            precision: chars.next_if_eq(&'.').map(|_| take_number(&mut chars)),
        };
        while chars.next_if_eq(&'l').is_some() {}
        let body = conversion.convert(chars.next()?, &values.next().unwrap_or(Null))?;
        let padding = vec![b' '; conversion.width.saturating_sub(strings::length(&body) as usize)];
        printed
            .extend(if conversion.has('-') { [body, padding] } else { [padding, body] }.concat());
    }
    Some(Scalar::Text(printed.into()))
}

fn take_number(chars: &mut Peekable<Chars>) -> usize {
    let digits = std::iter::from_fn(|| chars.next_if(char::is_ascii_digit)?.to_digit(10));
    digits.fold(0, |number: usize, digit| number.saturating_mul(10).saturating_add(digit as usize))
}

impl Conversion {
    fn has(&self, flag: char) -> bool {
        self.flags.contains(flag)
    }

    fn convert(&self, kind: char, value: &Scalar) -> Option<Vec<u8>> {
        let digits = self.precision.unwrap_or(6).min(MAX_PRECISION);
        let number = match kind {
            's' | 'z' => {
                let count = self.precision.map(|count| count.min(limits::VALUE_BYTES) as i64);
                return Some(strings::substr(&text(value).unwrap_or_default(), 1, count).into());
            }
            'c' => return Some(strings::first_char(&text(value).unwrap_or_default()).into()),
            'd' | 'i' | 'u' => whole(value).number_text().unwrap_or("0".to_owned()),
            'x' => format!("{:x}", integer(value).unwrap_or(0)),
            'X' => format!("{:X}", integer(value).unwrap_or(0)),
            'o' => format!("{:o}", integer(value).unwrap_or(0)),
            'f' => {
                format!("{:.digits$}", arithmetic::round(real(value).unwrap_or(0.0), digits as i64))
            }
            'e' => {
                let plain = format!("{:.digits$e}", real(value).unwrap_or(0.0));
                let (mantissa, exponent) = plain.split_once('e')?;
                format!("{mantissa}e{:+03}", exponent.parse::<i32>().ok()?)
            }
            _ => return None,
        };
        Some(self.signed_and_filled(&number).into())
    }

    fn signed_and_filled(&self, number: &str) -> String {
        let plus =
            ["+", " "].into_iter().find(|sign| self.flags.contains(sign)).unwrap_or_default();
        let (sign, digits) =
            number.strip_prefix('-').map_or((plus, number), |digits| ("-", digits));
        let mut digits = digits.to_owned();
        if self.has(',') {
            let whole = digits.find('.').unwrap_or(digits.len());
            for at in (1..whole).rev().filter(|at| (whole - at) % 3 == 0) {
                digits.insert(at, ',');
            }
        }
        let zeros =
            if self.has('0') { self.width.saturating_sub(sign.len() + digits.len()) } else { 0 };
        format!("{sign}{}{digits}", "0".repeat(zeros))
    }
}
