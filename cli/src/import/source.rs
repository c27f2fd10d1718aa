//! The file to import, readable more than once.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::Path,
};

use crate::failure::Failure;

/// How much of a file its form is judged by.
const SAMPLE_BYTES: u64 = 256 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Source {
    pub name: String,
    /// The first bytes from `start` on.
    pub sample: Vec<u8>,
    /// Where the text begins: behind a byte order mark.
    pub start: u64,
    file: File,
}

impl Source {
    /// What cannot be read twice, such as a pipe, is copied to a temporary file.
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let name = if path == "-" { "stdin".to_owned() } else { path.display().to_string() };
        let spool = |input: &mut dyn Read| {
            let mut file = tempfile::tempfile()?;
            io::copy(input, &mut file).map(|_| file)
        };
        let open = || {
            if path == "-" {
                return spool(&mut io::stdin());
            }
            let mut file = File::open(path)?;
            if file.metadata()?.is_file() { Ok(file) } else { spool(&mut file) }
        };
        open()
            .and_then(|file| Self::new(name.clone(), file))
            .map_err(|error| cannot_read(&name, &error))
    }

    pub fn new(name: String, mut file: File) -> io::Result<Self> {
        let mut sample = Vec::new();
        file.rewind()?;
        (&file).take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        let start = if sample.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        Ok(Self { name, sample: sample.split_off(start), start: start as u64, file })
    }

    pub fn has_extension(&self, extension: &str) -> bool {
        Path::new(&self.name).extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
    }

    pub fn read_from(&self, offset: u64) -> Result<BufReader<&File>, Failure> {
        (&self.file).seek(SeekFrom::Start(offset)).map_err(|error| self.cannot_read(&error))?;
        Ok(BufReader::new(&self.file))
    }

    pub fn cannot_read(&self, error: &dyn Display) -> Failure {
        cannot_read(&self.name, error)
    }

    /// An error in the row at `offset`. Reading cannot go on after it.
    pub fn error_at(&self, offset: u64, cause: impl Display) -> Failure {
        Failure::input(format!("{}, line {}: {cause}", self.name, self.line_of(offset)))
    }

    /// The line of the first character at or after `offset` that is no line break.
    pub fn line_of(&self, offset: u64) -> u64 {
        let bytes =
            self.read_from(0).into_iter().flat_map(|reader| reader.bytes().map_while(Result::ok));
        let (mut line, mut previous) = (1, 0);
        for (at, byte) in (0..).zip(bytes) {
            if at >= offset && !matches!(byte, b'\r' | b'\n') {
                break;
            }
            line += u64::from(byte == b'\r' || (byte == b'\n' && previous != b'\r'));
            previous = byte;
        }
        line
    }

    /// The offset behind the first `lines` lines.
    pub fn offset_after(&self, lines: usize) -> Result<u64, Failure> {
        let (mut reader, mut offset) = (self.read_from(self.start)?, self.start);
        for _ in 0..lines {
            match reader.skip_until(b'\n').map_err(|error| self.cannot_read(&error))? {
                0 => break,
                bytes => offset += bytes as u64,
            }
        }
        Ok(offset)
    }
}

pub const NOT_UTF8: &str = "the text is not UTF-8; save it as uncompressed CSV in UTF-8";

fn cannot_read(name: &str, error: &dyn Display) -> Failure {
    Failure::input(format!("cannot read {name}: {error}"))
}
