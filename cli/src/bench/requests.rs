//! Sends each kind of request, and holds its answer against the ledger.

use kruh_client::{Condition, ErrorKind, Range, Record, Table, Version};
use rand_distr::{Distribution as _, Zipf};

use super::{
    args::{Bench, Distribution, SCAN_KEYS},
    ledger::{Floor, Ledger},
};
use crate::failure::{Exit, Failure};

const ZIPF_EXPONENT: f64 = 0.99;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Load,
    Get,
    Put,
    Scan,
    Modify,
}

pub struct Requests {
    table: Table,
    ledger: Ledger,
    keys: usize,
    zipf: Option<Zipf<f64>>,
    is_stale: bool,
}

fn name(key: usize) -> String {
    format!("key{key:08}")
}

fn wrong(key: usize) -> impl Fn(String) -> Failure {
    move |fault| Failure::new(Exit::WrongAnswer, format!("wrong answer: {} {fault}", name(key)))
}

impl Requests {
    pub fn new(table: Table, args: &Bench) -> Self {
        let zipf = match args.distribution {
            Distribution::Uniform => None,
            Distribution::Zipf => {
                Some(Zipf::new(args.keys as f64, ZIPF_EXPONENT).expect("there are keys"))
            }
        };
        let ledger = Ledger::new(args.keys, args.value_size);
        Self { table, ledger, keys: args.keys, zipf, is_stale: args.stale }
    }

    pub async fn load(&self, keys: std::ops::Range<usize>) -> Result<(), Failure> {
        Ok(self.table.put_many(keys.map(|key| (name(key), self.ledger.value(key, 0)))).await?)
    }

    pub async fn delete(&self, key: usize) -> Result<(), Failure> {
        Ok(self.table.delete(name(key)).await?)
    }

    pub async fn run(&self, operation: Operation) -> Result<(), Failure> {
        let key = match &self.zipf {
            Some(zipf) => zipf.sample(&mut rand::rng()) as usize - 1,
            None => rand::random_range(0..self.keys),
        };
        match operation {
            Operation::Load => self.load(key..key + 1).await,
            Operation::Get if self.is_stale => self.get_stale(key).await,
            Operation::Get => self.get(key).await.map(drop),
            Operation::Put => self.put(key, None).await,
            Operation::Scan => self.scan(key.min(self.keys.saturating_sub(SCAN_KEYS))).await,
            Operation::Modify => self.put(key, Some(self.get(key).await?)).await,
        }
    }

    async fn get(&self, key: usize) -> Result<Version, Failure> {
        let floor = self.ledger.floor(key);
        self.check(key, floor, self.table.get(name(key)).await?.as_ref())
    }

    /// A replica that lags may lack the key.
    async fn get_stale(&self, key: usize) -> Result<(), Failure> {
        let Some(record) = self.table.get_stale(name(key)).await? else { return Ok(()) };
        self.ledger.check_value(key, &record.value).map(drop).map_err(wrong(key))
    }

    /// Losing the race for the key is an answer like any other.
    async fn put(&self, key: usize, if_version: Option<Version>) -> Result<(), Failure> {
        let (floor, write) = (self.ledger.floor(key), self.ledger.next_write());
        let value = self.ledger.value(key, write);
        let written = match if_version {
            Some(version) => self.table.put_if(name(key), value, Condition::Version(version)).await,
            None => self.table.put(name(key), value).await,
        };
        match (written, if_version.zip(floor)) {
            (Err(error), _) if error.kind() == ErrorKind::ConditionFailed => Ok(()),
            (Ok(_), Some((expected, (known, _)))) if expected < known => {
                Err(wrong(key)(format!("took a put on version {expected}, after {known}")))
            }
            (written, _) => {
                self.ledger.check_write(key, floor, (written?, write)).map_err(wrong(key))
            }
        }
    }

    async fn scan(&self, first: usize) -> Result<(), Failure> {
        let keys = first..self.keys.min(first + SCAN_KEYS);
        let floors: Vec<_> = keys.clone().map(|key| self.ledger.floor(key)).collect();
        let range = Range::all().start(name(first)).end(name(keys.end - 1));
        let mut records = self.table.range(range).collect().await?.into_iter();
        for (key, floor) in keys.zip(floors) {
            self.check(
                key,
                floor,
                records.next().filter(|record| record.key == name(key)).as_ref(),
            )?;
        }
        let extra = || wrong(first)("starts a range with a record too many".to_owned());
        records.next().map_or(Ok(()), |_| Err(extra()))
    }

    fn check(&self, key: usize, floor: Floor, found: Option<&Record>) -> Result<Version, Failure> {
        let found = found.map(|record| (record.version, &record.value[..]));
        self.ledger.check_read(key, floor, found).map_err(wrong(key))
    }
}
