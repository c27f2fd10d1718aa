//! JSON Lines, whose rows are stored as they are written, and arrays of objects.

mod rewrite;
mod scanner;
mod shape;

use std::borrow::Cow;

use serde_json::value::RawValue;

pub use self::rewrite::{INFINITY, NEGATIVE_INFINITY};
use self::{scanner::Scanner, shape::Shape};
use super::{
    Import, keys,
    left_out::{Omission, Reason},
    names::{find_column, named_columns},
    plan::Entry,
    source::Source,
    summary::{count, excerpt},
};
use crate::{
    FileError,
    export::form::{self, Field},
};

pub struct Json {
    shape: Shape,
    /// Whether the rows carry their own keys.
    pub is_export: bool,
    key: Option<String>,
    skipped: u64,
    keeps_all: bool,
    /// What was understood beyond the [form](Self::form), a line at a time.
    pub details: Vec<String>,
}

/// What a pass over the file meets.
enum Item<'a> {
    /// `line` is the one on which the row starts.
    Row {
        line: u64,
        text: &'a str,
    },
    Comment(Omission),
}

impl Json {
    /// Reads the whole file, to find what is not stored as it is written. `None` if it is delimited
    /// text.
    pub fn analyse(
        source: &Source,
        import: &Import,
        left_out: &mut Vec<Omission>,
    ) -> Result<Option<Self>, FileError> {
        let mut details = Vec::new();
        let Some(shape) = Shape::detect(source, import, left_out, &mut details)? else {
            return Ok(None);
        };
        if let Some(flag) = import.flag_for_delimited_text() {
            let reason = format!("it is for CSV and TSV, and {} is JSON", source.name);
            return Err(FileError::new(format!("{flag} does not apply to `import`: {reason}")));
        }
        let mut file = Self {
            shape,
            is_export: false,
            key: import.key.clone(),
            skipped: import.skip.unwrap_or(0),
            keeps_all: import.keep_all,
            details,
        };

        let mut is_export = None;
        let mut first_repaired = None;
        let mut repaired_rows = 0;
        file.for_each_item(source, |item| {
            match item {
                Item::Comment(comment) => left_out.push(comment),
                Item::Row { line, text } => {
                    let repaired = rewrite::without_python_words(text);
                    if repaired.is_some() {
                        first_repaired.get_or_insert(line);
                        repaired_rows += 1;
                    }
                    if is_export.is_none() {
                        let fields = form::fields(repaired.as_deref().unwrap_or(text));
                        is_export = Some(fields.is_ok_and(|own| own_key_index(&own).is_some()));
                    }
                }
            }
            Ok(())
        })?;
        file.is_export = is_export.unwrap_or(false);
        if file.is_export && file.key.as_deref() == Some(form::KEY) {
            file.key = None;
        }
        if let Some(line) = first_repaired {
            file.details.push(format!(
                "NaN becomes null and Infinity {INFINITY} in {}, such as line {line}",
                count(repaired_rows, "row")
            ));
        }
        Ok(Some(file))
    }

    pub fn form(&self) -> String {
        match &self.shape {
            Shape::Lines => "JSON Lines".to_owned(),
            Shape::Array => "a JSON array".to_owned(),
            Shape::Wrapped { name, .. } => format!("the JSON array in the field {}", excerpt(name)),
        }
    }

    pub fn for_each_entry(
        &self,
        source: &Source,
        mut take: impl FnMut(Entry) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        self.for_each_item(source, |item| {
            let Item::Row { line, text } = item else { return Ok(()) };
            let mut text = rewrite::without_python_words(text).map_or(text.into(), Cow::Owned);
            if !matches!(self.shape, Shape::Lines) {
                // Checked first, since without its space `1 2` would pass for a number.
                parse_item(source, line, &text)?;
                text = rewrite::compact(&text).into();
            }
            let entry = self.entry(line, &text).map_err(|cause| source.error_at(line, cause))?;
            take(entry)
        })
    }

    fn for_each_item(
        &self,
        source: &Source,
        mut take: impl FnMut(Item) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        let mut buffer = Vec::new();
        if matches!(self.shape, Shape::Lines) {
            let mut reader = source.read(self.skipped)?;
            while let Some((line, text)) = reader.next_line(&mut buffer)? {
                // A file that was appended brings its byte order mark.
                let text = text.strip_prefix('\u{feff}').unwrap_or(text);
                if shape::is_comment(text.as_bytes()) && !self.keeps_all {
                    take(Item::Comment(Omission::new(line, Reason::Comment, text)))?;
                } else {
                    take(Item::Row { line, text })?;
                }
            }
            return Ok(());
        }

        let mut comments = Vec::new();
        let reader = shape::start(source, self.skipped, |comment| comments.push(comment))?;
        for comment in comments {
            take(Item::Comment(comment))?;
        }
        let mut scanner = Scanner::new(reader);
        if let Shape::Wrapped { index, .. } = self.shape {
            scanner.expect(b'{')?;
            for _ in 0..index {
                scanner.name()?;
                scanner.skip_value()?;
                scanner.expect(b',')?;
            }
            scanner.name()?;
        }
        loop {
            scanner.expect(b'[')?;
            let mut has_more = !scanner.accept(b']')?;
            while has_more {
                let (line, text) = scanner.value(&mut buffer)?;
                take(Item::Row { line, text })?;
                has_more = scanner.has_more(b']')?;
            }
            // The rest of a wrapper was read when its shape was found.
            if matches!(self.shape, Shape::Wrapped { .. }) || scanner.peek()?.is_none() {
                return Ok(());
            }
        }
    }

