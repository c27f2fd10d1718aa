//! `compare`: the same workloads against each store, in alternating runs.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};
use clap::{ValueEnum, value_parser};
use serde::Serialize;

use crate::{
    Format, Settings, chart,
    driver::{self, Operation, Store, median},
    peers::{etcd, kademlia, kruh},
    servers::Servers,
};

const LOAD: &str = "load";
const MEMORY: &str = "memory";
/// After all workloads, and without mapped files, which only etcd's resident memory counts.
const HEAP: &str = "heap";

/// In the order in which they run, after the load. So reads meet keys that were overwritten.
fn workloads(keys: u64) -> [(&'static str, (Operation, usize)); 7] {
    [
        ("put-1", (Operation::Put, 1)),
        ("put-256", (Operation::Put, 256)),
        ("get-1", (Operation::Get, 1)),
        ("get-256", (Operation::Get, 256)),
        ("scan-64", (Operation::Scan, 64)),
        ("scan-put-64", (Operation::ScanOrPut, 64)),
        ("txn-64", (Operation::Transaction { keys }, 64)),
    ]
}

fn names() -> [&'static str; 7] {
    workloads(0).map(|(name, _)| name)
}

#[derive(clap::Args)]
pub struct Compare {
    #[command(flatten)]
    settings: Settings,

    /// What to compare Kruh with; the flag alone measures only Kruh
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "etcd,etcd-leader,kademlia")]
    peers: Vec<Peer>,

    /// Run only these after the load, as for a profile
    #[arg(long, value_delimiter = ',', value_parser = names())]
    only: Vec<String>,

    /// How many runs the medians are taken of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    runs: u32,

    /// Also draw the ratios to etcd into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Peer {
    /// With a client that knows all three nodes, as it must to outlast one
    Etcd,
    /// With a client that talks only to the leader, which saves a hop
    EtcdLeader,
    Kademlia,
}

#[derive(Clone, Copy)]
struct Figure {
    value: f64,
    p99_ms: Option<f64>,
}

/// One store's figures in one run, by workload.
type Run = BTreeMap<&'static str, Figure>;

#[derive(Serialize)]
pub struct Row {
    pub workload: &'static str,
    pub peer: Peer,
    /// Above 1, Kruh is better.
    pub ratio: f64,
    unit: &'static str,
    kruh_value: f64,
    peer_value: f64,
    kruh_p99_ms: Option<f64>,
    peer_p99_ms: Option<f64>,
}

impl Compare {
    pub async fn run(self) -> Result<()> {
        let mut theirs: BTreeMap<_, _> =
            self.peers.iter().map(|&peer| (peer, Vec::new())).collect();
        if self.peers.iter().any(|&peer| peer != Peer::Kademlia) {
            eprintln!("{}", etcd::version()?);
        }
        let mut ours = Vec::new();
        for run in 1..=self.runs {
            eprintln!("run {run} of {}", self.runs);
            let cluster = kruh::Cluster::start(&self.settings, 3).await?;
            let store = kruh::Kruh::new(cluster.client(0)?)?;
            ours.push(self.measure("kruh", (cluster.servers, store), true).await?);
            for (peer, runs) in &mut theirs {
                runs.push(match peer {
                    Peer::Etcd => self.measure("etcd", etcd::start(false).await?, true).await?,
                    Peer::EtcdLeader => {
                        self.measure("etcd-leader", etcd::start(true).await?, true).await?
                    }
                    Peer::Kademlia => {
                        self.measure("kademlia", kademlia::start().await?, false).await?
                    }
                });
            }
        }
        let workloads = names().into_iter().chain([LOAD, MEMORY, HEAP]);
        let mut rows = Vec::new();
        for (&peer, runs) in &theirs {
            rows.extend(workloads.clone().filter_map(|name| Row::new(name, peer, &ours, runs)));
        }
        print(&rows, self.settings.output)?;
        self.chart.map_or(Ok(()), |path| chart::draw(&rows, &path))
    }

