//! `kruh-bench`: the figures of `docs/performance.md`. It starts its own clusters on loopback, one at
//! a time, and reads `/proc`, so it needs Linux.

mod chart;
mod compare;
mod driver;
mod growth;
mod peers;
mod redis;
mod servers;
mod tables;

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use clap::{Parser, Subcommand, ValueEnum, value_parser};
use kruh_types::text::parse_duration;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use self::{
    compare::Compare,
    growth::Growth,
    redis::Redis,
    tables::{Tables, tpch::Tpch},
};

/// The clients share the cores with the servers, so the less they take the better, for all alike.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Compares Kruh with etcd and Kademlia, and measures how it grows.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Drive three nodes of Kruh, etcd and Kademlia with the same loop; etcd comes from PATH
    Compare(Compare),
    /// Measure Kruh with more keys, more nodes, a slow disk and hot keys
    Growth(Growth),
    /// Measure queries beside SQLite, an import, and what indexes cost
    Tables(Tables),
    /// Measure the queries of TPC-H beside SQLite
    Tpch(Tpch),
    /// Measure the Redis door beside Valkey and the Rust client; Valkey's programs come from PATH
    Redis(Redis),
    #[command(hide = true)]
    KademliaNode { port: u16 },
}

#[derive(clap::Args)]
struct Settings {
    /// How results are printed; `json` is one object a line
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,

    /// The folder of `kruhd` and `kruh` [default: that of this program]
    #[arg(long, env = "KRUH_BIN", value_name = "DIR")]
    binaries: Option<PathBuf>,

    /// How many keys are loaded
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u64).range(1000..=10_000_000))]
    keys: u64,

    /// How long each workload is measured
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    duration: Duration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Settings {
    fn report(&self, measure: &str, value: f64, unit: &str) {
        match self.output {
            Format::Json => {
                println!("{}", json!({"measure": measure, "value": value, "unit": unit}))
            }
            Format::Table => println!("{measure:68}{value:>10.2} {unit}"),
        }
    }

    fn binary(&self, name: &str) -> Result<PathBuf> {
        let path = match &self.binaries {
            Some(folder) => folder.join(name),
            None => std::env::current_exe()?.with_file_name(name),
        };
        if !path.is_file() {
            bail!(
                "{} does not exist; build it, or name its folder with --binaries",
                path.display()
            );
        }
        Ok(path)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let run = async {
        match Args::parse().command {
            Command::Compare(compare) => compare.run().await,
            Command::Growth(growth) => growth.run().await,
            Command::Tables(tables) => tables.run().await,
            Command::Tpch(tpch) => tpch.run().await,
            Command::Redis(redis) => redis.run().await,
            Command::KademliaNode { port } => peers::kademlia::serve(port).await,
        }
    };
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Dropping the run ends its servers and removes their data.
    tokio::select! {
        outcome = run => outcome,
        _ = terminate.recv() => bail!("interrupted"),
        _ = interrupt.recv() => bail!("interrupted"),
    }
}
