//! The lines of a file that do not become rows. Each is named to the user, so that a real row that
//! a rule has mistaken is never lost in silence.

use std::fmt;

use super::{
    source::Source,
    summary::{count, excerpt},
};
use crate::FileError;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reason {
    Title,
    Comment,
    Units,
    RepeatedHeader,
    Footer,
    /// A field of the JSON object that wraps the rows.
    Wrapper,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Title => "a title",
            Self::Comment => "a comment",
            Self::Units => "a row of units",
            Self::RepeatedHeader => "a repeated header",
            Self::Footer => "a footer",
            Self::Wrapper => "a field beside the array of rows",
        })
    }
}

#[derive(Debug, Clone)]
pub struct Omission {
    pub line: u64,
    pub reason: Reason,
    excerpt: String,
}

impl Omission {
    pub fn new(line: u64, reason: Reason, text: &str) -> Self {
        Self { line, reason, excerpt: excerpt(text) }
    }
}

/// The omissions, in the order of their lines.
#[derive(Debug, Default)]
pub struct LeftOut(Vec<Omission>);

impl LeftOut {
    pub fn new(mut omissions: Vec<Omission>) -> Self {
        omissions.sort_by_key(|omission| omission.line);
        Self(omissions)
    }

    pub fn has(&self, line: u64) -> bool {
        self.0.binary_search_by_key(&line, |omission| omission.line).is_ok()
    }

    /// A remark for each line, and then what to do if one of them is a row.
    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        for Omission { line, reason, excerpt } in &self.0 {
            remarks.push(format!("line {line} is left out as {reason}: {excerpt}"));
        }
        if self.0.iter().any(|omission| omission.reason == Reason::Wrapper) {
            remarks.push("if the object is one row, put it in [ and ]".to_owned());
        } else if self.0.iter().any(|omission| omission.reason != Reason::Title) {
            remarks.push("if that is data, give --keep-all".to_owned());
        }
        remarks
    }

    /// For `--strict`: fails if any line is left out.
    pub fn refuse(&self, source: &Source) -> Result<(), FileError> {
        let Some((Omission { line, reason, excerpt }, others)) = self.0.split_first() else {
            return Ok(());
        };
        let others = match others.len() {
            0 => String::new(),
            more => format!(", and so would {}", count(more as u64, "more line")),
        };
        Err(source.error_at(
            *line,
            format!(
                "{excerpt} would be left out as {reason}{others}. --strict refuses that, so \
                 nothing was written; --dry-run without it names each line"
            ),
        ))
    }
}
