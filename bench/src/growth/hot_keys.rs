//! Zipf reads that arrive at any of nine nodes, as those of HTTP clients behind a balancer do. Two
//! nodes in three have no replica of a key.

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use kruh_proto::{
    Key,
    client::{Answer, Operation, Request, Response},
    link::{self, Caller, Connection, Identity},
};
use rand_distr::{Distribution, Zipf};

use crate::{
    Settings,
    driver::{self, check, key, value},
    peers::kruh::{Cluster, TABLE},
};

const NODES: usize = 9;
const KEYS: u64 = 1000;
const VALUE_BYTES: usize = 64 << 10;
/// YCSB's.
const SKEW: f64 = 0.99;
const IN_FLIGHT: usize = 32;

pub async fn measure(settings: &Settings) -> Result<()> {
    for (copies, flags) in [("without copies", &["--hot-cache-size=0"][..]), ("with copies", &[])] {
        let cluster = Cluster::start_with(settings, NODES, &[], flags).await?;
        let table = cluster.table(0)?;
        table.put_many((0..KEYS).map(|number| (key(number), value(number, VALUE_BYTES)))).await?;
        let keeper = table.locate(key(0)).await?.keeper;
        let keeper = cluster.addresses.iter().position(|address| *address == keeper);
        let keeper = keeper.context("the hottest key's keeper is none of the nodes")?;
        let links = try_join_all(cluster.addresses.iter().map(|address| dial(address))).await?;
        let zipf = Zipf::new(KEYS as f64, SKEW)?;

        for (kind, stale) in [("current", false), ("stale", true)] {
            let read = async || {
                let number = zipf.sample(&mut rand::rng()) as u64 - 1;
                get(&links[rand::random_range(0..NODES)], number, stale).await
            };
            driver::drive_for(settings.duration / 2, IN_FLIGHT, &read).await?;
            let (cpu, bytes) = (cluster.servers.cpu_seconds()?[keeper], loopback_bytes()?);
            let speed = driver::drive_for(settings.duration, IN_FLIGHT, &read).await?;
            let reads = speed.operations as f64;
            let cpu = (cluster.servers.cpu_seconds()?[keeper] - cpu) / reads;
            // The client's own copy of the value is not between nodes.
            let bytes = (loopback_bytes()? - bytes) / reads - VALUE_BYTES as f64;
            let report = |what, value, unit| {
                settings.report(&format!("{kind} reads {copies}: {what}"), value, unit);
            };
            report("speed", speed.per_second, "requests/s");
            report("the hottest keeper's CPU time", 1e6 * cpu, "µs a read");
            report("between nodes", bytes / 1024.0, "KiB a read");
        }

        let location = table.locate(key(0)).await?;
        let stranger = cluster.addresses.iter().position(|node| !location.members.contains(node));
        let stranger = &links[stranger.context("every node has a replica")?];
        let bytes = loopback_bytes()?;
        let speed =
            driver::drive_for(settings.duration / 5, 1, async || get(stranger, 0, false).await);
        let reads = speed.await?.operations as f64;
        let bytes = (loopback_bytes()? - bytes) / reads - VALUE_BYTES as f64;
        let measure = format!("one unchanged key, read current {copies}: between nodes");
        settings.report(&measure, bytes / 1024.0, "KiB a read");
    }
    Ok(())
}

/// A bare link, since Kruh's client would go straight to the keeper.
async fn dial(address: &str) -> Result<Connection> {
    let (address, identity) = (address.parse()?, Identity::generate());
    Ok(link::dial(&address, None, &identity, None, Caller::Client).await?.0)
}

async fn get(link: &Connection, number: u64, stale: bool) -> Result<()> {
    let (table, key) = (TABLE.parse()?, Key::new(key(number).as_bytes())?);
    let request = Request { timeout_ms: 10_000, operation: Operation::Get { table, key, stale } };
    match link.call::<Response>(&request).await?.outcome? {
        Answer::Value(found) => check(number, found.map(|live| live.value).as_ref()),
        other => bail!("a get was answered by {other:?}"),
    }
}

/// With all headers, and whatever else on this machine uses the interface.
fn loopback_bytes() -> Result<f64> {
    Ok(procfs::net::dev_status()?.get("lo").context("there is no interface `lo`")?.sent_bytes
        as f64)
}
