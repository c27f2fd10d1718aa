//! A statement's memory and time are bounded, and it stops when its client leaves.

use std::time::Duration;

use futures::future::join;
use kruh_messages::Request as PeerRequest;
use kruh_proto::{
    ErrorKind,
    client::{self, Operation},
    query::{Algorithm, Query, QueryKind, TopK},
    select::{Join, Request, Select},
};
use tokio::time::{sleep, timeout};

use super::{Twins, joined, select, sent};
use crate::{
    client::query,
    network::Fate,
    script::{Kind, Log},
    world::{Settings, World, simulate},
};

fn within(kibibytes: u64, select: Select) -> Select {
    Select { memory_bytes: Some(kibibytes << 10), ..select }
}

/// Each task then takes so long that a statement of a few rounds outlasts a client's timeout.
fn slow_down(world: &World) {
    world.weather(|weather| weather.delay = Duration::from_millis(150));
}

const SLOW: &str =
    "SELECT count(*) FROM a JOIN a b USING (id) JOIN a c USING (id) JOIN a d USING (id)";

fn count(log: &Log, is_counted: impl Fn(&PeerRequest) -> bool) -> usize {
    sent(log).iter().filter(|request| is_counted(request)).count()
}

async fn until_released(world: &World, log: &Log) {
    let is_release = |request: &_| matches!(request, PeerRequest::Release(_));
    world
        .until(async || (count(log, is_release) >= 2).then_some(()).ok_or("rows are still held"))
        .await;
}

#[test]
fn what_outgrows_its_budget_takes_another_way_or_fails_clearly() {
    simulate(1, 4, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 3000), ("few", 10)]).await;
        let join = "SELECT count(*), sum(b.n) FROM a JOIN a b USING (id)";
        assert!(twins.agree(0, select(join)).await.explain.plan.contains("broadcast"));
        assert!(twins.agree(0, within(200, select(join))).await.explain.plan.contains("rehash"));
        // The few rows are first brought to the asked node, in the hope of an index.
        let left = within(200, select("SELECT few.id, a.id, a.s FROM few LEFT JOIN a USING (n)"));
        assert!(twins.agree(0, left).await.explain.plan.contains("rehash"));
        let sorted =
            twins.agree(0, within(256, select("SELECT id FROM a ORDER BY m DESC, id"))).await;
        assert!(sorted.explain.rows_read >= 3 * 3000, "{:?}", sorted.explain);

        // Only one of the two stages sorts, and the other must still give all its rows.
        let both = "SELECT count(*) FROM (SELECT id FROM a ORDER BY m, id LIMIT 2900) WHERE id IN (SELECT id FROM a)";
        twins.agree(0, within(256, select(both))).await;
        for sql in [join, "SELECT id, count(*) FROM a GROUP BY id", "SELECT DISTINCT id FROM a"] {
            twins.agree(1, within(16, select(sql))).await;
        }
        let error =
            world.sql(1, within(16, joined(join, Join::Broadcast))).await.map(drop).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid
                && error.to_string().contains("is too large: a broadcast"),
            "{error}"
        );
        let greedy = world.sql(1, within(1 << 20, select("SELECT 1"))).await.unwrap_err();
        assert!(greedy.to_string().contains("at most 256 MiB"), "{greedy}");
    });
}

#[test]
fn a_rehash_leaves_most_rows_without_a_match_where_they_are() {
    simulate(7, 5, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 3000), ("few", 100)]).await;
        let rehashed = async |sql| {
            let log = world.lose(|_, _, _| false);
            twins.agree(0, joined(sql, Join::Rehash)).await;
            let rows = |request| match request {
                PeerRequest::Append(append) => append.rows.len(),
                _ => 0,
            };
            sent(&log).into_iter().map(rows).sum::<usize>()
        };
        // Each side has 100 rows with a match, and a filter lets about one in a hundred of the others through.
        let rows = rehashed("SELECT a.id, few.n FROM a JOIN few USING (id)").await;
        assert!(rows <= 2 * 100 + 2900 / 50, "{rows}");
        // Four fifths of the rows meet at another node than their keeper.
        let rows = rehashed("SELECT a.id, few.n FROM a LEFT JOIN few USING (id)").await;
        assert!(rows > 3000 / 2, "{rows}");
    });
}

#[test]
fn a_long_statement_reports_progress_until_its_deadline() {
    simulate(2, 3, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 20)]).await;
        slow_down(world);
        let started = world.now();
        let answered = twins.agree(0, joined(SLOW, Join::Rehash)).await;
        assert!(world.now() - started > world.settings().timeout && answered.empty_pages >= 3);

        let log = world.lose(|_, _, _| false);
        let hurried = Select { deadline_ms: Some(1500), ..joined(SLOW, Join::Rehash) };
        let error = world.sql(0, hurried).await.unwrap_err();
        assert!(error.to_string().contains("its deadline of 1s 500ms"), "{error}");
        until_released(world, &log).await;
    });
}

#[test]
fn the_work_stops_when_the_client_closes_or_does_not_come_back() {
    simulate(3, 3, Settings::default(), async |world| {
        Twins::new(world, &[("a", 20)]).await;
        slow_down(world);
        let is_task = |request: &_| matches!(request, PeerRequest::RunTask(_));
        let whole = world.lose(|_, _, _| false);
        world.sql(0, joined(SLOW, Join::Rehash)).await.unwrap();
        until_released(world, &whole).await;
        for closes in [true, false] {
            let log = world.lose(|_, _, _| false);
            let start = Request::Start(joined(SLOW, Join::Rehash));
            let mut cursor = world.sql_page(0, start).await.unwrap().next.unwrap();
            while count(&log, |request| matches!(request, PeerRequest::HoldRows(_))) == 0 {
                cursor = world.sql_page(0, Request::Next(cursor)).await.unwrap().next.unwrap();
            }
            if closes {
                world.sql_page(0, Request::Close(cursor)).await.unwrap();
            }
            let left_at = world.now();
            until_released(world, &log).await;
            assert_eq!(world.now() - left_at < Duration::from_secs(3), closes);
            assert!(count(&log, is_task) <= count(&whole, is_task) / 2);
            let error = world.sql_page(0, Request::Next(cursor)).await.unwrap_err();
            assert!(error.to_string().contains("no longer runs"), "{error}");
        }
    });
}

