//! Cuts delimited text into rows. The CSV parser is driven a cell at a time, to learn what it would
//! otherwise hide: which cells are quoted, and misplaced quotes, which can swallow whole rows.

use csv_core::{ReadFieldResult, ReaderBuilder};

use super::line_reader::{BUFFER_BYTES, LineReader, MAX_ROW_BYTES, is_line_break, row_too_long};
use crate::{FileError, export::form::MAX_COLUMNS};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dialect {
    pub delimiter: u8,
    /// Plain TSV has none, and shows it by a cell such as `"Heroes" (live)`.
    pub has_quoting: bool,
    /// Whether spaces behind a delimiter belong to it, as in `a, b`.
    pub is_spaced: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Row {
    pub line: u64,
    pub follows_blank: bool,
    /// Whether the file ends in this row, with no line break behind it.
    pub lacks_line_break: bool,
    /// In a spaced dialect: whether each delimiter before a cell did have its space.
    pub is_spaced: bool,
    text: String,
    /// Where each cell ends in `text`, and whether it was quoted.
    cells: Vec<(usize, bool)>,
}

impl Row {
    pub fn width(&self) -> usize {
        self.cells.len()
    }

    pub fn bytes(&self) -> usize {
        self.text.len() + self.cells.len()
    }

    /// Beyond the row's end, cells are empty.
    pub fn cell(&self, column: usize) -> &str {
        let Some(&(end, _)) = self.cells.get(column) else { return "" };
        let start = if column == 0 { 0 } else { self.cells[column - 1].0 };
        &self.text[start..end]
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.width()).map(|column| self.cell(column))
    }

    pub fn is_quoted(&self, column: usize) -> bool {
        self.cells.get(column).is_some_and(|&(_, is_quoted)| is_quoted)
    }

    pub fn is_filled(&self, column: usize) -> bool {
        let cell = self.cell(column);
        let content = if self.is_quoted(column) { cell } else { cell.trim() };
        !content.is_empty()
    }

    pub fn filled(&self) -> usize {
        (0..self.width()).filter(|&column| self.is_filled(column)).count()
    }

    /// The row's width without the empty cells at its end.
    pub fn filled_width(&self) -> usize {
        (0..self.width()).rfind(|&column| self.is_filled(column)).map_or(0, |last| last + 1)
    }

    /// The cells up to the last that is filled, to show to the user.
    pub fn joined(&self, delimiter: u8) -> String {
        let cells: Vec<_> = self.cells().take(self.filled_width()).collect();
        cells.join(&char::from(delimiter).to_string())
    }

    /// Whether the row may be a comment. A quote in a comment must not swallow the lines below.
    pub fn starts_with_hash(&self) -> bool {
        self.cell(0).starts_with('#') && !self.is_quoted(0) && !self.text.bytes().any(is_line_break)
    }

    /// Whether the row starts with `# ` or `##`, or is a lone `#`, as no id or colour does.
    pub fn is_clear_comment(&self) -> bool {
        if !self.starts_with_hash() {
            return false;
        }
        match self.cell(0)[1..].chars().next() {
            Some(next) => next == '#' || next.is_whitespace(),
            None => self.filled() == 1,
        }
    }

    /// Whether the row reads as a sentence: it starts with several words, and has a space behind
    /// each delimiter.
    pub fn is_prose(&self) -> bool {
        let has_space = |cell: &str| cell.is_empty() || cell.starts_with(' ');
        self.cell(0).trim().contains(' ') && (self.is_spaced || self.cells().skip(1).all(has_space))
    }
}

pub struct Rows<'a> {
    reader: LineReader<'a>,
    dialect: Dialect,
    parser: csv_core::Reader,
    row: Row,
    /// The present cell as the file spells it.
    raw_cell: Vec<u8>,
    /// The parser's output buffer.
    output: Vec<u8>,
    /// Whether reading failed on a quote.
    pub has_bad_quote: bool,
}

impl<'a> Rows<'a> {
    pub fn new(reader: LineReader<'a>, dialect: Dialect) -> Self {
        let parser =
            ReaderBuilder::new().delimiter(dialect.delimiter).quoting(dialect.has_quoting).build();
        Self {
            reader,
            dialect,
            parser,
            row: Row::default(),
            raw_cell: Vec::new(),
            output: vec![0; BUFFER_BYTES],
            has_bad_quote: false,
        }
    }

