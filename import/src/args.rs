//! The flags of `import`.

use std::path::PathBuf;

use encoding_rs::Encoding;

use super::numbers::Decimal;

#[derive(Debug, Default, Clone, clap::Args)]
pub struct Import {
    /// The file; - for stdin
    pub file: PathBuf,
    /// The columns that make a row's key. Without them, keys keep the file's order, and an export
    /// keeps its own
    #[arg(long, value_name = "COLUMN[,…]")]
    pub key: Option<String>,
    /// The character between cells, or `tab` [default: found from the file]
    #[arg(long, value_name = "CHAR", value_parser = parse_delimiter)]
    pub delimiter: Option<u8>,
    /// The number of lines above the header [default: found from the file]
    #[arg(long, value_name = "LINES")]
    pub skip: Option<u64>,
    /// The first row is data too; the columns are called column_1, column_2 and so on
    #[arg(long)]
    pub no_header: bool,
    /// Such as windows-1252 or utf-16le. A byte order mark wins over it [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    pub encoding: Option<&'static Encoding>,
    /// The decimal mark, which settles what 1,250 means [default: found from the file]
    #[arg(long, value_name = "MARK", ignore_case = true)]
    pub decimal: Option<Decimal>,
    /// A cell that is null in any column, such as - or None; repeatable
    #[arg(long, value_name = "CELL", allow_hyphen_values = true)]
    pub null: Vec<String>,
    /// Columns that stay text even if they look like numbers
    #[arg(long, value_name = "COLUMN[,…]")]
    pub text: Option<String>,
    /// Refuse the file if a line would be left out, such as a title, a comment or a footer
    #[arg(long)]
    pub strict: bool,
    /// Leave out nothing below the header: what looks like a comment, units or a footer is data
    #[arg(long)]
    pub keep_all: bool,
    /// Check the file and say how it is understood, but write nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Import {
    pub fn is_null(&self, cell: &str) -> bool {
        self.null.iter().any(|null| null == cell.trim())
    }

    /// One of the given flags that mean nothing for JSON.
    pub fn flag_for_delimited_text(&self) -> Option<&'static str> {
        if self.delimiter.is_some() {
            Some("--delimiter")
        } else if self.no_header {
            Some("--no-header")
        } else if self.decimal.is_some() {
            Some("--decimal")
        } else {
            self.flag_for_types()
        }
    }

    /// One of the given flags that mean nothing for a file that has its own types.
    pub fn flag_for_types(&self) -> Option<&'static str> {
        if self.text.is_some() {
            Some("--text")
        } else if !self.null.is_empty() {
            Some("--null")
        } else {
            None
        }
    }
}

fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.to_ascii_lowercase().as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        b"comma" => Ok(b','),
        b"semicolon" => Ok(b';'),
        b"space" => Ok(b' '),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(text.as_bytes()[0]),
        _ => Err("give one ASCII character other than a quote, or `tab`"),
    }
}

fn parse_encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    // People also write `latin-1` for `latin1`.
    [name, &name.replace(['-', '_'], "")]
        .iter()
        .find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
        .ok_or("give an encoding such as utf-8, utf-16le, windows-1252, iso-8859-2 or shift_jis")
}
