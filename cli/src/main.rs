//! `kruh`: the command line. Results go to stdout; progress and errors go to stderr.

mod args;
mod bench;
mod cluster;
mod export;
mod failure;
mod import;
mod index;
mod keys;
mod output;
mod queries;
mod recover;
mod select;

use std::process::ExitCode;

use clap::Parser;
use kruh_client::{Client, Secret};

use self::{
    args::{Args, Command},
    failure::Failure,
    output::Output,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    let mut output = Output::new(args.output);
    let outcome = run(args, &mut output).await;
    // What was received before a failure is still printed.
    let flushed = output.flush().map_err(|failure| {
        Failure::new(failure.exit, format!("the command succeeded, but {}", failure.message))
    });
    match outcome.and(flushed) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

async fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    let mut builder =
        args.node.iter().fold(Client::builder(), |builder, node| builder.node(node.trim()));
    if let Some(path) = &args.secret_file {
        builder = builder.secret(Secret::read(path)?);
    }
    let client = builder.timeout(args.timeout).build()?;
    let (table, keys) = (client.table(&args.table)?, args::KeyFormat { base64: args.key_base64 });
    match args.command {
        Command::Put(put) => keys::put(&table, keys, put, output).await,
        Command::Get { key, stale } => keys::get(&table, &keys.decode(&key)?, stale, output).await,
        Command::Delete { key, if_version } => {
            keys::delete(&table, &keys.decode(&key)?, if_version, output).await
        }
        Command::Range(range) => queries::range(&table, keys, range, output).await,
        Command::Topk(top_k) => queries::top_k(&table, top_k, output).await,
        Command::Import(import) => import::run(&table, import, output).await,
        Command::Export(export) => export::run(&table, &args.table, export, output).await,
        Command::Query(select) => select::run(&client, &args.table, select, output).await,
        Command::Index(command) => index::run(&client, &table, command, output).await,
        Command::Tables => cluster::tables(&client, output).await,
        Command::Status => cluster::status(&client, output).await,
        Command::Wait { nodes } => Ok(client.wait_for_nodes(nodes.get()).await.map(drop)?),
        Command::Locate { key } => cluster::locate(&table, &keys.decode(&key)?, output).await,
        Command::Leave { force } => cluster::leave(&client, &args.node[0], force).await,
        Command::Bench(bench) => {
            bench::run(&client, (&args.table, args.timeout), bench, output).await
        }
        Command::Recover { yes } => recover::run(&client, yes, output).await,
    }
}
