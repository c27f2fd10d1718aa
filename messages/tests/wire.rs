//! The bytes of the messages between nodes in protocol version 8. If one changes, the version in
//! `proto/src/link/handshake.rs` must be raised, so that old and new nodes refuse each other.

use kruh_messages::{
    census::*, cut::*, engine::*, index::*, overlay::*, replication::*, txn::*, watch::*, *,
};
use kruh_proto::{
    txn::{Action, Outcome, Transaction},
    watch::{Poll, Topic},
    *,
};
use kruh_sql::{
    order::{Entry, Span},
    plan::{
        Argument, Bindings, By, Columns, PlanSpec, RecordQuery, StageSpec, Strategy, TableColumns,
    },
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

/// One call a line: the request and its response, in hexadecimal.
const PINNED: &str = include_str!("wire.txt");

const EPOCH: Epoch = Epoch { generation: 2, round: 300 };
const VERSION: Version = Version::new(EPOCH, 7);
const RANK: Rank = Rank { accepted: EPOCH, version: VERSION };
const ID: Id = Id([0xa4; 20]);
const SHARD: ShardId = ShardId { prefix: Prefix::RING, generation: 2 };
const TERM: TermId = TermId { shard: SHARD, round: 300 };
const PIN: PinId = PinId { cut: 1, number: 2 };
const QUOTA: Quota = Quota { rows: 1, bytes: 2, slice_ms: 3 };

fn peer() -> Peer {
    Peer { id: ID, address: "a:1".parse().unwrap(), zone: Some("z".parse().unwrap()) }
}

fn shard() -> Shard {
    Shard { id: SHARD, members: vec![peer()].try_into().unwrap() }
}

fn pointer() -> Pointer {
    Pointer { shard: shard(), keeper: Some((3, ID)) }
}

fn table() -> TableName {
    "t".parse().unwrap()
}

fn user_key() -> Key {
    Key::new(b"k").unwrap()
}

fn key() -> RecordKey {
    RecordKey::new(&table(), &user_key())
}

fn record() -> Record {
    Record { rank: RANK, content: Content::Value("v".into()), expires_ms: Some(8) }
}

fn ring() -> Vec<Prefix> {
    vec![Prefix::RING]
}

type Exchange = (Request, Response);

fn overlay_calls() -> Vec<Exchange> {
    let state = NodeState {
        is_damaged: true,
        former: Some(ID),
        peer: peer(),
        incarnation: 1,
        mode: Mode::Leaving,
        leaves: 2,
        resignations: 3,
        keeps: 7,
        has_room: true,
        recovery: 4,
        commits: 5,
        unix_ms: 6,
    };
    let route = Route {
        target: ID,
        routing: Routing::Chord,
        visited: vec![ID],
        action: RouteAction::Publish(pointer()),
    };
    let held = ReplicaReport {
        shard: shard(),
        records: 1,
        planned: Some(shard().members),
        is_superseded: true,
    };
    let report = NodeReport {
        damage: Some("d".into()),
        scrubbed: Scrubbed { bytes: 9, is_done: true },
        peer: peer(),
        mode: Mode::Stopping,
        has_room: false,
        attended: 1,
        peers: 2,
        holds: vec![held.clone()],
        keeps: vec![KeeperReport { pointer: pointer(), lagging: vec![ID], changing: true }],
        down: vec![(peer(), "d".into())],
        release: "r".into(),
        clock_error_ms: -3,
        set_aside: vec![held],
        failing: vec![FailingJob {
            job: "j".into(),
            shard: Some(Prefix::RING),
            failing_for_ms: 4,
            last_cause: "c".into(),
        }],
    };
    vec![
        (Heartbeat(Some(state.clone())).into(), Response::Heartbeat(state.clone())),
        (Admit(state).into(), Response::Admit(Admission::Unreachable("u".into()))),
        (GetLeaves.into(), Response::GetLeaves(List(vec![peer()]))),
        (GetRows.into(), Response::GetRows(List(vec![peer()]))),
        (
            route.into(),
            Response::Route(Routed {
                path: vec![peer()],
                around: Vec::new(),
                found: Some(pointer()),
            }),
        ),
        (
            Census { until: ID, recovery: Some(1), scrub: Some(2) }.into(),
            Response::Census(List(vec![report])),
        ),
    ]
}

fn replication_calls() -> Vec<Exchange> {
    let proposal = Proposal {
        term: TERM,
        purges: 4,
        is_needed: true,
        is_for_takeover: false,
        records: vec![(key(), record())],
    };
    let refusals = [
        Refusal::Promised(EPOCH),
        Refusal::Mark(1),
        Refusal::NotKeeper(Some(pointer())),
        Refusal::Busy,
        Refusal::NoRoom,
        Refusal::Damaged("d".into()),
        Refusal::Locked,
        Refusal::Unpinned,
    ];
    let stamps = vec![(key(), record().stamp())];
    let records = vec![(key(), Some(record()))];
    let write = Write {
        expiry: Some(Expiry::AtMs(9)),
        ..Write::new(key(), Content::Tombstone).only_if(Condition::Version(VERSION))
    };
    let outcomes = vec![
        WriteOutcome::Chosen(VERSION),
        WriteOutcome::ConditionFailed(None),
        WriteOutcome::NotStamped,
        WriteOutcome::Unknown,
    ];
    vec![
        (FindPointer(ID).into(), Response::FindPointer(Some(pointer()))),
        (Announce(pointer()).into(), Response::Announce(())),
        (Nudge(SHARD).into(), Response::Refused(Refusal::Failed(Error::invalid("e")))),
        (
            PreVote(SHARD).into(),
            Response::PreVote(Standing { promised_round: 1, role: Role::Follows(ID) }),
        ),
        (Promise(TERM).into(), Response::Promise(u128::MAX)),
        (
            Propose(List(vec![proposal.into()])).into(),
            Response::Propose(List(refusals.map(Some).into())),
        ),
        (Confirm(List(vec![TERM])).into(), Response::Confirm(List(vec![None]))),
        (GetDigest(TERM).into(), Response::GetDigest(1)),
        (GetBuckets(CopyId::Replica(TERM)).into(), Response::GetBuckets(List(vec![1]))),
        (
            ListStamps {
                copy: CopyId::TransferBase(1, Prefix::RING),
                buckets: vec![2],
                after: Some(key()),
            }
            .into(),
            Response::ListStamps(StampPage { stamps: stamps.clone(), is_last: true }),
        ),
        (
            GetStamps { term: TERM, keys: vec![key()] }.into(),
            Response::GetStamps(List(stamps.clone())),
        ),
        (
            GetRecords { term: TERM, keys: vec![key()] }.into(),
            Response::GetRecords(List(records.clone())),
        ),
        (Purge { term: TERM, number: 4, tombstones: stamps }.into(), Response::Purge(())),
        (
            OpenTransfer {
                transfer: 1,
                shards: vec![shard()],
                bytes: 2,
                purpose: Purpose::CatchUp,
            }
            .into(),
            Response::OpenTransfer(List(ring())),
        ),
        (Stage { transfer: 1, records }.into(), Response::Stage(())),
        (Install { transfer: 1, digests: vec![(Prefix::RING, 2)] }.into(), Response::Install(())),
        (AbandonTransfer(1).into(), Response::AbandonTransfer(())),
        (Retire(SHARD).into(), Response::Retire(())),
        (Rebuild(List(vec![shard()])).into(), Response::Rebuild(())),
        (
            WriteBatch { writes: vec![write], timeout_ms: 1 }.into(),
            Response::WriteBatch(List(outcomes)),
        ),
        (
            Read { key: key(), have: Some(VERSION) }.into(),
            Response::Read(Current::Value(record().into_live())),
        ),
        (
            ReadInTurn { key: key(), ticket: 7, timeout_ms: 2 }.into(),
            Response::ReadInTurn(record().into_live()),
        ),
        (EndTurn(7).into(), Response::EndTurn(())),
        (
            FindAbsence(key()).into(),
            Response::FindAbsence(Some(kruh_proto::client::Absence {
                since: Version::ZERO,
                until: VERSION,
            })),
        ),
        (ReadStale(key()).into(), Response::ReadStale(record().into_live())),
    ]
}

fn index_and_watch_calls() -> Vec<Exchange> {
    let index = Index { id: 5, table: table(), column: "n".into() };
    let entry = Entry::new(&Scalar::Integer(1), &user_key());
    let entries = vec![(entry.clone(), VERSION)];
    let leaf = Leaf { generation: 1, entries: entries.clone() };
    let inner = Inner { cuts: vec![" ".into()], generations: vec![1, 2] };
    let split = Split { entries: entries.clone(), inner: inner.clone() };
    let steps = [
        Step::Read,
        Step::Edit(Edit::Remove, entries),
        Step::Create(leaf.clone()),
        Step::Seal(2),
        Step::Clear(3),
        Step::Freeze(Span::all()),
        Step::Merge(1, split.clone()),
        Step::Cut(inner.cuts.clone()),
    ];
    let stepped = [
        Stepped::Done(Some(split)),
        Stepped::Sparse,
        Stepped::Found(Some(TrieNode::Leaf(leaf.clone()))),
        Stepped::Found(Some(TrieNode::Inner(inner))),
        Stepped::Found(Some(TrieNode::Frozen(leaf, Span::all()))),
        Stepped::Dropped,
    ];
    let catalog = Catalog {
        revision: 6,
        indexes: vec![index.clone()],
        building: vec![5],
        spread: 4,
        dropping: vec![index.clone()],
    };
    let poll = Poll { watch: 1, topic: Topic::new(table(), b"k").unwrap(), cursors: Vec::new() };
    vec![
        (
            TrieSteps { index: 5, steps: steps.map(|step| (Span::all(), step)).into() }.into(),
            Response::TrieSteps(List(stepped.map(Some).into())),
        ),
        (
            Register { within: ring(), catalog }.into(),
            Response::Register(Registered { covered: ring(), unbuilt: vec![(5, 0.5)] }),
        ),
        (ReportStale { index, entries: vec![entry] }.into(), Response::ReportStale(())),
        (
            FetchUpdates { subscriber: peer(), poll, bytes: 2 }.into(),
            Response::FetchUpdates(List(Vec::new())),
        ),
        (Notify { shard: Prefix::RING, watches: vec![1] }.into(), Response::Notify(())),
    ]
}

fn engine_calls() -> Vec<Exchange> {
    let owner = Owner { attempt: 1, coordinator: peer(), memory_bytes: 2 };
    let columns = Columns(vec!["c".into()]);
    let statement = PlanSpec::Stage(Box::new(StageSpec {
        sql: "S".into(),
        bindings: Bindings {
            parameters: vec![Scalar::Null],
            now_ms: 3,
            columns: vec![(
                table(),
                TableColumns { own: Columns(vec!["c".into()]), nested: Columns::default() },
            )],
            strategy: Strategy::Central,
        },
        stage: 1,
        arguments: vec![
            Argument::Value(Scalar::Null),
            Argument::Values(vec![Scalar::Null]),
            Argument::TooMany,
        ],
        order: vec![0],
    }));
    let probe = PlanSpec::Probe { table: table(), names: columns };
    let query = Box::new(RecordQuery {
        by: Some(By::Expression("e".into())),
        limit: Some(3),
        ..RecordQuery::all(table())
    });
    let start = Position { key: "k".into(), matches: vec![(3, true)] };
    let rows = vec![KeyedRow { key: "k".into(), row: "r".into() }];
    let examined = Examined { rows: 1, columns: vec!["c".into()], sampled: vec!["s".into()] };
    let batch = Box::new(Batch {
        covered: ring(),
        rows: rows.clone(),
        next: Some(start.clone()),
        run: Some(1),
        examined: examined.clone(),
        rows_kept: 2,
        rows_joined: vec![3],
    });
    let task = |plan, input, output| {
        RunTask(Box::new(Task {
            attempt: 1,
            plan,
            input,
            end_step: 2,
            output,
            start: start.clone(),
            quota: QUOTA,
        }))
        .into()
    };
    let scan = Input::Table {
        pin: Some(PIN),
        table: "t".parse().unwrap(),
        step: 1,
        within: ring(),
        reverse: true,
        last_key: Some("z".into()),
    };
    let window = Window { after: Some("a".into()), before: Some("b".into()), rows: Some(1) };
    let run = RankedRun {
        holder: peer(),
        run: Some(1),
        covered: ring(),
        scores: vec![(Scalar::Real(0.5), 2)],
        is_unfinished: false,
    };
    let fetched = Fetched {
        found: Some((VERSION, Scalar::Null)),
        value: Some("v".into()),
        expires_ms: Some(8),
    };
    vec![
        (
            task(statement, scan.clone(), Output::Sorted(window)),
            Response::RunTask(TaskOutcome::Ran(batch.clone())),
        ),
        (
            task(
                probe.clone(),
                Input::Held(Relation::Joined(1)),
                Output::Rehash { nodes: vec![peer()], is_filtered: true },
            ),
            Response::RunTask(TaskOutcome::Lacks(Relation::Table(1))),
        ),
        (
            task(
                PlanSpec::Records(query.clone()),
                scan,
                Output::Run { owner: owner.clone(), rows: None },
            ),
            Response::Refused(Refusal::Busy),
        ),
        (ReadRun { attempt: 1, run: 2, quota: QUOTA }.into(), Response::ReadRun(batch)),
        (
            RankArc { cut: Some(1), until: ID, owner: owner.clone(), query, timeout_ms: 1 }.into(),
            Response::RankArc(Ranking { runs: vec![run], examined: examined.clone() }.into()),
        ),
        (
            FetchRows {
                pin: None,
                table: table(),
                plan: probe,
                step: 0,
                keys: vec![user_key()],
                bytes: 1,
            }
            .into(),
            Response::FetchRows(FetchedRows { rows: vec![Some(fetched)], examined }),
        ),
        (
            HoldRows { owner, relation: Relation::Table(1), rows: rows.clone() }.into(),
            Response::HoldRows(()),
        ),
        (
            ListKeys { table: "t".parse().unwrap(), from: 7, count: 3 }.into(),
            Response::ListKeys(kruh_proto::client::KeyPage {
                keys: vec!["k".into()],
                next: Some(8),
            }),
        ),
        (
            FilterKeys { attempt: 1, step: 2, max_bytes: 64 }.into(),
            Response::FilterKeys("bits".into()),
        ),
        (Append { attempt: 1, relation: Relation::Joined(1), rows }.into(), Response::Append(())),
        (Release(1).into(), Response::Release(())),
        (IsRunning(1).into(), Response::IsRunning(true)),
        (
            CountTables { pin: None, within: ring(), after: Some(table()) }.into(),
            Response::CountTables(TableSizes { covered: ring(), sizes: vec![(table(), 1, 2)] }),
        ),
        (MarkTable(table()).into(), Response::MarkTable(())),
        (
            FindTableMark { within: ring(), table: table() }.into(),
            Response::FindTableMark(TableMarkFound { covered: ring(), is_marked: true }),
        ),
        (
            UnmarkTable { within: ring(), table: table() }.into(),
            Response::UnmarkTable(List(ring())),
        ),
        (
            RunSearch { select: Default::default(), timeout_ms: 2, asker: peer(), ticket: 7 }
                .into(),
            Response::RunSearch(Default::default()),
        ),
        (IsAwaited(7).into(), Response::IsAwaited(true)),
    ]
}

fn transaction_calls() -> Vec<Exchange> {
    let txn = TxnId { home: 1, stamp: VERSION };
    let step = kruh_proto::txn::Step {
        table: table(),
        key: user_key(),
        condition: None,
        action: Action::Get,
    };
    let steps =
        vec![KeyStep { number: 1, condition: Some(Condition::Absent), action: Action::Delete }];
    let programs = vec![Program { key: key(), steps }];
    let lock = LockKeys { txn, programs, waits: true, read_bytes: 2, timeout_ms: 3 };
    let failure = Some(Error::invalid("m").in_step(1));
    let results = vec![ProgramResult { was_present: true, outcomes: vec![Outcome::Done], failure }];
    let prefixes = vec![(user_key(), 2)];
    let mut calls = vec![
        (
            Transact { transaction: Transaction::of_one(step, None), timeout_ms: 2 }.into(),
            Response::Transact(List(vec![Outcome::Found(None)])),
        ),
        (
            LockTable {
                txn,
                table: table(),
                within: ring(),
                waits: false,
                prefixes,
                timeout_ms: 3,
            }
            .into(),
            Response::LockTable(Some(LockedTable { covered: ring(), counts: vec![1] })),
        ),
        (
            Resolve { txn, is_committed: true, within: ring() }.into(),
            Response::Resolve(List(ring())),
        ),
    ];
    for locked in [
        Locked::All { results, read_bytes: 1 },
        Locked::Conflict,
        Locked::ReadsTooMuch,
        Locked::InDoubt,
    ] {
        calls.push((lock.clone().into(), Response::LockKeys(locked)));
    }
    for verdict in [Verdict::Undecided, Verdict::Committed, Verdict::Aborted] {
        calls.push((AskVerdict(txn).into(), Response::AskVerdict(verdict)));
    }
    calls
}

fn snapshot_calls() -> Vec<Exchange> {
    let txns = vec![TxnId { home: 1, stamp: VERSION }];
    let shards = vec![(Prefix::RING, Some(3))];
    vec![
        (
            PinShards { pin: PIN, coordinator: peer(), within: ring(), hold_ms: 3 }.into(),
            Response::PinShards(PinnedShards {
                shards,
                writers: txns.clone(),
                commits: Vec::new(),
            }),
        ),
        (
            EndHold { pin: PIN, committed: txns, differing: vec![Prefix::RING] }.into(),
            Response::EndHold(HoldEnded {
                is_valid: true,
                rest_ms: 7,
                recent: vec![(key(), Some(record()))],
            }),
        ),
        (DropCut(1).into(), Response::DropCut(())),
        (AskCuts(List(vec![1])).into(), Response::AskCuts(List(vec![1]))),
        (ConfirmKept(List(ring())).into(), Response::ConfirmKept(List(ring()))),
        (
            ReadKeys { pin: Some(PIN), keys: vec![(key(), true)], bytes: 3 }.into(),
            Response::ReadKeys(List(vec![None, Some(record().into_live())])),
        ),
    ]
}

fn calls() -> Vec<Exchange> {
    [
        overlay_calls(),
        replication_calls(),
        index_and_watch_calls(),
        engine_calls(),
        transaction_calls(),
        snapshot_calls(),
    ]
    .concat()
}

#[test]
fn calls_keep_their_bytes() {
    let mut lines = String::new();
    for exchange in calls() {
        assert_eq!(codec::decode::<Exchange>(&codec::encode(&exchange)).unwrap(), exchange);
        lines += &format!("{:x} {:x}\n", codec::encode(&exchange.0), codec::encode(&exchange.1));
    }
    assert!(lines == PINNED, "the bytes are now:\n{lines}");
}

#[test]
fn a_list_past_the_limit_is_refused() {
    let list = |length| codec::encode(&Response::Confirm(List(vec![None; length])));
    assert!(codec::decode::<Response>(&list(limits::LIST_ELEMENTS)).is_ok());
    assert!(codec::decode::<Response>(&list(limits::LIST_ELEMENTS + 1)).is_err());
}

proptest! {
    #![proptest_config(Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// Whatever decodes is a valid message, so it survives another round trip.
    #[test]
    fn a_damaged_call_decodes_or_is_refused(
        exchange in prop::sample::select(calls()),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = codec::encode(&exchange).to_vec();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(decoded) = codec::decode::<Exchange>(&bytes) {
            let again = codec::encode(&decoded);
            prop_assert_eq!(codec::encode(&codec::decode::<Exchange>(&again).unwrap()), again);
        }
    }
}
