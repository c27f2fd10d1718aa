use super::SYSTEMS;
use crate::{
    harness::Scenario,
    testing::{run, still, turbulent},
};

const DAEMONS: [&str; 2] = ["chord", "pastry"];

#[test]
fn structures_hold_and_every_key_is_found_after_any_joins_and_leaves() {
    let variants = [
        "",
        "--replicas 3 --dimensions 3 --leaf-peers 1 --references 1 --order 2",
        "--dimensions 1 --leaf-peers 3",
    ];
    for system in SYSTEMS {
        let seeds = if DAEMONS.contains(&system.name) { 3 } else { 30 };
        for seed in 0..seeds {
            // With so few keys, the lookups reach every one.
            let flags = format!("--keys 50 {}", variants[seed as usize % variants.len()]);
            let measures = run(SYSTEMS, system.name, &turbulent(seed, 600), &flags);
            assert_eq!(measures["found"], 1.0, "{}, seed {seed}", system.name);
        }
    }
}

/// Asserts that the mean hops are within a quarter of `expected`. Returns the mean hops and the
/// mean state at each size.
fn grow(name: &str, flags: &str, expected: fn(f64) -> f64) -> [Vec<f64>; 2] {
    let is_full = std::env::var("SCALE").is_ok_and(|scale| scale == "full");
    // The daemon's heartbeats make its largest ring take minutes.
    let sizes =
        if is_full || !DAEMONS.contains(&name) { [100, 1000, 10_000] } else { [50, 200, 800] };
    let mut hops = Vec::new();
    let mut state = Vec::new();
    for nodes in sizes {
        let measures = run(SYSTEMS, name, &still(nodes, 1, 500), &format!("--keys 500 {flags}"));
        let ratio = measures["hops_mean"] / expected(nodes as f64);
        assert!(
            measures["found"] == 1.0 && (0.75..=1.25).contains(&ratio),
            "{name}, {nodes}: {measures:?}"
        );
        hops.push(measures["hops_mean"]);
        state.push(measures["state_mean"]);
    }
    [hops, state]
}

/// Asserts of the hops and the state that each step in size adds about as much as the last, and at
/// most as much as there was.
fn assert_logarithmic(name: &str, expected_hops: fn(f64) -> f64) {
    for values in grow(name, "", expected_hops) {
        let gains: Vec<_> = values.array_windows().map(|[small, large]| large - small).collect();
        let is_steady = |gain: &f64| (0.6 * gains[0]..1.5 * gains[0]).contains(gain);
        assert!(gains[0] < values[0] && gains.iter().all(is_steady), "{name}: {values:?}");
    }
}

#[test]
fn the_daemons_tables_grow_as_the_logarithm() {
    // The leaves save Chord its last short hops.
    assert_logarithmic("chord", |nodes| nodes.log2() / 2.0 - 0.5);
    assert_logarithmic("pastry", |nodes| nodes.log(16.0));
}

#[test]
fn tapestry_resolves_a_digit_a_hop_and_then_turns_off() {
    assert_logarithmic("tapestry", |nodes| nodes.log(16.0) + 0.5);
}

#[test]
fn skip_lists_take_about_a_hop_a_level() {
    assert_logarithmic("skip-graph", |nodes| nodes.log2() - 2.0);
    assert_logarithmic("skipnet", |nodes| nodes.log2() - 2.0);
}

#[test]
fn trees_grow_as_the_logarithm() {
    // Half of the bits are right already, and a leaf has two or three peers.
    assert_logarithmic("p-grid", |nodes| (nodes / 2.5).log2() / 2.0);
    // Entries lie about seven of the level below apart, and some levels need no hop.
    assert_logarithmic("p-tree", |nodes| nodes.log(7.0) * 7.0 / 8.0);
    assert_logarithmic("baton", |nodes| nodes.log2() / 2.0);
}

#[test]
fn a_torus_and_a_bare_ring_keep_their_state_and_pay_in_hops() {
    let [_, state] = grow("can", "", |nodes| nodes.sqrt() / 2.0);
    assert!(state.iter().all(|state| (4.0..5.0).contains(state)), "{state:?}");
    let [_, state] = grow("can", "--dimensions 4", |nodes| nodes.powf(0.25));
    assert!(state.iter().all(|state| (7.0..11.0).contains(state)), "{state:?}");
    assert_eq!(grow("chord-simple", "", |nodes| nodes / 2.0)[1], [2.0; 3]);
}

#[test]
fn more_hash_functions_bring_a_key_nearer_and_lose_fewer() {
    let measures = |replicas, fail| {
        let flags = format!("--keys 2000 --replicas {replicas}");
        run(SYSTEMS, "can", &Scenario { fail, ..still(500, 1, 300) }, &flags)
    };
    assert!(measures(4, 0.0)["hops_mean"] < 0.7 * measures(1, 0.0)["hops_mean"]);
    assert!(measures(4, 0.2)["lost"] < 0.01 && measures(1, 0.2)["lost"] > 0.15);
}

#[test]
fn copies_of_a_hot_key_spare_its_owner_until_they_expire() {
    let skew = |ttl| {
        run(SYSTEMS, "can", &still(500, 1, 3000), &format!("--keys 1 --copy-ttl {ttl}"))["traffic_skew"]
    };
    let none = skew(0);
    let brief = skew(40);
    let lasting = skew(5000);
    assert!(lasting < 0.7 * none && lasting < brief && brief < none, "{none} {brief} {lasting}");
}

#[test]
fn routes_go_around_crashed_nodes_if_there_is_a_choice() {
    for system in SYSTEMS {
        let scenario = Scenario { fail: 0.1, ..still(200, 1, 300) };
        let found = run(SYSTEMS, system.name, &scenario, "--keys 500")["found"];
        let expected = if system.name == "chord-simple" { 0.0..=0.2 } else { 0.7..=1.0 };
        assert!(expected.contains(&found), "{}: {found}", system.name);
    }
}

#[test]
fn lookups_go_on_under_churn_and_a_seed_repeats_them() {
    for system in SYSTEMS {
        let measures = |seed| {
            let scenario = Scenario { churn: 0.2, trace: true, ..still(80, seed, 200) };
            run(SYSTEMS, system.name, &scenario, "--keys 300")
        };
        let first = measures(1);
        assert!(first["found"] > 0.9, "{}: {first:?}", system.name);
        assert!(first == measures(1) && first != measures(2), "{}", system.name);
    }
}
