//! Sends each kind of request, and has the checker verify its answer.

use kruh_client::{Condition, ErrorKind, Range, Record, Table, Version};
use rand_distr::{Distribution as _, Zipf};

use super::{
    args::{Bench, Distribution, SCAN_KEYS},
    checker::{Checker, Floor},
};
use crate::failure::{Exit, Failure};

const ZIPF_EXPONENT: f64 = 0.99;

#[derive(Clone, Copy)]
pub enum Request {
    Get,
    Put,
    Scan,
    Modify,
}

impl From<Request> for Operation {
    fn from(request: Request) -> Self {
        match request {
            Request::Get => Self::Get,
            Request::Put => Self::Put,
            Request::Scan => Self::Scan,
            Request::Modify => Self::Modify,
        }
    }
}

/// A row of the results.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Load,
    Get,
    Put,
    Scan,
    Modify,
    /// A modification that another client got in ahead of.
    Conflict,
}

pub struct Requests {
    table: Table,
    checker: Checker,
    keys: usize,
    zipf: Option<Zipf<f64>>,
    is_stale: bool,
}

fn key_name(key: usize) -> String {
    format!("key{key:08}")
}

fn wrong_answer(key: usize) -> impl Fn(String) -> Failure {
    move |fault| Failure::new(Exit::WrongAnswer, format!("wrong answer: {} {fault}", key_name(key)))
}

impl Requests {
    pub fn new(table: Table, args: &Bench) -> Self {
        let zipf = match args.distribution {
            Distribution::Uniform => None,
            Distribution::Zipf => {
                Some(Zipf::new(args.keys as f64, ZIPF_EXPONENT).expect("there are keys"))
            }
        };
        let checker = Checker::new(args.keys, args.value_size);
        Self { table, checker, keys: args.keys, zipf, is_stale: args.stale }
    }

    pub async fn load(&self, keys: std::ops::Range<usize>) -> Result<(), Failure> {
        Ok(self.table.put_many(keys.map(|key| (key_name(key), self.checker.value(key, 0)))).await?)
    }

    pub async fn drop_table(&self, progress: impl FnMut(u64)) -> Result<(), Failure> {
        self.table.drop_table(progress).await?;
        Ok(())
    }

    /// Runs the request on a random key, and tells which operation it counts as.
    pub async fn run(&self, request: Request) -> Result<Operation, Failure> {
        let key = match &self.zipf {
            Some(zipf) => zipf.sample(&mut rand::rng()) as usize - 1,
            None => rand::random_range(0..self.keys),
        };
        match request {
            Request::Get if self.is_stale => self.get_stale(key).await.map(|()| Operation::Get),
            Request::Get => self.get(key).await.map(|_| Operation::Get),
            Request::Put => self.put(key).await.map(|()| Operation::Put),
            Request::Scan => {
                let first = key.min(self.keys.saturating_sub(SCAN_KEYS));
                self.scan(first).await.map(|()| Operation::Scan)
            }
            Request::Modify => self.modify(key).await,
        }
    }

    async fn get(&self, key: usize) -> Result<Version, Failure> {
        let floor = self.checker.floor(key);
        let record = self.table.get(key_name(key)).await?;
        self.check(key, floor, record.as_ref())
    }

    /// A replica that lags may lack the key.
    async fn get_stale(&self, key: usize) -> Result<(), Failure> {
        let Some(record) = self.table.get_stale(key_name(key)).await? else { return Ok(()) };
        self.checker.check_value(key, &record.value).map(drop).map_err(wrong_answer(key))
    }

    async fn put(&self, key: usize) -> Result<(), Failure> {
        let floor = self.checker.floor(key);
        let write = self.checker.next_write();
        let version = self.table.put(key_name(key), self.checker.value(key, write)).await?;
        self.checker.check_write(key, floor, version, write).map_err(wrong_answer(key))
    }

    async fn modify(&self, key: usize) -> Result<Operation, Failure> {
        let read = self.get(key).await?;
        let floor = self.checker.floor(key);
        let write = self.checker.next_write();
        let value = self.checker.value(key, write);
        let version = match self.table.put_if(key_name(key), value, Condition::Version(read)).await
        {
            Err(error) if error.kind() == ErrorKind::ConditionFailed => {
                return Ok(Operation::Conflict);
            }
            written => written?,
        };
        self.checker.check_successor(key, read, version).map_err(wrong_answer(key))?;
        self.checker.check_write(key, floor, version, write).map_err(wrong_answer(key))?;
        Ok(Operation::Modify)
    }

    async fn scan(&self, first: usize) -> Result<(), Failure> {
        let keys = first..self.keys.min(first + SCAN_KEYS);
        let floors: Vec<_> = keys.clone().map(|key| self.checker.floor(key)).collect();
        let range = Range::all().start(key_name(first)).end(key_name(keys.end - 1));
        let mut records = self.table.range(range).collect().await?.into_iter();
        for (key, floor) in keys.zip(floors) {
            let record = records.next().filter(|record| record.key == key_name(key));
            self.check(key, floor, record.as_ref())?;
        }
        if records.next().is_some() {
            return Err(wrong_answer(first)("starts a range with a record too many".to_owned()));
        }
        Ok(())
    }

    fn check(&self, key: usize, floor: Floor, found: Option<&Record>) -> Result<Version, Failure> {
        let found = found.map(|record| (record.version, &record.value[..]));
        self.checker.check_read(key, floor, found).map_err(wrong_answer(key))
    }
}
