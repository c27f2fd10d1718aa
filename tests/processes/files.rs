//! `import`, `export` and `tables` against a daemon. How files are read is tested in the CLI itself.

use std::fs;

use crate::{
    cluster::{Cluster, Daemon},
    support::{column, items},
};

/// A table's records, without their versions.
fn contents(node: &Daemon, table: &str) -> Vec<serde_json::Value> {
    let mut records = node.json(&["range", "-t", table]);
    records.iter_mut().for_each(|record| drop(record["version"].take()));
    records
}

#[test]
fn files_go_in_and_come_out_again() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let path = |name: &str| cluster.folder.path().join(name).display().to_string();
    assert_eq!(node.kruh(&["tables", "-o", "csv"]).text(), "table,rows,bytes\n");

    let saved = b"Towns\r\n\r\nzip;name;km\r\n007;K\xf6ln;1,5\r\n12;=1+1;NA\r\n";
    let import = ["import", "-", "--key", "zip", "--encoding", "latin1"];
    node.kruh_with_input(&import[..4], saved).refused(2, "stdin, line 4: this is not UTF-8");
    node.kruh_with_input(&import, [&saved[..], b"13;x;1;y\r\n"].concat()).refused(2, "line 6");
    let tried = node.kruh_with_input(&[&import[..], &["--dry-run"]].concat(), saved);
    assert_eq!(tried.text(), "would import 2 rows\n");
    assert!(node.json(&["tables"]).is_empty());

    let imported = node.kruh_with_input(&import, saved);
    assert!(imported.stderr.contains("2 rows in windows-1252, separated by semicolons"));
    assert_eq!(imported.text(), "imported 2 rows\n");
    assert_eq!(
        node.kruh(&["export", "-o", "csv"]).text(),
        "_key,zip,name,km\n\"007\",\"007\",\"Köln\",1.5\n\"12\",\"12\",\"'=1+1\",\n"
    );

    node.kruh_with_input(&["put", "--key-base64", "/w=="], b"\xff\0").expect(0);
    node.kruh(&["put", "plain", "42"]).expect(0);
    node.kruh(&["put", "other", r#"{"tags":["a"],"zip":""}"#]).expect(0);
    for (table, file) in [("a", "out.jsonl"), ("b", "out.CSV"), ("c", "out.tsv")] {
        assert_eq!(column(&node.json(&["export", &path(file)]), "rows"), ["5"]);
        node.kruh(&["import", &path(file), "-t", table]).expect(0);
        assert_eq!(contents(node, table), contents(node, "default"), "{file}");
    }
    let marked = node.kruh(&["export", "-o", "csv", "--bom"]);
    assert!(marked.stderr.contains("column _value_base64 holds"));
    assert_eq!(marked.text(), format!("\u{feff}{}", fs::read_to_string(path("out.CSV")).unwrap()));

    let old = fs::read(path("out.jsonl")).unwrap();
    node.kruh(&["export", &path("out.jsonl"), "-t", "absent"]).refused(2, "no table \"absent\"");
    assert_eq!(fs::read(path("out.jsonl")).unwrap(), old);
    node.kruh(&["export", &path("no/folder.csv")]).refused(2, "cannot write");

    let tables = node.json(&["tables"]);
    assert_eq!(column(&tables, "table"), ["a", "b", "c", "default"]);
    assert_eq!(column(&tables, "rows"), ["5"; 4]);
    let (key_bytes, value_bytes) = (3 + 2 + 1 + 5 + 5, 37 + 36 + 2 + 2 + 23);
    assert!(tables.iter().all(|table| table["bytes"] == key_bytes + value_bytes), "{tables:?}");
}

#[test]
fn an_untidy_file_gives_right_answers_or_under_strict_writes_nothing() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let file = "part,kg,sold\n,[kg]\npin,9.5,TRUE\n# checked\nrod,12,false\nnut,-inf\nBy Ann\n";
    node.kruh_with_input(&["import", "-", "--strict"], file).refused(2, "line 2: \",[kg]\"");
    node.kruh_with_input(&["import", "-"], "<html>Sign in").refused(2, "stdin is a web page");
    assert!(node.json(&["tables"]).is_empty());

    let imported = node.kruh_with_input(&["import", "-", "-t", "parts"], file).expect(0);
    for line in [2, 4, 7] {
        assert!(imported.stderr.contains(&format!("line {line} is left out")), "{imported:?}");
    }
    let parts = |condition: &str| {
        let sql = format!("SELECT part FROM parts WHERE {condition} ORDER BY kg");
        column(&node.json(&["query", &sql]), "part")
    };
    assert_eq!(parts("NOT sold"), ["rod"]);
    assert_eq!(parts("kg < 10"), ["nut", "pin"]);
}

#[test]
fn an_import_that_stopped_half_way_is_finished_by_running_it_again() {
    let cluster = Cluster::start(1, &[]);
    let (node, file) = (&cluster.nodes[0], items(4500));
    node.kruh_with_input(&["import", "-", "-t", "whole"], &file).expect(0);
    let whole = node.kruh(&["export", "-t", "whole"]).text();
    assert_eq!(whole.lines().count(), 4500);

    // Batches are written side by side, so what an interrupted import leaves has gaps.
    let some: String = whole.split_inclusive('\n').step_by(3).collect();
    node.kruh_with_input(&["import", "-"], some).expect(0);
    node.kruh_with_input(&["import", "-"], &file).expect(0);
    assert!(node.kruh(&["export"]).text() == whole);
    assert!(node.export() == file);
}
