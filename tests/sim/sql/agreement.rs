//! Answers equal SQLite's, and the work is done where the rows are.

use std::{cell::RefCell, collections::BTreeSet};

use kruh_proto::select::{Join, Select};

use super::{Twins, compose::Composer, generate::Generator, joined, select};
use crate::world::{Settings, simulate};

const TABLES: [(&str, u64); 3] = [("a", 150), ("b", 40), ("c", 12)];
/// Spellings that are easy to get wrong, which the generated statements must reach.
const CORNERS: [&str; 5] =
    ["GROUP BY TRUE", "ORDER BY +id", "IS (TRUE)", "'1e999' + ", " HAVING +"];

/// Every other seed has indexes. `KRUH_SQL_SEEDS=200` tries more.
#[test]
fn generated_statements_agree_with_sqlite_while_nodes_come_and_go() {
    let seeds = std::env::var("KRUH_SQL_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    let unreached = RefCell::new(Vec::from(CORNERS));
    for seed in 0..seeds {
        let mut settings = Settings::default();
        // Even these small tables are then read in several stripes.
        settings.tuning.stripe_bytes = [200, 1 << 20][seed as usize % 2];
        simulate(seed, 3, settings, async |world| {
            let twins = Twins::new(world, &TABLES).await;
            if seed % 2 == 1 {
                world.index_table("a", &["id", "n", "x", "s", "m", "ref"]).await;
                world.index_table("b", &["id", "m"]).await;
            }
            let (mut methods, mut with_rows) = (BTreeSet::new(), 0);
            for turn in 0..400 {
                match turn {
                    100 | 150 => _ = world.join(),
                    250 => world.crash(1),
                    _ => {}
                }
                let join = world.pick(&[Join::Auto, Join::Auto, Join::Broadcast, Join::Rehash]);
                // With little memory, the ways to join are mixed and sorts take several passes.
                let memory_bytes = Some(world.random(4000..30_000)).filter(|_| turn % 3 == 0);
                let sql = Generator::statement(world);
                let statement = Select { memory_bytes, ..joined(&sql, join) };
                unreached.borrow_mut().retain(|corner| !sql.contains(corner));
                let answered = world.sql(world.pick(&[0, 2]), statement).await;
                if twins.both_refuse(&sql, &answered) {
                    continue;
                }
                let answered = match answered {
                    Ok(answered) => answered,
                    Err(error) => {
                        let is_short = error.to_string().contains("too large: a broadcast");
                        assert!(is_short && memory_bytes.is_some(), "{sql}: {error}");
                        continue;
                    }
                };
                twins.check(&sql, &answered);
                methods.extend(answered.explain.plan.split(", ").map(str::to_owned));
                with_rows += usize::from(!answered.rows.is_empty());
            }
            for method in ["scan", "index", "fetch", "broadcast", "rehash", "aggregate", "sort"] {
                assert!(methods.contains(method), "seed {seed} never used {method}");
            }
            assert!(with_rows > 150, "only {with_rows} answers of seed {seed} have rows");
        });
    }
    assert_eq!(unreached.into_inner(), [""; 0], "no statement had these");
}

#[test]
fn nested_statements_and_changes_agree_with_sqlite_while_nodes_come_and_go() {
    let seeds = std::env::var("KRUH_SQL_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        simulate(seed, 3, Settings::default(), async |world| {
            let twins = Twins::new(world, &TABLES).await;
            if seed % 2 == 1 {
                world.index_table("a", &["id", "n", "m"]).await;
                world.index_table("b", &["id", "n", "s", "m"]).await;
            }
            let composer = Composer::new(world);
            let mut with_rows = 0;
            for turn in 0..400 {
                match turn {
                    100 | 150 => _ = world.join(),
                    250 => world.crash(1),
                    _ => {}
                }
                let host = world.pick(&[0, 2]);
                let is_change = turn % 4 == 1;
                let sql = if is_change { composer.change() } else { composer.query() };
                let memory_bytes = Some(world.random(4000..30_000)).filter(|_| turn % 3 == 0);
                let answered = match world.sql(host, Select { memory_bytes, ..select(&sql) }).await
                {
                    Err(error) if is_change && error.to_string().contains("is always text") => {
                        continue;
                    }
                    answered => answered.unwrap_or_else(|error| panic!("{sql}: {error}")),
                };
                twins.check(&sql, &answered);
                with_rows += usize::from(!answered.rows.is_empty());
                if is_change {
                    twins.agree(host, select("SELECT _key, id, n, x, s, m, ref FROM b")).await;
                }
            }
            assert!(with_rows > 200, "only {with_rows} answers of seed {seed} have rows");
        });
    }
}

