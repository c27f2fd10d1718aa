//! Doing things side by side. Branches are boxed, or the machinery would be compiled for each use.

use futures::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream::FuturesUnordered,
};

use super::Sent;

pub fn all<'a, T>(
    branches: impl IntoIterator<Item = impl Future<Output = T> + 'a>,
) -> impl Future<Output = Vec<T>> {
    let mut boxed: Vec<LocalBoxFuture<T>> = Vec::new();
    branches.into_iter().for_each(|branch| boxed.push(branch.boxed_local()));
    join_all(boxed)
}

/// Fails if any does, once all have ended.
pub fn every<'a>(
    branches: impl IntoIterator<Item = impl Future<Output = Sent> + 'a>,
) -> impl Future<Output = Sent> {
    all(branches).map(Sent::from_iter)
}

/// Runs branches until none is left. Each may start more, or fail alone.
pub async fn spread<B, F: Future<Output = Sent<Vec<B>>>>(first: Vec<B>, run: impl Fn(B) -> F) {
    let mut running: FuturesUnordered<_> = first.into_iter().map(&run).collect();
    while let Some(more) = running.next().await {
        running.extend(more.into_iter().flatten().map(&run));
    }
}
