//! Rings that are larger than a leaf set, built by real joins.

use std::{collections::BTreeSet, time::Duration};

use kruh_proto::{
    Id,
    peer::{Errand, OverlayRequest, Request, Response, Route, Routing},
};
use tokio::time::sleep;

use crate::world::{Settings, World, simulate};

const NODES: usize = 80;
const LOOKUPS: usize = 300;

impl World {
    async fn grow_to(&self, size: usize) {
        while self.hosts().end < size {
            self.join();
            sleep(Duration::from_millis(40)).await;
        }
        self.settle().await;
    }

    /// The mean hops of random lookups, if each ends at the right node.
    async fn mean_hops(&self, routing: Routing) -> Result<f64, String> {
        let (hosts, mut hops) = (self.running(), 0);
        for _ in 0..LOOKUPS {
            let target = Id::hash(&self.random(0..u64::MAX).to_be_bytes());
            let route = Route { target, routing, visited: Vec::new(), errand: Errand::Nothing };
            let owner =
                hosts.iter().map(|&host| self.id(host)).min_by_key(|&id| target.distance_to(id));
            match self
                .inspect(self.pick(&hosts), Request::Overlay(OverlayRequest::Route(route)))
                .await
            {
                Some(Response::Routed(routed))
                    if routed.path.last().map(|last| last.id) == owner =>
                {
                    hops += routed.path.len() - 1
                }
                other => {
                    return Err(format!(
                        "the lookup of {target:?} should end at {owner:?}: {other:?}"
                    ));
                }
            }
        }
        Ok(hops as f64 / LOOKUPS as f64)
    }
}

#[test]
fn a_large_ring_routes_broadcasts_and_serves_before_and_after_crashes() {
    simulate(1, 1, Settings::default(), async |world| {
        let records: Vec<_> = (0..500).map(|n| (format!("key{n:03}"), n.to_string())).collect();
        world.load(0, &records).await;
        world.grow_to(NODES).await;

        // More than one hop on average: no node knows everyone.
        let chord = world.mean_hops(Routing::Chord).await.unwrap();
        let pastry = world.mean_hops(Routing::Pastry).await.unwrap();
        assert!((1.5..=0.5 * (NODES as f64).log2()).contains(&chord), "Chord took {chord} hops");
        assert!((1.2..chord).contains(&pastry), "Pastry took {pastry} hops");

        let reports = world.census(17).await;
        assert_eq!(reports.len(), NODES);
        assert_eq!(
            reports.iter().map(|report| report.peer.id).collect::<BTreeSet<_>>().len(),
            NODES
        );
        // The shards have split as the ring grew.
        assert!(reports.iter().map(|report| report.holds.len()).sum::<usize>() >= 6 * NODES);
        for (at, (key, value)) in records.iter().enumerate().step_by(7) {
            assert_eq!(world.get(at % NODES, key).await.unwrap().as_ref(), Some(value));
        }

        for host in [0, 40] {
            world.crash(host);
            assert_eq!(world.scan(host + 1).await.unwrap(), records);
            world.settle().await;
        }
        world.mean_hops(Routing::Chord).await.unwrap();
        world.mean_hops(Routing::Pastry).await.unwrap();
    });
}

#[test]
fn the_sides_of_a_long_partition_become_one_ring_again() {
    let settings = Settings { routing: Routing::Chord, ..Settings::default() };
    simulate(2, 1, settings, async |world| {
        world.grow_to(36).await;
        let records: Vec<_> = (0..200).map(|n| (format!("key{n:03}"), n.to_string())).collect();
        world.load(0, &records).await;
        world.partition(&(0..18).collect::<Vec<_>>());
        sleep(Duration::from_secs(70)).await;
        assert_eq!(world.status(0).await.unwrap().nodes_up(), 18);
        assert_eq!(world.status(35).await.unwrap().nodes_up(), 18);

        world.heal();
        world.settle().await;
        world.until(async || world.mean_hops(Routing::Chord).await).await;
        assert_eq!(world.scan(35).await.unwrap(), records);
    });
}
