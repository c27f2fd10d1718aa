//! Changes to JSON text that keep all else as it is spelt, such as the digits of a number.

/// JSON has no word for infinity. Like SQLite, Kruh spells it as a number that is too large.
pub const INFINITY: &str = "9e999";
pub const NEGATIVE_INFINITY: &str = "-9e999";

/// Follows JSON text a byte at a time, to tell its strings from its syntax.
#[derive(Default)]
pub struct Strings {
    is_open: bool,
    is_escaped: bool,
}

impl Strings {
    /// Whether the next byte belongs to a string, as its quotes do.
    pub fn contain(&mut self, byte: u8) -> bool {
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
    let mut strings = Strings::default();
    let mut bytes = json.as_bytes().to_vec();
    bytes.retain(|&byte| strings.contain(byte) || !byte.is_ascii_whitespace());
    String::from_utf8(bytes).expect("only ASCII was taken out")
}

/// The text with JSON in place of Python's `NaN`, `Infinity` and `-Infinity`. `None` if it has none.
pub fn without_python_words(text: &str) -> Option<String> {
    if !text.contains("NaN") && !text.contains("Infinity") {
        return None;
    }
    let (mut mended, mut strings) = (String::new(), Strings::default());
    let (mut copied, mut word_start) = (0, 0);
    for (place, byte) in text.bytes().enumerate() {
        if !strings.contain(byte) && (byte.is_ascii_alphanumeric() || b"+-.".contains(&byte)) {
            continue;
        }
        let json = match &text.as_bytes()[word_start..place] {
            b"NaN" => Some("null"),
            b"Infinity" => Some(INFINITY),
            b"-Infinity" => Some(NEGATIVE_INFINITY),
            _ => None,
        };
        if let Some(json) = json {
            mended += &text[copied..word_start];
            mended += json;
            copied = place;
        }
        word_start = place + 1;
    }
    (copied > 0).then(|| mended + &text[copied..])
}
