//! Which nodes are in the network, and how the harness makes them join, leave and crash.

use std::{
    cell::{Ref, RefCell},
    collections::BTreeSet,
};

use anyhow::{Context, Result, anyhow, bail};
use futures::future::{join_all, try_join_all};
use indicatif::ProgressBar;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};

use super::{Scenario, world::DynWorld};
use crate::{
    net::{
        Address, Item,
        clock::{self, Millis, Prng},
    },
    system::Newcomer,
};

/// The daemon refreshes its tables once in this time, and other systems run their maintenance once.
pub(super) const UPKEEP_PERIOD: Millis = 5000;
const MAX_MAINTENANCE_ROUNDS: usize = 64;
/// Where joins may overlap, the network grows by one part in this many at a time.
const WAVE_PARTS: usize = 4;

/// What the nodes bring with them. Either field may be empty.
#[derive(Default)]
pub struct Population {
    /// Each vertex's neighbours. A newcomer takes a leaver's vertex, so churn keeps the graph's
    /// shape.
    pub links: Vec<Vec<usize>>,
    /// Each node's files, by its address.
    pub files: Vec<Vec<Item>>,
}

/// Which node stands at which vertex of the graph.
#[derive(Default)]
struct Vertices {
    /// The last node at each vertex.
    occupants: Vec<Address>,
    /// The vertex of each node, by its address.
    taken: Vec<usize>,
    vacant: Vec<usize>,
}

impl Vertices {
    fn take(&mut self, address: Address) -> usize {
        let vertex = self.vacant.pop().unwrap_or(self.occupants.len());
        self.occupants.resize(self.occupants.len().max(vertex + 1), address);
        self.occupants[vertex] = address;
        self.taken.push(vertex);
        vertex
    }
}

pub struct Membership {
    population: Population,
    vertices: RefCell<Vertices>,
    /// The nodes that have joined and are not about to leave, in order.
    members: RefCell<Vec<Address>>,
    /// The items whose every holder has crashed.
    lost: RefCell<BTreeSet<Item>>,
    rng: RefCell<Prng>,
    progress: ProgressBar,
}

impl Membership {
    pub(super) fn new(population: Population, scenario: &Scenario) -> Self {
        Self {
            population,
            vertices: RefCell::default(),
            members: RefCell::default(),
            lost: RefCell::default(),
            rng: RefCell::new(Prng::seed_from_u64(!scenario.seed)),
            progress: scenario.progress.clone(),
        }
    }

    pub fn random<T>(&self, draw: impl FnOnce(&mut Prng) -> T) -> T {
        draw(&mut self.rng.borrow_mut())
    }

    pub fn members(&self) -> Ref<'_, Vec<Address>> {
        self.members.borrow()
    }

    pub fn anyone(&self) -> Address {
        self.random(|rng| *self.members().choose(rng).expect("the last node stays"))
    }

    pub fn is_member(&self, address: Address) -> bool {
        self.members().binary_search(&address).is_ok()
    }

    pub fn is_lost(&self, item: Item) -> bool {
        self.lost.borrow().contains(&item)
    }

    pub fn advance(&self, phase: &str, done: usize, total: usize) {
        // Small steps are many, and not worth a message each.
        if done.is_multiple_of(10) {
            self.progress.set_message(format!("{phase}: {done} of {total}"));
        }
    }

    /// Picks a node that is to go, and takes it out of the members so that it asks nothing more.
    pub(super) fn withdraw(&self) -> Address {
        let index = self.random(|rng| rng.random_range(0..self.members().len()));
        let leaver = self.members.borrow_mut().remove(index);
        let vertices = &mut *self.vertices.borrow_mut();
        vertices.vacant.push(vertices.taken[leaver]);
        leaver
    }

    /// Draws the next node and its place in the square. Its id and its place are the same in every
    /// system, however the joins overlap.
    fn newcomer(&self) -> (Newcomer, [f64; 2]) {
        let vertices = &mut *self.vertices.borrow_mut();
        let address = vertices.taken.len();
        let id: u64 = self.random(|rng| rng.random());
        let place: [f64; 2] = self.random(|rng| rng.random());
        let contact_draw: u32 = self.random(|rng| rng.random());
        let vertex = vertices.take(address);
        let linked_vertices = self.population.links.get(vertex).into_iter().flatten();
        let linked_nodes =
            linked_vertices.filter_map(|&vertex| vertices.occupants.get(vertex).copied());
        let newcomer = Newcomer {
            address,
            id,
            contact: self
                .members()
                .get(contact_draw as usize % self.members().len().max(1))
                .copied(),
            neighbours: linked_nodes.filter(|&other| self.is_member(other)).collect(),
            files: self.population.files.get(address).cloned().unwrap_or_default(),
        };
        (newcomer, place)
    }
}

