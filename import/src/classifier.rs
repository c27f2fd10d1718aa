//! One pass over the rows below the header, which tells data from what people write around it:
//! comments, a row of units, a repeated header and a footer. A row that no rule explains is data.

use super::{
    Import,
    exported::Exported,
    header::{self, Kind},
    layout::Layout,
    left_out::{Omission, Reason},
    numbers,
    rows::{Row, Rows},
    source::Source,
    summary::count,
    types::{ColumnStats, is_missing},
};
use crate::FileError;

const TOTALS: [&str; 5] = ["total", "totals", "grand total", "sum", "summe"];
/// More rows than this at the end that fill one cell each are sparse data.
const MAX_FOOTER_ROWS: usize = 100;
const MAX_FOOTER_BYTES: usize = 1 << 20;
/// These stand for "no unit" as well as for "no value", so they show neither.
const PLACEHOLDERS: [&str; 3] = ["-", "--", "?"];

pub struct Findings {
    /// One for each column.
    pub stats: Vec<ColumnStats>,
    pub left_out: Vec<Omission>,
    /// Remarks about rows that are imported although they may be no data.
    pub remarks: Vec<String>,
}

pub struct RowClassifier<'a> {
    source: &'a Source,
    layout: &'a Layout,
    exported: Option<&'a Exported>,
    import: &'a Import,
    stats: Vec<ColumnStats>,
    left_out: Vec<Omission>,
    /// The first row, if it may be one of units. Only the rows below it can tell.
    units: Option<Row>,
    /// The latest rows, if they may be a footer. Only the end of the file can tell.
    footer: Vec<Row>,
    /// The first cell of the latest row that fills more than that.
    first_cell_above: String,
    /// Whether a row before that one fills only its first cell, so that a footer cannot be told.
    is_sparse: bool,
    rows: u64,
    last: Option<LastRow>,
    short: Option<ShortRows>,
    /// The line of the first row of data that starts with `#`. That row may have been commented
    /// out.
    first_with_hash: Option<u64>,
}

struct LastRow {
    line: u64,
    fills_only_first: bool,
    is_total: bool,
    may_be_cut_off: bool,
}

/// The rows that leave off cells at their end.
struct ShortRows {
    first: Row,
    count: u64,
    is_full_row_below: bool,
}

impl<'a> RowClassifier<'a> {
    pub fn new(
        source: &'a Source,
        layout: &'a Layout,
        exported: Option<&'a Exported>,
        import: &'a Import,
    ) -> Self {
        Self {
            source,
            layout,
            exported,
            import,
            stats: vec![ColumnStats::default(); layout.first.width()],
            left_out: Vec::new(),
            units: None,
            footer: Vec::new(),
            first_cell_above: String::new(),
            is_sparse: false,
            rows: 0,
            last: None,
            short: None,
            first_with_hash: None,
        }
    }

    pub fn run(mut self, rows: &mut Rows) -> Result<Findings, FileError> {
        while let Some(row) = rows.next()? {
            self.classify(row)?;
        }
        for row in std::mem::take(&mut self.footer) {
            self.leave_out(&row, Reason::Footer);
        }
        self.check_end()?;
        if let Some(row) = self.units.take() {
            if self.are_units_of_columns(&row) {
                self.leave_out(&row, Reason::Units);
            } else {
                self.check_width(&row)?;
                self.note_cells(&row);
                if row.width() < self.layout.min_width() {
                    let count = 1 + self.short.as_ref().map_or(0, |short| short.count);
                    self.short = Some(ShortRows { first: row, count, is_full_row_below: true });
                }
            }
        }
        let remarks = self.remarks();
        Ok(Findings { stats: self.stats, left_out: self.left_out, remarks })
    }

    fn classify(&mut self, row: &Row) -> Result<(), FileError> {
        if self.import.keep_all {
            return self.take_as_data(row);
        }
        if let Some(exported) = self.exported {
            // Exports that were joined into one file have nothing else between their rows.
            if !exported.is_text(row, 0) && self.repeats_header(row) {
                self.leave_out(row, Reason::RepeatedHeader);
                return Ok(());
            }
            return self.take_as_data(row);
        }
        if self.layout.is_one_column_of_text {
            return self.take_as_data(row);
        }

        if self.is_comment(row) {
            self.leave_out(row, Reason::Comment);
        } else if self.repeats_header(row) {
            self.leave_out(row, Reason::RepeatedHeader);
        } else if self.repeats_units(row) {
            self.leave_out(row, Reason::Units);
        } else if self.rows == 0 && self.units.is_none() && self.may_be_units(row) {
            self.units = Some(row.clone());
        } else if self.may_be_footer(row) {
            self.footer.push(row.clone());
        } else {
            for held in std::mem::take(&mut self.footer) {
                self.take_as_data(&held)?;
                self.is_sparse = true;
            }
            self.take_as_data(row)?;
        }
        Ok(())
    }

