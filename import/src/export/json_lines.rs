//! A record as a line of JSON, from which it comes back byte for byte.

use kruh_types::text::insert_bytes;
use serde_json::{Map, Value};

use super::form;

pub fn line(key: &[u8], value: &[u8]) -> String {
    let mut object = Map::new();
    insert_bytes(&mut object, form::KEY, key);
    let fits_a_line = |row: &&str| {
        row.starts_with('{') && row.ends_with('}') && !row.contains('\n') && !row.contains('\r')
    };
    let row = str::from_utf8(value).ok().filter(fits_a_line);
    if let Some(row) = row
        && let Some(fields) = form::plain_row(row)
    {
        // The key's object without its `}`, and then the row without its `{`.
        let key = Value::from(object).to_string();
        let comma = if fields.is_empty() { "" } else { "," };
        return [&key[..key.len() - 1], comma, &row[1..], "\n"].concat();
    }
    insert_bytes(&mut object, form::VALUE, value);
    Value::from(object).to_string() + "\n"
}
