//! Finds misplaced quotes. The CSV parser accepts them, and may then swallow whole rows.

use std::io::{self, BufRead};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flaw {
    Unclosed,
    TextAfterClosing,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    StartOfCell,
    Plain,
    Quoted,
    /// It closes the cell, unless another follows.
    AfterQuote,
    Closed,
}

/// The first flaw, with the offset of the quote that opens its cell.
pub fn find_flaw(text: impl BufRead, delimiter: u8) -> io::Result<Option<(u64, Flaw)>> {
    let (mut state, mut opened_at) = (State::StartOfCell, 0);
    for (offset, byte) in (0..).zip(text.bytes()) {
        state = match (state, byte?) {
            (State::Quoted, b'"') => State::AfterQuote,
            (State::Quoted, _) | (State::AfterQuote, b'"') => State::Quoted,
            (_, byte) if [delimiter, b'\r', b'\n'].contains(&byte) => State::StartOfCell,
            (State::StartOfCell, b'"') => {
                opened_at = offset;
                State::Quoted
            }
            (State::StartOfCell | State::Plain, _) => State::Plain,
            (State::AfterQuote | State::Closed, b' ') => State::Closed,
            (State::AfterQuote | State::Closed, _) => {
                return Ok(Some((opened_at, Flaw::TextAfterClosing)));
            }
        };
    }
    Ok((state == State::Quoted).then_some((opened_at, Flaw::Unclosed)))
}
