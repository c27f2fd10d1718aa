//! Fully distributed top-k (FD): the query is broadcast down a tree, every node ranks its own rows,
//! and only the best k scores travel back up. The winners are then fetched from their holders. It
//! needs no index, and costs two messages a node.
//!
//! Akbarinia, Pacitti and Valduriez, "Reducing network traffic in unstructured P2P systems using
//! top-k queries", 2006.
//!
//! The broadcast along the fingers and the merging are the daemon's code. A holder ranks its rows a
//! second time, where a daemon keeps them in a run. A daemon also knows which shards have answered
//! and asks again for the others, whereas here a crashed node's rows are missed until its successor
//! notices.

use std::collections::BTreeSet;

use kruh_messages::{
    engine,
    engine::{Owner, RankArc, RankedRun},
};
use kruh_proto::Scalar;
use kruh_sql::plan::{By, Order, RecordQuery};

use super::{Options, Ranking, Row, TopK};
use crate::{
    net::{Address, Failed, Item, Message, Sent, all, clock::Millis, every},
    parts::dht::{Dht, OnRing, Record, RingNode, position},
};

const TIMEOUT: Millis = 10_000;

pub struct Fd {
    dht: Dht<Row>,
}

/// Packs a ranking into the daemon's query type, with the weights as the text of its expression.
fn to_query(ranking: &Ranking) -> RecordQuery {
    let weights: Vec<_> = ranking.weights.iter().map(u32::to_string).collect();
    RecordQuery {
        by: Some(By::Expression(weights.join(" "))),
        order: Order { values_descend: true, keys_descend: false },
        limit: Some(ranking.k as u64),
        is_top_k: true,
        ..RecordQuery::all("rows".parse().expect("it is a name"))
    }
}

fn to_ranking(query: &RecordQuery) -> Ranking {
    let weights = query.by.as_ref().map_or("", By::text);
    let weights = weights.split(' ').flat_map(str::parse).collect();
    Ranking { number: 0, weights, k: query.limit.unwrap_or(0) as usize }
}

impl Record for Row {
    fn items(&self) -> Vec<Item> {
        vec![self.0]
    }

    /// The run's number is its holder's address.
    fn rank(node: &RingNode<Self>, query: &RecordQuery) -> engine::Ranking {
        let ranking = to_ranking(query);
        let best = ranking.best(node.own_records().copied());
        let scores: Vec<_> =
            best.into_iter().map(|row| (Scalar::Integer(ranking.score(row).into()), 1)).collect();
        let run = RankedRun {
            holder: node.ring.me().clone(),
            run: Some(node.address() as u64),
            covered: Vec::new(),
            scores,
            is_unfinished: false,
        };
        engine::Ranking { runs: vec![run], ..Default::default() }
    }
}

impl OnRing for Fd {
    type Record = Row;

    fn dht(&self) -> &Dht<Row> {
        &self.dht
    }
}

impl TopK for Fd {
    fn new(options: &Options) -> Self {
        Self { dht: options.ring.dht() }
    }

    async fn store(&self, message: Message<Self::Node>, rows: &[Row]) -> Sent {
        let put = |&row: &Row| self.dht.update(&message, position(row.0), move |_| ((), Some(row)));
        every(rows.iter().map(put)).await
    }

    async fn top(&self, message: Message<Self::Node>, ranking: &Ranking) -> Sent {
        let query = Box::new(to_query(ranking));
        let ring = message.here(|node| node.ring.clone());
        let own = message.here(|node| Row::rank(node, &query));
        let owner = Owner { attempt: 0, coordinator: ring.me().clone(), memory_bytes: 0 };
        let sorting = ring.rank_arc(
            RankArc { cut: None, until: ring.me().id, owner, query, timeout_ms: TIMEOUT },
            own,
        );
        let sorted = self.dht.platform.on_behalf(message.clone(), sorting).await.ok_or(Failed)?;
        let fetch = |holder: u64| {
            message.ask(holder as Address, |node| ranking.best(node.own_records().copied()))
        };
        let with_winners = sorted.runs.iter().filter(|ranked| !ranked.scores.is_empty());
        let winners = all(with_winners.filter_map(|ranked| ranked.run).map(fetch)).await;
        let rows: BTreeSet<Row> = winners.into_iter().flatten().flatten().collect();
        ranking.answer(&message, rows).await
    }
}
