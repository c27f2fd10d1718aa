//! `backup`: reads every table from one snapshot, and streams it into a file.

mod format;
mod restore;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::SystemTime,
};

use kruh_client::{Client, Range, Snapshot};
use kruh_proto::{Key, limits};
use kruh_types::text::unix_ms;
use serde_json::Map;

use self::format::{BLOCK_BYTES, Block, Decoder, Encoder};
pub use self::restore::{Restore, restore};
use crate::{
    failure::{Exit, Failure},
    output::{Output, count, note, progress_bar},
    output_file::OutputFile,
};

/// What a backup holds.
#[derive(Default)]
struct Totals {
    tables: u64,
    rows: u64,
    indexes: u64,
}

/// A backup that has lost its snapshot this often gives up.
const MAX_TRIES: u32 = 5;

#[derive(Debug, clap::Args)]
pub struct Backup {
    /// The file, which is replaced only by a complete backup; - is stdout
    pub file: PathBuf,
    /// Also replace a backup of another cluster
    #[arg(long)]
    pub overwrite: bool,
    /// Read each record as it is at its turn, and not one snapshot; a scan then goes on through crashes
    #[arg(long)]
    pub no_snapshot: bool,
}

pub async fn backup(client: &Client, args: &Backup, output: &mut Output) -> Result<(), Failure> {
    let path = args.file.as_path();
    let is_piped = path == "-";
    if is_piped && io::stdout().is_terminal() {
        return Err(Failure::input("a backup is not text; name a file, or pipe it to a program"));
    }
    let create = || (!is_piped).then(|| OutputFile::create_private(path)).transpose();
    let mut file = create()?;
    let cluster = client.status().await?.cluster;
    // After a loss, a scheduled backup of the new, empty cluster must not replace the last good one.
    if let Some(other) = cluster_of(path)
        && !is_piped
        && !args.overwrite
        && other != cluster
    {
        return Err(Failure::input(format!(
            "{} is a backup of another cluster, {other}; name another file, or give --overwrite",
            path.display()
        )));
    }
    let can_start_again = file.as_ref().is_some_and(OutputFile::is_replaced_whole);
    let mut tries = 1;
    let totals = loop {
        let snapshot = if args.no_snapshot { None } else { Some(client.snapshot().await?) };
        let mut has_written = false;
        let write = |bytes: &[u8]| {
            has_written = true;
            match &mut file {
                Some(file) => file.write(bytes),
                // A reader that hangs up has not got a backup.
                None => output.value(bytes).map_err(|failure| Failure::input(failure.message)),
            }
        };
        let outcome = write_tables(client, snapshot.as_ref(), &cluster, write).await;
        let Some(snapshot) = snapshot else { break outcome? };
        snapshot.close().await;
        match outcome {
            Err(failure)
                if failure.exit == Exit::Unavailable
                    && tries < MAX_TRIES
                    && (can_start_again || !has_written) =>
            {
                note(format_args!("starting again: {}", failure.message));
            }
            outcome => break outcome?,
        }
        tries += 1;
        if has_written {
            drop(file);
            file = create()?;
        }
    };
    match file {
        Some(file) => file.finish(output)?,
        None => {
            output.flush().map_err(|failure| Failure::input(failure.message))?;
            output.reserve_for_file();
        }
    }
    totals.report("backed up", output)
}

async fn write_tables(
    client: &Client,
    snapshot: Option<&Snapshot>,
    cluster: &str,
    mut write: impl FnMut(&[u8]) -> Result<(), Failure>,
) -> Result<Totals, Failure> {
    let began_ms = unix_ms(SystemTime::now());
    let sizes = match snapshot {
        Some(snapshot) => snapshot.tables().await?,
        None => client.current_tables().await?,
    };
    let existing: BTreeSet<_> = sizes.iter().map(|size| size.table.clone()).collect();
    let mut tables: BTreeMap<_, _> =
        existing.iter().map(|name| (name.clone(), Vec::new())).collect();
    for index in client.indexes().await? {
        tables.entry(index.table).or_default().push(index.column);
    }

    let mut encoder = Encoder::default();
    let mut totals = Totals::default();
    let bar = progress_bar(sizes.iter().map(|size| size.rows).sum(), "rows");
    write(&Encoder::head())?;
    write(&encoder.block(&Block::Start { cluster: cluster.to_owned(), began_ms }))?;
    for (name, indexed_columns) in tables {
        totals.add_table(&indexed_columns);
        write(&encoder.block(&Block::Table { name: name.parse()?, indexed_columns }))?;
        let table = client.table(&name)?;
        let mut rows = match snapshot {
            Some(snapshot) => snapshot.range(&table, Range::all()),
            None => table.range(Range::all().no_snapshot()),
        };
        // A name that only an index has is no table, and gets no block of records.
        let mut has_more = existing.contains(&name);
        while has_more {
            let mut entries = Vec::new();
            let mut bytes = 0;
            while bytes < BLOCK_BYTES && entries.len() < limits::BATCH_RECORDS {
                let Some(record) = rows.next().await? else {
                    has_more = false;
                    break;
                };
                bytes += record.key.len() + record.value.len();
                let expires_ms = record.expires.map(unix_ms);
                entries.push((Key::try_from(record.key)?, record.value, expires_ms));
            }
            totals.rows += entries.len() as u64;
            bar.set_position(totals.rows);
            write(&encoder.block(&Block::Records(entries)))?;
        }
    }
    write(&encoder.block(&Block::End))?;
    Ok(totals)
}

/// The cluster that the file is a backup of, if it is a backup.
fn cluster_of(path: &Path) -> Option<String> {
    if !path.is_file() {
        return None;
    }
    let file = File::open(path).ok()?;
    match Decoder::new(file).ok()?.block().ok()? {
        Block::Start { cluster, .. } => Some(cluster),
        _ => None,
    }
}

impl Totals {
    fn add_table(&mut self, indexed_columns: &[String]) {
        self.tables += 1;
        self.indexes += indexed_columns.len() as u64;
    }

    fn describe(&self, verb: &str) -> String {
        format!(
            "{verb} {} in {}, with {}",
            count(self.rows, "row", "rows"),
            count(self.tables, "table", "tables"),
            count(self.indexes, "index", "indexes")
        )
    }

    fn report(&self, verb: &str, output: &mut Output) -> Result<(), Failure> {
        let fields = [("rows", self.rows), ("tables", self.tables), ("indexes", self.indexes)];
        let object = Map::from_iter(fields.map(|(name, count)| (name.to_owned(), count.into())));
        output.object(object, &[self.describe(verb)])
    }
}
