//! What each node says about itself, gathered by a broadcast, and shown in its own metrics.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_messages::{
    List,
    census::{Census, KeeperReport, NodeReport, ReplicaReport, Scrubbed},
};
use kruh_proto::Peer;

use crate::{
    background::Background,
    health::{DiskHealth, Scrubber},
    overlay::{Overlay, broadcast},
    peers::{ClusterClock, Peers},
    platform::{Env, Failure},
    replication::{Recovery, Replicas},
};

/// A node that takes longer than this to report is left out.
const CENSUS_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Reporter {
    pub env: Env,
    pub peers: Arc<Peers>,
    pub clock: Arc<ClusterClock>,
    pub overlay: Arc<Overlay>,
    pub replicas: Arc<Replicas>,
    pub recovery: Arc<Recovery>,
    pub background: Arc<Background>,
    pub health: Arc<DiskHealth>,
    pub scrubber: Arc<Scrubber>,
}

impl Reporter {
    /// The reports of this node, first, and of all others that answer in time.
    pub async fn census(&self, deadline: Duration) -> Result<Vec<NodeReport>, Failure> {
        self.gather(Census { until: self.peers.me.id, recovery: None, scrub: None }, deadline).await
    }

    /// Like [`Self::census`]. Each node also begins the scrub `request`, unless it has already.
    pub async fn census_with_scrub(
        &self,
        request: u64,
        deadline: Duration,
    ) -> Result<Vec<NodeReport>, Failure> {
        self.gather(
            Census { until: self.peers.me.id, recovery: None, scrub: Some(request) },
            deadline,
        )
        .await
    }

    /// The reports of this node, first, and of the rest of the census's arc.
    pub async fn gather(
        &self,
        Census { until, recovery, scrub }: Census,
        deadline: Duration,
    ) -> Result<Vec<NodeReport>, Failure> {
        let deadline = deadline.min(self.env.after(CENSUS_TIMEOUT));
        if let Some(recovery) = recovery {
            self.recovery.attend(recovery).await?;
        }
        let mut own = self.report(self.replicas.report_replicas_with_plans().await);
        if let Some(request) = scrub {
            own.scrubbed = self.scrubber.request(request);
        }
        let mut reports = vec![own];
        let census_of_arc = |until| Census { until, recovery, scrub };
        for List(more) in broadcast(&self.overlay, until, deadline, census_of_arc).await {
            reports.extend(more);
        }
        Ok(reports)
    }

    fn report(&self, holds: Vec<ReplicaReport>) -> NodeReport {
        let mut down = BTreeMap::new();
        for held in &holds {
            let planned_and_current = held.planned.iter().chain([&held.shard.members]);
            for member in planned_and_current.flat_map(|members| members.iter()) {
                if let Some(cause) = self.peers.why_down(member.id) {
                    down.insert(member.id, (self.peers.latest(member), cause));
                }
            }
        }
        let me = &self.peers.me;
        NodeReport {
            peer: me.clone(),
            mode: self.peers.mode(me.id),
            has_room: self.peers.has_room(me.id),
            attended: self.recovery.last_attended(),
            peers: self.overlay.routing_state() as u64,
            holds,
            keeps: self.replicas.report_keepers(),
            down: down.into_values().collect(),
            release: env!("CARGO_PKG_VERSION").to_owned(),
            clock_error_ms: self.clock.error_ms(),
            set_aside: self.recovery.set_aside.holdings(),
            failing: self.background.failing(),
            damage: self.health.damage(),
            scrubbed: Scrubbed::default(),
        }
    }

    pub fn update_gauges(&self) {
        let NodeReport { holds, keeps, down, .. } = self.report(self.replicas.report_replicas());
        let metrics = &self.env.metrics;
        let is_up = |member: &&Peer| !self.peers.is_down(member.id);
        let lacks_majority = |held: &&ReplicaReport| {
            let members = &held.shard.members;
            !held.is_superseded && members.iter().filter(is_up).count() < members.majority()
        };
        let lacking = |kept: &KeeperReport| {
            let members = kept.pointer.shard.members.iter().filter(is_up);
            let whole = members.filter(|member| !kept.lagging.contains(&member.id)).count();
            usize::from(self.peers.cluster.replicas).saturating_sub(whole) as i64
        };
        metrics.records.set(holds.iter().map(|held| held.records as i64).sum());
        metrics.shards_held.set(holds.len() as i64);
        metrics.shards_kept.set(keeps.len() as i64);
        metrics.shards_without_majority.set(holds.iter().filter(lacks_majority).count() as i64);
        metrics.replicas_lacking.set(keeps.iter().map(lacking).sum());
        metrics.peers_down.set(down.len() as i64);
    }
}
