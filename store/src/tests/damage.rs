//! Damage to any file gives an error or does no harm. It never gives a wrong answer.

use super::{Subject, TINY, content, key, open};
use crate::{Batch, Directory, MemoryDirectory, Store, damaged_keys, is_damage};

/// A store with tables, and with some commits in its log.
fn filled() -> Subject {
    let mut subject = Subject::new(3, TINY);
    for _ in 0..40 {
        subject.commit_randomly(60);
        subject.store.tidy().unwrap();
    }
    subject.store.scrub().unwrap();
    for number in 0..3 {
        let mut batch = Batch::default();
        subject.set(&mut batch, 0, vec![number], Some(vec![1; 600].into()));
        subject.store.commit(batch).unwrap();
    }
    subject
}

fn copy(subject: &Subject) -> MemoryDirectory {
    subject.files.after_power_cut(|| true)
}

fn log_of(files: &MemoryDirectory) -> (String, usize) {
    files.sizes().into_iter().find(|(name, _)| name.ends_with(".log")).unwrap()
}

fn scrub(store: &Store) -> std::io::Result<()> {
    let mut scrub = store.scrub()?;
    while scrub.step()?.is_some() {}
    Ok(())
}

/// Tells whether the damage was noticed.
fn assert_right_or_refused(subject: &Subject, files: &MemoryDirectory) -> bool {
    let before = files.sizes();
    let store = match open(files, TINY) {
        Ok(store) => store,
        Err(error) => {
            assert!(is_damage(&error), "{error}");
            assert_eq!(files.sizes(), before);
            return true;
        }
    };
    let is_noticed = scrub(&store).is_err();
    match content(&store.view()) {
        Ok(found) => assert!(found == subject.expected),
        Err(error) => assert!(is_damage(&error) && is_noticed, "{error}"),
    }
    assert_eq!(store.damage().is_some(), is_noticed);
    is_noticed
}

#[test]
fn a_flipped_bit_is_noticed_wherever_it_matters() {
    let subject = filled();
    for (name, size) in subject.files.sizes() {
        for byte in (0..size).step_by(7) {
            let files = copy(&subject);
            files.damage(&name, |bytes| bytes[byte] ^= 1 << (byte % 8));
            let is_noticed = assert_right_or_refused(&subject, &files);
            // The file `commits` and the second frame of a commit are only there to show other damage.
            assert!(is_noticed || name == "commits" || name.ends_with(".log"), "{name} at {byte}");
        }
    }
}

#[test]
fn a_file_that_is_missing_cut_short_or_zeroed_is_noticed() {
    let subject = filled();
    for name in subject.files.sizes().into_keys().filter(|name| name != "commits") {
        let damages: [fn(&mut Vec<u8>); 3] =
            [|bytes| bytes.truncate(bytes.len() / 2), Vec::clear, |bytes| bytes.fill(0)];
        for damage in damages {
            let files = copy(&subject);
            files.damage(&name, damage);
            assert!(assert_right_or_refused(&subject, &files), "{name}");
        }
        let files = copy(&subject);
        files.remove(&name).unwrap();
        assert!(Store::exists(&files).unwrap());
        assert!(assert_right_or_refused(&subject, &files), "{name}");
    }
}

#[test]
fn decay_in_the_last_commit_is_no_tear_even_if_its_count_was_lost() {
    let subject = filled();
    let (log, size) = log_of(&subject.files);
    for byte in 0..size {
        let files = subject.files.after_power_cut(|| false);
        files.damage(&log, |bytes| bytes[byte] ^= 0x10);
        assert_right_or_refused(&subject, &files);
    }
}

#[test]
fn junk_behind_the_last_commit_is_a_tear() {
    let subject = filled();
    let files = copy(&subject);
    files.damage(&log_of(&files).0, |bytes| {
        bytes.extend((0..3000).map(|byte| (byte * 7 + 1) as u8))
    });
    assert!(!assert_right_or_refused(&subject, &files));
}

#[test]
fn a_scrub_mends_the_log_and_the_manifest_from_memory() {
    let subject = filled();
    for name in [log_of(&subject.files).0, "manifest".into()] {
        subject.files.damage(&name, |bytes| bytes.fill(0));
    }
    scrub(&subject.store).unwrap();
    assert!(!assert_right_or_refused(&subject, &copy(&subject)));
}

#[test]
fn a_store_with_a_damaged_table_still_takes_commits_and_merges_the_rest() {
    let mut subject = filled();
    let table = subject.files.sizes().into_keys().find(|name| name.ends_with(".table")).unwrap();
    subject.files.damage(&table, |bytes| bytes[0] ^= 1);
    scrub(&subject.store).unwrap_err();
    for _ in 0..300 {
        subject.commit_randomly(60);
        subject.store.tidy().unwrap();
    }
    assert!(subject.files.sizes().contains_key(&table));
    assert!(subject.files.sizes().len() < 100, "{} files", subject.files.sizes().len());
}

#[test]
fn a_read_that_failed_once_is_forgotten_when_a_later_scrub_finds_all_whole() {
    let subject = filled();
    let table = subject.files.sizes().into_keys().find(|name| name.ends_with(".table")).unwrap();
    let flip = || subject.files.damage(&table, |bytes| bytes[0] ^= 1);
    let mut earlier = subject.store.scrub().unwrap();
    flip();
    scrub(&subject.store).unwrap_err();
    flip();

    while earlier.step().unwrap().is_some() {}
    assert!(subject.store.damage().is_some());
    scrub(&subject.store).unwrap();
    assert_eq!(subject.store.damage(), None);
}

#[test]
fn an_error_names_the_damaged_keys_and_those_on_both_sides_can_be_read() {
    let options = crate::Options { buffer_bytes: 4 << 20, cache_bytes: 0 };
    let mut subject = Subject::new(0, options);
    let mut batch = Batch::default();
    for number in 0..5000 {
        subject.set(&mut batch, 0, key(number), Some(vec![1; 100].into()));
    }
    subject.store.commit(batch).unwrap();
    scrub(&subject.store).unwrap();
    let (table, size) = subject.files.sizes().into_iter().max_by_key(|(_, size)| *size).unwrap();

    for byte in [0, size / 3, size * 2 / 3] {
        let files = copy(&subject);
        files.damage(&table, |bytes| bytes[byte] ^= 1);
        let view = open(&files, options).unwrap().view();
        let count = |keys| {
            let entries = view.range(0, keys, false).parsed(|_, _| Ok(1));
            entries.sum::<std::io::Result<usize>>()
        };
        let error = count(vec![]..vec![u8::MAX]).unwrap_err();
        let keys = damaged_keys(&error).unwrap();
        let before = count(vec![]..keys.start().to_vec()).unwrap();
        let after = count([&keys.end()[..], &[0]].concat()..vec![u8::MAX]).unwrap();
        // A block of 4 KiB has at most 40 of these entries, and the range begins with the one before.
        assert!(before + after >= 5000 - 41, "{before} and {after}");
    }
}
