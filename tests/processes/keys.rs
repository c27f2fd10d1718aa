//! `put`, `get`, `expire` and `delete`, and what the CLI says when they cannot be done.

use kruh_client::Version;
use serde_json::json;

use crate::{
    cluster::Cluster,
    support::{binary, eventually, run},
};

#[test]
fn values_come_back_byte_for_byte_from_any_node() {
    let cluster = Cluster::start(3, &[]);
    let [a, b, c] = &cluster.nodes[..] else { unreachable!() };
    let largest: Vec<u8> = (0..4 << 20).map(|n: u32| (n * 31 % 251) as u8).collect();
    for (key, value) in [("line", &b"text\n"[..]), ("a/b ?ž", b"\0\xff\x1b"), ("largest", &largest)]
    {
        a.kruh_with_input(&["put", key], value).expect(0);
        assert!(b.kruh(&["get", key]).expect(0).stdout == value, "{key}");
    }
    b.kruh(&["put", "-5", "-0.5"]).expect(0);
    assert_eq!(c.kruh(&["get", "-5"]).text(), "-0.5");

    let version = a.kruh_with_input(&["--key-base64", "put", "/wA="], b"\xfe").text();
    let record = json!({"key_base64": "/wA=", "value_base64": "/g==", "version": version.trim()});
    assert_eq!(c.json(&["get", "/wA=", "--key-base64"]), [record]);

    assert_eq!(b.json(&["delete", "line"]), [json!({"key": "line"})]);
    b.kruh(&["delete", "line"]).expect(0);
    assert_eq!(c.kruh(&["get", "line"]).refused(1, "no such key: line").stdout, b"");
}

#[test]
fn versions_grow_and_conditions_hold() {
    let cluster = Cluster::start(3, &[]);
    let [a, b, c] = &cluster.nodes[..] else { unreachable!() };
    let first = a.kruh(&["put", "k", "one", "--if-absent"]).text();
    b.kruh(&["put", "k", "other", "--if-absent"]).refused(3, first.trim());
    let second = b.kruh(&["put", "k", "two", "--if-version", first.trim()]).text();
    c.kruh(&["put", "k", "late", "--if-version", first.trim()]).refused(3, second.trim());
    c.kruh(&["delete", "k", "--if-version", first.trim()]).expect(3);
    assert_eq!(c.kruh(&["get", "k"]).text(), "two");

    a.kruh(&["delete", "k", "--if-version", second.trim()]).expect(0);
    a.kruh(&["put", "k", "late", "--if-version", second.trim()]).refused(3, "absent");
    let third = a.kruh(&["put", "k", "three", "--if-absent"]).text();
    assert!(
        [first, second, third]
            .map(|text| text.trim().parse::<Version>().unwrap())
            .is_sorted_by(|a, b| a < b)
    );
}

#[test]
fn expire_changes_the_expiry_and_keeps_the_value() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let first = node.kruh(&["put", "k", "precious"]).text();
    let second = node.kruh(&["expire", "k", "1h", "--if-version", first.trim()]).text();
    let record = node.json(&["get", "k"]).remove(0);
    assert_eq!((&record["value"], &record["version"]), (&json!("precious"), &json!(second.trim())));
    assert!(record["expires"].is_string());

    node.kruh(&["expire", "k", "never", "--if-version", first.trim()]).refused(3, second.trim());
    node.kruh(&["expire", "k", "0"]).refused(2, "at least 1ms");
    node.kruh(&["expire", "k", "soon"]).refused(2, "`never` clears the expiry");
    node.kruh(&["expire", "k"]).expect(2);
    assert_eq!(node.json(&["get", "k"]), [record]);

    let cleared = node.json(&["expire", "k", "Never"]).remove(0);
    let record = json!({"key": "k", "value": "precious", "version": cleared["version"]});
    assert_eq!(node.json(&["get", "k"]), [record]);

    node.kruh(&["expire", "k", "1ms"]).expect(0);
    eventually("the key expires", || (node.kruh(&["get", "k"]).code == Some(1)).then_some(()));
    node.kruh(&["expire", "k", "1h"]).refused(1, "no such key: k");
}

#[test]
fn a_slip_changes_nothing() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.kruh(&["put", "k", "precious"]).expect(0);
    let before = node.json(&["get", "k"]);
    node.kruh(&["put", "k"]).refused(2, "put KEY ''");
    node.kruh(&["put", "k", "--ttl", "60s"]).refused(2, "kruh expire");
    node.kruh_with_input(&["put", "k", "-"], "new").refused(2, "reads stdin without a `-`");
    node.kruh(&["drop", "--yes"]).refused(2, "needs the table's name");
    node.kruh(&["delete", "k", "--yes"]).refused(2, "--yes does not apply to `delete KEY`");
    assert_eq!(node.json(&["get", "k"]), before);

    for value in ["", "-"] {
        node.kruh(&["put", "k", "--", value]).expect(0);
        assert_eq!(node.kruh(&["get", "k"]).text(), value);
    }
}

#[test]
fn an_empty_variable_is_unset_and_no_variable_counts_as_typed() {
    let variables = ["KRUH_NODE", "KRUH_SECRET_FILE", "KRUH_TOKEN_FILE"];
    let kruh = |args: &[&str], value: &str| {
        run(binary("kruh").args(args).envs(variables.map(|name| (name, value))), b"a\nx\n")
    };
    // A dry run reads the three settings, but calls no node.
    assert_eq!(kruh(&["import", "-", "--dry-run"], "").text(), "would import 1 row\n");
    kruh(&["import", "-", "--dry-run"], "nothing").expect(2);
    assert_eq!(kruh(&["secret", "create", "-"], "nothing").text().trim().len(), 64);
    kruh(&["secret", "create", "--timeout", "1"], "").refused(2, "--timeout does not apply");
}

#[test]
fn one_node_serves_and_bad_input_gets_a_plain_message() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    node.kruh(&["put", "k", "v", "-t", "Mixed"]).expect(0);
    assert_eq!(node.kruh(&["-t", "mIXED", "get", "k"]).text(), "v");
    node.kruh(&["get", "k"]).expect(1);

    node.kruh(&["put", "k", "two", "words"]).refused(2, "put quotes around");
    node.kruh(&["put", &"k".repeat(1025), "v"]).refused(2, "1 to 1024 bytes");
    node.kruh(&["put", "", "v"]).refused(2, "1 to 1024 bytes");
    node.kruh_with_input(&["put", "k"], vec![0; (4 << 20) + 1]).refused(2, "at most 4 MiB");
    node.kruh(&["get", "k", "-t", "no spaces"]).refused(2, "a table's name");
    node.kruh(&["put", "k", "v", "--if-version", "7"]).refused(2, "three numbers");
    node.kruh(&["leave"]).refused(2, "no other node");
    node.kruh(&["wait", "--nodes", "2", "--timeout", "1s"]).expect(4);
    run(binary("kruh").args(["--node", "nowhere", "get", "k"]), b"").refused(2, "HOST:PORT");

    node.kill();
    let refusal = node.kruh(&["get", "k"]).expect(4);
    assert_eq!(
        refusal.stderr,
        format!("kruh: cannot reach {}: connection refused\n", node.address)
    );
}
