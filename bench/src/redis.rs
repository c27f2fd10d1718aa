//! `redis`: `valkey-benchmark` against three nodes' door and against one Valkey, beside the Rust client.

use std::{collections::BTreeMap, net::TcpStream, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    Settings,
    driver::{self, Operation, VALUE_BYTES, median},
    peers::kruh::Cluster,
    servers::{Servers, free_ports},
};

const RUNS: usize = 3;
const IN_FLIGHT: usize = 256;

/// Each is a command, its connections and the depth of their pipelines, and how many are sent.
const WORKLOADS: [(&str, usize, usize, usize); 10] = [
    ("set", 256, 16, 200_000),
    ("get", 256, 16, 800_000),
    ("set", 50, 16, 160_000),
    ("get", 50, 16, 800_000),
    ("set", 16, 16, 80_000),
    ("get", 16, 16, 500_000),
    ("set", 50, 1, 60_000),
    ("get", 50, 1, 150_000),
    ("incr", 50, 1, 80_000),
    ("hset", 50, 1, 8_000),
];

#[derive(clap::Args)]
pub struct Redis {
    #[command(flatten)]
    settings: Settings,
}

impl Redis {
    pub async fn run(self) -> Result<()> {
        let Settings { keys, duration, .. } = self.settings;
        let mut figures = BTreeMap::<String, Vec<f64>>::new();
        for _ in 0..RUNS {
            let mut note = |name, per_second| figures.entry(name).or_default().push(per_second);
            let [door, valkey] = free_ports()?;
            let mut cluster = Cluster::start(&self.settings, 2).await?;
            cluster.add_with(&[format!("--redis=127.0.0.1:{door}")]).await?;
            cluster.settle().await?;
            let table = cluster.table(0)?;
            driver::load(&table, keys).await?;
            for (name, operation) in [("set", Operation::Put), ("get", Operation::Get)] {
                let speed = driver::run(&table, (operation, IN_FLIGHT), keys, duration).await?;
                note(format!("{name}, {IN_FLIGHT} in flight: the Rust client"), speed.per_second);
            }
            let _valkey = start_valkey(valkey).await?;
            for workload @ (command, connections, depth, _) in WORKLOADS {
                for (server, port) in [("Kruh", door), ("Valkey", valkey)] {
                    let name = format!("{command}, {connections} connections of {depth}: {server}");
                    note(name, self.measure(port, workload)?);
                }
            }
        }
        for (name, runs) in figures {
            self.settings.report(&name, median(runs), "requests/s");
        }
        Ok(())
    }

    fn measure(&self, port: u16, workload: (&str, usize, usize, usize)) -> Result<f64> {
        let (command, connections, depth, requests) = workload;
        let mut benchmark = Command::new("valkey-benchmark");
        benchmark.args(["--csv", "-t", command, "-p", &port.to_string()]);
        for (flag, number) in
            [("-c", connections), ("-P", depth), ("-n", requests), ("-d", VALUE_BYTES)]
        {
            benchmark.args([flag, &number.to_string()]);
        }
        // The other commands all go to one key.
        if matches!(command, "set" | "get") {
            benchmark.args(["-r", &self.settings.keys.to_string()]);
        }
        let ran = benchmark.output().context("cannot run valkey-benchmark")?;
        ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
        let printed = String::from_utf8(ran.stdout)?;
        let per_second = printed.lines().last().and_then(|line| line.split(',').nth(1));
        Ok(per_second.context("valkey-benchmark gave no figure")?.trim_matches('"').parse()?)
    }
}

/// One server that syncs each write before it answers.
async fn start_valkey(port: u16) -> Result<Servers> {
    let mut servers = Servers::new()?;
    let folder = servers.next_data_dir();
    std::fs::create_dir(&folder)?;
    let mut command = Command::new("valkey-server");
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
    command.args(["--appendonly", "yes", "--appendfsync", "always", "--dir"]).arg(folder);
    servers.start(command)?;
    servers.until(async || Ok(TcpStream::connect(("127.0.0.1", port))?)).await?;
    Ok(servers)
}
