//! What transactions promise their callers, and how they get along with the rest of a node.

use std::{
    cell::{Cell, RefCell},
    pin::pin,
    time::Duration,
};

use futures::future::join_all;
use kruh_proto::{
    Condition, ErrorKind, Expiry, Scalar,
    client::Operation,
    limits,
    query::Isolation,
    report::Json,
    txn::{Action, Add, Outcome, Step},
};
use tokio::time::sleep;

use super::{
    add, check, get, position, prefix_absent, put,
    rules::{A_MOMENT, is_stuck, with_two_keys},
    step,
};
use crate::{
    client::{records, text},
    index::by,
    script::Kind::*,
    watch::Watcher,
    world::{Settings, simulate},
};

fn sum(outcome: &Outcome) -> i64 {
    match outcome {
        Outcome::Added(_, Scalar::Integer(sum)) => *sum,
        other => panic!("{other:?}"),
    }
}

fn withdraw(name: &str, amount: i64) -> Step {
    let add = Add { min: Some(Scalar::Integer(0)), ..Add::new(Scalar::Integer(-amount)) };
    step(name, Action::Add(add.into()))
}

#[test]
fn steps_see_the_earlier_ones_and_the_first_failure_is_named() {
    simulate(1, 3, Settings::default(), async |world| {
        let steps = vec![
            put("a", "5"),
            add("a", 2),
            get("a"),
            step("a", Action::Delete),
            get("a"),
            add("b", 1),
        ];
        let outcomes = world.transact(0, steps).await.unwrap();
        let Outcome::Found(Some(found)) = &outcomes[2] else { panic!("{outcomes:?}") };
        assert_eq!(
            (text(&found.value), Some(found.version)),
            ("7".to_owned(), outcomes[1].version())
        );
        assert!(
            outcomes[0].version() < outcomes[1].version() && outcomes[4] == Outcome::Found(None)
        );
        assert_eq!(
            world.read(1, "b", false).await.unwrap(),
            Some((outcomes[5].version().unwrap(), "1".to_owned()))
        );

        // Whichever key is locked first, the steps fail in their own order.
        let names: Vec<_> = records(30).into_iter().map(|(name, _)| name).collect();
        for first in 0..names.len() {
            let steps = names.iter().enumerate().map(|(place, name)| {
                if place < first { put(name, "x") } else { check(name, Condition::Present) }
            });
            let refusal = world.transact(first % 3, steps.collect()).await.unwrap_err();
            assert_eq!((refusal.kind(), refusal.step()), (ErrorKind::ConditionFailed, Some(first)));
        }
        let refusal =
            world.transact(0, vec![put("c", "text"), add("c", 1), add("b", 1)]).await.unwrap_err();
        assert_eq!((refusal.kind(), refusal.step()), (ErrorKind::Invalid, Some(1)));
        assert_eq!(world.scan(2).await.unwrap(), [("b".to_owned(), "1".to_owned())]);
        world.until_no_transaction_is_left().await;
    });
}

#[test]
fn the_largest_transaction_commits_and_a_larger_one_locks_nothing() {
    simulate(2, 3, Settings::default(), async |world| {
        let value = "x".repeat(limits::TXN_BYTES / limits::TXN_STEPS - 8);
        let mut steps: Vec<_> =
            records(limits::TXN_STEPS).iter().map(|(name, _)| put(name, &value)).collect();
        world.transact(0, steps.clone()).await.unwrap();
        assert_eq!(world.scan(1).await.unwrap().len(), limits::TXN_STEPS);

        let log = world.lose(|_, _, _| false);
        steps.push(get("one more"));
        assert_eq!(world.transact(0, steps).await.unwrap_err().kind(), ErrorKind::TooLarge);
        assert_eq!(log.count(Lock), 0);
    });
}

#[test]
fn what_a_transaction_reads_is_bounded_on_every_path() {
    simulate(3, 3, Settings::default(), async |world| {
        let names = ["a", "b", "c", "d", "e"];
        for name in names {
            world.put(0, name, &"x".repeat(limits::VALUE_BYTES)).await.unwrap();
        }
        let gets = |count: usize| Vec::from_iter(names[..count].iter().map(|name| get(name)));
        let with_put = |steps: Vec<Step>| [steps, vec![put("f", "1")]].concat();
        for steps in [
            gets(5),
            with_put(gets(5)),
            vec![get("a"); 5],
            [vec![get("a"); 5], vec![put("a", "1")]].concat(),
        ] {
            assert_eq!(world.transact(1, steps).await.unwrap_err().kind(), ErrorKind::TooLarge);
        }
        assert_eq!(world.get(0, "f").await, Ok(None));
        let first = world.transact_once(1, with_put(gets(4)), "id").await.unwrap();
        assert!(world.transact_once(2, with_put(gets(4)), "id").await.unwrap() == first);
        let checks = names.map(|name| check(name, Condition::Present)).into();
        world.transact(1, checks).await.unwrap();
    });
}

