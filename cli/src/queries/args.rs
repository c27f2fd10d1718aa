//! The flags of `range` and `topk`.

use std::ffi::OsString;

use clap::{ValueEnum, value_parser};
use kruh_proto::limits;

#[derive(Debug, clap::Args)]
pub struct Range {
    /// The lower bound, included; '' for none
    pub from: Option<OsString>,
    /// The upper bound, included; '' for none
    pub to: Option<OsString>,
    /// Only keys that start with this; with --by, only such texts
    #[arg(long, value_name = "TEXT")]
    pub prefix: Option<OsString>,
    /// Order by a column or a SQL expression, to which the bounds then apply
    #[arg(long, value_name = "COLUMN", allow_hyphen_values = true)]
    pub by: Option<String>,
    /// Take the bounds as text even if they spell numbers
    #[arg(long, requires = "by")]
    pub text: bool,
    /// At most this many records
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
    /// Start behind this key; with --by, use --cursor
    #[arg(long, value_name = "KEY")]
    pub after: Option<OsString>,
    /// With --by: start behind the record that had this "cursor" in JSON output
    #[arg(long)]
    pub cursor: Option<String>,
    /// Go from the upper bound to the lower
    #[arg(long)]
    pub reverse: bool,
    #[command(flatten)]
    pub query: QueryFlags,
}

#[derive(Debug, clap::Args)]
pub struct TopK {
    /// How many records
    #[arg(value_parser = value_parser!(u32).range(..=i64::from(limits::TOP_K)), allow_negative_numbers = true)]
    pub k: u32,
    /// The score: a column or a SQL expression. Rows without a number there are left out
    #[arg(long, value_name = "EXPR", default_value = "_value", allow_hyphen_values = true)]
    pub by: String,
    /// Lowest scores first
    #[arg(long)]
    pub asc: bool,
    /// How to find them
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub algorithm: Algorithm,
    #[command(flatten)]
    pub query: QueryFlags,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Algorithm {
    /// Whichever should read least
    Auto,
    /// Each keeper ranks its own rows; for any score
    Fd,
    /// The Threshold Algorithm; for a monotone score of indexed columns
    Ta,
    /// The Best Position Algorithm; like `ta`, and never deeper
    Bpa,
    /// Three phases with a uniform threshold; for a weighted sum of indexed columns
    Tput,
}

#[derive(Debug, clap::Args)]
pub struct QueryFlags {
    /// Only rows for which this SQL condition holds
    #[arg(long = "where", value_name = "COND", allow_hyphen_values = true)]
    pub filter: Option<String>,
    /// After the results, tell on stderr how the query ran
    #[arg(long)]
    pub explain: bool,
    /// Print what can be reached even if shards are missing; the exit code is still 4
    #[arg(long)]
    pub allow_partial: bool,
    /// Read each record as it is at its turn, and not one snapshot; a scan then goes on through crashes
    #[arg(long)]
    pub no_snapshot: bool,
}
