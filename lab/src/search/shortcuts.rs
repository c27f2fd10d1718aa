//! Interest-based shortcuts: a peer that had one file that an asker wanted is likely to have
//! others. So the asker tries those that answered before, the most successful first, and floods
//! only if none has it.
//!
//! Sripanidkulchai, Maggs and Zhang, "Efficient content location using interest-based locality in
//! peer-to-peer systems", 2003.
//!
//! Simplified: a flood adds one shortcut, to the first peer that answers.

use std::cell::Cell;

use super::{Peer, Query, Search, flood::Flooding};
use crate::{
    args::count_in,
    net::{Address, Item, Message, Sent},
};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "shortcuts-options")]
pub struct Options {
    /// shortcuts: how many a peer keeps
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = count_in(1, 1000))]
    pub shortcuts: usize,
}

pub struct Shortcuts {
    ttl: u32,
    max_shortcuts: usize,
}

pub struct Shortcut {
    to: Address,
    tries: u32,
    hits: u32,
}

/// The flood that follows when no shortcut has the file.
struct Fallback {
    max_shortcuts: usize,
    is_answered: Cell<bool>,
}

impl Flooding<Vec<Shortcut>> for Fallback {
    async fn reply(
        &self,
        message: Message<Peer<Vec<Shortcut>>>,
        _: Query,
        hits: Vec<Item>,
    ) -> Sent {
        let at_asker = message.answer(hits).await?;
        let was_answered = self.is_answered.replace(true);
        if !was_answered {
            at_asker.here(|asker| {
                asker.memory.truncate(self.max_shortcuts - 1);
                asker.memory.push(Shortcut { to: message.at(), tries: 0, hits: 0 });
            });
        }
        Ok(())
    }
}

impl Search for Shortcuts {
    type Memory = Vec<Shortcut>;
    const LEARNS: bool = true;

    fn new(options: &super::Options) -> Self {
        Self { ttl: options.ttl, max_shortcuts: options.shortcuts.shortcuts }
    }

    fn entries(shortcuts: &Vec<Shortcut>) -> usize {
        shortcuts.len()
    }

    async fn search(&self, message: Message<Peer<Vec<Shortcut>>>, query: Query) -> Sent {
        let success =
            |shortcut: &Shortcut| f64::from(shortcut.hits) / f64::from(shortcut.tries + 1);
        let ranked: Vec<_> = message.here(|asker| {
            asker.memory.sort_by(|one, other| success(other).total_cmp(&success(one)));
            asker.memory.iter().map(|shortcut| shortcut.to).collect()
        });
        for to in ranked {
            let mut request = message.clone();
            if request.go(to).await.is_err() {
                message.here(|asker| asker.memory.retain(|shortcut| shortcut.to != to));
                continue;
            }
            let hits = request.here(|peer| peer.hits(query));
            let has_hit = !hits.is_empty();
            let at_asker = request.answer(hits).await?;
            at_asker.here(|asker| {
                for shortcut in asker.memory.iter_mut().filter(|shortcut| shortcut.to == to) {
                    shortcut.tries += 1;
                    shortcut.hits += u32::from(has_hit);
                }
            });
            if has_hit {
                return Ok(());
            }
        }
        let fallback =
            Fallback { max_shortcuts: self.max_shortcuts, is_answered: Cell::new(false) };
        fallback.flood(message, query, self.ttl).await;
        Ok(())
    }
}
