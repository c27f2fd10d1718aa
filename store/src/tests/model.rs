//! Reads agree with a map, whatever has been flushed, merged or spilled.

use std::{io, sync::Arc, thread};

use rand::RngExt;

use super::{Content, Subject, TINY, content, key, open};
use crate::{
    Access, Batch, Options, OsDirectory, SPACES, Store, View, Workers, maintenance::FAN_IN,
};

fn assert_reads(subject: &mut Subject, view: &View, expected: &Content, keys: u32) {
    for (space, expected) in expected.iter().enumerate() {
        let wanted = Vec::from_iter((0..=keys).map(key).chain([vec![], vec![0xff]]));
        for wanted in wanted.chunks(16) {
            let found = view.get_all(space, &Vec::from_iter(wanted.iter().map(Vec::as_slice)));
            let found: Vec<_> = found.into_iter().map(Result::unwrap).collect();
            assert_eq!(found, Vec::from_iter(wanted.iter().map(|key| expected.get(key).cloned())));
            let mut passes = wanted.iter().zip(view.may_have_all(space, wanted));
            assert!(passes.all(|(key, passes)| passes || !expected.contains_key(key)));
        }
    }
    for _ in 0..10 {
        let space = subject.random.random_range(0..SPACES);
        let [start, end] = [(); 2].map(|()| key(subject.random.random_range(0..=keys)));
        assert_eq!(view.get(space, &start).unwrap().as_ref(), expected[space].get(&start));
        let is_backward = subject.random.random();
        let cursor = view.range(space, start.clone()..end.clone(), is_backward);
        let mut found: Vec<_> = cursor
            .parsed(|key, value| Ok((key.to_vec(), value.to_vec())))
            .map(Result::unwrap)
            .collect();
        if is_backward {
            found.reverse();
        }
        let within = expected[space].iter().filter(|(key, _)| (&start..&end).contains(key));
        assert!(found.into_iter().eq(within.map(|(key, value)| (key.clone(), value.to_vec()))));
    }
}

#[test]
fn old_and_new_views_agree_with_a_map() {
    for seed in 0..6 {
        let keys = [20, 300, 5000][seed as usize % 3];
        let mut subject = Subject::new(seed, TINY);
        let mut views = Vec::new();
        for _ in 0..700 {
            subject.commit_randomly(keys);
            match subject.random.random_range(0..100) {
                0..10 => subject.store.flush().unwrap(),
                10..30 => drop(subject.store.merge().unwrap()),
                30..35 => subject.store.tidy().unwrap(),
                35..38 => subject.store.tick().unwrap(),
                38..40 => subject.store.set_short_of_space(subject.random.random()),
                40..42 => views.push((subject.store.view(), subject.expected.clone())),
                42 if seed % 2 == 0 => {
                    views.clear();
                    subject.store = open(&subject.files, TINY).unwrap().into();
                }
                _ => {}
            }
        }
        views.push((subject.store.view(), subject.expected.clone()));
        for (view, expected) in views {
            assert!(content(&view).unwrap() == expected, "seed {seed}");
            assert_reads(&mut subject, &view, &expected, keys);
        }
    }
}

#[test]
fn filters_rule_out_most_absent_keys_in_files_and_after_a_staged_commit() {
    let subject = Subject::new(0, Options { buffer_bytes: 1 << 20, ..TINY });
    let store = &subject.store;
    let batch_of = |first: u32| {
        let mut batch = Batch::default();
        (first..3000).step_by(3).for_each(|n| batch.set(0, &n.to_be_bytes(), Some(b"v"), None));
        batch
    };
    store.commit(batch_of(0)).unwrap();
    store.scrub().unwrap();
    let mut staged = Batch::default();
    staged.include(store.stage(batch_of(1)).unwrap());
    store.commit(staged).unwrap();

    let passing = |first: u32| {
        let keys = Vec::from_iter((first..3000).step_by(3).map(u32::to_be_bytes));
        store.view().may_have_all(0, &keys).into_iter().filter(|&passes| passes).count()
    };
    assert_eq!([passing(0), passing(1)], [1000; 2]);
    // Each of the two filters is built to let about one key in a hundred through.
    assert!(passing(2) < 40, "{}", passing(2));
}

#[test]
fn bulk_commits_are_merged_in_the_buffer_only_if_readers_would_meet_many() {
    let tables_after = |number_of: fn(u32, u32) -> u32| {
        let mut subject = Subject::new(0, Options { buffer_bytes: 1 << 20, ..TINY });
        for commit in 0..30 {
            let mut batch = Batch::default();
            for row in 0..50 {
                subject.set(&mut batch, 0, key(number_of(commit, row)), Some(vec![0; 100].into()));
            }
            subject.store.commit(batch).unwrap();
        }
        let view = subject.store.view();
        assert!(content(&view).unwrap() == subject.expected);
        view.memory_tables().count()
    };
    assert_eq!(tables_after(|commit, row| commit * 50 + row), 30);
    assert!(tables_after(|_, row| row) <= FAN_IN);
    // Each of these spans the others' keys, but for a few at its ends.
    assert!(tables_after(|commit, row| row * 30 + commit) <= 3 * FAN_IN);
    // Only the first lies below the others.
    assert!(tables_after(|commit, row| commit.min(1) * 50 + row) <= 3 * FAN_IN);
}

#[test]
fn a_space_that_is_compressed_reads_the_same() {
    let options = Options { buffer_bytes: 16 << 10, ..TINY };
    let mut subject = Subject::new(0, options);
    for round in 0..25 {
        let mut batch = Batch::default();
        for row in 0..200 {
            subject.set(&mut batch, 0, key(row * 100 + round), Some(vec![b'x'; 400].into()));
        }
        subject.store.commit(batch).unwrap();
        subject.store.tidy().unwrap();
    }
    assert!(subject.disk_bytes() < 25 * 200 * 400, "{}", subject.disk_bytes());
    assert!(content(&open(&subject.files, options).unwrap().view()).unwrap() == subject.expected);
}

#[test]
fn workers_and_readers_run_beside_commits_on_real_files() {
    let folder = tempfile::tempdir().unwrap();
    let directory = Arc::new(OsDirectory(folder.path().into()));
    Store::create(&*directory).unwrap();
    let mut subject = Subject::new(1, TINY);
    subject.store = Store::open(directory.clone(), TINY).unwrap().into();
    let workers = Workers::start(subject.store.clone()).unwrap();
    thread::scope(|scope| {
        for round in 0..400 {
            subject.commit_randomly(500);
            if round % 40 == 0 {
                let (view, expected) = (subject.store.view(), subject.expected.clone());
                scope.spawn(move || assert!(content(&view).unwrap() == expected));
            }
        }
    });
    drop(workers);
    assert!(content(&Store::open(directory, TINY).unwrap().view()).unwrap() == subject.expected);
}

#[test]
fn a_view_that_must_not_wait_never_reads_the_disk() {
    let mut subject = Subject::new(0, TINY);
    let mut batch = Batch::default();
    subject.set(&mut batch, 0, key(1), Some("v".into()));
    subject.store.commit(batch).unwrap();
    subject.store.scrub().unwrap();
    let view = subject.store.view();
    subject.files.set_hook(|_, access| match access {
        Access::CachedRead => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    });
    let hasty = view.without_waiting();
    assert_eq!(hasty.get(0, &key(1)).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    assert_eq!(view.get(0, &key(1)).unwrap().unwrap(), "v");
    assert_eq!(hasty.get(0, &key(1)).unwrap().unwrap(), "v");
}
