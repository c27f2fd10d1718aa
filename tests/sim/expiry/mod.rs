//! Keys that expire while faults strike. One that has been found gone must stay gone.

mod clocks;
mod stories;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use kruh_proto::{Content, Error, Expiry, client::Operation};
use tokio::time::sleep;

use crate::{
    client::{key, table},
    world::World,
};

const PREFIX: &str = "lease";
/// Further ahead than any clock of the nemesis, and the longest life.
const DAY_MS: i64 = 24 * 3_600_000;

impl World {
    pub async fn put_for(
        &self,
        host: usize,
        name: &str,
        value: &str,
        ttl: Duration,
    ) -> Result<(), Error> {
        let (content, expiry) =
            (Content::Value(value.to_owned().into()), Some(Expiry::after(ttl)?));
        let write =
            Operation::Write { table: table(), key: key(name), content, condition: None, expiry };
        self.ask(host, write).await.map(drop)
    }

    fn set_all_clocks_wrong(&self, by_ms: i64) {
        let processes = self.hosts().filter_map(|host| self.process(host));
        processes.for_each(|process| process.set_time_wrong(by_ms));
    }
}

/// Each of its keys is written once.
pub struct Leases<'a> {
    world: &'a World,
    /// The acknowledged ones, each with whether it has been found gone.
    is_gone: RefCell<BTreeMap<String, bool>>,
    /// The reads of keys that had been found gone.
    pub rechecked: Cell<usize>,
}

impl<'a> Leases<'a> {
    pub fn new(world: &'a World) -> Self {
        Self { world, is_gone: RefCell::default(), rechecked: Cell::new(0) }
    }

    pub async fn take_until(&self, is_over: &Cell<bool>) {
        let world = self.world;
        for number in (0..).take_while(|_| !is_over.get()) {
            sleep(world.millis(1..300)).await;
            let (name, host) =
                (format!("{PREFIX}{number}"), world.chosen(world.random(0..u64::MAX)));
            if world.put_for(host, &name, "1", world.millis(1..1500)).await.is_ok() {
                self.is_gone.borrow_mut().insert(name, false);
            }
            let _ = self.look(world.chosen(world.random(0..u64::MAX))).await;
        }
    }

    /// Once all clocks say so, every key goes, and setting them back brings none back.
    pub async fn finish(&self) {
        let (world, host) = (self.world, self.world.running()[0]);
        world.set_all_clocks_wrong(DAY_MS);
        world
            .until(async || match self.look(host).await {
                Ok(0) => Ok(()),
                left => Err(format!("keys have not expired: {left:?}")),
            })
            .await;
        world.set_all_clocks_wrong(-DAY_MS);
        world.until(async || self.look(host).await).await;
    }

    /// Tells how many are left.
    async fn look(&self, host: usize) -> Result<usize, Error> {
        let mut found = self.world.scan(host).await?;
        found.retain(|(name, _)| name.starts_with(PREFIX));
        for (name, is_gone) in self.is_gone.borrow_mut().iter_mut() {
            let is_found = found.iter().any(|(other, _)| other == name);
            assert!(!(is_found && *is_gone), "{name} has come back");
            self.rechecked.update(|reads| reads + usize::from(*is_gone));
            *is_gone = !is_found;
        }
        Ok(found.len())
    }
}
