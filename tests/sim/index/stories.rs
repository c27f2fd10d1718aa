//! One story for each rule in `docs/internals/indexes.md`, and for an index's life.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join;
use kruh_messages::{
    List, Request, Response, Write,
    index::{Catalog, Edit, Index, Register, Step, Stepped, TrieNode, TrieSteps},
    replication::WriteBatch,
};
use kruh_proto::{
    Content, ErrorKind, Id, OwnRecord, Prefix, RecordKey, Scalar,
    client::{IndexOperation, Operation},
    codec,
    query::{Algorithm, QueryKind, TopK},
    report::Json,
};
use kruh_sql::order::{Entry, Span};
use tokio::time::sleep;

use super::{by, creation};
use crate::{
    client::{key, query, records, table, text},
    network::Fate,
    script::Kind,
    world::{Settings, World, simulate},
};

/// Longer than any garbage collection or maintenance waits.
const A_WHILE: Duration = Duration::from_secs(5);

fn one_shard() -> Settings {
    Settings::default().one_shard().never_replacing()
}

fn has_step(request: &Request, is_wanted: fn(&Step) -> bool) -> bool {
    matches!(request, Request::TrieSteps(TrieSteps { steps, .. }) if steps.iter().any(|(_, step)| is_wanted(step)))
}

impl World {
    /// The values that the index on `_value` gives, and the entries and rows that it took.
    pub async fn by_index(&self, host: usize) -> (Vec<String>, u64) {
        let page = self.until(async || self.page(host, &by("_value"), None).await).await;
        assert_eq!(page.explain.0.plan, "index");
        (page.rows.iter().map(|row| text(&row.value)).collect(), page.explain.0.rows_read)
    }

    /// Waits until the index has one entry for each row, and no other.
    async fn until_swept(&self, host: usize) {
        self.until(async || match self.by_index(host).await {
            (values, read) if read == 2 * values.len() as u64 => Ok(()),
            (values, read) => Err(format!("{read} read for {values:?}")),
        })
        .await;
    }

    /// A key whose keeper does not keep the root of the first index, so that its edits are sent.
    async fn key_away_from_root(&self) -> String {
        let root = kruh_node::parts::trie_node_key(1, &Span::all()).position();
        let at_root = self.keeper_at(root).await;
        for name in (0..100).map(|n| format!("k{n}")) {
            if self.keeper_at(RecordKey::new(&table(), &key(&name)).position()).await != at_root {
                return name;
            }
        }
        panic!("one node keeps all keys");
    }

    fn host_with_id(&self, id: Id) -> usize {
        self.hosts().find(|&host| self.id(host) == id).unwrap()
    }

    async fn keeper_at(&self, position: Id) -> usize {
        let pointers = self.pointers().await;
        let pointer = pointers.iter().find(|pointer| pointer.shard.id.prefix.contains(position));
        self.host_with_id(pointer.unwrap().keeper.unwrap().1)
    }

    async fn keeping_hosts(&self) -> BTreeSet<usize> {
        let pointers = self.pointers().await;
        pointers.iter().map(|pointer| self.host_with_id(pointer.keeper.unwrap().1)).collect()
    }

    fn decide(&self, mut fate: impl FnMut(&Request) -> Fate + Send + 'static) {
        self.weather(|weather| weather.script = Some(Box::new(move |_, _, request| fate(request))));
    }

    /// Holds back the insertions into the first index.
    fn delay_insertions(&self, delay: Duration) {
        self.decide(move |request| match request {
            Request::TrieSteps(TrieSteps { index: 1, .. })
                if has_step(request, |step| matches!(step, Step::Edit(Edit::Insert, _))) =>
            {
                Fate::Late(delay)
            }
            _ => Fate::Delivered,
        });
    }

    async fn rows_by_index(&self, column: &str) -> usize {
        let page = self.page(0, &by(column), None).await.unwrap();
        assert_eq!(page.explain.0.plan, "index");
        page.rows.len()
    }

