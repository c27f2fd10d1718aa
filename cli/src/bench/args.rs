//! The flags of `bench`.

use std::{fmt, time::Duration};

use clap::{ValueEnum, builder::RangedU64ValueParser};
use kruh_proto::limits;
use kruh_types::text::{format_duration, parse_duration, parse_size};

use super::{checker::HEADER_BYTES, requests::Request};
use crate::{failure::Failure, flags::ignored};

/// The checker takes 72 bytes a key.
const MAX_KEYS: u64 = 10_000_000;
const MAX_IN_FLIGHT: u64 = 65_536;
/// The memory that the values of all requests in flight may take.
const MAX_BYTES_IN_FLIGHT: usize = 1 << 30;
pub const SCAN_KEYS: usize = 100;

#[derive(Debug, clap::Args)]
pub struct Bench {
    /// The mix of requests; YCSB's letters a, b, c, e and f work too
    #[arg(long, default_value = "mixed", ignore_case = true)]
    pub workload: Workload,
    /// How keys are chosen
    #[arg(long, default_value = "uniform", ignore_case = true)]
    pub distribution: Distribution,
    /// How many keys are loaded first
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = up_to(MAX_KEYS))]
    pub keys: usize,
    /// The size of each value, from 16 bytes to 4MiB
    #[arg(long, value_name = "SIZE", default_value = "256", value_parser = parse_value_size)]
    pub value_size: usize,
    /// How many requests are in flight
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to(MAX_IN_FLIGHT))]
    pub concurrency: usize,
    /// How long the mix runs
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub duration: Duration,
    /// Gets take any replica's value, and are not checked for being current
    #[arg(long)]
    pub stale: bool,
    /// Leave the table's keys in the cluster afterwards
    #[arg(long)]
    pub keep: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Workload {
    /// Half gets and half puts
    #[value(alias = "a")]
    Mixed,
    /// 95% gets and 5% puts
    #[value(alias = "b")]
    ReadMostly,
    /// Only gets
    #[value(aliases = ["c", "get"])]
    Read,
    /// Only puts
    #[value(alias = "put")]
    Write,
    /// 95% ranges of 100 keys and 5% puts
    #[value(alias = "e")]
    Scan,
    /// Half gets, and half gets that a conditional put follows
    #[value(alias = "f")]
    Modify,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Distribution {
    /// All alike
    Uniform,
    /// A few get most requests, with YCSB's exponent of 0.99
    Zipf,
}

fn up_to(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

fn parse_value_size(text: &str) -> Result<usize, String> {
    let bytes = parse_size(text).map_err(|error| error.to_string())?;
    match usize::try_from(bytes) {
        Ok(bytes @ HEADER_BYTES..=limits::VALUE_BYTES) => Ok(bytes),
        _ => {
            let max_mib = limits::VALUE_BYTES >> 20;
            Err(format!("a value that can be checked has {HEADER_BYTES} bytes to {max_mib} MiB"))
        }
    }
}

impl Bench {
    pub fn check(&self) -> Result<(), Failure> {
        let values = if self.workload == Workload::Scan { SCAN_KEYS.min(self.keys) } else { 1 };
        if self.concurrency * values * self.value_size > MAX_BYTES_IN_FLIGHT {
            return Err(Failure::input(
                "over 1 GiB of values would be in flight; lower --concurrency or --value-size",
            ));
        }
        if self.stale && matches!(self.workload, Workload::Write | Workload::Scan) {
            return Err(ignored("--stale", "bench", "it is for gets, and this workload has none"));
        }
        if self.duration.is_zero() {
            return Err(Failure::input("--duration must be above zero"));
        }
        Ok(())
    }
}

impl fmt::Display for Bench {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { keys, value_size, concurrency, .. } = self;
        let workload = name(self.workload);
        let distribution = name(self.distribution);
        let stale = if self.stale { " with stale gets" } else { "" };
        let duration = format_duration(self.duration);
        write!(
            f,
            "{workload}{stale} for {duration}, {concurrency} in flight, {distribution} over {keys} keys of {value_size} bytes"
        )
    }
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().unwrap_or_default().get_name().to_owned()
}

impl Workload {
    pub fn pick(self) -> Request {
        let (usual, share, other) = match self {
            Self::Mixed => (Request::Get, 0.5, Request::Put),
            Self::ReadMostly => (Request::Get, 0.95, Request::Put),
            Self::Read => return Request::Get,
            Self::Write => return Request::Put,
            Self::Scan => (Request::Scan, 0.95, Request::Put),
            Self::Modify => (Request::Get, 0.5, Request::Modify),
        };
        if rand::random_bool(share) { usual } else { other }
    }
}
