//! The daemon's flags.

use std::{
    collections::BTreeSet,
    env,
    fmt::Display,
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    time::Duration,
};

use clap::{
    Arg, CommandFactory, FromArgMatches, Parser, ValueEnum, builder::FalseyValueParser,
    value_parser,
};
use kruh_messages::overlay::Routing;
use kruh_proto::{Address, Error, Zone, limits};
use kruh_types::text::{parse_duration, parse_size};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// A node of Kruh, a self-organising key-value and table store.
///
/// Give all nodes the same --expect and --join, and they form one cluster. Without either, an empty
/// data directory founds a cluster, unless nodes that knew its address call it. A restart needs
/// no --join, and may be at another address. SIGTERM hands over the shards that this node keeps, and exits.
#[derive(Debug, Parser)]
#[command(name = "kruhd", version)]
pub struct Args {
    /// Holds the node's identity, its cluster, its peers and its records
    #[arg(long, env = "KRUH_DATA_DIR", value_name = "DIR", default_value = "./kruh-data")]
    pub data_dir: PathBuf,

    /// Where peers and the CLI connect
    #[arg(long, env = "KRUH_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    pub listen: Address,

    /// What peers dial; may be a DNS name [default: the listen address]
    #[arg(long, env = "KRUH_ADVERTISE", value_name = "HOST:PORT")]
    advertise: Option<Address>,

    /// Where the HTTP API listens, or `off`
    #[arg(long, env = "KRUH_HTTP", value_name = "HOST:PORT", default_value = "127.0.0.1:7480", value_parser = parse_http)]
    pub http: Http,

    /// Another name by which HTTP clients may call this node; repeatable
    #[arg(long, env = "KRUH_HTTP_HOST", value_name = "NAME", value_delimiter = ',')]
    pub http_host: Vec<String>,

    /// Where clients of Redis connect [default: nowhere]
    #[arg(long, env = "KRUH_REDIS", value_name = "HOST:PORT")]
    pub redis: Option<Address>,

    /// How long a Redis command may take; keep it below the clients' own timeouts, after which some send it again
    #[arg(long, env = "KRUH_REDIS_TIMEOUT", value_name = "DURATION", default_value = "2500ms", value_parser = parse_duration)]
    pub redis_timeout: Duration,

    /// Serve HTTP and Redis over TLS, with this chain of certificates in PEM; SIGHUP loads it again
    #[arg(long, env = "KRUH_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// The private key for --tls-cert, in PEM
    #[arg(long, env = "KRUH_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Any running node of the cluster, tried until it answers; repeatable
    #[arg(long, env = "KRUH_JOIN", value_name = "HOST:PORT", value_delimiter = ',')]
    pub join: Vec<Address>,

    /// Found a cluster once this many empty nodes, of this one and those in --join, have met and none of them knows one
    #[arg(long, env = "KRUH_EXPECT", value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub expect: Option<u16>,

    /// The cluster secret; peers need it, and clients need it or a token
    #[arg(long, env = "KRUH_SECRET_FILE", value_name = "FILE")]
    pub secret_file: Option<PathBuf>,

    /// Listen beyond loopback without a secret, so that anyone who can connect can do anything
    #[arg(long, env = "KRUH_INSECURE", value_parser = FalseyValueParser::new())]
    pub insecure: bool,

    /// Copies of each record; fixed by the founding node [default: 3]
    #[arg(long, env = "KRUH_REPLICAS", value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(limits::REPLICAS)))]
    pub replicas: Option<u8>,

    /// A shard's members go to different zones where they can
    #[arg(long, env = "KRUH_ZONE", value_name = "NAME")]
    pub zone: Option<Zone>,

    /// How lookups that start here choose their hops
    #[arg(long, env = "KRUH_ROUTING", default_value = "pastry")]
    pub routing: RoutingName,

    /// How long a node may be down before its replicas are rebuilt elsewhere
    #[arg(long, env = "KRUH_REPLACE_AFTER", value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    pub replace_after: Duration,

    /// Memory for the parts of the store that were read last
    #[arg(long, env = "KRUH_CACHE_SIZE", value_name = "SIZE", default_value = "48MiB", value_parser = parse_size)]
    pub cache_size: u64,

    /// Memory for copies of often read keys of which this node has no replica; 0 keeps none
    #[arg(long, env = "KRUH_HOT_CACHE_SIZE", value_name = "SIZE", default_value = "32MiB", value_parser = parse_size)]
    pub hot_cache_size: u64,

    /// Threads for links, HTTP and the protocol [default: half the cores, and at most 8]
    #[arg(long, env = "KRUH_THREADS", value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    threads: Option<u8>,

