//! An export imports back equal.

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};
use serde_json::Value;

use super::{Records, import, plan, records_of, values};
use crate::export::{Sheet, form, json_lines};

/// Runs `test` on the same generated cases each time.
pub fn seeded<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn as_json_lines(records: &Records) -> String {
    records.iter().map(|(key, value)| json_lines::line(key, value)).collect()
}

fn as_sheet(records: &Records, delimiter: char) -> String {
    let mut sheet = Sheet::new(delimiter).unwrap();
    let mut file = String::new();
    for (key, value) in records {
        sheet.push(key, value).unwrap();
    }
    let keep = |line: &str| {
        file += line;
        Ok(())
    };
    sheet.write::<crate::FileError>(keep).unwrap();
    file
}

fn table(records: &[(&str, &str)]) -> Records {
    records.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

fn reimported(file: &str) -> Records {
    records_of(&plan(file, "").unwrap_or_else(|error| panic!("{file:?}: {error}"))).unwrap()
}

fn texts() -> impl Strategy<Value = String> {
    let words = &["", " ", "7", "007", "-5", "1,5", "NA", "null", "true", "[1]", "a", "A", "b"];
    prop_oneof![select(words).prop_map(str::to_owned), "[=+@'\\-;,\"\t\r\n\0 až1]{1,5}"]
}

fn tables() -> impl Strategy<Value = Records> {
    let literals = &[
        "null",
        "true",
        "false",
        "0",
        "-0",
        "-7",
        "1.250",
        "1e400",
        "18446744073709551616",
        "[]",
        "[\"a;=b\", 1]",
        "{\"a\":{}}",
        "\"\\ud800\"",
    ];
    let quoted = |text| Value::String(text).to_string();
    let name = prop_oneof![20 => texts(), 1 => select(&form::RESERVED).prop_map(str::to_owned)];
    let field = prop_oneof![select(literals).prop_map(str::to_owned), texts().prop_map(quoted)];
    let fields = btree_map(name, field, 0..4).prop_map(Vec::from_iter).prop_shuffle();
    let row = fields.prop_map(move |fields| {
        let fields = fields.into_iter().map(|(name, json)| format!("{}:{json}", quoted(name)));
        format!("{{{}}}", Vec::from_iter(fields).join(","))
    });
    let bytes = || prop_oneof![texts().prop_map(String::into_bytes), vec(any::<u8>(), 0..4)];
    let key = bytes().prop_filter("a key is not empty", |key| !key.is_empty());
    let value = prop_oneof![4 => row.prop_map(String::into_bytes), 1 => bytes()];
    btree_map(key, value, 1..5).prop_map(Vec::from_iter)
}

#[test]
fn any_table_comes_back_from_each_format() {
    seeded(300, tables(), |records| {
        for file in [as_json_lines(&records), as_sheet(&records, ','), as_sheet(&records, '\t')] {
            assert_eq!(reimported(&file), records, "{file:?}");
        }
    });
}

#[test]
fn no_cell_of_an_export_is_a_formula() {
    seeded(200, tables(), |records| {
        let file = as_sheet(&records, ',');
        let reader = csv::ReaderBuilder::new().has_headers(false).from_reader(file.as_bytes());
        for row in reader.into_records().map(Result::unwrap) {
            for cell in row.iter().flat_map(|cell| cell.split(';')) {
                let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
                assert!(!is_formula || ["-0", "-7"].contains(&cell), "{cell:?} in {file:?}");
            }
        }
    });
}

#[test]
fn a_regular_table_has_no_columns_but_its_key_and_its_own() {
    let records = table(&[
        ("a", r#"{"zip":"12","Mass (g)":-3.5,"note":"=1+1"}"#),
        ("b", r#"{"zip":"","Mass (g)":null,"note":null}"#),
    ]);
    let wanted = "_key,zip,\"Mass (g)\",note\n\"a\",\"12\",-3.5,\"'=1+1\"\n\"b\",\"\",,\n";
    assert_eq!(as_sheet(&records, ','), wanted);
    assert!(as_json_lines(&records).starts_with(r#"{"_key":"a","zip":"12","Mass (g)":-3.5,"#));
}

#[test]
fn text_that_spells_a_boolean_stays_text() {
    let records = table(&[("a", r#"{"t":"true","b":true}"#), ("b", r#"{"t":"false","b":false}"#)]);
    assert_eq!(reimported(&as_sheet(&records, ',')), records);
}

#[test]
fn json_lines_keep_the_spelling_of_a_row_and_csv_keeps_its_meaning() {
    let records = table(&[("a", r#"{ "n": 1, "t": "\u00e9" }"#), ("b", "{\n}\n"), ("c", "{ }")]);
    assert_eq!(reimported(&as_json_lines(&records)), records);
    assert_eq!(values(as_sheet(&records, ','), ""), "{'n':1,'t':'é'} {} {}");
}

#[test]
fn a_row_with_more_fields_than_a_sheet_has_columns_goes_whole() {
    let wide = Value::from_iter((0..form::MAX_COLUMNS).map(|n| (format!("c{n}"), n))).to_string();
    let records = table(&[("a", &wide), ("b", r#"{"c1":1}"#)]);
    let file = as_sheet(&records, ',');
    assert!(file.starts_with("_key,c1,_value\n"));
    assert_eq!(reimported(&file), records);
}

#[test]
fn an_export_that_another_program_has_saved_again_goes_by_column() {
    let wanted = "{'zip':'007','n':1.5,'f':'=1'} {'zip':'12','n':null,'f':'x'}";
    for saved in [
        "\u{feff}_key;zip;n;f\r\na;007;1,5;'=1\r\nb;12;;x\r\n",
        "\"_key\",\"zip\",\"n\",\"f\"\n\"a\",\"007\",\"1.5\",\"'=1\"\n\"b\",\"12\",\"\",\"x\"\n",
        "{\"zip\":\"007\",\"_key\":\"a\",\"n\":1.5,\"f\":\"=1\"}\n\
         {\"zip\":\"12\",\"n\":null,\"f\":\"x\",\"_key\":\"b\"}\n",
    ] {
        assert_eq!(values(saved, ""), wanted);
        assert_eq!(import(saved, "")[1].0, "b");
    }
    let filled_in = "_key,a,b,_fields\nk,1,2,\"[\"\"b\"\",\"\"gone\"\"]\"\n";
    assert_eq!(values(filled_in, ""), "{'b':2,'a':1}");
}

#[test]
fn under_another_key_the_old_one_stays_as_a_field() {
    let records = table(&[("-1", r#"{"id":"-1","name":"x"}"#)]);
    for file in [as_json_lines(&records), as_sheet(&records, ',')] {
        for same in ["--key id", "--key _key"] {
            assert_eq!(records_of(&plan(&file, same).unwrap()).unwrap(), records);
        }
        let moved = ("x".to_owned(), r#"{"_key":"-1","id":"-1","name":"x"}"#.to_owned());
        assert_eq!(import(&file, "--key name"), [moved]);
    }
}
