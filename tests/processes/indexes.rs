//! `kruh index`, and the queries that use it.

use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    support::{column, items, json_lines},
};

#[test]
fn an_index_is_created_used_kept_through_a_restart_and_dropped() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    node.import(&items(2000));
    let top = ["topk", "3", "--by", "2 * score + 1", "-o", "json", "--explain", "--algorithm"];
    let wanted = node.kruh(&[&top[..], &["fd"]].concat()).json();
    node.kruh(&[&top[..], &["ta"]].concat()).refused(2, "no index on \"score\"");
    node.kruh(&["index", "create", "scroe"]).refused(2, "did you mean \"score\"");
    assert_eq!(
        node.json(&["index", "create", "score"]),
        [json!({"column": "score", "state": "ready"})]
    );
    node.kruh(&["index", "create", "later", "--force"]).expect(0);

    node.kill();
    node.start(&[]);
    assert_eq!(column(&node.json(&["index", "list"]), "column"), ["score", "later"]);
    assert_eq!(node.json(&["index", "list", "-t", "other"]), [] as [Value; 0]);
    for (algorithm, depth) in [("ta", json!(4)), ("bpa", json!(4)), ("tput", Value::Null)] {
        let ran = node.kruh(&[&top[..], &[algorithm]].concat());
        let explain = json_lines(ran.stderr.as_bytes()).remove(0);
        assert_eq!((&explain["plan"], &explain["depth"]), (&json!(algorithm), &depth));
        assert_eq!(ran.json(), wanted);
    }

    node.kruh(&["index", "drop", "Score"]).expect(0);
    node.kruh(&["index", "drop", "score"]).refused(2, "no index on \"score\"");
    assert_eq!(column(&node.json(&["index", "list", "--all"]), "column"), ["later"]);
}
