//! Gzip, and the files that are no tables.

use std::io::{BufReader, Write};

use flate2::{Compression, write::GzEncoder};

use super::{Source, UTF_8, import, plan};

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn gzip_is_unpacked_with_all_its_members() {
    let plain = import("a,b\nž,1\ny,2\n", "");
    assert_eq!(import(gzip("\u{feff}a,b\nž,1\ny,2\n"), ""), plain);
    assert_eq!(import([gzip("a,b\nž,1\n"), gzip("y,2\n")].concat(), ""), plain);
    assert_eq!(import(gzip(b"a,b\n\x9e,1\ny,2\n"), "--encoding cp1250"), plain);

    let first_line = |source: Source| source.read(0).unwrap().start_of_line(9).unwrap();
    let packed = gzip("a\tb\n");
    let by_the_byte = BufReader::with_capacity(1, &packed[..]);
    assert_eq!(first_line(Source::copy("stdin", by_the_byte, UTF_8).unwrap()), "a\tb");
    let mut file = tempfile::Builder::new().suffix(".tsv.GZ").tempfile().unwrap();
    file.write_all(&packed).unwrap();
    let source = Source::open(file.path(), None).unwrap();
    assert!(source.has_extension("tsv"));
    assert_eq!(first_line(source), "a\tb");
}

#[test]
fn gzip_that_is_not_whole_is_refused() {
    let member = gzip("a,b\nx,1\n");
    let packed = member.repeat(2);
    for length in (2..packed.len()).filter(|&length| length != member.len()) {
        let error = plan(&packed[..length], "").err().unwrap_or_default();
        assert!(error.contains("gzip data is truncated"), "{length} bytes: {error}");
    }
    let mut damaged = member.clone();
    damaged[member.len() - 6] ^= 1;
    assert!(plan(damaged, "").err().unwrap().contains("gzip data is damaged"));
}

#[test]
fn a_web_page_or_a_workbook_is_refused_as_what_it_is() {
    let utf16 = "\u{feff}<html>".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (file, wanted) in [
        (b"\r\n <!doctype HTML>\n<p>Sign in".to_vec(), "file is a web page"),
        (b"<HTML lang=cs>\xe8".to_vec(), "file is a web page"),
        (gzip("<table><tr><td>1"), "file is a web page"),
        (utf16, "file is a web page"),
        (b"<?xml version=\"1.0\"?>\n<Workbook>".to_vec(), "file is XML"),
        (b"BZh11AY&SY\xff".to_vec(), "file is compressed with bzip2"),
        ([&[0; 257][..], b"ustar\0"].concat(), "file is a tar archive"),
        (b"PK\x03\x04\x14\0\xff".to_vec(), "file is a workbook (.xlsx or .ods)"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1".to_vec(), "file is an Excel workbook (.xls)"),
    ] {
        for flags in ["", "--encoding latin1"] {
            let error = plan(&file, flags).err().unwrap_or_default();
            assert!(error.contains(wanted), "{}: {error}", file.escape_ascii());
        }
    }
    assert_eq!(import("<DATE>,<HEADS>\n1,2\n", "").len(), 1);
}
