//! `txn` and `add`.

use std::{ffi::OsString, fs::File, io::IsTerminal, io::Read, path::PathBuf, time::Duration};

use kruh_client::{Client, Condition, ErrorKind, Number, Table, Version};
use kruh_proto::{
    limits,
    txn::{RequestId, Transaction, json},
};
use kruh_types::text::{insert_bytes, parse_duration};
use serde_json::{Map, json};

use crate::{
    args::KeyFormat,
    failure::Failure,
    input::read_stdin,
    keys::with_id,
    output::{Format, Output, note},
};

#[derive(Debug, clap::Args)]
pub struct Txn {
    /// The file with the steps; without it, or with -, stdin is read
    file: Option<PathBuf>,
    /// An idempotency key: for an hour, a repeat gets the first answer and has no effect
    #[arg(long)]
    id: Option<OsString>,
}

#[derive(Debug, clap::Args)]
pub struct Add {
    key: OsString,
    /// What to add, which may be negative. An absent key or field counts as 0
    #[arg(value_name = "N")]
    by: Number,
    /// The row's column, unless the whole value is the number
    #[arg(long, value_name = "NAME")]
    field: Option<String>,
    /// Only if the sum is at least this
    #[arg(long, value_name = "N")]
    min: Option<Number>,
    /// Only if the sum is at most this
    #[arg(long, value_name = "N")]
    max: Option<Number>,
    /// Only if the key has a value, so that a misspelt key is not created
    #[arg(long)]
    if_present: bool,
    /// Only if the key has this version
    #[arg(long, value_name = "VERSION", conflicts_with = "if_present")]
    if_version: Option<Version>,
    /// If this creates the key, delete it after this long. Any other key keeps its expiry
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// An idempotency key: for an hour, a repeat gets the first answer and has no effect
    #[arg(long)]
    id: Option<OsString>,
}

pub async fn run(
    client: &Client,
    table: &str,
    txn: Txn,
    output: &mut Output,
) -> Result<(), Failure> {
    let id = txn.id.as_ref().map(|id| RequestId::new(id.as_encoded_bytes())).transpose()?;
    let steps = json::parse_steps(&read_text(txn.file)?, &table.parse()?)?;
    match client.transact(Transaction { steps: steps.clone(), id }).await {
        Ok(outcomes) => output.json_text(json::format_results(&steps, &outcomes)),
        Err(error) => {
            // A script needs the step, and finds it where HTTP has it.
            if error.kind() == ErrorKind::ConditionFailed {
                let cause = json!({"code": "condition_failed", "message": error.to_string(), "step": error.step()});
                output.json(&json!({"error": cause}))?;
            }
            Err(error.into())
        }
    }
}

pub async fn add(
    table: &Table,
    keys: KeyFormat,
    args: Add,
    output: &mut Output,
) -> Result<(), Failure> {
    let key = keys.decode(&args.key)?;
    let mut table = with_id(table, args.id)?;
    if let Some(ttl) = args.ttl {
        table = table.with_ttl(ttl)?;
    }
    let mut add = kruh_client::Add::new(args.by);
    if let Some(field) = args.field {
        add = add.field(field);
    }
    if let Some(min) = args.min {
        add = add.min(min);
    }
    if let Some(max) = args.max {
        add = add.max(max);
    }
    let added = match args.if_version {
        Some(version) => table.add_if(&key, add, Condition::Version(version)).await?,
        None if args.if_present => table.add_if(&key, add, Condition::Present).await?,
        None => table.add(&key, add).await?,
    };
    let mut object = Map::new();
    insert_bytes(&mut object, "key", &key);
    object.insert("version".to_owned(), added.version.to_string().into());
    if output.format == Format::Json {
        return output.json_with_number(object, "number", &added.number.to_string());
    }
    object.insert("number".to_owned(), added.number.to_string().into());
    output.object(object, &[added.number.to_string()])
}

fn read_text(file: Option<PathBuf>) -> Result<Vec<u8>, Failure> {
    let Some(path) = file.filter(|path| path != "-") else {
        if std::io::stdin().is_terminal() {
            note("Type the steps as JSON, and end them with Ctrl-D.");
        }
        return read_stdin(limits::TXN_JSON_BYTES);
    };
    let mut text = Vec::new();
    let read = |file: File| file.take(limits::TXN_JSON_BYTES as u64 + 1).read_to_end(&mut text);
    match File::open(&path).and_then(read) {
        Ok(_) => Ok(text),
        Err(error) => Err(Failure::input(format!("cannot read {}: {error}", path.display()))),
    }
}
