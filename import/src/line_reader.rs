//! Reads text and counts its lines as an editor does: they end in LF, CRLF or CR.

use std::{
    fs::File,
    io::{BufRead, BufReader},
};

use super::source::Source;
use crate::FileError;

pub const BUFFER_BYTES: usize = 64 << 10;
/// An export spells the largest value in up to six times its bytes.
pub const MAX_ROW_BYTES: usize = 32 << 20;

pub fn row_too_long() -> String {
    format!("the row is longer than {} MiB, and a value has at most 4 MiB", MAX_ROW_BYTES >> 20)
}

pub fn is_line_break(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

#[derive(Default)]
pub struct Position {
    breaks: u64,
    previous: u8,
    pub bytes_in_line: usize,
}

impl Position {
    pub fn advance(&mut self, text: &[u8]) {
        for &byte in text {
            if is_line_break(byte) {
                let ends_crlf = self.previous == b'\r' && byte == b'\n';
                self.breaks += u64::from(!ends_crlf);
                self.bytes_in_line = 0;
            } else {
                self.bytes_in_line += 1;
            }
            self.previous = byte;
        }
    }

    pub fn line(&self) -> u64 {
        self.breaks + 1
    }
}

pub struct LineReader<'a> {
    pub source: &'a Source,
    input: BufReader<&'a File>,
    position: Position,
}

impl<'a> LineReader<'a> {
    pub fn new(source: &'a Source, file: &'a File) -> Self {
        let input = BufReader::with_capacity(BUFFER_BYTES, file);
        Self { source, input, position: Position::default() }
    }

    pub fn line(&self) -> u64 {
        self.position.line()
    }

    /// Some of the text ahead; none only at the end.
    pub fn peek(&mut self) -> Result<&[u8], FileError> {
        self.input.fill_buf().map_err(|error| self.source.cannot_read(&error))
    }

    /// Consumes bytes that [`peek`](Self::peek) has shown.
    pub fn advance(&mut self, bytes: usize) {
        self.position.advance(&self.input.buffer()[..bytes]);
        self.input.consume(bytes);
    }

    /// Returns how many bytes were skipped.
    pub fn skip_while(&mut self, wanted: impl Fn(u8) -> bool) -> Result<usize, FileError> {
        let mut skipped = 0;
        loop {
            let ahead = self.peek()?;
            let end = ahead.iter().position(|&byte| !wanted(byte));
            let length = end.unwrap_or(ahead.len());
            self.advance(length);
            skipped += length;
            if end.is_some() || length == 0 {
                return Ok(skipped);
            }
        }
    }

    pub fn skip_lines(&mut self, lines: u64) -> Result<(), FileError> {
        while self.position.breaks < lines {
            self.skip_while(|byte| !is_line_break(byte))?;
            if self.peek()?.is_empty() {
                break;
            }
            self.advance(1);
        }
        Ok(())
    }

    /// The next line that is not blank, with its number and without space around it.
    pub fn next_line<'b>(
        &mut self,
        buffer: &'b mut Vec<u8>,
    ) -> Result<Option<(u64, &'b str)>, FileError> {
        buffer.clear();
        self.skip_while(|byte| byte.is_ascii_whitespace())?;
        self.take_line(buffer, MAX_ROW_BYTES + 1)?;
        if buffer.len() > MAX_ROW_BYTES {
            return Err(self.source.error_at(self.line(), row_too_long()));
        }
        let text = str::from_utf8(buffer.trim_ascii_end()).map_err(|_| self.source.changed())?;
        Ok((!text.is_empty()).then_some((self.line(), text)))
    }

    /// Reads the rest of the line, or `max_bytes` of it.
    pub fn start_of_line(&mut self, max_bytes: usize) -> Result<String, FileError> {
        let mut buffer = Vec::new();
        self.take_line(&mut buffer, max_bytes)?;
        Ok(String::from_utf8_lossy(&buffer).into_owned())
    }

    fn take_line(&mut self, buffer: &mut Vec<u8>, max_bytes: usize) -> Result<(), FileError> {
        loop {
            let ahead = self.peek()?;
            let ahead = &ahead[..ahead.len().min(max_bytes - buffer.len())];
            let end = ahead.iter().position(|&byte| is_line_break(byte));
            let length = end.unwrap_or(ahead.len());
            buffer.extend_from_slice(&ahead[..length]);
            self.advance(length);
            if end.is_some() || length == 0 {
                return Ok(());
            }
        }
    }
}
