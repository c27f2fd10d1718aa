//! The keeper: Paxos's distinguished proposer, for one shard and one term.
//!
//! A `Term` begins with `take_over`, which is Paxos's first phase. Only then is there a [`Keeper`].
//! The keeper stamps writes, has the `Proposer` get them chosen, and answers reads through
//! `ReadIndex`.

mod expiry;
mod expiry_queue;
mod keeper;
mod pin;
mod proposer;
mod read_index;
mod send_queues;
mod takeover;
mod term;
mod thrifty;

pub(crate) use self::{
    expiry::Expirer,
    keeper::{Keeper, KeeperContext, Latest},
    pin::{Pin, Versions},
    proposer::Proposer,
    read_index::ReadIndex,
    send_queues::MAX_BATCH_DELAY,
    takeover::take_over,
    term::Term,
};
