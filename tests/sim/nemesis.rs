//! Faults at random. Each undoes itself, and several may strike at once.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use kruh_messages::Request;
use kruh_node::platform::Room;
use kruh_proto::client::Operation;
use tokio::{sync::oneshot, time::sleep};

use crate::{
    disk::Commits,
    network::Fate,
    script::Kind,
    world::{Exit, World},
};

/// New and moved nodes join through it, so it keeps its disk and its address.
const SPONSOR: usize = 0;
const MAX_HOSTS: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Crash,
    CrashTwo,
    CrashAll,
    /// Of the sender or receiver of a step in a takeover, purge, move, transaction or snapshot.
    CrashAtStep,
    Stop,
    Pause,
    Partition,
    OneWayPartition,
    /// Two nodes lose each other, and both still reach the rest.
    PartialPartition,
    BadLinks,
    SlowDisk,
    NearlyFullDisk,
    FullDisk,
    PowerCutAtSync,
    BadReads,
    ClockJump,
    Join,
    Leave,
    Wipe,
    NewAddress,
}

use Fault::*;

pub const FAULTS: [Fault; 20] = [
    Crash,
    CrashTwo,
    CrashAll,
    CrashAtStep,
    Stop,
    Pause,
    Partition,
    OneWayPartition,
    PartialPartition,
    BadLinks,
    SlowDisk,
    NearlyFullDisk,
    FullDisk,
    PowerCutAtSync,
    BadReads,
    ClockJump,
    Join,
    Leave,
    Wipe,
    NewAddress,
];

pub struct Nemesis<'a> {
    /// The faults that really struck: some need the right moment.
    pub struck: RefCell<BTreeSet<Fault>>,
    world: &'a World,
    /// Hosts that were wiped or told to leave.
    doomed: RefCell<BTreeSet<usize>>,
    wiped: RefCell<BTreeSet<usize>>,
    /// A wiped node may still be a member. A second loss could then cost a majority for good.
    is_fragile: Cell<bool>,
}

impl<'a> Nemesis<'a> {
    pub fn new(world: &'a World) -> Self {
        let (struck, doomed, wiped, is_fragile) = Default::default();
        Self { struck, world, doomed, wiped, is_fragile }
    }

    pub async fn strike(&self, fault: Fault) {
        let (world, hosts) = (self.world, self.hosts());
        let (victim, other) = (world.pick(&hosts), world.pick(&hosts));
        // Often short, and sometimes longer than it takes to be replaced.
        let longest = world.pick(&[300, 2000, 7000]);
        let outage = sleep(world.millis(20..longest));
        let disk = world.disk(victim);
        tracing::info!("{fault:?} strikes hosts {victim} and {other}");
        match fault {
            Crash => self.crash(&[victim], outage).await,
            CrashTwo => self.crash(&[victim, other], outage).await,
            CrashAll => self.crash(&hosts, outage).await,
            CrashAtStep => {
                let Some(victim) = self.ambush().await else { return };
                self.crash(&[victim], sleep(world.millis(20..longest))).await;
            }
            Stop => {
                world.stop(victim).await;
                self.crash(&[victim], outage).await;
            }
            Pause => {
                let Some(process) = world.process(victim) else { return };
                process.pause();
                outage.await;
                process.resume();
            }
            Partition => self.mend(world.partition(&[victim, other]), outage).await,
            OneWayPartition | PartialPartition => {
                let cuts = match (fault, world.random(0..2)) {
                    (PartialPartition, _) => vec![(victim, other), (other, victim)],
                    (_, 0) => hosts.iter().map(|&host| (victim, host)).collect(),
                    _ => hosts.iter().map(|&host| (host, victim)).collect(),
                };
                world.cut(&cuts);
                self.mend(cuts, outage).await;
            }
            BadLinks => {
                let rate = world.pick(&[10, 40, 120]);
                world.weather(|weather| weather.faults_per_mille += rate);
                outage.await;
                world.weather(|weather| weather.faults_per_mille -= rate);
            }
            SlowDisk => {
                *disk.faults.delay.lock() = world.millis(20..longest);
                disk.faults.is_cold.store(true, Relaxed);
                outage.await;
                disk.faults.is_cold.store(false, Relaxed);
                *disk.faults.delay.lock() = Duration::ZERO;
            }
            NearlyFullDisk => {
                *disk.faults.room.lock() = Some(world.pick(&[Room::Little, Room::None]));
                outage.await;
                *disk.faults.room.lock() = None;
            }
            FullDisk | PowerCutAtSync => {
                *disk.faults.commits.lock() =
                    if fault == FullDisk { Commits::Fail } else { Commits::FailAfterSync };
                outage.await;
                *disk.faults.commits.lock() = Commits::Succeed;
                self.revive(victim);
            }
            BadReads => {
                disk.faults.are_reads_failing.store(true, Relaxed);
                outage.await;
                disk.faults.are_reads_failing.store(false, Relaxed);
                self.revive(victim);
            }
            ClockJump => {
                let Some(process) = world.process(victim) else { return };
                process.jump_clock(Duration::from_secs(world.pick(&[1, 10, 3600])));
                process.set_time_wrong(world.pick(&[-3_600_000, -2000, 0, 2000, 3_600_000]));
            }
            Join if world.hosts().end < MAX_HOSTS => _ = world.add(Some(SPONSOR), None),
            Leave if self.can_spare(victim, 4) && !self.is_fragile.get() => {
                self.doomed.borrow_mut().insert(victim);
                let _ = world.ask(victim, Operation::Leave { force: true }).await;
            }
            Wipe if self.can_spare(victim, world.settings().replicas.into()) => {
                if !self.is_whole().await || self.is_fragile.replace(true) {
                    return;
                }
                self.wipe(victim, outage).await;
            }
            NewAddress if victim != SPONSOR => {
                world.crash(victim);
                world.readdress(victim);
                outage.await;
                self.revive(victim);
            }
            Join | Leave | Wipe | NewAddress => return,
        }
        self.struck.borrow_mut().insert(fault);
    }

