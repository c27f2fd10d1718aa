//! Who is in the network, and the verbs that make nodes come and go.

use std::{
    cell::{Ref, RefCell},
    collections::BTreeSet,
};

use anyhow::{Context, Result, anyhow, bail};
use futures::future::{join_all, try_join_all};
use indicatif::ProgressBar;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};

use super::{Scenario, world::Nodes};
use crate::{
    net::{
        Address, Item,
        clock::{self, Dice, Millis},
    },
    system::Newcomer,
};

/// The daemon refreshes its tables once in this time, and others are tended once.
pub(super) const UPKEEP_PERIOD: Millis = 5000;
const MAX_TENDING_ROUNDS: usize = 64;
/// Where joins may overlap, the network grows by one part in this many at a time.
const WAVE_PARTS: usize = 4;

/// What the nodes bring with them. Either may be empty.
#[derive(Default)]
pub struct Population {
    /// Each vertex's neighbours. A newcomer takes a leaver's vertex, so churn keeps the graph's shape.
    pub links: Vec<Vec<usize>>,
    /// By address.
    pub files: Vec<Vec<Item>>,
}

#[derive(Default)]
struct Vertices {
    /// The last node at each.
    occupants: Vec<Address>,
    /// That of each node.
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

pub struct Crowd {
    population: Population,
    vertices: RefCell<Vertices>,
    /// Those that have joined and are not about to leave, in order.
    members: RefCell<Vec<Address>>,
    /// What only nodes that have crashed held.
    lost: RefCell<BTreeSet<Item>>,
    dice: RefCell<Dice>,
    progress: ProgressBar,
}

impl Crowd {
    pub(super) fn new(population: Population, scenario: &Scenario) -> Self {
        let (vertices, members, lost) = Default::default();
        let (dice, progress) =
            (Dice::seed_from_u64(!scenario.seed).into(), scenario.progress.clone());
        Self { population, vertices, members, lost, dice, progress }
    }

    pub fn random<T>(&self, throw: impl FnOnce(&mut Dice) -> T) -> T {
        throw(&mut self.dice.borrow_mut())
    }

    pub fn members(&self) -> Ref<'_, Vec<Address>> {
        self.members.borrow()
    }

    pub fn anyone(&self) -> Address {
        self.random(|dice| *self.members().choose(dice).expect("the last node stays"))
    }

    pub fn is_member(&self, address: Address) -> bool {
        self.members().binary_search(&address).is_ok()
    }

    pub fn is_lost(&self, item: Item) -> bool {
        self.lost.borrow().contains(&item)
    }

    pub fn advance(&self, phase: &str, done: usize, of: usize) {
        // Small steps are many, and not worth a message each.
        if done.is_multiple_of(10) {
            self.progress.set_message(format!("{phase}: {done} of {of}"));
        }
    }

    /// Chooses a node that is to go, so that it asks nothing more.
    pub(super) fn withdraw(&self) -> Address {
        let place = self.random(|dice| dice.random_range(0..self.members().len()));
        let (leaver, vertices) =
            (self.members.borrow_mut().remove(place), &mut *self.vertices.borrow_mut());
        vertices.vacant.push(vertices.taken[leaver]);
        leaver
    }

    /// Its id and its place are the same in every system, however the joins overlap.
    fn newcomer(&self) -> (Newcomer, [f64; 2]) {
        let vertices = &mut *self.vertices.borrow_mut();
        let address = vertices.taken.len();
        let (id, place, luck): (_, _, u32) = self.random(|dice| dice.random());
        let links = self.population.links.get(vertices.take(address)).into_iter().flatten();
        let links = links.filter_map(|&vertex| vertices.occupants.get(vertex).copied());
        let newcomer = Newcomer {
            address,
            id,
            contact: self.members().get(luck as usize % self.members().len().max(1)).copied(),
            neighbours: links.filter(|&other| self.is_member(other)).collect(),
            files: self.population.files.get(address).cloned().unwrap_or_default(),
        };
        (newcomer, place)
    }
}

impl dyn Nodes + '_ {
    pub(super) async fn grow_to(&self, size: usize) -> Result<()> {
        let mut count = 0;
        while count < size {
            self.crowd().progress.set_message(format!("joins: {count} of {size}"));
            let wave =
                if self.overlaps_joins() { (count / WAVE_PARTS).clamp(1, size - count) } else { 1 };
            try_join_all((0..wave).map(|_| self.admit())).await?;
            count += wave;
            // As if the network doubled in each period of upkeep.
            if count.is_power_of_two() {
                self.tend_all().await;
            }
        }
        self.settle().await
    }

    /// Gives the number of messages that it took.
    pub(super) async fn admit(&self) -> Result<u64> {
        let (newcomer, place) = self.crowd().newcomer();
        let (joined, bill) = self.join(&newcomer, place).await;
        joined.map_err(|_| anyhow!("node {} could not join", newcomer.address))?;
        let mut members = self.crowd().members.borrow_mut();
        let place = members.partition_point(|&member| member < newcomer.address);
        members.insert(place, newcomer.address);
        Ok(bill.messages)
    }

    /// Gives the number of messages that it took.
    pub(super) async fn dismiss(&self, leaver: Address) -> Result<u64> {
        let (left, bill) = self.leave(leaver).await;
        self.stop(leaver);
        left.map(|()| bill.messages).map_err(|_| anyhow!("node {leaver} could not leave"))
    }

    /// At least one node is spared. Gives the share of the data that is lost.
    pub(super) fn crash(&self, share: f64) -> f64 {
        let (crowd, count) = (self.crowd(), self.crowd().members().len());
        let held =
            || BTreeSet::from_iter(crowd.members().iter().flat_map(|&at| self.look_at(at).held));
        let before = held();
        (0..((share * count as f64).round() as usize).min(count - 1))
            .for_each(|_| self.stop(crowd.withdraw()));
        crowd.lost.replace(&before - &held());
        crowd.lost.borrow().len() as f64 / before.len().max(1) as f64
    }

    /// Lets the nodes finish their work, and checks the structure.
    pub(super) async fn settle(&self) -> Result<()> {
        clock::sleep(self.settles_in()).await;
        for _ in 0..MAX_TENDING_ROUNDS {
            if !self.tend_all().await {
                return self.check().context("the structure is broken");
            }
        }
        bail!("the nodes never stop changing their tables")
    }

    pub(super) async fn tend_all(&self) -> bool {
        let members = self.crowd().members().clone();
        join_all(members.into_iter().map(|at| self.tend(at))).await.contains(&true)
    }

    /// Messages a node and second, while nothing happens.
    pub(super) async fn measure_upkeep(&self) -> f64 {
        let (before, end) = (self.messages(), clock::now() + UPKEEP_PERIOD);
        self.tend_all().await;
        clock::sleep_until(end).await;
        let node_seconds = (self.crowd().members().len() as u64 * UPKEEP_PERIOD) as f64 / 1000.0;
        (self.messages() - before) as f64 / node_seconds
    }
}
