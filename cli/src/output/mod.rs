//! Prints results as a table, JSON Lines or CSV. Stored text stays text: it never controls a
//! terminal or becomes a spreadsheet's formula.

mod escape;
mod grid;
mod records;

use std::{
    fmt::Display,
    io::{self, BufWriter, IsTerminal, Stdout, Write},
};

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::grid::Grid;
pub use self::{
    escape::printable,
    records::{RecordList, SortedBy},
};
use crate::failure::{Exit, Failure};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

pub struct Output {
    pub format: Format,
    is_terminal: bool,
    carries_file: bool,
    stdout: BufWriter<Stdout>,
}

impl Output {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            is_terminal: io::stdout().is_terminal(),
            carries_file: false,
            stdout: BufWriter::new(io::stdout()),
        }
    }

    /// A file has been written to stdout, so the command's summary goes to stderr.
    pub fn reserve_for_file(&mut self) {
        self.carries_file = true;
    }

    /// A result that is one object. As a table, it is `lines` instead.
    pub fn object(&mut self, object: Map<String, Value>, lines: &[String]) -> Result<(), Failure> {
        if self.carries_file {
            for line in lines {
                note(line);
            }
            return Ok(());
        }
        match self.format {
            Format::Table => lines.iter().try_for_each(|line| self.line(line)),
            Format::Json => self.json(&object.into()),
            Format::Csv => {
                let mut grid = self.grid(object.keys());
                grid.push_values(object.values())?;
                grid.finish()
            }
        }
    }

    /// The result of a command that has moved rows, such as `imported 3 rows`.
    pub fn rows_done(&mut self, verb: &str, rows: u64) -> Result<(), Failure> {
        let line = format!("{verb} {}", count(rows, "row", "rows"));
        self.object(Map::from_iter([("rows".to_owned(), rows.into())]), &[line])
    }

    /// Rows under a header: CSV in that format, and aligned columns in any other.
    pub fn grid(&mut self, header: impl IntoIterator<Item: ToString>) -> Grid<'_> {
        Grid::new(self, header.into_iter().map(|name| name.to_string()).collect())
    }

    pub fn json(&mut self, value: &Value) -> Result<(), Failure> {
        self.json_text(value.to_string())
    }

    pub fn json_lines(&mut self, items: impl IntoIterator<Item: Serialize>) -> Result<(), Failure> {
        for item in items {
            self.json(&json!(item))?;
        }
        Ok(())
    }

    pub fn json_with_number(
        &mut self,
        object: Map<String, Value>,
        name: &str,
        number: &str,
    ) -> Result<(), Failure> {
        self.json_text(kruh_types::text::json_with_number(object, name, number))
    }

    /// One line that is JSON already.
    pub fn json_text(&mut self, line: String) -> Result<(), Failure> {
        let line = if self.is_terminal { escape::json_for_terminal(&line) } else { line };
        self.write(line.as_bytes())?;
        self.write(b"\n")
    }

    pub fn line(&mut self, line: &str) -> Result<(), Failure> {
        self.write(printable(line.as_bytes()).as_bytes())?;
        self.write(b"\n")
    }

    /// A value, byte for byte unless it goes to a terminal.
    pub fn value(&mut self, value: &[u8]) -> Result<(), Failure> {
        if !self.is_terminal {
            return self.write(value);
        }
        self.write(escape::printable_lines(value.strip_suffix(b"\n").unwrap_or(value)).as_bytes())?;
        self.write(b"\n")
    }

    pub fn flush(&mut self) -> Result<(), Failure> {
        self.stdout.flush().map_err(cannot_write)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.stdout.write_all(bytes).map_err(cannot_write)
    }
}

/// A number with its noun, such as `1 row` or `2 rows`.
pub fn count(number: u64, singular: &str, plural: &str) -> String {
    format!("{number} {}", if number == 1 { singular } else { plural })
}

fn cannot_write(error: io::Error) -> Failure {
    let exit =
        if error.kind() == io::ErrorKind::BrokenPipe { Exit::Unread } else { Exit::BadInput };
    Failure::new(exit, format!("cannot write the output: {error}"))
}

/// One line on stderr.
pub fn note(message: impl Display) {
    // The line goes out in one write, so that no other output gets into it.
    let line = format!("{}\n", printable(message.to_string().as_bytes()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// The bar shows only if stderr is a terminal, and goes away when it is dropped.
pub fn progress_bar(total: u64, unit: &'static str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}, {eta} left");
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    bar.with_message(unit).with_finish(ProgressFinish::AndClear)
}

/// Like [`progress_bar`], where the total is not known.
pub fn progress_count(unit: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{human_pos} {msg}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    bar.with_message(unit).with_finish(ProgressFinish::AndClear)
}
