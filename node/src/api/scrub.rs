//! `kruh scrub`: has every node check its files, and tells how far they are.

use std::time::Duration;

use kruh_proto::report::{NodeScrub, Scrub};

use super::{Reporter, status};
use crate::platform::Failure;

/// The client repeats `request` until the scrub is done.
pub(super) async fn progress(
    reporter: &Reporter,
    first_depth: u8,
    request: u64,
    deadline: Duration,
) -> Result<Scrub, Failure> {
    let reports = reporter.census_with_scrub(request, deadline).await?;
    let mut scrub = Scrub::default();
    for report in &reports {
        let mut node = NodeScrub::default();
        node.address = report.peer.address.to_string();
        node.bytes = report.scrubbed.bytes;
        node.done = report.scrubbed.is_done;
        node.damage = report.damage.clone();
        scrub.nodes.push(node);
    }
    scrub.nodes.sort_by(|left, right| left.address.cmp(&right.address));
    scrub.status = status::ring_of(&reporter.peers, first_depth, &reports).status;
    Ok(scrub)
}
