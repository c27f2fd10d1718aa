//! Tables have no schema: what names and `*` stand for, and the errors when they stand for nothing.

use kruh_proto::{
    ErrorKind,
    Scalar::{Integer, Null},
};
use serde_json::json;

use super::{Twins, select};
use crate::world::{Settings, World, simulate};

/// Only the very last row has the column `rare`.
async fn load_sparse(world: &World, table: &str, rows: usize, padding: usize) {
    let row = |id| (format!("k{id:05}"), json!({"id": id, "Pad": "-".repeat(padding)}));
    let last = ("last".to_owned(), json!({"id": -1, "rare": 7}));
    world.load_table(table, (0..rows).map(row).chain([last])).await;
}

async fn refusal(world: &World, sql: &str) -> String {
    let error = world.sql(0, select(sql)).await.expect_err(sql);
    assert_eq!(error.kind(), ErrorKind::Invalid, "{sql}: {error}");
    error.to_string()
}

#[test]
fn a_star_has_the_columns_of_every_row_that_it_gives() {
    simulate(1, 3, Settings::default(), async |world| {
        // The second table's answer starts to go out long before its last row is read.
        for (table, rows, padding) in [("short", 600, 0), ("long", 1500, 8000)] {
            load_sparse(world, table, rows, padding).await;
            let answered = world.sql(1, select(&format!("SELECT * FROM {table}"))).await.unwrap();
            assert_eq!(answered.columns, ["id", "Pad", "rare"]);
            assert_eq!(answered.rows[rows..], [[Integer(-1), Null, Integer(7)]]);
        }
        world.load_table("plain-values", [("k".to_owned(), json!(5))]).await;
        let sql = "SELECT s.*, * FROM short s JOIN short t USING (id) LEFT JOIN plain-values ON 0 \
                   WHERE s.ID = 3 AND t.id = 3";
        let answered = world.sql(2, select(sql)).await.unwrap();
        assert_eq!(answered.columns, ["id", "Pad", "id_3", "Pad_4", "Pad_5", "_key", "_value"]);

        let named =
            world.sql(2, select("SELECT RARE, pad, id  + 1 FROM short WHERE rare")).await.unwrap();
        assert_eq!(named.columns, ["rare", "Pad", "id  + 1"]);
        assert_eq!(named.rows, [[Integer(7), Null, Integer(0)]]);
    });
}

#[test]
fn a_column_that_only_one_row_has_still_counts() {
    simulate(2, 3, Settings::default(), async |world| {
        load_sparse(world, "sparse", 600, 0).await;
        world.load_table("other", [("k".to_owned(), json!({"n": 1, "rare": 2}))]).await;
        let sql = "SELECT id AS rare FROM sparse WHERE rare = 7";
        assert_eq!(world.sql(1, select(sql)).await.unwrap().rows, [[Integer(-1)]]);
        let error = refusal(world, "SELECT rare FROM sparse JOIN other ON id = n").await;
        assert!(error.contains("ambiguous; write `sparse.rare` or `other.rare`"), "{error}");
    });
}

#[test]
fn a_name_takes_its_exact_spelling_in_a_row_that_has_two() {
    simulate(5, 1, Settings::default(), async |world| {
        let both = ("last".to_owned(), json!({"n": 1, "N": 2}));
        let others = (0..600).map(|id| (format!("k{id:05}"), json!({"N": 0})));
        world.load_table("t", others.chain([both])).await;
        let answered = world.sql(0, select("SELECT sum(n), sum(N) FROM t")).await.unwrap();
        assert_eq!(answered.rows, [[Integer(1), Integer(2)]]);
    });
}