    /// Always sleep between requests, which saves CPU time and slows a client that writes one key after another
    #[arg(long, env = "KRUH_NO_POLLING", value_parser = clap::builder::FalseyValueParser::new())]
    no_polling: bool,

    /// What to log: a level such as `debug`, or directives such as `warn,kruh_node=debug`
    #[arg(
        long,
        env = "KRUH_LOG",
        value_name = "FILTER",
        default_value = "warn,kruhd=info,kruh_node=info,yamux=off,kruh_store=info,fjall=off,lsm_tree=off",
        value_parser = parse_log
    )]
    pub log: String,

    /// How to log; `json` is one object a line
    #[arg(
        long,
        env = "KRUH_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: LogFormat,

    /// Print the script that completes these flags in a shell, and exit
    #[arg(long, value_name = "SHELL", ignore_case = true)]
    pub completions: Option<clap_complete::Shell>,

    /// Write the manual page into this folder, and exit
    #[arg(long, value_name = "DIR", hide = true)]
    pub man_pages: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Checks the levels first: `EnvFilter` would take a misspelt one for a module's name, and log nothing.
fn parse_log(text: &str) -> Result<String, String> {
    for level in text.split(',').filter(|directive| !directive.contains('=')) {
        level.parse::<LevelFilter>().map_err(|error| error.to_string())?;
    }
    EnvFilter::try_new(text).map_err(|error| error.to_string())?;
    Ok(text.to_owned())
}

#[derive(Debug, Clone)]
pub struct Http(pub Option<Address>);

fn parse_http(text: &str) -> Result<Http, Error> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(Http(None));
    }
    Ok(Http(Some(text.parse()?)))
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum RoutingName {
    Pastry,
    Chord,
}

impl From<RoutingName> for Routing {
    fn from(name: RoutingName) -> Self {
        match name {
            RoutingName::Pastry => Self::Pastry,
            RoutingName::Chord => Self::Chord,
        }
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Args {
    /// The other half of the cores is for commits, merges and scans. A thread without a core of its own
    /// only costs wake-ups.
    pub fn threads(&self) -> usize {
        self.threads.map_or((cores() / 2).clamp(1, 8), usize::from)
    }

    /// With one core, or a container's quota of less than two, polling would take the time that the work needs.
    pub fn may_poll(&self) -> bool {
        !self.no_polling && cores() > 1
    }

    /// Reads the flags and the environment, and exits if they are wrong.
    pub fn read() -> Self {
        let matches = Self::command().mut_args(ignore_empty_variable).get_matches();
        let args = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let Some(expected) = args.expect
            && usize::from(expected) > args.listed_nodes() + 1
        {
            usage_error(format!(
                "--expect {expected} can never be met, since --join names {} nodes; list them all",
                args.listed_nodes()
            ));
        }
        args
    }

    pub fn warn_of_a_low_expect(&self) {
        if let Some(expected) = self.expect
            && 2 * usize::from(expected) <= self.listed_nodes()
        {
            tracing::warn!(
                "--expect {expected} is no majority of the nodes in --join, so groups of empty \
                 nodes that cannot reach each other would each found a cluster"
            );
        }
    }

    fn listed_nodes(&self) -> usize {
        self.join.iter().collect::<BTreeSet<_>>().len()
    }

    /// Writes what --completions or --man-pages asks for, if either is given.
    pub fn write_shell_help(&self) -> Option<io::Result<()>> {
        if let Some(shell) = self.completions {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Self::command(), "kruhd", &mut script);
            return Some(io::stdout().write_all(&script));
        }
        let folder = self.man_pages.as_ref()?;
        Some(clap_mangen::generate_to(Self::command(), folder))
    }

    /// `bound` stands in for a listen address whose port was left to the system.
    pub fn advertised(&self, bound: SocketAddr) -> Address {
        let address = match &self.advertise {
            Some(address) => address.clone(),
            None if self.listen.as_str().ends_with(":0") => {
                bound.to_string().parse().expect("a socket's address is one")
            }
            None => self.listen.clone(),
        };
        if address.is_wildcard() || address.as_str().ends_with(":0") {
            usage_error(format!(
                "peers cannot dial {address}; give --advertise with an address that they can"
            ));
        }
        address
    }
}

/// Docker Compose passes a variable that is not set as an empty one.
fn ignore_empty_variable(flag: Arg) -> Arg {
    let value = flag.get_env().and_then(env::var_os);
    if value.is_some_and(|value| value.is_empty()) { flag.env(None) } else { flag }
}

/// Exits as clap does for a bad flag.
pub fn usage_error(cause: impl Display) -> ! {
    eprintln!("kruhd: {cause}");
    std::process::exit(2)
}
