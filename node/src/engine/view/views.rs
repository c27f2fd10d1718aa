//! Gives a query its first view, and the next when one is spoilt.

use std::{sync::Arc, time::Duration};

use kruh_proto::{Error, Live, Prefix, RecordKey};

use super::{Source, View, ViewedTries};
use crate::{
    cut::Cutter,
    engine::coordinator::incomplete,
    index::{TrieCache, TrieHome, Tries},
    overlay::Overlay,
    peers::Peers,
    platform::Env,
    router::{Router, Traffic},
};

/// A query whose rows keep moving to other shards then takes the whole ring.
const MAX_PARTIAL_CUTS: u32 = 4;

pub(crate) struct Views {
    pub env: Env,
    pub peers: Arc<Peers>,
    pub overlay: Arc<Overlay>,
    pub router: Arc<Router>,
    pub cutter: Arc<Cutter>,
    pub tries: Arc<Tries>,
}

impl Views {
    pub fn current(self: &Arc<Self>) -> Arc<View> {
        self.view(Source::Current, 0, TrieCache::default())
    }

    pub fn scouting(self: &Arc<Self>) -> Arc<View> {
        self.view(Source::Scouting, 0, self.known_labels())
    }

    /// A small ring is cut whole at once. If a shard is in the way, the query may not need it, and scouts.
    pub async fn first(self: &Arc<Self>, give_up: Duration) -> Arc<View> {
        let labels = self.known_labels();
        if self.overlay.is_whole_ring_known()
            && let Some(cut) = self.cutter.whole_if_reachable(give_up).await
        {
            return self.view(Source::Cut(cut), 0, labels);
        }
        self.scouting()
    }

    /// A time that leaves as much again for another way.
    pub fn half_way_to(&self, deadline: Duration) -> Duration {
        self.env.after(deadline.saturating_sub(self.env.now()) / 2)
    }

    pub async fn whole(self: &Arc<Self>, deadline: Duration) -> Result<Arc<View>, Error> {
        self.cut(&[Prefix::RING], 0, deadline).await
    }

    /// The view in which to run again. `None` if what came out of `last` stands, be it rows or an error.
    pub async fn after(
        self: &Arc<Self>,
        last: &View,
        deadline: Duration,
    ) -> Result<Option<Arc<View>>, Error> {
        if last.check().is_ok() {
            return Ok(None);
        }
        let parts = {
            let state = last.state.lock();
            let needs_ring =
                state.needs_ring || state.touched.is_empty() || last.number >= MAX_PARTIAL_CUTS;
            if needs_ring {
                vec![Prefix::RING]
            } else {
                Vec::from_iter(state.touched.iter().copied())
            }
        };
        // A query that had the whole ring may not need the part that it has lost.
        if last.cut().is_some_and(|cut| cut.is_whole()) && self.env.now() < deadline {
            return Ok(Some(self.first(self.half_way_to(deadline)).await));
        }
        self.cut(&parts, last.number + 1, deadline).await.map(Some)
    }

    /// The records of some keys at one moment. Each key comes with whether its value is wanted.
    pub async fn read_keys(
        self: &Arc<Self>,
        keys: &[(RecordKey, bool)],
        deadline: Duration,
    ) -> Result<Vec<Option<Live>>, Error> {
        let mut view = if keys.len() == 1 {
            self.scouting()
        } else {
            self.first(self.half_way_to(deadline)).await
        };
        loop {
            if keys.len() > 1 && view.is_unused() {
                let parts: Vec<_> =
                    keys.iter().map(|(key, _)| Prefix::point(key.position())).collect();
                view = self.cut(&parts, 0, deadline).await?;
            }
            let outcome = view.read_all(keys, deadline, &mut Traffic::default()).await;
            match self.after(&view, deadline).await? {
                Some(next) => view = next,
                None => return outcome,
            }
        }
    }

    async fn cut(
        self: &Arc<Self>,
        parts: &[Prefix],
        number: u32,
        deadline: Duration,
    ) -> Result<Arc<View>, Error> {
        let labels = self.known_labels();
        let cut = self.cutter.cut(parts, deadline).await.map_err(incomplete)?;
        Ok(self.view(Source::Cut(cut), number, labels))
    }

    /// This must be taken before the cut. A later label may have no record in the cut, and would pass for
    /// an empty leaf.
    fn known_labels(&self) -> TrieCache {
        self.tries.cache().lock().clone()
    }

    fn view(self: &Arc<Self>, source: Source, number: u32, labels: TrieCache) -> Arc<View> {
        let index_nodes = ViewedTries::new(labels);
        Arc::new(View {
            views: self.clone(),
            source,
            number,
            index_nodes,
            state: Default::default(),
        })
    }
}
