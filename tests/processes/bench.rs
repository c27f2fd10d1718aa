//! `kruh bench`.

use serde_json::Value;

use crate::{
    cluster::Cluster,
    support::{column, eventually},
};

#[test]
fn each_workload_reports_its_requests_and_leaves_nothing_behind() {
    let cluster = Cluster::start(3, &[]);
    let node = &cluster.nodes[0];
    node.kruh(&["put", "key00000001", "mine"]).expect(0);
    for (flags, operations) in [
        ("--workload a --distribution zipf", &["load", "get", "put"][..]),
        ("--workload read --stale --value-size 20KiB", &["load", "get"]),
        ("--workload scan", &["load", "put", "scan"]),
        ("--workload modify --distribution zipf", &["load", "get", "modify", "conflict"]),
    ] {
        // Each client sends at least one request, so even the rare kind comes up.
        let command = format!("bench --keys 150 --duration 200ms --concurrency 500 {flags}");
        let rows = node.json(&command.split(' ').collect::<Vec<_>>());
        assert_eq!(column(&rows, "operation"), operations);
        assert_eq!(rows[0]["count"], 150);
        let figure = |row: &Value, name| row[name].as_f64().unwrap();
        for row in &rows {
            assert!(figure(row, "per_second") > 0.0 && figure(row, "failed") == 0.0, "{row}");
            assert!(figure(row, "p50_ms") <= figure(row, "max_ms"), "{row}");
        }
    }
    assert_eq!(column(&node.json(&["tables"]), "table"), ["default"]);
    assert_eq!(node.export(), "mine\n");

    node.kruh(&["bench", "-t", "mine"]).refused(2, "a table of its own");
    node.kruh(&["bench", "--value-size", "15"]).refused(2, "16 bytes");
    node.kruh(&["bench", "--value-size", "4MiB", "--concurrency", "999"]).refused(2, "1 GiB");
}

#[test]
fn a_value_that_it_did_not_write_ends_it_and_keeps_the_evidence() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let table = std::thread::scope(|scope| {
        let bench =
            scope.spawn(|| node.kruh(&["bench", "--workload=read", "--keys=5", "--duration=1h"]));
        let table = eventually("the table is loaded", || {
            let loaded = node.json(&["tables"]).pop().filter(|table| table["rows"] == 5)?;
            loaded["table"].as_str().map(str::to_owned)
        });
        node.kruh(&["put", "key00000003", "tampered", "-t", &table]).expect(0);
        let ran = bench.join().unwrap().expect(7);
        assert!(ran.stderr.contains("key00000003 has a value that was never written"), "{ran:?}");
        table
    });
    assert_eq!(node.kruh(&["get", "key00000003", "-t", &table]).text(), "tampered");
}
