//! What is refused, and how it is said.

use std::io::{self, BufReader, Write};

use clap::Parser;

use super::{Command, Plan, Source, UTF_8, plan, records_of};

#[test]
fn an_error_names_the_line_and_the_cause() {
    let cases: &[(&[u8], _, _)] = &[
        (b"a,b\r\n1,2\r\n\r\n1,3\r\n", "--key a", "line 4: the key \"1\" is also that of line 2;"),
        (b"a\rx\ry\ry\rx\r", "--key a", "line 4: the key \"y\" is also that of line 3, and there"),
        (b"a,b\n\"x\ny\",2\n3,4,5\n", "", "line 4: the row has 3 cells"),
        (b"a,b\n1,2\n3,4,\n5,6\n", "", "line 3: the row has 3 cells"),
        (b"a,b\n1,2,3\n4,5,6\n", "", "line 2: the row has 3 cells"),
        (b"a,b\nx,y\nq,w,e,r\nq,w,e,r\n", "", "line 3: the row has 4 cells"),
        (b"a,b,c\n\nx,y\nu,v\n", "", "line 1: either this or line 3 is the header"),
        (b"Stock, May, final\nname,n\nx,1\ny,2,3,4\n", "", "line 4: the row has 4 cells"),
        (
            b"a,b,c\n1,2,3\n4,5",
            "",
            "line 3: the row has 2 cells and those above it have 3; the file",
        ),
        (b"a,b,c\n1,2,3\n\nBy Ann, Ben\n", "", "line 4: the row has 2 cells and those above"),
        (b"T\n\na;b\n1;2\n4;5;6\n", "", "line 5: the row has 3 cells and the header on line 3"),
        (b"By,Ann\n\nname,n\nx,1\ny,2\n", "", "line 3 is the header; give --skip 0 or --skip 2"),
        (b"By,Ann,\nOn,Monday,\n,,\na,b,c\nx,y,z\n", "", "give --skip 0 or --skip 3"),
        (b"a,b\n1,\"open\n3,4\n", "", "line 2: a quote is opened and never closed"),
        (b"a,b\n1,\"open\n2,x\n3,\"fine\"\n", "", "line 2: a quoted cell goes on after"),
        (
            b"a,b\r1,2\r3,\xe8\r",
            "",
            "line 3: this is not UTF-8 text; name its encoding with --encoding",
        ),
        (b"a,b\n1,\xc5", "", "line 2: this is not UTF-8 text"),
        (b"a\0,\0b\0\n\0", "", "line 1: this is not UTF-8 text"),
        (b"\xff\xfea\0\n\0\0\xd8a\0", "", "line 2: this is not UTF-16LE text"),
        (b"a\n", "--encoding klingon", "give an encoding such as"),
        (b"a,b\n,2\n", "--key a", "line 2: the key, from a, is empty"),
        (b"a,b\n1,2\n", "--key c", "no column \"c\" among a, b"),
        (b"{\"a\":1}\n1\n", "", "line 2: JSON Lines has one JSON object"),
        (b"{\n  \"a\": 1\n}\n", "", "`jq -c .` puts each on one line"),
        (b"[1,2]", "", "line 1: a row is a JSON object, and the array holds \"1\""),
        (b"[{},\n{\"a\":\n1 2}]", "", "line 3: the row"),
        (b"[{},\n{\"a\":", "", "line 2: the file ends within the JSON value"),
        (b"[{},\n{}", "", "line 2: the file ends where its JSON needs `,` or `]`"),
        (b"[{},\n]", "", "line 2: the JSON needs a value here"),
        (b"[{}]\n{}", "", "line 2: the JSON needs `[` here"),
        (b"{\"a\":[{}],\n\"n\":1", "", "line 2: the file ends within"),
        (b"{\"a\":[{}],\"b\":[{}]}", "", "each of a, b could hold the rows"),
        (b"{\"a\":1,\"b\":2}\n", "--delimiter ,", "--delimiter does not apply to `import`"),
        (b"[{}]", "--no-header", "--no-header does not apply to `import`"),
        (b"{}", "--decimal comma", "--decimal does not apply to `import`"),
        (b"{}", "--null x", "--null does not apply to `import`"),
        (b"{}", "--text a", "--text does not apply to `import`"),
        (b"_key,a\nk,1\n", "--text a", "--text does not apply to `import`"),
        (b"{\"a\":1}\n{\"a\":null}\n", "--key a", "line 2: the key field \"a\" is neither"),
        (b"{\"_key\":\"a\"}\n{\"a\":1}\n", "", "line 2: there is no field _key"),
        (b"_key,_value_base64\na,!\n", "", "line 2: _value_base64 is not base64"),
        (b"_key,a,_json\nk,[1,\"[\"\"a\"\"]\"\n", "", "line 2: _json says that \"a\" is JSON"),
        (b"\n,,\n", "", "file is empty"),
        (b"a\nb\n", "--skip 99999999999", "is empty behind line 99999999999"),
    ];
    for (file, flags, wanted) in cases {
        let error = plan(file, flags).err().unwrap_or_default();
        assert!(error.contains(wanted), "{}: {error}", file.escape_ascii());
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    for (file, flags, wanted) in [
        (format!("a\n{}\n", "x".repeat(1025)), "--key a", "line 2: the key, from a, is too long"),
        (format!("{{\"a\":\"{}\"}}", "x".repeat(4 << 20)), "", "line 1: a value"),
        ("a,".repeat(20_000), "--delimiter ,", "line 1: the row has more than 16384 cells"),
    ] {
        let error = plan(file, flags).err().unwrap_or_default();
        assert!(error.contains(wanted), "{error}");
    }
    let endless = Source::copy("stdin", BufReader::new(io::repeat(b'x')), UTF_8);
    assert!(endless.err().unwrap().to_string().contains("line 1: the row is longer than 32 MiB"));
}

#[test]
fn a_file_that_changes_after_its_check_is_not_written() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all("\u{feff}a\nx\n".as_bytes()).unwrap();
    let import = Command::parse_from(["import", "file", "--key", "a"]).import;
    let plan = Plan::check(Source::open(file.path(), None).unwrap(), &import).unwrap();
    assert_eq!(records_of(&plan), Ok(vec![(b"x".into(), br#"{"a":"x"}"#.into())]));
    file.write_all(b"x\n").unwrap();
    assert!(records_of(&plan).unwrap_err().ends_with("changed while it was read"));
}
