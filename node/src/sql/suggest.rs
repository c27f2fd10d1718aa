//! Parts of error messages: a user's own text, and what they may have meant.

/// How much of a user's text an error repeats.
const QUOTED_CHARS: usize = 60;
/// A name must be this similar, from 0 to 1, to be suggested.
const SIMILAR_ENOUGH: f64 = 0.8;

pub(crate) fn quote(text: impl ToString) -> String {
    format!("`{}`", cut(&text.to_string()))
}

/// The end of a message that names the nearest of `known`, or nothing if none is near.
pub(crate) fn suggestion<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let name = cut(name).to_lowercase();
    let similarity = |other: &str| {
        let other = cut(other).to_lowercase();
        let is_one_slip = name.len() > 2 && strsim::osa_distance(&name, &other) == 1;
        strsim::jaro_winkler(&name, &other).max(if is_one_slip { SIMILAR_ENOUGH } else { 0.0 })
    };
    let scored = known.into_iter().map(|other| (similarity(other), other));
    match scored.max_by(|left, right| left.0.total_cmp(&right.0)) {
        Some((similarity, nearest)) if similarity >= SIMILAR_ENOUGH => {
            format!("; did you mean {}?", quote(nearest))
        }
        _ => String::new(),
    }
}

fn cut(text: &str) -> String {
    text.char_indices()
        .nth(QUOTED_CHARS)
        .map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