#[test]
fn adds_to_one_key_share_their_writes_with_or_without_ids() {
    for has_ids in [false, true] {
        simulate(4, 3, Settings::default(), async |world| {
            let log = world.lose(|_, _, _| false);
            let count = async |number: usize| {
                let steps = vec![add("n", 1)];
                let outcomes = if has_ids {
                    world.transact_once(number % 3, steps, &number.to_string()).await
                } else {
                    world.transact(number % 3, steps).await
                };
                sum(&outcomes.unwrap()[0])
            };
            let mut sums = join_all((0..500).map(count)).await;
            sums.sort();
            assert_eq!(sums, Vec::from_iter(1..=500));
            assert!(log.count(Accept) < 50, "{}", log.count(Accept));
        });
    }
}

#[test]
fn transfers_among_hot_accounts_see_no_conflict_and_starve_nobody() {
    simulate(
        5,
        5,
        Settings { timeout: Duration::from_secs(10), ..Settings::default() },
        async |world| {
            let accounts: Vec<_> =
                (0..10).map(|number| (format!("account{number}"), "1000".to_owned())).collect();
            world.load(0, &accounts).await;
            let (end, done) = (world.now() + Duration::from_secs(20), RefCell::new([0; 24]));
            let client = async |number: usize| {
                while world.now() < end {
                    let account = || world.pick(&accounts).0;
                    // Some touch so many shards that they first ask all at once.
                    let transfers = (0..if number < 4 { 3 } else { 1 })
                        .flat_map(|_| [withdraw(&account(), 1), add(&account(), 1)]);
                    world.transact(number % 5, transfers.collect()).await.unwrap();
                    done.borrow_mut()[number] += 1;
                }
            };
            join_all((0..24).map(client)).await;
            let done = done.into_inner();

            for alike in [&done[..4], &done[4..]] {
                let mean = alike.iter().sum::<usize>() / alike.len();
                assert!(mean > 0 && alike.iter().all(|&count| 2 * count >= mean), "{done:?}");
            }
            let balances = world.scan(0).await.unwrap();
            assert_eq!(
                balances.iter().map(|(_, value)| value.parse::<i64>().unwrap()).sum::<i64>(),
                10_000
            );
        },
    );
}

#[test]
fn a_crashed_coordinator_leaves_a_key_locked_for_about_a_takeover() {
    with_two_keys(6, async |world, locked, home, bystander| {
        // The home's own lock is never chosen, so the transaction stays undecided.
        let coordinator = home.keeper();
        world.lose(move |from, _, kind| (from, kind) == (coordinator, Accept));
        assert!(
            is_stuck(world.transact(bystander, vec![put(&home.name, "1"), put(&locked.name, "1")]))
                .await
        );
        assert_eq!(
            world.get(bystander, &locked.name).await.unwrap().unwrap(),
            "0",
            "a read need not wait"
        );
        let mut write = pin!(world.put(bystander, &locked.name, "2"));
        assert!(is_stuck(&mut write).await);

        world.crash(coordinator);
        world.served(bystander, &home.name).await;
        assert!(!is_stuck(&mut write).await);
        assert_eq!(world.both(bystander, &locked, &home).await, ["2", "0"]);
    });
}

#[test]
fn an_id_counts_once_gives_the_first_answer_and_expires() {
    simulate(7, 3, Settings::default(), async |world| {
        for steps in [vec![add("n", 1)], vec![add("m", 1), get("other"), put("p", "v")]] {
            let copies =
                join_all((0..6).map(|host| world.transact_once(host % 3, steps.clone(), "id")))
                    .await;
            assert!(
                copies.iter().all(|answer| *answer == copies[0])
                    && sum(&copies[0].as_ref().unwrap()[0]) == 1
            );
            let other = [steps, vec![get("n")]].concat();
            assert_eq!(
                world.transact_once(0, other, "id").await.unwrap_err().kind(),
                ErrorKind::Invalid
            );
        }
        for steps in [vec![withdraw("a", 1)], vec![withdraw("b", 1), add("c", 1)]] {
            let refusal = world.transact_once(0, steps.clone(), "id").await.unwrap_err();
            world.put(0, &text(steps[0].key.bytes()), "9").await.unwrap();
            assert_eq!(world.transact_once(1, steps, "id").await, Err(refusal));
        }
        let set_time_ahead = async |minutes: i64| {
            world
                .hosts()
                .for_each(|host| world.process(host).unwrap().set_time_wrong(minutes * 60_000));
            sleep(Duration::from_secs(20)).await;
            sum(&world.transact_once(2, vec![add("n", 1)], "id").await.unwrap()[0])
        };
        assert_eq!(set_time_ahead(58).await, 1);
        assert_eq!(set_time_ahead(61).await, 2);
    });
}

