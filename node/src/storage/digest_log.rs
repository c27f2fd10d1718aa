//! A circular log of the buckets' latest sums, a few hundred to a step.
//!
//! Nearly every record in a commit is in a bucket of its own, and an entry for each would be a
//! third of the store's work. So the sums go into this log, and a bucket's own entry is written
//! only if its sums are still current when their step is overwritten. Loading applies the log last.

use std::io;

use kruh_messages::ShardId;
use serde::{Deserialize, Serialize};

use super::{digests::Sums, forms::Form, layout};
use crate::platform::View;

pub(super) const BUCKETS_IN_STEP: usize = 256;
/// A start reads all the steps, which is at most 12 MiB.
pub(super) const STEPS: u64 = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Step {
    pub number: u64,
    /// The shard, bucket and new sums of each change. Those of a generation that the node no longer
    /// holds are ignored.
    pub buckets: Vec<(Form<ShardId>, u8, Sums)>,
}

pub(super) fn key(number: u64) -> Vec<u8> {
    [layout::DIGEST_LOG, &(number % STEPS).to_be_bytes()].concat()
}

/// The steps, oldest first.
pub(super) fn load(view: &dyn View) -> io::Result<Vec<Step>> {
    let mut steps: Vec<Step> = Vec::new();
    for entry in view.range(layout::starting_with(layout::DIGEST_LOG)) {
        let (_, stored) = entry?;
        steps.push(layout::decode(&stored)?);
    }
    steps.sort_by_key(|step| step.number);
    Ok(steps)
}
