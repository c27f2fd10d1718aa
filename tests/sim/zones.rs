//! Losing one zone of three loses no write and no availability.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    client::records,
    workload::Workload,
    world::{Settings, World, simulate},
};

fn zoned(zones: usize) -> Settings {
    Settings { zones, timeout: Duration::from_secs(10), ..Settings::default() }
}

async fn needed_by(world: &World) -> Vec<u64> {
    let zones = world.status(world.running()[0]).await.unwrap().zones;
    zones.iter().map(|zone| zone.needed_by).collect()
}

#[test]
fn any_one_of_three_zones_can_crash_or_be_cut_off() {
    for seed in 0..12 {
        // Zones of equal and of unequal sizes.
        let (size, lost) = ([3, 4, 7, 9][seed as usize % 4], seed as usize % 3);
        simulate(seed, size, zoned(3), async |world| {
            let (inside, outside): (Vec<_>, Vec<_>) = world.hosts().partition(|it| it % 3 == lost);
            let records = records(200);
            world.load(inside[0], &records).await;
            assert_eq!(needed_by(world).await, [0; 3]);
            match seed % 2 {
                0 => inside.iter().for_each(|&host| world.crash(host)),
                _ => drop(world.partition(&inside)),
            }
            // Not one request fails, also while the replicas are rebuilt in the other zones.
            for (key, value) in &records {
                let host = world.pick(&outside);
                assert_eq!(world.get(host, key).await.unwrap().as_ref(), Some(value));
                world.put(host, key, "later").await.unwrap();
                sleep(Duration::from_millis(50)).await;
            }
            world.heal();
            inside
                .iter()
                .filter(|&&host| world.process(host).is_none())
                .for_each(|&host| world.restart(host));
            world.settle().await;
            assert_eq!(needed_by(world).await, [0; 3]);
            assert!(world.scan(inside[0]).await.unwrap().iter().all(|(_, value)| value == "later"));
        });
    }
}

#[test]
fn writes_in_flight_when_a_zone_crashes_stay_linearizable() {
    simulate(1, 6, zoned(3), async |world| {
        let clients = Workload::new(1, 32);
        let crash = async {
            sleep(Duration::from_secs(1)).await;
            [1, 4].into_iter().for_each(|host| world.crash(host));
            sleep(Duration::from_secs(8)).await;
        };
        clients.during(world, 8, crash).await;
        clients.scan(world, 0).await.unwrap();
        assert!(clients.check() > 500);
    });
}

#[test]
fn the_status_tells_that_two_zones_are_too_few() {
    simulate(2, 6, zoned(2), async |world| {
        let shards = world.status(0).await.unwrap().shards;
        assert_eq!(needed_by(world).await.iter().sum::<u64>(), shards);
    });
}