    fn leave_out(&mut self, row: &Row, reason: Reason) {
        let text = row.joined(self.layout.dialect.delimiter);
        self.left_out.push(Omission::new(row.line, reason, &text));
    }

    /// An id or a colour may start with `#` too, so a comment must also lack the shape of a row.
    fn is_comment(&self, row: &Row) -> bool {
        if !row.starts_with_hash() {
            return false;
        }
        if row.filled_width() == 1 {
            return row.is_clear_comment() || !self.layout.has_hash_ids;
        }
        let has_all_cells =
            row.width() >= self.layout.min_width() && self.layout.excess_width(row).is_none();
        row.is_prose() || (row.is_clear_comment() && !has_all_cells)
    }

    fn repeats_header(&self, row: &Row) -> bool {
        let header = &self.layout.first;
        // A file that was appended brings its byte order mark, which hides a quote behind it.
        let first = match row.cell(0).strip_prefix('\u{feff}') {
            Some(cell) => cell.trim_matches('"'),
            None => row.cell(0),
        };
        let is_name = |column: usize, cell: &str| {
            cell.trim().eq_ignore_ascii_case(header.cell(column).trim())
        };
        let width = row.width().max(header.width());
        self.layout.has_header
            && is_name(0, first)
            && (1..width).all(|column| is_name(column, row.cell(column)))
    }

    /// Whether the row is the first one again, below a repeated header.
    fn repeats_units(&self, row: &Row) -> bool {
        let (Some(units), Some(latest)) = (&self.units, self.left_out.last()) else { return false };
        latest.reason == Reason::RepeatedHeader
            && latest.line + 1 == row.line
            && row.cells().eq(units.cells())
            && self.are_units_of_columns(units)
    }

