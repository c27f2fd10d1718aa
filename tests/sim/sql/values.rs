//! Values that SQLite is no guide to: integers past 64 bits, and rows that are not strict JSON.

use kruh_proto::{
    Scalar,
    query::{Algorithm, QueryKind, Range, TopK},
    select::Join,
};

use super::{joined, select};
use crate::{
    client::{query, text},
    world::{Settings, World, simulate},
};

/// In ascending order. Neighbours round to the same real wherever they can.
const NUMBERS: [&str; 16] = [
    "-9e999",
    "-100000000000000000000000000000000000000001",
    "-100000000000000000000000000000000000000000",
    "-9223372036854775809",
    "-9223372036854775808",
    "0.5",
    "9223372036854775807",
    "9223372036854775808",
    "9223372036854775809",
    "18446744073709551614",
    "18446744073709551615",
    "1.8446744073709552e+19",
    "18446744073709551617",
    "340282366920938463463374607431768211454",
    "340282366920938463463374607431768211455",
    "9e999",
];

/// Keys run against the numbers, so a tie that should be none shows in the order.
fn key_of(place: usize) -> String {
    format!("k{}", 99 - place)
}

async fn load_numbers(world: &World) {
    let row = |(place, number)| (key_of(place), format!(r#"{{"n": {number}, "one": 1}}"#));
    world.load(0, &NUMBERS.iter().enumerate().map(row).collect::<Vec<_>>()).await;
}

/// All the cells of the answer, row by row.
async fn cells(world: &World, sql: &str, join: Join) -> Vec<String> {
    let answered = world.sql(1, joined(sql, join)).await;
    let show = |cell: &Scalar| match cell {
        Scalar::Text(bytes) => text(bytes),
        other => other.number_text().unwrap_or("NULL".to_owned()),
    };
    answered
        .unwrap_or_else(|cause| panic!("{sql}: {cause}"))
        .rows
        .iter()
        .flatten()
        .map(show)
        .collect()
}

#[test]
fn distinct_integers_stay_apart_in_every_clause_with_and_without_an_index() {
    simulate(1, 3, Settings::default().small_leaves(), async |world| {
        load_numbers(world).await;
        for is_indexed in [false, true] {
            if is_indexed {
                world.index_table("t", &["n"]).await;
            }
            let answer = async |sql: &str| cells(world, sql, Join::Auto).await;
            for sql in [
                "SELECT n FROM t ORDER BY n LIMIT 16",
                "SELECT DISTINCT n FROM t ORDER BY 1",
                "SELECT max(n) FROM t GROUP BY n ORDER BY 1",
                "SELECT n FROM t ORDER BY -n DESC LIMIT 16",
            ] {
                assert_eq!(answer(sql).await, NUMBERS, "{sql}");
            }
            for join in [Join::Auto, Join::Broadcast, Join::Rehash] {
                let sql = "SELECT a.n FROM t a JOIN t b USING (n) ORDER BY 1";
                assert_eq!(cells(world, sql, join).await, NUMBERS);
            }
            for (place, number) in NUMBERS.into_iter().enumerate() {
                for (test, wanted) in [
                    (format!("= {number}"), &NUMBERS[place..=place]),
                    (format!("IN (3, {number}, 'x')"), &NUMBERS[place..=place]),
                    (format!("< {number}"), &NUMBERS[..place]),
                    (format!(">= {number}"), &NUMBERS[place..]),
                ] {
                    let sql = format!("SELECT n FROM t WHERE n {test} ORDER BY n");
                    assert_eq!(answer(&sql).await, wanted, "{sql}");
                }
            }
            let totals = "SELECT min(n), max(n), sum(n), count(DISTINCT n) FROM t \
                          WHERE n BETWEEN 9223372036854775808 AND 18446744073709551615";
            let wanted =
                ["9223372036854775808", "18446744073709551615", "55340232221128654846", "4"];
            assert_eq!(answer(totals).await, wanted);
            assert_eq!(answer("SELECT n FROM t WHERE n LIKE 'inf'").await, ["9e999"]);
            let by_one = select("SELECT n FROM t WHERE n = 9223372036854775809");
            assert_eq!(world.sql(0, by_one).await.unwrap().explain.plan == "index", is_indexed);
        }
    });
}

#[test]
fn ranges_and_every_top_k_algorithm_order_big_integers_exactly() {
    simulate(2, 3, Settings::default().small_leaves(), async |world| {
        load_numbers(world).await;
        let ascending: Vec<_> = (0..NUMBERS.len()).map(key_of).collect();
        let descending: Vec<_> = ascending.iter().rev().cloned().collect();
        let keys = async |kind| -> Vec<String> {
            let rows = world.rows(1, &query(kind)).await.unwrap();
            rows.iter().map(|row| text(&row.place.key)).collect()
        };
        let indexed = [Algorithm::Auto, Algorithm::Ta, Algorithm::Bpa, Algorithm::Tput];
        for algorithms in [&[Algorithm::Fd][..], &indexed] {
            for (place, number) in NUMBERS.into_iter().enumerate() {
                let from =
                    Range { by: Some("n".into()), from: Some(number.into()), ..Range::default() };
                assert_eq!(keys(QueryKind::Range(from)).await, ascending[place..], "from {number}");
                for &algorithm in algorithms {
                    for (by, is_ascending, wanted) in [
                        ("n", true, &ascending),
                        ("n", false, &descending),
                        ("n * 2 - one", false, &descending),
                    ] {
                        let (k, by) = (place as u32 + 1, by.to_owned());
                        let top_k = TopK { k, by, ascending: is_ascending, algorithm };
                        let found = keys(QueryKind::TopK(top_k.clone())).await;
                        assert_eq!(found, wanted[..=place], "{top_k:?}");
                    }
                }
            }
            world.index_table("t", &["n", "one"]).await;
        }
    });
}

#[test]
fn a_row_with_an_odd_field_has_all_its_others() {
    simulate(3, 3, Settings::default(), async |world| {
        let rows = [
            r#"{"id": 0, "x": NaN, "active": false}"#,
            r#"{"id": 1, "x": -Infinity, "active": true}"#,
            "\u{feff}{\"id\": 2, \"x\": 1.5, \"active\": false}\r\n",
            r#"{"\udead": "\ud800", "id": 9, "id": 3, "x": 1e999, "active": null}"#,
        ];
        let records = rows.iter().enumerate().map(|(at, row)| (format!("k{at}"), row.to_string()));
        world.load(0, &records.collect::<Vec<_>>()).await;
        for _ in ["scanned", "indexed"] {
            for (sql, wanted) in [
                ("SELECT id FROM t WHERE id >= 0", &["0", "1", "2", "3"][..]),
                ("SELECT id FROM t WHERE id = 9", &[]),
                ("SELECT id FROM t WHERE NOT active", &["0", "2"]),
                ("SELECT id FROM t WHERE active = TRUE", &["1"]),
                ("SELECT id FROM t WHERE x IS NULL", &["0"]),
                ("SELECT x FROM t ORDER BY x LIMIT 4", &["NULL", "-9e999", "1.5", "9e999"]),
            ] {
                assert_eq!(cells(world, sql, Join::Auto).await, wanted, "{sql}");
            }
            world.index_table("t", &["id", "x", "active"]).await;
        }
    });
}
