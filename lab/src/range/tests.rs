use super::SYSTEMS;
use crate::{
    harness::Scenario,
    testing::{run, still, turbulent},
};

#[test]
fn ranges_are_exact_after_any_joins_and_leaves() {
    for system in SYSTEMS.iter().filter(|system| system.name != "proximity") {
        let seeds = if system.name == "pht" { 3 } else { 12 };
        for seed in 0..seeds {
            let width = [0.01, 0.2, 1.0][seed as usize % 3];
            let flags = format!("--keys 400 --leaf-entries 8 --width {width}");
            let measures = run(SYSTEMS, system.name, &turbulent(seed, 60), &flags);
            assert_eq!(measures["found"], 1.0, "{}, seed {seed}", system.name);
        }
    }
}

#[test]
fn a_walk_takes_longer_with_the_width_and_a_shower_does_not() {
    let hops = |name, width| {
        run(SYSTEMS, name, &still(500, 1, 50), &format!("--keys 2000 --width {width}"))["hops_mean"]
    };
    assert!(hops("skip-graph", 0.2) > 5.0 * hops("skip-graph", 0.01));
    assert!(hops("p-grid", 0.2) < 1.7 * hops("p-grid", 0.01));
}

#[test]
fn hashed_ranges_are_approximate_and_more_hashes_miss_less() {
    let measures = |groups| {
        let flags = format!("--keys 3000 --hash-groups {groups}");
        run(SYSTEMS, "proximity", &still(60, 1, 300), &flags)
    };
    let few = measures(1);
    let many = measures(8);
    assert!(
        few["recall"] + 0.1 < many["recall"] && (0.85..1.0).contains(&many["recall"]),
        "{few:?} {many:?}"
    );
    assert!(few["messages_mean"] * 6.0 < many["messages_mean"]);
}

#[test]
fn replicas_keep_a_trie_whole_through_crashes() {
    let scenario = Scenario { fail: 0.2, ..still(60, 1, 100) };
    let measures = |replicas| {
        let flags = format!("--keys 2000 --leaf-entries 8 --replicas {replicas}");
        run(SYSTEMS, "pht", &scenario, &flags)
    };
    let single = measures(1);
    let replicated = measures(6);
    assert!(single["lost"] > 0.1 && single["found"] < 0.9, "{single:?}");
    assert_eq!([replicated["lost"], replicated["found"]], [0.0, 1.0]);
}
