//! `import`, `range` and `topk`, in each output format.

use serde_json::Value;

use crate::{
    cluster::{Cluster, Daemon},
    support::{binaries, column, items, json_lines, root, run},
};

#[test]
fn range_and_topk_on_plain_keys() {
    let cluster = Cluster::start(4, &[]);
    for (name, points) in [
        ("ana", "30"),
        ("ben", "-5"),
        ("col", "9.5"),
        ("dee", "100"),
        ("eli", "30"),
        ("fay", "none"),
    ] {
        cluster.nodes[0].kruh(&["put", &format!("u/{name}"), points]).expect(0);
    }
    cluster.nodes[0].kruh(&["put", "zone", "=1+1\u{1b}[2J"]).expect(0);
    let node = &cluster.nodes[3];
    let keys = |args: &[&str]| column(&node.json(args), "key").join(" ").replace("u/", "");

    assert_eq!(keys(&["range", "u/ben", "u/dee"]), "ben col dee");
    assert_eq!(keys(&["range", "", "u/ben"]), "ana ben");
    assert_eq!(keys(&["range", "--prefix", "u/", "--reverse", "--limit", "2"]), "fay eli");
    assert_eq!(keys(&["range", "--after", "u/eli"]), "fay zone");
    assert_eq!(keys(&["range", "-5", "30", "--by", "_value"]), "ben col ana eli");
    assert_eq!(keys(&["range", "--where", "_value = 30"]), "ana eli");
    assert_eq!(keys(&["topk", "3"]), "dee ana eli");
    assert_eq!(keys(&["topk", "99", "--asc"]), "ben col ana eli dee");
    assert_eq!(keys(&["range", "-t", "absent"]), "");
    node.kruh(&["range", "b", "a"]).refused(2, "starts after its end");
    node.kruh(&["topk", "1", "-t", "absent"]).refused(2, "no table \"absent\"");
    node.kruh(&["topk", "100001"]).expect(2);

    let versions = column(&node.json(&["range", "u/dee"]), "version");
    let (dee, zone) = (&versions[0], &versions[3]);
    assert_eq!(
        node.kruh(&["topk", "1", "-o", "csv"]).text(),
        format!("key,value,version,score\nu/dee,100,{dee},100\n")
    );
    assert_eq!(
        node.kruh(&["range", "z", "-o", "csv"]).text(),
        format!("key,value,version\nzone,'=1+1\u{1b}[2J,{zone}\n")
    );
    assert_eq!(
        node.kruh(&["range", "z"]).text(),
        format!("key   version  value\nzone  {zone:7}  =1+1\\u{{1b}}[2J\n")
    );
}

#[test]
fn a_csv_file_goes_in_and_ranges_and_rankings_come_out() {
    let mut cluster = Cluster::start(5, &[]);
    let mass = |n: usize| (!n.is_multiple_of(50)).then_some(2500 + n * 7919 % 3001);
    let line = |n| {
        format!(
            "{n},{},{}\n",
            ["red", "blue"][n % 2],
            mass(n).map_or("NA".to_owned(), |mass| mass.to_string())
        )
    };
    let file = cluster.folder.path().join("birds.csv");
    std::fs::write(
        &file,
        "Ring,Colour,Mass (g)\n".to_owned() + &(0..9000).map(line).collect::<String>(),
    )
    .unwrap();
    for _ in 0..2 {
        assert_eq!(
            column(&cluster.nodes[0].json(&["import", file.to_str().unwrap()]), "rows"),
            ["9000"]
        );
    }
    let node = &cluster.nodes[4];
    let field = |args: &[&str], name: &str| -> Vec<usize> {
        let rows = column(&node.json(args), "value")
            .into_iter()
            .map(|row| serde_json::from_str::<Value>(&row).unwrap());
        rows.map(|row| row[name].as_u64().unwrap() as usize).collect()
    };
    assert_eq!(field(&["range"], "Ring"), Vec::from_iter(0..9000));

    let mut masses: Vec<_> = (0..9000).filter_map(mass).collect();
    masses.sort_unstable();
    let middle: Vec<_> =
        masses.iter().copied().filter(|mass| (3000..=5000).contains(mass)).collect();
    assert_eq!(field(&["range", "3000", "5000", "--by", "Mass (g)"], "Mass (g)"), middle);
    assert_eq!(
        field(&["topk", "10", "--by", "Mass (g)"], "Mass (g)"),
        masses.into_iter().rev().take(10).collect::<Vec<_>>()
    );
    assert_eq!(
        field(&["topk", "2", "--by", "-ring", "--where", "colour LIKE 'B%'"], "Ring"),
        [1, 3]
    );
    node.kruh(&["topk", "1", "--by", "Mass (kg)"]).refused(2, "did you mean \"Mass (g)\"");
    node.kruh(&["range", "--where", "color = 'red' OR ring = 2"]).refused(2, "mean \"Colour\"");

    let explained = node.kruh(&["topk", "1", "--by", "Ring", "--explain"]).expect(0);
    let explain: Value = serde_json::from_str(&explained.stderr).unwrap();
    assert_eq!((&explain["plan"], &explain["rows_read"]), (&"fd".into(), &9000.into()));

    let answers = |node: &Daemon| {
        [&["topk", "10"][..], &["range", "3000", "5000"]]
            .map(|query| node.json(&[query, &["--by", "Mass (g)"]].concat()))
    };
    let before = answers(node);
    for victim in 0..5 {
        cluster.nodes[victim].kill();
        assert!(answers(&cluster.nodes[(victim + 1) % 5]) == before, "without node {victim}");
        cluster.nodes[victim].start(&[]);
        cluster.settle();
    }
}