/// Drops a request whose scans hang, as a node does when its client hangs up. The node must then soon send what
/// `frees` the statement's resources.
fn assert_freed_when_its_client_leaves(request: Request, frees: fn(&PeerRequest) -> bool) {
    simulate(3, 5, Settings::default(), async |world| {
        Twins::new(world, &[("a", 20)]).await;
        world.until_tidy().await;
        let log = world.script(|_, _, kind| match kind {
            Kind::Scan => Fate::Late(Duration::from_secs(60)),
            _ => Fate::Delivered,
        });
        let request = client::Request { timeout_ms: 30_000, operation: Operation::Select(request) };
        let ask = world.on_node(0, async move |node| {
            timeout(Duration::from_millis(500), node.serve_client(request, None)).await.ok()
        });
        let is_freed = || log.requests(|_, _, _| true).iter().any(frees);
        let is_freed_early = async {
            sleep(Duration::from_millis(400)).await;
            is_freed()
        };
        assert_eq!(join(ask, is_freed_early).await, (Some(None), false));
        let left_at = world.now();
        world.until(async || is_freed().then_some(()).ok_or("it runs on")).await;
        assert!(world.now() - left_at < Duration::from_secs(3));
    });
}

#[test]
fn a_query_frees_its_snapshot_when_its_client_leaves_before_the_first_page() {
    let start = Request::Start(select("SELECT count(*) FROM a"));
    assert_freed_when_its_client_leaves(start, |request| {
        matches!(request, PeerRequest::DropCut(_))
    });
}

#[test]
fn a_change_frees_its_tables_when_its_client_leaves() {
    let change = Request::Change(select("DELETE FROM a WHERE id IS NOT NULL"));
    assert_freed_when_its_client_leaves(change, |request| {
        matches!(request, PeerRequest::Resolve(_))
    });
}

#[test]
fn rows_are_held_for_a_slow_reader_and_not_for_a_node_that_has_died() {
    simulate(4, 3, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 300)]).await;
        let sql = format!("SELECT a.id, b.id, '{}' FROM a JOIN a b USING (n)", "-".repeat(4000));
        let first = world.sql_start(0, joined(&sql, Join::Rehash)).await;
        sleep(Duration::from_secs(60)).await;
        twins.check(&sql, &world.sql_rest(0, first).await.unwrap());

        world.sql_start(0, joined(&sql, Join::Rehash)).await;
        world.crash(0);
        world.restart(0);
        let log = world.lose(|_, _, _| false);
        sleep(Duration::from_secs(60)).await;
        // A node asks about its rows for as long as it holds them.
        let enquiries = count(&log, |request| matches!(request, PeerRequest::IsRunning(_)));
        assert!((2..=6).contains(&enquiries), "{enquiries}");
    });
}

#[test]
fn statements_that_nobody_reads_make_way_for_new_ones() {
    simulate(5, 1, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 70)]).await;
        let mut unread = Vec::new();
        for _ in 0..64 {
            unread.push(world.sql_start(0, select("SELECT a.id FROM a, a b")).await);
        }
        // A top-k query takes none of the statements' turns.
        let top_k = TopK { k: 3, by: "id".into(), ascending: true, algorithm: Algorithm::Fd };
        let top_k = Query { table: "a".parse().unwrap(), ..query(QueryKind::TopK(top_k)) };
        assert_eq!(world.rows(0, &top_k).await.unwrap().len(), 3);
        sleep(Duration::from_secs(10)).await;
        twins.agree(0, select("SELECT count(*) FROM a")).await;
        assert_eq!(world.sql_rest(0, unread.pop().unwrap()).await.unwrap().rows.len(), 4900);
        assert!(world.sql_rest(0, unread.remove(0)).await.is_err());
    });
}

#[test]
fn a_short_statement_cannot_grow_without_bound() {
    simulate(6, 1, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 100)]).await;
        let (long, uses) = ("x".repeat(20_000), vec!["v"; 5000].join(","));
        let names = Vec::from_iter((0..3000).map(|n| format!("c{n}"))).join("+");
        for (sql, cause) in [
            (format!("SELECT '{long}' AS v FROM a WHERE n IN ({uses})"), "too long"),
            (format!("SELECT {long} AS v FROM a WHERE n IN ({uses})"), "too long"),
            (format!("SELECT n AS v FROM a {long} WHERE n IN ({uses})"), "too long"),
            (format!("SELECT {names} FROM a"), "at most 2000 columns"),
        ] {
            let error = world.sql(0, select(&sql)).await.map(drop).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        // The filter makes megabytes of each row, which is more than a look-up may do at once.
        let large = format!("{}b.id{}", "hex(".repeat(20), ")".repeat(20));
        let keys = Vec::from_iter((10..30).map(|n| format!("'k{n:05}'"))).join(",");
        let sql =
            format!("SELECT b._key FROM a b WHERE b._key IN ({keys}) AND length({large}) > 0");
        assert!(twins.agree(0, select(&sql)).await.explain.plan.starts_with("scan"));
    });
}
