//! Decides, column by column, whether cells are numbers.

use std::borrow::Cow;

/// What the cells of a column have been so far.
#[derive(Debug, Clone, Copy, Default)]
pub struct Evidence {
    numbers: bool,
    text: bool,
    points: bool,
    commas: bool,
    /// A comma that cannot be separating thousands.
    decimal_commas: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Text,
    Number {
        has_commas: bool,
    },
    /// Numbers such as `1,250`, which may have a decimal comma or separated thousands. They stay text.
    Ambiguous,
}

impl Evidence {
    pub fn note(&mut self, cell: &str) {
        let cell = cell.trim();
        if self.text || is_missing(cell) {
            return;
        }
        self.text = as_json(cell).is_none();
        self.numbers = true;
        self.points |= cell.contains('.');
        if let Some((whole, fraction)) = cell.trim_start_matches('-').split_once(',') {
            self.commas = true;
            self.decimal_commas |= fraction.len() != 3 || whole.len() > 3 || whole == "0";
        }
    }

    /// Where commas separate cells, one inside a cell is never a decimal comma.
    pub fn kind(self, delimiter: u8) -> Kind {
        match self {
            Self { text: true, .. } | Self { numbers: false, .. } => Kind::Text,
            Self { commas: false, .. } => Kind::Number { has_commas: false },
            Self { decimal_commas: true, points: false, .. } if delimiter != b',' => {
                Kind::Number { has_commas: true }
            }
            _ => Kind::Ambiguous,
        }
    }
}

/// Among numbers, these are null.
pub fn is_missing(cell: &str) -> bool {
    matches!(cell.trim(), "" | "NA")
}

/// The cell as a JSON number with all its digits. Codes such as `007` or `+420` are none, and
/// neither is an integer too long to compare exactly.
pub fn as_json(cell: &str) -> Option<Cow<'_, str>> {
    let mut number = Cow::Borrowed(cell.trim());
    if number.contains(',') {
        number = number.replacen(',', ".", 1).into();
    }
    let sign = usize::from(number.starts_with('-'));
    if number[sign..].starts_with('.') {
        number.to_mut().insert(sign, '0');
    }
    let parsed: serde_json::Number = number.parse().ok()?;
    (parsed.is_i64() || number.contains(['.', 'e', 'E']) || number == "-0").then_some(number)
}
