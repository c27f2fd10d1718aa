//! `INSERT`, `UPDATE` and `DELETE` are serializable, and a table outlasts its rows.

use std::{cell::Cell, time::Duration};

use futures::future::{join, join_all};
use kruh_proto::{
    Content, ErrorKind, Expiry,
    Scalar::{self, Integer},
    client::{Answer, Operation},
    limits,
};
use serde_json::json;
use tokio::time::sleep;

use super::select;
use crate::{
    client::key,
    world::{Settings, World, simulate},
};

async fn number(world: &World, host: usize, sql: &str) -> Scalar {
    world.sql(host, select(sql)).await.unwrap_or_else(|error| panic!("{sql}: {error}")).rows[0][0]
        .clone()
}

#[test]
fn statements_that_race_all_take_effect_in_some_order() {
    simulate(
        1,
        3,
        Settings { timeout: Duration::from_secs(30), ..Settings::default() },
        async |world| {
            number(world, 0, "INSERT INTO t (_key, n) VALUES ('a', 0), ('b', 0)").await;
            let statements = [
                "UPDATE t SET n = n + 1",
                "UPDATE t SET n = n + 1 WHERE _key IN ('a', 'b')",
                "INSERT INTO t (_key, n) VALUES ('b', 1), ('a', 1) ON CONFLICT DO UPDATE SET n = n + excluded.n",
                // Two of these that saw the same rows would insert the same key.
                "INSERT INTO log (_key, n) SELECT count(*), 0 FROM log",
            ];
            number(world, 0, "INSERT INTO log (_key, n) VALUES (0, 0)").await;
            join_all((0..12).map(async |client| {
                for _ in 0..5 {
                    number(world, client % 3, statements[client % 4]).await;
                }
            }))
            .await;
            assert_eq!(
                world.sql(1, select("SELECT n FROM t")).await.unwrap().rows,
                [[Integer(45)], [Integer(45)]]
            );
            assert_eq!(number(world, 2, "SELECT count(*) FROM log").await, Integer(16));
        },
    );
}

#[test]
fn through_crashes_a_statement_takes_effect_whole_and_as_it_was_answered() {
    for seed in 0..6 {
        simulate(seed, 4, Settings::default(), async |world| {
            world.load_table("t", (0..20).map(|n| (format!("k{n}"), json!({"n": 0})))).await;
            let (done, unknown, is_over) = (Cell::new(0), Cell::new(0), Cell::new(false));
            let keys = Vec::from_iter((0..20).map(|n| format!("'k{n}'"))).join(", ");
            let write = async |condition: String| {
                while !is_over.get() {
                    let host = world.pick(&world.running());
                    match world
                        .sql(host, select(&format!("UPDATE t SET n = n + 1 WHERE {condition}")))
                        .await
                    {
                        Ok(answered) => {
                            done.set(done.get() + i64::from(answered.rows == [[Integer(20)]]))
                        }
                        Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                            unknown.set(unknown.get() + 1)
                        }
                        Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}"),
                    }
                    sleep(world.millis(0..100)).await;
                }
            };
            let crash = async {
                for host in 0..4 {
                    sleep(world.millis(200..900)).await;
                    world.crash(host);
                    sleep(world.millis(0..1500)).await;
                    world.restart(host);
                    world.settle().await;
                }
                is_over.set(true);
            };
            join(crash, join_all(["n >= 0".to_owned(), format!("_key IN ({keys})")].map(write)))
                .await;
            let rows = world
                .until(async || world.sql(0, select("SELECT DISTINCT n FROM t")).await)
                .await
                .rows;
            let allowed = Integer(done.get())..=Integer(done.get() + unknown.get());
            assert!(
                done.get() > 0 && rows.len() == 1 && allowed.contains(&rows[0][0]),
                "{rows:?} for {allowed:?}"
            );
        });
    }
}

