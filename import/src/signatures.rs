//! Recognises by their first bytes the files that people mistake for tables, so that the error can
//! say what such a file is.

use encoding_rs::Encoding;

/// Enough to see past the blank lines that a web page may begin with.
pub const HEAD_BYTES: u64 = 1024;

const SIGNATURES: [(&[u8], &str); 8] = [
    (
        b"PK\x03\x04",
        "a workbook (.xlsx or .ods) or another zip archive; save the sheet as CSV, or unpack it",
    ),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook (.xls); save the sheet as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; pipe it from `zstdcat`"),
    (b"\xfd7zXZ\0", "compressed with xz; pipe it from `xzcat`"),
    (b"7z\xbc\xaf\x27\x1c", "a 7z archive; unpack it"),
    (b"PAR1\x15", "a Parquet file; convert it to CSV or JSON Lines"),
    (b"SQLite format 3\0", "a SQLite database; export a table as CSV"),
    (b"%PDF-", "a PDF document, and no table"),
];
/// A header may have names such as `<DATE>`, so not every tag counts.
const HTML_TAGS: [&str; 9] =
    ["!doctype", "html", "head", "body", "meta", "script", "table", "div", "h1"];
const WEB_PAGE: &str =
    "a web page (HTML), and no table; a download may have given a sign-in or error page";
const XML: &str = "XML, such as a web page or a workbook; save its table as CSV";

/// What the file that begins with `head` is, and what to do about it. `None` if it may be a table.
pub fn describe(head: &[u8], encoding: &'static Encoding) -> Option<&'static str> {
    if let Some((_, what)) = SIGNATURES.iter().find(|(start, _)| head.starts_with(start)) {
        return Some(what);
    }
    let has_at =
        |offset: usize, mark: &[u8]| head.get(offset..).is_some_and(|rest| rest.starts_with(mark));
    if head.starts_with(b"BZh") && has_at(4, b"1AY&SY") {
        return Some("compressed with bzip2; pipe it from `bzcat`");
    }
    if has_at(257, b"ustar\0") || has_at(257, b"ustar  \0") {
        return Some("a tar archive; unpack it");
    }
    let text = encoding.decode(head).0.to_ascii_lowercase();
    let markup = text.trim_start().strip_prefix('<')?;
    let tag = markup.split(|next: char| next == '>' || next.is_whitespace()).next()?;
    if HTML_TAGS.contains(&tag) || tag.starts_with("!--") {
        Some(WEB_PAGE)
    } else if tag == "?xml" {
        Some(XML)
    } else {
        None
    }
}
