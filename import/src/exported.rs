//! Reads the rows of a CSV export back into the records that they were. `export::form` describes
//! the columns. Cells that were edited since are taken as they are now.

use std::collections::{HashMap, HashSet};

use serde_json::value::RawValue;

use super::{
    column::{Column, Object},
    keys,
    names::unique_names,
    plan::Entry,
    rows::Row,
    types::Type,
};
use crate::export::{form, unguard_formulas};

pub struct Exported {
    /// The index of each column in a row.
    indexes: HashMap<String, usize>,
    /// `export` quotes all text and nothing else. A program that has quoted `_key` quotes anything.
    quotes_mean_text: bool,
}

impl Exported {
    /// If the header is that of an export, returns a reader for it and the names of its columns.
    pub fn recognise(header: &Row) -> Option<(Self, Vec<String>)> {
        if header.cell(0) != form::KEY {
            return None;
        }
        let quotes_mean_text = !header.is_quoted(0);
        let name = |(index, cell): (usize, &str)| {
            let is_exact = quotes_mean_text && header.is_quoted(index);
            let name = if is_exact { cell } else { cell.trim() };
            (is_exact || !name.is_empty()).then(|| unguard_formulas(name).into_owned())
        };
        let indexes_of =
            |names: &[String]| names.iter().cloned().zip(0..).collect::<HashMap<_, _>>();
        let exact: Option<Vec<_>> = header.cells().enumerate().map(name).collect();
        let names = match exact {
            Some(names) if indexes_of(&names).len() == names.len() => names,
            _ => unique_names(header.cells()),
        };
        Some((Self { indexes: indexes_of(&names), quotes_mean_text }, names))
    }

    pub fn is_text(&self, row: &Row, index: usize) -> bool {
        self.quotes_mean_text && row.is_quoted(index)
    }

    /// `columns` are the user's own, in the order of their indexes.
    pub fn entry(
        &self,
        row: &Row,
        columns: &[Column],
        key_indexes: &[usize],
    ) -> Result<Entry, String> {
        let own_key = self.bytes(row, form::KEY, form::KEY_BASE64)?.unwrap_or_default();
        let cells: Vec<_> =
            key_indexes.iter().map(|&index| unguard_formulas(row.cell(index))).collect();
        let key =
            if matches!(key_indexes, [] | [0]) { own_key.clone() } else { keys::join(&cells) };
        let whole = self.bytes(row, form::VALUE, form::VALUE_BASE64)?;
        let has_cells = columns.iter().any(|column| self.has(row, column.index));
        if let Some(value) = whole
            && !has_cells
        {
            return Ok(Entry { line: row.line, key: Some(key), value });
        }

        // What cannot be the key or the value stays as a field.
        let mut object = Object::with_capacity(2 * row.bytes());
        let kept: &[&str] = if key == own_key {
            &[form::VALUE, form::VALUE_BASE64]
        } else {
            &[form::KEY, form::KEY_BASE64, form::VALUE, form::VALUE_BASE64]
        };
        for &name in kept {
            if let Some(text) = self.text(row, name) {
                object.text(&Column::new(name.to_owned(), 0, Type::Text), &text);
            }
        }
        let nested = HashSet::<_>::from_iter(self.listed(row, form::JSON)?.unwrap_or_default());
        for column in self.present(row, columns)? {
            let cell = unguard_formulas(row.cell(column.index));
            if nested.contains(&column.index) && !cell.is_empty() {
                let json: &RawValue = serde_json::from_str(&cell).map_err(|error| {
                    format!("{} says that {:?} is JSON, but: {error}", form::JSON, column.name)
                })?;
                object.json(column, json.get());
            } else if self.is_text(row, column.index) {
                object.text(column, &cell);
            } else {
                object.cell(column, &cell);
            }
        }
        Ok(Entry { line: row.line, key: Some(key), value: object.finish() })
    }

    /// The row's own fields in their order, and then any others that have been filled in.
    fn present<'a>(&self, row: &Row, columns: &'a [Column]) -> Result<Vec<&'a Column>, String> {
        let Some(listed) = self.listed(row, form::FIELDS)? else {
            return Ok(columns.iter().collect());
        };
        let mut unlisted: Vec<_> = columns.iter().map(Some).collect();
        let mut present = Vec::new();
        for index in listed {
            if let Ok(found) = columns.binary_search_by_key(&index, |column| column.index)
                && let Some(column) = unlisted[found].take()
            {
                present.push(column);
            }
        }
        present.extend(unlisted.into_iter().flatten().filter(|column| self.has(row, column.index)));
        Ok(present)
    }

    /// The indexes of the columns that a cell lists. Those that have been deleted are left out.
    fn listed(&self, row: &Row, name: &str) -> Result<Option<Vec<usize>>, String> {
        let Some(list) = self.text(row, name) else { return Ok(None) };
        let names: Vec<String> = serde_json::from_str(&list)
            .map_err(|_| format!("{name} is not a JSON array of column names"))?;
        Ok(Some(names.iter().filter_map(|name| self.indexes.get(name).copied()).collect()))
    }

    fn bytes(&self, row: &Row, name: &str, base64: &str) -> Result<Option<Vec<u8>>, String> {
        match self.text(row, name) {
            Some(text) => Ok(Some(text.into_bytes())),
            None => self.text(row, base64).map(|text| form::from_base64(base64, &text)).transpose(),
        }
    }

    fn text(&self, row: &Row, name: &str) -> Option<String> {
        let index = self.indexes.get(name).copied().filter(|&index| self.has(row, index))?;
        Some(unguard_formulas(row.cell(index)).into_owned())
    }

    fn has(&self, row: &Row, index: usize) -> bool {
        !row.cell(index).is_empty() || self.is_text(row, index)
    }
}
