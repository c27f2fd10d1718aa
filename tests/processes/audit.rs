//! The log's lines on who has done what, and who was refused.

use crate::{
    access::{Holder, secured},
    cluster::Daemon,
};

/// Without the ids of tokens.
fn audit(node: &Daemon) -> Vec<String> {
    let is_id = |word: &&str| word.len() == 16 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let without_ids =
        |line: &str| Vec::from_iter(line.split(' ').filter(|word| !is_id(word))).join(" ");
    node.log().lines().filter_map(|line| Some(without_ids(line.split_once("audit: ")?.1))).collect()
}

#[test]
fn each_destructive_act_leaves_one_line_without_values() {
    let (cluster, _secret) = secured(1, &[]);
    let node = &cluster.nodes[0];
    let shop = Holder::new(&cluster, "write", &["--name", "the\nshop", "--tables", "t"]);
    let rows: String = (0..5000).map(|id| format!("{{\"id\": {id}}}\n")).collect();
    node.kruh_with_input(&["import", "-", "--key", "id", "-t", "t"], rows).expect(0);
    for command in [
        &["put", "k", "private", "-t", "t"][..],
        &["delete", "k", "-t", "t"],
        &["query", "DELETE FROM t WHERE _key = '1'"],
        &["query", "DELETE FROM t WHERE _value = 'private'"],
        &["delete", "--prefix", "4\n", "--yes", "-t", "t"],
        &["drop", "t", "--yes"],
        &["drop", "t", "--yes"],
    ] {
        shop.kruh(command).expect(0);
    }
    let by_shop = |act| format!(r#"token ("the\nshop") asks to {act}"#);
    let expected = [
        r#"a holder of the secret asks to create the token "the\nshop" with the role write for "t""#.to_owned(),
        by_shop(r#"update or delete rows of the table "t" by a search"#),
        by_shop(r#"delete the keys that start with "4\n" in the table "t""#),
        by_shop(r#"drop the table "t""#),
        by_shop(r#"drop the table "t""#),
    ];
    assert_eq!(audit(node), expected);
    assert!(!node.log().contains("private"));
}

#[test]
fn one_callers_refusals_neither_flood_the_log_nor_hide_anothers() {
    let (cluster, _secret) = secured(1, &[]);
    let node = &cluster.nodes[0];
    let reader = Holder::new(&cluster, "read", &["--name", "reports", "--tables", "t"]);
    for _ in 0..30 {
        let wrong = [("Authorization", "Bearer a-password")];
        assert_eq!(node.http("GET", "/v1/status", &wrong, b"").status, 401);
    }
    reader.kruh(&["put", "k", "v", "-t", "t"]).expect(6);
    reader.kruh(&["query", "SELECT 1 FROM other"]).expect(6);

    let lines = audit(node);
    let starting = |start| Vec::from_iter(lines.iter().filter(|line| line.starts_with(start)));
    let strangers = starting("refused a caller without a valid token");
    assert!(strangers.len() == 10 && strangers[9].contains("not logged"), "{lines:?}");
    let named = starting(r#"refused token ("reports")"#);
    assert!(
        named.len() == 2 && named[0].contains("role write") && named[1].contains("other"),
        "{lines:?}"
    );
    assert!(!node.log().contains("a-password"));
}
