//! Types go by column.

use super::{assert_says, import, values};

/// The first column of a file whose rows are `rows`, as JSON with `'` for each quote.
fn first_column(delimiter: char, rows: &[&str], flags: &str) -> String {
    let line = |row: &&str| {
        let (cell, other) = row.split_once('|').unwrap_or((row, "x"));
        format!("\"{cell}\"{delimiter}\"{other}\"\n")
    };
    let file = format!("a{delimiter}b\n{}", String::from_iter(rows.iter().map(line)));
    let cell = |(_, row): (_, String)| row[5..row.find(",\"b\":").unwrap()].replace('"', "'");
    Vec::from_iter(import(file, flags).into_iter().map(cell)).join(" ")
}

#[test]
fn a_column_is_numbers_only_if_all_its_cells_are() {
    for (cells, wanted) in [
        (&["1.50", "NA", "", "-.5", " 2E+3 ", "−4"][..], "1.50 null null -0.5 2E+3 -4"),
        (&["1", "n/a", "NaN", "NULL", "#N/A"], "1 null null null null"),
        (&["007", "12", ""], "'007' '12' null"),
        (&["NA", "CZ"], "'NA' 'CZ'"),
        (&["NA", ""], "'NA' null"),
        (&["NA", "01"], "'NA' '01'"),
        (
            &["9223372036854775807", "-9223372036854775808"],
            "9223372036854775807 -9223372036854775808",
        ),
        (&["18446744073709551616", "1"], "18446744073709551616 1"),
        (&["0.12345678901234567890123"], "0.12345678901234567890123"),
        (&["1e999", "1"], "'1e999' '1'"),
        (&["inf", "1", "-Infinity", "nan"], "9e999 1 -9e999 null"),
        (&["INF", "Infinity"], "'INF' 'Infinity'"),
        (&["true", "FALSE", " True", "", "NA"], "true false true null null"),
        (&["true", "maybe"], "'true' 'maybe'"),
        (&["true", "0"], "'true' '0'"),
        (&["+420", "+49"], "'+420' '+49'"),
        (&["+3", "-2"], "3 -2"),
        (&["777 123 456"], "'777 123 456'"),
        (&["192.168.100.200"], "'192.168.100.200'"),
        (&["true", "2024-01-31"], "'true' '2024-01-31'"),
    ] {
        assert_eq!(first_column(',', cells, ""), wanted);
    }
    let too_long = "9".repeat(300);
    assert_eq!(first_column(',', &[&too_long, "1"], ""), format!("'{too_long}' '1'"));
}

#[test]
fn a_decimal_mark_comes_from_the_column_the_file_or_the_flag() {
    for (delimiter, cells, flags, wanted) in [
        (';', &["1,5", "1,250"][..], "", "1.5 1.250"),
        (';', &["1.234,5", "1.000.000"], "", "1234.5 1000000"),
        (';', &["1\u{a0}234,5", "12 000"], "", "1234.5 12000"),
        (',', &["1,234.5", "1,250"], "", "1234.5 1250"),
        (',', &["1,234,567", "12"], "", "1234567 12"),
        (';', &["1'234.5"], "", "1234.5"),
        (';', &["1,250|0,5"], "", "1.250"),
        (';', &["1.250|0,5"], "", "1250"),
        (',', &["1,250|0.5"], "", "1250"),
        (',', &["1.250|1,2"], "", "1.250"),
        (',', &["1,2|0.5"], "", "'1,2'"),
        (';', &["1,250", "980"], "", "'1,250' '980'"),
        (';', &["1,250", "980"], "--decimal comma", "1.250 980"),
        (';', &["1,250", "980"], "--decimal .", "1250 980"),
        (';', &["1.250", "980"], "", "1.250 980"),
        (';', &["1,5", "2.5"], "", "'1,5' '2.5'"),
        (';', &["2.5"], "--decimal ,", "2.5"),
        (';', &["2.5", "1.250"], "--decimal ,", "'2.5' '1.250'"),
        (',', &["1,5"], "--decimal .", "'1,5'"),
    ] {
        assert_eq!(first_column(delimiter, cells, flags), wanted, "{cells:?} {flags}");
    }
}

#[test]
fn a_reading_that_may_surprise_is_remarked_on() {
    for (file, wanted) in [
        ("a,b\nx,10\ny,ca. 5\nz,9\n", "\"b\" is text because of \"ca. 5\" on line 3"),
        ("a,b\nx,$10\ny,(12)\n", "\"b\" is text because of 2 cells such as \"$10\" on line 2"),
        ("a;b\nx;1.250\ny;980\n", "if \"1.250\" on line 2 means thousands, give --decimal comma"),
        ("a;b\nx;1,250\n", "\"1,250\" on line 2 may have a decimal comma, or one between"),
        ("a;b\n50.087;1,5\n", "if \"50.087\" on line 2 is a fraction, give --decimal point"),
        ("a,b\nx,-\ny,-\nz,5\n", "because of 2 cells such as \"-\" on line 2; --null"),
        ("a,b\nx,true\ny,?\n", "\"b\" is text because of \"?\" on line 3; --null"),
        ("ann,true\nben,false\n", "header: none"),
        ("Ann,NA\nBob,1\nCid,2\n", "if that is data, give --no-header"),
        ("a;b\nx;1,5\ny;2.5\n", "have different decimal marks"),
        ("a;b;c\n1,2;3,4;x\n", "each of a, b is read with a decimal comma"),
        ("a,b\nx,\"1,234.5\"\n", "is read with \",\" between thousands"),
        ("a,b\nx,31.01.2024\n", "has dates such as \"31.01.2024\" on line 2, which stay text"),
        ("a,b\nx,31 Jan 2024\n", "has dates such as"),
    ] {
        assert_says(file, "", wanted);
    }
    assert_says("a,b,c\nx,1.250,2024-01-31\n", "", "numbers: b\n  text: a, c\n  keys:");
}

#[test]
fn one_stray_cell_does_not_make_thousands_of_a_column() {
    for (usual, stray, flag) in [("9.297", "1,5", "comma"), ("9,297", "1.5", "point")] {
        let file = format!("id;kg\n{}x;{stray}\n", format!("x;{usual}\n").repeat(20));
        assert_says(&file, "", &format!("is text: only \"{stray}\" on line 22 suggests"));
        assert!(values(&file, &format!("--decimal {flag}")).starts_with("{'id':'x','kg':9297}"));
    }
}

#[test]
fn flags_name_nulls_and_columns_that_stay_text() {
    let file = "code,n\n12E3,-\n1.10,5\n-,None\n";
    assert_eq!(
        values(file, "--null - --null None --text CODE"),
        "{'code':'12E3','n':null} {'code':'1.10','n':5} {'code':null,'n':null}"
    );
    assert_eq!(values("a,b\ntrue,true\n", "--text a"), "{'a':'true','b':true}");
    assert_eq!(values("lat;price\n50.087;1,5\n", "--decimal point"), "{'lat':50.087,'price':1.5}");
}
