//! Large rings, built by real joins. `SCALE=full` takes the sizes of the published figures, and
//! each test prints what it measured.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::{
    Request, Response,
    overlay::{Route, RouteAction, Routing},
};
use kruh_node::Tuning;
use kruh_proto::{
    Id, Prefix,
    query::{Algorithm, QueryKind, Range, TopK},
};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    client::{query, records},
    network::Fate,
    process::Process,
    workload::Workload,
    world::{Settings, World, simulate},
};

const LOOKUPS: usize = 2000;
const SECOND: Duration = Duration::from_secs(1);

fn sized<T>(small: T, full: T) -> T {
    if std::env::var("SCALE").is_ok_and(|scale| scale == "full") { full } else { small }
}

/// The daemon's own settings, with two exceptions. A node is replaced before the next one crashes.
/// And heartbeats are rarer, which only delays the nodes, since at full pace they are nearly all
/// that there is to simulate.
fn with_data() -> Settings {
    let tuning =
        Tuning { replace_after: 5 * SECOND, heartbeat_pause: 2 * SECOND, ..Tuning::default() };
    Settings { timeout: 10 * SECOND, tuning, ..Settings::default() }
}

struct Lookups {
    /// The share that ended at the first of the hosts at or after the target.
    right: f64,
    mean_hops: f64,
}

impl World {
    /// The ring grows by about a quarter each second.
    pub async fn grow_to(&self, size: usize) {
        while self.hosts().end < size {
            let hosts = self.hosts().end;
            for _ in 0..(hosts / 400).clamp(1, size - hosts) {
                self.add(Some(self.random(0..hosts.div_ceil(2) as u64) as usize), None);
            }
            sleep((4 * SECOND / hosts as u32).clamp(SECOND / 100, SECOND / 4)).await;
        }
    }

    /// From random `hosts` to random points, all at once.
    async fn lookups(&self, hosts: &[usize], routing: Routing) -> Lookups {
        let mut ids: Vec<_> = hosts.iter().map(|&host| self.id(host)).collect();
        ids.sort();
        let lookup = async || {
            let target = Id::hash(&self.random(0..u64::MAX).to_be_bytes());
            let owner = ids[ids.partition_point(|&id| id < target) % ids.len()];
            let route =
                Route { target, routing, visited: Vec::new(), action: RouteAction::Nothing };
            let request = Request::Route(route);
            let Response::Route(routed) = self.inspect(self.pick(hosts), request).await? else {
                return None;
            };
            (routed.path.last()?.id == owner).then_some(routed.path.len() - 1)
        };
        let hops: Vec<_> =
            join_all((0..LOOKUPS).map(|_| lookup())).await.into_iter().flatten().collect();
        Lookups {
            right: hops.len() as f64 / LOOKUPS as f64,
            mean_hops: hops.iter().sum::<usize>() as f64 / hops.len() as f64,
        }
    }

    /// Waits until all lookups of both kinds end at the right node.
    pub async fn until_routing_is_right(&self, hosts: &[usize]) {
        for routing in [Routing::Chord, Routing::Pastry] {
            self.until(async || match self.lookups(hosts, routing).await.right {
                1.0 => Ok(()),
                right => Err(format!("{right} of the lookups by {routing} are right")),
            })
            .await;
        }
    }

    /// Gathers the hosts that get any request of the kinds that queries cause.
    fn watch_queries(&self) -> Arc<Mutex<BTreeSet<usize>>> {
        let reached = Arc::<Mutex<BTreeSet<_>>>::default();
        let seen = reached.clone();
        let watch = move |_, to, request: &Request| {
            let is_for_query = matches!(
                request,
                Request::RunTask(_)
                    | Request::FetchRows(_)
                    | Request::TrieSteps(_)
                    | Request::ReadKeys(_)
                    | Request::PinShards(_)
                    | Request::ReportStale(_)
                    | Request::Confirm(_)
                    | Request::Read(_)
                    | Request::FindPointer(_)
                    | Request::Route(Route { action: RouteAction::Find, .. })
            );
            seen.lock().extend(is_for_query.then_some(to));
            Fate::Delivered
        };
        self.weather(|weather| weather.script = Some(Box::new(watch)));
        reached
    }

    /// The parts of the ring that each node holds.
    async fn holdings(&self) -> BTreeMap<Id, Vec<Prefix>> {
        let reports = self.census(self.running()[0]).await.into_iter();
        reports
            .map(|report| {
                (report.peer.id, report.holds.iter().map(|held| held.shard.id.prefix).collect())
            })
            .collect()
    }
}