    /// Starts each host that is down and has not gone for good.
    pub fn revive_all(&self) {
        self.hosts().into_iter().for_each(|host| self.revive(host));
    }

    fn hosts(&self) -> Vec<usize> {
        let is_gone =
            |host| self.wiped.borrow().contains(&host) || self.world.exit(host) == Some(Exit::Left);
        self.world.hosts().filter(|&host| !is_gone(host)).collect()
    }

    fn revive(&self, host: usize) {
        let exit = self.world.exit(host);
        assert!(
            !matches!(exit, Some(Exit::Clone | Exit::GivenUp | Exit::Refused)),
            "host {host}: {exit:?}"
        );
        if self.world.process(host).is_none() && self.hosts().contains(&host) {
            // Only a node that may never have got in needs to be told where.
            let is_new = self.world.disk(host).stored_records() == 0;
            self.world.start(host, (is_new && host != SPONSOR).then_some(SPONSOR), None);
        }
    }

    async fn crash(&self, victims: &[usize], outage: impl Future) {
        victims.iter().for_each(|&host| self.world.crash(host));
        outage.await;
        victims.iter().for_each(|&host| self.revive(host));
    }

    async fn mend(&self, cuts: Vec<(usize, usize)>, outage: impl Future) {
        outage.await;
        self.world.weather(|weather| {
            cuts.iter().for_each(|cut| *weather.cuts.get_mut(cut).unwrap() -= 1)
        });
    }

    /// Returns a host at either end of the next request of some kind, about when that arrives.
    async fn ambush(&self) -> Option<usize> {
        use Kind::*;
        let awaited = self.world.pick(&[
            Promise, Compare, Purge, Stage, Install, Install, Retire, Lock, Resolve, EndHold,
        ]);
        let (sighted, sighting) = oneshot::channel();
        let mut sighted = Some(sighted);
        let watch = move |from, to, request: &Request| {
            sighted
                .take_if(|_| Kind::of(request) == awaited)
                .map(|sighted| sighted.send([from, to]));
            Fate::Delivered
        };
        self.world.weather(|weather| weather.script = Some(Box::new(watch)));
        let ends = tokio::time::timeout(Duration::from_secs(3), sighting).await.ok()?.ok()?;
        sleep(self.world.millis(0..8)).await;
        Some(self.world.pick(&ends))
    }

    fn can_spare(&self, victim: usize, min_hosts: usize) -> bool {
        let staying = self.world.hosts().filter(|host| !self.doomed.borrow().contains(host));
        let staying: Vec<_> = staying.collect();
        victim != SPONSOR && staying.contains(&victim) && staying.len() >= min_hosts
    }

    /// Whether every shard has three complete copies, and no node is on its way out.
    async fn is_whole(&self) -> bool {
        let status = self.world.status(SPONSOR).await;
        status.is_some_and(|status| status.healthy && status.copies >= 3)
            && !self.hosts().iter().any(|host| self.doomed.borrow().contains(host))
    }

    async fn wipe(&self, victim: usize, outage: impl Future) {
        self.world.crash(victim);
        self.doomed.borrow_mut().insert(victim);
        self.wiped.borrow_mut().insert(victim);
        outage.await;
        self.world.add(Some(SPONSOR), Some(victim));
    }
}
