//! Asks before a command that cannot be undone.

use std::io::{self, IsTerminal};

use crate::{failure::Failure, output::note};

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
