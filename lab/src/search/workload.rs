//! Who shares what, and who asks for what. Each peer has one topic, from which most of its files
//! and queries come. Within a topic, titles are popular by Zipf's law.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use clap::value_parser;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_distr::Zipf;

use super::{Peer, Query, Search, Searching, peer};
use crate::{
    args::{count_in, number_in},
    harness::{self, Question, Scenario, Wanted, Workload, World},
    net::{Address, Item, Message, Sent, clock::Prng},
};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Workload")]
#[group(id = "workload")]
pub struct Options {
    /// How many groups of interest there are
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u32).range(1..=100_000))]
    pub topics: u32,

    /// How many different files a topic has
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub titles: u32,

    /// The most files that a peer shares
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count_in(1, 100))]
    pub files: usize,

    /// How much files and queries favour some titles, as the exponent of Zipf's law
    #[arg(long, value_name = "EXPONENT", default_value_t = 1.0, value_parser = number_in(0.0, 4.0))]
    pub zipf: f64,

    /// The share of a peer's files and queries that keep to its own topic
    #[arg(long, value_name = "SHARE", default_value_t = 0.9, value_parser = number_in(0.0, 1.0))]
    pub locality: f64,

    /// How many peers ask the queries
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = count_in(1, 100_000))]
    pub askers: usize,

    /// Queries that come first and are not measured, for the strategies that learn
    #[arg(long, value_name = "N", default_value_t = 4000, value_parser = count_in(0, 1_000_000))]
    pub training: usize,
}

pub struct Interests {
    options: Options,
    popularity: Zipf<f64>,
    holders: BTreeMap<Item, Vec<Address>>,
    askers: Vec<Address>,
    asked: u64,
}

impl Interests {
    /// Returns the workload, and each peer's files.
    pub fn new(options: &Options, scenario: &Scenario) -> Result<(Self, Vec<Vec<Item>>)> {
        let popularity = Zipf::new(options.titles.into(), options.zipf)?;
        let mut interests = Self {
            options: options.clone(),
            popularity,
            holders: BTreeMap::new(),
            askers: Vec::new(),
            asked: 0,
        };
        let mut rng = Prng::seed_from_u64(scenario.seed.rotate_left(32) ^ 2);
        let mut files = Vec::new();
        for address in 0..scenario.arrivals() {
            let own: BTreeSet<_> =
                (0..options.files).map(|_| interests.pick(address, &mut rng)).collect();
            for &file in &own {
                interests.holders.entry(file).or_default().push(address);
            }
            files.push(Vec::from_iter(own));
        }
        Ok((interests, files))
    }

    fn pick(&self, address: Address, rng: &mut Prng) -> Item {
        let Options { topics, locality, .. } = self.options;
        let topic = if rng.random_bool(locality) {
            address as u32 % topics
        } else {
            rng.random_range(0..topics)
        };
        peer::file(topic, rng.sample(self.popularity) as u32)
    }
}

impl<S: Search> Workload<Searching<S>> for Interests {
    type Query = Query;
    const WANTED: Wanted = Wanted::Any;

    async fn prepare(&mut self, world: &World<Searching<S>>) -> Result<()> {
        // Training queries are drawn for every strategy, so that all get the same queries
        // afterwards.
        let questions = Vec::from_iter(harness::draw(self.options.training, || self.draw(world)));
        if !S::LEARNS {
            return Ok(());
        }
        for (turn, question) in questions.iter().enumerate() {
            world.advance("training", turn, questions.len());
            let _ = world.system.strategy.search(world.start(question.asker), question.query).await;
        }
        Ok(())
    }

    fn draw(&mut self, world: &World<Searching<S>>) -> Option<Question<Query>> {
        let turn = world.random(|rng| rng.random_range(0..self.options.askers));
        if self.askers.is_empty() {
            let members = world.members();
            self.askers =
                world.random(|rng| members.sample(rng, self.options.askers).copied().collect());
        }
        let turn = turn % self.askers.len();
        if !world.is_member(self.askers[turn]) {
            self.askers[turn] = world.anyone();
        }
        let asker = self.askers[turn];
        let file = world.random(|rng| self.pick(asker, rng));
        let holders = self.holders.get(&file)?;
        if holders.binary_search(&asker).is_ok() {
            return None;
        }
        let truth: BTreeSet<_> = holders
            .iter()
            .filter(|&&holder| world.is_member(holder))
            .map(|&holder| holder as Item)
            .collect();
        self.asked += 1;
        let query = Query { number: self.asked, file };
        (!truth.is_empty()).then_some(Question { asker, query, truth })
    }

    async fn ask(system: &Searching<S>, message: Message<Peer<S::Memory>>, query: &Query) -> Sent {
        system.strategy.search(message, *query).await
    }

    fn describe(_: &Searching<S>, query: &Query) -> String {
        format!("title {} of topic {}", query.file as u32, peer::topic(query.file))
    }
}
