//! Reads stdin: a value, a statement, or the consent to a command that cannot be undone.

use std::io::{self, IsTerminal, Read};

use crate::{failure::Failure, output::note};

/// Reads at most one byte past `max_bytes`, which is enough to have the input refused.
pub fn read_stdin(max_bytes: usize) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    match io::stdin().take(max_bytes as u64 + 1).read_to_end(&mut bytes) {
        Ok(_) => Ok(bytes),
        Err(error) => Err(Failure::input(format!("cannot read stdin: {error}"))),
    }
}

/// Succeeds if the person at the terminal types `word`.
pub fn confirm(question: &str, word: &str) -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        return Err(Failure::input("nothing was changed; give --yes to go ahead"));
    }
    note(format_args!("{question} Type `{word}` to go ahead."));
    match io::stdin().lines().next() {
        Some(Ok(line)) if line.trim().eq_ignore_ascii_case(word) => Ok(()),
        _ => Err(Failure::input("nothing was changed")),
    }
}
