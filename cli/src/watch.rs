//! `watch`.

use kruh_client::{Event, Table};
use kruh_types::text::{deletion_json, record_json};

use crate::{
    failure::Failure,
    output::{Format, Output, note},
};

/// A watch ends only by a failure or a signal.
pub async fn run(table: &Table, prefix: &[u8], output: &mut Output) -> Result<(), Failure> {
    let mut watch = table.watch(prefix)?;
    let format = output.format;
    let mut grid = match format {
        Format::Csv => output.grid(["key", "value", "version", "deleted"]),
        _ => output.grid(["change", "key", "version", "value"]),
    };
    loop {
        if !watch.is_ready() {
            grid.flush()?;
        }
        let (key, version, record) = match watch.next().await? {
            Event::Put(record) => (record.key.clone(), record.version, Some(record)),
            Event::Delete { key, version, .. } => (key, version, None),
            Event::CaughtUp => {
                grid.flush()?;
                note("caught up; changes follow");
                continue;
            }
            _ => continue,
        };
        let value = record.as_ref().map_or(&[][..], |record| &record.value);
        let text = version.to_string();
        match (format, &record) {
            (Format::Json, Some(record)) => {
                grid.output.json(&record_json(&key, value, version, record.expires).into())
            }
            (Format::Json, None) => grid.output.json(&deletion_json(&key, version).into()),
            (Format::Csv, _) => {
                let deleted = record.is_none().to_string();
                grid.push(&[&key, value, text.as_bytes(), deleted.as_bytes()])
            }
            (Format::Table, Some(_)) => grid.push(&[b"put", &key[..], text.as_bytes(), value]),
            (Format::Table, None) => grid.push(&[b"delete", &key[..], text.as_bytes(), value]),
        }?;
    }
}
