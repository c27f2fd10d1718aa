//! Decides the type of each column from all its cells, and says why where that may surprise.

use serde_json::value::RawValue;

use super::{
    numbers::{self, Decimal, Number},
    summary::{count, excerpt},
};

/// Among numbers, these are null, in any letter case.
const MISSING: [&str; 7] = ["NA", "N/A", "#N/A", "NaN", "-NaN", "null", "\\N"];
/// A column with no more different texts than this has placeholders among its numbers.
const MAX_PLACEHOLDERS: usize = 3;
/// If fewer than one cell in this many suggests that a mark separates thousands, that does not
/// decide the column.
const STRAY_SHARE: u64 = 10;
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Type {
    Text,
    Number(Decimal),
    Boolean,
    /// In an export: numbers, `true` and `false`, spelt as in JSON.
    Literal,
}

/// How many cells are of some sort, and the first of them.
#[derive(Debug, Clone, Default)]
struct Occurrences {
    cells: u64,
    /// The first cell and its line, as a remark quotes them.
    first: String,
    first_line: u64,
}

impl Occurrences {
    fn add(&mut self, cell: &str, line: u64) {
        // Lines can come out of order: a first row that might have been units is added last.
        if self.cells == 0 || line < self.first_line {
            self.first_line = line;
            self.first = format!("{} on line {line}", excerpt(cell));
        }
        self.cells += 1;
    }

    fn any(&self) -> bool {
        self.cells > 0
    }

    /// Says that these cells become `value`, if there are any.
    fn remark(&self, value: &str) -> Option<String> {
        let Self { cells, first, .. } = self;
        self.any().then(|| format!("has {value} for {} such as {first}", count(*cells, "cell")))
    }
}

/// How a column's numbers read with one of the decimal marks.
#[derive(Debug, Clone, Default)]
struct Reading {
    mismatches: Occurrences,
    has_fraction: bool,
    grouping: Option<char>,
    /// Numbers that have thousands only with this mark, such as `1.234,5` and `1.000.000`.
    shows_grouping: bool,
}

/// What the cells of a column have been so far.
#[derive(Debug, Clone, Default)]
pub struct ColumnStats {
    numbers: u64,
    with_point: Reading,
    with_comma: Reading,
    /// Numbers with a point, a comma or a space in them.
    marked: Occurrences,
    /// Numbers with a point in them.
    dotted: Occurrences,
    with_plus: Occurrences,
    has_negative: bool,
    missing: Occurrences,
    infinities: Occurrences,
    booleans: Occurrences,
    texts: Occurrences,
    /// Whether any text is a word, and so no code, date or time.
    has_words: bool,
    /// The first few different texts.
    distinct_texts: Vec<String>,
    /// Texts that someone may have meant as numbers.
    near_numbers: u64,
    /// Dates that are not spelt year first with leading zeros.
    unsortable_dates: Occurrences,
    has_non_literal: bool,
}

/// What the whole file says about decimal marks.
pub struct DecimalConvention {
    given: Option<Decimal>,
    has_points: bool,
    has_commas: bool,
    delimiter: u8,
}

impl DecimalConvention {
    pub fn of(columns: &[ColumnStats], given: Option<Decimal>, delimiter: u8) -> Self {
        let any_shows = |mark| columns.iter().any(|column| column.shows(mark));
        let has_points = any_shows(Decimal::Point);
        let has_commas = any_shows(Decimal::Comma);
        Self { given, has_points, has_commas, delimiter }
    }

    /// The mark of the columns that leave no doubt. Between commas, a quoted `1,2` may be a list,
    /// and says nothing of other columns.
    fn shown(&self) -> Option<Decimal> {
        match (self.has_points, self.has_commas) {
            (true, false) => Some(Decimal::Point),
            (false, true) if self.delimiter != b',' => Some(Decimal::Comma),
            _ => None,
        }
    }
}

impl ColumnStats {
    pub fn note(&mut self, cell: &str, line: u64) {
        let cell = cell.trim();
        if cell.is_empty() {
            return;
        }
        let readings = [Decimal::Point, Decimal::Comma].map(|mark| Number::parse(cell, mark));
        let Some(number) = readings.iter().flatten().next() else {
            return self.note_text(cell, line);
        };
        self.numbers += 1;
        self.has_negative |= number.is_negative;
        if number.has_plus {
            self.with_plus.add(cell, line);
        }
        if number.fraction.is_some() || number.grouping.is_some() {
            self.marked.add(cell, line);
        }
        if cell.contains('.') {
            self.dotted.add(cell, line);
        }
        let has_one_reading = readings.iter().any(Option::is_none);
        for (number, reading) in readings.iter().zip([&mut self.with_point, &mut self.with_comma]) {
            match number {
                None => reading.mismatches.add(cell, line),
                Some(number) => {
                    reading.has_fraction |= number.fraction.is_some();
                    reading.grouping = reading.grouping.or(number.grouping);
                    reading.shows_grouping |= has_one_reading && number.grouping.is_some();
                }
            }
        }
    }

