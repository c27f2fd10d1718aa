//! Rings that are larger than a leaf set, built by real joins.

use std::{collections::BTreeSet, time::Duration};

use kruh_messages::overlay::Routing;
use tokio::time::sleep;

use crate::world::{Settings, simulate};

const NODES: usize = 80;

#[test]
fn a_large_ring_routes_broadcasts_and_serves_before_and_after_crashes() {
    simulate(1, 1, Settings::default(), async |world| {
        let records: Vec<_> = (0..500).map(|n| (format!("key{n:03}"), n.to_string())).collect();
        world.load(0, &records).await;
        world.grow_to(NODES).await;
        world.settle().await;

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
        world.until_routing_is_right(&world.running()).await;
    });
}

#[test]
fn the_sides_of_a_long_partition_become_one_ring_again() {
    let settings = Settings { routing: Routing::Chord, ..Settings::default() };
    simulate(2, 1, settings, async |world| {
        world.grow_to(36).await;
        world.settle().await;
        let records: Vec<_> = (0..200).map(|n| (format!("key{n:03}"), n.to_string())).collect();
        world.load(0, &records).await;
        world.partition(&(0..18).collect::<Vec<_>>());
        sleep(Duration::from_secs(70)).await;
        assert_eq!(world.status(0).await.unwrap().nodes_up(), 18);
        assert_eq!(world.status(35).await.unwrap().nodes_up(), 18);

        world.heal();
        world.settle().await;
        world.until_routing_is_right(&world.running()).await;
        assert_eq!(world.scan(35).await.unwrap(), records);
    });
}
