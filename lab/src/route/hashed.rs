//! Keys in the hash table on the daemon's ring, found by one of its two tables.

use std::marker::PhantomData;

use kruh_messages::overlay::Routing;

use super::{Options, Overlay};
use crate::{
    net::{Item, Message, Sent},
    parts::dht::{Dht, OnRing, position},
};

pub trait Table {
    const ROUTING: Routing;
}

pub struct Hashed<T> {
    dht: Dht<Item>,
    table: PhantomData<T>,
}

impl<T> OnRing for Hashed<T> {
    type Record = Item;

    fn dht(&self) -> &Dht<Item> {
        &self.dht
    }
}

impl<T: Table> Overlay for Hashed<T> {
    fn new(options: &Options) -> Self {
        Self { dht: Dht::new(T::ROUTING, options.replicas), table: PhantomData }
    }

    async fn put(&self, message: Message<Self::Node>, key: Item) -> Sent {
        self.dht.update(&message, position(key), |_| ((), Some(key))).await
    }

    async fn get(&self, message: Message<Self::Node>, key: Item) -> Sent {
        let found = self.dht.read(&message, position(key), |record| record.copied()).await?;
        message.answer(Vec::from_iter(found)).await.map(drop)
    }

    fn place_of(&self, key: Item) -> Option<String> {
        Some(format!("{:.8}", position(key)))
    }
}