    /// Leaves what the first rules for entries did: an index on `n` that lacks the row with a `NaN`,
    /// and a catalog that names no rules.
    async fn index_by_the_first_rules(&self) {
        let version = self.put(0, "odd", r#"{"n": 99, "x": NaN}"#).await.unwrap();
        self.create_index("n").await;
        let entry = Entry::new(&Scalar::Integer(99), &key("odd"));
        let removal = Step::Edit(Edit::Remove, vec![(entry, version)]);
        let removal =
            Request::TrieSteps(TrieSteps { index: 1, steps: vec![(Span::all(), removal)] });
        let rows = self.rows_by_index("n").await;
        for host in self.running() {
            self.inspect(host, removal.clone()).await;
        }
        assert_eq!(self.rows_by_index("n").await, rows - 1);

        // By the first rules, no shard's copy of the catalog calls an index ready.
        let index = Index { id: 1, table: table(), column: "n".to_owned() };
        let catalog =
            Catalog { revision: 3, indexes: vec![index], building: vec![1], ..Catalog::default() };
        let register = Request::from(Register { catalog, within: vec![Prefix::RING] });
        for host in self.running() {
            self.inspect(host, register.clone()).await;
        }

        let indexes = vec![(1_u64, table().to_string(), "n")];
        let catalog = (3_u64, indexes, Vec::<u64>::new(), 3_u64);
        let write = Write::new(
            RecordKey::own(OwnRecord::Catalog, &[]),
            Content::Value(codec::encode(&catalog)),
        );
        let write = Request::from(WriteBatch { writes: vec![write], timeout_ms: 1000 });
        for host in self.running() {
            self.inspect(host, write.clone()).await;
        }
    }

    fn trie_nodes(&self) -> usize {
        self.running().into_iter().map(|host| self.disk(host).stored_trie_nodes()).sum()
    }
}

#[test]
fn a_query_learns_of_an_index_without_the_catalogs_shard() {
    simulate(21, 6, Settings::default(), async |world| {
        world.create_index("n").await;
        world.put(0, "a", r#"{"n": 1}"#).await.unwrap();
        let catalog = RecordKey::own(OwnRecord::Catalog, &[]);
        let asks_catalog = |request: &Request| match request {
            Request::ReadKeys(read) => read.keys.iter().any(|(key, _)| *key == catalog),
            _ => false,
        };
        let ask_all = async || {
            let log = world.lose(|_, _, _| false);
            for host in world.keeping_hosts().await {
                assert_eq!(world.page(host, &by("n"), None).await.unwrap().explain.0.plan, "index");
            }
            log.requests(|_, _, _| true).iter().filter(|request| asks_catalog(request)).count()
        };
        // The shards have yet to hear that the index is ready.
        assert!(ask_all().await > 0);
        world.until(async || (ask_all().await == 0).then_some(()).ok_or("it is asked")).await;
    });
}

#[test]
fn a_dropped_index_is_maintained_while_a_shard_calls_it_ready() {
    simulate(22, 4, Settings::default(), async |world| {
        world.create_index("n").await;
        let has_heard = async || {
            let log = world.lose(|_, _, _| false);
            world.index(IndexOperation::List).await.unwrap();
            (log.count(Kind::Register) == 0).then_some(()).ok_or("the catalog is spreading")
        };
        world.until(has_heard).await;
        // A node takes the catalog to its own shards without a message, so the deaf one must not keep it.
        let position = RecordKey::own(OwnRecord::Catalog, &[]).position();
        let teller = world.keeper_at(position).await;
        let deaf = world.keeping_hosts().await.into_iter().find(|&host| host != teller).unwrap();
        world.lose(move |_, to, kind| kind == Kind::Register && to == deaf);
        let drop = IndexOperation::Drop { table: table(), column: "n".to_owned() };
        world.ask(teller, Operation::Index(drop)).await.unwrap();

        let rows: Vec<_> = (0..50).map(|n| (format!("k{n}"), format!(r#"{{"n": {n}}}"#))).collect();
        world.load(teller, &rows).await;
        let page = world.page(deaf, &by("n"), None).await.unwrap();
        assert_eq!((&*page.explain.0.plan, page.rows.len()), ("index", 50));
        world.heal();
        world.until(async || (world.trie_nodes() == 0).then_some(()).ok_or("nodes are left")).await;
    });
}

#[test]
fn a_row_is_not_written_without_its_entry() {
    simulate(1, 4, Settings::default(), async |world| {
        world.create_index("_value").await;
        let name = world.key_away_from_root().await;
        world.lose(|_, _, kind| kind == Kind::Steps);
        assert_eq!(world.put(0, &name, "1").await.unwrap_err().kind(), ErrorKind::Unavailable);
        world.heal();
        assert_eq!(world.get(0, &name).await, Ok(None));
    });
}

#[test]
fn a_late_removal_spares_the_entry_of_a_value_that_came_back() {
    simulate(2, 4, Settings::default(), async |world| {
        world.create_index("_value").await;
        let name = world.key_away_from_root().await;
        world.put(0, &name, "1").await.unwrap();
        let log = world.lose(|_, _, _| false);
        world.put(0, &name, "2").await.unwrap();
        let is_removal = |request: &Request| {
            has_step(request, |step| matches!(step, Step::Edit(Edit::Remove, _)))
        };
        let removal = world
            .until(async || {
                log.requests(|_, _, _| true).into_iter().find(is_removal).ok_or("no removal")
            })
            .await;
        world.put(0, &name, "1").await.unwrap();
        let mut answers = Vec::new();
        for host in world.running() {
            answers.push(world.inspect(host, removal.clone()).await);
        }
        assert!(answers.iter().any(
            |answer| matches!(answer, Some(Response::TrieSteps(List(steps))) if steps[0].is_some())
        ));
        assert_eq!(world.by_index(0).await.0, ["1"]);
    });
}

#[test]
fn an_entry_stays_while_a_write_that_needs_it_waits() {
    simulate(10, 4, Settings::default(), async |world| {
        world.create_index("slow").await;
        world.create_index("n").await;
        let name = world.key_away_from_root().await;
        let keeper = world.members(&name).await[0];
        world.put(keeper, &name, r#"{"n": 1, "slow": 0}"#).await.unwrap();
        world.delay_insertions(Duration::from_secs(1));
        world.put(keeper, &name, r#"{"n": 2, "slow": 0}"#).await.unwrap();
        world.put(keeper, &name, r#"{"n": 1, "slow": 1}"#).await.unwrap();
        assert_eq!(world.rows_by_index("n").await, 1);
    });
}

#[test]
fn a_write_that_waited_heeds_an_index_that_came_meanwhile() {
    simulate(11, 4, Settings::default(), async |world| {
        world.create_index("slow").await;
        let name = world.key_away_from_root().await;
        world.delay_insertions(Duration::from_secs(1));
        let create = async {
            sleep(Duration::from_millis(100)).await;
            world.create_index("n").await;
        };
        join(world.put(0, &name, r#"{"n": 1, "slow": 1}"#), create).await.0.unwrap();
        assert_eq!(world.rows_by_index("n").await, 1);
    });
}

#[test]
fn the_entry_of_a_write_in_doubt_stays_while_that_can_be_chosen() {
    simulate(3, 3, one_shard(), async |world| {
        world.create_index("_value").await;
        world.put(0, "k", "1").await.unwrap();
        let [first, ..] = world.three_members("k").await;
        let is_row = |request: &Request| {
            Kind::of(request) == Kind::Accept && format!("{request:?}").contains("t\\0k")
        };
        world.decide(move |request| if is_row(request) { Fate::Lost } else { Fate::Delivered });
        assert_eq!(world.put(first, "k", "2").await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        world.crash(first);
        world.heal();

        // The reader reports the entry for "2".
        let second = world.members("k").await[0];
        assert_eq!(world.by_index(second).await, (vec!["1".to_owned()], 4));
        sleep(A_WHILE).await;
        world.crash(second);
        world.restart(first);
        let third = 3 - first - second;
        assert_eq!(world.served(third, "k").await.as_deref(), Some("2"));
        assert_eq!(world.by_index(third).await.0, ["2"]);
    });
}

#[test]
fn a_write_in_doubt_from_before_the_index_is_never_chosen() {
    simulate(4, 3, one_shard(), async |world| {
        world.put(0, "k", "1").await.unwrap();
        let [first, ..] = world.three_members("k").await;
        world.leave_in_doubt(first, "k", "2").await;
        world.create_index("_value").await;
        world.crash(world.members("k").await[0]);
        world.restart(first);
        assert_eq!(world.served(first, "k").await.as_deref(), Some("1"));
        assert_eq!(world.by_index(first).await.0, ["1"]);
    });
}

#[test]
fn both_halves_of_a_shard_maintain_its_indexes() {
    let mut settings = one_shard();
    settings.tuning.shard_bytes = 2000;
    simulate(5, 3, settings, async |world| {
        world.create_index("_value").await;
        world.load(0, &records(60)).await;
        world
            .until(async || (world.pointers().await.len() > 3).then_some(()).ok_or("no split"))
            .await;
        world.load(0, &records(120)).await;
        assert_eq!(world.by_index(1).await.0.len(), 120);
    });
}

#[test]
fn a_reader_sees_through_a_split_that_its_writer_left() {
    simulate(6, 4, Settings::default().small_leaves(), async |world| {
        world.create_index("_value").await;
        let name = world.key_away_from_root().await;
        world.load(0, &records(3)).await;
        let is_seal = |request: &Request| has_step(request, |step| matches!(step, Step::Seal(_)));
        world.decide(move |request| if is_seal(request) { Fate::Lost } else { Fate::Delivered });
        assert_eq!(world.put(0, &name, "1").await.unwrap_err().kind(), ErrorKind::Unavailable);
        world.heal();
        assert_eq!(world.by_index(1).await.0, ["value 0", "value 1", "value 2"]);
        world.until_swept(1).await;
    });
}

#[test]
fn old_entries_go_and_readers_report_those_that_a_crash_left() {
    simulate(7, 4, Settings::default(), async |world| {
        world.load(0, &records(20)).await;
        world.create_index("_value").await;
        world.write(0, "key00001", None, None).await.unwrap();
        world.put(0, "key00002", "other").await.unwrap();
        sleep(A_WHILE).await;
        assert_eq!(world.by_index(0).await.1, 2 * 19);

        let name = world.key_away_from_root().await;
        world.put(0, &name, "1").await.unwrap();
        let keeper = world.members(&name).await[0];
        world.put(keeper, &name, "2").await.unwrap();
        world.crash(keeper);
        world.restart(keeper);
        world.settle().await;
        assert_eq!(world.by_index(0).await.1, 2 * 21);
        world.until_swept(0).await;
    });
}

#[test]
fn an_index_is_built_and_cleared_away_without_its_client() {
    simulate(8, 4, Settings::default().small_leaves(), async |world| {
        world.load(0, &records(200)).await;
        world.lose(|_, _, kind| kind == Kind::Register);
        let begun = world.index(creation("_value")).await.unwrap();
        assert!(begun[0].state == "building" && begun[0].progress < 1.0);
        world.heal();
        let plan = async || world.page(0, &by("_value"), None).await.unwrap().explain.0.plan;
        world.until(async || (plan().await == "index").then_some(()).ok_or("not ready")).await;
        assert_eq!(world.by_index(0).await.0.len(), 200);

        assert!(world.trie_nodes() > 200);
        world.drop_index("_VALUE").await.unwrap();
        assert_eq!(
            (plan().await, world.index(IndexOperation::List).await),
            ("sort".to_owned(), Ok(Vec::new()))
        );
        assert_eq!(world.drop_index("_value").await.unwrap_err().kind(), ErrorKind::Invalid);
        world
            .until(async || Some(world.trie_nodes()).filter(|&nodes| nodes > 0).map_or(Ok(()), Err))
            .await;
    });
}

#[test]
fn a_recovery_builds_every_index_again() {
    simulate(9, 3, Settings::default().small_leaves().never_replacing(), async |world| {
        world.load(0, &records(30)).await;
        world.create_index("_value").await;
        // Host 0 misses the entries of more rows, and then is all that is left.
        world.lose(|_, to, kind| to == 0 && kind == Kind::Accept);
        world.load(1, &records(60)).await;
        world.crash(1);
        world.crash(2);
        world.heal();
        let is_lost = async || {
            world
                .status(0)
                .await
                .filter(|status| status.shards == 0 && status.lost.len() == 8)
                .ok_or("not lost")
        };
        world.ask(0, Operation::Recover(Json(world.until(is_lost).await))).await.unwrap();
        // A query that is under way must not take what is left of the old index for all of it.
        let read =
            Request::TrieSteps(TrieSteps { index: 1, steps: vec![(Span::all(), Step::Read)] });
        let answer = async || match world.inspect(0, read.clone()).await {
            Some(Response::TrieSteps(List(mut steps))) => steps.remove(0).ok_or("no keeper"),
            other => panic!("{other:?}"),
        };
        assert_eq!(world.until(answer).await, Stepped::Dropped);
        world.settle().await;

        let plan =
            async || world.page(0, &by("_value"), None).await.map(|page| page.explain.0.plan);
        world
            .until(async || plan().await.ok().filter(|plan| plan == "index").ok_or("not ready"))
            .await;
        let rows = world.scan(0).await.unwrap().len();
        assert!((31..60).contains(&rows), "{rows}");
        assert_eq!(world.by_index(0).await.0.len(), rows);
    });
}

/// Each seed crashes all nodes at another point of the work.
#[test]
fn an_index_by_older_rules_is_built_again_and_queries_scan_meanwhile() {
    let top = |algorithm| {
        query(QueryKind::TopK(TopK { k: 1, by: "n".to_owned(), ascending: false, algorithm }))
    };
    for (seed, crash_at) in (20..).zip([Kind::Accept, Kind::Register, Kind::Steps]) {
        simulate(seed, 3, Settings::default().never_replacing(), async |world| {
            let rows: Vec<_> =
                (0..40).map(|n| (format!("k{n}"), format!("{{\"n\": {n}}}"))).collect();
            world.load(0, &rows).await;
            world.index_by_the_first_rules().await;
            let plan_of_right_answer = async |algorithm| {
                let page = world.until(async || world.page(0, &top(algorithm), None).await).await;
                assert_eq!(text(&page.rows[0].place.key), "odd", "by {:?}", page.explain);
                page.explain.0.plan
            };

            let log = world.lose(move |_, _, kind| kind == crash_at);
            // Without accepts the catalog's shard stops, and no query is answered.
            if crash_at != Kind::Accept {
                assert_eq!(plan_of_right_answer(Algorithm::Auto).await, "fd");
                assert_eq!(plan_of_right_answer(Algorithm::Ta).await, "fd");
            }
            world.until_sent(&log, |_, _, kind| kind == crash_at).await;
            world.hosts().for_each(|host| world.crash(host));
            world.heal();
            world.hosts().for_each(|host| world.restart(host));

            let is_rebuilt = async || match &*plan_of_right_answer(Algorithm::Auto).await {
                "index" => Ok(()),
                _ => Err("queries still scan"),
            };
            world.until(is_rebuilt).await;
            assert_eq!(world.rows_by_index("n").await, 41);
            // The new root, in three copies, is all that is left.
            world
                .until(async || {
                    Some(world.trie_nodes()).filter(|&nodes| nodes != 3).map_or(Ok(()), Err)
                })
                .await;
        });
    }
}

/// In a large ring a query cuts only the shards that it has scouted, and reads the current records once it strays.
#[test]
fn a_merge_that_a_query_makes_on_its_own_copies_never_reaches_the_index() {
    let mut settings = Settings::default().small_leaves().never_replacing();
    (settings.tuning.first_depth, settings.tuning.min_shards_a_node) = (8, 0);
    settings.tuning.heartbeat_pause = Duration::from_millis(500);
    simulate(21, 40, settings, async |world| {
        let values = ["1", "5", "6", "7"];
        world.load(0, &values.map(|value| (value.to_owned(), value.to_owned()))).await;
        world.create_index("_value").await;
        // A query scouts again if its shard hears meanwhile that the index is ready.
        sleep(A_WHILE).await;
        let step_at_keeper = async |label: &Span, step: Step| {
            for host in world.hosts() {
                let steps = TrieSteps { index: 1, steps: vec![(label.clone(), step.clone())] };
                if let Response::TrieSteps(List(mut answers)) = world.deliver(host, steps).await
                    && let Some(Stepped::Found(node)) = answers.remove(0)
                {
                    return node;
                }
            }
            panic!("{label:?} has no keeper");
        };
        let root = Span::all();
        let Some(TrieNode::Inner(inner)) = step_at_keeper(&root, Step::Read).await else {
            panic!("it has not split")
        };

        // The first leaf is frozen after the query has scouted, so only its cut meets the merge.
        let log = world.script(|_, _, kind| {
            if kind == Kind::Pin { Fate::Late(Duration::from_millis(600)) } else { Fate::Delivered }
        });
        let freeze = async {
            world.until_sent(&log, |_, _, kind| kind == Kind::Pin).await;
            let first = Span { end: inner.cuts[0].clone(), ..Span::all() };
            step_at_keeper(&first, Step::Freeze(root.clone())).await;
            world.lose(|_, _, _| false)
        };
        let (page, log) = join(world.page(17, &by("_value"), None), freeze).await;
        assert_eq!(Vec::from_iter(page.unwrap().rows.iter().map(|row| text(&row.value))), values);
        let sent = log.requests(|_, _, kind| kind == Kind::Steps);
        assert!(
            !sent.iter().any(|request| has_step(request, |step| *step != Step::Read)),
            "{sent:?}"
        );
    });
}

#[test]
fn a_cursor_leads_into_no_index_of_another_table() {
    simulate(1, 3, Settings::default(), async |world| {
        let rows = Vec::from_iter((0..5000).map(|n| (format!("k{n}"), format!(r#"{{"n":{n}}}"#))));
        world.load(0, &rows).await;
        world.create_index("n").await;
        let cursor = world.page(0, &by("n"), None).await.unwrap().cursor.unwrap();

        let (own, other) = (table().to_string(), "x".repeat(table().as_str().len()));
        let name = codec::encode(&own);
        let at = cursor.windows(name.len()).rposition(|bytes| bytes == name).unwrap();
        let renamed = [&cursor[..at], &codec::encode(&other), &cursor[at + name.len()..]].concat();
        let of_other = kruh_proto::query::Query { table: other.parse().unwrap(), ..by("n") };
        for forged in [cursor.clone(), renamed.into()] {
            let error = world.page(0, &of_other, Some(forged)).await.unwrap_err();
            assert_eq!(error.to_string(), "the cursor is damaged");
        }
        assert!(!world.page(0, &by("n"), Some(cursor)).await.unwrap().rows.is_empty());
    });
}
