//! Words for what an import has understood, kept short however wide the file is.

const LISTED_NAMES: usize = 20;
const EXCERPT_CHARS: usize = 40;
const MAX_REMARKS: usize = 20;

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The start of a user's text, in quotes.
pub fn excerpt(text: &str) -> String {
    format!("\"{}\"", shorten(text))
}

pub fn list<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let listed = names.by_ref().take(LISTED_NAMES).map(shorten).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}

/// A line for each remark, naming all the columns that it applies to.
pub fn column_remarks<'a>(remarks: impl Iterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut groups = Vec::<(Vec<&str>, String)>::new();
    let mut left_out = 0;
    for (name, remark) in remarks {
        match groups.iter().position(|(_, known)| *known == remark) {
            Some(group) => groups[group].0.push(name),
            None if groups.len() < MAX_REMARKS => groups.push((vec![name], remark)),
            None => left_out += 1,
        }
    }
    let line = |(names, remark): (Vec<&str>, String)| match names[..] {
        [name] => format!("column {} {remark}", excerpt(name)),
        _ => format!("each of {} {remark}", list(names.into_iter())),
    };
    let mut lines: Vec<_> = groups.into_iter().map(line).collect();
    if left_out > 0 {
        lines.push(format!("and {}", count(left_out, "more such remark")));
    }
    lines
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
