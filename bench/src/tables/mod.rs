//! `tables`: queries beside SQLite, an import, and what indexes cost, on three nodes.

mod flights;
mod indexes;
mod queries;
pub mod tpch;

use anyhow::Result;
use clap::ValueEnum;

use crate::Settings;

#[derive(clap::Args)]
pub struct Tables {
    #[command(flatten)]
    settings: Settings,
    /// What to measure [default: all]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// An import of made-up flights, and scans of them beside SQLite
    Queries,
    /// Building an index on --keys rows, and writing rows that have three
    Indexes,
}

impl Tables {
    pub async fn run(self) -> Result<()> {
        for part in if self.parts.is_empty() { Part::value_variants() } else { &self.parts } {
            match part {
                Part::Queries => queries::measure(&self.settings).await?,
                Part::Indexes => indexes::measure(&self.settings).await?,
            }
        }
        Ok(())
    }
}
