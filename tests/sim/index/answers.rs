//! An index changes no answer, and makes a query read little.

use std::collections::{BTreeMap, BTreeSet};

use kruh_proto::{
    ErrorKind, Place, Scalar,
    cursor::format_cursor,
    query::{Algorithm, Query, QueryKind, Range, Row, TopK},
    report::Explain,
};
use serde_json::{Map, Value, json};

use super::by;
use crate::{
    client::{key, query, text},
    world::{Settings, World, simulate},
};

const SCORES: [&str; 9] = [
    "a",
    "B",
    "a + b",
    "0.7 * a - 0.3 * b",
    "(a + 3) / -7 - 2 * 3 * b",
    "-a",
    "a + 0 * b + a",
    "min(a, b)",
    "sqrt(a) + max(b, 1)",
];
const FILTERS: [&str; 14] = [
    "a = 3",
    "3 > a AND b >= -2",
    "a BETWEEN -2 AND 2.5",
    "b IN (1, 2, 'apple', NULL)",
    "a < -10 OR a > 9007199254740992",
    "a = 1 OR b = 1",
    "a IS NULL AND b <= 0",
    "NOT a > 0",
    "b LIKE 'aP%'",
    "a LIKE '1%'",
    "b > 'x'",
    "a % 2 = 0",
    "_key IN ('key0001', 'key0002', 'none') AND a IS NOT NULL",
    "_key >= 'key0390'",
];

fn top_k(k: u32, by: &str, ascending: bool, algorithm: Algorithm) -> Query {
    query(QueryKind::TopK(TopK { k, by: by.to_owned(), ascending, algorithm }))
}

/// Many ties, and some of everything that a column can hold.
fn cell(world: &World) -> Value {
    let small = world.random(0..25) as i64 - 12;
    match world.random(0..20) {
        0 => Value::Null,
        1 => json!(small as f64 / 4.0),
        2 => json!(small.signum() * (1 << 53) + small),
        3 => json!(world.pick(&["apple", "Apricot", "", "12 monkeys", "a\0b"])),
        4 => json!(format!("{}{small}", "x".repeat(511))),
        _ => json!(small),
    }
}

fn row(world: &World) -> String {
    let names =
        ["a", "b", "A"].into_iter().filter(|&name| (world.random(0..12) > 0) != (name == "A"));
    Value::Object(names.map(|name| (name.to_owned(), cell(world))).collect::<Map<_, _>>())
        .to_string()
}

fn random_query(world: &World, rows: u64) -> Query {
    let (coin, limit) = (|| world.random(0..2) == 0, world.pick(&[0, 1, 3, 20, 1000]));
    let some_key = || format!("key{:04}", world.random(0..rows));
    let mut asked = if coin() {
        top_k(limit, world.pick(&SCORES), coin(), Algorithm::Auto)
    } else {
        let column = world.pick(&[Some("a"), Some("A"), Some("\"b\""), Some("_key"), None]);
        let long = "x".repeat(511) + "-11";
        let bounds = match column {
            None | Some("_key") => [some_key(), "key0300".to_owned()],
            _ => world
                .pick(&[["-3", "2.25"], ["5", "5"], ["7", "apple"], ["b", &long]])
                .map(str::to_owned),
        };
        let [from, to] = bounds.clone().map(|bound| coin().then(|| bound.into()));
        let is_reversed = column.is_none_or(|column| column == "_key") && bounds[0] > bounds[1];
        let start = (world.random(0..3) == 0).then(some_key);
        let cursor = column.zip(start.clone()).map(|(column, key)| {
            let value = if column == "_key" { key.clone() } else { world.pick(&bounds) };
            let value = Scalar::number_or_text(value.into());
            format_cursor(column, &Place { value, key: key.into() })
        });
        query(QueryKind::Range(Range {
            by: column.map(str::to_owned),
            from: from.filter(|_| !is_reversed),
            to,
            prefix: world.pick(&[None, None, None, Some("a"), Some("key01")]).map(Into::into),
            text: false,
            after: start.filter(|_| column.is_none()).map(|start| key(&start)),
            cursor,
            limit: coin().then_some(limit.into()),
            reverse: coin(),
        }))
    };
    asked.filter = coin().then(|| world.pick(&FILTERS).to_owned());
    asked
}

