//! Watches: a watcher sees the latest state of every key that it watches, whatever crashes or
//! moves.
//!
//! A watch is a long poll over change feeds, with a cursor for each shard that the watcher holds
//! itself. Changes to one key may be merged into the last. All that nodes keep for a watch is a
//! shortcut: where a feed does not reach back to a cursor, the keeper lists the shard.

mod feed;
mod polls;
mod publisher;

pub(crate) use self::{feed::ChangeFeeds, polls::Polls, publisher::Publisher};
