//! Space and work stay bounded under the lives that data has. Work is counted in bytes, not timed.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use rand::RngExt;

use super::{Subject, content, key};
use crate::{Access, Batch, Options, Space};

const SMALL: Options = Options { buffer_bytes: 256 << 10, cache_bytes: 0 };
const BUFFER_BYTES: usize = SMALL.buffer_bytes as usize;

impl Subject {
    /// Sets the keys in commits of about 16 KiB, or removes them.
    fn write(&mut self, space: Space, numbers: impl IntoIterator<Item = u32>, size: Option<usize>) {
        let numbers: Vec<_> = numbers.into_iter().collect();
        for numbers in numbers.chunks(((16 << 10) / size.unwrap_or(100)).max(1)) {
            let mut batch = Batch::default();
            for &number in numbers {
                let value =
                    size.map(|size| (0..size).map(|_| self.random.random()).collect::<Bytes>());
                self.set(&mut batch, space, key(number), value);
            }
            self.store.commit(batch).unwrap();
            self.store.tidy().unwrap();
        }
    }

    fn rest(&self) {
        for _ in 0..3 {
            self.store.tick().unwrap();
            self.store.tidy().unwrap();
        }
    }

    fn random_numbers(&mut self, count: usize, below: u32) -> Vec<u32> {
        (0..count).map(|_| self.random.random_range(0..below)).collect()
    }

    /// Adds up `weight` over all later accesses to the files.
    fn count(&self, weight: fn(Access) -> usize) -> Arc<AtomicUsize> {
        let sum = Arc::new(AtomicUsize::new(0));
        let counted = sum.clone();
        self.files.set_hook(move |_, access| {
            counted.fetch_add(weight(access), Relaxed);
            Ok(())
        });
        sum
    }
}

#[test]
fn space_returns_at_rest() {
    let mut subject = Subject::new(0, SMALL);
    let numbers = subject.random_numbers(20_000, 1_000_000);
    subject.write(0, numbers.clone(), Some(100));
    subject.write(1, 0..100, Some(40_000));
    subject.write(0, numbers, None);
    subject.write(1, 0..100, None);
    subject.rest();
    assert!(subject.disk_bytes() < BUFFER_BYTES / 16, "{:?}", subject.files.sizes());
}

#[test]
fn a_disk_that_is_short_of_space_needs_little_more_than_the_data() {
    let mut subject = Subject::new(0, SMALL);
    subject.store.set_short_of_space(true);
    let peak = Arc::new(AtomicUsize::new(0));
    let seen = peak.clone();
    subject.files.set_hook(move |files, access| {
        if access == Access::Sync {
            seen.fetch_max(files.sizes().values().sum(), Relaxed);
        }
        Ok(())
    });
    let numbers = subject.random_numbers(20_000, 10_000);
    subject.write(0, numbers, Some(1000));
    // Data may fill 85% of a large disk.
    let data_bytes = subject.expected[0].len() * 1007;
    let allowed = data_bytes * 100 / 85 + SMALL.working_bytes() as usize;
    assert!(peak.load(Relaxed) < allowed, "{peak:?} bytes for {data_bytes}");
}

#[test]
fn values_under_growing_keys_are_written_to_the_log_and_to_one_table() {
    let mut subject = Subject::new(0, SMALL);
    let written = subject.count(|access| if let Access::Write(bytes) = access { bytes } else { 0 });
    for round in 0..20 {
        subject.write(1, round * 10..round * 10 + 10, Some(40_000));
        subject.write(1, [round * 5], None);
    }
    // One in ten is removed, and a merge for its sake copies at most two others while the store is busy.
    let allowed = 200 * 40_000 * (2 * 10 + 2 + 1) / 10;
    assert!(written.load(Relaxed) < allowed, "{written:?}");
}

#[test]
fn the_head_of_a_queue_stays_near_while_it_is_consumed() {
    let mut subject = Subject::new(0, SMALL);
    subject.write(0, 0..20_000, Some(10));
    let reads = subject.count(|access| usize::from(access == Access::Read));
    let mut head_reads = Vec::new();
    for round in 0..300 {
        subject.write(0, 20_000 + round * 200..20_200 + round * 200, Some(10));
        subject.write(0, round * 200..round * 200 + 200, None);
        let before = reads.load(Relaxed);
        for _ in 0..20 {
            let mut cursor = subject.store.view().range(0, vec![]..vec![u8::MAX], false);
            assert_eq!(cursor.step().unwrap().unwrap().0, key(round * 200 + 200));
        }
        head_reads.push((reads.load(Relaxed) - before) / 20);
    }
    // Twenty readers lose a merge's time to 400 removals, which hide about ten blocks.
    assert!(head_reads.iter().all(|&reads| reads <= 20), "{head_reads:?}");
}

