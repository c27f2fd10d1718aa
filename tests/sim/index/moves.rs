//! Queries through an index, while their rows are rewritten.

use std::{cell::Cell, collections::BTreeSet, ops::Range, time::Duration};

use futures::future::{join, join_all};
use kruh_messages::{Request, index::TrieSteps};
use kruh_proto::{
    Scalar,
    client::{Answer, Operation},
    query::{Algorithm, Query, QueryKind, Row, TopK},
    select::{self, Select, Tuple},
};
use serde_json::json;
use tokio::time::sleep;

use super::by;
use crate::{
    client::{query, text},
    network::Fate,
    world::{Settings, World, simulate},
};

const LEADERS: usize = 5;

/// So long that a cursor would grow quickly if it held keys.
fn long_key(n: usize) -> String {
    format!("{n:0100}")
}

fn numbered(rows: Range<usize>, value: impl Fn(usize) -> String) -> Vec<(String, String)> {
    rows.map(|n| (long_key(n), value(n))).collect()
}

fn numbers(rows: &[Row]) -> Vec<usize> {
    rows.iter().map(|row| text(&row.place.key).parse().unwrap()).collect()
}

#[test]
fn a_long_range_gives_each_row_once_as_it_was_and_its_cursor_does_not_grow() {
    const ROWS: usize = 13_000;
    simulate(1, 4, Settings::default(), async |world| {
        world.load(0, &numbered(0..ROWS, |n| json!({"n": n}).to_string())).await;
        world.create_index("n").await;
        let first = world.page(0, &by("n"), None).await.unwrap();
        let second = world.page(0, &by("n"), first.cursor.clone()).await.unwrap();
        let size = |cursor: &Option<bytes::Bytes>| cursor.as_ref().unwrap().len();
        assert!(size(&second.cursor) < size(&first.cursor) + 100);

        let returned = first.rows.len() + second.rows.len();
        let touched = numbered(returned..ROWS, |n| json!({"n": n, "touched": true}).to_string());
        world.load(0, &touched).await;
        for moved in [0..20, 4000..4020, 8000..8020] {
            world.load(0, &numbered(moved, |n| json!({"n": n + ROWS}).to_string())).await;
        }

        let rest = world.rest(0, &by("n"), second).await.unwrap();
        assert!(!rest.iter().any(|row| text(&row.value).contains("touched")));
        assert!(numbers(&[first.rows, rest].concat()).into_iter().eq(0..ROWS));
    });
}

#[test]
fn a_row_whose_write_was_under_way_does_not_come_twice() {
    const ROWS: usize = 4200;
    const MOVED: Range<usize> = 4000..4090;
    simulate(2, 4, Settings::default(), async |world| {
        world.load(0, &numbered(0..ROWS, |n| json!({"n": n}).to_string())).await;
        world.create_index("n").await;
        world.create_index("other").await;
        // The new entries are in the first index before the query starts, and the rows wait for
        // those in the second.
        let delay = |_, _, request: &Request| match request {
            Request::TrieSteps(TrieSteps { index: 2.., .. }) => {
                Fate::Late(Duration::from_millis(800))
            }
            _ => Fate::Delivered,
        };
        world.weather(|weather| weather.script = Some(Box::new(delay)));
        let moved = numbered(MOVED, |n| json!({"n": n + ROWS, "other": 1}).to_string());
        let read = async {
            sleep(Duration::from_millis(200)).await;
            let first = world.page(0, &by("n"), None).await.unwrap();
            world.weather(|weather| weather.script = None);
            first
        };
        let (first, ()) = join(read, world.load(0, &moved)).await;
        assert!(numbers(&first.rows).iter().any(|n| MOVED.contains(n)), "no write was under way");

        let mut found = numbers(&world.rest(0, &by("n"), first).await.unwrap());
        found.sort_unstable();
        assert!(found.into_iter().eq(0..ROWS));
    });
}

/// Asks until each way has been tried often, while the leaders' scores keep changing.
async fn check_leaders(world: &World, score: impl Fn(u64) -> u64) {
    let row = |score: u64| json!({"a": score, "b": score}).to_string();
    let leaders: BTreeSet<_> = (0..LEADERS).map(|n| format!("leader{n}")).collect();
    let mut rows: Vec<_> = (0..300).map(|n| (format!("key{n}"), row(n))).collect();
    rows.extend(leaders.iter().map(|leader| (leader.clone(), row(score(0)))));
    world.load(0, &rows).await;
    world.create_index("a").await;
    world.create_index("b").await;

    let (turn, is_over) = (Cell::new(0), Cell::new(false));
    let write = async |leader: &String| {
        while !is_over.get() {
            turn.update(|turn| turn + 1);
            world.put(1, leader, &row(score(turn.get()))).await.unwrap();
            sleep(world.millis(1..100)).await;
        }
    };
    let top = |by: &str, algorithm| {
        let (k, by) = (LEADERS as u32, by.to_owned());
        query(QueryKind::TopK(TopK { k, by, ascending: false, algorithm }))
    };
    let read = async {
        for _ in 0..25 {
            for (asked, plan) in [
                (top("a", Algorithm::Auto), "index"),
                (top("a + b", Algorithm::Auto), "bpa"),
                (top("a + b", Algorithm::Ta), "ta"),
                (top("a + b", Algorithm::Tput), "tput"),
                (top("a", Algorithm::Fd), "fd"),
                (Query { filter: Some("b > 999".into()), ..top("a", Algorithm::Auto) }, "index"),
            ] {
                let page = world.page(0, &asked, None).await.unwrap();
                let found: BTreeSet<_> = page.rows.iter().map(|row| text(&row.place.key)).collect();
                assert_eq!((&found, &*page.explain.0.plan), (&leaders, plan), "{asked:?}");
                let is_ranked = |row: &Row, next: &Row| row.place.value >= next.place.value;
                assert!(page.rows.is_sorted_by(is_ranked));
            }
            let found = texts_of(world, "SELECT _key FROM t ORDER BY a DESC LIMIT 5").await;
            assert_eq!(found, leaders);
        }
        is_over.set(true);
    };
    join(read, join_all(leaders.iter().map(write))).await;
}

/// The texts in the answer to a statement that must use an index.
async fn texts_of(world: &World, sql: &str) -> BTreeSet<String> {
    let mut request = select::Request::Start(Select { sql: sql.to_owned(), ..Select::default() });
    let mut texts = BTreeSet::new();
    loop {
        let Ok(Answer::Selected(page)) = world.ask(0, Operation::Select(request)).await else {
            panic!("{sql} failed")
        };
        for value in page.rows.iter().flat_map(|row| Tuple::unpack(&row.0).unwrap()) {
            let Scalar::Text(value) = value else { panic!("{value:?}") };
            texts.insert(text(&value));
        }
        let Some(cursor) = page.next else {
            assert!(page.explain.0.plan.contains("index"), "{:?}", page.explain);
            return texts;
        };
        request = select::Request::Next(cursor);
    }
}

#[test]
fn leaders_whose_scores_rise_stay_in_the_top() {
    simulate(3, 4, Settings::default().small_leaves(), async |world| {
        check_leaders(world, |turn| 1000 + turn).await;
    });
}

#[test]
fn leaders_whose_scores_fall_stay_in_the_top() {
    simulate(4, 4, Settings::default().small_leaves(), async |world| {
        check_leaders(world, |turn| 1_000_000 - turn).await;
    });
}
