//! The client crate.

use std::{pin::pin, time::Duration};

use kruh_client::{Client, Condition, ErrorKind, Event, Range, Table};
use rustix::process::Signal;
use tokio::time::timeout;

use crate::{cluster::Cluster, support::TIMEOUT};

fn table(cluster: &Cluster, nodes: &[usize]) -> Table {
    let builder = nodes
        .iter()
        .fold(Client::builder(), |builder, &node| builder.node(&cluster.nodes[node].address));
    builder.timeout(TIMEOUT).build().unwrap().table("t").unwrap()
}

#[tokio::test]
async fn concurrent_conditional_increments_lose_nothing() {
    let cluster = Cluster::start(3, &[]);
    table(&cluster, &[0]).put("counter", "0").await.unwrap();
    let count = async |table: Table| {
        let mut done = 0;
        while done < 20 {
            let record = table.get("counter").await.unwrap().unwrap();
            let next = std::str::from_utf8(&record.value).unwrap().parse::<u32>().unwrap() + 1;
            match table
                .put_if("counter", next.to_string(), Condition::Version(record.version))
                .await
            {
                Ok(_) => done += 1,
                Err(error) => assert_eq!(error.kind(), ErrorKind::ConditionFailed),
            }
        }
    };
    futures::future::join_all((0..6).map(|client| count(table(&cluster, &[client % 3])))).await;
    assert_eq!(table(&cluster, &[1]).get("counter").await.unwrap().unwrap().value, "120");
}

#[tokio::test]
async fn a_client_goes_straight_to_keepers() {
    let cluster = Cluster::start(3, &[]);
    let keeper = |key: &String| {
        cluster.nodes[0].json(&["locate", key, "-t", "t"]).remove(0)["keeper"].clone()
    };
    let key = (0..)
        .map(|n| format!("key{n}"))
        .find(|key| keeper(key) != cluster.nodes[0].address)
        .unwrap();
    let gets_at_first = || {
        let metrics = cluster.nodes[0].http("GET", "/metrics", &[], b"").body;
        let metrics = String::from_utf8_lossy(metrics.as_ref()).into_owned();
        let gets = "kruh_requests_total{operation=\"get\",outcome=\"ok\"}";
        metrics.lines().find(|line| line.starts_with(gets)).unwrap().to_owned()
    };
    let table = table(&cluster, &[0]);
    table.get(&key).await.unwrap();

    // The keeper is dialled in the background, and from then on the first node is not asked.
    let deadline = tokio::time::Instant::now() + TIMEOUT;
    loop {
        let before = gets_at_first();
        table.get(&key).await.unwrap();
        if gets_at_first() == before {
            break;
        }
        assert!(tokio::time::Instant::now() < deadline, "each get goes through the first node");
    }
}

#[tokio::test]
async fn a_client_goes_on_to_the_nodes_that_it_was_given_or_has_learnt() {
    let mut cluster = Cluster::start(3, &[]);
    let builder = Client::builder().node(&cluster.nodes[0].address).timeout(TIMEOUT);
    let only_first = builder.build().unwrap();
    only_first.status().await.unwrap();
    table(&cluster, &[1]).put("k", "v").await.unwrap();

    cluster.nodes[0].kill();
    for table in [only_first.table("t").unwrap(), table(&cluster, &[0, 1])] {
        assert_eq!(table.range(Range::all()).collect().await.unwrap().len(), 1);
    }
    // No other node may leave in its place.
    let refusal = only_first.force_leave(|_| {}).await.unwrap_err();
    assert!(refusal.to_string().contains("connection refused"), "{refusal}");
    assert!(only_first.status().await.unwrap().nodes.iter().all(|node| !node.leaving));
}

