//! Makes values that tell whether they are whole, and remembers how new each key is known to be.

use std::cell::Cell;

use kruh_client::{Bytes, Version};
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

/// The key's number and the write's. The rest of a value follows from them.
pub const HEADER_BYTES: usize = 16;

/// The latest write of a key that has been acknowledged or read: its version and its number.
pub type Floor = Option<(Version, u64)>;

pub struct Ledger {
    value_bytes: usize,
    /// The load is write 0.
    last_write: Cell<u64>,
    floors: Vec<Cell<Floor>>,
    /// The version that each key's last conditional write replaced.
    won_on: Vec<Cell<Option<Version>>>,
}

impl Ledger {
    pub fn new(keys: usize, value_bytes: usize) -> Self {
        let (floors, won_on) = (vec![Cell::new(None); keys], vec![Cell::new(None); keys]);
        Self { value_bytes, last_write: Cell::new(0), floors, won_on }
    }

    pub fn next_write(&self) -> u64 {
        self.last_write.update(|last| last + 1);
        self.last_write.get()
    }

    /// No store can compress it.
    pub fn value(&self, key: usize, write: u64) -> Bytes {
        let mut value = vec![0; self.value_bytes];
        Xoshiro256PlusPlus::seed_from_u64((key as u64).rotate_left(40) ^ write)
            .fill_bytes(&mut value);
        value[..8].copy_from_slice(&(key as u64).to_be_bytes());
        value[8..HEADER_BYTES].copy_from_slice(&write.to_be_bytes());
        value.into()
    }

    /// Taken before a request is sent. Its answer must be no older.
    pub fn floor(&self, key: usize) -> Floor {
        self.floors[key].get()
    }

    pub fn check_write(
        &self,
        key: usize,
        floor: Floor,
        written: (Version, u64),
    ) -> Result<(), String> {
        match floor {
            Some((known, _)) if written.0 <= known => {
                Err(format!("was written with version {}, after {known}", written.0))
            }
            _ => {
                self.raise(key, written);
                Ok(())
            }
        }
    }

    /// A conditional write on `read` has won, so no other may lie between the two, or have won on it.
    pub fn check_successor(
        &self,
        key: usize,
        read: Version,
        written: Version,
    ) -> Result<(), String> {
        let rival = self
            .floor(key)
            .map(|(known, _)| known)
            .filter(|known| read < *known && *known < written);
        let last_won_on = self.won_on[key].replace(Some(read));
        match rival.is_some() || last_won_on == Some(read) {
            true => Err(format!("took a put on version {read}, which another write had replaced")),
            false => Ok(()),
        }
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
                self.raise(key, (version, write));
                Ok(version)
            }
        }
    }

    /// Gives the number of the write.
    pub fn check_value(&self, key: usize, value: &[u8]) -> Result<u64, String> {
        let write =
            value.get(8..).and_then(<[u8]>::first_chunk).map(|write| u64::from_be_bytes(*write));
        write
            .filter(|&write| write <= self.last_write.get() && self.value(key, write) == value)
            .ok_or_else(|| "has a value that was never written".to_owned())
    }

    fn raise(&self, key: usize, seen: (Version, u64)) {
        self.floors[key].update(|floor| floor.max(Some(seen)));
    }
}

#[test]
fn it_notices_a_read_that_is_old_damaged_misplaced_or_missing() {
    let ledger = Ledger::new(2, 40);
    let [old, new] = ["1.1.1", "1.1.2"].map(|version| version.parse::<Version>().unwrap());
    let (loaded, written) = (ledger.value(0, 0), ledger.value(0, ledger.next_write()));
    ledger.check_write(0, None, (new, 1)).unwrap();
    let read = |floor, version, value: &[u8]| ledger.check_read(0, floor, Some((version, value)));
    let floor = ledger.floor(0);
    assert_eq!(read(floor, new, &written), Ok(new));
    // This read began before the write was acknowledged.
    assert_eq!(read(None, old, &loaded), Ok(old));
    assert_eq!(ledger.floor(0), floor);

    assert!(read(floor, old, &loaded).unwrap_err().contains("after 1.1.2"));
    assert!(read(floor, new, &loaded).unwrap_err().contains("another write's value"));
    let damaged = [&written[..39], &[!written[39]]].concat();
    for value in [&damaged[..], &written[..20], &[], &ledger.value(1, 1), &ledger.value(0, 2)] {
        assert!(read(floor, new, value).unwrap_err().contains("never written"));
    }
    assert!(ledger.check_read(0, floor, None).is_err());
    assert!(ledger.check_write(0, floor, (new, 2)).is_err());
}

#[test]
fn it_notices_a_lost_update_whichever_answer_comes_first() {
    let [read, first, second] =
        ["1.1.1", "1.1.2", "1.1.3"].map(|it| it.parse::<Version>().unwrap());
    for [early, late] in [[first, second], [second, first]] {
        let ledger = Ledger::new(1, 16);
        assert_eq!(ledger.check_successor(0, read, early), Ok(()));
        ledger.check_write(0, None, (early, 1)).unwrap();
        assert!(ledger.check_successor(0, read, late).is_err());
    }
}
