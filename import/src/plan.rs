//! A file that has been checked from end to end, and the records that it stands for.

use kruh_types::{Key, limits};
use sha2::{Digest, Sha256};

use super::{
    Import,
    delimited::Delimited,
    json::Json,
    keys::{Repeat, SeenKeys, leading},
    left_out::LeftOut,
    source::Source,
    summary::{count, excerpt},
};
use crate::{FileError, export::form};

pub struct Entry {
    /// The line on which the row starts.
    pub line: u64,
    /// `None` if the file gives no keys.
    pub key: Option<Vec<u8>>,
    pub value: Vec<u8>,
}

enum Format {
    Delimited(Box<Delimited>),
    Json(Json),
}

pub struct Plan {
    pub rows: u64,
    source: Source,
    format: Format,
    left_out: LeftOut,
    /// The columns that keys come from, as the user would name them.
    key: Option<String>,
    /// A hash of all rows, which starts every key that the file does not give, so that the same
    /// file again writes the same keys and another file writes others.
    fingerprint: u64,
}

impl Plan {
    /// Fails on anything that would stop the import half-way.
    pub fn check(source: Source, import: &Import) -> Result<Self, FileError> {
        let mut left_out = Vec::new();
        let (format, is_export) = match Json::analyse(&source, import, &mut left_out)? {
            Some(json) => {
                let is_export = json.is_export;
                (Format::Json(json), is_export)
            }
            None => {
                let delimited = Delimited::analyse(&source, import, &mut left_out)?;
                let is_export = delimited.is_export();
                (Format::Delimited(Box::new(delimited)), is_export)
            }
        };
        let left_out = LeftOut::new(left_out);
        if import.strict {
            left_out.refuse(&source)?;
        }
        let key = import.key.clone().or(is_export.then(|| form::KEY.to_owned()));
        let mut plan = Self { rows: 0, source, format, left_out, key, fingerprint: 0 };
        let mut rows = 0;
        let mut contents = Sha256::new();
        let mut seen = SeenKeys::default();
        plan.for_each_entry(|entry| {
            rows += 1;
            plan.check_sizes(&entry)?;
            match &entry.key {
                Some(key) => seen.add(key, entry.line),
                None => contents.update(&entry.value),
            }
            Ok(())
        })?;
        if let Some(repeat) = seen.first_repeat() {
            return Err(plan.repeated(&repeat));
        }
        plan.rows = rows;
        plan.fingerprint = u64::from_be_bytes(leading(&contents.finalize()));
        Ok(plan)
    }

    /// What was understood, a line at a time.
    pub fn summary(&self) -> Vec<String> {
        let (form, details) = match &self.format {
            Format::Delimited(delimited) => (delimited.form(), &delimited.details[..]),
            Format::Json(json) => (json.form(), &json.details[..]),
        };
        let Source { name, encoding, .. } = &self.source;
        let keys = match &self.key {
            Some(columns) => format!("keys: from {columns}"),
            None => "keys: numbered in the file's order; --key takes them from columns".to_owned(),
        };
        let rows = count(self.rows, "row");
        let mut lines = vec![format!("{name}: {rows} in {}, {form}", encoding.name())];
        for detail in details.iter().chain(&self.left_out.remarks()) {
            lines.push(format!("  {detail}"));
        }
        lines.push(format!("  {keys}"));
        lines
    }

    pub fn numbers_its_keys(&self) -> bool {
        self.key.is_none()
    }

    pub fn for_each_record(
        &self,
        mut take: impl FnMut(Vec<u8>, Vec<u8>) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        let digits = self.rows.to_string().len();
        let mut number = 0_u64;
        self.for_each_entry(|Entry { key, value, .. }| {
            number += 1;
            let numbered = || format!("{:016x}-{number:0digits$}", self.fingerprint).into_bytes();
            take(key.unwrap_or_else(numbered), value)
        })
    }

    fn for_each_entry(
        &self,
        take: impl FnMut(Entry) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        self.source.check_unchanged()?;
        match &self.format {
            Format::Delimited(delimited) => {
                delimited.for_each_entry(&self.source, &self.left_out, take)
            }
            Format::Json(json) => json.for_each_entry(&self.source, take),
        }?;
        self.source.check_unchanged()
    }

    fn check_sizes(&self, Entry { line, key, value }: &Entry) -> Result<(), FileError> {
        let columns = self.key.as_deref().unwrap_or_default();
        if value.len() > limits::VALUE_BYTES {
            return Err(self.source.error_at(*line, limits::value_too_large()));
        }
        let Some(key) = key else { return Ok(()) };
        let cause = match Key::new(key) {
            Ok(_) => return Ok(()),
            Err(_) if key.is_empty() => format!("the key, from {columns}, is empty"),
            Err(error) => format!("the key, from {columns}, is too long: {error}"),
        };
        Err(self.source.error_at(*line, cause))
    }

    /// The error for a repeated key. Only the key's hash was kept, so this reads up to its line
    /// again.
    fn repeated(&self, &Repeat { line, first_line, rows }: &Repeat) -> FileError {
        let others = match rows - 1 {
            0 => String::new(),
            more => format!(", and there are repeats in {}", count(more, "more row")),
        };
        let stop_at_line = |entry: Entry| {
            if entry.line != line {
                return Ok(());
            }
            let Some(key) = entry.key else { return Ok(()) };
            let key = excerpt(&String::from_utf8_lossy(&key));
            Err(self.source.error_at(
                line,
                format!(
                    "the key {key} is also that of line {first_line}{others}; nothing was written"
                ),
            ))
        };
        match self.for_each_entry(stop_at_line) {
            Err(error) => error,
            Ok(()) => self.source.changed(),
        }
    }
}