impl World {
    async fn explained(&self, host: usize, asked: &Query) -> (Vec<Row>, Explain) {
        let page =
            self.page(host, asked, None).await.unwrap_or_else(|error| panic!("{asked:?}: {error}"));
        let explain = page.explain.0.clone();
        (self.rest(host, asked, page).await.unwrap(), explain)
    }
}

fn keys(rows: &[Row]) -> Vec<String> {
    rows.iter().map(|row| text(&row.place.key)).collect()
}

#[test]
fn every_plan_gives_the_answer_of_a_scan() {
    const ROWS: u64 = 400;
    simulate(1, 3, Settings::default().small_leaves(), async |world| {
        let rows = || (0..ROWS).map(|n| (format!("key{n:04}"), row(world))).collect::<Vec<_>>();
        // One index is built from the table, and the others follow it through a rewrite.
        world.load(0, &rows()).await;
        world.create_index("b").await;
        world.create_index("_key").await;
        world.load(1, &rows()).await;
        world.create_index("a").await;
        let mut plans = BTreeMap::<_, usize>::new();
        for turn in 0..400 {
            if turn == 100 {
                world.join();
            }
            let (mut asked, host) = (random_query(world, ROWS), world.pick(&[0, 1, 2]));
            // A partial answer uses no index.
            let (wanted, _) =
                world.explained(host, &Query { allow_partial: true, ..asked.clone() }).await;
            for algorithm in [Algorithm::Auto, Algorithm::Ta, Algorithm::Bpa, Algorithm::Tput] {
                match &mut asked.kind {
                    QueryKind::TopK(top_k)
                        if algorithm != Algorithm::Tput || !top_k.by.contains(',') =>
                    {
                        top_k.algorithm = algorithm;
                    }
                    _ if algorithm != Algorithm::Auto => continue,
                    _ => {}
                }
                let (found, explain) = world.explained(host, &asked).await;
                assert_eq!(keys(&found), keys(&wanted), "{asked:?} by {explain:?}");
                *plans.entry(explain.plan).or_default() += 1;
            }
        }
        assert!(["index", "ta", "bpa", "tput"].iter().all(|plan| plans[*plan] > 100), "{plans:?}");
    });
}

#[test]
fn a_query_reads_in_proportion_to_its_answer() {
    simulate(2, 3, Settings::default(), async |world| {
        let row = |n: u64| {
            let row =
                json!({"a": n, "b": n + world.random(0..40), "against": 20_000 - n, "flag": n % 2});
            (format!("key{n}"), row.to_string())
        };
        world.load(0, &(0..20_000).map(row).collect::<Vec<_>>()).await;
        for column in ["a", "b", "against", "flag"] {
            world.create_index(column).await;
        }
        let bounded = Range {
            by: Some("a".into()),
            from: Some("500".into()),
            to: Some("599".into()),
            ..Range::default()
        };
        let filtered = |filter: &str, asked| Query { filter: Some(filter.to_owned()), ..asked };
        for (asked, plan, rows) in [
            (query(QueryKind::Range(bounded)), "index", 100),
            (top_k(10, "a", false, Algorithm::Auto), "index", 10),
            (top_k(10, "flag", false, Algorithm::Auto), "index", 10),
            (top_k(10, "a + b", true, Algorithm::Auto), "bpa", 10),
            (
                filtered("flag = 1 AND b < 50", top_k(5, "a * a", false, Algorithm::Auto)),
                "index",
                5,
            ),
            (filtered("a BETWEEN 7 AND 9", query(QueryKind::Range(Range::default()))), "index", 3),
        ] {
            let (found, explain) = world.explained(1, &asked).await;
            assert_eq!((&*explain.plan, found.len()), (plan, rows), "{asked:?}");
            assert!(explain.rows_read < 700, "{asked:?}: {explain:?}");
        }
        // Every row has the same sum, so the lists tell nothing.
        let (_, explain) =
            world.explained(1, &top_k(10, "a + against", false, Algorithm::Auto)).await;
        assert!(
            explain.plan == "fd" && (20_001..28_000).contains(&explain.rows_read),
            "{explain:?}"
        );

        for (asked, cause) in [
            (
                top_k(1, "a * b", false, Algorithm::Ta),
                "ta cannot be used: the score is not monotone",
            ),
            (top_k(1, "a - a / 2", false, Algorithm::Bpa), "not monotone"),
            (top_k(1, "min(a, b)", false, Algorithm::Tput), "not a weighted sum"),
            (top_k(1, "a + _value", false, Algorithm::Ta), "no index on \"_value\""),
            (
                filtered("flg = 1 OR a > 5", top_k(1, "a", false, Algorithm::Auto)),
                "did you mean \"flag\"",
            ),
        ] {
            let error = world.page(0, &asked, None).await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::Invalid && error.to_string().contains(cause),
                "{error}"
            );
        }
    });
}

