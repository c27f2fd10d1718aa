//! Tests of whole commands, from the flags to the output.

use clap::Parser;
use serde_json::Value;

use crate::{args::Args, execute};

fn lab(line: &str) -> anyhow::Result<String> {
    let args = Args::try_parse_from(["kruh-lab"].into_iter().chain(line.split_whitespace()))?;
    let mut out = Vec::new();
    execute(args.command, &mut out)?;
    Ok(String::from_utf8(out)?)
}

fn printed(line: &str) -> String {
    lab(line).unwrap_or_else(|error| panic!("{line}: {error:#}"))
}

#[test]
fn every_command_gives_a_line_for_each_system_and_size_under_crashes_and_churn() {
    let commands = [
        ("route --keys 99", crate::route::SYSTEMS.len()),
        ("range --keys 99", crate::range::SYSTEMS.len()),
        ("search --training 9", crate::search::SYSTEMS.len()),
        ("topk --rows 99", crate::topk::SYSTEMS.len()),
        ("graph", crate::graph::SYSTEMS.len()),
    ];
    for (command, systems) in commands {
        for faults in ["--churn", "--fail 0.3", "--fail 0.1 --churn 0.2"] {
            let json = printed(&format!("{command} --nodes 20,30 --queries 9 {faults} -o json"));
            let lines: Vec<Value> =
                json.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
            assert_eq!(lines.len(), 2 * systems, "{command}");
            for (line, nodes) in lines.iter().zip([20, 30].into_iter().cycle()) {
                assert!(line["system"].is_string() && line["nodes"] == nodes, "{line}");
                assert!((0.0..=1.0).contains(&line["found"].as_f64().unwrap()), "{line}");
                for measure in
                    ["hops_mean", "hops_p99", "messages_mean", "state_mean", "join_messages"]
                {
                    assert!(line[measure].is_number(), "{line}");
                }
            }
        }
    }
}

#[test]
fn a_trace_has_every_hop_and_leaves_csv_whole() {
    let command = "route --system CAN --nodes 200 --keys 9 --queries 1 --trace";
    let line: Value = serde_json::from_str(&printed(&format!("{command} -o json"))).unwrap();
    let hops = printed(command).lines().filter(|line| line.contains(" hop ")).count();
    assert!(hops > 1 && line["hops_mean"] == hops as f64, "{line}");

    let csv = printed(&format!("{command} -o csv"));
    let rows: Vec<Vec<_>> = csv.lines().map(|row| row.split(',').collect()).collect();
    assert_eq!(rows.len(), 2);
    assert_eq!(rows[0][..4], ["system", "nodes", "found", "hops_mean"]);
    assert_eq!(rows[1][..4], ["can", "200", "1", &hops.to_string()]);
    assert!(
        rows[0].ends_with(&["seed", "fail", "churn"]) && rows[1].ends_with(&["1", "0.0", "0.0"])
    );
}

#[test]
fn plots_name_their_systems() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plot.svg");
    for (command, system) in [
        ("route -s can,baton -n 30", "baton"),
        ("route -s can -n 9 30", "can"),
        ("graph -n 30 -c 0,2", "geometric"),
    ] {
        printed(&format!("{command} --plot {}", path.display()));
        let svg = std::fs::read_to_string(&path).unwrap();
        assert!(
            svg.starts_with("<svg") && svg.contains(system) && !svg.contains("NaN"),
            "{command}"
        );
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (line, cause) in [
        ("route --system flood", "possible values: chord"),
        ("route --nodes 1", "2..=100000"),
        ("search --fail 1", "from 0 to 0.99"),
        ("search --fail NaN", "from 0 to 0.99"),
        ("route --plot a.png", ".svg"),
        ("route --plot no/such/folder.svg", "folder does not exist"),
        ("graph -s random -n 100000 -c 100", "the limit is"),
        ("search -s flood -n 2 --topics 1 --titles 1", "no query has an answer"),
    ] {
        let error = format!("{:#}", lab(line).unwrap_err());
        assert!(error.contains(cause), "{line}: {error}");
    }
}