    /// The cells that say something, with their indexes.
    fn words<'r>(&self, row: &'r Row) -> impl Iterator<Item = (usize, &'r str)> {
        let cells = row.cells().map(str::trim).enumerate();
        cells.filter(|(_, cell)| {
            !is_missing(cell) && !PLACEHOLDERS.contains(cell) && !self.import.is_null(cell)
        })
    }

    fn may_be_units(&self, row: &Row) -> bool {
        let is_unit = |cell: &str| {
            !numbers::starts_like_number(cell)
                && !numbers::is_decorated_number(cell)
                && header::kind(cell) == Some(Kind::Text)
        };
        let is_alone = self.layout.first.width() == 1;
        self.layout.has_header
            && row.filled_width() <= self.layout.first.width()
            && self.words(row).all(|(_, cell)| is_unit(cell) && (!is_alone || is_bracketed(cell)))
    }

    /// A unit stands above numbers or times, or in brackets. A word above text makes the row data.
    fn are_units_of_columns(&self, row: &Row) -> bool {
        let fits = |(index, cell): (usize, &str)| {
            is_bracketed(cell) || self.stats[index].has_only_figures()
        };
        let is_above_numbers = |(index, _): (usize, &str)| self.stats[index].has_only_numbers();
        // A table without any units has a row of dashes in their place.
        let mut filled =
            row.cells().map(str::trim).enumerate().filter(|(_, cell)| !cell.is_empty());
        if filled.clone().all(|(_, cell)| is_dashes(cell) && !self.import.is_null(cell)) {
            return filled.any(is_above_numbers);
        }
        self.words(row).all(fits) && self.words(row).any(is_above_numbers)
    }

    /// A footer is the last rows, if they fill only their first cell and all others fill more. A
    /// footer does not begin with a cell that carries its column on, as the id of a sparse row
    /// does.
    fn may_be_footer(&self, row: &Row) -> bool {
        if row.filled_width() != 1 || self.is_sparse || self.first_cell_above.is_empty() {
            return false;
        }
        if !self.footer.is_empty() {
            let bytes: usize = self.footer.iter().map(Row::bytes).sum();
            return self.footer.len() < MAX_FOOTER_ROWS && bytes < MAX_FOOTER_BYTES;
        }
        let cell = row.cell(0).trim();
        if self.layout.has_hash_ids && cell.starts_with('#') {
            return false;
        }
        match (header::kind(cell), header::kind(&self.first_cell_above)) {
            (Some(Kind::Text), Some(Kind::Text)) => {
                // A name may have fewer words than the one above it.
                let mut above = word_shapes(&self.first_cell_above);
                row.follows_blank || !word_shapes(cell).all(|shape| above.next() == Some(shape))
            }
            (Some(own), Some(above)) => own != above,
            _ => false,
        }
    }

    fn take_as_data(&mut self, row: &Row) -> Result<(), FileError> {
        self.check_width(row)?;
        self.note_cells(row);
        self.rows += 1;
        if row.starts_with_hash() {
            self.first_with_hash.get_or_insert(row.line);
        }

        let is_short = row.width() < self.layout.min_width();
        match &mut self.short {
            Some(short) if is_short => short.count += 1,
            Some(short) => short.is_full_row_below = true,
            None if is_short => {
                self.short =
                    Some(ShortRows { first: row.clone(), count: 1, is_full_row_below: false });
            }
            None => {}
        }

        let fills_only_first = row.filled_width() == 1;
        if !fills_only_first {
            self.is_sparse |= self.last.as_ref().is_some_and(|last| last.fills_only_first);
            // An empty cell has no kind that a footer could differ from, so it counts as text.
            let cell = if is_missing(row.cell(0)) { "-" } else { row.cell(0) };
            cell.clone_into(&mut self.first_cell_above);
        }
        let label = row.cells().find(|cell| !cell.is_empty()).unwrap_or_default();
        let label = label.trim().trim_end_matches(':');
        let is_total = TOTALS.iter().any(|total| total.eq_ignore_ascii_case(label));
        let may_be_cut_off = is_short && row.lacks_line_break;
        self.last = Some(LastRow { line: row.line, fills_only_first, is_total, may_be_cut_off });
        Ok(())
    }

    fn check_width(&self, row: &Row) -> Result<(), FileError> {
        match self.layout.excess_width(row) {
            Some(cause) => Err(self.source.error_at(row.line, cause)),
            None => Ok(()),
        }
    }

    fn note_cells(&mut self, row: &Row) {
        for (index, (column, cell)) in self.stats.iter_mut().zip(row.cells()).enumerate() {
            match self.exported {
                Some(exported) if exported.is_text(row, index) => continue,
                Some(_) => column.note_literal(cell),
                None => {}
            }
            if !self.import.is_null(cell) {
                column.note(cell, row.line);
            }
        }
    }

    /// Where all rows but the last have every cell, those may be a note, or a file that was cut
    /// off.
    fn check_end(&self) -> Result<(), FileError> {
        let Some(ShortRows { first, count: rows, is_full_row_below: false }) = &self.short else {
            return Ok(());
        };
        if self.import.keep_all || *rows == self.rows {
            return Ok(());
        }
        let advice = if first.lacks_line_break {
            "the file ends within it, and may be cut off. If the row is whole, give --keep-all"
        } else if first.follows_blank {
            "if it is a note below the table, take it out of the file, and else give --keep-all"
        } else {
            return Ok(());
        };
        let cells = count(first.width() as u64, "cell");
        let wanted = self.layout.min_width();
        let cause = format!("the row has {cells} and those above it have {wanted}; {advice}");
        Err(self.source.error_at(first.line, cause))
    }

    fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if let Some(ShortRows { first, count: rows, .. }) = &self.short {
            remarks.push(format!(
                "the cells that are left off at the end of {}, such as line {}, are null",
                count(*rows, "row"),
                first.line
            ));
        }
        if let Some(line) = self.first_with_hash {
            remarks.push(format!(
                "line {line} starts with # but has the cells of a row, so such lines are imported"
            ));
        }
        if self.exported.is_some() {
            return remarks;
        }
        let Some(last) = &self.last else { return remarks };
        let line = last.line;
        if last.may_be_cut_off {
            remarks
                .push(format!("line {line} lacks cells and a line break; the file may be cut off"));
        } else if last.is_total {
            remarks.push(format!("line {line} looks like a total, and is imported as a row"));
        } else if last.fills_only_first && !self.first_cell_above.is_empty() {
            remarks
                .push(format!("line {line} fills only its first cell, and is imported as a row"));
        }
        remarks
    }
}

/// Tells `END`, `Confidential`, `Source:`, `nut` and `----` from each other, word by word.
fn word_shapes(text: &str) -> impl Iterator<Item = [bool; 4]> {
    text.split_whitespace().map(|word| {
        [
            word.contains(char::is_alphanumeric),
            word.starts_with(char::is_uppercase),
            word.contains(char::is_lowercase),
            word.ends_with(':'),
        ]
    })
}

fn is_dashes(cell: &str) -> bool {
    cell.bytes().all(|byte| byte == b'-')
}

fn is_bracketed(cell: &str) -> bool {
    (cell.starts_with('[') && cell.ends_with(']')) || (cell.starts_with('(') && cell.ends_with(')'))
}