#[tokio::test]
async fn a_shard_that_outgrows_its_limit_splits() {
    let cluster = Cluster::start(3, &[]);
    let (table, client) =
        (table(&cluster, &[0]), Client::connect(&cluster.nodes[1].address).await.unwrap());
    let position = |key: &String| {
        kruh_proto::RecordKey::new(
            &"t".parse().unwrap(),
            &kruh_proto::Key::new(key.as_bytes()).unwrap(),
        )
        .position()
    };
    let in_first_shard =
        (0..).map(|n| format!("key{n:04}")).filter(|key| position(key).top() >> 58 == 0);
    let records: Vec<_> =
        in_first_shard.zip(0..9).map(|(key, byte)| (key, vec![byte; 4 << 20])).collect();
    table.put_many(records.clone()).await.unwrap();

    let deadline = tokio::time::Instant::now() + TIMEOUT;
    while client.status().await.unwrap().shards <= 64 {
        assert!(tokio::time::Instant::now() < deadline, "the shard does not split");
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    let found = table.range(Range::all()).collect().await.unwrap();
    assert!(
        found
            .iter()
            .map(|record| &record.value[..])
            .eq(records.iter().map(|(_, value)| &value[..]))
    );
}

#[tokio::test]
async fn writes_turn_away_from_a_frozen_keeper_before_the_first_has_timed_out() {
    let (cluster, a_moment) = (Cluster::start(3, &[]), Duration::from_millis(300));
    let keeper = table(&cluster, &[0]).locate("k").await.unwrap().keeper;
    let keeper = cluster.nodes.iter().position(|node| node.address == keeper).unwrap();
    let home = (keeper + 1) % 3;
    let table = table(&cluster, &[home]);
    // A put that needs no home node shows that the client goes straight to the keeper.
    let mut is_direct = false;
    while !is_direct {
        table.put("k", "v").await.unwrap();
        cluster.nodes[home].signal(Signal::STOP);
        is_direct = timeout(a_moment, table.put("k", "v")).await.is_ok();
        cluster.nodes[home].signal(Signal::CONT);
    }

    cluster.nodes[keeper].signal(Signal::STOP);
    let stuck = pin!(table.put("k", "stuck"));
    let later = async {
        while !matches!(timeout(10 * a_moment, table.put("k", "later")).await, Ok(Ok(_))) {}
    };
    tokio::select! {
        biased;
        outcome = stuck => panic!("the first put ended with {outcome:?} before a later one got through"),
        () = later => {}
    }
}

#[tokio::test]
async fn a_watch_whose_calls_are_cut_short_loses_nothing() {
    let cluster = Cluster::start(3, &[]);
    let table = table(&cluster, &[0]);
    let mut watch = table.watch("").unwrap();
    assert_eq!(watch.next().await.unwrap(), Event::CaughtUp);
    for value in ["1", "2", "3"] {
        for _ in 0..5 {
            assert!(timeout(Duration::from_millis(5), watch.next()).await.is_err());
        }
        let version = table.put("k", value).await.unwrap();
        let impatient = async {
            loop {
                if let Ok(event) = timeout(Duration::from_micros(100), watch.next()).await {
                    return event.unwrap();
                }
            }
        };
        let event = timeout(TIMEOUT, impatient).await.unwrap();
        assert!(matches!(event, Event::Put(record) if record.version == version));
    }
}

#[tokio::test]
async fn bulk_writes_and_gets_do_not_wait_out_their_timeout_for_a_frozen_keeper_or_witness() {
    let cluster = Cluster::start(3, &[]);
    let client =
        Client::builder().node(&cluster.nodes[0].address).timeout(100 * TIMEOUT).build().unwrap();
    let table = client.table("t").unwrap();
    let keys: Vec<_> = (0..300).map(|number| format!("key{number}")).collect();
    let write =
        async |value: &'static str| table.put_many(keys.iter().map(|key| (key, value))).await;
    let expect = async |value: &str| {
        for key in &keys {
            assert_eq!(table.get(key).await.unwrap().unwrap().value, value);
        }
    };
    // From here on the client knows every keeper and witness, and has a link to each.
    write("first").await.unwrap();
    expect("first").await;
    write("second").await.unwrap();

    cluster.nodes[2].signal(Signal::STOP);
    let go_on = async {
        while let Err(error) = write("third").await {
            assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
        }
        expect("third").await;
    };
    timeout(TIMEOUT, go_on).await.unwrap();
}
