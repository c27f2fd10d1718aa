use super::SYSTEMS;
use crate::testing::{run, still, turbulent};

#[test]
fn every_system_agrees_with_a_full_sort_after_any_joins_and_leaves() {
    // A graph of so few nodes stays connected only if it is complete.
    let variants =
        ["-k 1 --columns 1", "-k 7 --columns 3 --correlation 0", "-k 200 --correlation 1"];
    for system in SYSTEMS {
        for (seed, variant) in (0..).zip(variants) {
            let flags = format!("--rows 150 --leaf-entries 8 --clients 2 --degree 1000 {variant}");
            let measures = run(SYSTEMS, system.name, &turbulent(seed, 5), &flags);
            assert_eq!(measures["found"], 1.0, "{}, seed {seed}", system.name);
        }
    }
}

#[test]
fn lists_pay_only_when_the_columns_agree_and_fd_costs_the_same_either_way() {
    let messages = |name, correlation| {
        run(SYSTEMS, name, &still(200, 1, 10), &format!("--rows 3000 --correlation {correlation}"))
            ["messages_mean"]
    };
    let agreeing = messages("fd", 1.0);
    let independent = messages("fd", 0.0);
    assert!((398.0..430.0).contains(&agreeing) && (398.0..430.0).contains(&independent));
    assert!(messages("ta", 1.0) < agreeing / 2.0 && messages("ta", 0.0) > 2.0 * independent);
}

#[test]
fn bpa_stops_above_ta() {
    let depth =
        |name| run(SYSTEMS, name, &still(20, 1, 20), "--rows 2000 --correlation 0.99")["depth"];
    assert!(depth("bpa") < depth("ta"));
}

#[test]
fn fd_on_a_graph_ranks_only_what_its_ttl_reaches() {
    let recall = |ttl| {
        run(SYSTEMS, "fd-unstructured", &still(300, 1, 20), &format!("--degree 10 --ttl {ttl}"))["recall"]
    };
    assert!(recall(2) < 0.6);
    assert_eq!(recall(12), 1.0);
}
