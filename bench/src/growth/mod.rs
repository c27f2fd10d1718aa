//! `growth`: how Kruh's costs follow its data, its nodes, its disk and its keys' popularity.

mod cores;
mod hot_keys;
mod keys;
mod nodes;
mod snapshots;
mod transactions;

use anyhow::Result;
use clap::ValueEnum;

use crate::Settings;

#[derive(clap::Args)]
pub struct Growth {
    #[command(flatten)]
    settings: Settings,

    /// What to measure [default: all]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Ten times the keys: speed, memory, pages of a range, rest and a restart
    Keys,
    /// CPU time for a request at three nodes and at nine
    Nodes,
    /// Speed while a fourth node is filled
    Join,
    /// How many cores one node uses
    Cores,
    /// The busiest thread's share of a node's work, by default and with a larger server's threads
    Threads,
    /// Puts with 5 ms added to each sync, and gets with 1 ms to each read; it needs strace
    SlowDisk,
    /// Zipf reads through nodes without a replica, with and without their copies
    HotKeys,
    /// One `kruh get` process
    Cli,
    /// Adds to one key, and transfers among few accounts and many
    Transactions,
    /// Gets and puts with and without ten snapshots a second
    Snapshots,
    /// Memory while one backup lasts for --duration, under writes
    Backup,
}

impl Growth {
    pub async fn run(self) -> Result<()> {
        let settings = &self.settings;
        for part in if self.parts.is_empty() { Part::value_variants() } else { &self.parts } {
            match part {
                Part::Keys => keys::measure(settings).await?,
                Part::Nodes => nodes::cpu_time(settings).await?,
                Part::Join => nodes::join(settings).await?,
                Part::Cores => cores::used(settings).await?,
                Part::Threads => cores::busiest_thread(settings).await?,
                Part::SlowDisk => nodes::slow_disk(settings).await?,
                Part::HotKeys => hot_keys::measure(settings).await?,
                Part::Cli => nodes::cli(settings).await?,
                Part::Transactions => transactions::measure(settings).await?,
                Part::Snapshots => snapshots::cost(settings).await?,
                Part::Backup => snapshots::long_backup(settings).await?,
            }
        }
        Ok(())
    }
}
