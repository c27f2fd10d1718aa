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
    /// The place of each column in a row.
    places: HashMap<String, usize>,
    /// `export` quotes all text and nothing else. A program that has quoted `_key` quotes anything.
    quotes_mean_text: bool,
}

impl Exported {
    /// If the header is that of an export, this and the names of its columns.
    pub fn recognise(header: &Row) -> Option<(Self, Vec<String>)> {
        if header.cell(0) != form::KEY {
            return None;
        }
        let quotes_mean_text = !header.is_quoted(0);
        let name = |(place, cell): (usize, &str)| {
            let is_exact = quotes_mean_text && header.is_quoted(place);
            let name = if is_exact { cell } else { cell.trim() };
            (is_exact || !name.is_empty()).then(|| unguard_formulas(name).into_owned())
        };
        let places_of =
            |names: &[String]| names.iter().cloned().zip(0..).collect::<HashMap<_, _>>();
        let exact: Option<Vec<_>> = header.cells().enumerate().map(name).collect();
        let names = (exact.filter(|names| places_of(names).len() == names.len()))
            .unwrap_or_else(|| unique_names(header.cells()));
        Some((Self { places: places_of(&names), quotes_mean_text }, names))
    }

    pub fn is_text(&self, row: &Row, place: usize) -> bool {
        self.quotes_mean_text && row.is_quoted(place)
    }

    /// `columns` are the user's own, in the order of their places.
    pub fn entry(
        &self,
        row: &Row,
        columns: &[Column],
        key_places: &[usize],
    ) -> Result<Entry, String> {
        let own_key = self.bytes(row, form::KEY, form::KEY_BASE64)?.unwrap_or_default();
        let cells: Vec<_> = key_places.iter().map(|&at| unguard_formulas(row.cell(at))).collect();
        let key = if matches!(key_places, [] | [0]) { own_key.clone() } else { keys::join(&cells) };
        let whole = self.bytes(row, form::VALUE, form::VALUE_BASE64)?;
        let has_cells = columns.iter().any(|column| self.has(row, column.place));
        if let (Some(value), false) = (whole, has_cells) {
            return Ok(Entry { line: row.line, key: Some(key), value });
        }

        // What cannot be the key or the value stays as a field.
        let mut object = Object::with_capacity(2 * row.bytes());
        let (own, whole) = ([form::KEY, form::KEY_BASE64], [form::VALUE, form::VALUE_BASE64]);
        for name in own.into_iter().filter(|_| key != own_key).chain(whole) {
            if let Some(text) = self.text(row, name) {
                object.text(&Column::new(name.to_owned(), 0, Type::Text), &text);
            }
        }
        let nested = HashSet::<_>::from_iter(self.listed(row, form::JSON)?.unwrap_or_default());
        for column in self.present(row, columns)? {
            let cell = unguard_formulas(row.cell(column.place));
            if nested.contains(&column.place) && !cell.is_empty() {
                let json: &RawValue = serde_json::from_str(&cell).map_err(|error| {
                    format!("{} says that {:?} is JSON, but: {error}", form::JSON, column.name)
                })?;
                object.json(column, json.get());
            } else if self.is_text(row, column.place) {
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
        let take = |place| {
            unlisted[columns.binary_search_by_key(&place, |column| column.place).ok()?].take()
        };
        let mut present: Vec<_> = listed.into_iter().filter_map(take).collect();
        present.extend(unlisted.into_iter().flatten().filter(|column| self.has(row, column.place)));
        Ok(present)
    }

    /// The places of the columns that a cell lists. Those that have been deleted are left out.
    fn listed(&self, row: &Row, name: &str) -> Result<Option<Vec<usize>>, String> {
        let Some(list) = self.text(row, name) else { return Ok(None) };
        let names: Vec<String> = serde_json::from_str(&list)
            .map_err(|_| format!("{name} is not a JSON array of column names"))?;
        Ok(Some(names.iter().filter_map(|name| self.places.get(name).copied()).collect()))
    }

    fn bytes(&self, row: &Row, name: &str, base64: &str) -> Result<Option<Vec<u8>>, String> {
        match self.text(row, name) {
            Some(text) => Ok(Some(text.into_bytes())),
            None => self.text(row, base64).map(|text| form::from_base64(base64, &text)).transpose(),
        }
    }

    fn text(&self, row: &Row, name: &str) -> Option<String> {
        let place = self.places.get(name).copied().filter(|&place| self.has(row, place))?;
        Some(unguard_formulas(row.cell(place)).into_owned())
    }

    fn has(&self, row: &Row, place: usize) -> bool {
        !row.cell(place).is_empty() || self.is_text(row, place)
    }
}
