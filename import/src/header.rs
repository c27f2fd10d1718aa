//! Tells titles, the header and data apart. When in doubt, a row is kept: that ends in an error
//! or a remark, where skipping it would lose it.

use std::collections::BTreeMap;

use super::{Import, names::find_column, numbers, rows::Row, types};
use crate::export::form;

/// In a narrower table, a title cannot be told from a header that lacks a name.
const MIN_WIDTH_UNDER_TITLE: usize = 3;
/// A blank line further down than this many rows is a part of the table.
const MAX_TITLES_ABOVE_BLANK: usize = 30;
const YEARS: std::ops::RangeInclusive<i64> = 1700..=2200;

/// Where the table starts, as indexes into the sampled rows.
pub struct Start {
    pub row: usize,
    pub has_header: bool,
    /// Another row that could as well be the header.
    pub rival: Option<usize>,
}

pub fn find(rows: &[Row], import: &Import) -> Start {
    if import.skip.is_some() || rows.first().is_none_or(|first| first.cell(0) == form::KEY) {
        return Start { row: 0, has_header: !import.no_header, rival: None };
    }
    let table = Table::new(rows);
    let row = table.header_of_short_rows().unwrap_or_else(|| table.first_below_titles());
    let names_key = |key: &str| find_column(rows[row].cells().map(str::trim), key).is_some();
    let has_header = !import.no_header
        && (table.role(row) != Role::Data
            || import.key.as_deref().is_some_and(|key| key.split(',').all(names_key)));
    let rival = table.rival_of(row).or_else(|| table.narrower_rival_of(row));
    Start { row, has_header, rival: if import.no_header { None } else { rival } }
}

/// Drops the comments from a sample. Comments say nothing of a table's layout, except that the last
/// one above it may be its header, as in `# x,y`. The first `fixed` rows stay in any case.
pub fn without_comments(rows: Vec<Row>, fixed: usize) -> Vec<Row> {
    let mut kept = Vec::new();
    let mut comments = Vec::new();
    for row in rows {
        if row.is_clear_comment() && kept.len() >= fixed {
            comments.push((kept.len(), row));
        } else {
            kept.push(row);
        }
    }
    let table = Table::new(&kept);
    let index = kept.iter().position(|row| table.fits(row)).unwrap_or(0);
    let Some((_, comment)) = comments.into_iter().rfind(|(above, _)| *above == index) else {
        return kept;
    };
    let is_header = kept.is_empty()
        || match table.role(index) {
            Role::Names => false,
            Role::Data => comment.filled() == table.width,
            Role::Unknown => {
                comment.filled() == table.width
                    && !comment.is_prose()
                    && comment.cell(0).trim() != "#"
            }
        };
    if is_header {
        kept.insert(index, comment);
    }
    kept
}

/// The number of cells that most of the table has. Rows of one cell may all be titles.
pub fn usual_width(rows: &[Row]) -> usize {
    let mut counts = BTreeMap::new();
    for row in rows.iter().filter(|row| row.width() > 1) {
        *counts.entry(row.width()).or_insert(0) += 1;
    }
    let weight = |&(width, rows): &(usize, usize)| (rows > 1, rows * width);
    counts.into_iter().max_by_key(weight).map_or(1, |(width, _)| width)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Number,
    Date,
    Boolean,
    Text,
}

/// What a row is, going by the columns below it.
#[derive(PartialEq)]
enum Role {
    Names,
    Data,
    /// Text above text.
    Unknown,
}

struct Table<'a> {
    rows: &'a [Row],
    width: usize,
    /// The number of columns that have anything in them.
    used: usize,
}

impl<'a> Table<'a> {
    fn new(rows: &'a [Row]) -> Self {
        let width = usual_width(rows);
        let is_used =
            |&column: &usize| rows.iter().any(|row| row.width() == width && row.is_filled(column));
        Self { rows, width, used: (0..width).filter(is_used).count() }
    }

