use std::collections::BTreeSet;

use anyhow::Result;

use super::{
    Options, Peer, Query, SYSTEMS, Search, Searching, flood::Flood, local_indices::LocalIndices,
};
use crate::{
    harness::{self, Population, Question, Scenario, Wanted, Workload, World},
    net::{Item, Message, Sent},
    report::Measures,
    testing::{options, run, turbulent},
};

/// A workload in which every peer has the file. The truth is those within so many hops of the
/// asker, or those beyond.
struct Ball {
    radius: u32,
    is_inside: bool,
    asked: u64,
}

impl<S: Search> Workload<Searching<S>> for Ball {
    type Query = Query;
    const WANTED: Wanted = Wanted::Any;

    async fn prepare(&mut self, _: &World<Searching<S>>) -> Result<()> {
        Ok(())
    }

    fn draw(&mut self, world: &World<Searching<S>>) -> Option<Question<Query>> {
        let asker = world.anyone();
        let mut ball = BTreeSet::from([asker]);
        for _ in 0..self.radius {
            ball.extend(world.inspect(|hosts| {
                Vec::from_iter(ball.iter().flat_map(|&at| hosts[at].node.neighbours.clone()))
            }));
        }
        let truth: BTreeSet<_> = world
            .members()
            .iter()
            .filter(|at| ball.contains(at) == self.is_inside)
            .map(|&at| at as Item)
            .collect();
        self.asked += 1;
        let query = Query { number: self.asked, file: 0 };
        (!truth.is_empty()).then_some(Question { asker, query, truth })
    }

    async fn ask(system: &Searching<S>, message: Message<Peer<S::Memory>>, query: &Query) -> Sent {
        system.strategy.search(message, *query).await
    }

    fn describe(_: &Searching<S>, _: &Query) -> String {
        String::new()
    }
}

fn assert_reaches_exactly_its_ttl<S: Search>(flags: &str) {
    for (seed, graph) in (0..).zip(["random", "geometric", "power-law"]) {
        let scenario = Scenario::new(500, seed, 30);
        let options: Options = options(&format!("--graph {graph} {flags}"));
        for (is_inside, recall) in [(true, 1.0), (false, 0.0)] {
            let links = options.shape.generate(&scenario).unwrap();
            let population = Population { files: vec![vec![0]; scenario.arrivals()], links };
            let workload = Ball { radius: options.ttl, is_inside, asked: 0 };
            let system = Searching { strategy: S::new(&options) };
            let measures = harness::run(&scenario, population, system, workload).unwrap();
            assert_eq!(measures["recall"], recall, "{graph} {flags}");
        }
    }
}

#[test]
fn a_flood_finds_everything_within_its_ttl_and_nothing_beyond() {
    for flags in ["--ttl 1", "--ttl 4"] {
        assert_reaches_exactly_its_ttl::<Flood>(flags);
    }
    for flags in ["--ttl 4", "--ttl 5 --radius 2 --degree 4"] {
        assert_reaches_exactly_its_ttl::<LocalIndices>(flags);
    }
}

#[test]
fn links_and_indices_hold_after_any_joins_and_leaves() {
    let exact = ["central-index", "ultrapeers", "edutella", "structured-superpeers"];
    for system in SYSTEMS {
        let seeds = if exact.contains(&system.name) { 20 } else { 2 };
        for seed in 0..seeds {
            let flags = format!(
                "--topics 2 --titles 9 --training 20 --ttl 60 --radius 2 --clients {}",
                1 + seed % 4
            );
            let measures = run(SYSTEMS, system.name, &turbulent(seed, 40), &flags);
            assert!(
                measures["recall"] == 1.0 || !exact.contains(&system.name),
                "{}, seed {seed}",
                system.name
            );
        }
    }
}

fn measure(name: &str, flags: &str) -> Measures {
    run(SYSTEMS, name, &Scenario::new(1000, 1, 400), &format!("--askers 8 --training 1600 {flags}"))
}

