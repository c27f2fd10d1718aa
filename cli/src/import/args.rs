//! The flags of `import`.

use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct Import {
    /// The file, in UTF-8; - for stdin
    pub file: PathBuf,
    /// The columns that make a row's key. Without them, keys keep the file's order
    #[arg(long, value_name = "COLUMN[,…]")]
    pub key: Option<String>,
    /// The character between cells, or `tab` [default: found from the file]
    #[arg(long, value_name = "CHAR", value_parser = parse_delimiter)]
    pub delimiter: Option<u8>,
    /// The number of lines above the header [default: found from the file]
    #[arg(long, value_name = "LINES")]
    pub skip: Option<usize>,
}

fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("give one ASCII character, or `tab`"),
    }
}
