//! `status`, `tables`, `locate`, `scrub` and `leave`.

use std::collections::BTreeSet;

use indicatif::{HumanBytes, ProgressBar};
use kruh_client::{
    Client, NodeScrub, NodeStatus, ReplicaStatus, Scrub, Status, Table, TableSize, ZoneStatus,
};
use serde_json::{Map, Value, json};

use crate::{
    failure::Failure,
    output::{Format, Output, note, progress_bar, progress_count},
};

/// Enough of an id to tell the nodes of any cluster apart by eye.
const SHORT_ID_CHARS: usize = 8;

pub async fn status(client: &Client, output: &mut Output) -> Result<(), Failure> {
    let status = client.status().await?;
    if output.format == Format::Json {
        return output.json(&json!(status));
    }
    let is_table = output.format == Format::Table;
    if is_table {
        print_health(&status, output)?;
    }
    let mut grid =
        output.grid(["id", "address", "state", "records", "shards", "keeps", "zone", "release"]);
    for node in &status.nodes {
        grid.push(&node_row(node, is_table))?;
    }
    grid.finish()
}

fn print_health(status: &Status, output: &mut Output) -> Result<(), Failure> {
    let health = if status.healthy { "healthy" } else { "not healthy" };
    output.line(&format!(
        "cluster {}: {health}; {} of {} nodes up, {} shards serving, {} of {} copies",
        status.cluster,
        status.nodes_up(),
        status.nodes.len(),
        status.shards,
        status.copies,
        status.replicas
    ))?;
    for problem in &status.problems {
        output.line(&format!("  - {problem}"))?;
    }
    if status.nodes.len() < usize::from(status.replicas) {
        output.line(&format!("  - join more nodes to keep all {} copies", status.replicas))?;
    }
    for work in &status.work {
        output.line(&format!("  - in progress, {}", work.description))?;
    }
    for ZoneStatus { zone, nodes, up, needed_by, .. } in &status.zones {
        let risk = match needed_by {
            0 if !status.lost.is_empty() || status.shards == 0 => String::new(),
            0 => "; every shard has a majority without it".to_owned(),
            shards => format!("; {shards} shards would have no majority without it"),
        };
        output.line(&format!("zone {zone}: {up} of {nodes} nodes up{risk}"))?;
    }
    output.line("")
}

fn node_row(node: &NodeStatus, shortens_id: bool) -> [String; 8] {
    let id =
        if shortens_id { node.id.chars().take(SHORT_ID_CHARS).collect() } else { node.id.clone() };
    let state = if !node.up {
        "down"
    } else if node.leaving {
        "leaving"
    } else {
        "up"
    };
    let count = |count: u64| if node.up { count.to_string() } else { String::new() };
    [
        id,
        node.address.clone(),
        state.to_owned(),
        count(node.records),
        count(node.shards),
        count(node.keeps),
        node.zone.clone().unwrap_or_default(),
        node.release.clone().unwrap_or_default(),
    ]
}

pub async fn tables(client: &Client, output: &mut Output) -> Result<(), Failure> {
    let tables = client.tables().await?;
    if output.format == Format::Json {
        return output.json_lines(&tables);
    }
    if tables.is_empty() {
        note("no tables");
    }
    let is_for_people = output.format == Format::Table;
    let mut grid = output.grid(["table", "rows", "bytes"]);
    for TableSize { table, rows, bytes, .. } in tables {
        let bytes = if is_for_people { HumanBytes(bytes).to_string() } else { bytes.to_string() };
        grid.push(&[table, rows.to_string(), bytes])?;
    }
    grid.finish()
}

pub async fn locate(table: &Table, key: &[u8], output: &mut Output) -> Result<(), Failure> {
    let location = table.locate(key).await?;
    let route = match &location.hops[..] {
        [] => "no hops: the node that was asked is at the position".to_owned(),
        hops => format!("{} ({})", hops.join(" -> "), location.routing),
    };
    let copy = |ReplicaStatus { node, up, version, .. }: &ReplicaStatus| match (up, version) {
        (false, _) => format!("{node} is down"),
        (true, None) => format!("{node} has none"),
        (true, Some(version)) => format!("{node} has {version}"),
    };
    let copies: Vec<_> = location.replicas.iter().map(copy).collect();
    let lines = [
        format!("position  {}", location.position),
        format!("route     {route}"),
        format!("shard     {}", location.shard),
        format!("keeper    {}", location.keeper),
        format!("members   {}", location.members.join(", ")),
        format!("versions  {}", copies.join(", ")),
    ];
    let object = if let Value::Object(object) = json!(location) { object } else { Map::new() };
    output.object(object, &lines)
}

pub async fn scrub(client: &Client, output: &mut Output) -> Result<(), Failure> {
    let bar = progress_count("MiB checked");
    let mut named = BTreeSet::new();
    let mut latest = Vec::new();
    let progress = |scrub: &Scrub| {
        latest.clone_from(&scrub.nodes);
        bar.set_position(scrub.nodes.iter().map(|node| node.bytes).sum::<u64>() >> 20);
        for NodeScrub { address, damage, .. } in &scrub.nodes {
            if let Some(damage) = damage
                && named.insert(address.clone())
            {
                bar.suspend(|| note(format_args!("the data of {address} is damaged: {damage}")));
            }
        }
    };
    let outcome = client.scrub(progress).await;
    drop(bar);
    if output.format == Format::Json {
        // A script needs the nodes' results most when the scrub has failed.
        output.json_lines(&latest)?;
        return Ok(outcome.map(drop)?);
    }
    let scrub = outcome?;
    let is_for_people = output.format == Format::Table;
    let mut grid = output.grid(["address", "checked", "result"]);
    for NodeScrub { address, bytes, mended, .. } in scrub.nodes {
        let bytes = if is_for_people { HumanBytes(bytes).to_string() } else { bytes.to_string() };
        grid.push(&[address, bytes, if mended { "mended" } else { "whole" }.to_owned()])?;
    }
    grid.finish()
}

pub async fn leave(client: &Client, node: &str, force: bool) -> Result<(), Failure> {
    let mut bar: Option<ProgressBar> = None;
    let progress = |left: u64| {
        let bar = bar.get_or_insert_with(|| progress_bar(left, "shards handed over"));
        bar.set_position(bar.length().unwrap_or(0).saturating_sub(left));
    };
    if force {
        client.force_leave(progress).await?
    } else {
        client.leave(progress).await?
    }
    drop(bar);
    note(format_args!("{node} has handed its data over, and exits"));
    Ok(())
}
