//! What the systems of a family are asked.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::{FutureExt, future::LocalBoxFuture};

use super::{World, world::Billed};
use crate::{
    net::{Address, Item, Message, Purpose, Sent},
    report::Measures,
    system::System,
};

/// A question is drawn again this often before the data is taken to have no answers.
const TRIES_A_QUESTION: usize = 100;

pub struct Question<Q> {
    pub asker: Address,
    pub query: Q,
    /// Never empty.
    pub truth: BTreeSet<Item>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    /// The truth is one item.
    One,
    /// A right answer is the whole truth and nothing else.
    All,
    /// Any item of the truth will do. Such queries leave marks at the nodes, and so take turns.
    Any,
}

pub trait Workload<S: System> {
    type Query;
    const WANTED: Wanted;

    /// Stores the data, or lets the nodes learn.
    async fn prepare(&mut self, world: &World<S>) -> Result<()>;

    /// `None` if what is left of the data has no answer to it.
    fn draw(&mut self, world: &World<S>) -> Option<Question<Self::Query>>;

    async fn ask(system: &S, message: Message<S::Node>, query: &Self::Query) -> Sent;

    fn describe(system: &S, query: &Self::Query) -> String;

    /// Adds what only this family measures.
    fn measure(&self, _: &World<S>, _: &mut Measures) {}
}

/// Fewer than `count` only if hardly any question has an answer.
pub fn draw<Q>(count: usize, mut one: impl FnMut() -> Option<Q>) -> impl Iterator<Item = Q> {
    (0..count * TRIES_A_QUESTION).filter_map(move |_| one()).take(count)
}

/// A query that is ready to be sent.
pub(super) struct Ready<'a> {
    pub description: String,
    pub send: Box<dyn FnOnce(Purpose) -> Billed<'a> + 'a>,
}

/// A workload without its system's types.
pub(super) trait Questions<'a> {
    fn prepare(&mut self) -> LocalBoxFuture<'_, Result<()>>;
    fn draw(&mut self) -> Option<Question<Ready<'a>>>;
    fn measure(&self, measures: &mut Measures);
}

impl<'a, S: System, W: Workload<S, Query: 'a> + 'a> Questions<'a> for (&'a World<S>, W) {
    fn prepare(&mut self) -> LocalBoxFuture<'_, Result<()>> {
        self.1.prepare(self.0).boxed_local()
    }

    fn draw(&mut self) -> Option<Question<Ready<'a>>> {
        let (world, Question { asker, query, truth }) = (self.0, self.1.draw(self.0)?);
        let description = W::describe(&world.system, &query);
        let ask = async move |message| W::ask(&world.system, message, &query).await;
        let send = Box::new(move |purpose| world.billed(asker, purpose, ask));
        Some(Question { asker, query: Ready { description, send }, truth })
    }

    fn measure(&self, measures: &mut Measures) {
        self.1.measure(self.0, measures);
    }
}
