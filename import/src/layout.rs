//! Works out from its first rows how a delimited file is written, and where its table starts.

use std::cmp::Reverse;

use super::{
    Import,
    header::{self, Kind, Start},
    left_out::{Omission, Reason},
    numbers,
    rows::{Dialect, Row, Rows},
    source::{Source, not_text},
};
use crate::{FileError, export::form};

const DELIMITERS: [u8; 4] = *b",\t;|";
/// How much of a file its layout is judged by.
const SAMPLE_ROWS: usize = 300;
const SAMPLE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Layout {
    pub dialect: Dialect,
    /// The header, or without one the first row of data.
    pub first: Row,
    pub has_header: bool,
    /// The number of cells that a row of data has at most.
    width: usize,
    /// The lines at the start that the user or the file itself has ruled out.
    skipped: u64,
    /// Whether rows of data start with `#`.
    pub has_hash_ids: bool,
    /// In such a file any line can be a row, whatever it looks like.
    pub is_one_column_of_text: bool,
}

impl Layout {
    pub fn detect(source: &Source, import: &Import) -> Result<Self, FileError> {
        let mut buffer = Vec::new();
        let mut skipped = import.skip.unwrap_or(0);
        let Some((line, text)) = source.read(skipped)?.next_line(&mut buffer)? else {
            return Err(empty(source, skipped));
        };
        // UTF-16 without a byte order mark can be valid UTF-8.
        if text.contains('\0') {
            return Err(source.error_at(line, not_text(source.encoding)));
        }
        let announced = announced_delimiter(text);
        if announced.is_some() {
            skipped = line;
        }
        let given = import.delimiter.or(announced).or_else(|| delimiter_of_export(text));
        let sample = |delimiter| Sample::take(source, skipped, delimiter, import);
        let sample = match given {
            Some(delimiter) => sample(delimiter)?,
            None => {
                let usual = if source.has_extension("tsv") { b'\t' } else { b',' };
                let samples: Result<Vec<_>, _> = DELIMITERS.into_iter().rev().map(sample).collect();
                let tables = samples?.into_iter().filter(Sample::is_table);
                match tables.max_by_key(|sample| sample.score(usual, import)) {
                    Some(best) => best,
                    None => sample(usual)?,
                }
            }
        };
        sample.into_layout(source, skipped, import)
    }

    /// The rows of data.
    pub fn rows<'a>(&self, source: &'a Source) -> Result<Rows<'a>, FileError> {
        let mut rows = Rows::new(source.read(self.first.line - 1)?, self.dialect);
        if self.has_header {
            rows.next()?;
        }
        Ok(rows)
    }

    /// The lines above the table.
    pub fn titles(&self, source: &Source) -> Result<Vec<Omission>, FileError> {
        let mut rows = Rows::new(source.read(self.skipped)?, self.dialect);
        let mut titles = Vec::new();
        while let Some(row) = rows.next()?.filter(|row| row.line < self.first.line) {
            let reason = if row.starts_with_hash() { Reason::Comment } else { Reason::Title };
            titles.push(Omission::new(row.line, reason, &row.joined(self.dialect.delimiter)));
        }
        Ok(titles)
    }

    /// A row with fewer cells has left some off.
    pub fn min_width(&self) -> usize {
        if self.has_header { self.first.filled_width() } else { self.first.width() }
    }

    /// How the row is too wide for the table, if it is. Even empty cells count, since a delimiter
    /// in an unquoted cell may have pushed them out.
    pub fn excess_width(&self, row: &Row) -> Option<String> {
        let wanted = self.first.width();
        if row.width() <= self.width && row.filled_width() <= wanted {
            return None;
        }
        let line = self.first.line;
        let (wanted, model) = if row.width() == wanted {
            (self.width, "most rows have".to_owned())
        } else if self.has_header {
            (wanted, format!("the header on line {line} has"))
        } else {
            (wanted, format!("line {line} has"))
        };
        Some(format!(
            "the row has {} cells and {model} {wanted}; if the header or the separator was \
             misread, give --skip or --delimiter",
            row.width()
        ))
    }
}

/// The first rows, as one dialect reads them.
struct Sample {
    dialect: Dialect,
    rows: Vec<Row>,
    /// What ended the sample early.
    failure: Option<FileError>,
    has_bad_quote: bool,
}

impl Sample {
    /// Picks the dialect that goes with the delimiter.
    fn take(
        source: &Source,
        skipped: u64,
        delimiter: u8,
        import: &Import,
    ) -> Result<Self, FileError> {
        let read = |dialect| Self::read(source, skipped, dialect, import);
        let quoted = Dialect { delimiter, has_quoting: true, is_spaced: false };
        let spaced = read(Dialect { is_spaced: true, ..quoted })?;
        let header = spaced.rows.get(spaced.start(import).row);
        if header.is_some_and(|header| header.filled() > 1 && header.is_spaced) {
            return Ok(spaced);
        }
        let plain = read(quoted)?;
        if plain.has_bad_quote && delimiter == b'\t' {
            return read(Dialect { has_quoting: false, ..quoted });
        }
        Ok(plain)
    }

    fn read(
        source: &Source,
        skipped: u64,
        dialect: Dialect,
        import: &Import,
    ) -> Result<Self, FileError> {
        let mut reader = Rows::new(source.read(skipped)?, dialect);
        let mut rows = Vec::<Row>::new();
        let mut bytes = 0;
        let mut failure = None;
        // Behind `--skip` the table starts, whatever its first row looks like.
        let fixed = usize::from(import.skip.is_some());
        while rows.len() < SAMPLE_ROWS && (bytes < SAMPLE_BYTES || rows.len() < 2) {
            let row = match reader.next() {
                Ok(Some(row)) => row,
                Ok(None) => break,
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            };
            // Of a block of comments only the last can be the header, so they do not fill the
            // sample.
            if row.is_clear_comment()
                && rows.len() > fixed
                && let Some(comment) = rows.pop_if(|above| above.is_clear_comment())
            {
                bytes -= comment.bytes();
            }
            bytes += row.bytes();
            rows.push(row.clone());
        }
        let rows = header::without_comments(rows, fixed);
        Ok(Self { dialect, rows, failure, has_bad_quote: reader.has_bad_quote })
    }

