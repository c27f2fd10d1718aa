//! CSV that a spreadsheet shows as it is, and never runs as a formula.

use crate::Scalar;

/// In many locales a spreadsheet starts a cell behind these, whatever the quotes.
pub const CELL_ENDS: [char; 3] = [';', '\n', '\r'];

/// One row, with its line break.
pub fn csv_line(cells: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut writer = csv::WriterBuilder::new().buffer_capacity(256).from_writer(Vec::new());
    writer
        .write_record(cells.iter().map(|cell| guarded(cell.as_ref())))
        .expect("memory takes any write");
    writer.into_inner().expect("memory takes any write")
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula.
fn guarded(cell: &[u8]) -> Vec<u8> {
    let is_end = |byte: &u8| CELL_ENDS.contains(&char::from(*byte));
    let guarded = |part: &[u8]| {
        let text = part.split(is_end).next().unwrap_or(part);
        let first = text.iter().find(|byte| **byte != b'"' && !byte.is_ascii_whitespace());
        let is_formula = first.is_some_and(|first| b"=+-@".contains(first));
        let guard: &[u8] = if is_formula && Scalar::number(text).is_none() { b"'" } else { b"" };
        [guard, part].concat()
    };
    cell.split_inclusive(is_end).flat_map(guarded).collect()
}

#[test]
fn formulas_become_text_and_numbers_stay_numbers() {
    for (cell, wanted) in [
        ("=1+1", "'=1+1"),
        ("\t@cmd", "'\t@cmd"),
        ("-5", "-5"),
        ("-5+x", "'-5+x"),
        ("a=b", "a=b"),
        ("a\n=1;\"@2", "a\n'=1;'\"@2"),
        ("x;=1+1;-2", "x;'=1+1;-2"),
    ] {
        assert_eq!(guarded(cell.as_bytes()), wanted.as_bytes());
    }
}