#[test]
fn a_statement_that_fails_changes_nothing() {
    simulate(2, 3, Settings::default(), async |world| {
        let rows = limits::TXN_STEPS + 1;
        world.load_table("t", (0..rows).map(|n| (format!("k{n}"), json!({"total": 1})))).await;
        for (sql, kind, cause) in [
            ("UPDATE t SET total = 2", ErrorKind::TooLarge, "split it"),
            (
                "INSERT INTO t (_key, total) VALUES ('new', 1), ('k7', 1)",
                ErrorKind::ConditionFailed,
                "`k7` exists",
            ),
            (
                "INSERT INTO t (_key, total) VALUES ('new', 1), (NULL, 1)",
                ErrorKind::Invalid,
                "cannot be null",
            ),
            (
                "DELETE FROM t WHERE archived IS NULL",
                ErrorKind::Invalid,
                "no row has a column \"archived\"",
            ),
            (
                "DELETE FROM t WHERE _key = 'k1' AND archived IS NULL",
                ErrorKind::Invalid,
                "\"archived\"",
            ),
            (
                "DELETE FROM t WHERE _key < 'k2' RETURNING printf('%4000000s', '')",
                ErrorKind::TooLarge,
                "split it",
            ),
            (
                "INSERT INTO t (_key) SELECT _key FROM t LIMIT 9000 ON CONFLICT DO UPDATE SET a = printf('%4000000s', '')",
                ErrorKind::TooLarge,
                "split it",
            ),
            (
                "INSERT INTO t (_key, total) VALUES ('k1', 5) ON CONFLICT DO UPDATE SET total = excluded.totl",
                ErrorKind::Invalid,
                "did you mean `total`",
            ),
            ("UPDATE t SET total = amount + 1 WHERE _key = 'k1'", ErrorKind::Invalid, "\"amount\""),
            (
                "DELETE FROM t WHERE _key NOT IN (SELECT total FROM t)",
                ErrorKind::Invalid,
                "is always text",
            ),
            (
                "DELETE FROM t WHERE NOT EXISTS (SELECT 1 FROM t u WHERE u.total = t._key)",
                ErrorKind::Invalid,
                "is always text",
            ),
            ("DELETE FROM tt", ErrorKind::Invalid, "there is no table `tt`"),
        ] {
            let error = world.sql(1, select(sql)).await.expect_err(sql);
            assert!(error.kind() == kind && error.to_string().contains(cause), "{sql}: {error}");
        }
        assert_eq!(number(world, 2, "SELECT sum(total) FROM t").await, Integer(rows as i64));
        let part =
            "UPDATE t SET total = 2 WHERE _key IN (SELECT _key FROM t WHERE total = 1 LIMIT 5000)";
        assert_eq!(number(world, 0, part).await, Integer(5000));
    });
}

#[test]
fn text_that_looks_like_json_adds_no_field_and_breaks_no_row() {
    simulate(4, 1, Settings::default(), async |world| {
        for text in [r#"1,"admin":true"#, r#"{"x":"#, "[1],\"admin\":[2]"] {
            world.load_table("t", [("k".to_owned(), json!({"b": text}))]).await;
            number(world, 0, "UPDATE t SET a = b -> '$', c = json_extract(b, '$'), d = coalesce(d, 0) + 1, e = TRUE").await;
            let wanted = json!({"b": text, "a": null, "c": null, "d": 1, "e": true}).to_string();
            assert_eq!(number(world, 0, "SELECT _value FROM t").await, Scalar::Text(wanted.into()));
        }
    });
}

#[test]
fn a_table_begins_with_a_row_and_ends_only_when_it_is_dropped() {
    simulate(3, 3, Settings::default(), async |world| {
        let write = async |table: &str, content, expiry| {
            let write = Operation::Write {
                table: table.parse().unwrap(),
                key: key("k"),
                content,
                condition: None,
                expiry,
            };
            world.ask(0, write).await.unwrap();
        };
        let tables = async || match world
            .ask(1, Operation::Tables { after: None, isolation: Default::default() })
            .await
        {
            Ok(Answer::Tables(tables)) => {
                Vec::from_iter(tables.0.into_iter().map(|size| (size.table, size.rows)))
            }
            other => panic!("{other:?}"),
        };
        let row = || Content::Value(r#"{"n": 1}"#.into());
        write("never", Content::Tombstone, None).await;
        write("expired", row(), Some(Expiry::AfterMs(5000))).await;
        // The row keeps its expiry.
        assert_eq!(number(world, 1, "UPDATE expired SET n = 2").await, Integer(1));
        write("deleted", row(), None).await;
        write("deleted", Content::Tombstone, None).await;
        write("sql", row(), None).await;
        number(world, 2, "DELETE FROM sql").await;
        sleep(Duration::from_secs(5)).await;
        world.until_tidy().await;
        let emptied = ["deleted", "expired", "sql"];
        world
            .until(async || {
                (tables().await == emptied.map(|name| (name.to_owned(), 0)))
                    .then_some(())
                    .ok_or("rows are left")
            })
            .await;
        for table in emptied {
            assert_eq!(
                number(world, 1, &format!("SELECT count(*) FROM {table} WHERE n > 0")).await,
                Integer(0)
            );
            let drop = Operation::DeletePrefix {
                table: table.parse().unwrap(),
                prefix: "".into(),
                cursor: None,
                even_if_changed: false,
            };
            world.ask(2, drop).await.unwrap();
            let error = world.sql(0, select(&format!("SELECT 1 FROM {table}"))).await.unwrap_err();
            assert!(error.to_string().contains("there is no table"), "{error}");
        }
        assert_eq!(tables().await, []);
    });
}
