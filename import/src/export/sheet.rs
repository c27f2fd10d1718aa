//! Records as CSV. A table has no schema, and the header must name the fields of all rows, so the
//! records wait in a temporary file until the last has been seen.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write},
};

use serde_json::Value;

use super::form::{self, Field};
use crate::{FileError, export::guard_formulas};

const MAX_OWN_COLUMNS: usize = form::MAX_COLUMNS - form::RESERVED.len();
const MAX_NAME_BYTES: usize = 1 << 20;

pub struct Sheet {
    delimiter: char,
    spool: BufWriter<File>,
    /// The index of each field among the columns, in the order in which they were first seen.
    indexes: HashMap<String, usize>,
    name_bytes: usize,
    has_rows: bool,
    /// The reserved columns that some record needs.
    reserved: BTreeSet<&'static str>,
}

/// One field of a row.
enum Cell<'a> {
    Null,
    /// A number, `true` or `false`.
    Literal(&'a str),
    Text(Cow<'a, str>),
    /// An array or an object.
    Nested(&'a str),
}

impl Sheet {
    pub fn new(delimiter: char) -> Result<Self, FileError> {
        Ok(Self {
            delimiter,
            spool: BufWriter::new(tempfile::tempfile().map_err(cannot_keep)?),
            indexes: HashMap::new(),
            name_bytes: 0,
            has_rows: false,
            reserved: BTreeSet::new(),
        })
    }

    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<(), FileError> {
        if str::from_utf8(key).is_err() {
            self.reserved.insert(form::KEY_BASE64);
        }
        if let Some(cells) = cells(value)
            && self.has_room_for(&cells)
        {
            self.add_columns(cells);
        } else if str::from_utf8(value).is_ok() {
            self.reserved.insert(form::VALUE);
        } else {
            self.reserved.insert(form::VALUE_BASE64);
        }
        write_bytes(&mut self.spool, key).map_err(cannot_keep)?;
        write_bytes(&mut self.spool, value).map_err(cannot_keep)
    }

    /// What a reader of the file may not expect.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        self.reserved.iter().map(|&name| {
            let holds = match name {
                form::KEY_BASE64 => "holds the keys that are not UTF-8",
                form::VALUE => {
                    "holds the values that are no rows, or whose names cannot be columns"
                }
                form::VALUE_BASE64 => "holds the values that are not UTF-8",
                form::FIELDS => "lists the fields of rows that lack some, or order them otherwise",
                _ => "lists the fields that are arrays or objects",
            };
            format!("column {name} {holds}")
        })
    }

    /// Gives the header and then each record, as lines.
    pub fn write<E: From<FileError>>(
        &mut self,
        mut take: impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        take(&self.header())?;
        self.spool.rewind().map_err(cannot_keep)?;
        let mut spool = BufReader::new(self.spool.get_ref());
        while !spool.fill_buf().map_err(cannot_keep)?.is_empty() {
            let key = read_bytes(&mut spool).map_err(cannot_keep)?;
            let value = read_bytes(&mut spool).map_err(cannot_keep)?;
            take(&self.line(&key, &value))?;
        }
        Ok(())
    }

    fn has_room_for(&self, cells: &[(String, Cell)]) -> bool {
        let new = cells.iter().filter(|(name, _)| !self.indexes.contains_key(name));
        self.indexes.len() + new.clone().count() <= MAX_OWN_COLUMNS
            && self.name_bytes + new.map(|(name, _)| name.len()).sum::<usize>() <= MAX_NAME_BYTES
    }

    fn add_columns(&mut self, cells: Vec<(String, Cell)>) {
        if self.has_rows && !self.is_regular(&cells) {
            self.reserved.insert(form::FIELDS);
        }
        self.has_rows = true;
        for (name, cell) in cells {
            if matches!(cell, Cell::Nested(_)) {
                self.reserved.insert(form::JSON);
            }
            if !self.indexes.contains_key(&name) {
                self.name_bytes += name.len();
                self.indexes.insert(name, self.indexes.len());
            }
        }
    }

    /// Whether the row has all the columns, in their order.
    fn is_regular(&self, cells: &[(String, Cell)]) -> bool {
        cells.len() == self.indexes.len()
            && (0..).zip(cells).all(|(index, (name, _))| self.indexes.get(name) == Some(&index))
    }

    fn header(&self) -> String {
        let mut own: Vec<_> = self.indexes.iter().collect();
        own.sort_unstable_by_key(|(_, index)| **index);
        let own = own.into_iter().map(|(name, _)| {
            let is_word = name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
            if is_word && !name.is_empty() { Cell::Literal(name) } else { Cell::Text(name.into()) }
        });
        let reserved = self.reserved.iter().copied().map(Cell::Literal);
        self.join([Cell::Literal(form::KEY)].into_iter().chain(own).chain(reserved))
    }

    fn line(&self, key: &[u8], value: &[u8]) -> String {
        let has_columns = |cells: &Vec<(String, _)>| {
            cells.iter().all(|(name, _)| self.indexes.contains_key(name))
        };
        let cells = cells(value).filter(has_columns);
        let names = |wanted: fn(&Cell) -> bool| {
            let listed = cells.iter().flatten().filter(|(_, cell)| wanted(cell));
            Cell::Text(Value::from_iter(listed.map(|(name, _)| name.as_str())).to_string().into())
        };
        let is_nested = |cell: &Cell| matches!(cell, Cell::Nested(_));
        let reserved_cell = |&name| match (name, &cells) {
            (form::KEY_BASE64, _) => base64_unless_text(key),
            (form::VALUE, None) => text_if_utf8(value),
            (form::VALUE_BASE64, None) => base64_unless_text(value),
            (form::FIELDS, Some(cells)) if !self.is_regular(cells) => names(|_| true),
            (form::JSON, Some(cells)) if cells.iter().any(|(_, cell)| is_nested(cell)) => {
                names(is_nested)
            }
            _ => Cell::Null,
        };
        let reserved: Vec<_> = self.reserved.iter().map(reserved_cell).collect();
        let mut own: Vec<_> = self.indexes.iter().map(|_| Cell::Null).collect();
        for (name, cell) in cells.into_iter().flatten() {
            own[self.indexes[&name]] = cell;
        }
        self.join([text_if_utf8(key)].into_iter().chain(own).chain(reserved))
    }

    /// All text is quoted and nothing else, which tells `"7"` from 7 and `""` from null.
    fn join<'a>(&self, cells: impl Iterator<Item = Cell<'a>>) -> String {
        let quoted = |text: &str| format!("\"{}\"", guard_formulas(text).replace('"', "\"\""));
        let mut line = String::new();
        for cell in cells {
            match &cell {
                Cell::Null => {}
                Cell::Literal(literal) => line += literal,
                Cell::Text(text) => line += &quoted(text),
                Cell::Nested(json) => line += &quoted(json),
            }
            line.push(self.delimiter);
        }
        line.pop();
        line + "\n"
    }
}

