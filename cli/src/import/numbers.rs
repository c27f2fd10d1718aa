//! Decides, column by column, whether cells are numbers.

use std::borrow::Cow;

/// How much of a cell a remark repeats.
const QUOTED_CHARS: usize = 40;

/// What the cells of a column have been so far.
#[derive(Debug, Clone, Default)]
pub struct Evidence {
    numbers: u64,
    texts: u64,
    first_text: String,
    points: Marks,
    commas: Marks,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Marks {
    #[default]
    None,
    /// As in `1,250`: each may be separating thousands.
    Ambiguous,
    Decimal,
}

impl Evidence {
    pub fn note(&mut self, cell: &str) {
        let cell = cell.trim();
        if is_missing(cell) {
            return;
        }
        if as_json(cell).is_none() {
            if self.texts == 0 {
                self.first_text = cell.chars().take(QUOTED_CHARS).collect();
            }
            self.texts += 1;
            return;
        }
        self.numbers += 1;
        for (mark, marks) in [('.', &mut self.points), (',', &mut self.commas)] {
            if let Some((whole, fraction)) = cell.trim_start_matches('-').split_once(mark) {
                let is_decimal = fraction.len() != 3 || whole.len() > 3 || whole == "0";
                *marks = (*marks).max(if is_decimal { Marks::Decimal } else { Marks::Ambiguous });
            }
        }
    }

    /// Whether the column is numbers, and what to say if that may be a surprise. Where commas
    /// separate cells, one inside a cell is never a decimal comma.
    pub fn verdict(&self, delimiter: u8) -> (bool, Option<String>) {
        let remark = |text: &str| Some(text.to_owned());
        match (self.points, self.commas) {
            _ if self.numbers <= self.texts => (false, None),
            _ if self.texts > 0 => {
                (false, Some(format!("is text because of cells such as {:?}", self.first_text)))
            }
            (Marks::Ambiguous, Marks::None) if delimiter == b';' => {
                (true, remark("is read with decimal points, though they may separate thousands"))
            }
            (_, Marks::None) => (true, None),
            (Marks::None, Marks::Decimal) if delimiter != b',' => {
                (true, remark("is read as numbers with a decimal comma"))
            }
            _ => (false, remark("is text: its commas may be decimal or separate thousands")),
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
    if !number.starts_with(|first: char| first.is_ascii_digit() || "-.,".contains(first)) {
        return None;
    }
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
