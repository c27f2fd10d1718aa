//! Records, in each of the formats.

use kruh_client::Record;
use kruh_proto::Scalar;
use kruh_types::text::record_json;

use super::{Format, Grid, Output};
use crate::failure::Failure;

pub enum SortedBy {
    Score,
    /// A table shows this column by itself, since the value may be cut off before it.
    Column(String),
}

pub struct RecordList<'a> {
    grid: Grid<'a>,
}

impl<'a> RecordList<'a> {
    pub fn new(output: &'a mut Output, by: Option<SortedBy>) -> Self {
        let header = match (output.format, &by) {
            (Format::Table, Some(SortedBy::Score)) => vec!["key", "score", "version", "value"],
            (Format::Table, Some(SortedBy::Column(name))) => vec!["key", name, "version", "value"],
            (Format::Table, None) => vec!["key", "version", "value"],
            (_, Some(SortedBy::Score)) => vec!["key", "value", "version", "score"],
            _ => vec!["key", "value", "version"],
        };
        Self { grid: output.grid(header) }
    }

    pub fn push(&mut self, record: &Record) -> Result<(), Failure> {
        let number = record.sorted_by().number_text();
        let score = if record.score.is_some() { number.clone() } else { None };
        let key = &record.key[..];
        let value = &record.value[..];
        let version = record.version.to_string();
        match self.grid.output.format {
            Format::Json => {
                let mut object = record_json(key, value, record.version, record.expires);
                if let Some(cursor) = record.cursor() {
                    object.insert("cursor".to_owned(), cursor.into());
                }
                match score {
                    Some(score) => self.grid.output.json_with_number(object, "score", &score),
                    None => self.grid.output.json(&object.into()),
                }
            }
            Format::Csv => match score {
                Some(score) => self.grid.push(&[key, value, version.as_bytes(), score.as_bytes()]),
                None => self.grid.push(&[key, value, version.as_bytes()]),
            },
            Format::Table => match (record.sorted_by(), number) {
                (Scalar::Text(text), _) => self.grid.push(&[key, text, version.as_bytes(), value]),
                (_, Some(number)) => {
                    self.grid.push(&[key, number.as_bytes(), version.as_bytes(), value])
                }
                _ => self.grid.push(&[key, version.as_bytes(), value]),
            },
        }
    }

    pub fn finish(self) -> Result<(), Failure> {
        self.grid.finish()
    }
}
