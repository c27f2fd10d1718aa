//! The patterns of `LIKE` and `GLOB`.

use crate::{row::Meter, strings::first_char};

/// What the front of a pattern says about the front of a text.
enum Step {
    /// The pattern starts with a wildcard, which stands for any run of characters.
    Wildcard,
    /// This many bytes of the pattern match the text's next character.
    Match(usize),
    Mismatch,
}

pub(crate) fn is_like(text: &[u8], pattern: &[u8], escape: Option<&[u8]>, meter: &Meter) -> bool {
    matches(text, pattern, meter, |pattern, next| match first_char(pattern) {
        first if Some(first) == escape => match first_char(&pattern[first.len()..]) {
            [] => Step::Mismatch,
            escaped => match_if(escaped.eq_ignore_ascii_case(next), first.len() + escaped.len()),
        },
        b"%" => Step::Wildcard,
        first => match_if(first == b"_" || first.eq_ignore_ascii_case(next), first.len()),
    })
}

pub(crate) fn is_glob(text: &[u8], pattern: &[u8], meter: &Meter) -> bool {
    matches(text, pattern, meter, |pattern, next| match first_char(pattern) {
        b"*" => Step::Wildcard,
        b"[" => match_set(pattern, next, meter),
        first => match_if(first == b"?" || first == next, first.len()),
    })
}

fn match_if(holds: bool, pattern_bytes: usize) -> Step {
    if holds { Step::Match(pattern_bytes) } else { Step::Mismatch }
}

/// `[abc]`, `[a-c]` or `[^abc]`. A `]` that comes first is a member, and starts no range.
fn match_set(pattern: &[u8], next: &[u8], meter: &Meter) -> Step {
    let is_negated = pattern.starts_with(b"[^");
    let start = 1 + usize::from(is_negated);
    let searched = pattern.iter().skip(start + 1).position(|&byte| byte == b']');
    meter.spend(searched.unwrap_or(pattern.len()));
    let Some(searched) = searched else { return Step::Mismatch };
    let end = start + 1 + searched;
    let mut members = &pattern[start..end];
    let mut is_member = false;
    while !members.is_empty() {
        let low = first_char(members);
        let (high, rest) = match &members[low.len()..] {
            [b'-', rest @ ..] if !rest.is_empty() && low != b"]" => {
                rest.split_at(first_char(rest).len())
            }
            rest => (low, rest),
        };
        is_member |= low == next || (low..=high).contains(&next);
        members = rest;
    }
    match_if(is_member != is_negated, end + 1)
}

/// On a mismatch only the last wildcard takes one more character, which is all the backtracking
/// needed.
fn matches(
    text: &[u8],
    pattern: &[u8],
    meter: &Meter,
    step: impl Fn(&[u8], &[u8]) -> Step,
) -> bool {
    let mut text_at = 0;
    let mut pattern_at = 0;
    // The places in the text and in the pattern that follow the last wildcard.
    let mut after_wildcard = None;
    loop {
        let next = first_char(&text[text_at..]);
        let step = match &pattern[pattern_at..] {
            [] if next.is_empty() => return true,
            [] => Step::Mismatch,
            rest => step(rest, next),
        };
        match step {
            Step::Wildcard => {
                pattern_at += 1;
                after_wildcard = Some((text_at, pattern_at));
            }
            _ if next.is_empty() => return false,
            Step::Match(bytes) => {
                text_at += next.len();
                pattern_at += bytes;
            }
            Step::Mismatch => {
                let Some((text_start, pattern_start)) = after_wildcard else { return false };
                if !meter.spend(text_at - text_start) {
                    return false;
                }
                text_at = text_start + first_char(&text[text_start..]).len();
                pattern_at = pattern_start;
                after_wildcard = Some((text_at, pattern_at));
            }
        }
    }
}
