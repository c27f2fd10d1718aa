//! `recover`: shows what a lost majority costs, and rebuilds once that is accepted.

use kruh_client::{Client, LostShard, Status};

use crate::{
    failure::Failure,
    input::confirm,
    output::{Format, Output, note},
};

pub async fn run(client: &Client, yes: bool, output: &mut Output) -> Result<(), Failure> {
    let status = client.status().await?;
    if status.lost.is_empty() {
        note("no shard has lost its majority, so there is nothing to recover");
        return Ok(());
    }
    list(&status.lost, output)?;
    output.flush()?;
    warn(&status);
    if !yes {
        confirm("Rebuild them?", "recover")?;
    }
    client.recover(&status).await?;
    let shards = status.lost.len();
    let nodes = status.nodes_up();
    note(format_args!(
        "rebuilt {shards} shards; `kruh wait --nodes {nodes}` returns when they have their copies"
    ));
    Ok(())
}

fn list(lost: &[LostShard], output: &mut Output) -> Result<(), Failure> {
    if output.format == Format::Json {
        return output.json_lines(lost);
    }
    let mut grid = output.grid(["shard", "records", "survivors", "down", "may be lost"]);
    for shard in lost {
        let loss = if shard.survivors.is_empty() {
            "every record"
        } else if shard.set_aside {
            "all writes since the restored copies were made"
        } else if shard.outdated {
            "all writes since the shard moved"
        } else if shard.undoes_deletes {
            "writes that the survivors missed, and deletes since the restored copies were made"
        } else {
            "writes that the survivors missed"
        };
        let survivors = shard.survivors.join(" ");
        let down = shard.down.join(" ");
        let records =
            if survivors.is_empty() { "unknown".to_owned() } else { shard.records.to_string() };
        grid.push(&[&shard.shard, &records, &survivors, &down, loss])?;
    }
    grid.finish()
}

fn warn(status: &Status) {
    let empty = status.lost.iter().filter(|shard| shard.survivors.is_empty()).count();
    let down = status.nodes.iter().filter(|node| !node.up).map(|node| node.address.as_str());
    note("");
    note(format_args!("{} shards have no majority. Recovery cannot be undone:", status.lost.len()));
    note("- Acknowledged writes that no survivor has are lost, and deleted keys may come back.");
    if empty > 0 {
        note(format_args!("- {empty} of these shards have no survivor, and start again EMPTY."));
    }
    note(format_args!(
        "- No node that is down now can ever rejoin with its data ({}).",
        down.collect::<Vec<_>>().join(", ")
    ));
    note("- They must be off. If they are only cut off, they take writes until they meet these");
    note("  nodes again. Then they all exit, and those writes are lost too.");
}
