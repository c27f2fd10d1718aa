//! Tells whether a file is JSON, and where its rows are.

use serde::de::IgnoredAny;

use super::{rewrite, scanner::Scanner};
use crate::{
    FileError, Import,
    export::form,
    left_out::{Omission, Reason},
    line_reader::LineReader,
    names::named_columns,
    source::{Source, not_text},
    summary::{excerpt, list},
};

/// This much of the first line shows what a file is.
const HEAD_BYTES: usize = 4096;

pub enum Shape {
    /// One object on each line.
    Lines,
    /// An array of objects, or several arrays behind each other.
    Array,
    /// One object, in which the field at `index` is an array of objects.
    Wrapped { index: usize, name: String },
}

/// The outline of an object: all that is kept of it, however large it is.
#[derive(Default)]
struct Outline {
    /// Each field's name and line.
    fields: Vec<(String, u64)>,
    /// The indexes of the fields that are arrays of objects.
    arrays: Vec<usize>,
    empty_arrays: Vec<usize>,
    has_nested_object: bool,
    is_one_line: bool,
    is_whole_file: bool,
}

impl Shape {
    /// `None` if the file is delimited text. What is beside the rows is added to `left_out`, and a
    /// reading that is in doubt to `details`.
    pub fn detect(
        source: &Source,
        import: &Import,
        left_out: &mut Vec<Omission>,
        details: &mut Vec<String>,
    ) -> Result<Option<Self>, FileError> {
        let skipped = import.skip.unwrap_or(0);
        let mut reader = start(source, skipped, |_| {})?;
        let line = reader.line();
        let head = reader.start_of_line(HEAD_BYTES)?;
        if !is_json(source, &head, import) {
            return Ok(None);
        }
        if head.contains('\0') {
            return Err(source.error_at(line, not_text(source.encoding)));
        }
        if head.starts_with('[') {
            return Ok(Some(Self::Array));
        }
        if import.keep_all || source.has_extension("jsonl") || source.has_extension("ndjson") {
            return Ok(Some(Self::Lines));
        }

        let mut outline = Outline::default();
        let read = outline.read(&mut Scanner::new(start(source, skipped, |_| {})?));
        let is_document = !outline.is_one_line || source.has_extension("json");
        // The last page that an API gives has no rows.
        if outline.arrays.is_empty()
            && outline.is_whole_file
            && is_document
            && !outline.has_key(import)
        {
            outline.arrays = std::mem::take(&mut outline.empty_arrays);
        }
        if outline.arrays.is_empty() {
            if outline.is_whole_file && outline.has_nested_object && import.key.is_none() {
                let hint = "the file is one object, so one row; if the rows lie deeper in it, \
                            pick their array as with `jq .data.items`";
                details.push(hint.to_owned());
            }
            // If the first object is malformed, reading it as a line says how.
            return Ok(Some(Self::Lines));
        }
        read?;
        if !outline.is_whole_file || (outline.is_one_line && outline.is_exported()) {
            return Ok(Some(Self::Lines));
        }
        // JSON Lines of one row looks like a wrapper if the row has a list, but a wrapper has no
        // key.
        if !is_document && outline.has_key(import) {
            let (name, _) = &outline.fields[outline.arrays[0]];
            details.push(format!(
                "the object has the field of --key, so it is one row, and {} is a field of it",
                excerpt(name)
            ));
            return Ok(Some(Self::Lines));
        }
        let &[index] = &outline.arrays[..] else {
            let names = list(outline.arrays.iter().map(|&index| outline.fields[index].0.as_str()));
            let cause = format!(
                "each of {names} could hold the rows; pick one with `jq .NAME`, or give \
                 --keep-all if this is one row of JSON Lines"
            );
            return Err(source.error_at(line, cause));
        };
        let (name, _) = outline.fields.remove(index);
        for (other, line) in outline.fields {
            left_out.push(Omission::new(line, Reason::Wrapper, &other));
        }
        Ok(Some(Self::Wrapped { index, name }))
    }
}

impl Outline {
    fn read(&mut self, scanner: &mut Scanner) -> Result<(), FileError> {
        scanner.expect(b'{')?;
        let first_line = scanner.line();
        loop {
            // An object with more fields than a table has columns is no wrapper.
            if self.fields.len() == form::MAX_COLUMNS {
                return Ok(());
            }
            let name = scanner.name()?;
            self.fields.push((name, scanner.line()));
            if !scanner.accept(b'[')? {
                self.has_nested_object |= scanner.peek()? == Some(b'{');
                scanner.skip_value()?;
            } else if scanner.accept(b']')? {
                self.empty_arrays.push(self.fields.len() - 1);
            } else {
                if scanner.peek()? == Some(b'{') {
                    self.arrays.push(self.fields.len() - 1);
                }
                scanner.skip_value()?;
                while scanner.has_more(b']')? {
                    scanner.skip_value()?;
                }
            }
            if !scanner.has_more(b'}')? {
                break;
            }
        }
        self.is_one_line = scanner.line() == first_line;
        self.is_whole_file = scanner.peek()?.is_none();
        Ok(())
    }

    fn is_exported(&self) -> bool {
        self.fields.iter().any(|(name, _)| form::is_key(name))
    }

    fn has_key(&self, import: &Import) -> bool {
        let names = self.fields.iter().map(|(name, _)| name.as_str());
        import.key.as_ref().is_some_and(|key| named_columns(names, "--key", key).is_ok())
    }
}

/// No JSON starts like this.
pub fn is_comment(line: &[u8]) -> bool {
    line.starts_with(b"#") || line.starts_with(b"//")
}

/// The text from its first line that is neither skipped, blank nor a comment.
pub fn start(
    source: &Source,
    skipped: u64,
    mut leave_out: impl FnMut(Omission),
) -> Result<LineReader<'_>, FileError> {
    let mut reader = source.read(skipped)?;
    let mut buffer = Vec::new();
    loop {
        reader.skip_while(|byte| byte.is_ascii_whitespace())?;
        if !is_comment(reader.peek()?) {
            return Ok(reader);
        }
        if let Some((line, text)) = reader.next_line(&mut buffer)? {
            leave_out(Omission::new(line, Reason::Comment, text));
        }
    }
}

/// `head` is the start of the file's first line.
fn is_json(source: &Source, head: &str, import: &Import) -> bool {
    let repaired = rewrite::without_python_words(head);
    let parsed = serde_json::from_str::<IgnoredAny>(repaired.as_deref().unwrap_or(head));
    if head.starts_with(['[', '{']) && parsed.err().is_none_or(|error| error.is_eof()) {
        return true;
    }
    // A CSV export may have been saved under any name.
    if import.delimiter.is_some() || head.starts_with(form::KEY) {
        return false;
    }
    // Malformed JSON gets an error about JSON.
    let object = head.strip_prefix('[').unwrap_or(head).trim_start();
    let inside = object.strip_prefix('{').map(str::trim_start);
    inside.is_some_and(|inside| inside.starts_with(['"', '\'', '}']))
        || ["jsonl", "ndjson", "json"].iter().any(|extension| source.has_extension(extension))
}
