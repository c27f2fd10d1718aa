//! Records, in each of the formats.

use kruh_client::{Record, Score};
use kruh_proto::text::record_json;
use serde_json::{Map, Value};

use super::{Format, Grid, Output, cell_text};
use crate::failure::Failure;

pub enum SortedBy {
    Score,
    /// A table shows it apart, since the row may be cut off before it.
    Column(String),
}

pub struct RecordList<'a> {
    grid: Grid<'a>,
    by: Option<SortedBy>,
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
        Self { grid: output.grid(header), by }
    }

    pub fn push(&mut self, record: &Record) -> Result<(), Failure> {
        let score = record.score.map(|score| match score {
            Score::Integer(score) => Value::from(score),
            Score::Real(score) => Value::from(score),
        });
        let (key, value, version) =
            (&record.key[..], &record.value[..], record.version.to_string());
        match self.grid.output.format {
            Format::Json => {
                let mut object = record_json(key, value, record.version);
                object.extend(score.map(|score| ("score".to_owned(), score)));
                self.grid.output.json(&object.into())
            }
            Format::Csv => match score {
                Some(score) => {
                    self.grid.push(&[key, value, version.as_bytes(), score.to_string().as_bytes()])
                }
                None => self.grid.push(&[key, value, version.as_bytes()]),
            },
            Format::Table => {
                let sorted_by = self.by.as_ref().map(|by| match by {
                    SortedBy::Score => score,
                    SortedBy::Column(name) => field(value, name),
                });
                match sorted_by.map(|shown| cell_text(&shown.unwrap_or_default())) {
                    Some(shown) => {
                        self.grid.push(&[key, shown.as_bytes(), version.as_bytes(), value])
                    }
                    None => self.grid.push(&[key, version.as_bytes(), value]),
                }
            }
        }
    }

    pub fn finish(self) -> Result<(), Failure> {
        self.grid.finish()
    }
}

fn field(row: &[u8], name: &str) -> Option<Value> {
    let mut row: Map<String, Value> = serde_json::from_slice(row).ok()?;
    row.remove(name).or_else(|| {
        row.into_iter().find(|(field, _)| field.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    })
}
