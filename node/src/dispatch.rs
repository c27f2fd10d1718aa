//! Hands each call from a peer to the room that answers it.

use std::time::Duration;

use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{
    List, Refusal, Request, Response,
    cut::{AskCuts, ConfirmKept, DropCut},
    engine::{IsRunning, MarkTable, Release, RunTask},
    index::{Register, ReportStale, TrieSteps},
    overlay::{Admit, Heartbeat},
    replication::{
        AbandonTransfer, Announce, Confirm, FindAbsence, FindPointer, GetBuckets, GetDigest,
        GetRecords, GetStamps, ListStamps, Nudge, PreVote, Promise, Propose, Read, ReadStale,
        Rebuild, Retire,
    },
    txn::{AskVerdict, EndTurn, IsAwaited},
};
use kruh_proto::{Error, Id};

use crate::{platform::Failure, replication::Replication, rooms::Rooms};

/// Matches a request, and wraps each arm's value in the response of the same name. So an arm that gives
/// the wrong reply does not compile. Each arm is boxed, or every call would carry the largest one's state.
macro_rules! dispatch {
    ($request:expr, $($call:ident($arguments:pat) => $reply:expr,)*) => {
        match $request {
            $(Request::$call($arguments) => async move { Ok(Response::$call($reply)) }.boxed(),)*
        }
    };
}

pub(crate) async fn answer(rooms: &Rooms, from: Id, request: Request) -> Response {
    let peers = &rooms.ring.peers;
    if is_for_client(&request) && from != peers.me.id {
        rooms.replication.pacing.count_requests(1);
    }
    // A node must not act as a member while its data directory may be rolled back.
    if !peers.may_vote() {
        if let Request::PreVote(_) = request {
            // An election would wait for the answer.
            return Response::Refused(
                Failure::unavailable("it has only just started").into_refusal(),
            );
        }
        if is_for_member(&request) {
            peers.changed.until(|| peers.may_vote()).boxed().await;
        }
    }
    match serve(rooms, from, request).await {
        Ok(response) => response,
        Err(Failure::Refused(refusal @ Refusal::Damaged(_))) => {
            Response::Refused(after_damage(rooms, refusal))
        }
        Err(failure) => Response::Refused(failure.into_refusal()),
    }
}

/// A damaged node steps down if another can take over, so the caller should try again. Otherwise it
/// is told the cause at once.
fn after_damage(rooms: &Rooms, refusal: Refusal) -> Refusal {
    rooms.health.update();
    let peers = &rooms.ring.peers;
    if peers.cluster.replicas > 1 && peers.has_fitter(&peers.close_peers()) {
        refusal
    } else {
        Refusal::Failed(Error::unavailable(refusal))
    }
}