    /// Notes whether an unquoted cell of an export is a JSON literal.
    pub fn note_literal(&mut self, cell: &str) {
        let is_literal = |json: &RawValue| !json.get().starts_with(['"', '[', '{']);
        if !self.has_non_literal && !cell.is_empty() {
            self.has_non_literal = !serde_json::from_str(cell).is_ok_and(is_literal);
        }
    }

    pub fn are_literals(&self) -> bool {
        !self.has_non_literal
    }

    pub fn is_empty(&self) -> bool {
        self.numbers == 0 && !self.has_texts() && !self.missing.any() && !self.infinities.any()
    }

    pub fn has_only_numbers(&self) -> bool {
        self.numbers > 0 && !self.has_texts()
    }

    /// Whether all cells are numbers, codes, dates or times.
    pub fn has_only_figures(&self) -> bool {
        !self.has_words && !self.booleans.any()
    }

    /// The column's type, and remarks that each continue a sentence begun by its name.
    pub fn infer_type(&self, file: &DecimalConvention) -> (Type, Vec<String>) {
        if self.booleans.any() && self.numbers == 0 && !self.texts.any() && !self.infinities.any() {
            return (Type::Boolean, Vec::from_iter(self.missing.remark("null")));
        }
        if !self.has_only_numbers() {
            return (Type::Text, Vec::from_iter(self.why_text()));
        }
        let mark = match self.decimal_mark(file) {
            Ok(mark) => mark,
            Err(doubt) => return (Type::Text, vec![format!("is text: {doubt}")]),
        };
        let reading = self.reading(mark);
        let mut remarks = Vec::new();
        if mark == Decimal::Comma && reading.has_fraction {
            remarks.push("is read with a decimal comma".to_owned());
        }
        if let Some(grouping) = reading.grouping {
            let is_in_doubt = grouping == '.' && !reading.shows_grouping && file.given.is_none();
            let doubt = format!("; if {} is a fraction, give --decimal point", self.dotted.first);
            let doubt = if is_in_doubt { &doubt } else { "" };
            remarks.push(format!("is read with \"{grouping}\" between thousands{doubt}"));
        } else if self.is_ambiguous()
            && file.given.or(file.shown()).is_none()
            && (file.delimiter == b';' || file.has_commas)
        {
            let first = &self.marked.first;
            remarks.push(format!(
                "is read with a decimal point; if {first} means thousands, give --decimal comma"
            ));
        }
        remarks.extend(self.missing.remark("null"));
        remarks.extend(self.infinities.remark("infinity"));
        (Type::Number(mark), remarks)
    }

    /// Whether any cell keeps the column from being numbers.
    fn has_texts(&self) -> bool {
        self.texts.any() || self.booleans.any()
    }

    fn note_text(&mut self, cell: &str, line: u64) {
        if is_missing(cell) {
            return self.missing.add(cell, line);
        }
        if numbers::infinity(cell).is_some() {
            return self.infinities.add(cell, line);
        }
        if boolean(cell).is_some() {
            return self.booleans.add(cell, line);
        }
        self.has_words = self.has_words || !(numbers::starts_like_number(cell) || is_date(cell));
        self.texts.add(cell, line);
        if self.distinct_texts.len() <= MAX_PLACEHOLDERS {
            let text = excerpt(cell);
            if !self.distinct_texts.contains(&text) {
                self.distinct_texts.push(text);
            }
        }
        if numbers::is_code(cell) || numbers::is_decorated_number(cell) {
            self.near_numbers += 1;
        } else if is_date(cell) && !is_sortable_date(cell) {
            self.unsortable_dates.add(cell, line);
        }
    }

    fn why_text(&self) -> Option<String> {
        let others = self.texts.cells - self.near_numbers;
        let typed = self.numbers + self.booleans.cells;
        let has_placeholders = typed > 0 && self.distinct_texts.len() <= MAX_PLACEHOLDERS;
        if self.booleans.any() && self.numbers > 0 && !self.texts.any() {
            Some(format!("is text because it has both numbers and {}", self.booleans.first))
        } else if self.texts.any() && (has_placeholders || typed + self.near_numbers >= others) {
            let first = &self.texts.first;
            let advice = if has_placeholders && self.near_numbers == 0 {
                "; --null names cells that stand for no value"
            } else {
                ""
            };
            Some(match self.texts.cells {
                1 => format!("is text because of {first}{advice}"),
                cells => format!("is text because of {cells} cells such as {first}{advice}"),
            })
        } else if self.unsortable_dates.any() && self.unsortable_dates.cells * 4 > others {
            let first = &self.unsortable_dates.first;
            Some(format!(
                "has dates such as {first}, which stay text; only YYYY-MM-DD sorts by time"
            ))
        } else {
            None
        }
    }

