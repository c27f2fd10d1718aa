//! Sends the queries that are measured.

use std::cell::RefCell;

use futures::future::join_all;
use rand::RngExt;

use super::{
    Question, Scenario, Wanted, draw,
    scoreboard::Scoreboard,
    workload::{DynWorkload, PreparedQuery},
    world::DynWorld,
};
use crate::net::{
    Purpose,
    clock::{self, Millis},
};

/// Bounds the memory of queries that overlap, whose answers may be all the data.
const MAX_ITEMS_AT_ONCE: usize = 2_000_000;

pub(super) struct QueryDriver<'a, 'w> {
    pub scenario: &'a Scenario,
    pub nodes: &'a dyn DynWorld,
    pub workload: &'a mut dyn DynWorkload<'w>,
    pub scoreboard: Scoreboard,
}

impl QueryDriver<'_, '_> {
    /// Sends `count` queries, which start at random moments within `window` unless they take turns.
    pub async fn ask(&mut self, count: usize, window: Millis) {
        let Self { scenario, nodes, workload, scoreboard } = self;
        let take_turns = scoreboard.wanted == Wanted::Any;
        let max_delay = if take_turns { 0 } else { window };
        let mut traces_next = scenario.trace && scoreboard.count() == 0;
        let scoreboard = RefCell::new(scoreboard);
        let ask_one = async |question: Question<PreparedQuery>, delay, is_traced| {
            let Question { asker, query, truth } = question;
            clock::sleep(delay).await;
            let started = clock::now();
            let purpose = if is_traced { Purpose::TracedQuery } else { Purpose::Query };
            // The result is ignored, since a failure shows in the answers.
            let (_, log) = (query.send)(purpose).await;
            let mut scoreboard = scoreboard.borrow_mut();
            let is_right = scoreboard.judge(&truth, &log, started);
            if is_traced {
                scoreboard.trace(*nodes, asker, query.description, &log, started, is_right);
            }
            nodes.membership().advance("queries", scoreboard.count(), scenario.queries);
        };
        let mut batch = Vec::new();
        let mut items = 0;
        for question in draw(count, || workload.draw()) {
            items += question.truth.len();
            let delay = clock::random(|rng| rng.random_range(0..=max_delay));
            batch.push(ask_one(question, delay, traces_next));
            traces_next = false;
            if take_turns || items > MAX_ITEMS_AT_ONCE {
                join_all(batch.drain(..)).await;
                items = 0;
            }
        }
        join_all(batch).await;
    }
}
