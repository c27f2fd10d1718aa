//! Parameters, nested JSON, CSV and changes, through the CLI, HTTP and the client crate.

use kruh_client::{Client, ErrorKind, Parameter, Select, Value};
use serde_json::json;

use crate::{cluster::Cluster, support::json_lines};

const LOGS: &str = r#"{"req": {"id": "a", "ms": 12}, "tags": ["x", "y"], "ok": true, "note": "=1+1"}
{"req": {"id": "b", "ms": 90}, "tags": [], "ok": false, "note": "a,\"b\""}
"#;
const INJECTION: &str = "'); DELETE FROM logs; --";

fn cluster() -> Cluster {
    let cluster = Cluster::start(2, &[]);
    cluster.nodes[0]
        .kruh_with_input(&["import", "-", "--key", "req.id", "-t", "logs"], LOGS)
        .expect(0);
    cluster
}

#[test]
fn nested_fields_are_columns_and_come_out_as_they_went_in() {
    let cluster = cluster();
    let node = &cluster.nodes[1];
    assert_eq!(node.json(&["query", "SELECT * FROM logs"]), json_lines(LOGS.as_bytes()));
    let each =
        "SELECT l._key, l.req.ms, t.value FROM logs l, json_each(l.tags) t WHERE req ->> 'ms' < 50";
    assert_eq!(
        node.kruh(&["query", each, "-o", "csv"]).text(),
        "_key,req.ms,value\na,12,x\na,12,y\n"
    );
    node.kruh(&["index", "create", "req.ms", "-t", "logs"]).expect(0);
    assert_eq!(node.json(&["topk", "1", "--by", "req.ms", "-t", "logs"])[0]["key"], "b");
    assert_eq!(node.json(&["range", "--where", "req.ms = 12", "-t", "logs"])[0]["key"], "a");
    node.kruh(&["query", "SELECT 1\nFROM logs WHERE req.mss > 1"])
        .refused(2, "did you mean \"req.ms\"? (line 2, column 17)");
    let unknown = node.kruh(&["query", "SELECT count(user.name) AS n FROM logs", "-o", "csv"]);
    assert!(unknown.stderr.contains("counts as NULL"), "{}", unknown.stderr);
    assert_eq!(unknown.text(), "n\n0\n");
}

#[test]
fn a_parameter_is_a_value_and_never_sql() {
    let cluster = cluster();
    let node = &cluster.nodes[0];
    let given = [
        "--param",
        "a=b",
        "--param",
        "-2",
        "--param",
        "on=true",
        "--param",
        &format!("text={INJECTION}"),
    ];
    let rows = node
        .json(&[&["query", "SELECT ? AS a, ? AS b, :on AS c, :text AS d"], &given[..]].concat());
    assert_eq!(rows, [json!({"a": "a=b", "b": -2, "c": true, "d": INJECTION})]);
    node.kruh(&["query", "SELECT ?, ?", "--param", "1"]).refused(2, "`?2` has no value");

    let body = json!({"sql": "UPDATE logs SET note = :note WHERE _key = :key RETURNING note", "parameters": {"key": "a", "note": INJECTION}});
    let reply = node.http(
        "POST",
        "/v1/query",
        &[("Content-Type", "application/json")],
        body.to_string().as_bytes(),
    );
    assert_eq!(json_lines(&reply.body), [json!({"note": INJECTION})]);
}

#[test]
fn csv_has_a_header_and_no_formula_and_a_url_changes_no_row() {
    let cluster = cluster();
    let node = &cluster.nodes[0];
    let csv = |sql: &str| {
        String::from_utf8(
            node.http("POST", "/v1/query", &[("Accept", "text/csv")], sql.as_bytes()).body,
        )
        .unwrap()
    };
    assert_eq!(
        csv("SELECT ok, note, NULL AS n FROM logs"),
        "ok,note,n\ntrue,'=1+1,\nfalse,\"a,\"\"b\"\"\",\n"
    );
    assert_eq!(csv("SELECT ok FROM logs WHERE 0"), "ok\n");
    assert_eq!(node.http("GET", "/v1/query?sql=DELETE+FROM+logs", &[], b"").status, 400);
    let url = "/v1/query?format=csv&sql=SELECT+count(*)+AS+n+FROM+logs+WHERE+req.ms+%3E+%3F&parameters=%5B5%5D";
    assert_eq!(node.http("GET", url, &[], b"").body, b"n\n2\n");
}

#[tokio::test]
async fn the_client_changes_rows() {
    let cluster = cluster();
    let client = Client::builder().node(&cluster.nodes[1].address).build().unwrap();
    let insert =
        Select::new("INSERT INTO logs (_key, ok, tags, note) VALUES (?, ?, ?, :note) RETURNING *")
            .parameter(7)
            .parameter(true)
            .parameter(Parameter::json("[1]").unwrap())
            .named_parameter("note", None::<&str>);
    let row = client.query(insert.clone()).next().await.unwrap().unwrap();
    assert_eq!(row.to_json(), r#"{"ok":true,"tags":[1],"note":null}"#);
    assert_eq!(row.values(), [Value::Integer(1), Value::Text("[1]".into()), Value::Null]);
    assert_eq!(client.query(insert).next().await.unwrap_err().kind(), ErrorKind::ConditionFailed);
    assert_eq!(
        cluster.nodes[0].json(&["query", "DELETE FROM logs WHERE ok"]),
        [json!({"rows": 2})]
    );
}
