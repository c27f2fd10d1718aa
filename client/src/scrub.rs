//! Having every node check its files.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use kruh_proto::{
    client::{Answer, Operation},
    report::Json,
};
use kruh_types::text::format_duration;
use tokio::time::{Instant, sleep};

use crate::{
    Error, ErrorKind, NodeScrub, Scrub,
    session::{Session, unexpected_answer},
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn run(
    session: &Session,
    mut progress: impl FnMut(&Scrub),
) -> Result<Scrub, Error> {
    let hasher = RandomState::new();
    let request = hasher.hash_one(());
    // A node that is being mended is away for a moment, and must not be forgotten then.
    let mut nodes = BTreeMap::new();
    let mut work = Vec::new();
    let mut ids = Vec::new();
    let mut states = BTreeSet::new();
    let mut last_progress = Instant::now();
    loop {
        let obstacle = match session.request(Operation::Scrub(request), None).await {
            Ok(Answer::Scrub(Json(mut scrub))) => {
                let obstacle = remember(&mut nodes, &scrub);
                work = scrub.status.work.iter().map(|work| work.description.clone()).collect();
                ids =
                    scrub.status.nodes.iter().map(|node| (node.id.clone(), node.leaving)).collect();
                scrub.nodes = nodes.values().cloned().collect();
                progress(&scrub);
                let Some(obstacle) = obstacle else { return Ok(scrub) };
                obstacle
            }
            Ok(_) => return Err(unexpected_answer()),
            // The node that was asked may be the one that is being mended.
            Err(error) if error.kind() == ErrorKind::Unavailable && !nodes.is_empty() => {
                error.to_string()
            }
            Err(error) => return Err(error),
        };
        let bytes: u64 = nodes.values().map(|node| node.bytes).sum();
        let state = (bytes, ids.clone(), work.clone());
        // A state that comes again is no progress.
        if states.insert(hasher.hash_one(state)) {
            last_progress = Instant::now();
        } else if last_progress.elapsed() > session.timeout {
            let waited = format_duration(session.timeout);
            return Err(Error::unavailable(format!(
                "the scrub has made no progress for {waited}: {obstacle}"
            )));
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Adds the latest answer to `nodes`, and tells what is still to be waited for.
fn remember(nodes: &mut BTreeMap<String, NodeScrub>, latest: &Scrub) -> Option<String> {
    for node in &latest.nodes {
        let known = nodes.entry(node.address.clone()).or_insert_with(|| node.clone());
        if known.damage.is_none() {
            *known = node.clone();
        }
        let is_whole = node.done && node.damage.is_none() && latest.status.settled;
        known.mended = known.damage.is_some() && is_whole;
        known.done |= node.done;
    }
    if let Some(node) = latest.nodes.iter().find(|node| !node.done) {
        return Some(format!("{} has not read all its files", node.address));
    }
    let is_away = |address: &&String| latest.nodes.iter().all(|node| node.address != **address);
    let is_any_down = latest.status.nodes.iter().any(|node| !node.up);
    if is_any_down
        || !latest.status.settled
        || latest.nodes.iter().any(|node| node.damage.is_some())
    {
        return Some(latest.status.summary());
    }
    nodes.keys().find(is_away).map(|address| format!("{address} does not answer"))
}
