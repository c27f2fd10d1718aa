use super::SYSTEMS;
use crate::testing::{run, still};

const SEEDS: u64 = 8;

/// The mean of a measure over several graphs of 1,000 nodes.
fn mean(name: &str, flags: &str, measure: &str) -> f64 {
    (0..SEEDS).map(|seed| run(SYSTEMS, name, &still(1000, seed, 1), flags)[measure]).sum::<f64>()
        / SEEDS as f64
}

#[test]
fn isolated_vertices_vanish_as_c_passes_one() {
    // About n^(1 - c) are expected.
    let isolated = |c| mean("random", &format!("-c {c}"), "isolated");
    assert!((25.0..40.0).contains(&isolated(0.5)));
    assert!((2.0..7.0).contains(&isolated(0.8)));
    assert!(isolated(1.3) < 0.5);
    assert_eq!(mean("random", "-c 2", "components"), 1.0);
}

#[test]
fn a_geometric_graph_is_connected_above_four_and_in_pieces_far_below() {
    assert_eq!(mean("geometric", "-c 4.1", "components"), 1.0);
    assert!(mean("geometric", "-c 0.15", "components") > 30.0);
    // A square of side 2r holds 4c ln n others, and fewer at the edges.
    assert!(
        (0.9..1.0).contains(&(mean("geometric", "-c 1", "state_mean") / (4.0 * 1000_f64.ln())))
    );
}

#[test]
fn degrees_follow_the_power_law_that_was_asked_for() {
    for beta in [2.1, 3.0] {
        let fitted = mean("power-law", &format!("--beta {beta}"), "beta_fitted");
        assert!((fitted - beta).abs() < 0.1, "{fitted}");
    }
    assert!(
        mean("power-law", "--beta 2.1", "degree_max")
            > 2.0 * mean("power-law", "--beta 3", "degree_max")
    );
}
