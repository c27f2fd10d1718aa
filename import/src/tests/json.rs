//! JSON arrays, and JSON as Python writes it.

use std::io::Write;

use clap::Parser;

use super::{Command, Plan, Source, UTF_8, assert_says, import, lines_left_out, plan, values};

#[test]
fn an_array_gives_the_records_of_json_lines() {
    let a = r#"{"id":1,"t":"a ]\\\"}, b\\"}"#;
    let b = r#"{"id":18446744073709551617,"t":[{},1.50]}"#;
    let pretty = "{\r\n \"id\" : 18446744073709551617,\n\t\"t\": [ { }, 1.50 ]\n}";
    let cases: [(_, &[u64]); 7] = [
        (format!("[{a},{b}]"), &[]),
        (format!("\u{feff}\n [\n{a} ,\n{pretty}\n]\n"), &[]),
        (format!("[{a}]\n[]\n[{b}]\n"), &[]),
        (format!("{{\"rows\":[{a},{b}]}}"), &[]),
        (
            format!("{{\"n\":2,\"tags\":[\"[\"],\"rows\":[{a},{b}],\"next\":{{\"a\":[{{}}]}}}}"),
            &[1; 3],
        ),
        (format!("// dump\n{{\n\"id\": 7,\n\"rows\": [{a},\n{pretty}]}}"), &[1, 3]),
        (format!("# dump\n{a}\n// more\n{b}\n"), &[1, 3]),
    ];
    for (file, left_out) in cases {
        assert_eq!(import(&file, ""), import(format!("{a}\n{b}\n"), ""), "{file}");
        assert_eq!(import(&file, "--key id")[1].0, "18446744073709551617");
        assert_eq!(lines_left_out(&file, ""), left_out, "{file}");
        assert_eq!(plan(&file, "--strict").is_ok(), left_out.is_empty(), "{file}");
    }
    assert_eq!(import(format!("\u{feff}{a}\n\u{feff}{b}\n"), ""), import(format!("{a}\n{b}"), ""));
    assert_says(&format!("{{\"result\":{{\"rows\":[{a}]}}}}"), "", "if the rows lie deeper");
    assert_eq!(import("[ ]", ""), []);
    assert_eq!(import("[{\"_key\": \"k\", \"a\": 1}]", ""), [("k".into(), "{\"a\":1}".into())]);
    assert_eq!(values("[id],n\nx,1\n", ""), "{'[id]':'x','n':1}");
}

#[test]
fn a_row_with_a_list_is_not_taken_for_a_wrapper() {
    let row = r#"{"id":7,"lines":[{"sku":1},{"sku":2}]}"#;
    assert_eq!(import(row, "").len(), 2);
    assert_says(row, "", "line 1 is left out as a field beside the array of rows: \"id\"");
    for flags in ["--key id", "--keep-all"] {
        assert_eq!(import(row, flags)[0].1, row);
    }
    assert_eq!(import(format!("{row}\n{row}"), "")[1].1, row);
    assert_eq!(import(row.replace("id", "_key"), "")[0].0, "7");

    assert_says(row, "--key id", "so it is one row, and \"lines\" is a field of it");
    assert_eq!(rows_in_file(".JSONL", row, &[]), 1);
}

#[test]
fn a_json_file_is_a_wrapper_however_it_is_spaced() {
    let page = r#"{"id":"request","items":[{"id":1},{"id":2}]}"#;
    assert_eq!(rows_in_file(".json", page, &["--key", "id"]), 2);
    assert_eq!(rows_in_file(".json", r#"{"count":0,"items":[]}"#, &[]), 0);
    assert_eq!(import("{\n\"count\": 0,\n\"items\": []\n}", ""), []);
    assert_eq!(rows_in_file(".json", r#"{"_key":"k","items":[]}"#, &[]), 1);
}

fn rows_in_file(ending: &str, text: &str, flags: &[&str]) -> u64 {
    let mut file = tempfile::Builder::new().suffix(ending).tempfile().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let import = Command::parse_from([&["import", "file"], flags].concat()).import;
    Plan::check(Source::open(file.path(), None).unwrap(), &import).unwrap().rows
}

#[test]
fn nan_and_infinity_become_json() {
    let row = r#"{"NaN":"NaN \" NaN","a":NaN,"b":[Infinity, -Infinity],"ž":1.0}"#;
    let wanted = r"{'NaN':'NaN \' NaN','a':null,'b':[9e999, -9e999],'ž':1.0}";
    assert_eq!(values(row, ""), wanted);
    assert_eq!(values(format!("[{row}]"), ""), wanted.replace(", ", ","));
    assert_says(row, "", "NaN becomes null and Infinity 9e999 in 1 row, such as line 1");
    assert!(plan("{\"a\":1Infinity}", "").is_err());
}

#[test]
fn an_array_on_one_line_may_be_longer_than_a_row() {
    let item = format!("{{\"a\":1}}{},", " ".repeat(1 << 20));
    let file = format!("[{}{{}}]", item.repeat(33));
    assert!(Source::copy("file", file.as_bytes(), UTF_8).is_ok());
}
