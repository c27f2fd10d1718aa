//! Escapes users' text, so that no terminal takes it for commands.

use std::fmt::Write;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_reaches_a_terminal_that_could_steer_it() {
        assert_eq!(printable(b"a\x1b[2J\n\xffz\xc5\xbe"), r"a\u{1b}[2J\n\xffzž");
        assert_eq!(printable_lines("a\tb\nc\r\u{202e}".as_bytes()), "a\tb\nc\\r\\u{202e}");
        assert_eq!(json_for_terminal("\"\u{9b}ž\""), "\"\\u009bž\"");
    }
}
