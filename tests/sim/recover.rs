//! `kruh recover`: the way out when a majority is gone for good.

use std::time::Duration;

use kruh_messages::census::Census;
use kruh_proto::{
    Error, ErrorKind,
    client::Operation,
    report::{Json, Status},
};
use tokio::time::sleep;

use crate::{
    client::records,
    script::Kind,
    workload::Workload,
    world::{Exit, Settings, World, simulate},
};

impl World {
    /// Once the nodes have noticed who is down.
    async fn noticed(&self, host: usize) -> Status {
        sleep(Duration::from_secs(3)).await;
        self.status(host).await.unwrap()
    }

    async fn recover(&self, host: usize, accepted: Status) -> Result<(), Error> {
        self.ask(host, Operation::Recover(Json(accepted))).await.map(drop)
    }

    pub async fn recover_all(&self, host: usize) {
        let status = self.noticed(host).await;
        assert!(!status.lost.is_empty());
        self.recover(host, status).await.unwrap();
        self.settle().await;
    }
}

#[test]
fn the_last_of_three_nodes_serves_again_and_the_others_cannot_return() {
    simulate(1, 3, Settings::default(), async |world| {
        world.load(0, &records(200)).await;
        let before = world.put(0, "key00000", "value 0").await.unwrap();
        world.until_tidy().await;
        world.crash(1);
        assert_eq!(world.noticed(0).await.lost, []);
        world.crash(2);
        let lost = world.noticed(0).await.lost;
        assert_eq!(lost.iter().map(|shard| shard.records).sum::<u64>(), 200);
        assert!(
            lost.iter().all(|shard| shard.survivors == ["host0:7400"] && shard.down.len() == 2)
        );
        assert!(world.status(0).await.unwrap().problems[0].contains("kruh recover"));

        world.recover_all(0).await;
        assert_eq!(world.scan(0).await.unwrap(), records(200));
        assert!(world.put(0, "key00000", "value 0").await.unwrap() > before);

        // A node that joins later knows of the recovery too, and outlives the one that did it.
        let heir = world.join();
        world.settle().await;
        world.leave(0).await;
        for lost in [1, 2] {
            world.start(lost, Some(heir), None);
        }
        for lost in [1, 2] {
            assert_eq!(world.until_exit(lost).await, Exit::GivenUp);
            assert_eq!(world.disk(lost).stored_records(), 200);
        }
        assert_eq!(world.scan(heir).await.unwrap(), records(200));
    });
}

#[test]
fn the_writes_of_all_survivors_are_merged_even_if_one_is_not_told() {
    for seed in 0..4 {
        simulate(
            seed,
            7,
            Settings { replicas: 7, ..Settings::default() }.one_shard(),
            async |world| {
                let members = world.members("k").await;
                let (gone, survivors) = members.split_at(4);
                for &survivor in survivors {
                    let deaf: Vec<_> =
                        survivors.iter().copied().filter(|&host| host != survivor).collect();
                    world.lose(move |_, to, kind| {
                        kind == Kind::Digest || (kind == Kind::Accept && deaf.contains(&to))
                    });
                    world.put(gone[0], &format!("only at {survivor}"), "v").await.unwrap();
                    sleep(Duration::from_secs(1)).await;
                }
                gone.iter().for_each(|&host| world.crash(host));
                assert!(survivors.iter().all(|&host| world.disk(host).stored_records() == 1));

                let (status, mut losses) = (world.noticed(survivors[0]).await, 0..seed % 2);
                world.lose(move |_, _, kind| kind == Kind::Rebuild && losses.next().is_some());
                assert_eq!(world.recover(survivors[0], status).await.is_ok(), seed % 2 == 0);
                world.settle().await;
                assert_eq!(world.scan(survivors[1]).await.unwrap().len(), 3);
            },
        );
    }
}

