//! The keeper: Paxos's distinguished proposer, for one shard and one term.
//!
//! A `Term` begins with `take_over`, which is Paxos's first phase. Only then is there a [`Keeper`].
//! The keeper stamps writes, has the `Proposer` get them chosen, and answers reads through
//! `ReadIndex`.
//!
//! Transactions and snapshots need three more things of a keeper, since each must be tested in the same
//! step as a stamp or a read: `Locks`, `Drafts` and [`Holds`].

mod absence;
mod drafts;
mod expiry;
mod expiry_queue;
mod holds;
mod in_flight;
mod issued;
mod keeper;
mod locks;
mod pin;
mod pipeline;
mod proposer;
mod read_index;
mod send_queues;
mod table_marks;
mod takeover;
mod term;
mod thrifty;

pub(crate) use self::{
    absence::absence,
    drafts::{Draft, Gate},
    expiry::Expirer,
    holds::{Hold, Holds, MAX_REST},
    keeper::{Keeper, KeeperContext, Latest},
    locks::{LockGuard, Locks, MAX_LOCK_WAIT, lock_order},
    pin::{KeyPin, Versions},
    proposer::Proposer,
    read_index::ReadIndex,
    send_queues::MAX_BATCH_DELAY,
    table_marks::{mark_key, marked_table},
    takeover::take_over,
    term::{Deposed, Term},
};
