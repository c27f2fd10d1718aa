//! A watcher that checks what it is told.

mod stories;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kruh_proto::{
    Error, Version,
    client::{Answer, Operation},
    watch::{Change, Follower, Topic},
};
use tokio::time::sleep;

use crate::{
    client::{table, text},
    world::World,
};

pub struct Watcher<'a> {
    world: &'a World,
    prefix: String,
    follower: Follower,
    /// The last that it was told of each key; a delete has no value.
    seen: BTreeMap<String, (Version, Option<String>)>,
    pub changes: usize,
    /// Every value that it was told of, with its key.
    pub values: BTreeSet<(String, String)>,
}

impl<'a> Watcher<'a> {
    pub fn new(world: &'a World, prefix: &str) -> Self {
        let topic = Topic::new(table(), prefix.as_bytes()).unwrap();
        let follower = Follower::new(world.random(0..u64::MAX), topic);
        Self {
            world,
            prefix: prefix.to_owned(),
            follower,
            seen: BTreeMap::new(),
            changes: 0,
            values: BTreeSet::new(),
        }
    }

    /// Gives the keys that changed.
    pub async fn poll(&mut self, host: usize) -> Result<Vec<String>, Error> {
        let news = match self.world.ask(host, Operation::Watch(self.follower.poll())).await? {
            Answer::News(news) => news,
            other => panic!("{other:?}"),
        };
        let mut names = Vec::new();
        for change in self.follower.take(news.updates) {
            let name = text(change.key().bytes());
            let (version, value) = match change {
                Change::Put(_, live) => (live.version, Some(text(&live.value))),
                Change::Delete(_, version) => (version, None),
            };
            assert!(name.starts_with(&self.prefix), "{name}");
            self.values.extend(value.clone().map(|value| (name.clone(), value)));
            let before = self.seen.insert(name.clone(), (version, value));
            assert!(
                before.as_ref().is_none_or(|it| it.0 < version),
                "{name}: {version} after {before:?}"
            );
            names.push(name);
        }
        self.changes += names.len();
        news.obstacle.map_or(Ok(names), Err)
    }

    /// Polls any node, and sometimes stays away until tombstones have been purged.
    pub async fn follow_until(&mut self, is_over: &Cell<bool>) {
        let (world, mut choice) = (self.world, 0);
        while !is_over.get() {
            let longest = if world.random(0..25) == 0 { 6000 } else { 100 };
            sleep(world.millis(1..longest)).await;
            let polled = self.poll(world.chosen(choice)).await;
            if polled.is_err() || world.random(0..10) == 0 {
                choice = world.random(0..u64::MAX);
            }
            if let Some(name) = polled.ok().and_then(|mut names| names.pop()) {
                self.check_chosen(&name, world.chosen(choice)).await;
            }
        }
    }

    /// No read may find a key older than a watcher has.
    async fn check_chosen(&self, name: &str, host: usize) {
        if let Ok(Some((version, _))) = self.world.read(host, name, false).await {
            assert!(
                version >= self.seen[name].0,
                "{name}: read {version} after {:?}",
                self.seen[name]
            );
        }
    }

    /// Polls until it has what a scan finds.
    pub async fn until_current(&mut self) {
        let (world, give_up) = (self.world, self.world.now() + Duration::from_secs(60));
        loop {
            let host = world.running()[0];
            let polled = self.poll(host).await;
            let mut stored = world.until(async || world.scan(host).await).await;
            stored.retain(|(name, _)| name.starts_with(&self.prefix));
            let live =
                self.seen.iter().filter_map(|(name, it)| Some((name.clone(), it.1.clone()?)));
            if self.follower.has_caught_up() && live.eq(stored.iter().cloned()) {
                return;
            }
            assert!(world.now() < give_up, "{polled:?}: it has {:?} for {stored:?}", self.seen);
        }
    }
}