#[test]
fn a_refused_import_writes_nothing() {
    let cluster = Cluster::start(1, &[]);
    let repeated = items(9000) + &items(1);
    cluster.nodes[0]
        .kruh_with_input(&["import", "-", "--key", "id"], repeated)
        .refused(2, "line 9001");
    cluster.nodes[0]
        .kruh(&["import", "/no/such/file.csv"])
        .refused(2, "cannot read /no/such/file.csv");
    assert_eq!(cluster.nodes[0].export(), "");
}

#[test]
fn the_demo_answers_from_its_table() {
    let mut demo = std::process::Command::new(root().join("demo/run"));
    let printed = run(demo.env("KRUH_BIN", binaries()), b"").text();
    for wanted in ["imported 24 rows", "ahoj", "Mont Blanc", "Gerlachovský štít", "5 of 5 nodes up"]
    {
        assert!(printed.contains(wanted), "no {wanted:?} in {printed}");
    }
}

#[test]
fn a_cursor_goes_on_whatever_has_become_of_its_row() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let values = ["-1.5", "2", "2", "2", "9007199254740993", "\"2\"", "\"a&b\""];
    for (table, is_reversed) in [("a", false), ("b", true), ("indexed", false), ("indexed2", true)]
    {
        if table.starts_with("indexed") {
            node.kruh(&["index", "create", "n", "-t", table]).expect(0);
        }
        let path = |row: usize| format!("/v1/tables/{table}/keys/%FF%00{row}");
        for (row, n) in values.iter().enumerate() {
            node.http("PUT", &path(row), &[], format!("{{\"n\":{n},\"row\":{row}}}").as_bytes());
        }
        let mut rows: Vec<_> = (0..values.len()).collect();
        let mut range = vec!["range", "-t", table, "--by", "n", "--limit", "1"];
        if is_reversed {
            rows.reverse();
            range.push("--reverse");
        }
        let mut cursor = String::new();
        for row in rows {
            let page = node.json(&[&range[..], &["--cursor", &cursor]].concat());
            assert!(column(&page, "value")[0].ends_with(&format!("\"row\":{row}}}")), "{page:?}");
            let query = format!("by=n&limit=1&reverse={is_reversed}&cursor={cursor}");
            let by_http = node.http("GET", &format!("/v1/tables/{table}/keys?{query}"), &[], b"");
            assert_eq!(json_lines(&by_http.body), page);
            cursor = column(&page, "cursor").remove(0);
            let passed = if is_reversed { r#"{"n":"z"}"# } else { r#"{"n":-9}"# };
            match row % 3 {
                0 => assert_eq!(node.http("DELETE", &path(row), &[], b"").status, 200),
                1 => assert_eq!(node.http("PUT", &path(row), &[], passed.as_bytes()).status, 200),
                _ => {}
            }
        }
        assert!(node.json(&[&range[..], &["--cursor", &cursor]].concat()).is_empty());
        node.kruh(&[&range[..], &["--cursor", &cursor[1..]]].concat()).refused(2, "damaged");
        node.kruh(&["range", "-t", table, "--by", "row", "--cursor", &cursor])
            .refused(2, "another column");
    }
    for (args, cause) in [
        (&["range", "--by", "n", "--after", "k"][..], "--cursor"),
        (&["range", "--cursor", "AA"], "--cursor needs --by"),
        (&["range", "--by", "n", "--text"], "--text"),
        (&["range", "YQ==", "--by", "n", "--key-base64"], "--key-base64"),
        (&["topk", "1", "--algorithm", "ta", "--allow-partial"], "partial"),
    ] {
        node.kruh(args).refused(2, cause);
    }
}

#[test]
fn comparing_text_with_a_number_is_warned_of() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.import(&items(3));
    for command in [&["range"][..], &["topk", "1", "--by", "score"]] {
        let stderr = |filter| {
            node.kruh(&[command, &["-o", "json", "--where", filter]].concat()).expect(0).stderr
        };
        assert!(stderr("score < '1'").starts_with("warning: score is a number and '1' is text"));
        assert_eq!(stderr("score < 1"), "");
    }
    let warning =
        |to| node.kruh(&["range", "", to, "--by", "score", "-o", "json"]).expect(0).stderr;
    assert!(warning("2024-02").starts_with("warning: score is a number and '2024-02' is text"));
    assert_eq!(warning("2024"), "");
    for (method, path, body) in [
        ("GET", "/v1/tables/default/keys?where=score%3C'%C4%8D%25'", ""),
        ("POST", "/v1/query", "SELECT id FROM default WHERE score < 'č%'"),
    ] {
        let mut response = node.request(method, path, &[], body.as_bytes());
        let warning = response.headers()["kruh-warning"].to_str().unwrap();
        assert!(warning.starts_with("score is a number and '%C4%8D%25' is text"), "{warning}");
        assert_eq!(json_lines(&response.body_mut().read_to_vec().unwrap()).len(), 3);
    }
}
