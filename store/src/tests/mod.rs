//! The store against a map in memory, on files that lose power, decay and fill up.

mod damage;
mod model;
mod power_cuts;
mod wear;

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{Batch, MemoryDirectory, Options, SPACES, Space, Store, View};

/// Small enough for a few commits to fill a buffer, and for a space to be compressed.
const TINY: Options = Options { buffer_bytes: 4 << 10, cache_bytes: 16 << 10 };

type Content = [BTreeMap<Vec<u8>, Bytes>; SPACES];

/// A store, and what it should hold.
struct Subject {
    files: MemoryDirectory,
    store: Arc<Store>,
    expected: Content,
    random: StdRng,
}

impl Subject {
    fn new(seed: u64, options: Options) -> Self {
        let files = MemoryDirectory::default();
        Store::create(&files).unwrap();
        let store = open(&files, options).unwrap().into();
        Self { files, store, expected: Content::default(), random: StdRng::seed_from_u64(seed) }
    }

    fn set(&mut self, batch: &mut Batch, space: Space, key: Vec<u8>, value: Option<Bytes>) {
        let old = match &value {
            Some(value) => self.expected[space].insert(key.clone(), value.clone()),
            None => self.expected[space].remove(&key),
        };
        batch.set(space, &key, value.as_deref(), old.map(|old| old.len()));
    }

    /// A batch that `expected` has already. Now and then a large part of it is staged.
    fn random_batch(&mut self, keys: u32) -> io::Result<Batch> {
        let mut batch = Batch::default();
        if self.random.random_ratio(1, 12) {
            let mut large = Batch::default();
            self.change_randomly(&mut large, 40, keys);
            batch.include(self.store.stage(large)?);
        }
        let count = self.random.random_range(1..8);
        self.change_randomly(&mut batch, count, keys);
        Ok(batch)
    }

    fn change_randomly(&mut self, batch: &mut Batch, count: usize, keys: u32) {
        for _ in 0..count {
            let space = self.random.random_range(0..SPACES);
            let key = key(self.random.random_range(0..keys));
            let size = if self.random.random_ratio(1, 20) {
                1500
            } else {
                self.random.random_range(0..60)
            };
            let value = Bytes::from(vec![self.random.random_range(1..=u8::MAX); size]);
            let value = self.random.random_ratio(7, 10).then_some(value);
            self.set(batch, space, key, value);
        }
    }

    fn commit_randomly(&mut self, keys: u32) {
        let batch = self.random_batch(keys).unwrap();
        self.store.commit(batch).unwrap();
    }

    fn disk_bytes(&self) -> usize {
        self.files.sizes().values().sum()
    }
}

fn key(number: u32) -> Vec<u8> {
    format!("{number:07}").into_bytes()
}

fn open(files: &MemoryDirectory, options: Options) -> io::Result<Store> {
    Store::open(Arc::new(files.clone()), options)
}

fn content(view: &View) -> io::Result<Content> {
    let mut content = Content::default();
    for (space, map) in content.iter_mut().enumerate() {
        let cursor = view.range(space, vec![]..vec![u8::MAX], false);
        *map = cursor
            .parsed(|key, value| Ok((key.to_vec(), Bytes::copy_from_slice(value))))
            .collect::<io::Result<_>>()?;
    }
    Ok(content)
}