#[test]
fn forms_that_are_not_generated_agree_too() {
    simulate(1, 3, Settings::default(), async |world| {
        let twins = Twins::new(world, &TABLES).await;
        for sql in [
            "SELECT 1 + 1, 'a' || NULL, count(*)",
            "SELECT 1 WHERE 0",
            "select ID from A where S = 'a' -- a comment\n;",
            "SELECT id, a.n, c.n FROM a JOIN b USING (id) LEFT OUTER JOIN c USING (id)",
            "SELECT b.id, c.id FROM b CROSS JOIN c WHERE b.n < c.n",
            "SELECT b.id, c.id FROM b LEFT JOIN c ON b.x > c.n OR b.s = c.s",
            "SELECT b.id, c.id FROM b JOIN c ON b.n = c.n AND c.s = b.s",
            "SELECT b.id FROM b LEFT JOIN c ON c.id = b.n WHERE c.id IS NULL",
            "SELECT n * 2 AS twice, count(*) rows FROM a WHERE twice > 2 GROUP BY twice HAVING rows > 3",
            "SELECT s, sum(n) FROM a GROUP BY 1 ORDER BY count(*) DESC, s LIMIT 2, 3",
            "SELECT -id AS id FROM c ORDER BY id",
            "SELECT -id AS id FROM c ORDER BY id + 0",
            "SELECT n, _key, max(id) FROM a GROUP BY n",
            "SELECT count(*), sum(n), total(n), max(s), n FROM a WHERE id < 0",
            "SELECT n, count(*) FROM a WHERE id < 0 GROUP BY n",
            "SELECT n, length(group_concat(s, '--')), length(group_concat(DISTINCT id)) FROM a GROUP BY n",
            "SELECT DISTINCT n IS NULL FROM a ORDER BY n LIMIT 2",
            "SELECT sum(9007199254740993 + id), 9223372036854775807 - 1 FROM a",
        ] {
            twins.agree(1, select(sql)).await;
        }
    });
}

/// One row has so many matches that tasks stop in the middle of it.
#[test]
fn a_join_goes_on_where_its_last_task_stopped() {
    simulate(2, 3, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 2), ("b", 330)]).await;
        let from = "a LEFT JOIN b ON b.id > 2 * a.id LEFT JOIN b c ON c.id > b.id + 9 AND c.n <> 3";
        for join in [Join::Broadcast, Join::Rehash] {
            let sql =
                format!("SELECT a.id, count(*), count(c.id), sum(b.id) FROM {from} GROUP BY 1");
            twins.agree(0, joined(&sql, join)).await;
            let answered =
                twins.agree(1, joined(&format!("SELECT a.id, b.id, c.id FROM {from}"), join)).await;
            let joined = format!(": {} rows", answered.rows.len());
            assert!(answered.explain.steps[4].ends_with(&joined), "{:#?}", answered.explain);
        }
    });
}

#[test]
fn keepers_filter_project_limit_and_aggregate() {
    simulate(3, 4, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 5000), ("b", 40)]).await;
        for (sql, plan, max_read) in [
            ("SELECT id FROM a WHERE id % 1000 = 7", "scan", 5000),
            ("SELECT s, avg(x), count(DISTINCT n > 0) FROM a GROUP BY s", "scan, aggregate", 5000),
            ("SELECT id FROM a ORDER BY n + id % 9 DESC, id LIMIT 5", "scan, sort", 5000),
            ("SELECT DISTINCT s FROM a", "scan", 5000),
            ("SELECT id FROM a ORDER BY _key DESC LIMIT 5 OFFSET 2", "scan", 40),
            ("SELECT id FROM a WHERE _key BETWEEN 'k00100' AND 'k00109'", "scan", 10),
            (
                "SELECT count(*) FROM b JOIN a ON a.n = b.n",
                "scan, scan, broadcast, aggregate",
                5040,
            ),
        ] {
            let explain = twins.agree(2, select(sql)).await.explain;
            assert_eq!((&explain.plan[..], explain.nodes), (plan, 4), "{sql}");
            assert!(explain.rows_read <= max_read && explain.bytes < 5000, "{sql}: {explain:?}");
        }
        let all = world.sql(3, select("SELECT _key FROM a")).await.unwrap().rows;
        assert!(all.len() == 5000 && all.is_sorted());
    });
}

#[test]
fn keys_and_indexes_spare_reading_the_table() {
    simulate(4, 3, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 3000), ("b", 10)]).await;
        world.index_table("a", &["id", "x"]).await;
        for (sql, plan) in [
            ("SELECT s FROM a WHERE _key IN ('k00007', 'k02000', 'none')", "index"),
            ("SELECT count(*) FROM a WHERE id BETWEEN 50 AND 99 AND n > 0", "index, aggregate"),
            ("SELECT id, s FROM a ORDER BY id DESC LIMIT 5 OFFSET 5", "index, sort"),
            ("SELECT id FROM a WHERE n > 0 ORDER BY id - x, id LIMIT 3", "index, sort"),
            ("SELECT id FROM a WHERE id > 9 ORDER BY _key LIMIT 3", "scan"),
            ("SELECT b.id, a.id FROM b JOIN a ON a._key = b.ref", "index, scan, fetch"),
            ("SELECT b.id, a.s FROM b LEFT JOIN a ON a.id = b.n + 5", "scan, index, fetch"),
        ] {
            let explain = twins.agree(1, select(sql)).await.explain;
            assert!(explain.plan == plan && explain.rows_read < 1500, "{sql}: {explain:?}");
        }
    });
}