#[test]
fn large_rows_come_in_several_pages_by_any_plan() {
    simulate(4, 1, Settings::default(), async |world| {
        world.create_index("n").await;
        world.create_index("long").await;
        for n in 0..24 {
            let long = format!("{}{:02}", "x".repeat(600), 99 - n);
            let row = json!({"n": n / 2, "long": long, "pad": "x".repeat(900_000)});
            world.load(0, &[(format!("key{n:02}"), row.to_string())]).await;
        }
        for (asked, plan) in [
            (by("long"), "index"),
            (top_k(23, "n", false, Algorithm::Auto), "fd"),
            (top_k(23, "n", true, Algorithm::Ta), "ta"),
        ] {
            let page = world.page(0, &asked, None).await.unwrap();
            assert!(page.cursor.is_some() && page.explain.0.plan == plan);
            let found = keys(&world.rest(0, &asked, page).await.unwrap());
            assert_eq!(found.iter().collect::<BTreeSet<_>>().len(), found.len());
            let mut scanned = Query { allow_partial: true, ..asked };
            if let QueryKind::TopK(top_k) = &mut scanned.kind {
                top_k.algorithm = Algorithm::Fd;
            }
            assert_eq!(found, keys(&world.rows(0, &scanned).await.unwrap()));
        }
    });
}

#[test]
fn a_row_with_many_spellings_of_a_column_is_indexed_but_not_written_again() {
    simulate(5, 1, Settings::default(), async |world| {
        let spelling = |n: usize| {
            "spelt"
                .char_indices()
                .map(
                    |(at, letter)| {
                        if n >> at & 1 == 1 { letter.to_ascii_uppercase() } else { letter }
                    },
                )
                .collect()
        };
        let row = Value::Object((0..32).map(|n| (spelling(n), json!(n))).collect()).to_string();
        world.put(0, "k", &row).await.unwrap();
        world.create_index("spelt").await;
        let (found, explain) = world.explained(0, &by("SPELT")).await;
        assert_eq!(
            (&*explain.plan, found.len(), &found[0].place.value),
            ("index", 1, &Scalar::Integer(31))
        );
        assert_eq!(world.put(0, "k", &row).await.unwrap_err().kind(), ErrorKind::Invalid);
    });
}

#[test]
fn a_damaged_cursor_is_answered_or_refused() {
    simulate(6, 1, Settings::default(), async |world| {
        let row = |n: usize| {
            (format!("key{n}"), json!({"n": n % 2, "pad": "x".repeat(1 << 20)}).to_string())
        };
        world.load(0, &(0..9).map(row).collect::<Vec<_>>()).await;
        world.create_index("n").await;
        let asked = by("n");
        let cursor = world.page(0, &asked, None).await.unwrap().cursor.unwrap();
        let mut refused = 0;
        for at in 0..cursor.len() {
            let mut damaged = cursor.to_vec();
            damaged[at] = world.pick(&[0, 1, 0x40, 0xff]);
            if let Err(error) = world.page(0, &asked, Some(damaged.into())).await {
                assert!(error.kind() != ErrorKind::OutcomeUnknown, "byte {at}: {error}");
                refused += 1;
            }
        }
        assert!(refused > 10);
    });
}

#[test]
fn a_hyphenated_column_that_one_row_has_is_not_taken_for_a_difference() {
    simulate(7, 3, Settings::default(), async |world| {
        let row = |n: usize| (format!("key{n}"), json!({"a": n, "b": 1}).to_string());
        world.load(0, &(0..500).map(row).collect::<Vec<_>>()).await;
        world.create_index("a").await;
        world.create_index("b").await;
        let asked = top_k(1, "a-b", false, Algorithm::Auto);
        assert_eq!(keys(&world.rows(0, &asked).await.unwrap()), ["key499"]);
        world.put(0, "named", r#"{"a-b": 0}"#).await.unwrap();
        assert_eq!(keys(&world.rows(0, &asked).await.unwrap()), ["named"]);
    });
}
