//! What the systems of a family are asked.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::{FutureExt, future::LocalBoxFuture};

use super::{World, world::Logged};
use crate::{
    net::{Address, Item, Message, Purpose, Sent},
    report::Measures,
    system::System,
};

/// A question is drawn again this often before the data is taken to have no answers.
const MAX_DRAWS_PER_QUESTION: usize = 100;

pub struct Question<Q> {
    pub asker: Address,
    pub query: Q,
    /// The items that answer the query. There is at least one.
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

    /// Draws a random question. `None` if what is left of the data has no answer to it.
    fn draw(&mut self, world: &World<S>) -> Option<Question<Self::Query>>;

    async fn ask(system: &S, message: Message<S::Node>, query: &Self::Query) -> Sent;

    fn describe(system: &S, query: &Self::Query) -> String;

    /// Adds what only this family measures.
    fn measure(&self, _: &World<S>, _: &mut Measures) {}
}

/// Draws `count` questions, each only when it is needed, or fewer if hardly any has an answer.
pub fn draw<Q>(count: usize, mut draw_one: impl FnMut() -> Option<Q>) -> impl Iterator<Item = Q> {
    (0..count * MAX_DRAWS_PER_QUESTION).filter_map(move |_| draw_one()).take(count)
}

/// A query that is ready to be sent.
pub(super) struct PreparedQuery<'a> {
    pub description: String,
    pub send: Box<dyn FnOnce(Purpose) -> Logged<'a> + 'a>,
}

/// A workload without its system's types.
pub(super) trait DynWorkload<'a> {
    fn prepare(&mut self) -> LocalBoxFuture<'_, Result<()>>;
    fn draw(&mut self) -> Option<Question<PreparedQuery<'a>>>;
    fn measure(&self, measures: &mut Measures);
}

pub(super) struct BoundWorkload<'a, S: System, W> {
    pub world: &'a World<S>,
    pub workload: W,
}

impl<'a, S: System, W: Workload<S, Query: 'a> + 'a> DynWorkload<'a> for BoundWorkload<'a, S, W> {
    fn prepare(&mut self) -> LocalBoxFuture<'_, Result<()>> {
        self.workload.prepare(self.world).boxed_local()
    }

    fn draw(&mut self) -> Option<Question<PreparedQuery<'a>>> {
        let world = self.world;
        let Question { asker, query, truth } = self.workload.draw(world)?;
        let description = W::describe(&world.system, &query);
        let ask = async move |message| W::ask(&world.system, message, &query).await;
        let send = Box::new(move |purpose| world.logged(asker, purpose, ask));
        Some(Question { asker, query: PreparedQuery { description, send }, truth })
    }

    fn measure(&self, measures: &mut Measures) {
        self.workload.measure(self.world, measures);
    }
}
