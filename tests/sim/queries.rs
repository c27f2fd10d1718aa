//! Queries against a plain sort of the same rows, also while shards move and rows change.

use std::collections::BTreeSet;

use kruh_messages::Request;
use kruh_proto::{
    ErrorKind, Key, Place, Prefix, Scalar, codec,
    cursor::format_cursor,
    query::{Algorithm, Isolation, Query, QueryKind, Range, Row, TopK},
};

use crate::{
    client::{query, text},
    network::Fate,
    world::{Settings, World, simulate},
};

/// A key, and its row's `n`: few values, so many ties, and sometimes none.
type Table = Vec<(String, Option<i64>)>;

async fn load(world: &World, rows: usize) -> Table {
    let n = || Some(world.random(0..60) as i64 - 30).filter(|n| n % 7 != 0);
    let table: Table = (0..rows).map(|row| (format!("key{row:05}"), n())).collect();
    let json =
        |(key, n): &(String, Option<i64>)| (key.clone(), serde_json::json!({"n": n}).to_string());
    world.load(0, &table.iter().map(json).collect::<Vec<_>>()).await;
    table
}

fn keys(rows: &[Row]) -> Vec<String> {
    rows.iter().map(|row| text(&row.place.key)).collect()
}

fn top_k(k: u32, by: &str, ascending: bool) -> Query {
    query(QueryKind::TopK(TopK { k, by: by.to_owned(), ascending, algorithm: Algorithm::Auto }))
}

fn by_n() -> Range {
    Range { by: Some("n".to_owned()), ..Range::default() }
}

/// A random query, and the keys that it must give.
fn random_query(world: &World, table: &Table) -> (Query, Vec<String>) {
    let coin = || world.random(0..2) == 0;
    let (is_reversed, is_filtered, limit) =
        (coin(), coin(), world.pick(&[0, 1, 5, 100, 5000, 100_000]));
    let mut rows: Table = table
        .iter()
        .filter(|(_, n)| !is_filtered || n.is_some_and(|n| n % 2 == 0))
        .cloned()
        .collect();
    let mut ends = [world.pick(table), world.pick(table)];
    let mut query = match world.random(0..3) {
        0 => {
            rows.retain(|(_, n)| n.is_some());
            rows.sort_by_key(|(key, n)| (n.map(|n| if is_reversed { -n } else { n }), key.clone()));
            top_k(limit as u32, "1 - 2 * n", is_reversed)
        }
        kind => {
            let place = |(key, n): &(String, Option<i64>)| (n.filter(|_| kind == 2), key.clone());
            ends.sort_by_key(place);
            let [from, to] = ends.each_ref().map(|(key, n)| {
                if kind == 2 { n.map(|n| n.to_string()) } else { Some(key.clone()) }
            });
            let is_within = |(key, n): &(String, Option<i64>)| match kind {
                2 => n.is_some() && ends[0].1 <= *n && (ends[1].1.is_none() || *n <= ends[1].1),
                _ => (&ends[0].0..=&ends[1].0).contains(&key),
            };
            let after = Some(world.pick(table)).filter(|(_, n)| coin() && n.is_some());
            rows.retain(|row| {
                is_within(row)
                    && after.as_ref().is_none_or(|after| {
                        row != after && (place(row) < place(after)) == is_reversed
                    })
            });
            rows.sort_by_key(place);
            if is_reversed {
                rows.reverse();
            }
            let cursor = after.clone().filter(|_| kind == 2).map(|(key, n)| {
                format_cursor("n", &Place { value: Scalar::Integer(n.unwrap()), key: key.into() })
            });
            let after = after.filter(|_| kind != 2);
            query(QueryKind::Range(Range {
                cursor,
                by: by_n().by.filter(|_| kind == 2),
                from: from.map(Into::into),
                to: to.map(Into::into),
                after: after.map(|(key, _)| Key::new(key.as_bytes()).unwrap()),
                limit: Some(limit),
                reverse: is_reversed,
                ..Range::default()
            }))
        }
    };
    query.filter = is_filtered.then(|| "n % 2 = 0".to_owned());
    (query, rows.into_iter().map(|(key, _)| key).take(limit as usize).collect())
}

