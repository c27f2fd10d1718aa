//! CSV and TSV: a header, and rows that become JSON objects.

use super::{
    Import,
    classifier::{Findings, RowClassifier},
    column::{Column, Object},
    exported::Exported,
    keys,
    layout::Layout,
    left_out::{LeftOut, Omission},
    names::{named_columns, unique_names},
    numbers::is_number,
    plan::Entry,
    rows::Row,
    source::Source,
    summary::{column_remarks, count, excerpt, list},
    types::{ColumnStats, DecimalConvention, Type, is_missing},
};
use crate::{FileError, export::form};

pub struct Delimited {
    layout: Layout,
    columns: Vec<Column>,
    key_indexes: Vec<usize>,
    text_indexes: Vec<usize>,
    import: Import,
    exported: Option<Exported>,
    /// What was understood beyond the [form](Self::form), a line at a time.
    pub details: Vec<String>,
}

impl Delimited {
    /// Reads the whole file, to check its rows and find the types of its columns. The lines that
    /// are no rows are added to `left_out`.
    pub fn analyse(
        source: &Source,
        import: &Import,
        left_out: &mut Vec<Omission>,
    ) -> Result<Self, FileError> {
        let layout = Layout::detect(source, import)?;
        let (exported, names) = if !layout.has_header {
            (None, unique_names(layout.first.cells().map(|_| "")))
        } else if let Some((exported, names)) = Exported::recognise(&layout.first) {
            (Some(exported), names)
        } else {
            (None, unique_names(layout.first.cells()))
        };
        let indexes = |flag, value: &Option<String>| match value {
            Some(value) => named_columns(names.iter().map(String::as_str), flag, value),
            None => Ok(Vec::new()),
        };
        let key_indexes = indexes("--key", &import.key)?;
        let text_indexes = indexes("--text", &import.text)?;
        if exported.is_some()
            && let Some(flag) = import.flag_for_types()
        {
            return Err(FileError::new(format!(
                "{flag} does not apply to `import`: {} is an export, which has its types",
                source.name
            )));
        }
        left_out.extend(layout.titles(source)?);
        let mut file = Self {
            layout,
            columns: Vec::new(),
            key_indexes,
            text_indexes,
            import: import.clone(),
            exported,
            details: Vec::new(),
        };

        let findings = file.read_through(source)?;
        file.details.push(file.header_remark(import));
        file.choose_columns(names, &findings.stats, import);
        file.details.extend(findings.remarks);
        left_out.extend(findings.left_out);
        Ok(file)
    }

    pub fn is_export(&self) -> bool {
        self.exported.is_some()
    }

    pub fn form(&self) -> String {
        let delimiter = match self.layout.dialect.delimiter {
            b',' => "commas".to_owned(),
            b';' => "semicolons".to_owned(),
            b'\t' if self.layout.dialect.has_quoting => "tabs".to_owned(),
            b'\t' => "tabs, with quotes as plain text".to_owned(),
            other => format!("\"{}\"", char::from(other)),
        };
        match self.layout.first.width() {
            1 => "in one column; --delimiter names a separator".to_owned(),
            _ => format!("separated by {delimiter}"),
        }
    }

    pub fn for_each_entry(
        &self,
        source: &Source,
        left_out: &LeftOut,
        mut take: impl FnMut(Entry) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        let mut rows = self.layout.rows(source)?;
        while let Some(row) = rows.next()? {
            if left_out.has(row.line) {
                continue;
            }
            let entry = match &self.exported {
                Some(exported) => exported
                    .entry(row, &self.columns, &self.key_indexes)
                    .map_err(|cause| source.error_at(row.line, cause))?,
                None => self.entry(row),
            };
            take(entry)?;
        }
        Ok(())
    }

    fn entry(&self, row: &Row) -> Entry {
        let mut object = Object::with_capacity(row.bytes() + self.layout.first.bytes() * 2);
        for column in &self.columns {
            object.cell(column, self.unless_null(row.cell(column.index)));
        }
        let cells: Vec<_> = self.key_indexes.iter().map(|&index| row.cell(index)).collect();
        let key = (!cells.is_empty()).then(|| keys::join(&cells));
        Entry { line: row.line, key, value: object.finish() }
    }