/// `None` if the value cannot be written as fields.
fn cells(value: &[u8]) -> Option<Vec<(String, Cell<'_>)>> {
    form::plain_row(str::from_utf8(value).ok()?)?.into_iter().map(cell).collect()
}

fn cell((name, json): Field<'_>) -> Option<(String, Cell<'_>)> {
    let json = json.get();
    let cell = match json.as_bytes()[0] {
        b'n' => Cell::Null,
        b'[' | b'{' => Cell::Nested(json),
        b'"' => Cell::Text(serde_json::from_str::<String>(json).ok()?.into()),
        _ => Cell::Literal(json),
    };
    // `import` takes a NUL in the header for a sign of UTF-16.
    (!name.contains('\0')).then_some((name, cell))
}

fn text_if_utf8(bytes: &[u8]) -> Cell<'_> {
    str::from_utf8(bytes).map_or(Cell::Null, |text| Cell::Text(text.into()))
}

fn base64_unless_text(bytes: &[u8]) -> Cell<'_> {
    match str::from_utf8(bytes) {
        Ok(_) => Cell::Null,
        Err(_) => Cell::Text(form::to_base64(bytes).into()),
    }
}

fn write_bytes(output: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    output.write_all(&bytes.len().to_le_bytes())?;
    output.write_all(bytes)
}

fn read_bytes(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    input.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_le_bytes(length)];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn cannot_keep(error: io::Error) -> FileError {
    FileError::new(format!(
        "cannot keep the records in TMPDIR until all columns are known: {error}"
    ))
}
