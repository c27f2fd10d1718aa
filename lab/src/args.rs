//! The command line.

use std::path::PathBuf;

use clap::{
    Arg, Parser, Subcommand,
    builder::{PossibleValuesParser, RangedU64ValueParser},
};

use crate::{graph, harness::Entry, range, report::Format, route, search, topk};

const MAX_NODES: usize = 100_000;

/// Runs classic peer-to-peer systems, and Kruh's own, on one seeded simulated network.
#[derive(Parser)]
#[command(version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Look keys up in structured overlays
    #[command(mut_args = customise(route::SYSTEMS, "1000"))]
    Route(Comparison<route::Options>),
    /// Find all keys in a range
    #[command(mut_args = customise(range::SYSTEMS, "500"))]
    Range(Comparison<range::Options>),
    /// Find files in unstructured and hybrid networks
    #[command(mut_args = customise(search::SYSTEMS, "1000"))]
    Search(Comparison<search::Options>),
    /// Find the k rows with the highest scores
    #[command(mut_args = customise(topk::SYSTEMS, "50"))]
    Topk(Comparison<topk::Options>),
    /// Build random graphs, and flood them from node to node
    #[command(mut_args = customise(graph::SYSTEMS, "20"))]
    Graph(Comparison<graph::Options>),
}

#[derive(clap::Args)]
pub struct Comparison<O: clap::Args> {
    /// The size of the network; several, as in 100,1000, make a sweep
    #[arg(short, long, value_name = "N", default_value = "1000", num_args = 1.., value_delimiter = ',', value_parser = count_in(2, MAX_NODES))]
    pub nodes: Vec<usize>,

    /// The same seed gives the same results
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,

    /// Which systems run
    #[arg(short, long, value_name = "NAME", default_value = ALL, num_args = 1.., value_delimiter = ',', ignore_case = true)]
    pub system: Vec<String>,

    /// This share of the nodes crashes just before the queries
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, allow_negative_numbers = true, value_parser = number_in(0.0, 0.99))]
    pub fail: f64,

    /// This share of the nodes leaves, and as many join, while the queries run [default if given: 0.1]
    #[arg(long, value_name = "SHARE", num_args = 0..=1, default_missing_value = "0.1", allow_negative_numbers = true, value_parser = number_in(0.0, 10.0))]
    pub churn: Option<f64>,

    /// How many queries are measured
    #[arg(long, value_name = "N", required = false, value_parser = count_in(1, 100_000))]
    pub queries: usize,

    /// Print the first query of each run, message by message
    #[arg(long)]
    pub trace: bool,

    /// How results are printed; `json` is one object a line
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    pub output: Format,

    /// Also draw the results
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    pub plot: Option<PathBuf>,

    #[command(flatten)]
    pub options: O,
}

const ALL: &str = "all";

impl<O: clap::Args> Comparison<O> {
    pub fn includes(&self, system: &str) -> bool {
        self.system
            .iter()
            .any(|name| name.eq_ignore_ascii_case(system) || name.eq_ignore_ascii_case(ALL))
    }
}

/// Fills in what differs between the commands: the systems' names and the default `--queries`.
fn customise<O>(systems: &'static [Entry<O>], queries: &'static str) -> impl Fn(Arg) -> Arg {
    move |arg| match arg.get_id().as_str() {
        "system" => arg.value_parser(PossibleValuesParser::new(
            systems.iter().map(|entry| entry.name).chain([ALL]),
        )),
        "queries" => arg.default_value(queries),
        _ => arg,
    }
}

pub fn count_in(min: usize, max: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min as u64..=max as u64)
}

pub fn number_in(min: f64, max: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| match text.parse() {
        Ok(number) if (min..=max).contains(&number) => Ok(number),
        _ => Err(format!("it must be a number from {min} to {max}")),
    }
}

/// The path is checked before the runs, so that a mistake in it wastes none of them.
fn svg_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        return Err("a plot is an SVG file, so its name must end in .svg".to_owned());
    }
    if !path.with_file_name(".").is_dir() {
        return Err("its folder does not exist".to_owned());
    }
    Ok(path)
}
