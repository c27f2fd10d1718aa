//! The commands and their flags.

use std::{
    ffi::{OsStr, OsString},
    num::NonZeroUsize,
    path::PathBuf,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
use kruh_client::Version;
use kruh_import::Import;
use kruh_types::text::parse_duration;

use crate::{
    access::{SecretCommand, TokenCommand},
    backup::{Backup, Restore},
    bench::Bench,
    export::Export,
    failure::Failure,
    flags,
    index::Index,
    output::Format,
    queries::args::{Range, TopK},
    select::Select,
    txn::{Add, Txn},
};

const DEFAULT_TABLE: &str = "default";
const EXIT_CODES: &str = "\
Exit codes:
  0  done                      3  condition not met          5  outcome of a write unknown
  1  no such key               4  unavailable, not written   6  not allowed
  2  bad usage or input";

/// The command line of Kruh, a self-organising key-value and table store.
#[derive(Debug, Parser)]
#[command(name = "kruh", version, after_help = EXIT_CODES, next_help_heading = "Global options")]
pub struct Args {
    /// Any node of the cluster; with several, one that answers is used
    #[arg(
        long,
        global = true,
        env = "KRUH_NODE",
        value_name = "HOST:PORT[,...]",
        value_delimiter = ',',
        default_value = "127.0.0.1:7400"
    )]
    pub node: Vec<String>,

    /// The table, which exists from its first write
    #[arg(short, long, global = true, value_name = "NAME", default_value = DEFAULT_TABLE)]
    pub table: String,

    /// How results are printed; `json` is one object a line
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table",
        ignore_case = true
    )]
    pub output: Format,

    /// How long to go on without progress
    #[arg(long, global = true, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub timeout: Duration,

    /// The cluster secret, if it has one
    #[arg(long, global = true, env = "KRUH_SECRET_FILE", value_name = "FILE")]
    pub secret_file: Option<PathBuf>,

    /// A token, which is then used in place of the secret
    #[arg(long, global = true, env = "KRUH_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// Keys in arguments are base64
    #[arg(long, global = true)]
    pub key_base64: bool,

    #[command(subcommand)]
    pub command: Command,
}

impl Args {
    /// The commands as help, manual pages and completions show them.
    pub fn described() -> clap::Command {
        flags::hide_unused(Self::command().mut_args(without_empty_variable))
    }

    /// Reads a command line, with the program's name. Exits at a syntax error or `--help`.
    pub fn read(words: Vec<OsString>) -> Result<Self, Failure> {
        let mut root = Self::described();
        let matches = root.try_get_matches_from_mut(&words).unwrap_or_else(|error| error.exit());
        let mut args = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        flags::check(&root, &matches, &args)?;
        if flags::is_typed(&matches, "table") {
            flags::check_one_table(Self::command().mut_args(without_empty_variable), &words)?;
        }
        // Other commands read stdin for a `-`, so `… | kruh put KEY -` must not store a hyphen.
        if let Command::Put(Put { value: Some(value), .. }) = &args.command
            && value == "-"
            && !words.iter().any(|word| word == "--")
        {
            return Err(Failure::input(
                "`kruh put KEY` reads stdin without a `-`, and `kruh put KEY -- -` stores a hyphen",
            ));
        }
        // A secret on the command line beats a token in the environment.
        if flags::is_typed(&matches, "secret_file") && !flags::is_typed(&matches, "token_file") {
            args.token_file = None;
        }
        Ok(args)
    }
}

