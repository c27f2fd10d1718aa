//! Statements while nodes fail, messages are lost and rows change.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kruh_messages::{
    Request as PeerRequest,
    engine::{Append, RunTask},
};
use kruh_proto::{
    ErrorKind, Scalar, codec,
    query::{QueryKind, Range},
    select::{Join, Request, Select},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Twins, generate::Generator, joined, select, sent};
use crate::{
    client::query,
    network::Fate,
    script::Kind,
    world::{Settings, simulate},
};

#[test]
fn without_a_snapshot_a_broadcast_join_outlasts_a_crash_and_a_rehashed_one_says_that_it_did_not() {
    simulate(1, 5, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 2500), ("b", 50)]).await;
        // The rows are wide, so that the answer takes many rounds.
        let sql = format!("SELECT a.id, b.id, '{}' FROM a JOIN b USING (n)", "-".repeat(4000));
        let select = |join| Select {
            isolation: kruh_proto::query::Isolation::Current,
            ..joined(&sql, join)
        };
        let broadcast = world.sql_start(0, select(Join::Broadcast)).await;
        let rehashed = world.sql_start(0, select(Join::Rehash)).await;
        (1..3).for_each(|host| world.crash(host));
        world.restart(1);
        world.restart(2);
        world.settle().await;
        world.crash(3);

        twins.check(&sql, &world.sql_rest(0, broadcast).await.unwrap());
        let error = world.sql_rest(0, rehashed).await.map(drop).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("lost a node half-way"), "{error}");
    });
}

#[test]
fn a_range_by_a_column_and_an_order_by_meet_crashes_alike() {
    simulate(8, 5, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("t", 12_000)]).await;
        let sql = "SELECT _key FROM t WHERE n IS NOT NULL ORDER BY n, _key";
        let range = query(QueryKind::Range(Range { by: Some("n".to_owned()), ..Range::default() }));
        let start = async || {
            let (records, rows) =
                tokio::join!(biased; world.page(0, &range, None), world.sql_start(0, select(sql)));
            (records.unwrap(), rows)
        };
        let finish = async |(records, rows)| {
            let records = world.rest(0, &range, records).await;
            let keys = records.map(|records| {
                Vec::from_iter(records.into_iter().map(|it| vec![Scalar::Text(it.place.key)]))
            });
            let rows = world.sql_rest(0, rows).await.map(|answered| answered.rows);
            [keys, rows].map(|answer| answer.map_err(|error| error.kind()))
        };
        let whole = [Ok(twins.wanted(sql)), Ok(twins.wanted(sql))];

        // A keeper dies while the table is read.
        let log = world.script(|_, to, kind| match (to, kind) {
            (1, Kind::Scan) => Fate::Lost,
            _ => Fate::Delivered,
        });
        let crash = async {
            world.until_sent(&log, |_, to, kind| (to, kind) == (1, Kind::Scan)).await;
            world.crash(1);
        };
        let (started, ()) = tokio::join!(biased; start(), crash);
        assert!(finish(started).await == whole);
        world.settle().await;

        // A keeper dies when the clients have their first rows.
        let started = start().await;
        world.crash(2);
        assert!(finish(started).await == whole);
        world.settle().await;

        // The node that was asked dies.
        let started = start().await;
        world.crash(0);
        world.restart(0);
        world.settle().await;
        assert!(
            finish(started).await == [Err(ErrorKind::Unavailable), Err(ErrorKind::Unavailable)]
        );
    });
}

#[test]
fn rows_that_may_have_been_rehashed_are_not_sent_twice() {
    simulate(2, 4, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 200), ("b", 50)]).await;
        let mut troubles = vec![(false, Fate::Busy), (true, Fate::Lost), (true, Fate::Busy)];
        let attempts = Arc::new(Mutex::new(BTreeSet::new()));
        let seen = attempts.clone();
        let script = move |_, _, request: &_| {
            let (is_add, attempt) = match request {
                PeerRequest::Append(Append { attempt, .. }) => (true, *attempt),
                PeerRequest::RunTask(RunTask(task)) => (false, task.attempt),
                _ => return Fate::Delivered,
            };
            // One for each attempt.
            let is_due =
                |(is_for_add, _): &mut _| *is_for_add == is_add && seen.lock().insert(attempt);
            troubles.pop_if(is_due).map_or(Fate::Delivered, |(_, fate)| fate)
        };
        world.weather(|weather| weather.script = Some(Box::new(script)));
        let sql = "SELECT a.id, b.id FROM a LEFT JOIN b USING (n)";
        twins.agree(0, joined(sql, Join::Rehash)).await;
        assert_eq!(attempts.lock().len(), 3);
    });
}

#[test]
fn a_node_that_holds_rehashed_rows_and_is_busy_for_a_moment_ends_no_statement() {
    simulate(9, 3, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 2500), ("b", 50)]).await;
        let sql = format!("SELECT a.id, b.id, '{}' FROM a JOIN b USING (n)", "-".repeat(4000));
        let first = world.sql_start(0, joined(&sql, Join::Rehash)).await;
        let mut refusals = 0..2;
        let log = world.script(move |_, _, kind| match kind {
            Kind::Scan if refusals.next().is_some() => Fate::Busy,
            _ => Fate::Delivered,
        });
        twins.check(&sql, &world.sql_rest(0, first).await.unwrap());
        assert!(log.count(Kind::Scan) > 2);
    });
}

