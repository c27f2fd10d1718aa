//! `restore`: checks the whole file and the cluster, and only then writes the records.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use kruh_client::{Client, Table};
use kruh_proto::Expiry;
use kruh_types::text::{format_time, time_at, unix_ms};

use super::{
    Totals,
    format::{Block, Decoder, Entry, ReadError},
};
use crate::{
    failure::{Exit, Failure},
    output::{Output, note, progress_bar},
    queries::has_records,
    resend,
};

#[derive(Debug, clap::Args)]
pub struct Restore {
    /// What `backup` wrote; - is stdin
    file: PathBuf,
    /// Also into tables that have records: the backup's keys get its values, and other keys stay
    #[arg(long)]
    overwrite: bool,
    /// Only check the file and say what it holds; this needs no cluster
    #[arg(long, conflicts_with = "overwrite")]
    check: bool,
}

#[derive(Default)]
struct Contents {
    /// Each table's name and indexed columns.
    tables: Vec<(String, Vec<String>)>,
    totals: Totals,
    expired: u64,
}

pub async fn restore(
    client: &Client,
    timeout: Duration,
    Restore { file: path, overwrite, check }: Restore,
    output: &mut Output,
) -> Result<(), Failure> {
    let name = if path == Path::new("-") { "stdin".to_owned() } else { path.display().to_string() };
    let unreadable = |error: ReadError| Failure::input(format!("cannot restore {name}: {error}"));
    let file = open(&path).map_err(|error| unreadable(error.into()))?;
    if check {
        let contents = verify(&file, unix_ms(SystemTime::now())).map_err(unreadable)?;
        note_expired(contents.expired, "this machine's clock");
        return contents.totals.report("the backup is whole:", output);
    }
    // This machine's clock must not decide which rows are left out.
    let Contents { tables, mut totals, .. } = verify(&file, 0).map_err(unreadable)?;
    let now_ms = client.cluster_time_ms().await?;
    if !overwrite {
        refuse_nonempty_tables(client, &tables).await?;
    }

    let mut decoder = decoder(&file).map_err(unreadable)?;
    let mut table = None;
    let bar = progress_bar(totals.rows, "rows");
    let mut restored_rows = 0;
    let write = async {
        loop {
            match (decoder.block().map_err(unreadable)?, &table) {
                (Block::Table { name, .. }, _) => table = Some(client.table(&name.to_string())?),
                (Block::Records(mut entries), Some(table)) => {
                    entries.retain(|entry| is_live(entry, now_ms));
                    if entries.is_empty() {
                        // A table exists even if it has no rows, or all have expired.
                        resend::until_known(timeout, async || table.mark().await).await?;
                    }
                    put(table, &entries, timeout).await?;
                    restored_rows += entries.len() as u64;
                    bar.inc(entries.len() as u64);
                }
                (Block::End, _) => break,
                _ => {}
            }
        }
        // Indexes come last, since building one is faster than updating it with every write.
        for (name, columns) in &tables {
            for column in columns {
                bar.set_message(format!("rows; indexing {name}"));
                client.table(name)?.force_create_index(column, |_| bar.tick()).await?;
            }
        }
        Ok::<_, Failure>(())
    };
    if let Err(Failure { exit, message }) = write.await {
        if exit != Exit::OutcomeUnknown && bar.position() == 0 {
            return Err(Failure { exit, message });
        }
        return Err(Failure::new(
            Exit::OutcomeUnknown,
            format!(
                "the restore stopped part of the way; run it again with --overwrite. {message}"
            ),
        ));
    }
    drop(bar);
    note_expired(totals.rows - restored_rows, "the cluster's clocks");
    totals.rows = restored_rows;
    totals.report("restored", output)
}

fn note_expired(rows: u64, clock: &str) {
    if rows > 0 {
        note(format_args!("{rows} of its rows have expired since, by {clock}, and are left out"));
    }
}

/// A pipe cannot be read twice, so it is kept in a temporary file.
fn open(path: &Path) -> io::Result<File> {
    let mut pipe: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        let file = File::open(path)?;
        if file.metadata()?.is_file() {
            return Ok(file);
        }
        Box::new(file)
    };
    let in_folder = |error| {
        io::Error::other(format!(
            "no copy can be kept in {}: {error}",
            std::env::temp_dir().display()
        ))
    };
    let mut copy = tempfile::tempfile().map_err(in_folder)?;
    // The head comes first, so that an endless input of something else is refused at once.
    let head = super::Encoder::head();
    io::copy(&mut pipe.by_ref().take(head.len() as u64), &mut copy)?;
    if decoder(&copy).is_ok() {
        io::copy(&mut pipe, &mut copy).map_err(in_folder)?;
    }
    Ok(copy)
}

fn decoder(mut file: &File) -> Result<Decoder<impl Read>, ReadError> {
    file.rewind()?;
    Decoder::new(BufReader::new(file))
}

fn is_live((.., expires_ms): &Entry, now_ms: u64) -> bool {
    expires_ms.is_none_or(|at_ms| now_ms < at_ms)
}

/// Checks every block, and counts the rows that have not expired by `now_ms`.
fn verify(file: &File, now_ms: u64) -> Result<Contents, ReadError> {
    let mut decoder = decoder(file)?;
    let mut contents = Contents::default();
    let bar = progress_bar(file.metadata()?.len(), "bytes checked");
    let mut origin = String::new();
    loop {
        match decoder.block()? {
            Block::Start { cluster, began_ms } => {
                origin = format!(
                    "a backup of cluster {cluster} from {}",
                    format_time(time_at(began_ms))
                );
            }
            Block::Table { name, indexed_columns } => {
                contents.totals.add_table(&indexed_columns);
                contents.tables.push((name.to_string(), indexed_columns));
            }
            Block::Records(entries) => {
                let live = entries.iter().filter(|entry| is_live(entry, now_ms)).count();
                contents.totals.rows += live as u64;
                contents.expired += (entries.len() - live) as u64;
            }
            Block::End => break,
        }
        bar.set_position(decoder.offset);
    }
    drop(bar);
    note(origin);
    Ok(contents)
}

async fn refuse_nonempty_tables(
    client: &Client,
    tables: &[(String, Vec<String>)],
) -> Result<(), Failure> {
    let mut used = Vec::new();
    for (name, _) in tables {
        if has_records(&client.table(name)?).await? {
            used.push(name.as_str());
        }
    }
    if used.is_empty() {
        return Ok(());
    }
    Err(Failure::input(format!(
        "nothing was written, since these tables already hold data: {}. Drop them first, or give \
         --overwrite to write the backup's keys over theirs",
        used.join(", ")
    )))
}

async fn put(table: &Table, entries: &[Entry], timeout: Duration) -> Result<(), Failure> {
    let record =
        |(key, value, at_ms): &Entry| (key.clone(), value.clone(), at_ms.map(Expiry::AtMs));
    let write = async || table.put_each(entries.iter().map(record).collect()).await;
    Ok(resend::until_known(timeout, write).await?)
}
