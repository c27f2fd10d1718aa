//! `export`: writes one table in a form that `import` reads back.

use std::path::{Path, PathBuf};

use kruh_client::{Range, Table};
use kruh_import::export::{Sheet, json_lines};

use crate::{
    failure::Failure,
    flags::ignored,
    output::{Format, Output, note, progress_count},
    output_file::OutputFile,
};

#[derive(Debug, clap::Args)]
pub struct Export {
    /// Where to write instead of stdout. An ending of .csv, .tsv or .jsonl chooses the format;
    /// otherwise it is JSON Lines, or CSV with `-o csv`
    pub file: Option<PathBuf>,
    /// Start CSV with a byte order mark, by which Excel knows that it is UTF-8
    #[arg(long)]
    pub bom: bool,
    /// Read each record as it is at its turn, and not one snapshot; a scan then goes on through crashes
    #[arg(long)]
    pub no_snapshot: bool,
}

impl Export {
    /// `None` for stdout.
    pub fn path(&self) -> Option<&Path> {
        self.file.as_deref().filter(|&path| path != "-")
    }
}

pub async fn run(
    table: &Table,
    name: &str,
    export: Export,
    output: &mut Output,
) -> Result<(), Failure> {
    let path = export.path();
    let mut sheet = delimiter(path, output.format)?.map(Sheet::new).transpose()?;
    if export.bom && sheet.is_none() {
        let reason = "this one is JSON Lines; give `-o csv`, or a file that ends in .csv";
        return Err(ignored("--bom", "export", reason));
    }
    let mut file = path.map(OutputFile::create).transpose()?;
    // A count would be drawn among lines that go to the same terminal.
    let progress = path.map(|_| progress_count("rows"));
    let mut write = |text: &str| match &mut file {
        Some(file) => file.write(text.as_bytes()),
        None => output.value(text.as_bytes()),
    };

    let mut records =
        table.range(if export.no_snapshot { Range::all().no_snapshot() } else { Range::all() });
    let mut rows = 0;
    let mut expiring = 0;
    while let Some(record) = records.next().await? {
        expiring += u64::from(record.expires.is_some());
        match &mut sheet {
            Some(sheet) => sheet.push(&record.key, &record.value)?,
            None => write(&json_lines::line(&record.key, &record.value))?,
        }
        rows += 1;
        if let Some(progress) = &progress {
            progress.inc(1);
        }
    }
    drop(progress);
    if rows == 0 {
        return Err(Failure::input(format!(
            "there is no table {name:?}; `kruh tables` lists them"
        )));
    }
    if expiring > 0 {
        note(format_args!(
            "an export has no expiries, and {expiring} of these keys have one; a backup keeps them"
        ));
    }
    if let Some(sheet) = &mut sheet {
        for remark in sheet.remarks() {
            note(remark);
        }
        if export.bom {
            write("\u{feff}")?;
        }
        sheet.write(write)?;
    }
    let Some(file) = file else { return Ok(()) };
    file.finish(output)?;
    output.rows_done("exported", rows)
}

/// `None` for JSON Lines.
fn delimiter(path: Option<&Path>, format: Format) -> Result<Option<char>, Failure> {
    let ending = path.and_then(Path::extension).unwrap_or_default().to_ascii_lowercase();
    match ending.to_str().unwrap_or_default() {
        "csv" => Ok(Some(',')),
        "tsv" => Ok(Some('\t')),
        "jsonl" | "ndjson" => Ok(None),
        other @ ("xlsx" | "xls" | "ods" | "parquet" | "gz" | "zip") => {
            Err(Failure::input(format!("export writes .csv, .tsv or .jsonl, and not .{other}")))
        }
        _ => Ok((format == Format::Csv).then_some(',')),
    }
}
