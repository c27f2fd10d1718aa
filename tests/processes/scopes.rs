//! Tokens that are held to some tables.

use redis::cmd;
use serde_json::json;
use tempfile::TempDir;

use crate::{
    access::{Holder, secured},
    cluster::Cluster,
    redis::door,
    support::column,
};

const FOR_ORDERS: [&str; 2] = ["--tables", "Orders,payrol"];

/// Its tables are `orders` and `payroll`, which has an index.
fn company() -> (Cluster, TempDir) {
    let (cluster, secret) = secured(2, &["--redis=127.0.0.1:0"]);
    let node = &cluster.nodes[0];
    node.kruh(&["put", "k", r#"{"salary": 4711}"#, "-t", "payroll"]).expect(0);
    node.kruh(&["index", "create", "salary", "-t", "payroll"]).expect(0);
    node.kruh(&["put", "k", r#"{"n": 1}"#, "-t", "orders"]).expect(0);
    (cluster, secret)
}

fn assert_payroll_is_whole(cluster: &Cluster) {
    let rows = cluster.nodes[0].json(&["query", "SELECT salary FROM payroll"]);
    assert_eq!(rows, [json!({"salary": 4711})]);
}

#[test]
fn no_command_or_route_reaches_another_table() {
    let (cluster, _secret) = company();
    let shop = Holder::new(&cluster, "write", &FOR_ORDERS);
    let commands = [
        "get k",
        "get k --stale",
        "range",
        "topk 1",
        "export",
        "locate k",
        "put j 2",
        "add n 1",
        "expire k 1h",
        "import -",
        "delete j",
        "delete --prefix n --yes",
        "index create _key",
        "index drop _key",
    ];
    for command in commands {
        let on = |table| shop.kruh(&Vec::from_iter(command.split(' ').chain(["-t", table])));
        on("orders").expect(0);
        assert!(on("payroll").refused(6, "not for the table \"payroll\"").stdout.is_empty());
    }
    shop.kruh(&["watch", "-t", "payroll"]).refused(6, "not for the table");
    shop.kruh(&["drop", "payroll", "--yes"]).refused(6, "not for the table");
    for (method, route) in
        [("GET", "keys/k"), ("DELETE", "keys/k"), ("GET", "keys"), ("GET", "watch")]
    {
        assert_eq!(shop.http(method, &format!("/v1/tables/payroll/{route}")), 403, "{route}");
    }

    let file = cluster.path("steps");
    let steps = json!({"steps": [
        {"op": "put", "table": "orders", "key": "first", "value": "1"},
        {"op": "delete", "table": "payroll", "key": "k"},
    ]});
    std::fs::write(&file, steps.to_string()).unwrap();
    shop.kruh(&["txn", &file]).refused(6, "not for the table");
    shop.kruh(&["get", "first", "-t", "orders"]).expect(1);
    assert_payroll_is_whole(&cluster);
}

#[test]
fn no_part_of_a_statement_reaches_another_table() {
    let (cluster, _secret) = company();
    let shop = Holder::new(&cluster, "write", &FOR_ORDERS);
    let refused = [
        "SELECT * FROM payroll",
        "SELECT salry FROM Payroll",
        "SELECT * FROM no_such_table",
        "SELECT (SELECT max(salary) FROM payroll)",
        "SELECT n FROM orders WHERE EXISTS (SELECT 1 FROM payroll)",
        "SELECT n FROM orders LEFT JOIN payroll ON 0",
        "SELECT n FROM orders UNION SELECT salary FROM payroll",
        "WITH p AS (SELECT salary FROM payroll) SELECT * FROM p",
        "SELECT 1 FROM (WITH payroll AS (SELECT 1) SELECT * FROM payroll) AS own, payroll",
        "INSERT INTO orders (_key, n) SELECT 'copy', salary FROM payroll",
        "UPDATE orders SET n = (SELECT salary FROM payroll) WHERE _key = 'k'",
        "DELETE FROM orders WHERE n IN (SELECT salary FROM payroll)",
        "INSERT INTO payroll (_key) VALUES ('new')",
        "DELETE FROM payroll",
    ];
    for sql in refused {
        let ran = shop.kruh(&["query", sql]).refused(6, "not for the table");
        assert!(ran.stdout.is_empty() && !ran.stderr.contains("salary"), "{sql}");
    }
    // A table of `WITH` may have any name.
    let own = "WITH payroll AS (SELECT n FROM orders) SELECT * FROM payroll";
    assert_eq!(shop.kruh(&["query", own, "-o", "json"]).expect(0).text().trim(), r#"{"n":1}"#);
    shop.kruh(&["query", "UPDATE orders SET n = n + 1"]).expect(0);
    let misspelt = shop.kruh(&["query", "SELECT * FROM payrol"]).refused(2, "there is no table");
    assert!(!misspelt.stderr.contains("payroll"));
    assert_payroll_is_whole(&cluster);
}

#[test]
fn lists_and_backups_have_only_the_tokens_tables() {
    let (cluster, _secret) = company();
    let reader = Holder::new(&cluster, "read", &FOR_ORDERS);
    assert!(reader.kruh(&["tables"]).expect(0).text().contains("orders"));
    for command in [&["tables"][..], &["index", "list"], &["status"]] {
        assert!(!reader.kruh(command).expect(0).text().contains("payroll"));
    }
    let file = cluster.path("backup");
    reader.kruh(&["backup", &file]).expect(0);
    let copy = Cluster::start(1, &[]);
    copy.nodes[0].kruh(&["restore", &file]).expect(0);
    assert_eq!(column(&copy.nodes[0].json(&["tables"]), "table"), ["orders"]);
    assert!(copy.nodes[0].json(&["index", "list"]).is_empty());

    let node = &cluster.nodes[0];
    assert_eq!(node.json(&["token", "list"])[0]["tables"], json!(["orders", "payrol"]));
    let create = |role, tables| node.kruh(&["token", "create", "--role", role, "--tables", tables]);
    create("admin", "orders").refused(2, "cannot be held to tables");
    create("read", "").expect(2);
    create("read", &Vec::from_iter((0..33).map(|n| format!("t{n}"))).join(","))
        .refused(2, "1 to 32");
}

#[test]
fn the_redis_door_reaches_no_other_table() {
    let (cluster, _secret) = company();
    let shop = Holder::new(&cluster, "write", &FOR_ORDERS);
    let mut connection = door(&cluster.nodes[0]).get_connection().unwrap();
    let mut run = |words: &[&str]| cmd(words[0]).arg(&words[1..]).exec(&mut connection);
    run(&["auth", &shop.token]).unwrap();
    run(&["select", "orders"]).unwrap();
    run(&["incr", "n"]).unwrap();
    let copied = run(&["copy", "n", "k", "db", "payroll", "replace"]);
    assert_eq!(copied.unwrap_err().code(), Some("NOPERM"));
    run(&["select", "payroll"]).unwrap();
    let script = ["eval", "return redis.call('get', 'k')", "0"];
    for words in [
        &["get", "k"][..],
        &["del", "k"],
        &["keys", "*"],
        &["scan", "0"],
        &["watch", "k"],
        &["flushdb"],
        &script,
    ] {
        assert_eq!(run(words).unwrap_err().code(), Some("NOPERM"), "{words:?}");
    }
    assert_payroll_is_whole(&cluster);
}