/// An empty variable counts as unset, since that is how Compose and scripts pass on an unset one.
fn without_empty_variable(flag: Arg) -> Arg {
    match flag.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => flag.env(None),
        _ => flag,
    }
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Set a key's value, and print its new version
    #[command(allow_negative_numbers = true)]
    Put(Put),

    /// Print a key's value
    #[command(allow_negative_numbers = true)]
    Get {
        key: OsString,
        /// Take any replica's value: it needs no majority, but may be out of date
        #[arg(long)]
        stale: bool,
    },

    /// Set or clear a key's expiry, keep its value, and print its new version
    #[command(allow_negative_numbers = true)]
    Expire(Expire),

    /// Remove a key, or all keys with a prefix; it succeeds also when there is none
    #[command(allow_negative_numbers = true)]
    Delete(Delete),

    /// Add to the number that a key or one of its fields holds, and print the sum
    #[command(allow_negative_numbers = true)]
    Add(Add),
    /// Run steps on any keys and tables, so that all take effect or none
    ///
    /// The steps are JSON, as in {"steps": [{"op": "add", "key": "a", "by": -5, "min": 0}, {"op": "put",
    /// "key": "b", "value": "x", "if_absent": true}]}. The ops are get, check, put, delete and add. A step
    /// without a "table" is in the one that --table names.
    Txn(Txn),
    /// Print the current records, and then their changes as they happen
    ///
    /// Each key's changes come in order. A value that was overwritten may be skipped, but never the
    /// last one. It runs until it is interrupted, or a shard has been out of reach for --timeout.
    Watch {
        /// Only keys that start with this
        #[arg(long, value_name = "TEXT")]
        prefix: Option<OsString>,
    },

    /// List records in the order of their keys, or of a column
    #[command(allow_negative_numbers = true)]
    Range(Range),

    /// List the records with the highest scores
    Topk(TopK),

    /// Run a SQL statement
    Query(Select),

    /// Run SQL at a prompt, with history and completion
    Shell,

    /// Load a CSV, TSV, JSON or JSON Lines file into the table; it may be gzipped
    Import(Import),

    /// Write the table out, in a form that `import` reads back
    Export(Export),

    /// Create, drop or list indexes, which make ranges, rankings and SQL read less
    #[command(subcommand)]
    Index(Index),

    /// List the tables with their sizes
    Tables,

    /// Remove a table, with its records and indexes
    Drop {
        /// The table, unless --table names it
        #[arg(value_name = "TABLE")]
        name: Option<String>,
        /// Go ahead without asking
        #[arg(long)]
        yes: bool,
    },

    /// Write every table, with its indexes and expiries, to one file while the cluster serves
    ///
    /// The backup is a snapshot: all tables as they were at one moment. One into a file starts again by
    /// itself if a node crashes meanwhile.
    Backup(Backup),

    /// Load a backup into this cluster, after checking all of it
    Restore(Restore),

    /// Show the nodes and the cluster's health
    Status,

    /// Wait until exactly N nodes are up and every shard is where it belongs
    Wait {
        /// How many nodes to wait for
        #[arg(long, value_name = "N")]
        nodes: NonZeroUsize,
    },

    /// Show the route to a key's shard, and the nodes that hold it
    #[command(allow_negative_numbers = true)]
    Locate { key: OsString },

    /// Have every node read and check all that it stores
    ///
    /// A node that finds damage is filled anew from the others. The exit code is 0 once every replica is whole or has been mended.
    Scrub,
    /// Have the node given by --node hand its data over and exit
    Leave {
        /// Even if fewer copies remain because another node is down
        #[arg(long)]
        force: bool,
    },

    /// Measure the cluster's speed with a mix of requests, and check what it answers
    ///
    /// The benchmark writes only to a new table of its own, and deletes those keys afterwards. It
    /// exits with 7 if an answer is wrong.
    Bench(Bench),

    /// Rebuild the shards whose majority is gone for good, from what is left
    ///
    /// The command shows what may be lost, and asks first. Nodes that are down can then never
    /// return with their data, so bring back any that you can instead.
    Recover {
        /// Go ahead without asking
        #[arg(long)]
        yes: bool,
    },

    /// Make a secret for a cluster
    #[command(subcommand)]
    Secret(SecretCommand),

    /// Create, list or revoke tokens, which let clients in with one role
    #[command(subcommand)]
    Token(TokenCommand),

    /// Print the script that completes commands in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },

    /// Write the manual pages into a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
}

#[derive(Debug, clap::Args)]
pub struct Put {
    pub key: OsString,
    /// The value; without it, stdin is read, byte for byte, and must not be empty
    pub value: Option<OsString>,
    /// Caught here so that the message can say what to do about them.
    #[arg(hide = true)]
    pub more_words: Vec<OsString>,
    /// Only if the key is at this version
    #[arg(long, value_name = "VERSION", conflicts_with = "if_absent")]
    pub if_version: Option<Version>,
    /// Only if the key has no value
    #[arg(long)]
    pub if_absent: bool,
    /// Delete the key after this long; a put without it clears any expiry
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub ttl: Option<Duration>,
    /// An idempotency key: for an hour, a repeat gets the first answer and has no effect
    #[arg(long)]
    pub id: Option<OsString>,
}

#[derive(Debug, clap::Args)]
pub struct Expire {
    pub key: OsString,
    /// How long the key has to live from now, such as 30s or 2h; or `never`
    #[arg(value_name = "DURATION|never", value_parser = parse_lifetime)]
    pub lifetime: Lifetime,
    /// Only if the key is at this version
    #[arg(long, value_name = "VERSION")]
    pub if_version: Option<Version>,
    /// An idempotency key: for an hour, a repeat gets the first answer and has no effect
    #[arg(long)]
    pub id: Option<OsString>,
}

/// `None` is for ever. A bare `Option` would tell clap that the argument may be left out.
#[derive(Debug, Clone, Copy)]
pub struct Lifetime(pub Option<Duration>);

fn parse_lifetime(text: &str) -> Result<Lifetime, String> {
    if text.eq_ignore_ascii_case("never") {
        return Ok(Lifetime(None));
    }
    match parse_duration(text) {
        Ok(ttl) => Ok(Lifetime(Some(ttl))),
        Err(error) => Err(format!("{error}; `never` clears the expiry")),
    }
}

#[derive(Debug, clap::Args)]
pub struct Delete {
    #[arg(required_unless_present = "prefix")]
    pub key: Option<OsString>,
    /// Only if the key is at this version
    #[arg(long, value_name = "VERSION")]
    pub if_version: Option<Version>,
    /// An idempotency key: for an hour, a repeat gets the first answer and has no effect
    #[arg(long)]
    pub id: Option<OsString>,
    /// All keys that start with this; it asks first
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["key", "if_version", "id"])]
    pub prefix: Option<OsString>,
    /// Go ahead without asking
    #[arg(long)]
    pub yes: bool,
}

/// How keys are spelt in arguments.
#[derive(Clone, Copy)]
pub struct KeyFormat {
    pub base64: bool,
}

impl KeyFormat {
    pub fn decode(self, argument: &OsStr) -> Result<Vec<u8>, Failure> {
        if !self.base64 {
            return Ok(argument.as_encoded_bytes().to_vec());
        }
        let decoded = BASE64_STANDARD.decode(argument.as_encoded_bytes());
        decoded.map_err(|error| Failure::input(format!("the key is not base64: {error}")))
    }
}
