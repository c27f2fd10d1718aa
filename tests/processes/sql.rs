//! SQL through the CLI, HTTP and the client crate.

use kruh_client::{Client, ErrorKind, Join, Select, Value};
use serde_json::json;

use crate::{
    cluster::Cluster,
    support::{TIMEOUT, json_lines},
};

const PATIENTS: &str = r#"{"id": 1, "name": "=Ada", "disease": "diabetes", "height": 160, "weight": 170, "ward": "A"}
{"id": 2, "name": "B\u001b[2Jo", "disease": "diabetes", "height": 150, "weight": 190.5, "ward": null}
{"id": 3, "name": "Cy", "disease": "flu", "height": 165, "weight": 200, "ward": "A"}
"#;

/// Three patients, and 100 numbers.
fn cluster() -> Cluster {
    let cluster = Cluster::start(2, &[]);
    let numbers: String = (0..100).map(|n| format!("{}\n", json!({"id": n}))).collect();
    for (table, rows) in [("patient", PATIENTS), ("numbers", &numbers)] {
        cluster.nodes[0]
            .kruh_with_input(&["import", "-", "--key", "id", "-t", table], rows)
            .expect(0);
    }
    cluster
}

#[test]
fn the_command_prints_columns_in_the_order_selected_and_text_as_text() {
    let cluster = cluster();
    let node = &cluster.nodes[1];
    let best = "SELECT * FROM Patient P WHERE P.disease = 'diabetes' AND P.height < 170 \
                AND P.weight > 160 ORDER BY 0.7 * weight - 0.3 * height DESC STOP AFTER 10";
    let patients = json_lines(PATIENTS.as_bytes());
    assert_eq!(node.json(&["query", best]), [patients[1].clone(), patients[0].clone()]);

    let sql = "SELECT weight, name, ward, ward FROM patient WHERE id < 3";
    let printed = |format| node.kruh_with_input(&["query", "-", "-o", format], sql).text();
    assert_eq!(
        printed("json").lines().next(),
        Some(r#"{"weight":170,"name":"=Ada","ward":"A","ward_4":"A"}"#)
    );
    assert_eq!(printed("csv"), "weight,name,ward,ward_4\n170,'=Ada,A,A\n190.5,B\x1b[2Jo,,\n");
    assert_eq!(
        printed("table"),
        "weight  name         ward  ward_4\n170     =Ada         A     A\n\
         190.5   B\\u{1b}[2Jo  NULL  NULL\n"
    );
    assert_eq!(node.kruh(&["query", "SELECT id FROM patient WHERE 0", "-o", "csv"]).text(), "id\n");

    let join = "SELECT count(*) FROM numbers n JOIN patient p ON n.id % 10 = p.id";
    let ran = node.kruh(&["query", join, "--join", "rehash", "--explain"]).expect(0);
    assert_eq!(
        json_lines(ran.stderr.as_bytes())[0]["steps"],
        json!([
            "scan numbers as n: 100 rows",
            "scan patient as p: 3 rows",
            "rehash join p on n.id % 10 = p.id: 30 rows",
            "aggregate: 1 row",
            "answer: 1 row"
        ])
    );
    let warnings = |sql| node.kruh(&["query", sql, "-o", "json"]).expect(0).stderr;
    assert_eq!(warnings(best), "");
    for (mismatch, warning) in [
        (
            "SELECT 1 FROM patient WHERE id > 0 AND Height = '160'",
            "Height is a number and '160' is",
        ),
        ("SELECT 1 FROM patient WHERE ward IN (1, 2)", "1 is a number and ward is text"),
        ("SELECT 1 FROM patient WHERE substr(ward, 1, 1) = 1", "1 is a number and substr("),
        ("SELECT 1 FROM patient WHERE ward > 2024 - 1 - 1", "is a number and ward is text"),
        ("SELECT 1 FROM patient WHERE id BETWEEN 1 AND '5'", "id is a number and '5' is"),
        ("SELECT 1 FROM patient WHERE id IS '1'", "id is a number and '1' is"),
        ("SELECT 1 FROM patient WHERE CASE id WHEN '1' THEN 1 END", "id is a number and '1' is"),
        ("SELECT 1 FROM patient p JOIN numbers n ON p.id = n._key", "p.id is a number and n."),
    ] {
        assert!(warnings(mismatch).contains(warning), "{mismatch}: {}", warnings(mismatch));
    }
    assert!(
        warnings("SELECT 1 FROM numbers JOIN patient USING (ward)")
            .contains("\"ward\" in `numbers`")
    );
    node.kruh(&["query", "SELECT wieght FROM patient"]).refused(2, "did you mean \"weight\"?");
    let spilt = "SELECT count(*) AS n FROM (SELECT DISTINCT a.id, b.id FROM numbers a, numbers b)";
    assert_eq!(node.json(&["query", spilt, "--memory", "1KiB"]), [json!({"n": 10_000})]);
    let endless = "SELECT count(*) FROM numbers a, numbers b, numbers c, numbers d, numbers e";
    node.kruh(&["query", endless, "--deadline", "200ms"]).refused(4, "deadline of 200ms");
    node.kruh_with_input(&["query", "-"], " ".repeat(65_537)).refused(2, "64 KiB");
}

#[test]
fn big_and_infinite_numbers_keep_their_digits_in_every_format() {
    const BIG: &str = "340282366920938463463374607431768211455";
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let row = format!(r#"{{"id": 18446744073709551615, "big": {BIG}, "x": -Infinity, "y": NaN}}"#);
    node.kruh(&["put", "k", &row, "-t", "t"]).expect(0);
    let sql = "SELECT * FROM t";
    let printed = |format| node.kruh(&["query", sql, "-o", format]).text();
    let json = format!("{{\"id\":18446744073709551615,\"big\":{BIG},\"x\":-9e999,\"y\":null}}\n");
    assert_eq!(printed("json"), json);
    assert_eq!(node.http("POST", "/v1/query", &[], sql.as_bytes()).body, json.as_bytes());
    assert_eq!(printed("csv"), format!("id,big,x,y\n18446744073709551615,{BIG},-9e999,\n"));
    assert!(printed("table").ends_with(&format!("18446744073709551615  {BIG}  -9e999  NULL\n")));

    let score = "-340282366920938463463374607431768211454";
    for (format, wanted) in [
        ("json", format!("\"score\":{score}}}")),
        ("csv", format!(",{score}\n")),
        ("table", format!("k    {score}  ")),
    ] {
        let top = node.kruh(&["topk", "1", "-t", "t", "--by", "1 - big", "-o", format]).text();
        assert!(top.contains(&wanted), "{top}");
    }
    for flag in ["--where", "--by"] {
        node.kruh(&["range", "-t", "t", flag, "id > 2024-01-01"]).refused(2, "write '2024-01-01'");
    }
}

#[test]
fn http_streams_rows_and_refuses_with_the_cause() {
    let cluster = cluster();
    let post = |parameters: &str, sql: &[u8]| {
        let reply =
            cluster.nodes[1].http("POST", &format!("/v1/query?timeout=90{parameters}"), &[], sql);
        (reply.status, json_lines(&reply.body))
    };
    let (status, lines) =
        post("&explain", b"SELECT a.id, b.id FROM numbers a, numbers b ORDER BY 1, 2");
    assert_eq!((status, lines.len(), &lines[9999]), (200, 10_001, &json!({"id": 99, "id_2": 99})));
    assert_eq!(lines[10_000]["explain"]["rows_read"], 200);
    assert_eq!(post("", b"SELECT id FROM numbers WHERE id < 0"), (200, Vec::new()));

    for (parameters, sql, cause) in [
        ("", &b"SELECT 1 FROM patients"[..], "did you mean `patient`?"),
        ("", b"SELECT '\xff'", "UTF-8"),
        ("", &[b' '; 5 << 20], "64 KiB"),
        ("&join=sideways", b"SELECT 1", "auto, broadcast or rehash"),
    ] {
        let (status, lines) = post(parameters, sql);
        assert_eq!((status, &lines[0]["error"]["code"]), (400, &json!("invalid")));
        assert!(lines[0]["error"]["message"].as_str().unwrap().contains(cause), "{lines:?}");
    }
}

#[tokio::test]
async fn the_client_gives_typed_rows() {
    let cluster = cluster();
    let client =
        Client::builder().node(&cluster.nodes[1].address).timeout(TIMEOUT).build().unwrap();
    let sql =
        "SELECT ward, count(*) AS n, avg(height) FROM patient JOIN numbers USING (id) GROUP BY 1";
    let mut selection = client.query(Select::new(sql).join(Join::Broadcast));
    assert_eq!(selection.columns().await.unwrap(), ["ward", "n", "avg(height)"]);
    let rows = selection.collect().await.unwrap();
    assert_eq!(rows[1].values(), [Value::Text("A".into()), Value::Integer(2), Value::Real(162.5)]);
    assert_eq!((rows[0].get("WARD"), rows[0].get("other")), (Some(&Value::Null), None));
    assert_eq!(selection.explain().plan, "scan, scan, broadcast, aggregate");

    let big = client.query("SELECT 18446744073709551615").collect().await.unwrap();
    assert_eq!(big[0].values(), [Value::BigInteger(u64::MAX.to_string())]);

    let error = client.query("SELECT").next().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
}
