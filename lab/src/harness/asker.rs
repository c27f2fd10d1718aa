//! Sends the queries that are measured.

use std::cell::RefCell;

use futures::future::join_all;
use rand::RngExt;

use super::{
    Question, Scenario, Wanted, draw,
    tally::Tally,
    workload::{Questions, Ready},
    world::Nodes,
};
use crate::net::{
    Purpose,
    clock::{self, Millis},
};

/// Bounds the memory of queries that overlap, whose answers may be all the data.
const MAX_ITEMS_AT_ONCE: usize = 2_000_000;

pub(super) struct Asker<'a, 'w> {
    pub scenario: &'a Scenario,
    pub nodes: &'a dyn Nodes,
    pub workload: &'a mut dyn Questions<'w>,
    pub tally: Tally,
}

impl Asker<'_, '_> {
    /// The queries start at random moments within `window`, unless they take turns.
    pub async fn ask(&mut self, count: usize, window: Millis) {
        let Self { scenario, nodes, workload, tally } = self;
        let (take_turns, is_first) = (tally.wanted == Wanted::Any, tally.count() == 0);
        let (mut is_traced, tally) = (scenario.trace && is_first, RefCell::new(tally));
        let ask_one =
            async |Question { asker, query, truth }: Question<Ready>, delay, is_traced| {
                clock::sleep(delay).await;
                let (started, purpose) =
                    (clock::now(), if is_traced { Purpose::TracedQuery } else { Purpose::Query });
                // A query that fails shows in its answers.
                let (_, bill) = (query.send)(purpose).await;
                let mut tally = tally.borrow_mut();
                let is_right = tally.judge(&truth, &bill, started);
                if is_traced {
                    tally.trace(*nodes, asker, query.description, (&bill, started), is_right);
                }
                nodes.crowd().advance("queries", tally.count(), scenario.queries);
            };
        let (mut batch, mut items) = (Vec::new(), 0);
        for question in draw(count, || workload.draw()) {
            items += question.truth.len();
            let delay =
                clock::random(|dice| dice.random_range(0..=if take_turns { 0 } else { window }));
            batch.push(ask_one(question, delay, std::mem::take(&mut is_traced)));
            if take_turns || items > MAX_ITEMS_AT_ONCE {
                join_all(batch.drain(..)).await;
                items = 0;
            }
        }
        join_all(batch).await;
    }
}
