//! The file to import, as UTF-8 that can be read more than once.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::Path,
    time::SystemTime,
};

use encoding_rs::{DecoderResult, Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;

use super::{
    line_reader::{BUFFER_BYTES, LineReader, MAX_ROW_BYTES, Position, row_too_long},
    signatures,
};
use crate::FileError;

const GZIP_SIGNATURE: &[u8] = b"\x1f\x8b";

pub struct Source {
    pub name: String,
    /// What the text was decoded from.
    pub encoding: &'static Encoding,
    file: File,
    /// Where the text begins: behind a byte order mark.
    start: u64,
    /// The file's length and modification time, by which a change is noticed.
    stamp: Option<(u64, SystemTime)>,
}

impl Source {
    /// A pipe cannot be read twice, so its text is kept in a temporary file. So is the text of a
    /// file that is gzipped or not UTF-8.
    pub fn open(path: &Path, encoding: Option<&'static Encoding>) -> Result<Self, FileError> {
        let encoding = encoding.unwrap_or(UTF_8);
        if path == "-" {
            return Self::copy("stdin", io::stdin().lock(), encoding);
        }
        let name = path.display().to_string();
        let failed = |error| cannot_read(&name, &error);
        let file = File::open(path).map_err(failed)?;
        let mut input = BufReader::with_capacity(BUFFER_BYTES, &file);
        let head = input.fill_buf().map_err(failed)?;
        let (encoding, mark_bytes) = Encoding::for_bom(head).unwrap_or((encoding, 0));
        let is_plain = encoding == UTF_8 && !head.starts_with(GZIP_SIGNATURE);
        if !is_plain || !file.metadata().map_err(failed)?.is_file() {
            return Self::copy(&name, input, encoding);
        }
        let stamp = stamp(&file);
        decode(&name, input, encoding, io::sink())?;
        Ok(Self { name, encoding, file, start: mark_bytes as u64, stamp })
    }

    pub fn copy(
        name: &str,
        mut input: impl BufRead,
        encoding: &'static Encoding,
    ) -> Result<Self, FileError> {
        let file = tempfile::tempfile().map_err(|error| cannot_keep(name, &error))?;
        let head = read_head(name, &mut input)?;
        let input = head.chain(input);
        let encoding = if head.starts_with(GZIP_SIGNATURE) {
            let unpacked = BufReader::with_capacity(BUFFER_BYTES, Gzip(MultiGzDecoder::new(input)));
            decode(name, unpacked, encoding, &file)?
        } else {
            decode(name, input, encoding, &file)?
        };
        Ok(Self { name: name.to_owned(), encoding, stamp: stamp(&file), file, start: 0 })
    }

    /// A `.gz` behind the extension does not count.
    pub fn has_extension(&self, extension: &str) -> bool {
        let name = self.name.to_ascii_lowercase();
        let name = name.strip_suffix(".gz").unwrap_or(&name);
        Path::new(name).extension().is_some_and(|own| own == extension)
    }

    /// The text behind the first `skipped` lines. Readers share the file's offset, so only the
    /// latest one can be used.
    pub fn read(&self, skipped: u64) -> Result<LineReader<'_>, FileError> {
        (&self.file).seek(SeekFrom::Start(self.start)).map_err(|error| self.cannot_read(&error))?;
        let mut reader = LineReader::new(self, &self.file);
        reader.skip_lines(skipped)?;
        Ok(reader)
    }

    /// What was checked must be what is written.
    pub fn check_unchanged(&self) -> Result<(), FileError> {
        if stamp(&self.file) == self.stamp { Ok(()) } else { Err(self.changed()) }
    }

    pub fn changed(&self) -> FileError {
        FileError::new(format!("{} changed while it was read", self.name))
    }

    pub fn cannot_read(&self, error: &io::Error) -> FileError {
        cannot_read(&self.name, error)
    }

    pub fn error_at(&self, line: u64, cause: impl Display) -> FileError {
        error_at(&self.name, line, cause)
    }
}

/// Unpacks all members of a gzip file, with errors that say what is wrong with it.
struct Gzip<R>(MultiGzDecoder<R>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("its gzip data is truncated"),
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
                io::Error::other(format!("its gzip data is damaged: {error}"))
            }
            _ => error,
        })
    }
}

/// Takes the first bytes, in however many pieces a pipe gives them.
fn read_head(name: &str, input: &mut impl Read) -> Result<Vec<u8>, FileError> {
    let mut head = Vec::new();
    let read = input.take(signatures::HEAD_BYTES).read_to_end(&mut head);
    read.map_err(|error| cannot_read(name, &error))?;
    Ok(head)
}

/// Writes `input` as UTF-8, and returns its encoding, which a byte order mark may have changed.
fn decode(
    name: &str,
    mut input: impl BufRead,
    encoding: &'static Encoding,
    mut output: impl Write,
) -> Result<&'static Encoding, FileError> {
    let head = read_head(name, &mut input)?;
    if let Some(what) = signatures::describe(&head, encoding) {
        return Err(FileError::new(format!("{name} is {what}")));
    }
    // A JSON array of any size may be on one line. Its rows are measured when they are read.
    let may_be_json = encoding.decode(&head).0.trim_start().starts_with(['[', '{']);
    let mut input = head.chain(input);

    let mut decoder = encoding.new_decoder();
    let mut position = Position::default();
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
            _ if position.bytes_in_line > MAX_ROW_BYTES && !may_be_json => {
                return Err(error_at(name, position.line(), row_too_long()));
            }
            DecoderResult::InputEmpty if is_end => return Ok(decoder.encoding()),
            _ => {}
        }
    }
}

pub fn not_text(encoding: &'static Encoding) -> String {
    format!(
        "this is not {} text; name its encoding with --encoding, such as windows-1252 or utf-16le",
        encoding.name()
    )
}

fn stamp(file: &File) -> Option<(u64, SystemTime)> {
    let metadata = file.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

fn error_at(name: &str, line: u64, cause: impl Display) -> FileError {
    FileError::new(format!("{name}, line {line}: {cause}"))
}

fn cannot_read(name: &str, error: &io::Error) -> FileError {
    FileError::new(format!("cannot read {name}: {error}"))
}

fn cannot_keep(name: &str, error: &io::Error) -> FileError {
    FileError::new(format!("cannot keep a copy of {name} in TMPDIR: {error}"))
}
