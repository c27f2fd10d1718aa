//! `kruh`: the command line. Results go to stdout; progress and errors go to stderr.

mod access;
mod args;
mod backup;
mod bench;
mod cluster;
mod export;
mod failure;
mod flags;
mod import;
mod index;
mod input;
mod interrupt;
mod keys;
mod output;
mod output_file;
mod queries;
mod recover;
mod remove;
mod resend;
mod select;
mod shell;
mod txn;
mod watch;

use std::process::ExitCode;

use kruh_client::{Client, Secret, Token};

use self::{
    args::{Args, Command, Delete},
    failure::Failure,
    output::Output,
};

fn main() -> ExitCode {
    let args = match Args::read(std::env::args_os().collect()) {
        Ok(args) => args,
        Err(failure) => return failure.report(),
    };
    let mut output = Output::new(args.output);
    let outcome = run_to_end(args, &mut output);
    // What was received before a failure is still printed.
    let flushed = output.flush().map_err(|failure| {
        Failure::new(failure.exit, format!("the command succeeded, but {}", failure.message))
    });
    match outcome.and(flushed) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn run_to_end(args: Args, output: &mut Output) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Failure::input)?;
    let outcome = runtime.block_on(run(args, output));
    // The DNS lookup of a node that was not needed may still run, and is not waited for.
    runtime.shutdown_background();
    outcome
}

fn client(args: &Args) -> Result<Client, Failure> {
    let mut builder = Client::builder();
    for node in &args.node {
        builder = builder.node(node.trim());
    }
    if let Some(path) = &args.token_file {
        builder = builder.token(Token::read(path)?);
    } else if let Some(path) = &args.secret_file {
        builder = builder.secret(Secret::read(path)?);
    }
    Ok(builder.timeout(args.timeout).build()?)
}

/// Some commands need no cluster, and work before the files that the environment names exist.
async fn run(args: Args, output: &mut Output) -> Result<(), Failure> {
    match args.command {
        Command::Secret(command) => access::secret(command, output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::described(), "kruh", &mut script);
            output.value(&script)
        }
        Command::ManPages { folder } => clap_mangen::generate_to(Args::described(), &folder)
            .map_err(|error| output_file::cannot_write(&folder, &error)),
        _ => run_with_cluster(args, output).await,
    }
}

async fn run_with_cluster(args: Args, output: &mut Output) -> Result<(), Failure> {
    let client = client(&args)?;
    let table = client.table(&args.table)?;
    let keys = args::KeyFormat { base64: args.key_base64 };
    match args.command {
        Command::Put(put) => keys::put(&table, keys, put, output).await,
        Command::Get { key, stale } => keys::get(&table, &keys.decode(&key)?, stale, output).await,
        Command::Expire(expire) => keys::expire(&table, keys, expire, output).await,
        Command::Delete(Delete { key: Some(key), if_version, id, .. }) => {
            keys::delete(&keys::with_id(&table, id)?, &keys.decode(&key)?, if_version, output).await
        }
        Command::Delete(Delete { prefix, yes, .. }) => {
            let prefix = keys.decode(&prefix.unwrap_or_default())?;
            remove::delete_prefix(&table, &args.table, &prefix, yes, output).await
        }
        Command::Add(add) => txn::add(&table, keys, add, output).await,
        Command::Txn(steps) => txn::run(&client, &args.table, steps, output).await,
        Command::Watch { prefix } => {
            watch::run(&table, &keys.decode(&prefix.unwrap_or_default())?, output).await
        }
        Command::Drop { name, yes } => {
            let name = name.unwrap_or(args.table);
            remove::drop_table(&client, &name, yes, output).await
        }
        Command::Backup(backup) => backup::backup(&client, &backup, output).await,
        Command::Restore(restore) => backup::restore(&client, args.timeout, restore, output).await,
        Command::Range(range) => queries::range(&table, keys, range, output).await,
        Command::Topk(top_k) => queries::top_k(&table, top_k, output).await,
        Command::Import(import) => import::run(&table, args.timeout, import, output).await,
        Command::Export(export) => export::run(&table, &args.table, export, output).await,
        Command::Query(select) => select::run(&client, select, output).await,
        Command::Shell => shell::run(&client, output).await,
        Command::Index(command) => index::run(&client, &table, command, output).await,
        Command::Tables => cluster::tables(&client, output).await,
        Command::Status => cluster::status(&client, output).await,
        Command::Wait { nodes } => {
            client.wait_for_nodes(nodes.get()).await?;
            Ok(())
        }
        Command::Locate { key } => cluster::locate(&table, &keys.decode(&key)?, output).await,
        Command::Scrub => cluster::scrub(&client, output).await,
        Command::Leave { force } => cluster::leave(&client, &args.node[0], force).await,
        Command::Bench(bench) => bench::run(&client, args.timeout, bench, output).await,
        Command::Recover { yes } => recover::run(&client, yes, output).await,
        Command::Token(command) => access::token(&client, command, output).await,
        Command::Secret(_) | Command::Completions { .. } | Command::ManPages { .. } => {
            unreachable!("`run` has taken these")
        }
    }
}