    /// Where most rows leave off their last cells, the header is wider than they are. So is a title
    /// with commas in it, but that has a header below it, and no row that is as wide.
    fn header_of_short_rows(&self) -> Option<usize> {
        let widest = self.rows.iter().map(Row::filled_width).max()?;
        let index = self.rows.iter().position(|row| row.filled_width() == widest)?;
        let above = &self.rows[..index];
        let below = &self.rows[index + 1..];
        if widest <= self.width || below.is_empty() || self.role(index) == Role::Data {
            return None;
        }
        let is_title = |row: &Row| row.filled() == 1 || is_comment(row);
        let are_titles = above.iter().all(is_title)
            || (self.rows[index].follows_blank && self.role(index) == Role::Names);
        let has_data_below = match self.role(index + 1) {
            Role::Data => true,
            Role::Names | Role::Unknown => below.iter().any(|row| row.filled_width() == widest),
        };
        (are_titles && has_data_below).then_some(index)
    }

    /// If no row reaches the last name of the header, and the next row could be a header as well,
    /// the wide one may be a title.
    fn narrower_rival_of(&self, index: usize) -> Option<usize> {
        let row = &self.rows[index];
        let below = &self.rows[index + 1..];
        let is_rival = below.len() > 1
            && below.iter().all(|other| other.width() < row.filled_width())
            && below[0].filled() >= self.used.max(2)
            && self.role(index + 1) != Role::Data;
        is_rival.then_some(index + 1)
    }

    fn first_below_titles(&self) -> usize {
        let Some(mut index) = self.first_below_blank().or_else(|| self.first_substantial()) else {
            return 0;
        };
        let role = self.role(index);
        if role == Role::Data {
            // The thin rows right above data are sparse data, or a header with few names.
            while index > 0 && !self.rows[index].follows_blank && self.fits(&self.rows[index - 1]) {
                index -= 1;
            }
        }
        let above = &self.rows[..index];
        let row = &self.rows[index];
        let are_single = above.iter().all(|title| title.filled() == 1);
        let are_titles = above.iter().all(is_comment)
            || match role {
                Role::Names => true,
                Role::Data => are_single && row.follows_blank,
                Role::Unknown if row.follows_blank => {
                    above.iter().all(|title| title.filled() < self.used)
                }
                Role::Unknown => {
                    self.used >= MIN_WIDTH_UNDER_TITLE && are_single && index + 1 < self.rows.len()
                }
            };
        if are_titles { index } else { 0 }
    }

    /// A full row under a blank line, with none that is full above it.
    fn first_below_blank(&self) -> Option<usize> {
        let index =
            self.rows.iter().take(MAX_TITLES_ABOVE_BLANK).position(|row| self.is_full(row))?;
        let is_start = self.rows[index].follows_blank
            && self.rows[0].is_filled(0)
            && self.role(index) != Role::Data
            && !self.has_table_above(index);
        is_start.then_some(index)
    }

    /// Whether a table has begun above `index`: sparse rows, or a header that lacks a name in its
    /// middle, as a title would not.
    fn has_table_above(&self, index: usize) -> bool {
        let is_start = |first: usize| {
            let row = &self.rows[first];
            first + 1 < index || (first < index && row.filled() < row.filled_width())
        };
        self.first_substantial().is_some_and(is_start) && self.role(index) != Role::Names
    }

    /// The first row that fills more than half of the columns, or starts with unnamed ones.
    fn first_substantial(&self) -> Option<usize> {
        self.rows.iter().position(|row| {
            let is_substantial =
                row.filled() * 2 > self.used || (row.filled() > 1 && !row.is_filled(0));
            self.fits(row) && is_substantial && (!is_comment(row) || self.is_full(row))
        })
    }

    /// Lines such as `Source,World Bank` can be as wide as a narrow table below them.
    fn rival_of(&self, index: usize) -> Option<usize> {
        let mut near = index + 1..self.rows.len().min(MAX_TITLES_ABOVE_BLANK);
        let rival = near.find(|&other| self.rows[other].follows_blank)?;
        let row = &self.rows[rival];
        let has_no_figures = |row: &Row| row.cells().all(|cell| kind(cell) == Some(Kind::Text));
        let repeats_header = row.cells().eq(self.rows[index].cells());
        let is_set_apart = self.rows.get(rival + 1).is_some_and(|next| !next.follows_blank);
        let is_candidate = self.is_full(row) && has_no_figures(row) && !repeats_header;
        let is_first_full = !self.rows[index..rival].iter().any(|above| self.is_full(above));
        let is_likely = self.role(rival) == Role::Names || (is_first_full && rival > index + 1);
        (is_candidate && is_set_apart && is_likely).then_some(rival)
    }

