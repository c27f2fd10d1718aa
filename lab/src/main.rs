//! `kruh-lab`: classic peer-to-peer systems and Kruh's own, measured on equal terms. `docs/internals/lab.md`
//! tells how to use it and how to add a system.

mod args;
mod graph;
mod harness;
mod net;
mod parts;
mod range;
mod report;
mod route;
mod runs;
mod search;
mod system;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod topk;

use std::{
    collections::BTreeSet,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;

use self::{
    args::{Args, Command, Comparison},
    harness::{Entry, Scenario},
    report::Conditions,
    runs::Run,
};

/// The allocator sets the lab's speed, since a simulated message is a few allocations and little
/// else.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match execute(Args::parse().command, &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kruh-lab: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn execute(command: Command, out: &mut dyn Write) -> Result<()> {
    match command {
        Command::Route(args) => compare(&args, route::SYSTEMS, once, route::PLOTTED, out),
        Command::Range(args) => compare(&args, range::SYSTEMS, once, range::PLOTTED, out),
        Command::Search(args) => compare(&args, search::SYSTEMS, once, search::PLOTTED, out),
        Command::Topk(args) => compare(&args, topk::SYSTEMS, once, topk::PLOTTED, out),
        Command::Graph(args) => {
            compare(&args, graph::SYSTEMS, graph::Options::sweep, graph::PLOTTED, out)
        }
    }
}

fn once<O: Clone>(options: &O, _system: &str) -> Vec<O> {
    vec![options.clone()]
}

/// `sweep` gives the options of each of a system's runs at one size.
fn compare<O: clap::Args + Sync>(
    args: &Comparison<O>,
    systems: &[Entry<O>],
    sweep: fn(&O, &str) -> Vec<O>,
    plotted: &[&str],
    out: &mut dyn Write,
) -> Result<()> {
    let conditions =
        Conditions { seed: args.seed, fail: args.fail, churn: args.churn.unwrap_or(0.0) };
    let sizes: BTreeSet<usize> = args.nodes.iter().copied().collect();
    let mut runs = Vec::new();
    for system in systems.iter().filter(|system| args.includes(system.name)) {
        for &nodes in &sizes {
            let scenario = Scenario {
                churn: conditions.churn,
                fail: conditions.fail,
                trace: args.trace,
                ..Scenario::new(nodes, args.seed, args.queries)
            };
            for options in sweep(&args.options, system.name) {
                runs.push(Run { system, scenario: scenario.clone(), options });
            }
        }
    }
    let (lines, failure) = runs::run_all(&runs);
    let printed = report::print(&lines, &conditions, args.output, out);
    if let Some(path) = &args.plot
        && !lines.is_empty()
    {
        report::plot(&lines, &conditions, plotted, path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    match failure {
        Some(error) => Err(error),
        None => Ok(printed?),
    }
}
