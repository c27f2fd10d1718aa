//! Takes a keeper's edits to the tries. Those of a large batch of writes, which comes shard by shard,
//! travel together, so that each leaf and each of the trie's shards is written once for all.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::try_join_all;
use kruh_proto::{
    Error,
    index::{Edit, Entry, IndexId, Ticket},
};
use tokio::sync::oneshot;

use super::{Indexes, entries::Entries, trie::Trie};

/// Fewer go alone and at once, so a single write neither waits nor shares another's failure.
const FEWEST_GATHERED: usize = 4;
const GATHERING_PAUSE: Duration = Duration::from_millis(4);

/// Edits of one kind to one index that are about to leave.
#[derive(Default)]
pub(super) struct Gathered {
    entries: Vec<(Entry, Ticket)>,
    deadline: Duration,
    waiting: Vec<oneshot::Sender<Result<(), Error>>>,
}

impl Indexes {
    pub(super) async fn edit(
        self: &Arc<Self>,
        edit: Edit,
        ticket: Ticket,
        entries: Entries,
        deadline: Duration,
    ) -> Result<(), Error> {
        let mut by_index = BTreeMap::<_, Vec<_>>::new();
        for (index, entry) in entries {
            by_index.entry(index).or_default().push((entry, ticket));
        }
        let edits: Vec<_> = by_index
            .into_iter()
            .map(|(index, entries)| self.edit_one(index, edit, entries, deadline))
            .collect();
        try_join_all(edits).await.map(drop)
    }

    async fn edit_one(
        self: &Arc<Self>,
        index: IndexId,
        edit: Edit,
        entries: Vec<(Entry, Ticket)>,
        deadline: Duration,
    ) -> Result<(), Error> {
        if entries.len() < FEWEST_GATHERED {
            return Trie::new(&**self, index, deadline).edit(edit, entries, |_| {}).await;
        }
        let (waiter, outcome) = oneshot::channel();
        {
            let mut all = self.gathered.lock();
            let gathered = all.entry((index, edit)).or_insert_with(|| {
                self.env.spawn(self.clone().send_gathered(index, edit));
                Gathered::default()
            });
            gathered.entries.extend(entries);
            gathered.deadline = gathered.deadline.max(deadline);
            gathered.waiting.push(waiter);
        }
        let outcome = self.env.before(deadline, outcome).await.and_then(Result::ok);
        outcome.unwrap_or_else(|| Err(Error::unavailable("its leaves did not all answer in time")))
    }

    async fn send_gathered(self: Arc<Self>, index: IndexId, edit: Edit) {
        self.env.sleep(GATHERING_PAUSE).await;
        let Gathered { mut entries, deadline, waiting } =
            self.gathered.lock().remove(&(index, edit)).unwrap_or_default();
        entries.sort();
        let outcome = Trie::new(&*self, index, deadline).edit(edit, entries, |_| {}).await;
        waiting.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
    }
}