    fn unless_null<'a>(&self, cell: &'a str) -> &'a str {
        if self.import.is_null(cell) { "" } else { cell }
    }

    fn may_be_plain_tsv(&self) -> bool {
        self.layout.dialect.delimiter == b'\t' && !self.is_export()
    }

    /// A misplaced quote far down in TSV shows that its quotes are plain text, and so changes the
    /// layout.
    fn read_through(&mut self, source: &Source) -> Result<Findings, FileError> {
        loop {
            let mut rows = self.layout.rows(source)?;
            let classifier =
                RowClassifier::new(source, &self.layout, self.exported.as_ref(), &self.import);
            match classifier.run(&mut rows) {
                Err(_) if rows.has_bad_quote && self.may_be_plain_tsv() => {
                    self.layout.dialect.has_quoting = false;
                }
                findings => return findings,
            }
        }
    }

    fn header_remark(&self, import: &Import) -> String {
        let Layout { first, has_header, .. } = &self.layout;
        let line = first.line;
        let above = first.line - 1;
        let skipped = match above {
            0 => String::new(),
            _ => format!(", below {} (--skip)", count(above, "skipped line")),
        };
        let looks_like_data =
            |cell: &str| is_number(cell) || (!cell.is_empty() && is_missing(cell));
        let is_chosen = import.skip.is_some() || import.no_header;
        match (has_header, is_chosen) {
            (false, true) => format!("header: none; the data starts on line {line}{skipped}"),
            (false, false) => format!(
                "header: none, since line {line} looks like data; --skip {above} makes it the header"
            ),
            (true, false) if first.cells().any(looks_like_data) => {
                format!("header: line {line}{skipped}; if that is data, give --no-header")
            }
            (true, _) => format!("header: line {line}{skipped}"),
        }
    }

    /// Gives the columns their types, and adds what was decided to the details.
    fn choose_columns(&mut self, names: Vec<String>, stats: &[ColumnStats], import: &Import) {
        let convention =
            DecimalConvention::of(stats, import.decimal, self.layout.dialect.delimiter);
        let header = &self.layout.first;
        let mut remarks = Vec::new();
        for (index, (name, stats)) in names.iter().zip(stats).enumerate() {
            let given = header.cell(index).trim();
            let is_renamed = self.layout.has_header && !self.is_export() && given != name;
            let mut remark = |text: String| remarks.push((name.as_str(), text));
            let kind = if self.is_export() && form::is_reserved(name) {
                continue;
            } else if self.is_export() && stats.are_literals() {
                Type::Literal
            } else if is_renamed && given.is_empty() && stats.is_empty() {
                remark("has neither a name nor a value, and is left out".to_owned());
                continue;
            } else {
                if is_renamed && given.is_empty() {
                    remark("has no name in the file".to_owned());
                } else if is_renamed {
                    remark(format!("repeats the name {} in the file", excerpt(given)));
                }
                if self.text_indexes.contains(&index) {
                    Type::Text
                } else {
                    let (kind, reasons) = stats.infer_type(&convention);
                    for reason in reasons {
                        remark(reason);
                    }
                    kind
                }
            };
            self.columns.push(Column::new(name.clone(), index, kind));
        }
        self.details.extend(self.type_summary(stats));
        self.details.extend(column_remarks(remarks.into_iter()));
    }

    /// A line for each type, which names the columns of that type.
    fn type_summary(&self, stats: &[ColumnStats]) -> Vec<String> {
        let title = |column: &Column| match column.kind {
            Type::Literal => "as exported",
            Type::Number(_) => "numbers",
            Type::Boolean => "true or false",
            Type::Text if stats[column.index].is_empty() => "empty",
            Type::Text => "text",
        };
        let mut lines = Vec::new();
        for wanted in ["as exported", "numbers", "true or false", "text", "empty"] {
            let columns = self.columns.iter().filter(|column| title(column) == wanted);
            let mut names = columns.map(|column| column.name.as_str()).peekable();
            if names.peek().is_some() {
                lines.push(format!("{wanted}: {}", list(names)));
            }
        }
        lines
    }
}
