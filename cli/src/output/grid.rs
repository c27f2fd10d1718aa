//! Rows under a header, streamed as CSV or as aligned columns.

use console::{Term, measure_text_width, truncate_str};
use kruh_types::spreadsheet::csv_line;
use serde_json::Value;

use super::{Format, Output, escape};
use crate::failure::Failure;

/// Columns are as wide as these first rows need, so that the rest can stream.
const MEASURED_ROWS: usize = 1000;
const MEASURED_BYTES: usize = 1 << 20;
/// One long cell does not push all other rows aside.
const MAX_COLUMN_WIDTH: usize = 48;
/// On a terminal the last column is cut at the edge, but never below this.
const MIN_LAST_COLUMN_WIDTH: usize = 24;

pub struct Grid<'a> {
    pub output: &'a mut Output,
    /// `None` once the header has gone out with the first row.
    header: Option<Vec<String>>,
    buffered: Vec<Vec<String>>,
    buffered_bytes: usize,
    widths: Option<Vec<usize>>,
    terminal_width: Option<usize>,
}

impl<'a> Grid<'a> {
    pub(super) fn new(output: &'a mut Output, header: Vec<String>) -> Self {
        let terminal_width = Term::stdout().size_checked().map(|(_, columns)| columns.into());
        Self {
            output,
            header: Some(header),
            buffered: Vec::new(),
            buffered_bytes: 0,
            widths: None,
            terminal_width,
        }
    }

    pub fn push(&mut self, cells: &[impl AsRef<[u8]>]) -> Result<(), Failure> {
        if let Some(header) = self.header.take() {
            self.push(&header)?;
        }
        if self.output.format == Format::Csv {
            return self.write_csv(cells);
        }
        self.buffered.push(cells.iter().map(|cell| escape::printable(cell.as_ref())).collect());
        self.buffered_bytes += cells.iter().map(|cell| cell.as_ref().len()).sum::<usize>();
        if self.widths.is_some()
            || self.buffered.len() > MEASURED_ROWS
            || self.buffered_bytes > MEASURED_BYTES
        {
            self.write_buffered()?;
        }
        Ok(())
    }

    pub fn push_values<'v>(
        &mut self,
        values: impl IntoIterator<Item = &'v Value>,
    ) -> Result<(), Failure> {
        let cells: Vec<_> = values.into_iter().map(cell_text).collect();
        self.push(&cells)
    }

    /// Prints the rows so far, which then settle the widths.
    pub fn flush(&mut self) -> Result<(), Failure> {
        if !self.buffered.is_empty() {
            self.write_buffered()?;
        }
        self.output.flush()
    }

    /// Without rows, CSV still has its header, and a table prints nothing.
    pub fn finish(mut self) -> Result<(), Failure> {
        match self.header.take() {
            Some(header) if self.output.format == Format::Csv => self.write_csv(&header),
            _ => self.write_buffered(),
        }
    }

    fn write_csv(&mut self, cells: &[impl AsRef<[u8]>]) -> Result<(), Failure> {
        self.output.value(&csv_line(cells))
    }

    fn write_buffered(&mut self) -> Result<(), Failure> {
        let rows = std::mem::take(&mut self.buffered);
        let widths = self.widths.get_or_insert_with(|| measure_columns(&rows));
        for row in &rows {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(&*widths) {
                line += cell;
                line += &" ".repeat(width.saturating_sub(measure_text_width(cell)) + 2);
            }
            match (&row[widths.len()], self.terminal_width) {
                (last, _) if last.is_empty() => line.truncate(line.trim_end().len()),
                (last, None) => line += last,
                (last, Some(width)) => {
                    let available =
                        width.saturating_sub(measure_text_width(&line)).max(MIN_LAST_COLUMN_WIDTH);
                    line += &truncate_str(last, available, "…");
                }
            }
            self.output.write((line + "\n").as_bytes())?;
        }
        Ok(())
    }
}

/// The width of each column but the last, which is not padded.
fn measure_columns(rows: &[Vec<String>]) -> Vec<usize> {
    let width = |column: usize| {
        let widest = rows.iter().map(|row| measure_text_width(&row[column])).max();
        widest.unwrap_or(0).min(MAX_COLUMN_WIDTH)
    };
    let padded = rows.first().map_or(0, |header| header.len() - 1);
    (0..padded).map(width).collect()
}

fn cell_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            items.iter().map(cell_text).collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    }
}

/// The rows that came before a failure are printed too.
impl Drop for Grid<'_> {
    fn drop(&mut self) {
        let _ = self.write_buffered();
    }
}
