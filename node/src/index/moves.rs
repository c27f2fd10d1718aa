//! What a reader needs to know of rows that move through an index while it reads.

use std::{collections::BTreeSet, sync::Arc};

use kruh_proto::{Key, index::Ticket};

use super::Indexes;
use crate::{replication::Keeper, seam::Failure};

/// A shard's index upkeep at one moment. A row that gets another entry later has that entry inserted
/// with a higher ticket, unless the row is among `moving` or has a write in doubt.
pub(crate) struct Upkeep {
    pub ticket: Ticket,
    /// The keys of the writes whose entries are on their way.
    pub moving: BTreeSet<Key>,
    pub has_settled_doubts: bool,
}

impl Indexes {
    pub fn upkeep(&self, keeper: &Arc<Keeper>) -> Result<Upkeep, Failure> {
        let ward = self.ward(keeper)?;
        let mut state = ward.state.lock();
        Ok(Upkeep {
            ticket: ward.ticket(&mut state),
            moving: state.intended.keys().map(|(_, entry)| entry.key()).collect(),
            has_settled_doubts: keeper.has_settled_doubts(),
        })
    }
}