impl dyn DynWorld + '_ {
    pub(super) async fn grow_to(&self, size: usize) -> Result<()> {
        let mut count = 0;
        while count < size {
            self.membership().progress.set_message(format!("joins: {count} of {size}"));
            let wave =
                if self.overlaps_joins() { (count / WAVE_PARTS).clamp(1, size - count) } else { 1 };
            try_join_all((0..wave).map(|_| self.admit())).await?;
            count += wave;
            // Maintenance runs as if the network doubled in each period of upkeep.
            if count.is_power_of_two() {
                self.maintain_all().await;
            }
        }
        self.settle().await
    }

    /// Lets one node join, and returns the number of messages that this took.
    pub(super) async fn admit(&self) -> Result<u64> {
        let (newcomer, place) = self.membership().newcomer();
        let (joined, log) = self.join(&newcomer, place).await;
        joined.map_err(|_| anyhow!("node {} could not join", newcomer.address))?;
        let mut members = self.membership().members.borrow_mut();
        let index = members.partition_point(|&member| member < newcomer.address);
        members.insert(index, newcomer.address);
        Ok(log.messages)
    }

    /// Lets `leaver` leave, and returns the number of messages that this took.
    pub(super) async fn dismiss(&self, leaver: Address) -> Result<u64> {
        let (left, log) = self.leave(leaver).await;
        self.stop(leaver);
        left.map_err(|_| anyhow!("node {leaver} could not leave"))?;
        Ok(log.messages)
    }

    /// Crashes `share` of the nodes, but never all. Returns the share of the data that is lost.
    pub(super) fn crash(&self, share: f64) -> f64 {
        let membership = self.membership();
        let count = membership.members().len();
        let held = || {
            BTreeSet::from_iter(membership.members().iter().flat_map(|&at| self.stats_of(at).held))
        };
        let before = held();
        let crashes = ((share * count as f64).round() as usize).min(count - 1);
        for _ in 0..crashes {
            self.stop(membership.withdraw());
        }
        membership.lost.replace(&before - &held());
        membership.lost.borrow().len() as f64 / before.len().max(1) as f64
    }

    /// Lets the nodes finish their work, and checks the structure.
    pub(super) async fn settle(&self) -> Result<()> {
        clock::sleep(self.settles_in()).await;
        for _ in 0..MAX_MAINTENANCE_ROUNDS {
            if !self.maintain_all().await {
                return self.check().context("the structure is broken");
            }
        }
        bail!("the nodes never stop changing their tables")
    }

    /// Runs every member's periodic work once, and returns whether anything changed.
    pub(super) async fn maintain_all(&self) -> bool {
        let members = self.membership().members().clone();
        join_all(members.into_iter().map(|at| self.maintain(at))).await.contains(&true)
    }

    /// Measures the messages that a node sends in a second while nothing happens.
    pub(super) async fn measure_upkeep(&self) -> f64 {
        let before = self.messages();
        let end = clock::now() + UPKEEP_PERIOD;
        self.maintain_all().await;
        clock::sleep_until(end).await;
        let node_seconds =
            (self.membership().members().len() as u64 * UPKEEP_PERIOD) as f64 / 1000.0;
        (self.messages() - before) as f64 / node_seconds
    }
}
