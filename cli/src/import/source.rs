//! The file to import, as UTF-8 that can be read more than once.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom, Write},
    path::Path,
    time::SystemTime,
};

use encoding_rs::{DecoderResult, Encoding, UTF_8};

use super::cursor::{BUFFER_BYTES, Cursor, Position, ROW_BYTES, row_too_long};
use crate::failure::Failure;

pub struct Source {
    pub name: String,
    /// What the text was decoded from.
    pub encoding: &'static Encoding,
    file: File,
    /// Where the text begins: behind a byte order mark.
    start: u64,
    stamp: Option<(u64, SystemTime)>,
}

impl Source {
    /// A pipe cannot be read twice, so its text is kept in a temporary file. So is the text of a
    /// file that is not UTF-8.
    pub fn open(path: &Path, encoding: Option<&'static Encoding>) -> Result<Self, Failure> {
        let encoding = encoding.unwrap_or(UTF_8);
        if path == "-" {
            return Self::copy("stdin", io::stdin().lock(), encoding);
        }
        let name = path.display().to_string();
        let failed = |error| cannot_read(&name, &error);
        let file = File::open(path).map_err(failed)?;
        let mut input = BufReader::with_capacity(BUFFER_BYTES, &file);
        let (encoding, mark_bytes) =
            Encoding::for_bom(input.fill_buf().map_err(failed)?).unwrap_or((encoding, 0));
        if encoding != UTF_8 || !file.metadata().map_err(failed)?.is_file() {
            return Self::copy(&name, input, encoding);
        }
        let stamp = stamp(&file);
        decode(&name, input, encoding, io::sink())?;
        Ok(Self { name, encoding, file, start: mark_bytes as u64, stamp })
    }

    pub fn copy(
        name: &str,
        input: impl BufRead,
        encoding: &'static Encoding,
    ) -> Result<Self, Failure> {
        let file = tempfile::tempfile().map_err(|error| cannot_keep(name, &error))?;
        let encoding = decode(name, input, encoding, &file)?;
        Ok(Self { name: name.to_owned(), encoding, stamp: stamp(&file), file, start: 0 })
    }

    pub fn has_extension(&self, extension: &str) -> bool {
        Path::new(&self.name).extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
    }

    /// The text behind the first `skipped` lines. Only the latest cursor can be used.
    pub fn read(&self, skipped: u64) -> Result<Cursor<'_>, Failure> {
        (&self.file).seek(SeekFrom::Start(self.start)).map_err(|error| self.cannot_read(&error))?;
        let mut cursor = Cursor::new(self, &self.file);
        cursor.skip_lines(skipped)?;
        Ok(cursor)
    }

    /// What was checked must be what is written.
    pub fn check_unchanged(&self) -> Result<(), Failure> {
        if stamp(&self.file) == self.stamp { Ok(()) } else { Err(self.changed()) }
    }

    pub fn changed(&self) -> Failure {
        Failure::input(format!("{} changed while it was read", self.name))
    }

    pub fn cannot_read(&self, error: &io::Error) -> Failure {
        cannot_read(&self.name, error)
    }

    pub fn error_at(&self, line: u64, cause: impl Display) -> Failure {
        error_at(&self.name, line, cause)
    }
}

/// Writes `input` as UTF-8, and returns its encoding, which a byte order mark may have changed.
fn decode(
    name: &str,
    mut input: impl BufRead,
    encoding: &'static Encoding,
    mut output: impl Write,
) -> Result<&'static Encoding, Failure> {
    let (mut decoder, mut position) = (encoding.new_decoder(), Position::default());
    let mut text = vec![0; BUFFER_BYTES];
    loop {
        let bytes = input.fill_buf().map_err(|error| cannot_read(name, &error))?;
        let is_end = bytes.is_empty();
        let (result, read, written) =
            decoder.decode_to_utf8_without_replacement(bytes, &mut text, is_end);
        input.consume(read);
        position.advance(&text[..written]);
        output.write_all(&text[..written]).map_err(|error| cannot_keep(name, &error))?;
        match result {
            DecoderResult::Malformed(..) => {
                return Err(error_at(name, position.line(), not_text(decoder.encoding())));
            }
            _ if position.bytes_in_line > ROW_BYTES => {
                return Err(error_at(name, position.line(), row_too_long()));
            }
            DecoderResult::InputEmpty if is_end => return Ok(decoder.encoding()),
            _ => {}
        }
    }
}

pub fn not_text(encoding: &'static Encoding) -> String {
    format!(
        "this is not {} text; name its encoding with --encoding, such as windows-1252 or utf-16le. \
         A workbook or a compressed file must be saved as plain CSV first",
        encoding.name()
    )
}

fn stamp(file: &File) -> Option<(u64, SystemTime)> {
    let metadata = file.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

fn error_at(name: &str, line: u64, cause: impl Display) -> Failure {
    Failure::input(format!("{name}, line {line}: {cause}"))
}

fn cannot_read(name: &str, error: &io::Error) -> Failure {
    Failure::input(format!("cannot read {name}: {error}"))
}

fn cannot_keep(name: &str, error: &io::Error) -> Failure {
    Failure::input(format!("cannot keep a copy of {name} in TMPDIR: {error}"))
}
