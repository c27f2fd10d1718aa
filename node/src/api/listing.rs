//! Lists a table's keys in the order of the ring, so that a position of 64 bits is all the state between two pages.
//!
//! A key that exists throughout comes exactly once, whatever moves or splits meanwhile. The pages are no snapshot.

use std::{io, sync::Arc, time::Duration};

use kruh_messages::engine::ListKeys;
use kruh_proto::{Error, Id, Prefix, TableName, client::KeyPage, limits};

use crate::{
    cut::Records,
    peers::Peers,
    platform::{Env, Failure},
    router::Router,
    storage::Snapshot,
};

/// A keeper looks at no more records for one page, since all tables lie mixed on the ring.
const MAX_EXAMINED: usize = 16_384;
/// A page that is not full goes on to the next shard, unless it has taken this long.
const PAGE_TIME: Duration = Duration::from_millis(250);

pub(crate) struct Lister {
    pub env: Env,
    pub peers: Arc<Peers>,
    pub router: Arc<Router>,
    pub records: Arc<Records>,
}

impl Lister {
    pub(super) async fn list(
        &self,
        table: &TableName,
        from: u64,
        count: u32,
        deadline: Duration,
    ) -> Result<KeyPage, Error> {
        let count = (count as usize).clamp(1, limits::KEYS_IN_REQUEST);
        let ends = self.env.after(PAGE_TIME);
        let mut page = KeyPage { keys: Vec::new(), next: Some(from) };
        while let Some(from) = page.next
            && page.keys.len() < count
            && self.env.now() < ends
        {
            let count = (count - page.keys.len()) as u32;
            let more = self.ask_keeper(ListKeys { table: table.clone(), from, count }, deadline);
            let KeyPage { keys, next } = more.await?;
            page.keys.extend(keys);
            page.next = next;
        }
        Ok(page)
    }

    async fn ask_keeper(&self, request: ListKeys, deadline: Duration) -> Result<KeyPage, Error> {
        let start = Id::from_top(request.from);
        let ask = |keeper, within| {
            let request = request.clone();
            async move { Ok((within, self.peers.call_until(deadline, &keeper, request).await?)) }
        };
        let mut coverage = self.router.cover(vec![Prefix::point(start)], deadline, ask).await?;
        coverage.answers.pop().map(|(_, page)| page).ok_or_else(|| self.router.unavailable(start))
    }

    pub async fn list_shard(&self, request: ListKeys) -> Result<KeyPage, Failure> {
        let start = Id::from_top(request.from);
        let replicas = &self.records.replicas;
        let keeper = replicas.keeper_at(start).ok_or_else(|| replicas.not_keeper(start))?;
        let shard = keeper.shard().id.prefix;
        let (snapshot, covered) = self.records.within(None, &[shard], Some(&request.table)).await?;
        if covered != [shard] {
            return Err(replicas.not_keeper(start));
        }
        Ok(self.env.blocking(move || read_page(&snapshot, &request, *shard.span().end())).await?)
    }
}

/// The next keys up to the position `last`.
fn read_page(snapshot: &Snapshot, request: &ListKeys, last: u64) -> io::Result<KeyPage> {
    let count = limits::KEYS_IN_REQUEST.min(request.count as usize);
    let mut keys = Vec::new();
    let mut reached = request.from;
    for (examined, entry) in snapshot.stamps(request.from..=last, None).enumerate() {
        let (position, key, stamp) = entry?;
        // A page cannot end between two records that have the same position.
        if (keys.len() >= count || examined >= MAX_EXAMINED) && position.top() > reached {
            return Ok(KeyPage { keys, next: Some(position.top()) });
        }
        reached = position.top();
        if stamp.value_bytes.is_some() && key.is_in(&request.table) {
            keys.extend(key.users_key());
        }
    }
    Ok(KeyPage { keys, next: last.checked_add(1) })
}