    /// The mark to read the column's numbers with, or why they stay text.
    fn decimal_mark(&self, file: &DecimalConvention) -> Result<Decimal, String> {
        let point = &self.with_point;
        let comma = &self.with_comma;
        let first = &self.marked.first;
        let has_fraction = point.has_fraction || comma.has_fraction;
        if self.with_plus.any() && !self.has_negative && !has_fraction {
            return Err(format!("{} may be a phone number", self.with_plus.first));
        }
        if let Some(mark) = file.given {
            let mismatches = &self.reading(mark).mismatches;
            let other = if mark == Decimal::Point { Decimal::Comma } else { Decimal::Point };
            // Between commas, a quoted `1,2` may be a list.
            let has_own = mismatches.cells == self.marked.cells && file.delimiter != b',';
            return if !mismatches.any() {
                Ok(mark)
            } else if has_own && self.shows(other) {
                Ok(other)
            } else {
                Err(format!("{} does not go with --decimal", mismatches.first))
            };
        }
        for (reading, other) in [(point, comma), (comma, point)] {
            let strays = &other.mismatches;
            let has_marks = matches!(reading.grouping, Some('.' | ','));
            if (!reading.mismatches.any() && has_marks && !reading.shows_grouping)
                && (1..self.marked.cells.div_ceil(STRAY_SHARE)).contains(&strays.cells)
            {
                let stray = &strays.first;
                return Err(format!(
                    "only {stray} suggests that {first} means thousands; --decimal confirms it"
                ));
            }
        }
        let doubt = |what: &str| Err(format!("{first} {what}; --decimal makes it a number"));
        let point_fits = !point.mismatches.any();
        let comma_fits = !comma.mismatches.any();
        match (point_fits, comma_fits) {
            (false, false) => Err(format!(
                "{} and {} have different decimal marks",
                point.mismatches.first, comma.mismatches.first
            )),
            (true, true) if !has_fraction && point.grouping == Some(' ') => doubt("may be a code"),
            (true, true) if !has_fraction => Ok(Decimal::Point),
            (true, true) => match file.shown() {
                Some(mark) => Ok(mark),
                None if !comma.has_fraction => Ok(Decimal::Point),
                None => doubt("may have a decimal comma, or one between thousands"),
            },
            (true, false) => Ok(Decimal::Point),
            (false, true) if !comma.has_fraction && file.shown() != Some(Decimal::Comma) => {
                doubt("may be a code")
            }
            (false, true) if file.delimiter == b',' && file.has_points => doubt("may be a list"),
            (false, true) => Ok(Decimal::Comma),
        }
    }

    fn reading(&self, mark: Decimal) -> &Reading {
        if mark == Decimal::Point { &self.with_point } else { &self.with_comma }
    }

    /// Whether the column is numbers with this decimal mark, and not with the other.
    fn shows(&self, mark: Decimal) -> bool {
        let reading = self.reading(mark);
        !self.has_texts()
            && reading.has_fraction
            && !reading.mismatches.any()
            && !self.is_ambiguous()
    }

    /// Whether the column reads with either decimal mark, as one of `1.250` and `980` does.
    fn is_ambiguous(&self) -> bool {
        self.marked.any() && !self.with_point.mismatches.any() && !self.with_comma.mismatches.any()
    }
}

pub fn is_missing(cell: &str) -> bool {
    let cell = cell.trim();
    cell.is_empty() || MISSING.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

/// `true` or `false`, in any letter case.
pub fn boolean(cell: &str) -> Option<bool> {
    let cell = cell.trim();
    if cell.eq_ignore_ascii_case("true") {
        Some(true)
    } else if cell.eq_ignore_ascii_case("false") {
        Some(false)
    } else {
        None
    }
}

/// A date such as `2024-01-31`, `31.1.2024`, `1/31/24` or `31 Jan 2024`, perhaps with a time.
pub fn is_date(cell: &str) -> bool {
    if !cell.ends_with(|last: char| last.is_ascii_digit() || matches!(last, 'Z' | 'M')) {
        return false;
    }
    let mut parts = cell.split(['-', '/', '.', ' ', ',', 'T']).filter(|part| !part.is_empty());
    let Some(first) = parts.next() else { return false };
    let Some(second) = parts.next() else { return false };
    let Some(third) = parts.next() else { return false };
    let is_day = |part: &str| part.len() <= 2 && part.parse().is_ok_and(|day: u8| day <= 31);
    let is_month = |part: &str| {
        let is_named = |start: &str| MONTHS.iter().any(|month| month.eq_ignore_ascii_case(start));
        is_day(part) || part.get(..3).is_some_and(is_named)
    };
    let is_year = |part: &str| matches!(part.len(), 2 | 4) && numbers::is_code(part);
    let only_time_follows = parts.next().is_none_or(|next| next.contains(':'));
    only_time_follows
        && is_month(second)
        && ((is_year(first) && is_day(third)) || (is_month(first) && is_year(third)))
}

fn is_sortable_date(date: &str) -> bool {
    let is_digits = |at: std::ops::Range<usize>| date.get(at).is_some_and(numbers::is_code);
    is_digits(0..4) && is_digits(5..7) && is_digits(8..10)
}
