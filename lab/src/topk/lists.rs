//! DHTop: each column has a Prefix Hash Tree, which serves as its sorted list, and rows are looked
//! up in the hash table. TA, BPA and TPUT differ in how far they read and what they look up.

use std::marker::PhantomData;

use futures::future::try_join_all;
use kruh_messages::index::IndexId;
use kruh_node::parts::{Item as Listed, Lists, Reader, Walk};
use kruh_proto::{Key, Scalar};
use kruh_sql::order::{Entry, Span};
use parking_lot::Mutex;

use super::{Options, Ranking, Row, TopK};
use crate::{
    net::{Failed, Message, Sent, every},
    parts::{
        dht::{Dht, OnRing, RingNode, position},
        index::{Indexed, Session, item_of},
    },
    report::Measures,
};

pub trait Algorithm {
    /// Has the reader look up every row that can be among the best. Returns the depth at which it
    /// stopped, if it reads the lists in step.
    async fn run(reader: &mut Reader<Columns>, weights: &[f64]) -> Sent<Option<usize>>;
}

pub fn weighted_sum(weights: &[f64]) -> impl Fn(&[f64]) -> f64 {
    move |values| values.iter().zip(weights).map(|(value, weight)| value * weight).sum()
}

pub struct DhTop<A> {
    dht: Dht<Indexed>,
    columns: usize,
    leaf_entries: usize,
    depths: Mutex<Vec<usize>>,
    algorithm: PhantomData<A>,
}

pub struct Columns<'a> {
    dht: &'a Dht<Indexed>,
    message: &'a Message<RingNode<Indexed>>,
    ranking: &'a Ranking,
    walks: Vec<Walk<'a>>,
    found: Vec<Row>,
}

impl Lists for Columns<'_> {
    type Error = Failed;

    fn count(&self) -> usize {
        self.walks.len()
    }

    async fn read(&mut self, wanted: &[usize]) -> Sent<Vec<Vec<Listed>>> {
        let mut pages = Vec::new();
        for (walk, &wanted) in self.walks.iter_mut().zip(wanted) {
            pages.push(walk.next(wanted));
        }
        let listed = |entry: Entry| Some(Listed { key: entry.key(), value: entry.number()?.0 });
        let pages = try_join_all(pages).await.map_err(|_| Failed)?;
        Ok(pages.into_iter().map(|page| page.into_iter().filter_map(listed).collect()).collect())
    }

    async fn look_up(&mut self, keys: &[Key]) -> Sent<Vec<Option<f64>>> {
        let round = self.message.next_round();
        let mut reads = Vec::new();
        for key in keys {
            reads.push(self.dht.read(&round, position(item_of(key)), |record| match record {
                Some(&Indexed::Row(row)) => Some(Row(row)),
                _ => None,
            }));
        }
        let rows = try_join_all(reads).await?;
        self.found.extend(rows.iter().flatten());
        Ok(rows.into_iter().map(|row| Some(self.ranking.score(row?).into())).collect())
    }
}

impl<A> OnRing for DhTop<A> {
    type Record = Indexed;

    fn dht(&self) -> &Dht<Indexed> {
        &self.dht
    }
}

impl<A: Algorithm> TopK for DhTop<A> {
    fn new(options: &Options) -> Self {
        Self {
            dht: options.ring.dht(),
            columns: options.columns,
            leaf_entries: options.ring.leaf_entries,
            depths: Mutex::default(),
            algorithm: PhantomData,
        }
    }

    async fn store(&self, message: Message<Self::Node>, rows: &[Row]) -> Sent {
        let session = Session::new(&self.dht, &message, self.leaf_entries);
        let index = |column| {
            session.insert(
                column as IndexId,
                rows.iter().map(move |row| (Scalar::Integer(row.value(column).into()), row.0)),
            )
        };
        every((0..self.columns).map(index)).await?;
        let put = |&Row(row)| {
            self.dht.update(&message, position(row), move |_| ((), Some(Indexed::Row(row))))
        };
        every(rows.iter().map(put)).await
    }

    async fn top(&self, message: Message<Self::Node>, ranking: &Ranking) -> Sent {
        let session = Session::new(&self.dht, &message, self.leaf_entries);
        let walks = (0..self.columns)
            .map(|column| session.walk(column as IndexId, Span::numbers(), true))
            .collect();
        let columns =
            Columns { dht: &self.dht, message: &message, ranking, walks, found: Vec::new() };
        let mut reader = Reader::new(columns, ranking.k);
        let weights = Vec::from_iter(ranking.weights.iter().map(|&weight| weight.into()));
        let depth = A::run(&mut reader, &weights).await?;
        self.depths.lock().extend(depth);
        ranking.answer(&message, reader.lists.found).await
    }

    fn measure(&self, measures: &mut Measures) {
        let depths = self.depths.lock();
        if !depths.is_empty() {
            measures.add("depth", depths.iter().sum::<usize>() as f64 / depths.len() as f64);
        }
    }
}
