//! Mends a node whose files are damaged, by making a new node of it.
//!
//! The node first leaves, so no shard ever loses a vote that it needs. It then joins again with an
//! empty store, and is filled like any new node. The damaged files stay until the cluster is whole.

use std::{sync::Arc, time::Duration};

use kruh_messages::{census::NodeReport, overlay::Mode};
use kruh_proto::{Id, report::Status};

use super::{Departure, Reason, Reporter, status};
use crate::{
    platform::{Failure, Room},
    sync::unless,
};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Long enough for another damaged node that has left to be back, and being filled.
const TURN: Duration = Duration::from_secs(4);

pub(crate) struct Mender {
    pub reporter: Arc<Reporter>,
    pub departure: Arc<Departure>,
    pub replace_after: Duration,
    pub first_depth: u8,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Leave,
    Wait,
    /// Another damaged node goes first.
    Yield,
    /// The others must first show that their copies are whole.
    Scrub,
}

impl Mender {
    pub async fn run(self) {
        let peers = &self.reporter.peers;
        // With one copy of each shard there is nothing to mend it from.
        if peers.cluster.replicas == 1 {
            return;
        }

        let until_damaged = || peers.changed.until(|| peers.is_damaged());
        loop {
            while unless(until_damaged(), self.delete_damaged_files()).await == Some(true) {}
            until_damaged().await;
            let until_whole = peers.changed.until(|| !peers.is_damaged());
            if unless(until_whole, self.leave_when_safe()).await.is_some() {
                return;
            }
        }
    }

    async fn leave_when_safe(&self) {
        let Reporter { env, health, .. } = &*self.reporter;
        let mut scrub = None;
        loop {
            let reports = match scrub {
                Some(request) => self.reporter.census_with_scrub(request, Duration::MAX).await,
                None => self.reporter.census(Duration::MAX).await,
            };
            let Ok(reports) = reports else { continue };
            match self.judge(&reports) {
                Verdict::Scrub if scrub.is_none() => scrub = Some(env.random()),
                Verdict::Leave => {
                    let reason = Reason::Damage(health.damage().unwrap_or_default());
                    return self.departure.begin(reason, &reports);
                }
                Verdict::Wait | Verdict::Scrub => env.sleep(LOOK_INTERVAL).await,
                Verdict::Yield => env.sleep(TURN).await,
            }
        }
    }

    /// `reports` starts with this node's own.
    fn judge(&self, reports: &[NodeReport]) -> Verdict {
        let peers = &self.reporter.peers;
        let (own, others) = (&reports[0], &reports[1..]);
        let goes_first =
            |other: &NodeReport| other.mode == Mode::Leaving || other.peer.id < own.peer.id;
        if others.iter().any(|other| other.damage.is_some() && goes_first(other)) {
            return Verdict::Yield;
        }
        let whole = others
            .iter()
            .filter(|other| other.mode == Mode::Serving && other.damage.is_none())
            .count();
        // A copy with one bad block is better than none, for as long as a missing member may return.
        let may_return = |node: Id| {
            !peers.has_successor(node) && peers.down_for(node) < Some(self.replace_after)
        };
        let is_missing = |node: Id| reports.iter().all(|report| report.peer.id != node);
        let mut members = own.holds.iter().flat_map(|held| held.shard.members.iter());
        let lacks_a_member = members.any(|member| is_missing(member.id) && may_return(member.id));
        // It also lets a new node be filled first, unless that is stuck.
        let is_stuck = reports.iter().any(|report| !report.failing.is_empty());
        let is_filling = !is_stuck && status::keepers(reports).iter().any(|keeper| keeper.changing);
        if status::has_only_copy(own.peer.id, reports) {
            Verdict::Wait
        } else if whole >= usize::from(peers.cluster.replicas) {
            Verdict::Leave
        } else if whole == 0 || lacks_a_member || is_filling {
            Verdict::Wait
        } else if others.iter().all(|other| other.scrubbed.is_done) {
            // There are fewer copies until this node is back.
            Verdict::Leave
        } else {
            Verdict::Scrub
        }
    }

    /// Deletes the files that an earlier node at this place found damaged, once they are of no use.
    /// Tells whether it has, since there may be still older ones.
    async fn delete_damaged_files(&self) -> bool {
        let Reporter { env, peers, background, .. } = &*self.reporter;
        let disk = env.disk.clone();
        let Ok(Some(recovery)) = env.blocking(move || disk.kept_damaged()).await else {
            return false;
        };
        let job = background.job("deleting damaged files", None);
        loop {
            env.sleep(LOOK_INTERVAL).await;
            let Ok(reports) = self.reporter.census(Duration::MAX).await else { continue };
            // A recovery has given up some data, which those files may still hold.
            if peers.recovery() != recovery {
                return false;
            }
            let status = status::ring_of(peers, self.first_depth, &reports).status;
            if is_whole(&status, &reports, env.disk.room(0)) {
                let disk = env.disk.clone();
                let deleted =
                    env.blocking(move || disk.delete_damaged()).await.map_err(Failure::from);
                job.record(&deleted);
                if deleted.is_ok() {
                    tracing::info!("the cluster is whole again, so the damaged files are deleted");
                    return true;
                }
            }
        }
    }
}

/// If the damaged files take the room for the new copy, it must do that the other nodes have all shards.
fn is_whole(status: &Status, reports: &[NodeReport], room: Room) -> bool {
    let is_damage_known = reports.iter().any(|report| report.damage.is_some());
    let is_served = status::without_keeper(&status::keepers(reports)).is_empty();
    let is_settled = status.settled && status.nodes.iter().all(|node| node.up);
    !is_damage_known && (is_settled || (room < Room::Enough && is_served))
}