#[test]
fn errors_name_what_is_wrong_and_suggest_the_nearest() {
    simulate(3, 3, Settings::default(), async |world| {
        Twins::new(world, &[("orders", 20), ("b", 5)]).await;
        for (sql, cause) in [
            ("SELECT id FROM order_s", "no table `order_s`; did you mean `orders`?"),
            ("SELECT reff FROM orders", "no row has a column \"reff\"; did you mean \"ref\"?"),
            ("SELECT b.reff FROM orders, b LIMIT 0", "did you mean \"ref\"?"),
            ("SELECT n AS total FROM b ORDER BY totl", "did you mean \"total\"?"),
            ("SELECT orders.id FROM orders o", "did you mean its alias `o`?"),
            ("SELECT id FROM orders, b", "`id` is ambiguous"),
            ("SELECT 1 FROM b, B", "two tables are called `B`"),
            ("SELECT cuont(*) FROM b", "no function `cuont`; did you mean `count`?"),
            ("SELCT id FROM b", "found `SELCT`; did you mean `SELECT`?"),
            ("SELECT id FORM b", "did you mean `FROM`?"),
            ("SELECT id FROM b WHER n = 1", "did you mean `WHERE`?"),
            ("SELECT id, FROM b", "found `FROM`"),
            ("SELECT id FROM b WHERE", "it ends where an expression should follow"),
            ("SELECT id FROM b WHERE s = 'open", "Unterminated string"),
            ("", "it ends where SELECT should follow"),
            ("CREATE TABLE c (n)", "`CREATE` is not supported"),
            ("SELECT 1 FROM b NATURAL JOIN orders", "`NATURAL` is not supported"),
            (
                "SELECT (SELECT max(reff) FROM orders) FROM b",
                "did you mean \"ref\"? (line 1, column 20)",
            ),
            ("SELECT id FROM b WHERE max(n) > 1", "`max()` cannot be used in WHERE"),
            ("SELECT sum(count(*)) FROM b", "cannot be used in another aggregate"),
            ("SELECT id FROM b ORDER BY 2", "ORDER BY 2 is no column"),
            ("SELECT id FROM b HAVING id > 1", "HAVING needs GROUP BY"),
            ("SELECT id FROM b WHERE s > 2024-01-01", "write '2024-01-01'"),
            ("SELECT id FROM b LIMIT n", "take a whole number"),
            ("SELECT 1 FROM b LEFT JOIN b c ON d.n = 1, b d", "a table that comes after it"),
        ] {
            let error = refusal(world, sql).await;
            assert!(error.contains(cause), "{sql}: {error}");
        }
    });
}

#[test]
fn statements_up_to_each_limit_run_and_past_it_are_refused() {
    simulate(4, 3, Settings::default(), async |world| {
        Twins::new(world, &[("t", 1)]).await;
        let list = |count, item: &dyn Fn(usize) -> String| {
            (0..count).map(item).collect::<Vec<_>>().join(",")
        };
        // Each level has an operator of every rank, which makes the tallest tree that there can be.
        let nested = |depth| {
            let (open, close) =
                ("0 OR 1 AND 1 = 1 < 1 + 1 * 1 || (".repeat(depth), ")".repeat(depth));
            format!(
                "SELECT {open}id{close} AS deep FROM t WHERE {open}deep{close} GROUP BY 1 ORDER BY {open}deep{close}"
            )
        };
        let columns =
            |count| format!("SELECT {} FROM t", list(count, &|n| format!("sum(id + {n})")));
        let tables = |count| format!("SELECT t0.id FROM {}", list(count, &|n| format!("t t{n}")));
        let length =
            |bytes: usize| format!("SELECT id FROM t WHERE 1{}", "+1".repeat((bytes - 24) / 2));
        for (statement, most, cause) in [
            (&nested as &dyn Fn(usize) -> String, 64, "64 deep"),
            (&columns, 2000, "2000 terms"),
            (&tables, 64, "64 tables"),
            (&length, 65_537, "64 KiB"),
        ] {
            assert_eq!(world.sql(0, select(&statement(most))).await.unwrap().rows.len(), 1);
            assert!(refusal(world, &statement(most + 1)).await.contains(cause), "{cause}");
        }
        let aliases =
            format!("SELECT 1{} AS a FROM t WHERE a{}", "+1".repeat(9000), "+a".repeat(9000));
        assert!(refusal(world, &aliases).await.contains("aliases and names written out"));

        world.load_table("wide", [("k".to_owned(), json!("-".repeat(4_000_000)))]).await;
        world.load_table("two", [1, 2].map(|n| (n.to_string(), json!(n)))).await;
        let copies = |count| format!("SELECT {} FROM wide", list(count, &|_| "_value".to_owned()));
        assert_eq!(world.sql(0, select(&copies(5))).await.unwrap().rows[0].len(), 5);
        assert!(refusal(world, &copies(6)).await.contains("at most 20 MiB"));
        for too_long in ["_value || _value IS NULL", "length(hex(_value))", "group_concat(_value)"]
        {
            let sql = format!("SELECT {too_long} FROM wide LEFT JOIN two ON 1")
                .replace("_value", "wide._value");
            assert!(refusal(world, &sql).await.contains("at most 4 MiB"), "{sql}");
        }
    });
}

#[test]
fn a_column_that_only_a_late_row_has_is_found_and_listed_once() {
    simulate(40, 1, Settings::default(), async |world| {
        let row = |n: u32| match n {
            50_100 => serde_json::json!({"n": 1.0, "rare": 1}),
            _ => serde_json::json!({"n": 1}),
        };
        world.load_table("t", (0..=50_100).map(|n| (format!("k{n:05}"), row(n)))).await;
        let answered = world.sql(0, select("SELECT * FROM t WHERE RARE = 1")).await.unwrap();
        assert_eq!((answered.columns, answered.rows.len()), (vec!["n".into(), "rare".into()], 1));
        let both =
            world.sql(0, select("SELECT group_concat(n) FROM t WHERE _key >= 'k50099'")).await;
        assert_eq!(both.unwrap().rows, [[kruh_proto::Scalar::Text("1,1.0".into())]]);
    });
}