    async fn measure(
        &self,
        store_name: &str,
        (servers, store): (Servers, impl Store),
        is_database: bool,
    ) -> Result<Run> {
        let (Settings { keys, duration, .. }, mut run) = (&self.settings, Run::new());
        let mut note = |workload, value: f64, p99_ms: Option<f64>| {
            let p99 = p99_ms.map(|p99| format!(", p99 {p99:.2} ms")).unwrap_or_default();
            eprintln!("  {store_name} {workload}: {value:.0} {}{p99}", unit(workload));
            run.insert(workload, Figure { value, p99_ms });
        };
        let failed = |workload| format!("{store_name} failed in {workload}");
        let speed = driver::load(&store, *keys).await.with_context(|| failed(LOAD))?;
        note(LOAD, speed.per_second, Some(speed.p99_ms));
        note(MEMORY, servers.memory_mib()?, None);
        for (name, workload @ (operation, _)) in workloads(*keys) {
            let is_wanted = self.only.is_empty() || self.only.iter().any(|only| only == name);
            if is_wanted && (is_database || matches!(operation, Operation::Put | Operation::Get)) {
                let speed = driver::run(&store, workload, *keys, *duration).await;
                let speed = speed.with_context(|| failed(name))?;
                note(name, speed.per_second, Some(speed.p99_ms));
            }
        }
        note(HEAP, servers.heap_mib()?, None);
        Ok(run)
    }
}

fn unit(workload: &str) -> &'static str {
    match workload {
        MEMORY | HEAP => "MiB",
        LOAD => "keys/s",
        _ => "requests/s",
    }
}

impl Row {
    fn new(workload: &'static str, peer: Peer, ours: &[Run], theirs: &[Run]) -> Option<Self> {
        let middle = |runs: &[Run]| {
            let figures: Vec<_> =
                runs.iter().map(|run| run.get(workload)).collect::<Option<_>>()?;
            let p99s: Option<Vec<_>> = figures.iter().map(|figure| figure.p99_ms).collect();
            Some((median(figures.iter().map(|figure| figure.value)), p99s.map(median)))
        };
        let ((kruh_value, kruh_p99_ms), (peer_value, peer_p99_ms)) =
            (middle(ours)?, middle(theirs)?);
        let ratio = if [MEMORY, HEAP].contains(&workload) {
            peer_value / kruh_value
        } else {
            kruh_value / peer_value
        };
        let unit = unit(workload);
        Some(Self { workload, peer, ratio, unit, kruh_value, peer_value, kruh_p99_ms, peer_p99_ms })
    }
}

fn print(rows: &[Row], format: Format) -> Result<()> {
    let line = |[workload, peer, ratio, ours, theirs, unit, our_p99, their_p99]: [&str; 8]| {
        println!(
            "{workload:12}{peer:12}{ratio:>7}{ours:>9}{theirs:>9}  {unit:11}{our_p99:>12}{their_p99:>13}"
        );
    };
    if format == Format::Table {
        line(["workload", "peer", "ratio", "kruh", "peer", "unit", "kruh p99 ms", "peer p99 ms"]);
    }
    for row in rows {
        let p99 = |p99: Option<f64>| p99.map(|p99| format!("{p99:.2}")).unwrap_or_default();
        match format {
            Format::Json => println!("{}", serde_json::to_string(row)?),
            Format::Table => line([
                row.workload,
                row.peer.to_possible_value().unwrap_or_default().get_name(),
                &format!("{:.2}", row.ratio),
                &format!("{:.0}", row.kruh_value),
                &format!("{:.0}", row.peer_value),
                row.unit,
                &p99(row.kruh_p99_ms),
                &p99(row.peer_p99_ms),
            ]),
        }
    }
    Ok(())
}

#[test]
fn a_ratio_is_of_medians_and_above_1_where_kruh_is_better() {
    let run = |value| Run::from([LOAD, MEMORY].map(|name| (name, Figure { value, p99_ms: None })));
    let (ours, theirs) = ([90.0, 20.0, 10.0].map(run), [1.0, 40.0, 50.0].map(run));
    let ratio = |workload| Row::new(workload, Peer::Etcd, &ours, &theirs).map(|row| row.ratio);
    assert_eq!([LOAD, MEMORY, "scan-64"].map(ratio), [Some(0.5), Some(2.0), None]);
}
