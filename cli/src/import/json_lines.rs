//! JSON Lines: one object a line, stored as it is written.

use serde_json::value::RawValue;

use super::{
    Import, keys,
    names::named_columns,
    plan::Entry,
    source::{Source, not_text},
};
use crate::{
    export::form::{self, Field},
    failure::Failure,
};

const EXTENSIONS: [&str; 3] = ["jsonl", "ndjson", "json"];

pub struct JsonLines {
    /// Whether the lines carry their own keys.
    pub is_export: bool,
    key: Option<String>,
    skipped: u64,
}

impl JsonLines {
    /// `None` if the file is delimited text.
    pub fn recognise(source: &Source, import: &Import) -> Result<Option<Self>, Failure> {
        let (skipped, mut buffer) = (import.skip.unwrap_or(0), Vec::new());
        let (line, first) = source.read(skipped)?.next_line(&mut buffer)?.unwrap_or_default();
        let opens_object = |text: &str| {
            let inside = text.strip_prefix('{').map(str::trim_start);
            inside.is_some_and(|inside| inside.is_empty() || inside.starts_with(['"', '\'', '}']))
        };
        let in_array = first.strip_prefix('[').map(str::trim_start);
        let is_json = opens_object(first)
            || in_array.is_some_and(|inside| inside.is_empty() || opens_object(inside))
            || EXTENSIONS.iter().any(|extension| source.has_extension(extension));
        // A CSV export may have been saved under any name.
        if !is_json || import.delimiter.is_some() || first.starts_with(form::KEY) {
            return Ok(None);
        }
        if first.contains('\0') {
            return Err(source.error_at(line, not_text(source.encoding)));
        }
        if import.text.is_some() || !import.null.is_empty() {
            return Err(Failure::input("JSON has its types, so --null and --text do not apply"));
        }
        let is_export = form::fields(first).is_ok_and(|fields| own_key_place(&fields).is_some());
        let key = import.key.clone().filter(|key| !(is_export && key == form::KEY));
        Ok(Some(Self { is_export, key, skipped }))
    }

    pub fn for_each_entry(
        &self,
        source: &Source,
        mut take: impl FnMut(Entry) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (mut cursor, mut buffer) = (source.read(self.skipped)?, Vec::new());
        while let Some((line, text)) = cursor.next_line(&mut buffer)? {
            take(self.entry(line, text).map_err(|cause| source.error_at(line, cause))?)?;
        }
        Ok(())
    }

    fn entry(&self, line: u64, text: &str) -> Result<Entry, String> {
        let fields = parse(text)?;
        let chosen = self.key.as_deref().map(|key| chosen_key(&fields, key)).transpose()?;
        let as_written = |key| Ok(Entry { line, key, value: text.into() });
        let Some(place) = own_key_place(&fields).filter(|_| self.is_export) else {
            if self.is_export && chosen.is_none() {
                return Err(format!("there is no field {}, as the first line has", form::KEY));
            }
            return as_written(chosen);
        };
        let own = bytes(&fields[place]);
        // Under another key, the old one stays as a field.
        if chosen.is_some() && chosen.as_ref() != own.as_ref().ok() {
            return as_written(chosen);
        }
        let value = match fields.get(usize::from(place == 0)) {
            Some(only) if fields.len() == 2 && is_whole_value(only) => bytes(only)?,
            _ => form::without_field(text, &fields, place).into_bytes(),
        };
        Ok(Entry { line, key: Some(own?), value })
    }
}

fn parse(line: &str) -> Result<Vec<Field<'_>>, String> {
    if line.starts_with('[') {
        return Err("this is a JSON array; `jq -c '.[]'` makes JSON Lines of it".to_owned());
    }
    if !line.starts_with('{') {
        return Err("JSON Lines has one JSON object on each line, and this is none".to_owned());
    }
    form::fields(line).map_err(|error| {
        let cause = error.to_string().replace("line 1 ", "");
        let hint = if error.is_eof() { "; `jq -c .` puts each on one line" } else { "" };
        format!("JSON Lines has one whole JSON object on each line: {cause}{hint}")
    })
}

fn own_key_place(fields: &[Field]) -> Option<usize> {
    fields.iter().position(|(name, _)| name == form::KEY || name == form::KEY_BASE64)
}

fn is_whole_value((name, json): &Field) -> bool {
    (name == form::VALUE || name == form::VALUE_BASE64) && is_scalar(json)
}

fn chosen_key(fields: &[Field], key: &str) -> Result<Vec<u8>, String> {
    let columns = named_columns(fields.iter().map(|(name, _)| name.as_str()), ("--key", key));
    let columns = columns.map_err(|failure| failure.message)?.into_iter();
    Ok(keys::join(&columns.map(|column| text(&fields[column])).collect::<Result<Vec<_>, _>>()?))
}

fn bytes(field: &Field) -> Result<Vec<u8>, String> {
    match field.0.as_str() {
        name @ (form::KEY_BASE64 | form::VALUE_BASE64) => form::from_base64(name, &text(field)?),
        _ => text(field).map(String::into_bytes),
    }
}

fn text((name, json): &Field) -> Result<String, String> {
    match json.get() {
        _ if !is_scalar(json) => {
            Err(format!("the key field {name:?} is neither text nor a number"))
        }
        quoted if quoted.starts_with('"') => serde_json::from_str(quoted)
            .map_err(|_| format!("the field {name:?} has an escape that is no character")),
        bare => Ok(bare.to_owned()),
    }
}

fn is_scalar(json: &RawValue) -> bool {
    !json.get().starts_with(['{', '[', 'n'])
}
