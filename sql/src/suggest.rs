//! Parts of error messages: a user's own text, and what they may have meant.

use kruh_types::Error;

/// How much of a user's text an error repeats.
const QUOTED_CHARS: usize = 60;
/// A name must be this similar, from 0 to 1, to be suggested.
const SIMILAR_ENOUGH: f64 = 0.8;

/// What to tell a user whose unknown column is like no known one.
pub const QUOTING_ADVICE: &str =
    "; text goes in 'single quotes', and a name with spaces in \"double\" ones";

/// The error for a column that no row has. The message ends with the nearest of `known`, or else `advice`.
pub fn unknown_column(name: &str, known: &[String], advice: &str) -> Error {
    let name: String = name.chars().take(2 * QUOTED_CHARS).collect();
    match nearest(&name, known.iter().map(String::as_str)) {
        Some(nearest) => {
            Error::invalid(format!("no row has a column {name:?}; did you mean {nearest:?}?"))
        }
        None => Error::invalid(format!("no row has a column {name:?}{advice}")),
    }
}

/// Whether `name` looks like a slip for one of `known`. A longer name, such as `done_at` beside `done`, does not.
pub fn is_near(name: &str, known: &[String]) -> bool {
    let name = truncate(name).to_lowercase();
    let slips = match name.chars().count() {
        ..=2 => 0,
        3..=7 => 1,
        _ => 2,
    };
    let letters = |name: &str| name.replace(|letter: char| !letter.is_alphanumeric(), "");
    known.iter().map(|other| truncate(other).to_lowercase()).any(|other| {
        strsim::osa_distance(&name, &other) <= slips || letters(&name) == letters(&other)
    })
}

pub fn quote(text: impl ToString) -> String {
    format!("`{}`", truncate(&text.to_string()))
}

/// The end of a message that names the nearest of `known`, or nothing if none is near.
pub fn suggestion<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    match nearest(name, known) {
        Some(nearest) => format!("; did you mean {}?", quote(nearest)),
        None => String::new(),
    }
}

fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = truncate(name).to_lowercase();
    let similarity = |other: &str| {
        let other = truncate(other).to_lowercase();
        let is_one_typo = name.len() > 2 && strsim::osa_distance(&name, &other) == 1;
        strsim::jaro_winkler(&name, &other).max(if is_one_typo { SIMILAR_ENOUGH } else { 0.0 })
    };
    let scored = known.into_iter().map(|other| (similarity(other), other));
    let (similarity, nearest) = scored.max_by(|left, right| left.0.total_cmp(&right.0))?;
    (similarity >= SIMILAR_ENOUGH).then_some(nearest)
}

fn truncate(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