#[test]
fn in_bad_weather_an_answer_is_right_or_unavailable() {
    simulate(3, 4, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("a", 100), ("b", 30), ("c", 10)]).await;
        world.weather(|weather| weather.faults_per_mille = 30);
        let mut answers = 0;
        for _ in 0..150 {
            let sql = Generator::statement(world);
            match world.sql(0, joined(&sql, world.pick(&[Join::Auto, Join::Rehash]))).await {
                Ok(answered) => {
                    twins.check(&sql, &answered);
                    answers += 1;
                }
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                refused => assert!(twins.both_refuse(&sql, &refused), "{sql}: {refused:?}"),
            }
        }
        assert!(answers > 100, "{answers}");
    });
}

#[test]
fn an_answer_that_lacks_a_shard_is_an_error_unless_that_is_allowed() {
    simulate(
        4,
        3,
        Settings { replicas: 1, ..Settings::default() }.never_replacing(),
        async |world| {
            Twins::new(world, &[("a", 300)]).await;
            world.crash(2);
            for sql in ["SELECT id FROM a", "SELECT a.id FROM a JOIN a b USING (id) GROUP BY 1"] {
                let error = world.sql(0, select(sql)).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unavailable);
                assert!(error.to_string().contains("would be incomplete"), "{error}");
                for join in [Join::Auto, Join::Rehash] {
                    let partial = Select { allow_partial: true, ..joined(sql, join) };
                    let answered = world.sql(0, partial).await.unwrap();
                    assert!(answered.missing > 0 && (1..300).contains(&answered.rows.len()));
                }
            }
        },
    );
}

#[test]
fn a_row_that_is_rewritten_between_the_passes_of_a_sort_does_not_come_twice() {
    simulate(5, 3, Settings::default(), async |world| {
        let row = |id: u64, n: u64| (format!("k{id:05}"), json!({"n": n, "pad": "-".repeat(1000)}));
        world.load_table("t", (0..4000).map(|id| row(id, id))).await;
        let sql = "SELECT _key, pad FROM t ORDER BY n LIMIT 4000";
        let first = world.sql_start(1, Select { memory_bytes: Some(1 << 20), ..select(sql) }).await;
        world.load_table("t", (0..100).map(|id| row(id, 3900))).await;

        let answered = world.sql_rest(1, first).await.unwrap();
        assert!(answered.explain.rows_read > 4 * 4000, "{:?}", answered.explain);
        assert_eq!(answered.rows.iter().collect::<BTreeSet<_>>().len(), 4000);
        assert!(answered.rows.len() == 4000 && answered.rows.is_sorted());
    });
}

#[test]
fn a_lost_page_can_be_asked_for_again() {
    simulate(6, 3, Settings::default(), async |world| {
        Twins::new(world, &[("a", 100)]).await;
        let mut page = world.sql_start(0, select("SELECT a.id FROM a, a b")).await;
        while let Some(cursor) = page.next {
            page = world.sql_page(0, Request::Next(cursor)).await.unwrap();
            assert!(world.sql_page(0, Request::Next(cursor)).await.unwrap() == page);
        }
    });
}

#[test]
fn damaged_tasks_that_still_decode_panic_no_node() {
    simulate(7, 3, Settings::default(), async |world| {
        Twins::new(world, &[("a", 30), ("b", 200)]).await;
        let log = world.lose(|_, _, _| false);
        // These are left unread, so that the nodes hold their join tables.
        let from =
            format!("'{}' FROM b LEFT JOIN a USING (n) JOIN b c ON c.s = a.s", "-".repeat(999));
        for join in [Join::Broadcast, Join::Rehash] {
            world.sql_start(0, joined(&format!("SELECT {from}"), join)).await;
        }
        for sql in
            ["SELECT s, count(DISTINCT n) FROM a GROUP BY 1", "SELECT * FROM a ORDER BY x LIMIT 3"]
        {
            world.sql(0, select(sql)).await.unwrap();
        }
        let (requests, mut delivered) = (sent(&log), 0);
        world.heal();
        for _ in 0..3000 {
            let mut bytes = codec::encode(&world.pick(&requests)).to_vec();
            // The text of the statement is in the middle, and says little about the rest.
            let edge = world.random(0..bytes.len().min(60) as u64) as usize;
            let at = world.pick(&[edge, bytes.len() - 1 - edge]);
            match world.random(0..3) {
                0 => drop(bytes.splice(at..=at, codec::encode(&u64::MAX))),
                _ => bytes[at] = world.pick(&[0, 1, 2, 3, 200]),
            }
            if let Ok(request) = codec::decode(&bytes) {
                let asked = world.inspect(world.pick(&[1, 2]), request);
                delivered += usize::from(timeout(Duration::from_secs(1), asked).await.is_ok());
            }
        }
        sleep(Duration::from_secs(20)).await;
        assert!(delivered > 1000, "{delivered}");
    });
}
