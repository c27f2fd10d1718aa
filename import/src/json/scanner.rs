//! Cuts a JSON document into its values, holding no more than one at a time. A parser can stream an
//! array too, but it would refuse `NaN`, and would not tell the line of each item.

use super::rewrite::StringTracker;
use crate::{
    FileError,
    line_reader::{LineReader, MAX_ROW_BYTES, row_too_long},
};

pub struct Scanner<'a> {
    reader: LineReader<'a>,
}

impl<'a> Scanner<'a> {
    pub fn new(reader: LineReader<'a>) -> Self {
        Self { reader }
    }

    pub fn line(&self) -> u64 {
        self.reader.line()
    }

    /// Skips any space, and shows the byte behind it. `None` at the end.
    pub fn peek(&mut self) -> Result<Option<u8>, FileError> {
        self.reader.skip_while(|byte| byte.is_ascii_whitespace())?;
        Ok(self.reader.peek()?.first().copied())
    }

    /// Consumes `byte` if it comes next.
    pub fn accept(&mut self, byte: u8) -> Result<bool, FileError> {
        let is_next = self.peek()? == Some(byte);
        if is_next {
            self.reader.advance(1);
        }
        Ok(is_next)
    }

    pub fn expect(&mut self, byte: u8) -> Result<(), FileError> {
        if self.accept(byte)? {
            return Ok(());
        }
        Err(self.unexpected(&format!("`{}`", char::from(byte))))
    }

    /// Behind an item of an array or object: consumes a comma, or else the bracket `closing`.
    pub fn has_more(&mut self, closing: u8) -> Result<bool, FileError> {
        if self.accept(b',')? {
            Ok(true)
        } else if self.accept(closing)? {
            Ok(false)
        } else {
            Err(self.unexpected(&format!("`,` or `{}`", char::from(closing))))
        }
    }

    /// Reads the name of an object's field, and the colon behind it.
    pub fn name(&mut self) -> Result<String, FileError> {
        let mut buffer = Vec::new();
        let (_, json) = self.value(&mut buffer)?;
        let name = serde_json::from_str(json).map_err(|_| self.unexpected("a name in quotes"))?;
        self.expect(b':')?;
        Ok(name)
    }

    /// The next value as it is spelt, and the line on which it starts. Only its brackets are
    /// checked.
    pub fn value<'b>(&mut self, buffer: &'b mut Vec<u8>) -> Result<(u64, &'b str), FileError> {
        self.peek()?;
        let line = self.line();
        let source = self.reader.source;
        buffer.clear();
        self.consume_value(|bytes| {
            buffer.extend_from_slice(bytes);
            if buffer.len() > MAX_ROW_BYTES {
                Err(source.error_at(line, row_too_long()))
            } else {
                Ok(())
            }
        })?;
        Ok((line, str::from_utf8(buffer).map_err(|_| source.changed())?))
    }

    pub fn skip_value(&mut self) -> Result<(), FileError> {
        self.consume_value(|_| Ok(()))
    }

    fn consume_value(
        &mut self,
        mut take: impl FnMut(&[u8]) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        if matches!(self.peek()?, None | Some(b',' | b']' | b'}')) {
            return Err(self.unexpected("a value"));
        }
        let line = self.line();
        let mut value_end = ValueEnd::default();
        loop {
            let ahead = self.reader.peek()?;
            if ahead.is_empty() {
                let cause = "the file ends within the JSON value that starts here";
                return Err(self.reader.source.error_at(line, cause));
            }
            let end = value_end.find_in(ahead);
            let length = end.unwrap_or(ahead.len());
            take(&ahead[..length])?;
            self.reader.advance(length);
            if end.is_some() {
                return Ok(());
            }
        }
    }

    fn unexpected(&mut self, wanted: &str) -> FileError {
        let cause = match self.reader.peek() {
            Ok([]) => format!("the file ends where its JSON needs {wanted}"),
            Ok(_) => format!("the JSON needs {wanted} here"),
            Err(failure) => return failure,
        };
        self.reader.source.error_at(self.line(), cause)
    }
}

/// Finds the end of a value that comes in pieces.
#[derive(Default)]
struct ValueEnd {
    strings: StringTracker,
    depth: u64,
}

impl ValueEnd {
    /// How many bytes of the next piece belong to the value, if it ends there.
    fn find_in(&mut self, piece: &[u8]) -> Option<usize> {
        for (index, &byte) in piece.iter().enumerate() {
            if self.strings.feed(byte) {
                if self.depth == 0 && !self.strings.is_open() {
                    return Some(index + 1);
                }
                continue;
            }
            match (byte, self.depth) {
                (b'[' | b'{', _) => self.depth += 1,
                (b']' | b'}' | b',' | b' ' | b'\t' | b'\r' | b'\n', 0) => return Some(index),
                (b']' | b'}', 1) => return Some(index + 1),
                (b']' | b'}', _) => self.depth -= 1,
                _ => {}
            }
        }
        None
    }
}
