//! Works out how a delimited file is written, from its first rows.

use std::{collections::BTreeMap, io::Read};

use csv::{ByteRecord, Reader, ReaderBuilder};

use super::{
    quotes::{Flaw, find_flaw},
    source::Source,
};
use crate::failure::Failure;

const DELIMITERS: [u8; 4] = *b",\t;|";
const SAMPLE_ROWS: usize = 200;
/// In a narrower table, a title cannot be told from a header that lacks a name.
const NARROWEST_UNDER_TITLE: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dialect {
    pub delimiter: u8,
    has_quoting: bool,
}

impl Dialect {
    pub fn detect(sample: &[u8], delimiter: Option<u8>) -> Self {
        let has_bare_quotes = matches!(find_flaw(sample, b'\t'), Ok(Some(_)));
        let with =
            |delimiter| Self { delimiter, has_quoting: delimiter != b'\t' || !has_bare_quotes };
        // The one that cuts the most rows into the same number of cells, and then into the most.
        let fit = |dialect: &Self| {
            Some(usual_width(&dialect.rows(sample))).filter(|&(_, width)| width > 1)
        };
        let best =
            DELIMITERS.map(with).into_iter().rev().max_by_key(fit).expect("there are delimiters");
        let rows = best.rows(sample);
        // A mark that some cells of a single column happen to have is no delimiter.
        let is_likely = usual_width(&rows).0 * 2 > rows.len();
        with(delimiter.unwrap_or(if is_likely { best.delimiter } else { DELIMITERS[0] }))
    }

    /// Checks the quotes of the whole table. Plain TSV has no quoting, and shows it by a cell such
    /// as `"Heroes" (live)`.
    pub fn confirm(self, source: &Source, start: u64) -> Result<Self, Failure> {
        let flaw = find_flaw(source.read_from(start)?, self.delimiter);
        match flaw.map_err(|error| source.cannot_read(&error))? {
            flaw if self.delimiter == b'\t' => Ok(Self { has_quoting: flaw.is_none(), ..self }),
            None => Ok(self),
            Some((offset, Flaw::Unclosed)) => {
                Err(source.error_at(start + offset, "a quote is opened and never closed"))
            }
            Some((offset, Flaw::TextAfterClosing)) => Err(source.error_at(
                start + offset,
                "a quoted cell goes on after its closing quote; \
                 a quote is missing, or one inside the cell is not doubled",
            )),
        }
    }

    pub fn reader<R: Read>(self, input: R) -> Reader<R> {
        let mut builder = ReaderBuilder::new();
        builder
            .has_headers(false)
            .flexible(true)
            .delimiter(self.delimiter)
            .quoting(self.has_quoting)
            .from_reader(input)
    }

    /// Where the header starts: behind any rows that fill far fewer cells than the table is wide.
    pub fn header_offset(self, sample: &[u8]) -> u64 {
        let rows = self.rows(sample);
        let (_, width) = usual_width(&rows);
        // A row that starts with unnamed columns and names several is a header.
        let is_title = |row: &&ByteRecord| {
            width >= NARROWEST_UNDER_TITLE
                && filled(row) * 2 <= width
                && (filled(row) == 1 || !row[0].trim_ascii().is_empty())
        };
        let header = rows
            .iter()
            .find(|row| !is_title(row))
            .filter(|row| row.len() == width && filled(row) + 1 >= width);
        header.and_then(ByteRecord::position).map_or(0, csv::Position::byte)
    }

    fn rows(self, sample: &[u8]) -> Vec<ByteRecord> {
        let rows = self.reader(sample).into_byte_records().map_while(Result::ok);
        rows.filter(|row| filled(row) > 0).take(SAMPLE_ROWS).collect()
    }
}

pub fn filled(row: &ByteRecord) -> usize {
    row.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}

/// How many rows have the most common number of cells, and that number.
fn usual_width(rows: &[ByteRecord]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(row.len()).or_insert(0) += 1;
    }
    counts.into_iter().map(|(width, rows)| (rows, width)).max().unwrap_or((0, 0))
}
