//! Changes to JSON text that keep all else as it is spelt, such as the digits of a number.

/// JSON has no word for infinity. Like SQLite, Kruh spells it as a number that is too large.
pub const INFINITY: &str = "9e999";
pub const NEGATIVE_INFINITY: &str = "-9e999";

/// Follows JSON text a byte at a time, to tell its strings from its syntax.
#[derive(Default)]
pub struct StringTracker {
    is_open: bool,
    is_escaped: bool,
}

impl StringTracker {
    /// Takes the next byte, and tells whether it belongs to a string, as the quotes do.
    pub fn feed(&mut self, byte: u8) -> bool {
        let was_open = self.is_open;
        if self.is_escaped {
            self.is_escaped = false;
        } else if byte == b'"' {
            self.is_open = !was_open;
        } else {
            self.is_escaped = was_open && byte == b'\\';
        }
        was_open || self.is_open
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }
}

/// Valid JSON without the space between its parts.
pub fn compact(json: &str) -> String {
    let mut strings = StringTracker::default();
    let mut bytes = Vec::with_capacity(json.len());
    for byte in json.bytes() {
        let is_in_string = strings.feed(byte);
        if is_in_string || !byte.is_ascii_whitespace() {
            bytes.push(byte);
        }
    }
    String::from_utf8(bytes).expect("only ASCII was taken out")
}

/// Replaces Python's `NaN`, `Infinity` and `-Infinity` with JSON. `None` if the text has none.
pub fn without_python_words(text: &str) -> Option<String> {
    if !text.contains("NaN") && !text.contains("Infinity") {
        return None;
    }
    let mut repaired = String::new();
    let mut strings = StringTracker::default();
    let mut copied = 0;
    let mut word_start = 0;
    for (index, byte) in text.bytes().enumerate() {
        if !strings.feed(byte) && (byte.is_ascii_alphanumeric() || b"+-.".contains(&byte)) {
            continue;
        }
        let json = match &text.as_bytes()[word_start..index] {
            b"NaN" => Some("null"),
            b"Infinity" => Some(INFINITY),
            b"-Infinity" => Some(NEGATIVE_INFINITY),
            _ => None,
        };
        if let Some(json) = json {
            repaired += &text[copied..word_start];
            repaired += json;
            copied = index;
        }
        word_start = index + 1;
    }
    (copied > 0).then(|| repaired + &text[copied..])
}
