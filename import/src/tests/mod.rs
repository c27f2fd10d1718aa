//! Imports without a cluster: from the bytes of a file to the records that would be written.

mod json;
mod layouts;
mod packed;
mod refusals;
mod round_trip;
mod types;
mod untidy;

use clap::Parser;
use encoding_rs::UTF_8;

use super::{Import, Plan, Source};

type Records = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    import: Import,
}

fn plan(file: impl AsRef<[u8]>, flags: &str) -> Result<Plan, String> {
    let args = ["import", "file"].into_iter().chain(flags.split_whitespace());
    let import = Command::try_parse_from(args).map_err(|error| error.to_string())?.import;
    Source::copy("file", file.as_ref(), import.encoding.unwrap_or(UTF_8))
        .and_then(|source| Plan::check(source, &import))
        .map_err(|error| error.to_string())
}

fn records_of(plan: &Plan) -> Result<Records, String> {
    let mut records = Vec::new();
    let keep = |key, value| {
        records.push((key, value));
        Ok(())
    };
    plan.for_each_record(keep).map_err(|error| error.to_string())?;
    Ok(records)
}

#[track_caller]
fn import(file: impl AsRef<[u8]>, flags: &str) -> Vec<(String, String)> {
    let file = file.as_ref();
    let records = plan(file, flags).and_then(|plan| records_of(&plan));
    let records = records.unwrap_or_else(|error| panic!("{}: {error}", file.escape_ascii()));
    let text = |bytes| String::from_utf8(bytes).unwrap();
    records.into_iter().map(|(key, value)| (text(key), text(value))).collect()
}

/// The values, joined by spaces, with `'` for each quote.
#[track_caller]
fn values(file: impl AsRef<[u8]>, flags: &str) -> String {
    let values: Vec<_> = import(file, flags).into_iter().map(|(_, value)| value).collect();
    values.join(" ").replace('"', "'")
}

#[track_caller]
fn assert_says(file: &str, flags: &str, wanted: &str) {
    let summary = plan(file, flags).unwrap().summary().join("\n");
    assert!(summary.contains(wanted), "{file:?} gives no {wanted:?} in:\n{summary}");
}

/// The lines that the summary names as left out.
#[track_caller]
fn lines_left_out(file: &str, flags: &str) -> Vec<u64> {
    let line = |remark: &String| {
        let (line, _) = remark.strip_prefix("  line ")?.split_once(" is left out as ")?;
        line.parse().ok()
    };
    plan(file, flags).unwrap().summary().iter().filter_map(line).collect()
}

#[test]
fn keys_come_from_cells_or_keep_the_order_of_the_file() {
    let keys = |file: &str, flags| Vec::from_iter(import(file, flags).into_iter().map(|row| row.0));
    assert_eq!(keys("a,b\n50%/x,07\n", "--key A"), ["50%/x"]);
    assert_eq!(keys("a,b\n50%/x,07\n", "--key a,b"), ["50%25%2Fx/07"]);
    assert_eq!(keys("\"a,b\",a,b\n1.0,2,3\n", "--key a,b"), ["1.0"]);
    assert_eq!(keys("{\"a\":\"x\\ty\",\"b\":1.0}\n", "--key a,b"), ["x\ty/1.0"]);

    let file = "n\n".to_owned() + &String::from_iter((0..12).map(|n| format!("{}\n", n / 2)));
    let own = keys(&file, "");
    let other = keys(&file.replace('4', "8"), "");
    assert!(own.is_sorted_by(|left, right| left < right) && own.len() == 12);
    assert_eq!(keys(&file, ""), own);
    assert!(own.iter().all(|key| !other.contains(key)));
}

#[test]
fn the_summary_tells_what_was_understood() {
    let file = "Rivers\n\nid;km;km;\n01;370,5;NA;\n02;430;7;\n";
    let wanted = [
        "file: 2 rows in UTF-8, separated by semicolons",
        "  header: line 3, below 2 skipped lines (--skip)",
        "  numbers: km, km_3",
        "  text: id",
        "  column \"id\" is text because of 2 cells such as \"01\" on line 4",
        "  column \"km\" is read with a decimal comma",
        "  column \"km_3\" repeats the name \"km\" in the file",
        "  column \"km_3\" has null for 1 cell such as \"NA\" on line 4",
        "  column \"column_4\" has neither a name nor a value, and is left out",
        "  line 1 is left out as a title: \"Rivers\"",
        "  keys: from id",
    ];
    assert_eq!(plan(file, "--key id").unwrap().summary(), wanted);

    let row = |cell: fn(usize) -> String| Vec::from_iter((0..500).map(cell)).join(",") + "\n";
    let wide = row(|n| format!("c{n}")) + &row(|n| format!("0{n}"));
    assert!(plan(wide, "").unwrap().summary().concat().len() < 3000);
}
