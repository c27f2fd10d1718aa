//! Takes many small requests, which may safely be repeated, to the keepers of their positions. Each
//! node gets one message for all that it keeps.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use kruh_proto::{Error, Id, Peer, Pointer, codec, peer::Refusal};
use serde::Serialize;

use super::gateway::{Gateway, RETRY, at};
use crate::seam::{Backoff, Failure};

/// What some requests have cost.
#[derive(Debug, Default)]
pub struct Traffic {
    pub nodes: BTreeSet<Id>,
    pub rounds: u64,
    pub bytes: u64,
    /// The records and index entries that were examined.
    pub rows: u64,
}

impl Gateway {
    /// `ask` sends a keeper the requests at some places in `positions`. It gives an answer for each
    /// of the first ones, or `None` where the node is not the keeper; those are sent again.
    ///
    /// The result has `None` where a keeper left an answer out for lack of room, but never first.
    pub async fn scatter<T: Serialize, F>(
        &self,
        positions: &[Id],
        deadline: Duration,
        traffic: &mut Traffic,
        ask: impl Fn(Peer, &[usize]) -> F,
    ) -> Result<Vec<Option<T>>, Error>
    where
        F: Future<Output = Result<Vec<Option<T>>, Failure>>,
    {
        let mut answers: Vec<_> = positions.iter().map(|_| None).collect();
        let (mut open, mut backoff): (Vec<_>, _) = ((0..positions.len()).collect(), RETRY);
        while let Some(&first) = open.first() {
            let late = || self.unavailable(positions[first]);
            if self.env.now() >= deadline {
                return Err(late());
            }
            let (mut by_keeper, mut stale) = (BTreeMap::new(), Vec::new());
            for place in open.drain(..) {
                let pointer = self.directory.find(positions[place]);
                let request = (place, pointer.as_ref().map(Pointer::epoch));
                match pointer.as_ref().and_then(Pointer::keeper) {
                    Some(keeper) => by_keeper
                        .entry(keeper.id)
                        .or_insert((keeper.clone(), Vec::new()))
                        .1
                        .push(request),
                    None => stale.push(request),
                }
            }
            traffic.rounds += u64::from(!by_keeper.is_empty());
            let mut asks = Vec::new();
            for (keeper, requests) in by_keeper.values() {
                let places: Vec<_> = requests.iter().map(|&(place, _)| place).collect();
                asks.push(ask(keeper.clone(), &places));
            }
            let results = self.env.before(deadline, join_all(asks)).await.ok_or_else(late)?;
            for ((keeper, requests), result) in by_keeper.into_values().zip(results) {
                match result {
                    Ok(answered) if !answered.is_empty() => {
                        traffic.nodes.insert(keeper.id);
                        traffic.bytes += codec::encoded_len(&answered) as u64;
                        for (request, answer) in requests.into_iter().zip(answered) {
                            stale.extend(answer.is_none().then_some(request));
                            answers[request.0] = answer;
                        }
                    }
                    Err(Failure::Refused(Refusal::Failed(error))) => {
                        return Err(at(&keeper, &error));
                    }
                    _ => stale.extend(requests),
                }
            }

            let mut refreshes = BTreeMap::new();
            for &(place, epoch) in &stale {
                let (position, mut backoff) = (positions[place], backoff.clone());
                refreshes.entry(self.directory.group(position)).or_insert(async move {
                    self.directory.refresh(position, epoch, &mut backoff).await;
                    backoff
                });
            }
            let refreshes: Vec<_> = refreshes.into_values().collect();
            let paused = self.env.before(deadline, join_all(refreshes)).await.unwrap_or_default();
            backoff = paused.into_iter().max_by_key(Backoff::tries).unwrap_or(backoff);
            open.extend(stale.into_iter().map(|(place, _)| place));
            open.sort();
        }
        Ok(answers)
    }
}
