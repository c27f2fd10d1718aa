//! Concurrent branches of a protocol. Branches are boxed, so that the joining code is not compiled
//! again for each use.

use futures::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream::FuturesUnordered,
};

use super::Sent;

/// Runs the branches concurrently, and returns their outputs in order.
pub fn all<'a, T>(
    branches: impl IntoIterator<Item = impl Future<Output = T> + 'a>,
) -> impl Future<Output = Vec<T>> {
    let mut boxed: Vec<LocalBoxFuture<T>> = Vec::new();
    for branch in branches {
        boxed.push(branch.boxed_local());
    }
    join_all(boxed)
}

/// Runs all branches to their end, and then fails if any has failed.
pub fn every<'a>(
    branches: impl IntoIterator<Item = impl Future<Output = Sent> + 'a>,
) -> impl Future<Output = Sent> {
    all(branches).map(Sent::from_iter)
}

/// Runs branches until none is left. Each may start more, or fail alone.
pub async fn spread<B, F: Future<Output = Sent<Vec<B>>>>(first: Vec<B>, run: impl Fn(B) -> F) {
    let mut running: FuturesUnordered<_> = first.into_iter().map(&run).collect();
    while let Some(outcome) = running.next().await {
        if let Ok(more) = outcome {
            running.extend(more.into_iter().map(&run));
        }
    }
}
