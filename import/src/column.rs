//! Turns cells into the fields of a JSON object.

use super::{
    numbers::{self, Number},
    types::{self, Type, is_missing},
};

pub struct Column {
    pub name: String,
    /// Where the column's cells are in a row.
    pub index: usize,
    pub kind: Type,
    /// The name as JSON, with its colon.
    label: String,
}

impl Column {
    pub fn new(name: String, index: usize, kind: Type) -> Self {
        let label = format!("{}:", serde_json::Value::from(name.as_str()));
        Self { name, index, kind, label }
    }
}

pub struct Object(Vec<u8>);

impl Object {
    pub fn with_capacity(bytes: usize) -> Self {
        let mut json = Vec::with_capacity(bytes);
        json.push(b'{');
        Self(json)
    }

    /// Adds a cell as the type of its column.
    pub fn cell(&mut self, column: &Column, cell: &str) {
        if cell.is_empty() {
            return self.json(column, "null");
        }
        match column.kind {
            Type::Text => self.text(column, cell),
            Type::Literal => self.json(column, cell.trim()),
            Type::Number(mark) => match Number::parse(cell, mark) {
                Some(number) => number.write_json(self.field(column)),
                None if is_missing(cell) => self.json(column, "null"),
                None => match numbers::infinity(cell) {
                    Some(json) => self.json(column, json),
                    None => self.text(column, cell),
                },
            },
            Type::Boolean => match types::boolean(cell) {
                Some(true) => self.json(column, "true"),
                Some(false) => self.json(column, "false"),
                None => self.json(column, "null"),
            },
        }
    }

    pub fn text(&mut self, column: &Column, text: &str) {
        serde_json::to_writer(self.field(column), text).expect("memory takes any write");
    }

    pub fn json(&mut self, column: &Column, json: &str) {
        self.field(column).extend_from_slice(json.as_bytes());
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.0.push(b'}');
        self.0
    }

    /// Writes the field's name, and returns the buffer for its value.
    fn field(&mut self, column: &Column) -> &mut Vec<u8> {
        if self.0.len() > 1 {
            self.0.push(b',');
        }
        self.0.extend_from_slice(column.label.as_bytes());
        &mut self.0
    }
}