    fn entry(&self, line: u64, text: &str) -> Result<Entry, String> {
        let fields = parse_line(text)?;
        let chosen = self.key.as_deref().map(|key| chosen_key(&fields, key)).transpose()?;
        let as_written = |key| Ok(Entry { line, key, value: text.into() });
        let own_index = if self.is_export { own_key_index(&fields) } else { None };
        let Some(index) = own_index else {
            if self.is_export && chosen.is_none() {
                return Err(format!("there is no field {}, as the first row has", form::KEY));
            }
            return as_written(chosen);
        };
        let own = bytes(&fields[index]);
        // Under another key, the old one stays as a field.
        if chosen.is_some() && chosen.as_ref() != own.as_ref().ok() {
            return as_written(chosen);
        }
        let other_index = if index == 0 { 1 } else { 0 };
        let value = match fields.get(other_index) {
            Some(only) if fields.len() == 2 && is_whole_value(only) => bytes(only)?,
            _ => form::without_field(text, &fields, index).into_bytes(),
        };
        Ok(Entry { line, key: Some(own?), value })
    }
}

fn parse_line(line: &str) -> Result<Vec<Field<'_>>, String> {
    if !line.starts_with('{') {
        return Err("JSON Lines has one JSON object on each line, and this is none".to_owned());
    }
    form::fields(line).map_err(|error| {
        let cause = error.to_string().replace("line 1 ", "");
        let hint = if error.is_eof() {
            "; `jq -c .` puts each on one line, and `jq .a.b` picks an array of rows from within"
        } else {
            ""
        };
        format!("JSON Lines has one whole JSON object on each line: {cause}{hint}")
    })
}

/// Checks the item of an array that starts on `line`.
fn parse_item(source: &Source, line: u64, text: &str) -> Result<(), FileError> {
    if !text.starts_with('{') {
        let cause = format!("a row is a JSON object, and the array holds {}", excerpt(text));
        return Err(source.error_at(line, cause));
    }
    let Err(error) = serde_json::from_str::<&RawValue>(text) else { return Ok(()) };
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default();
    let line = line + error.line().saturating_sub(1) as u64;
    Err(source.error_at(line, format!("the row {} is not JSON: {cause}", excerpt(text))))
}

fn own_key_index(fields: &[Field]) -> Option<usize> {
    fields.iter().position(|(name, _)| form::is_key(name))
}

fn is_whole_value((name, json): &Field) -> bool {
    (name == form::VALUE || name == form::VALUE_BASE64) && is_scalar(json)
}

fn chosen_key(fields: &[Field], key: &str) -> Result<Vec<u8>, String> {
    let mut fields = fields.to_vec();
    for path in key.split(',').filter(|path| path.contains('.')) {
        fields.extend(nested(&fields, path).map(|json| (path.to_owned(), json)));
    }
    let names = fields.iter().map(|(name, _)| name.as_str());
    let columns = named_columns(names, "--key", key).map_err(|error| error.to_string())?;
    let cells: Result<Vec<_>, _> =
        columns.into_iter().map(|column| text(&fields[column])).collect();
    Ok(keys::join(&cells?))
}

/// The value that a name with dots leads to, unless a field has that very name.
fn nested<'a>(fields: &[Field<'a>], path: &str) -> Option<&'a RawValue> {
    let find = |fields: &[Field<'a>], name| {
        Some(fields[find_column(fields.iter().map(|(own, _)| own.as_str()), name)?].1)
    };
    if find(fields, path).is_some() {
        return None;
    }
    let mut names = path.split('.');
    let outermost = find(fields, names.next()?)?;
    names.try_fold(outermost, |outer, name| find(&form::fields(outer.get()).ok()?, name))
}

fn bytes(field: &Field) -> Result<Vec<u8>, String> {
    match field.0.as_str() {
        name @ (form::KEY_BASE64 | form::VALUE_BASE64) => form::from_base64(name, &text(field)?),
        _ => text(field).map(String::into_bytes),
    }
}

fn text((name, json): &Field) -> Result<String, String> {
    if !is_scalar(json) {
        return Err(format!("the key field {name:?} is neither text nor a number"));
    }
    let json = json.get();
    if !json.starts_with('"') {
        return Ok(json.to_owned());
    }
    serde_json::from_str(json)
        .map_err(|_| format!("the field {name:?} has an escape that is no character"))
}

fn is_scalar(json: &RawValue) -> bool {
    !json.get().starts_with(['{', '[', 'n'])
}