#[test]
fn hops_state_and_upkeep_grow_as_the_logarithm() {
    simulate(1, 1, Settings::default().one_shard(), async |world| {
        for &size in sized(&[100, 1000][..], &[100, 1000, 10_000, 100_000]) {
            world.grow_to(size).await;
            sleep(20 * SECOND).await;
            let before = world.weather(|weather| weather.requests);
            sleep(10 * SECOND).await;
            let upkeep =
                (world.weather(|weather| weather.requests) - before) as f64 / 10.0 / size as f64;
            let chord = world.lookups(&world.running(), Routing::Chord).await;
            let pastry = world.lookups(&world.running(), Routing::Pastry).await;
            let reports = world.census(0).await;
            let state = reports.iter().map(|report| report.peers).sum::<u64>() as f64 / size as f64;
            println!(
                "{size} nodes: Chord {:.2} hops, Pastry {:.2} hops, {state:.1} peers in the tables, \
                 {upkeep:.1} requests a node and second",
                chord.mean_hops, pastry.mean_hops
            );
            let bits = (size as f64).log2();
            assert_eq!((reports.len(), chord.right, pastry.right), (size, 1.0, 1.0));
            assert!(chord.mean_hops <= bits / 2.0);
            // More than one, so no node knows everyone.
            assert!((1.5..=(bits / 4.0 + 0.5).min(4.2)).contains(&pastry.mean_hops));
            assert!(state <= 16.0 + 4.5 * bits && upkeep <= 12.0 + bits);
        }
    });
}

/// Strikes every other node, tells none of the rest, and requires their lookups to end right.
/// Returns how long the slowest of the first ones took.
fn lose_half(how: &str, strike: fn(&Process)) -> Duration {
    let first_lookups = |routing| {
        simulate(2, 1, Settings::default().one_shard(), async |world| {
            world.grow_to(sized(300, 1000)).await;
            sleep(20 * SECOND).await;
            let (lost, rest): (Vec<_>, Vec<_>) = world.hosts().partition(|host| host % 2 == 0);
            lost.iter().for_each(|&host| strike(&world.process(host).unwrap()));
            let (struck, Lookups { right, .. }) =
                (world.now(), world.lookups(&rest, routing).await);
            let at_once = world.now() - struck;
            world.until_routing_is_right(&rest).await;
            println!(
                "half {how}, {routing}: {right:.4} right at once (in {at_once:.1?}), and all after {:.1?}",
                world.now() - struck
            );
            assert!(right >= 0.99);
            at_once
        })
    };
    first_lookups(Routing::Chord).max(first_lookups(Routing::Pastry))
}

#[test]
fn lookups_outlast_the_crash_of_half_the_nodes() {
    assert!(lose_half("crash", Process::end) < SECOND);
}

/// As when a site loses its power: no request is refused, so only timeouts tell.
#[test]
fn lookups_outlast_the_silence_of_half_the_nodes() {
    lose_half("fall silent", Process::pause);
}

struct Balance {
    /// The records of the fullest node, over the mean.
    fullest: f64,
    /// The mean share of all data that a join moves, times the number of nodes.
    moved: f64,
    /// The part of that which goes to the joiner.
    to_joiner: f64,
}

fn balance(seed: u64, size: usize, keys: usize, joins: u32) -> Balance {
    simulate(seed, 1, with_data(), async |world| {
        world.grow_to(size).await;
        world.settle().await;
        world.load(0, &records(keys)).await;
        world.settle().await;
        let nodes = world.status(0).await.unwrap().nodes;
        let fullest = nodes.iter().map(|node| node.records).max().unwrap() as f64
            / (world.copies().await as f64 / size as f64);

        let (mut moved, mut to_joiner) = (0.0, 0.0);
        for _ in 0..joins {
            let before = world.holdings().await;
            world.join();
            world.settle().await;
            for (node, held) in world.holdings().await {
                let had = before.get(&node).map_or(&[][..], Vec::as_slice);
                let gained: f64 =
                    held.iter().flat_map(|part| part.without(had)).map(Prefix::share).sum();
                let shares = gained / 3.0 * world.hosts().end as f64 / f64::from(joins);
                moved += shares;
                to_joiner += if before.contains_key(&node) { 0.0 } else { shares };
            }
        }
        println!(
            "{size} nodes: the fullest has {fullest:.2} of the mean; a join moves {moved:.2}/N, of which {to_joiner:.2}/N to the joiner"
        );
        Balance { fullest, moved, to_joiner }
    })
}