    fn start(&self, import: &Import) -> Start {
        header::find(&self.rows, import)
    }

    fn rows_of_usual_width(&self) -> impl Iterator<Item = &Row> {
        let width = header::usual_width(&self.rows);
        self.rows.iter().filter(move |row| row.width() == width && width > 1)
    }

    /// A mark that some cells of a single column happen to have is no delimiter.
    fn is_table(&self) -> bool {
        let fitting = self.rows_of_usual_width().count();
        let at_end = self.rows.iter().rev().take_while(|row| row.width() > 1).count();
        self.rows.first().is_some_and(|first| first.width() > 1)
            || fitting * 2 > self.rows.len()
            || (fitting > 1 && at_end >= fitting)
    }

    /// A score for this dialect. The best dialect cuts all rows, or else the most, into cells that
    /// fit under the header. Next, it cuts them evenly, and leaves the fewest other delimiters in
    /// them, decimal commas aside.
    fn score(&self, usual: u8, import: &Import) -> impl Ord + use<> {
        let is_uncut = |&(row, column): &(&Row, usize)| {
            let cell = row.cell(column);
            !row.is_quoted(column)
                && cell.bytes().any(|byte| DELIMITERS.contains(&byte))
                && !numbers::is_number(cell)
        };
        let cells = self
            .rows_of_usual_width()
            .flat_map(|row| (0..row.width()).map(move |column| (row, column)));
        let table = &self.rows[self.start(import).row..];
        let width = header::usual_width(&self.rows);
        let is_even = table.len() > 1 && width > 1 && table.iter().all(|row| row.width() == width);
        // A dialect that makes titles of most rows has found a few that happen to agree.
        let is_whole = self.failure.is_none() && table.len() * 2 > self.rows.len();
        let header_width = table.first().map_or(0, Row::width);
        let fits = |row: &&Row| row.width() > 1 && row.filled_width() <= header_width;
        let fitting = table.iter().filter(fits).count();
        let all_fit = table.len() > 1 && fitting == table.len();
        (
            all_fit && is_whole && self.dialect.has_quoting,
            if header_width > 1 && table.len() > 1 { fitting } else { 0 },
            is_even && is_whole && self.dialect.has_quoting,
            self.rows_of_usual_width().count(),
            self.dialect.delimiter == b'\t',
            Reverse(cells.filter(is_uncut).count()),
            width,
            self.dialect.delimiter == usual,
        )
    }

    fn into_layout(
        self,
        source: &Source,
        skipped: u64,
        import: &Import,
    ) -> Result<Layout, FileError> {
        let Start { row, has_header, rival } = self.start(import);
        let Some((first, below)) = self.rows[row..].split_first() else {
            return Err(self.failure.unwrap_or_else(|| empty(source, skipped)));
        };
        if let Some(rival) = rival {
            let own = first.line;
            let other = self.rows[rival].line;
            let own_skip = own - 1;
            let other_skip = other - 1;
            return Err(source.error_at(
                own,
                format!(
                    "either this or line {other} is the header; \
                     give --skip {own_skip} or --skip {other_skip}"
                ),
            ));
        }
        // Some programs end each row with a delimiter but not the header, or the other way round.
        let usual = header::usual_width(below);
        let agrees = |row: &Row| row.width() <= usual && row.filled_width() <= first.width();
        let only_ends_differ =
            has_header && usual >= first.filled_width() && below.iter().all(agrees);
        let width = if only_ends_differ && !below.is_empty() { usual } else { first.width() };
        let data = if has_header { below } else { &self.rows[row..] };
        let has_hash_id =
            |row: &Row| row.cell(0).starts_with('#') && row.filled() > 1 && !row.is_prose();
        let is_figure =
            |row: &&Row| header::kind(row.cell(0)).is_some_and(|kind| kind != Kind::Text);
        let figures = data.iter().filter(is_figure).count();
        Ok(Layout {
            dialect: self.dialect,
            first: first.clone(),
            has_header,
            width,
            skipped,
            has_hash_ids: data.iter().any(has_hash_id),
            is_one_column_of_text: first.width() == 1 && (figures == 0 || figures * 2 < data.len()),
        })
    }
}

/// Excel's first line, `sep=;`. It may have been quoted, or filled up with delimiters.
fn announced_delimiter(line: &str) -> Option<u8> {
    let (word, rest) = line.trim_start_matches('"').split_once('=')?;
    // A tab has been trimmed off the line.
    let (&delimiter, rest) = rest.as_bytes().split_first().unwrap_or((&b'\t', &[]));
    let is_rest_empty = rest.iter().all(|&byte| byte == delimiter || byte == b'"');
    (word.eq_ignore_ascii_case("sep") && is_rest_empty && delimiter != b'"').then_some(delimiter)
}

fn delimiter_of_export(line: &str) -> Option<u8> {
    let next = line.strip_prefix(form::KEY)?.bytes().next().unwrap_or(b',');
    DELIMITERS.contains(&next).then_some(next)
}

fn empty(source: &Source, skipped: u64) -> FileError {
    let behind = if skipped > 0 { format!(" behind line {skipped}") } else { String::new() };
    FileError::new(format!("{} is empty{behind}", source.name))
}
