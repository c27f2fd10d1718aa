//! Indexes, top-k algorithms and joins, on five nodes.

use std::{fs, time::Duration};

use kruh_client::{Algorithm, Client, Explain, Join, Range, Rows, Select, Table, TopK};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::runtime::Runtime;

use crate::{RUNS, cluster::Cluster, memory, timed};

const SIZES: [u64; 2] = [100_000, 1_000_000];
const GROUPS: u64 = 10_000;
/// Of queries that take milliseconds.
const QUICK_RUNS: usize = 101;

pub fn measure(runtime: &Runtime) {
    for rows in SIZES {
        println!("{rows} rows");
        let cluster = Cluster::start(5, &[]);
        let client = Client::builder().node(&cluster.nodes[0].address).build().unwrap();
        let table = client.table("items").unwrap();
        let loading = timed(|| runtime.block_on(load(&table, 0..rows, rows)));
        println!("  written in {loading:.2?}");
        cluster.settle();
        joins(runtime, &cluster, &client);

        simple_queries(runtime, &table, rows, RUNS);
        for column in ["a", "near", "any"] {
            let building = timed(|| runtime.block_on(table.create_index(column, |_| {})).unwrap());
            println!("  index on {column}: built in {building:.2?}");
        }
        cluster.settle();
        simple_queries(runtime, &table, rows, QUICK_RUNS);
        for (by, k) in [("a + near", 10), ("a + near", 1000), ("a + any", 10), ("a - near", 10)] {
            for algorithm in
                [Algorithm::Auto, Algorithm::Fd, Algorithm::Ta, Algorithm::Bpa, Algorithm::Tput]
            {
                // The worst case of the lists reads the table several times over.
                if by == "a - near"
                    && rows > SIZES[0]
                    && ![Algorithm::Auto, Algorithm::Fd].contains(&algorithm)
                {
                    continue;
                }
                let top = |_| table.top_k(TopK::new(k).by(by).algorithm(algorithm));
                report(runtime, &format!("top {k} by {by}, {algorithm:?}"), RUNS, k as usize, top);
            }
        }
        let more = timed(|| runtime.block_on(load(&table, rows..rows + 50_000, rows)));
        println!("  50,000 more rows, with three indexes: {more:.2?}");
    }
}

/// `a` numbers the first rows in a scattered order, `near` follows it to within a thousandth of its
/// range, and `any` is independent of both.
async fn load(table: &Table, ids: std::ops::Range<u64>, rows: u64) {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(ids.start);
    let row = |id: u64| {
        let a = id * 7919 % rows;
        let (near, any, group) =
            (a + rng.random_range(0..rows / 1000), rng.random_range(0..rows), id % GROUPS);
        (
            format!("item{id:07}"),
            format!(
                r#"{{"a":{a},"near":{near},"any":{any},"grp":{group},"name":"the item numbered {id}"}}"#
            ),
        )
    };
    table.put_many(ids.map(row)).await.unwrap();
}

fn simple_queries(runtime: &Runtime, table: &Table, rows: u64, runs: usize) {
    // Each run has a range of its own, so that it finds little in any cache.
    let range = |run: usize| {
        let start = rows / runs as u64 * run as u64;
        table.range(Range::all().by("a").start(start.to_string()).end((start + 99).to_string()))
    };
    report(runtime, "a range of 100", runs, 100, range);
    report(runtime, "top 10 by a", runs, 10, |_| table.top_k(TopK::new(10).by("a")));
}

fn report(
    runtime: &Runtime,
    what: &str,
    runs: usize,
    length: usize,
    query: impl Fn(usize) -> Rows,
) {
    let run = |run| {
        let mut rows = query(run);
        let time = timed(|| assert_eq!(runtime.block_on(rows.collect()).unwrap().len(), length));
        (time, rows.explain().clone())
    };
    let mut results: Vec<(Duration, Explain)> = (0..runs).map(run).collect();
    results.sort_by_key(|(time, _)| *time);
    let (time, Explain { plan, rows_read, rounds, depth, .. }) = &results[runs / 2];
    let depth = depth.map(|depth| format!(", depth {depth}")).unwrap_or_default();
    println!("  {what}: {time:.2?} by {plan}, {rows_read} read in {rounds} rounds{depth}");
}

/// Every joined row goes to the client.
fn joins(runtime: &Runtime, cluster: &Cluster, client: &Client) {
    let group =
        |id| (format!("group{id}"), format!(r#"{{"id":{id},"title":"the group numbered {id}"}}"#));
    runtime.block_on(client.table("teams").unwrap().put_many((0..GROUPS).map(group))).unwrap();
    let sql = "SELECT i.*, t.title FROM items i JOIN teams t ON i.grp = t.id";
    for join in [Join::Auto, Join::Rehash] {
        for node in cluster.running() {
            // Starts the high-water mark afresh.
            fs::write(format!("/proc/{}/clear_refs", node.pid().as_raw_nonzero()), "5").unwrap();
        }
        let (before, mut rows, mut count) =
            (memory(cluster, "VmRSS:"), client.query(Select::new(sql).join(join)), 0);
        let time = timed(|| {
            runtime.block_on(async {
                while rows.next().await.unwrap().is_some() {
                    count += 1;
                }
            })
        });
        let (peak, plan) = (memory(cluster, "VmHWM:"), &rows.explain().plan);
        println!(
            "  join with {GROUPS} rows: {count} rows in {time:.2?} by {plan}; a node had {before} MiB before, and at most {peak} MiB"
        );
    }
}
