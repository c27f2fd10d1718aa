//! The power goes before each write and each sync of a commit, a staging, a flush, a merge and a start.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{Content, Subject, TINY, content, open};
use crate::{Access, MemoryDirectory, Store};

type Images = Arc<Mutex<Vec<MemoryDirectory>>>;

/// Collects what a power cut would leave at each step: with none of what is not synced, with all of it,
/// and with random parts.
fn cut_power_at_each_step(files: &MemoryDirectory, seed: u64) -> Images {
    let images = Images::default();
    let collected = images.clone();
    let random = Mutex::new(StdRng::seed_from_u64(seed));
    files.set_hook(move |files, access| {
        if let Access::Write(_) | Access::Sync = access {
            for survival in [0.0, 0.5, 0.9, 1.0] {
                collected
                    .lock()
                    .push(files.after_power_cut(|| random.lock().random_bool(survival)));
            }
        }
        Ok(())
    });
    images
}

/// Each image opens with one of the `allowed` contents. Some lose power again as they start.
fn assert_each_opens(images: &Images, allowed: &[&Content]) -> usize {
    let images = std::mem::take(&mut *images.lock());
    for (number, image) in images.iter().enumerate() {
        let again = (number % 61 == 1).then(|| cut_power_at_each_step(image, number as u64));
        let found = content(&open(image, TINY).unwrap().view()).unwrap();
        assert!(allowed.contains(&&found));
        for image in again.iter().flat_map(|again| again.lock().clone()) {
            assert!(content(&open(&image, TINY).unwrap().view()).unwrap() == found);
        }
    }
    images.len()
}

#[test]
fn a_commit_is_whole_or_absent_and_stays_once_it_has_returned() {
    let mut cuts = 0;
    for seed in 0..2 {
        let mut subject = Subject::new(seed, TINY);
        let images = cut_power_at_each_step(&subject.files, seed);
        for round in 0..45 {
            let before = subject.expected.clone();
            let batch = subject.random_batch(12).unwrap();
            cuts += assert_each_opens(&images, &[&before]);
            subject.store.commit(batch).unwrap();
            cuts += assert_each_opens(&images, &[&before, &subject.expected]);
            images.lock().push(subject.files.after_power_cut(|| false));
            if round % 3 == 0 {
                subject.store.tidy().unwrap();
            }
            cuts += assert_each_opens(&images, &[&subject.expected]);
        }
    }
    assert!(cuts > 2 * 45 * 3 * 4, "each commit has three steps, and only {cuts} cuts were made");
}

#[test]
fn a_creation_that_was_cut_short_is_not_taken_for_a_damaged_store() {
    let files = MemoryDirectory::default();
    let images = cut_power_at_each_step(&files, 0);
    Store::create(&files).unwrap();
    open(&files, TINY).unwrap();
    for image in images.lock().iter() {
        if !Store::exists(image).unwrap() {
            Store::create(image).unwrap();
        }
        assert!(content(&open(image, TINY).unwrap().view()).unwrap() == Content::default());
    }
}

#[test]
fn a_commit_that_only_the_page_cache_had_is_made_durable_by_the_start_that_shows_it() {
    let mut subject = Subject::new(0, TINY);
    let batch = subject.random_batch(40).unwrap();
    subject.files.set_hook(|_, access| match access {
        Access::Sync => Err(io::Error::other("killed")),
        _ => Ok(()),
    });
    subject.store.commit(batch).unwrap_err();
    let images = cut_power_at_each_step(&subject.files, 0);
    assert!(content(&open(&subject.files, TINY).unwrap().view()).unwrap() == subject.expected);
    assert_each_opens(&images, &[&Content::default(), &subject.expected]);
    images.lock().push(subject.files.after_power_cut(|| false));
    assert_each_opens(&images, &[&subject.expected]);
}

#[test]
fn one_failed_write_at_any_step_loses_nothing() {
    for failing_step in 0..400 {
        let mut subject = Subject::new(7, TINY);
        let steps = AtomicUsize::new(0);
        subject.files.set_hook(move |_, access| match access {
            Access::Write(_) | Access::Sync if steps.fetch_add(1, Relaxed) == failing_step => {
                Err(io::ErrorKind::StorageFull.into())
            }
            _ => Ok(()),
        });
        let mut acknowledged = Content::default();
        for _ in 0..40 {
            if subject.random_batch(40).and_then(|batch| subject.store.commit(batch)).is_err() {
                break;
            }
            acknowledged = subject.expected.clone();
            let _ = subject.store.tidy();
        }
        subject.store.release();
        for survives in [false, true] {
            let found =
                content(&open(&subject.files.after_power_cut(|| survives), TINY).unwrap().view())
                    .unwrap();
            assert!(found == acknowledged || found == subject.expected, "step {failing_step}");
        }
    }
}
