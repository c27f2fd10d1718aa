//! `secret` and `token`.

use std::{
    fs::File,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Subcommand, ValueEnum};
use kruh_client::{Client, Token};
use kruh_proto::{
    TableName,
    access::{Grant, Role, Scope, TokenId, TokenOperation},
    client::Answer,
};
use kruh_types::text::{format_time, parse_duration, time_at};
use serde_json::{Map, Value, json};

use crate::{
    failure::{Exit, Failure},
    output::{Format, Output, note},
    output_file::cannot_write,
};

#[derive(Debug, Subcommand)]
pub enum SecretCommand {
    /// Make a random secret for a cluster
    Create {
        /// A new file that only you can read [default: stdout]
        file: Option<PathBuf>,
    },
}

#[derive(Debug, Subcommand)]
pub enum TokenCommand {
    /// Make a token. It is shown once, and stored nowhere
    Create {
        /// What its holder may do
        #[arg(long, ignore_case = true)]
        role: RoleName,
        /// Hold it to these tables, which need not exist yet [default: all]
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        tables: Vec<TableName>,
        /// Let it expire after this long [default: never]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// Whose it is, for `token list` and the nodes' logs
        #[arg(long, value_name = "TEXT")]
        name: Option<String>,
        /// A new file that only you can read [default: stdout]
        file: Option<PathBuf>,
    },
    /// List the tokens that are valid, without their secret part
    List,
    /// End a token. When this returns, no node that reaches a majority takes it
    Revoke {
        /// From `token list`; it is also the middle part of the token
        id: String,
    },
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum RoleName {
    /// Get, range, query, watch, back up, and see the status and metrics
    Read,
    /// Also change records and indexes
    Write,
    /// Also manage tokens, and have nodes leave or recover
    Admin,
}

pub fn secret(command: SecretCommand, output: &mut Output) -> Result<(), Failure> {
    let SecretCommand::Create { file } = command;
    let secret = hex::encode(rand::random::<[u8; 32]>());
    match unless_stdout(file.as_deref()) {
        Some(path) => write_new(path, &secret),
        None => output.line(&secret),
    }
}

/// A `-` is stdout, as it is for `export` and `backup`.
fn unless_stdout(file: Option<&Path>) -> Option<&Path> {
    file.filter(|&path| path != "-")
}

/// Never overwrites a file, which may be the only copy of a cluster's secret.
fn write_new(path: &Path, line: &str) -> Result<(), Failure> {
    let write = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        writeln!(file, "{line}")?;
        file.sync_all()
    };
    write().map_err(|error| cannot_write(path, &error))
}

pub async fn token(
    client: &Client,
    command: TokenCommand,
    output: &mut Output,
) -> Result<(), Failure> {
    match command {
        TokenCommand::Create { ttl: Some(ttl), .. } if ttl.as_millis() == 0 => {
            Err(Failure::input("a token's --ttl is at least 1ms; without it, it never expires"))
        }
        TokenCommand::Create { role, mut tables, ttl, name, file } => {
            let role = match role {
                RoleName::Read => Role::Read,
                RoleName::Write => Role::Write,
                RoleName::Admin => Role::Admin,
            };
            let name = name.unwrap_or_default();
            let ttl_ms = ttl.map(|ttl| ttl.as_millis() as u64);
            tables.sort();
            tables.dedup();
            let scope = if tables.is_empty() { Scope::AllTables } else { Scope::Tables(tables) };
            let operation = TokenOperation::Create { role, scope, name, ttl_ms };
            create(client, operation, file.as_deref(), output).await
        }
        TokenCommand::List => list(client, output).await,
        TokenCommand::Revoke { id } => {
            // Parsed here, since clap's message would repeat a token that is given by mistake.
            let id: TokenId = match id.parse::<Token>() {
                Ok(token) => token.id(),
                Err(_) => id.parse()?,
            };
            client.manage_tokens(TokenOperation::Revoke(id)).await?;
            let object = Map::from_iter([("id".to_owned(), id.to_string().into())]);
            output.object(object, &[format!("revoked token {id}")])
        }
    }
}

async fn create(
    client: &Client,
    operation: TokenOperation,
    file: Option<&Path>,
    output: &mut Output,
) -> Result<(), Failure> {
    let Answer::Token(token, grant) = client.manage_tokens(operation).await? else {
        return Err(unexpected_answer());
    };
    let mut object = describe(&grant);
    let file = unless_stdout(file);
    let delivered = match file {
        Some(path) => write_new(path, &token),
        None => {
            object.insert("token".to_owned(), token.clone().into());
            output.object(object.clone(), &[token]).and_then(|()| output.flush())
        }
    };
    if delivered.is_err() {
        // Nobody has the token, so it would only fill the list.
        let _ = client.manage_tokens(TokenOperation::Revoke(grant.id)).await;
    }
    delivered?;
    if file.is_none() {
        return Ok(());
    }
    output.object(object, &[format!("created token {} with the role {}", grant.id, grant.role)])
}

async fn list(client: &Client, output: &mut Output) -> Result<(), Failure> {
    let Answer::Grants(grants) = client.manage_tokens(TokenOperation::List).await? else {
        return Err(unexpected_answer());
    };
    if output.format == Format::Json {
        return output.json_lines(grants.iter().map(describe));
    }
    if grants.is_empty() {
        note("no tokens");
    }
    let mut grid = output.grid(FIELDS);
    for grant in &grants {
        grid.push_values(describe(grant).values())?;
    }
    grid.finish()
}

const FIELDS: [&str; 6] = ["id", "role", "created", "expires", "name", "tables"];

fn describe(Grant { id, role, scope, name, created_ms, expires_ms }: &Grant) -> Map<String, Value> {
    let time = |at_ms| format_time(time_at(at_ms));
    let values = [
        json!(id.to_string()),
        json!(role.to_string()),
        json!(time(*created_ms)),
        json!(expires_ms.map(time)),
        json!(name),
        match scope {
            Scope::AllTables => Value::Null,
            Scope::Tables(tables) => json!(tables),
        },
    ];
    FIELDS.map(str::to_owned).into_iter().zip(values).collect()
}

fn unexpected_answer() -> Failure {
    Failure::new(Exit::Unavailable, "the node's answer does not fit the request")
}