#[test]
fn heuristics_that_find_as_much_as_a_flood_pay_elsewhere_for_fewer_messages() {
    let flood = measure("flood", "");
    let [deepening, dfs, indices, shortcuts] =
        ["iterative-deepening", "dfs", "local-indices", "shortcuts"].map(|name| measure(name, ""));
    assert!(
        dfs["found"] > 0.8 * flood["found"] && dfs["messages_mean"] < 0.7 * flood["messages_mean"]
    );
    for cheaper in [&deepening, &indices, &shortcuts] {
        assert!(
            cheaper["found"] >= flood["found"]
                && cheaper["messages_mean"] < 0.7 * flood["messages_mean"],
            "{cheaper:?}"
        );
    }
    for slower in [&deepening, &dfs, &shortcuts] {
        assert!(
            slower["latency_ms"] > 2.0 * flood["latency_ms"]
                && slower["recall"] < 0.8 * flood["recall"],
            "{slower:?}"
        );
    }
    assert!(
        indices["state_mean"] > 4.0 * flood["state_mean"]
            && indices["join_messages"] > 2.0 * flood["join_messages"]
    );
}

#[test]
fn heuristics_that_ask_fewer_peers_find_less() {
    let mut last = measure("flood", "");
    for name in ["directed-bfs", "random-bfs", "random-walk"] {
        let next = measure(name, "");
        assert!(
            next["found"] < last["found"] && next["messages_mean"] < 0.8 * last["messages_mean"],
            "{name}"
        );
        last = next;
    }
}

#[test]
fn directed_bfs_picks_neighbours_by_the_merit_that_it_is_given() {
    let [results, hops, latency, queue] = ["results", "hops", "latency", "queue"]
        .map(|merit| measure("directed-bfs", &format!("--best-by {merit}")));
    assert!(results["recall"] > 1.2 * queue["recall"] && results["recall"] > hops["recall"]);
    assert!(hops["hops_mean"] < queue["hops_mean"] && latency["latency_ms"] < queue["latency_ms"]);
}

#[test]
fn intelligent_search_finds_more_than_a_random_one_once_it_has_learnt() {
    let random = measure("random-bfs", "");
    let trained = measure("intelligent", "");
    assert!(trained["found"] > 1.3 * random["found"]);
    assert!(
        trained["found"] / trained["messages_mean"] > random["found"] / random["messages_mean"]
    );
    assert!(measure("intelligent", "--training 0")["found"] < 0.9 * trained["found"]);
}

#[test]
fn steered_walkers_find_more_than_plain_ones_under_every_policy() {
    let plain = measure("random-walk", "");
    let [optimistic, pessimistic, swapping, weighted] =
        ["optimistic", "pessimistic", "swapping", "weighted"]
            .map(|policy| measure("aps", &format!("--policy {policy}")));
    for steered in [&optimistic, &pessimistic, &swapping, &weighted] {
        assert!(
            steered["found"] > 1.1 * plain["found"]
                && steered["state_mean"] > 5.0 * plain["state_mean"],
            "{steered:?}"
        );
    }
    // Most walkers miss, so the optimist has the most to correct.
    assert!(optimistic["messages_mean"] > 1.3 * pessimistic["messages_mean"]);
    assert!(swapping["messages_mean"] < pessimistic["messages_mean"]);
}

#[test]
fn shortcuts_need_interests_to_be_shared() {
    let messages =
        |locality| measure("shortcuts", &format!("--locality {locality}"))["messages_mean"];
    assert!(messages(1.0) < 0.7 * messages(0.0));
}

#[test]
fn super_peers_find_all_for_few_messages_and_bear_the_load() {
    let flood = measure("flood", "");
    let mut last = f64::MAX;
    for name in ["ultrapeers", "edutella", "structured-superpeers", "central-index"] {
        let hybrid = measure(name, "");
        assert!(
            hybrid["found"] > 0.99 && hybrid["traffic_skew"] > 5.0 * flood["traffic_skew"],
            "{name}"
        );
        assert!(hybrid["messages_mean"] < last.min(flood["messages_mean"] / 5.0), "{name}");
        last = hybrid["messages_mean"];
    }
}
