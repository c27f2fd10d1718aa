//! The Prefix Hash Tree: a trie over the keys' bits, each of whose nodes is a record in a hash
//! table. It needs nothing of the overlay but lookups, and pays one for each trie node that it
//! reads.
//!
//! Ramabhadran, Ratnasamy, Hellerstein and Shenker, "Prefix Hash Tree", 2004.
//!
//! The trie's rules, its search and its walk are the daemon's code, on the daemon's Pastry. Every
//! query starts cold, whereas a daemon remembers the trie's shape and the keepers.

use kruh_messages::index::IndexId;
use kruh_proto::Scalar;
use kruh_sql::order::Span;

use super::{Options, Range, Ranges};
use crate::{
    net::{Failed, Item, Message, Sent},
    parts::{
        dht::{Dht, OnRing},
        index::{Indexed, Session, item_of},
    },
};

const INDEX: IndexId = 1;
/// The entries that a query asks for at a time, as a daemon does for a page.
const PAGE: usize = 1024;

pub struct Pht {
    dht: Dht<Indexed>,
    leaf_entries: usize,
}

/// The key as a signed column value, in a way that keeps the keys' order.
fn value(key: Item) -> Scalar {
    Scalar::Integer(i64::MIN.wrapping_add_unsigned(key))
}

impl OnRing for Pht {
    type Record = Indexed;

    fn dht(&self) -> &Dht<Indexed> {
        &self.dht
    }
}

impl Ranges for Pht {
    fn new(options: &Options) -> Self {
        Self { dht: options.ring.dht(), leaf_entries: options.ring.leaf_entries }
    }

    async fn store(&self, message: Message<Self::Node>, keys: &[Item]) -> Sent {
        let session = Session::new(&self.dht, &message, self.leaf_entries);
        session.insert(INDEX, keys.iter().map(|&key| (value(key), key))).await
    }

    async fn range(&self, message: Message<Self::Node>, range: &Range) -> Sent {
        let session = Session::new(&self.dht, &message, self.leaf_entries);
        let span = Span::between(Some(&value(*range.start())), Some(&value(*range.end())));
        let mut walk = session.walk(INDEX, span, false);
        while !walk.is_over() {
            let entries = walk.next(PAGE).await.map_err(|_| Failed)?;
            message.answer(entries.iter().map(|entry| item_of(&entry.key())).collect()).await?;
        }
        Ok(())
    }
}
