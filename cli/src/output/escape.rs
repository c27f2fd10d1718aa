//! Escapes users' text, so that no terminal or spreadsheet takes it for commands.

use std::fmt::Write;

use kruh_import::export::CELL_ENDS;
use kruh_proto::Scalar;

/// Control characters, and those that reorder the text around them.
fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line that shows all of `bytes`, with escapes such as `\n`, `\u{1b}` and `\xff`.
pub fn printable(bytes: &[u8]) -> String {
    escape(bytes, is_terminal_control)
}

/// Like [`printable`], but line breaks and tabs stay.
pub fn printable_lines(bytes: &[u8]) -> String {
    escape(bytes, |character| is_terminal_control(character) && !matches!(character, '\n' | '\t'))
}

fn escape(bytes: &[u8], needs_escape: impl Fn(char) -> bool) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if needs_escape(character) {
                text.extend(character.escape_default())
            } else {
                text.push(character)
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

/// The same JSON, with every control character escaped. JSON itself escapes only the first 32.
pub fn json_for_terminal(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for character in json.chars() {
        let _ = if is_terminal_control(character) {
            write!(text, "\\u{:04x}", u32::from(character))
        } else {
            text.write_char(character)
        };
    }
    text
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula.
pub fn spreadsheet_cell(cell: &[u8]) -> Vec<u8> {
    let is_end = |byte: &u8| CELL_ENDS.contains(&char::from(*byte));
    let guarded = |part: &[u8]| {
        let text = part.split(is_end).next().unwrap_or(part);
        let first = text.iter().find(|byte| **byte != b'"' && !byte.is_ascii_whitespace());
        let is_formula = first.is_some_and(|first| b"=+-@".contains(first));
        let guard: &[u8] = if is_formula && Scalar::number(text).is_none() { b"'" } else { b"" };
        [guard, part].concat()
    };
    cell.split_inclusive(is_end).flat_map(guarded).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_reaches_a_terminal_that_could_steer_it() {
        assert_eq!(printable(b"a\x1b[2J\n\xffz\xc5\xbe"), r"a\u{1b}[2J\n\xffzž");
        assert_eq!(printable_lines("a\tb\nc\r\u{202e}".as_bytes()), "a\tb\nc\\r\\u{202e}");
        assert_eq!(json_for_terminal("\"\u{9b}ž\""), "\"\\u009bž\"");
    }

    #[test]
    fn formulas_become_text_and_numbers_stay_numbers() {
        for (cell, wanted) in [
            ("=1+1", "'=1+1"),
            ("\t@cmd", "'\t@cmd"),
            ("-5", "-5"),
            ("-5+x", "'-5+x"),
            ("a=b", "a=b"),
            ("a\n=1;\"@2", "a\n'=1;'\"@2"),
            ("x;=1+1;-2", "x;'=1+1;-2"),
        ] {
            assert_eq!(spreadsheet_cell(cell.as_bytes()), wanted.as_bytes());
        }
    }
}
