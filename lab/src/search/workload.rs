//! Who shares what, and who asks for what. Each peer has one topic, from which most of its files and
//! queries come. Within a topic, titles are popular by Zipf's law.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use clap::value_parser;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_distr::Zipf;

use super::{Peer, Query, Search, Searching, peer};
use crate::{
    args::{count_in, number_in},
    harness::{self, Question, Scenario, Wanted, Workload, World},
    net::{Address, Item, Message, Sent, clock::Dice},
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
    /// Also gives each peer's files.
    pub fn new(options: &Options, scenario: &Scenario) -> Result<(Self, Vec<Vec<Item>>)> {
        let (holders, askers, asked) = Default::default();
        let popularity = Zipf::new(options.titles.into(), options.zipf)?;
        let mut interests = Self { options: options.clone(), popularity, holders, askers, asked };
        let (mut dice, mut files) =
            (Dice::seed_from_u64(scenario.seed.rotate_left(32) ^ 2), Vec::new());
        for address in 0..scenario.arrivals() {
            let own: BTreeSet<_> =
                (0..options.files).map(|_| interests.pick(address, &mut dice)).collect();
            own.iter().for_each(|&file| interests.holders.entry(file).or_default().push(address));
            files.push(Vec::from_iter(own));
        }
        Ok((interests, files))
    }

    fn pick(&self, address: Address, dice: &mut Dice) -> Item {
        let Options { topics, locality, .. } = self.options;
        let topic = if dice.random_bool(locality) {
            address as u32 % topics
        } else {
            dice.random_range(0..topics)
        };
        peer::file(topic, dice.sample(self.popularity) as u32)
    }
}

impl<S: Search> Workload<Searching<S>> for Interests {
    type Query = Query;
    const WANTED: Wanted = Wanted::Any;

    async fn prepare(&mut self, world: &World<Searching<S>>) -> Result<()> {
        // They are drawn for all, so that all get the same queries afterwards.
        let questions = Vec::from_iter(harness::draw(self.options.training, || self.draw(world)));
        for (turn, question) in questions.iter().enumerate().filter(|_| S::LEARNS) {
            world.advance("training", turn, questions.len());
            let _ = world.system.0.search(world.start(question.asker), question.query).await;
        }
        Ok(())
    }

    fn draw(&mut self, world: &World<Searching<S>>) -> Option<Question<Query>> {
        let turn = world.random(|dice| dice.random_range(0..self.options.askers));
        if self.askers.is_empty() {
            let members = world.members();
            self.askers =
                world.random(|dice| members.sample(dice, self.options.askers).copied().collect());
        }
        let turn = turn % self.askers.len();
        if !world.is_member(self.askers[turn]) {
            self.askers[turn] = world.anyone();
        }
        let (asker, file) =
            (self.askers[turn], world.random(|dice| self.pick(self.askers[turn], dice)));
        let holders =
            self.holders.get(&file).filter(|holders| holders.binary_search(&asker).is_err())?;
        let truth: BTreeSet<_> = holders
            .iter()
            .filter(|&&holder| world.is_member(holder))
            .map(|&holder| holder as Item)
            .collect();
        self.asked += 1;
        (!truth.is_empty()).then_some(Question {
            asker,
            query: Query { number: self.asked, file },
            truth,
        })
    }

    async fn ask(system: &Searching<S>, message: Message<Peer<S::Memory>>, query: &Query) -> Sent {
        system.0.search(message, *query).await
    }

    fn describe(_: &Searching<S>, query: &Query) -> String {
        format!("title {} of topic {}", query.file as u32, peer::topic(query.file))
    }
}
