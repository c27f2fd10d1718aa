//! CSV and TSV: a header, and rows that become JSON objects.

use std::collections::BTreeSet;

use csv::{ByteRecord, StringRecord};

use super::{
    dialect::{Dialect, filled},
    numbers::{Evidence, as_json, is_missing},
    plan::{Row, find_column},
    source::{NOT_UTF8, Source},
};
use crate::{failure::Failure, import::Import};

pub struct Delimited {
    dialect: Dialect,
    header_offset: u64,
    names: Vec<String>,
    /// Each name as JSON, with its colon.
    labels: Vec<String>,
    are_numbers: Vec<bool>,
    key_columns: Vec<usize>,
    pub remarks: Vec<String>,
}

impl Delimited {
    /// Reads the whole file, to find its columns and their types.
    pub fn survey(source: &Source, import: &Import) -> Result<Self, Failure> {
        let skipped = source.offset_after(import.skip.unwrap_or(0))?;
        let sample = source.sample.get((skipped - source.start) as usize..).unwrap_or_default();
        let dialect = Dialect::detect(
            sample,
            import.delimiter.or(source.has_extension("tsv").then_some(b'\t')),
        );
        let header_offset =
            skipped + if import.skip.is_none() { dialect.header_offset(sample) } else { 0 };
        let dialect = dialect.confirm(source, header_offset)?;

        let (mut header, mut evidence) = (None, Vec::new());
        read_rows(source, dialect, header_offset, |offset, cells| {
            let (_, names) = header.get_or_insert_with(|| (offset, cells.clone()));
            if evidence.is_empty() {
                evidence = vec![Evidence::default(); names.len()];
            } else {
                evidence.iter_mut().zip(cells).for_each(|(column, cell)| column.note(cell));
            }
            Ok(())
        })?;
        let behind = if skipped > source.start { " behind the skipped lines" } else { "" };
        let (offset, header) =
            header.ok_or_else(|| Failure::input(format!("{} is empty{behind}", source.name)))?;
        if filled(header.as_byte_record()) * 2 < header.len() && import.skip.is_none() {
            return Err(source
                .error_at(offset, "most columns have no name; if this is no header, give --skip"));
        }

        let names = unique_names(&header);
        let (are_numbers, verdicts): (_, Vec<_>) =
            evidence.iter().map(|column| column.verdict(dialect.delimiter)).unzip();
        let mut remarks = Vec::new();
        let is_odd = |name: &str| name.trim().is_empty() || as_json(name).is_some();
        if header_offset > skipped || (import.skip.is_none() && header.iter().any(is_odd)) {
            remarks.push(format!(
                "line {} is taken as the header; --skip chooses another",
                source.line_of(offset)
            ));
        }
        let remark = |(name, remark): (_, Option<_>)| Some(format!("column {name:?} {}", remark?));
        remarks.extend(names.iter().zip(verdicts).filter_map(remark));
        Ok(Self {
            dialect,
            header_offset,
            labels: names
                .iter()
                .map(|name| format!("{}:", serde_json::Value::from(name.as_str())))
                .collect(),
            key_columns: key_columns(import.key.as_deref(), &names)?,
            names,
            are_numbers,
            remarks,
        })
    }

    pub fn for_each_row(
        &self,
        source: &Source,
        mut take: impl FnMut(Row) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut is_header = true;
        read_rows(source, self.dialect, self.header_offset, |offset, cells| {
            if std::mem::take(&mut is_header) {
                return Ok(());
            }
            if cells.len() != self.names.len() {
                return Err(source.error_at(offset, "the file changed while it was read"));
            }
            let key_cells =
                self.key_columns.iter().map(|&column| cells[column].to_owned()).collect();
            take(Row { offset, key_cells, json: self.to_json(cells) })
        })
    }

    fn to_json(&self, cells: &StringRecord) -> Vec<u8> {
        let mut json = Vec::with_capacity(cells.as_slice().len() + 24 * cells.len());
        for ((label, &is_number), cell) in self.labels.iter().zip(&self.are_numbers).zip(cells) {
            json.push(if json.is_empty() { b'{' } else { b',' });
            json.extend(label.as_bytes());
            if cell.is_empty() || (is_number && is_missing(cell)) {
                json.extend(b"null");
            } else if let Some(number) = is_number.then(|| as_json(cell)).flatten() {
                json.extend(number.as_bytes());
            } else {
                serde_json::to_writer(&mut json, cell).expect("memory takes any write");
            }
        }
        json.push(b'}');
        json
    }
}

/// Gives each row that is not blank, with its offset. All have as many cells as the first.
fn read_rows(
    source: &Source,
    dialect: Dialect,
    start: u64,
    mut take: impl FnMut(u64, &StringRecord) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut reader = dialect.reader(source.read_from(start)?);
    let (mut row, mut width) = (ByteRecord::new(), None);
    while reader.read_byte_record(&mut row).map_err(|error| source.cannot_read(&error))? {
        let offset = start + row.position().map_or(0, csv::Position::byte);
        if filled(&row) == 0 {
            continue;
        }
        let cells =
            StringRecord::from_byte_record(row).map_err(|_| source.error_at(offset, NOT_UTF8))?;
        let &mut (header_offset, width) = width.get_or_insert((offset, cells.len()));
        if cells.len() != width {
            let header = source.line_of(header_offset);
            return Err(source.error_at(
                offset,
                format!(
                    "the row has {} cells and the header on line {header} has {width}; \
                 if the header or the separator was misread, give --skip or --delimiter",
                    cells.len()
                ),
            ));
        }
        take(offset, &cells)?;
        row = cells.into_byte_record();
    }
    Ok(())
}

/// An unnamed column is called by its number, and a repeated name gets that number too.
fn unique_names(header: &StringRecord) -> Vec<String> {
    let (given, mut used): (BTreeSet<_>, _) =
        (header.iter().map(str::trim).collect(), BTreeSet::new());
    let name = |(index, cell): (usize, &str)| {
        let own = cell.trim();
        let mut name =
            if own.is_empty() { format!("column_{}", index + 1) } else { own.to_owned() };
        while (name != own && given.contains(name.as_str())) || !used.insert(name.clone()) {
            name = format!("{name}_{}", index + 1);
        }
        name
    };
    header.iter().enumerate().map(name).collect()
}

fn key_columns(key: Option<&str>, names: &[String]) -> Result<Vec<usize>, Failure> {
    let find = |wanted: &str| find_column(names.iter().map(String::as_str), wanted);
    let Some(key) = key else { return Ok(Vec::new()) };
    if let Some(column) = find(key) {
        return Ok(vec![column]);
    }
    let unknown = |wanted: &str| {
        Failure::input(format!("--key: there is no column {wanted:?} among {}", names.join(", ")))
    };
    key.split(',').map(|wanted| find(wanted).ok_or_else(|| unknown(wanted))).collect()
}
