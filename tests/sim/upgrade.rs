//! The copy from data format 1 loses power at each of its steps.

use std::{io, path::Path, process::Command, sync::Arc};

use kruh_node::{format_1::Reader, platform::Disk};
use kruh_store::{Access, Batch, MemoryDirectory, Options, SPACES, Store};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

const OPTIONS: Options = Options { buffer_bytes: 32 << 10, cache_bytes: 0 };

struct Target(Store);

impl Disk for Target {
    fn store(&self) -> &Store {
        &self.0
    }

    fn commit(&self, batch: Batch) -> io::Result<()> {
        self.0.commit(batch)?;
        self.0.tidy()
    }
}

/// As the daemon does at each start for as long as the directory's format is 1.
fn upgrade(old: &Reader, files: &MemoryDirectory) {
    Store::create(files).unwrap();
    let target = Target(Store::open(Arc::new(files.clone()), OPTIONS).unwrap());
    assert_eq!(old.copy_to(&target, |_| {}).unwrap(), old.amount().unwrap());
}

/// What a power cut leaves at the moment at which the daemon changes the format.
fn content(files: &MemoryDirectory) -> Vec<(Vec<u8>, Vec<u8>)> {
    let view = Store::open(Arc::new(files.after_power_cut(|| false)), OPTIONS).unwrap().view();
    assert!(kruh_node::stored_keys(view.clone()).unwrap().len() > 50);
    let entries = |space| {
        view.range(space, Vec::new()..vec![u8::MAX; 9], false)
            .parsed(|key, value| Ok((key.to_vec(), value.to_vec())))
    };
    (0..SPACES).flat_map(entries).map(Result::unwrap).collect()
}

#[test]
fn an_upgrade_that_lost_power_at_any_step_ends_as_one_that_did_not() {
    let folder = tempfile::tempdir().unwrap();
    let archive =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/format-1-cluster/crashed.tar.gz");
    assert!(
        Command::new("tar")
            .arg("-xzf")
            .arg(archive)
            .arg("-C")
            .arg(folder.path())
            .status()
            .unwrap()
            .success()
    );
    let old = Reader::open(&folder.path().join("node1/store"), 1).unwrap();

    let files = MemoryDirectory::default();
    let images = Arc::new(Mutex::new(Vec::new()));
    let collected = images.clone();
    let random = Mutex::new(Xoshiro256PlusPlus::seed_from_u64(0));
    files.set_hook(move |files, access| {
        if let Access::Write(_) | Access::Sync = access {
            collected.lock().push(files.after_power_cut(|| random.lock().random()));
        }
        Ok(())
    });
    upgrade(&old, &files);
    let expected = content(&files);
    let images = std::mem::take(&mut *images.lock());
    assert!(images.iter().any(|image| image.sizes().keys().any(|name| name.ends_with(".table"))));
    for image in images {
        upgrade(&old, &image);
        assert!(content(&image) == expected);
    }
}