#[test]
fn without_room_for_its_id_a_request_is_refused_and_no_id_is_forgotten() {
    let mut settings = Settings::default().one_shard();
    settings.tuning.max_bytes_for_receipts = 2000;
    simulate(8, 3, settings, async |world| {
        let count = async |number: i64| {
            world.transact_once(0, vec![add("n", 1)], &number.to_string()).await
        };
        let mut taken = 0;
        let refusal = loop {
            match count(taken).await {
                Ok(_) => taken += 1,
                Err(error) => break error,
            }
        };
        assert!(refusal.kind() == ErrorKind::Unavailable && taken > 5, "{taken}: {refusal}");
        assert_eq!(sum(&count(0).await.unwrap()[0]), 1);
        assert_eq!(sum(&world.transact(0, vec![add("n", 1)]).await.unwrap()[0]), taken + 1);
    });
}

#[test]
fn a_table_lock_keeps_out_a_phantom_through_takeovers_and_splits() {
    let mut settings = Settings { timeout: Duration::from_secs(25), ..Settings::default() };
    settings.tuning.shard_bytes = 2000;
    simulate(9, 7, settings.never_replacing(), async |world| {
        // The transaction locks table `s`, and is then held up on its way to a key of table `t`.
        let [first, second] = world.two_keys_apart().await;
        world.delay_first(Lock, second.keeper(), Duration::from_secs(15));
        let in_s = |step| Step { table: "s".parse().unwrap(), ..step };
        let steps = vec![
            get(&first.name),
            in_s(prefix_absent("p")),
            in_s(put("p1", "v")),
            get(&second.name),
        ];
        let mut transaction = pin!(world.transact(first.keeper(), steps));
        assert!(tokio::time::timeout(5 * A_MOMENT, &mut transaction).await.is_err());

        let shards = world.pointers().await.len();
        // A split of the home or of the awaited key's shard would have the transaction begin again.
        let mut filling = records(300);
        let is_near = |name: &str| {
            [&first, &second]
                .iter()
                .any(|placed| (position(&placed.name) ^ position(name)).leading_zeros() >= 3)
        };
        filling.retain(|(name, _)| !is_near(name));
        world
            .load(
                0,
                &Vec::from_iter(filling.into_iter().map(|(name, value)| (name, value.repeat(8)))),
            )
            .await;
        world
            .until(async || {
                (world.pointers().await.len() > shards).then_some(()).ok_or("no split yet")
            })
            .await;
        let bystander = world.bystander(&[&first, &second]);
        world.crash(bystander);
        sleep(Duration::from_secs(2)).await;
        let host = first.keeper();
        let phantom = async |number: usize| {
            world.transact(host, vec![in_s(put(&format!("p{number}"), "phantom"))]).await.unwrap()
        };
        let mut phantoms: Vec<_> = (2..40).map(|number| Box::pin(phantom(number))).collect();
        assert!(is_stuck(futures::future::select_all(&mut phantoms)).await);

        let (transaction, _) = tokio::join!(biased; transaction, join_all(phantoms));
        transaction.unwrap();
        let refusal = world
            .transact(host, vec![in_s(step("p1", Action::Delete)), in_s(prefix_absent("p"))])
            .await;
        assert_eq!(refusal.clone().unwrap_err().step(), Some(1), "{refusal:?}");
    });
}

#[test]
fn a_prefix_is_checked_as_the_earlier_steps_have_left_it() {
    simulate(10, 3, Settings::default(), async |world| {
        let failed_step =
            async |steps| world.transact(0, steps).await.err().map(|error| error.step().unwrap());
        assert_eq!(failed_step(vec![put("p1", "v"), prefix_absent("p")]).await, Some(1));
        assert_eq!(
            failed_step(vec![prefix_absent("p"), put("p1", "v"), put("p", "v"), put("q", "v")])
                .await,
            None
        );
        assert_eq!(
            failed_step(vec![step("p1", Action::Delete), prefix_absent("p")]).await,
            Some(1)
        );
        assert_eq!(failed_step(vec![step("p", Action::Delete), prefix_absent("p")]).await, Some(1));
        assert_eq!(
            failed_step(vec![
                step("p", Action::Delete),
                step("p1", Action::Delete),
                prefix_absent("p")
            ])
            .await,
            None
        );
    });
}