#[test]
fn shards_without_a_survivor_start_empty_and_all_others_keep_their_records() {
    for seed in 0..6 {
        let mut settings = Settings::default();
        settings.tuning.first_depth = 5;
        simulate(seed, 6, settings, async |world| {
            world.load(0, &records(300)).await;
            world.until_tidy().await;
            let mut kept = Vec::new();
            for record in records(300) {
                if world.members(&record.0).await.iter().any(|&host| host < 2) {
                    kept.push(record);
                }
            }
            (2..6).for_each(|host| world.crash(host));
            assert!(world.noticed(0).await.lost.iter().any(|shard| shard.survivors.is_empty()));
            world.recover_all(0).await;
            assert_eq!(world.scan(1).await.unwrap(), kept);

            // The lost nodes are still a majority of some shards, and must serve none of them.
            let clients = Workload::new(seed, 300);
            for (key, _) in &kept {
                world.write(0, key, None, None).await.unwrap();
            }
            (2..6).for_each(|host| world.restart(host));
            clients.during(world, 20, sleep(Duration::from_secs(3))).await;
            assert!((2..6).all(|host| world.exit(host) == Some(Exit::GivenUp)));
            assert!(clients.check() > 100);
        });
    }
}

#[test]
fn a_majority_that_was_only_cut_off_ends_when_it_is_heard_again() {
    simulate(3, 3, Settings::default(), async |world| {
        world.partition(&[0]);
        let status = world.noticed(0).await;
        world.recover(0, status).await.unwrap();
        world.put(0, "k", "v").await.unwrap();
        // Having attended one that was called off is no excuse.
        let attend = Census { until: world.id(1), recovery: Some(1 << 20), scrub: None }.into();
        world.inspect(1, attend).await;
        world.heal();
        for host in [1, 2] {
            assert_eq!(world.until_exit(host).await, Exit::GivenUp);
        }
        world.settle().await;
        assert_eq!(world.get(0, "k").await.unwrap().unwrap(), "v");
    });
}

#[test]
fn a_move_to_nodes_that_are_gone_is_recovered_without_loss() {
    simulate(4, 1, Settings::default().one_shard(), async |world| {
        world.load(0, &records(50)).await;
        let log = world.lose(|_, _, kind| kind == Kind::Install);
        let joiner = world.join();
        world.until_sent(&log, |_, _, kind| kind == Kind::Install).await;
        world.crash(joiner);
        world.recover_all(0).await;
        assert_eq!(world.scan(0).await.unwrap(), records(50));
    });
}

#[test]
fn nothing_is_rebuilt_if_a_node_has_returned_since_the_losses_were_listed() {
    simulate(5, 3, Settings::default(), async |world| {
        (1..3).for_each(|host| world.crash(host));
        let status = world.noticed(0).await;
        world.restart(1);
        world.settle().await;
        assert_eq!(world.recover(0, status).await.unwrap_err().kind(), ErrorKind::ConditionFailed);
        world.restart(2);
        world.settle().await;
        assert_eq!(world.status(2).await.unwrap().copies, 3);
    });
}

#[test]
fn nothing_is_rebuilt_if_that_would_give_up_a_node_that_was_shown_as_up() {
    simulate(6, 6, Settings::default().one_shard().never_replacing(), async |world| {
        let members = world.members("k").await;
        members[1..].iter().for_each(|&host| world.crash(host));
        let status = world.noticed(members[0]).await;
        world.crash(world.hosts().find(|host| !members.contains(host)).unwrap());
        let refusal = world.recover(members[0], status).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConditionFailed);
    });
}

#[test]
fn a_new_node_that_is_cut_off_finds_nothing_to_recover() {
    simulate(7, 3, Settings::default(), async |world| {
        let joiner = world.hosts().end;
        world.lose(move |from, _, _| from == joiner);
        world.join();
        let status = world.noticed(joiner).await;
        assert_eq!((status.nodes_up(), status.shards, status.lost), (1, 0, Vec::new()));
    });
}
