//! Keeps a spreadsheet from running exported text as a formula, in a way that can be undone.

use std::borrow::Cow;

use kruh_types::spreadsheet::CELL_ENDS;

/// Puts an apostrophe before text that starts like a formula. Text that looks guarded gets one
/// more.
pub fn guard_formulas(text: &str) -> Cow<'_, str> {
    change_formulas(text, |part| format!("'{part}"))
}

/// The text that [`guard_formulas`] was given.
pub fn unguard_formulas(text: &str) -> Cow<'_, str> {
    change_formulas(text, |part| part.strip_prefix('\'').unwrap_or(part).to_owned())
}

fn change_formulas(text: &str, change: impl Fn(&str) -> String) -> Cow<'_, str> {
    let is_formula = |part: &str| {
        let bare = part.trim_start_matches('\'');
        let is_passed = |first: char| first == '"' || first.is_whitespace();
        bare.starts_with('\t')
            || bare.trim_start_matches(is_passed).starts_with(['=', '+', '-', '@'])
    };
    if !text.split(CELL_ENDS).any(is_formula) {
        return text.into();
    }
    let mut changed = String::with_capacity(text.len() + 1);
    for part in text.split_inclusive(CELL_ENDS) {
        if is_formula(part) { changed += &change(part) } else { changed += part }
    }
    changed.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guard_comes_off_again() {
        for (text, guarded) in [
            ("=1+1", "'=1+1"),
            ("'=1+1", "''=1+1"),
            (" @cmd", "' @cmd"),
            ("\tx", "'\tx"),
            ("+420 123", "'+420 123"),
            ("x;=1;y;-2;", "x;'=1;y;'-2;"),
            ("a\r\n=1;\"@2", "a\r\n'=1;'\"@2"),
            ("'tis a=b", "'tis a=b"),
        ] {
            assert_eq!(guard_formulas(text), guarded);
            assert_eq!(unguard_formulas(guarded), text);
        }
    }
}