#[test]
fn an_index_has_the_row_of_an_intent_from_before_it_or_from_an_earlier_term() {
    with_two_keys(11, async |world, first, second, bystander| {
        world.commit_half_applied(&first, &second).await;
        world.create_index("_value").await;
        world.crash(second.keeper());
        // Readers report the entries that match no row, and the new keeper must spare the intent's.
        let entry =
            kruh_sql::order::Entry::new(&Scalar::Integer(1), &crate::client::key(&second.name));
        let index = kruh_messages::index::Index {
            id: 1,
            table: crate::client::table(),
            column: "_value".to_owned(),
        };
        world.restart(second.keeper());
        world.settle().await;
        for &member in &second.members {
            world
                .deliver(
                    member,
                    kruh_messages::index::ReportStale {
                        index: index.clone(),
                        entries: vec![entry.clone()],
                    },
                )
                .await;
        }
        sleep(Duration::from_secs(2)).await;

        world.heal();
        assert_eq!(world.served(bystander, &second.name).await.unwrap(), "1");
        let page = world.page(bystander, &by("_value"), None).await.unwrap();
        assert_eq!((page.rows.len(), &*page.explain.0.plan), (2, "index"));
    });
}

#[test]
fn a_watch_shows_a_commit_and_never_an_abort() {
    with_two_keys(12, async |world, first, second, bystander| {
        let mut watcher = Watcher::new(world, "k");
        watcher.until_current().await;
        let is_over = Cell::new(false);
        let writes = async {
            world.delay_first(Lock, second.keeper(), Duration::from_secs(2));
            let aborted = vec![put(&first.name, "aborted"), check(&second.name, Condition::Absent)];
            world.transact(bystander, aborted).await.unwrap_err();
            world
                .transact(
                    bystander,
                    vec![put(&first.name, "1"), step(&second.name, Action::Delete)],
                )
                .await
                .unwrap();
            is_over.set(true);
        };
        tokio::join!(biased; watcher.follow_until(&is_over), writes);
        watcher.until_current().await;
        assert_eq!(watcher.changes, 4, "{:?}", watcher.values);
    });
}

#[test]
fn a_locked_key_expires_afterwards_and_an_add_keeps_its_expiry() {
    with_two_keys(13, async |world, first, second, bystander| {
        let ttl = Duration::from_secs(2);
        world.put_for(bystander, &first.name, "1", ttl).await.unwrap();
        world.delay_first(Lock, second.keeper(), 3 * ttl);
        let mut transaction =
            pin!(world.transact(bystander, vec![get(&first.name), put(&second.name, "1")]));
        assert!(tokio::time::timeout(2 * ttl, &mut transaction).await.is_err());
        assert_eq!(world.get(bystander, &first.name).await.unwrap().unwrap(), "1");
        transaction.await.unwrap();
        sleep(A_MOMENT).await;
        assert_eq!(world.get(bystander, &first.name).await, Ok(None));

        // A counter that is always locked starts again at its time, as a rate limit needs.
        let add = Add { expiry: Some(Expiry::after(ttl).unwrap()), ..Add::new(Scalar::Integer(1)) };
        let (steps, end) = (
            vec![step(&first.name, Action::Add(add.into())), get(&second.name)],
            world.now() + ttl * 5 / 2,
        );
        let client = async |_| {
            let mut restarts = 0;
            while world.now() < end {
                restarts += usize::from(
                    sum(&world.transact(bystander, steps.clone()).await.unwrap()[0]) == 1,
                );
            }
            restarts
        };
        assert_eq!(join_all((0..4).map(client)).await.iter().sum::<usize>(), 3);
    });
}

#[test]
fn recovery_ends_a_transaction_whose_home_is_lost() {
    with_two_keys(14, async |world, home, other, bystander| {
        world.commit_half_applied(&home, &other).await;
        home.members.iter().for_each(|&member| world.crash(member));
        world.heal();
        assert_eq!(
            world.get(bystander, &other.name).await.unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        let status = world.status(bystander).await.unwrap();
        world.ask(bystander, Operation::Recover(Json(status))).await.unwrap();
        world.until(async || world.put(bystander, &other.name, "2").await).await;
        let rows =
            world.until(async || world.scan_with(bystander, Isolation::Snapshot).await).await;
        assert_eq!(Vec::from_iter(rows), [(other.name.clone(), "2".to_owned())]);
        world.until_no_transaction_is_left().await;
    });
}