#[test]
fn answers_equal_a_full_sort_while_nodes_come_and_go() {
    simulate(1, 3, Settings::default(), async |world| {
        let table = load(world, 6000).await;
        for turn in 0..90 {
            match turn {
                10 | 20 | 30 => _ = world.join(),
                45 => world.crash(1),
                _ => {}
            }
            let (query, wanted) = random_query(world, &table);
            let found = keys(&world.rows(world.pick(&[0, 2]), &query).await.unwrap());
            assert!(found == wanted, "{query:?} gave {} rows for {}", found.len(), wanted.len());
        }
    });
}

#[test]
fn a_row_that_is_rewritten_during_a_query_does_not_come_twice() {
    simulate(2, 3, Settings::default(), async |world| {
        let table = load(world, 8000).await;
        let query = query(QueryKind::Range(by_n()));
        let first = world.page(0, &query, None).await.unwrap();
        assert!(first.cursor.is_some());
        world.put(0, &keys(&first.rows)[0], r#"{"n": 1000}"#).await.unwrap();
        world.join();
        world.settle().await;

        let found = keys(&world.rest(0, &query, first).await.unwrap());
        assert_eq!(found.len(), table.iter().filter(|(_, n)| n.is_some()).count());
        assert_eq!(found.iter().collect::<BTreeSet<_>>().len(), found.len());
    });
}

#[test]
fn any_node_goes_on_with_a_range_of_keys_that_has_no_snapshot() {
    simulate(3, 4, Settings::default(), async |world| {
        let table = load(world, 12_000).await;
        let by_key =
            Query { isolation: Isolation::Current, ..query(QueryKind::Range(Range::default())) };
        let first = world.page(0, &by_key, None).await.unwrap();
        world.crash(0);
        assert_eq!(world.rest(1, &by_key, first).await.unwrap().len(), table.len());
    });
}

#[test]
fn a_sort_that_outgrows_the_coordinator_is_merged_from_runs_of_several_passes() {
    // Each row counts twice, as a sort key and as a value, so these pass half the budget of 256 MiB.
    const ROWS: usize = 100;
    simulate(4, 1, Settings::default(), async |world| {
        let row =
            |n: usize| (format!("key{n:02}"), format!("{:02}{}", 99 - n, "x".repeat(700_000)));
        for n in 0..ROWS {
            world.load(0, &[row(n)]).await;
        }
        let query =
            query(QueryKind::Range(Range { by: Some("_value".to_owned()), ..Range::default() }));
        let pages = world.pages(0, &query).await.unwrap();
        let found: Vec<_> = pages.iter().flat_map(|page| keys(&page.rows)).collect();
        let rows_read: u64 = pages.iter().map(|page| page.explain.0.rows_read).sum();
        assert_eq!(found, Vec::from_iter((0..ROWS).rev().map(|n| row(n).0)));
        assert!(rows_read >= 3 * ROWS as u64, "{rows_read}");
    });
}

#[test]
fn an_answer_that_lacks_a_shard_is_an_error_unless_that_is_allowed() {
    simulate(5, 2, Settings { replicas: 1, ..Settings::default() }, async |world| {
        load(world, 400).await;
        let left = world.disk(0).stored_records() as usize;
        assert!((1..400).contains(&left));
        world.crash(1);
        for mut query in
            [query(QueryKind::Range(Range::default())), top_k(1000, "length(_key)", false)]
        {
            assert_eq!(world.rows(0, &query).await.unwrap_err().kind(), ErrorKind::Unavailable);
            query.allow_partial = true;
            let pages = world.pages(0, &query).await.unwrap();
            assert!(!pages.last().unwrap().missing.is_empty());
            assert_eq!(pages.iter().map(|page| page.rows.len()).sum::<usize>(), left);
        }
    });
}

#[test]
fn top_k_moves_scores_and_winners_but_not_the_table() {
    simulate(6, 5, Settings::default(), async |world| {
        let rows: Vec<_> = (0..2000)
            .map(|n| (format!("key{n}"), format!(r#"{{"n": {n}, "pad": "{}"}}"#, "x".repeat(500))))
            .collect();
        world.load(0, &rows).await;
        world.settle().await;
        let page = world.page(0, &top_k(3, "n", false), None).await.unwrap();
        assert_eq!(keys(&page.rows), ["key1999", "key1998", "key1997"]);
        let explain = page.explain.0;
        // Two of the rounds take the snapshot, and none asks the catalog's shard.
        assert_eq!((explain.nodes, explain.rounds, explain.rows_read), (5, 4, 2000));
        assert!((1500..3000).contains(&explain.bytes), "{explain:?}");
    });
}

#[test]
fn by_is_a_column_if_any_row_has_it_and_else_an_expression() {
    simulate(7, 3, Settings::default(), async |world| {
        world.put(0, "plain", r#"{"a": 9, "b": 1}"#).await.unwrap();
        assert_eq!(keys(&world.rows(0, &top_k(5, "a-b", false)).await.unwrap()), ["plain"]);
        world.put(0, "named", r#"{"a-b": 0, "width (m)": 2}"#).await.unwrap();
        assert_eq!(keys(&world.rows(0, &top_k(5, "a-b", false)).await.unwrap()), ["named"]);
        assert_eq!(keys(&world.rows(0, &top_k(5, "width (m)", false)).await.unwrap()), ["named"]);
        for (by, unknown) in [("a + c", "c"), ("2019", "2019")] {
            let error = world.rows(0, &top_k(5, by, false)).await.unwrap_err().to_string();
            assert!(error.starts_with(&format!("no row has a column {unknown:?}")), "{error}");
        }
    });
}

#[test]
fn a_sorted_query_starts_again_if_a_node_dies_before_its_first_page() {
    simulate(8, 4, Settings::default(), async |world| {
        load(world, 500).await;
        let query = top_k(400, "n", false);
        let (wanted, mut losses) = (world.rows(0, &query).await.unwrap(), 0..1);
        let lose_one = move |_, _, request: &Request| match request {
            Request::ReadRun(_) if losses.next().is_some() => Fate::Lost,
            _ => Fate::Delivered,
        };
        world.weather(|weather| weather.script = Some(Box::new(lose_one)));
        let page = world.page(0, &query, None).await.unwrap();
        assert_eq!(page.explain.0.rows_read, 2 * 500);
        assert!(world.rest(0, &query, page).await.unwrap() == wanted);
    });
}

#[test]
fn a_filtered_range_judges_its_columns_by_all_its_pages_in_one_pass() {
    simulate(9, 3, Settings::default(), async |world| {
        let table = load(world, 12_000).await;
        world.put(0, "key06000", r#"{"rare": 1}"#).await.unwrap();
        let filtered = |filter: &str| Query {
            filter: Some(filter.to_owned()),
            ..query(QueryKind::Range(Range::default()))
        };
        let rows_read = async |filter| {
            let pages = world.pages(0, &filtered(filter)).await.unwrap();
            assert!(pages.len() >= 3);
            assert_eq!(pages.iter().map(|page| page.rows.len()).sum::<usize>(), table.len());
            pages.iter().map(|page| page.explain.0.rows_read).sum::<u64>()
        };
        assert_eq!(rows_read("rare = 1 OR TRUE").await, rows_read("n = 1 OR TRUE").await);
        let first_by_key =
            Range { by: Some("_key".to_owned()), limit: Some(2), ..Range::default() };
        for range in [Range::default(), first_by_key] {
            let misspelt = Query { kind: QueryKind::Range(range), ..filtered("m IS NULL") };
            let error = world.pages(0, &misspelt).await.map(drop).unwrap_err();
            assert!(error.to_string().starts_with(r#"no row has a column "m""#), "{error}");
        }
    });
}

#[test]
fn a_cursor_that_cuts_the_ring_into_very_many_parts_is_refused() {
    simulate(10, 1, Settings::default(), async |world| {
        load(world, 10).await;
        let range = Query { allow_partial: true, ..query(QueryKind::Range(Range::default())) };
        let page_without = async |shards: u64| {
            let tiny = |number: u64| Prefix::try_from((number << 50, 48)).unwrap();
            let missing: Vec<_> = (0..shards).map(tiny).collect();
            // These are the fields of a scan's cursor, from its very start.
            let cursor =
                (0_u32, None::<u64>, false, None::<u64>, missing, None::<Place>, 0_u32, None::<()>);
            world.page(0, &range, Some(codec::encode(&cursor))).await
        };
        assert_eq!(page_without(1).await.unwrap().rows.len(), 10);
        let error = page_without(4000).await.map(drop).unwrap_err();
        assert!(error.to_string().contains("too many parts of the ring"), "{error}");
    });
}
