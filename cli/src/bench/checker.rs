//! Checks a benchmark's answers. The checker makes values whose damage shows, and remembers how new
//! each key is known to be.

use std::cell::Cell;

use kruh_client::{Bytes, Version};
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

/// A value starts with the key's number and the write's. The rest of a value follows from them.
pub const HEADER_BYTES: usize = 16;

/// The latest write of a key that has been acknowledged or read: its version and its number.
pub type Floor = Option<(Version, u64)>;

pub struct Checker {
    value_bytes: usize,
    /// The number of the latest write. The initial load is write 0.
    last_write: Cell<u64>,
    floors: Vec<Cell<Floor>>,
    /// The version that each key's last conditional write replaced.
    won_on: Vec<Cell<Option<Version>>>,
}

impl Checker {
    pub fn new(keys: usize, value_bytes: usize) -> Self {
        Self {
            value_bytes,
            last_write: Cell::new(0),
            floors: vec![Cell::new(None); keys],
            won_on: vec![Cell::new(None); keys],
        }
    }

    pub fn next_write(&self) -> u64 {
        self.last_write.update(|last| last + 1);
        self.last_write.get()
    }

    /// The value of a write. The bytes are pseudo-random, so that no store can compress them.
    pub fn value(&self, key: usize, write: u64) -> Bytes {
        let mut value = vec![0; self.value_bytes];
        Xoshiro256PlusPlus::seed_from_u64((key as u64).rotate_left(40) ^ write)
            .fill_bytes(&mut value);
        value[..8].copy_from_slice(&(key as u64).to_be_bytes());
        value[8..HEADER_BYTES].copy_from_slice(&write.to_be_bytes());
        value.into()
    }

    /// The floor is taken before a request is sent, and the answer must be no older.
    pub fn floor(&self, key: usize) -> Floor {
        self.floors[key].get()
    }

    pub fn check_write(
        &self,
        key: usize,
        floor: Floor,
        version: Version,
        write: u64,
    ) -> Result<(), String> {
        if let Some((known, _)) = floor
            && version <= known
        {
            return Err(format!("was written with version {version}, after {known}"));
        }
        self.raise_floor(key, version, write);
        Ok(())
    }

    /// A conditional write on `read` has won, so no other may lie between the two, or have won on
    /// it.
    pub fn check_successor(
        &self,
        key: usize,
        read: Version,
        written: Version,
    ) -> Result<(), String> {
        let has_write_between =
            self.floor(key).is_some_and(|(known, _)| read < known && known < written);
        let last_won_on = self.won_on[key].replace(Some(read));
        if has_write_between || last_won_on == Some(read) {
            return Err(format!("took a put on version {read}, which another write had replaced"));
        }
        Ok(())
    }

    pub fn check_read(
        &self,
        key: usize,
        floor: Floor,
        found: Option<(Version, &[u8])>,
    ) -> Result<Version, String> {
        let (version, value) = found.ok_or("is missing")?;
        let write = self.check_value(key, value)?;
        match floor {
            Some((known, _)) if version < known => {
                Err(format!("was read at version {version}, after {known}"))
            }
            Some((known, known_write)) if (version == known) != (write == known_write) => {
                Err(format!("has another write's value at version {version}"))
            }
            _ => {
                self.raise_floor(key, version, write);
                Ok(version)
            }
        }
    }

    /// Returns the number of the write that `value` comes from.
    pub fn check_value(&self, key: usize, value: &[u8]) -> Result<u64, String> {
        if let Some(number) = value.get(8..).and_then(<[u8]>::first_chunk) {
            let write = u64::from_be_bytes(*number);
            if write <= self.last_write.get() && self.value(key, write) == value {
                return Ok(write);
            }
        }
        Err("has a value that was never written".to_owned())
    }

    fn raise_floor(&self, key: usize, version: Version, write: u64) {
        self.floors[key].update(|floor| floor.max(Some((version, write))));
    }
}

#[test]
fn it_notices_a_read_that_is_old_damaged_misplaced_or_missing() {
    let checker = Checker::new(2, 40);
    let [old, new] = ["1.1.1", "1.1.2"].map(|version| version.parse::<Version>().unwrap());
    let loaded = checker.value(0, 0);
    let written = checker.value(0, checker.next_write());
    checker.check_write(0, None, new, 1).unwrap();
    let read = |floor, version, value: &[u8]| checker.check_read(0, floor, Some((version, value)));
    let floor = checker.floor(0);
    assert_eq!(read(floor, new, &written), Ok(new));
    // This read began before the write was acknowledged.
    assert_eq!(read(None, old, &loaded), Ok(old));
    assert_eq!(checker.floor(0), floor);

    assert!(read(floor, old, &loaded).unwrap_err().contains("after 1.1.2"));
    assert!(read(floor, new, &loaded).unwrap_err().contains("another write's value"));
    let damaged = [&written[..39], &[!written[39]]].concat();
    for value in [&damaged[..], &written[..20], &[], &checker.value(1, 1), &checker.value(0, 2)] {
        assert!(read(floor, new, value).unwrap_err().contains("never written"));
    }
    assert!(checker.check_read(0, floor, None).is_err());
    assert!(checker.check_write(0, floor, new, 2).is_err());
}

#[test]
fn it_notices_a_lost_update_whichever_answer_comes_first() {
    let [read, first, second] =
        ["1.1.1", "1.1.2", "1.1.3"].map(|version| version.parse::<Version>().unwrap());
    for [early, late] in [[first, second], [second, first]] {
        let checker = Checker::new(1, 16);
        assert_eq!(checker.check_successor(0, read, early), Ok(()));
        checker.check_write(0, None, early, 1).unwrap();
        assert!(checker.check_successor(0, read, late).is_err());
    }
}