#[test]
fn a_view_keeps_one_copy_however_much_is_written_after_it() {
    let mut subject = Subject::new(0, SMALL);
    subject.write(0, 0..8, Some(40_000));
    let (view, expected) = (subject.store.view(), subject.expected.clone());
    subject.write(0, (0..400).map(|number| number % 8), Some(40_000));
    subject.rest();
    assert!(subject.disk_bytes() < 8 * 40_000 * (8 + 9) / 8 + BUFFER_BYTES / 16);
    assert!(content(&view).unwrap() == expected);
    drop(view);
    subject.rest();
    assert!(subject.disk_bytes() < 8 * 40_000 * 9 / 8 + BUFFER_BYTES / 16);
}

#[test]
fn many_views_hold_at_most_one_buffer_of_memory() {
    let mut subject = Subject::new(0, SMALL);
    let mut views = Vec::new();
    for round in 0..100 {
        subject.write(0, [round % 4], Some(30_000));
        views.push((subject.store.view(), subject.expected.clone()));
    }
    subject.rest();
    subject.files.set_hook(|_, access| match access {
        Access::CachedRead => Err(std::io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    });
    let mut in_memory = std::collections::BTreeSet::new();
    for (view, expected) in &views {
        assert!(content(view).unwrap() == *expected);
        in_memory
            .extend((0..4).filter_map(|number| view.without_waiting().get(0, &key(number)).ok()?));
    }
    assert!(in_memory.len() * 30_000 <= BUFFER_BYTES, "{} values", in_memory.len());
}

#[test]
fn a_trickle_of_writes_makes_few_files() {
    let mut subject = Subject::new(0, SMALL);
    for number in 0..300 {
        subject.write(0, [number], Some(5000));
        subject.rest();
    }
    // No four neighbours of like size fit one table, so most tables are a quarter full.
    let allowed = 2 * 4 * 300 * 5000 / SMALL.table_bytes() as usize;
    assert!(subject.files.sizes().len() < allowed, "{}", subject.files.sizes().len());
}

#[test]
fn merges_leave_room_for_commits_while_a_view_holds_what_they_replace() {
    let mut subject = Subject::new(0, SMALL);
    subject.write(0, 0..4000, Some(1000));
    subject.rest();
    subject.files.set_capacity(subject.disk_bytes() as u64 + SMALL.working_bytes());
    subject.store.set_short_of_space(true);
    let view = subject.store.view();
    subject.write(0, (0..4000).step_by(2), None);
    subject.rest();
    subject.write(0, [1], None);
    drop(view);
    subject.rest();
    assert!(subject.disk_bytes() < 2000 * 1020 * 17 / 16, "{}", subject.disk_bytes());
}

#[test]
fn a_store_that_filled_its_disk_starts_again_and_gives_the_space_back() {
    let mut subject = Subject::new(0, SMALL);
    subject.files.set_capacity(8 * SMALL.buffer_bytes);
    for number in 0.. {
        let mut batch = Batch::default();
        subject.set(&mut batch, 0, key(number), Some(vec![1; 20_000].into()));
        if subject.store.commit(batch).is_err() {
            subject.expected[0].pop_last();
            break;
        }
        let _ = subject.store.tidy();
    }
    subject.store = super::open(&subject.files, SMALL).unwrap().into();
    assert!(content(&subject.store.view()).unwrap() == subject.expected);
    // No flush fits until the disk has its working space again.
    subject.files.set_capacity(8 * SMALL.buffer_bytes + SMALL.working_bytes());
    subject.write(0, 0..subject.expected[0].len() as u32, None);
    subject.rest();
    assert!(subject.disk_bytes() < BUFFER_BYTES / 16);
}

#[test]
fn a_store_that_is_out_of_space_gives_back_even_a_little() {
    let mut subject = Subject::new(0, SMALL);
    subject.write(0, 0..4000, Some(1000));
    subject.rest();
    let full = subject.disk_bytes();
    // The working space lacks all that the removals can free.
    subject.files.set_capacity((full - full / 32) as u64 + SMALL.working_bytes());
    subject.store.set_short_of_space(true);
    subject.write(0, (0..4000).step_by(32), None);
    subject.rest();
    // A 32nd is removed, and at most a 256th may stay.
    assert!(
        subject.disk_bytes() < full - full / 32 + full / 256,
        "{full}, {}",
        subject.disk_bytes()
    );
    assert!(!subject.store.has_merges_due());
}

#[test]
fn cuts_rise_and_lie_within_the_keys_whatever_their_bounds() {
    let mut subject = Subject::new(0, SMALL);
    subject.write(0, 0..2000, Some(100));
    subject.rest();
    let view = subject.store.view();
    assert!(view.cuts(0, key(0)..key(2000), 20_000).len() > 5);
    for (start, end) in
        (0..2000).step_by(97).flat_map(|start| (0..2000).step_by(89).map(move |end| (start, end)))
    {
        let cuts = view.cuts(0, key(start)..key(end), 1);
        assert!(cuts.is_sorted_by(|cut, next| cut < next));
        assert!(cuts.iter().all(|cut| (key(start)..key(end)).contains(&cut.to_vec())));
    }
}