#[test]
fn a_small_ring_spreads_data_evenly_and_moves_it_only_to_a_joiner() {
    for seed in 0..sized(3, 20) {
        // With few keys, their own scatter adds several percent to the fullest node.
        let Balance { fullest, moved, to_joiner } =
            balance(seed, 10, sized(1000, 20_000), sized(4, 6));
        assert!(fullest <= 1.35 && (0.6..1.5).contains(&to_joiner) && moved <= to_joiner * 1.001);
    }
}

/// Past 16 nodes, a joiner also pushes others out of some shards' neighbourhoods.
#[test]
fn a_large_ring_spreads_data_evenly_and_moves_a_few_shares_for_a_joiner() {
    let size = sized(60, 1000);
    // What one join moves depends much on its id, so the mean needs many.
    let Balance { fullest, moved, to_joiner } = balance(0, size, 100 * size, 16);
    assert!(fullest <= 2.3 && (0.6..1.5).contains(&to_joiner) && moved <= to_joiner * 4.0);
}

/// Each range starts at a node that has not seen the index, or where any shard is.
#[test]
fn a_narrow_range_touches_few_nodes_however_many_there_are() {
    const RANGES: u64 = 20;
    simulate(4, 1, with_data(), async |world| {
        let mut rows = 0;
        for &size in sized(&[50][..], &[100, 300, 1000]) {
            world.grow_to(size).await;
            world.settle().await;
            let row = |n: u64| (format!("key{n}"), n.to_string());
            world.load(0, &(rows..20 * size as u64).map(row).collect::<Vec<_>>()).await;
            rows = 20 * size as u64;
            world.create_index("_value").await;
            world.settle().await;
            let mut touched = 0;
            for _ in 0..RANGES {
                let top_k = TopK {
                    k: 10,
                    by: "_value".to_owned(),
                    ascending: false,
                    algorithm: Algorithm::Auto,
                };
                let (host, reached) =
                    (world.random(1..size as u64) as usize, world.watch_queries());
                assert_eq!(
                    world.rows(host, &query(QueryKind::TopK(top_k))).await.unwrap().len(),
                    10
                );
                touched += reached.lock().len();
            }
            println!(
                "{size} nodes, top 10: {:.1} nodes with lookups and confirmations",
                touched as f64 / RANGES as f64
            );
            for &length in sized(&[5_u64][..], &[5, 50]) {
                let (mut asked, mut touched) = (0, 0);
                for _ in 0..RANGES {
                    let start = world.random(0..rows - length);
                    let [from, to] =
                        [start, start + length - 1].map(|bound| Some(bound.to_string().into()));
                    let range =
                        Range { by: Some("_value".to_owned()), from, to, ..Range::default() };
                    let (host, reached) =
                        (world.random(1..size as u64) as usize, world.watch_queries());
                    let page =
                        world.page(host, &query(QueryKind::Range(range)), None).await.unwrap();
                    assert_eq!((page.rows.len() as u64, &*page.explain.0.plan), (length, "index"));
                    (asked, touched) =
                        (asked + page.explain.0.nodes, touched + reached.lock().len() as u64);
                }
                let [asked, touched] = [asked, touched].map(|nodes| nodes as f64 / RANGES as f64);
                println!(
                    "{size} nodes, {length} rows: {asked:.1} keepers asked, {touched:.1} nodes with lookups and confirmations"
                );
                // A keeper for each row, and a few trie nodes for each level on the way down.
                let (bits, length) = ((size as f64).log2(), length as f64);
                assert!(asked <= length + 6.0 * bits && touched <= asked * (3.0 + bits / 4.0));
            }
        }
    });
}

#[test]
fn steady_churn_loses_no_write_and_few_requests() {
    simulate(3, 1, with_data(), async |world| {
        let (size, turns) = sized((40, 12), (1000, 360));
        world.grow_to(size).await;
        world.settle().await;
        let mut clients = Workload::new(3, 20 * size);
        (clients.scans, clients.longest_pause_millis) = (false, 200);
        let churn = async {
            for turn in 1..=turns {
                world.crash(world.pick(&world.running()));
                world.join();
                sleep(10 * SECOND).await;
                if turn % 30 == 0 {
                    println!(
                        "minute {}: {} requests failed",
                        turn / 6,
                        clients.failures.borrow().len()
                    );
                }
            }
        };
        clients.during(world, 16, churn).await;
        world.settle().await;
        clients.scan(world, 0).await.unwrap();
        let (requests, failures) = (clients.requests.get(), clients.failures.take());
        let acknowledged = clients.check();
        println!(
            "{requests} requests, {} failed; {acknowledged} writes acknowledged",
            failures.len()
        );
        assert!(1000 * failures.len() as u64 <= requests, "{failures:?}");
    });
}