fn serve(rooms: &Rooms, from: Id, request: Request) -> BoxFuture<'_, Result<Response, Failure>> {
    let Rooms {
        ring,
        replication,
        indexes,
        write_path,
        transactions,
        pins,
        records,
        cutter,
        publisher,
        api,
        ..
    } = rooms;
    let Replication { acceptor, directory, replicas, staging, recovery, .. } = replication;
    let worker = api.engine.worker();
    dispatch! { request,
        Heartbeat(Heartbeat(state)) => ring.detector.on_heartbeat(from, state)?,
        Admit(Admit(state)) => ring.joiner.on_admit(state).await,
        GetLeaves(_) => List(ring.peers.tables().leaves().cloned().collect()),
        GetRows(_) => List(ring.peers.tables().rows_for(from)),
        Route(route) => directory.route(route).await?,
        Census(census) => List(api.reporter.gather(census, Duration::MAX).await?),

        FindPointer(FindPointer(position)) => directory.find(position),
        Announce(Announce(pointer)) => replicas.hear_announcement(from, pointer),
        Nudge(Nudge(shard)) => replicas.nudge(shard),
        PreVote(PreVote(shard)) => replicas.standing(shard)?,
        Promise(Promise(term)) => acceptor.promise(term).await?,
        Propose(Propose(List(proposals))) => List(acceptor.accept(proposals).await?),
        Confirm(Confirm(List(terms))) => List(acceptor.confirm(terms).await),
        GetDigest(GetDigest(term)) => acceptor.digest(term).await?,
        GetBuckets(GetBuckets(copy)) => List(replication.listing(from, copy).await?.buckets()),
        ListStamps(ListStamps { copy, buckets, after }) =>
            replication.listing(from, copy).await?.page(&api.env, buckets, after).await?,
        GetStamps(GetStamps { term, keys }) => List(acceptor.stamps(term, keys).await?),
        GetRecords(GetRecords { term, keys }) => List(acceptor.records(term, keys).await?),
        Purge(purge) => acceptor.purge(purge).await?,
        OpenTransfer(open) => List(staging.open(from, open).await?),
        Stage(stage) => staging.stage(from, stage).await?,
        Install(install) => staging.install(from, install.transfer, &install.digests).await?,
        AbandonTransfer(AbandonTransfer(transfer)) => staging.forget(from, transfer),
        Retire(Retire(successor)) => recovery.retire(successor).await?,
        Rebuild(Rebuild(List(shards))) => recovery.rebuild(shards).await?,

        WriteBatch(batch) => List(write_path.write(batch).await?),
        Read(Read { key, have }) => replicas.read(&key, have).await?,
        ReadStale(ReadStale(key)) => replicas.read_stale(&key).await?,
        FindAbsence(FindAbsence(key)) => replicas.absence(key).await?,

        Transact(request) => List(transactions.coordinator.run(request).await?),
        LockKeys(request) => transactions.participant.lock_keys(request).await?,
        LockTable(request) => transactions.participant.lock_table(request).await?,
        Resolve(request) => List(transactions.participant.resolve(request).await),
        AskVerdict(AskVerdict(txn)) => transactions.home.verdict(txn).await?,

        PinShards(request) => pins.pin(request)?,
        EndHold(request) => pins.end_hold(request).await?,
        DropCut(DropCut(cut)) => pins.drop_cut(cut),
        AskCuts(AskCuts(List(cuts))) => List(cutter.open_among(cuts)),
        ConfirmKept(ConfirmKept(List(within))) => List(replicas.current_snapshot(replicas.keepers_within(&within)).await.1),
        ReadKeys(request) => List(records.read_keys(request).await?),

        TrieSteps(TrieSteps { index, steps }) => List(indexes.store.take_steps(index, steps).await?),
        Register(Register { within, catalog }) => indexes.builder.register(&within, &catalog).await?,
        ReportStale(ReportStale { index, entries }) =>
            indexes.collector.hear_of_stale(&index, entries)?,

        FetchUpdates(fetch) => List(publisher.updates(from, fetch).await?),
        Notify(notification) => api.polls.notify(notification),

        RunTask(RunTask(task)) => worker.run(*task).await?,
        ReadRun(read) => worker.read_run(read).await?.into(),
        RankArc(rank) => worker.rank_arc(rank).await.into(),
        FetchRows(fetch) => worker.fetch_rows(fetch).await?,
        HoldRows(hold) => worker.hold(hold).await?,
        Append(append) => worker.append(append).await?,
        FilterKeys(filter) => worker.filter_keys(filter).await?,
        Release(Release(attempt)) => worker.workspaces.release(attempt),
        IsRunning(IsRunning(attempt)) => worker.workspaces.is_coordinating(attempt),
        CountTables(count) => worker.count_tables(count).await?,
        ListKeys(list) => api.lister.list_shard(list).await?,
        MarkTable(MarkTable(table)) => worker.mark_table(&table).await?,
        FindTableMark(find) => worker.find_table_mark(find).await?,
        UnmarkTable(unmark) => List(worker.unmark_table(unmark).await),
        IsAwaited(IsAwaited(ticket)) => api.changer.awaited.has(ticket),
        RunSearch(search) => api.changer.search(search).await?,
        ReadInTurn(read) => api.turns.read_as_keeper(read).await?,
        EndTurn(EndTurn(ticket)) => api.turns.end_as_keeper(ticket),
    }
}

/// Whether the call is part of a client's request. Some moves give way to those.
fn is_for_client(request: &Request) -> bool {
    use Request::*;
    matches!(
        request,
        WriteBatch(_)
            | Transact(_)
            | LockKeys(_)
            | Read(_)
            | FindAbsence(_)
            | ReadInTurn(_)
            | ListKeys(_)
            | ReadKeys(_)
            | RunTask(_)
            | ReadRun(_)
            | FetchRows(_)
            | HoldRows(_)
            | Append(_)
            | FilterKeys(_)
            | CountTables(_)
            | RunSearch(_)
    )
}

/// Whether the answer counts as this node's vote, or rests on what its replicas hold.
fn is_for_member(request: &Request) -> bool {
    use Request::*;
    let is_paxos = matches!(request, Promise(_) | Propose(_) | Confirm(_) | GetRecords(_));
    let is_repair =
        matches!(request, GetDigest(_) | GetBuckets(_) | ListStamps(_) | GetStamps(_) | Purge(_));
    let is_reconfiguration = matches!(
        request,
        OpenTransfer(_) | Stage(_) | Install(_) | AbandonTransfer(_) | Retire(_) | Rebuild(_)
    );
    is_paxos || is_repair || is_reconfiguration
}