    /// Whether the row is as wide as the table, but for a delimiter at the end of either.
    fn fits(&self, row: &Row) -> bool {
        let lacks_last = row.filled_width() + 1 == self.width && self.used < self.width;
        let has_one_more = row.width() == self.width + 1 && row.filled_width() == self.width;
        row.width() == self.width || lacks_last || has_one_more
    }

    fn is_full(&self, row: &Row) -> bool {
        self.fits(row) && row.filled() >= self.used
    }

    fn role(&self, index: usize) -> Role {
        let row = &self.rows[index];
        let below = &self.rows[index + 1..];
        // A row of units would hide that the columns are numbers.
        let below = match below {
            [units, rest @ ..] if !rest.is_empty() && !has_figures(units) => rest,
            _ => below,
        };
        let mut figures = Vec::new();
        for (column, cell) in row.cells().enumerate() {
            match (kind(cell), usual_kind(below, column)) {
                (None, _) | (Some(Kind::Text), None) | (_, Some(Kind::Text)) => {}
                (Some(own), Some(usual)) if own != usual => return Role::Names,
                (Some(_), _) => figures.push(column),
            }
        }
        if figures.is_empty() {
            Role::Unknown
        } else if are_labels(row, below, &figures) {
            Role::Names
        } else {
            Role::Data
        }
    }
}

fn is_comment(row: &Row) -> bool {
    row.cell(0).starts_with('#')
}

/// Whether any cell is a number, a date or a boolean.
fn has_figures(row: &Row) -> bool {
    row.cells().any(|cell| kind(cell).is_some_and(|kind| kind != Kind::Text))
}

/// `None` for a cell that stands for no value.
pub fn kind(cell: &str) -> Option<Kind> {
    let cell = cell.trim();
    if types::is_missing(cell) {
        None
    } else if numbers::is_number(cell)
        || numbers::is_code(cell)
        || numbers::infinity(cell).is_some()
    {
        Some(Kind::Number)
    } else if types::is_date(cell) {
        Some(Kind::Date)
    } else if types::boolean(cell).is_some() {
        Some(Kind::Boolean)
    } else {
        Some(Kind::Text)
    }
}

/// The kind of nine in ten of the column's cells; text if there is none such.
fn usual_kind(rows: &[Row], column: usize) -> Option<Kind> {
    // A footer is no part of the first column.
    let end =
        rows.iter().rposition(|row| row.filled_width() > 1).map_or(rows.len(), |last| last + 1);
    let kinds: Vec<_> = rows[..end].iter().filter_map(|row| kind(row.cell(column))).collect();
    let is_usual =
        |usual: &Kind| kinds.iter().filter(|&kind| kind == usual).count() * 10 >= kinds.len() * 9;
    let usual =
        [Kind::Number, Kind::Date, Kind::Boolean].into_iter().find(is_usual).unwrap_or(Kind::Text);
    (!kinds.is_empty()).then_some(usual)
}

/// Whether the numbers in these columns of `row` name them: as years, or by counting.
fn are_labels(row: &Row, below: &[Row], columns: &[usize]) -> bool {
    let integers = |row: &Row| -> Option<Vec<i64>> {
        columns.iter().map(|&column| row.cell(column).trim().parse().ok()).collect()
    };
    let are_years = |numbers: &[i64]| numbers.iter().all(|number| YEARS.contains(number));
    let are_counted = |numbers: &[i64]| {
        numbers.len() > 1 && numbers.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]))
    };
    let Some(labels) = integers(row) else { return false };
    let all_below = |test: &dyn Fn(&[i64]) -> bool| {
        !below.is_empty() && below.iter().all(|row| integers(row).is_some_and(|own| test(&own)))
    };
    let starts_a_count = labels[0] == 0 || (labels[0] == 1 && columns[0] > 0);
    let is_series = are_counted(&labels) && !all_below(&are_counted);
    if are_years(&labels) {
        is_series || !all_below(&are_years)
    } else {
        is_series && starts_a_count
    }
}