    /// The next row that is not blank.
    pub fn next(&mut self) -> Result<Option<&Row>, FileError> {
        let expected_line = self.reader.line();
        loop {
            self.reader.skip_while(is_line_break)?;
            if self.reader.peek()?.is_empty() {
                return Ok(None);
            }
            self.read_row()?;
            if self.row.filled_width() > 0 {
                self.row.follows_blank = self.row.line > expected_line;
                return Ok(Some(&self.row));
            }
        }
    }

    fn read_row(&mut self) -> Result<(), FileError> {
        let mut text = std::mem::take(&mut self.row.text).into_bytes();
        text.clear();
        self.row.cells.clear();
        self.row.line = self.reader.line();
        self.row.is_spaced = self.dialect.is_spaced;
        while !self.read_cell(&mut text)? {
            if self.row.width() >= MAX_COLUMNS {
                let cause = format!("the row has more than {MAX_COLUMNS} cells");
                return Err(self.reader.source.error_at(self.row.line, cause));
            }
            if self.dialect.is_spaced && self.reader.skip_while(|byte| byte == b' ')? == 0 {
                let next = self.reader.peek()?.first();
                self.row.is_spaced &=
                    next.is_none_or(|&byte| byte == self.dialect.delimiter || is_line_break(byte));
            }
        }
        self.row.text = String::from_utf8(text).map_err(|_| self.reader.source.changed())?;
        Ok(())
    }

    /// Appends a cell to `text`, and tells whether it ends the row.
    fn read_cell(&mut self, text: &mut Vec<u8>) -> Result<bool, FileError> {
        let start = text.len();
        let line = self.reader.line();
        let source = self.reader.source;
        let is_quoted = self.dialect.has_quoting && self.reader.peek()?.starts_with(b"\"");
        self.raw_cell.clear();
        let (ends_row, ends_file) = loop {
            let ahead = self.reader.peek()?;
            let (result, read, written) = self.parser.read_field(ahead, &mut self.output);
            let ends_file = ahead.is_empty();
            if is_quoted {
                self.raw_cell.extend_from_slice(&ahead[..read]);
            }
            text.extend_from_slice(&self.output[..written]);
            self.reader.advance(read);
            if text.len() > MAX_ROW_BYTES {
                self.has_bad_quote = is_quoted;
                let hint = if is_quoted { "; a closing quote may be missing" } else { "" };
                return Err(source.error_at(line, row_too_long() + hint));
            }
            match result {
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                ReadFieldResult::Field { record_end } => break (record_end, ends_file),
                ReadFieldResult::End => break (true, true),
            }
        };
        if is_quoted {
            // The last byte is the delimiter or line break, unless the file ends here.
            let raw_cell = &self.raw_cell[..self.raw_cell.len() - usize::from(!ends_file)];
            match check_quotes(raw_cell, &text[start..]) {
                Ok(padding) => text.truncate(text.len() - padding),
                Err(cause) => {
                    self.has_bad_quote = true;
                    return Err(source.error_at(line, cause));
                }
            }
        }
        self.row.cells.push((text.len(), is_quoted));
        self.row.lacks_line_break = ends_file;
        Ok(ends_row)
    }
}

/// A quoted cell ends in a quote, and doubles those of its `text`. Returns how much space follows.
fn check_quotes(raw_cell: &[u8], text: &[u8]) -> Result<usize, &'static str> {
    let quotes = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'"').count();
    let spelt = quotes(raw_cell);
    let kept = quotes(text);
    let trimmed = raw_cell.trim_ascii_end();
    if spelt == 2 * kept + 2 && trimmed.ends_with(b"\"") {
        Ok(raw_cell.len() - trimmed.len())
    } else if is_open(raw_cell) {
        Err("a quote is opened and never closed")
    } else {
        Err("a quoted cell goes on after its closing quote; \
             a quote is missing, or one inside the cell is not doubled")
    }
}

/// Whether all quotes behind the opening one come in pairs.
fn is_open(raw_cell: &[u8]) -> bool {
    raw_cell[1..]
        .chunk_by(|left, right| left == right)
        .all(|run| run[0] != b'"' || run.len() % 2 == 0)
}
