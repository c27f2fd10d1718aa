//! Clients that mix transactions, single-key requests and every kind of query on a few keys, and record
//! what they see.
//!
//! The search for a serial order would double with each unknown outcome, so all are settled first. A
//! transaction has an idempotency key and is repeated until it is answered, or else it also writes a mark
//! that tells afterwards whether it committed. A single put counts if its value was ever seen.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::{join, join_all};
use kruh_proto::{
    Condition, Content, Error, ErrorKind, Key, Live, Scalar, TableName, Version,
    client::{Answer, Operation},
    query::{Algorithm, Isolation, Query, QueryKind, Range, TopK},
    select::Select,
    txn::{Action, Add, Outcome, RequestId, Step, Transaction},
};
use tokio::time::sleep;

use super::history::{Event, Fact, KEYS, Value, is_strictly_serializable};
use crate::{
    client::{key, query, text},
    world::World,
};

const CLIENTS: usize = 4;
/// Each key's table and name.
const NAMES: [(&str, &str); KEYS] = [
    ("t", "x0"),
    ("t", "x1"),
    ("u", "x0"),
    ("u", "x1"),
    ("u", "xp1"),
    ("u", "xp2"),
    ("t", "xn"),
    ("u", "xn"),
];
/// The keys before these get a value of its own from each put. These are only added to.
const FIRST_COUNTER: usize = 6;
const UNDER_PREFIX: [usize; 2] = [4, 5];
/// A row that each table always has, since SQL refuses an empty one.
const ANCHOR: &str = "xa";

pub struct Traders<'a> {
    world: &'a World,
    uses_ids: bool,
    numbers: Cell<i64>,
    events: RefCell<Vec<Event>>,
    /// The last version and value that anyone saw of each key, for conditions to name.
    seen: RefCell<[Option<(Version, i64)>; KEYS]>,
    /// The transactions that have had no answer yet, and the single puts.
    open: RefCell<Vec<Trade>>,
    puts_in_doubt: RefCell<Vec<Event>>,
}

/// A transaction, and for each step what it shows if it passes, and if it fails.
struct Trade {
    start: Duration,
    transaction: Transaction,
    facts: Vec<(Vec<Fact>, Option<Fact>)>,
    keys: Vec<usize>,
}

fn step_on(place: usize, condition: Option<Condition>, action: Action) -> Step {
    let (table, name) = NAMES[place];
    Step { table: table.parse().unwrap(), key: key(name), condition, action }
}

fn number_in(live: &Live) -> i64 {
    text(&live.value).parse().unwrap()
}

impl<'a> Traders<'a> {
    pub fn new(world: &'a World, uses_ids: bool) -> Self {
        let (numbers, events, seen, open, puts_in_doubt) = Default::default();
        Self { world, uses_ids, numbers, events, seen, open, puts_in_doubt }
    }

    pub async fn prepare(&self, has_index: bool) {
        let anchor =
            |table: &str| Step { table: table.parse().unwrap(), ..super::put(ANCHOR, "0") };
        self.world
            .until(async || self.world.transact(0, vec![anchor("t"), anchor("u")]).await)
            .await;
        if has_index {
            self.world.index_table("u", &["_value"]).await;
        }
    }

    pub async fn during(&self, meanwhile: impl Future<Output = ()>) {
        let (world, is_over) = (self.world, Cell::new(false));
        let client = async || {
            let mut mark = self.next_number();
            while !is_over.get() {
                sleep(world.millis(1..150)).await;
                match world.random(0..10) {
                    0..4 => self.trade(&mut mark, &is_over).await,
                    4 => self.put().await,
                    _ => self.look().await,
                }
            }
        };
        let meanwhile = async {
            meanwhile.await;
            is_over.set(true);
        };
        join(meanwhile, join_all((0..CLIENTS).map(|_| client()))).await;
    }

    /// Learns the outcome of every transaction, once no write can be in doubt any more.
    pub async fn finish(&self) {
        let world = self.world;
        world.until_tidy().await;
        for trade in self.open.take() {
            if trade.transaction.id.is_some() {
                world.until(async || self.try_trade(&trade).await).await;
                continue;
            }
            let Some(Step { table, key, action: Action::Put(mark, _), .. }) =
                trade.transaction.steps.last()
            else {
                unreachable!("a transaction without an id ends with its mark")
            };
            let found = world.until(async || self.read(table.clone(), key.clone()).await).await;
            if found.is_some_and(|live| live.value == mark) {
                self.record(
                    trade.start,
                    trade.facts.into_iter().flat_map(|(facts, _)| facts).collect(),
                    true,
                );
            }
        }
        let start = world.now();
        let facts = world.until(async || self.read_together(&Vec::from_iter(0..KEYS)).await).await;
        self.record(start, facts, false);
    }

    /// Checks all that the clients saw, and that a watcher of table `t` saw only committed values. Returns the
    /// number of requests that were answered.
    pub fn check(&self, watched: &BTreeSet<(String, String)>) -> usize {
        let mut events = self.events.take();
        let mut first_seen = BTreeMap::new();
        for event in &events {
            for fact in &event.facts {
                if let Fact::Has(key @ ..FIRST_COUNTER, Some(value)) = *fact {
                    let seen = first_seen.entry((key, value)).or_insert(event.end);
                    *seen = event.end.min(*seen);
                }
            }
        }
        let written = |event: &Event| {
            let puts = event.facts.iter().filter_map(|fact| match *fact {
                Fact::Becomes(key, Some(value)) => Some((key, value)),
                _ => None,
            });
            puts.collect::<Vec<_>>()
        };
        let mut possible = BTreeSet::new();
        for put in self.puts_in_doubt.take() {
            let (key, value) = written(&put)[0];
            possible.insert((key, value));
            if first_seen.contains_key(&(key, value)) {
                events.push(Event { end: self.world.now(), ..put });
                continue;
            }
            // Nobody saw its value, but it may be why a later condition failed.
            events.retain(|event| {
                let may_explain = match event.facts.last() {
                    Some(Fact::Lacks(other, _)) => *other == key,
                    Some(Fact::AnyIsPresent(keys)) => keys.contains(&key),
                    _ => false,
                };
                !may_explain || event.end < put.start
            });
        }
        // A write has taken effect by the time that its value was seen, which narrows the search.
        for event in events.iter_mut().filter(|event| event.has_effect) {
            let values = written(event);
            let seen = values.iter().filter_map(|put| first_seen.get(put)).min();
            event.end = seen.map_or(event.end, |seen| event.end.min(*seen).max(event.start));
            possible.extend(values);
        }
        for (name, value) in watched {
            if let Some(key) = NAMES[..FIRST_COUNTER].iter().position(|other| *other == ("t", name))
            {
                assert!(
                    possible.contains(&(key, value.parse().unwrap())),
                    "a watch showed {name} = {value}"
                );
            }
        }
        assert!(
            is_strictly_serializable(&events),
            "no serial order explains:\n{}",
            describe(&events)
        );
        events.len()
    }

    async fn trade(&self, mark: &mut i64, is_over: &Cell<bool>) {
        let world = self.world;
        let mut trade = self.make_trade();
        if self.uses_ids && world.random(0..2) == 0 {
            trade.transaction.id = Some(RequestId::new(&self.next_number().to_be_bytes()).unwrap());
            while self.try_trade(&trade).await.is_err() {
                if is_over.get() {
                    return self.open.borrow_mut().push(trade);
                }
                sleep(world.millis(1..200)).await;
            }
            // A repeat must get the same answer, and so add nothing new to the history.
            if world.random(0..4) == 0 {
                let _ = self.try_repeat(&trade).await;
            }
            return;
        }
        let table = "marks".parse().unwrap();
        trade
            .transaction
            .steps
            .push(Step { table, ..super::put(&mark.to_string(), &self.next_number().to_string()) });
        // After "unavailable", a value of this transaction that anyone sees fails the check.
        if self
            .try_trade(&trade)
            .await
            .is_err_and(|error| error.kind() == ErrorKind::OutcomeUnknown)
        {
            self.open.borrow_mut().push(trade);
            *mark = self.next_number();
        }
    }

    fn make_trade(&self) -> Trade {
        let world = self.world;
        let mut trade = Trade {
            start: world.now(),
            transaction: Transaction::default(),
            facts: Vec::new(),
            keys: Vec::new(),
        };
        for _ in 0..world.pick(&[1, 1, 2, 2, 2, 3, 5]) {
            let place = world.random(0..KEYS as u64) as usize;
            // A version that was seen says nothing of a key that this transaction has written.
            let (condition, expected) = self.condition(place, !trade.keys.contains(&place));
            let mut passed = Vec::from_iter(expected.map(|value| Fact::Has(place, value)));
            let mut failed = expected.map(|value| Fact::Lacks(place, value));
            let step = match (world.random(0..12), place >= FIRST_COUNTER) {
                (0, _) => {
                    passed = UNDER_PREFIX.map(|key| Fact::Has(key, None)).into();
                    failed = Some(Fact::AnyIsPresent(UNDER_PREFIX.into()));
                    Step {
                        key: key("xp"),
                        ..step_on(UNDER_PREFIX[0], None, Action::CheckPrefixAbsent)
                    }
                }
                (1..4, _) => step_on(place, condition, Action::Get),
                (_, true) => {
                    let by = world.pick(&[-2, -1, 1, 1, 2]);
                    passed = vec![Fact::IsAtLeast(place, -by), Fact::Gains(place, by)];
                    failed = Some(Fact::IsBelow(place, -by));
                    let add =
                        Add { min: Some(Scalar::Integer(0)), ..Add::new(Scalar::Integer(by)) };
                    step_on(place, None, Action::Add(add.into()))
                }
                (4..7, false) => {
                    passed.push(Fact::Becomes(place, None));
                    step_on(place, condition, Action::Delete)
                }
                (_, false) => {
                    let value = self.next_number();
                    passed.push(Fact::Becomes(place, Some(value)));
                    step_on(place, condition, Action::Put(value.to_string().into(), None))
                }
            };
            trade.transaction.steps.push(step);
            trade.facts.push((passed, failed));
            trade.keys.push(place);
        }
        trade
    }

    /// Perhaps a condition, and the value that it asks for.
    fn condition(&self, place: usize, is_allowed: bool) -> (Option<Condition>, Option<Value>) {
        if place >= FIRST_COUNTER || !is_allowed || self.world.random(0..3) > 0 {
            return (None, None);
        }
        let (version, value) = self.seen.borrow()[place].unzip();
        (Some(version.map_or(Condition::Absent, Condition::Version)), Some(value))
    }

    /// Records the transaction, unless it has had no answer.
    async fn try_trade(&self, trade: &Trade) -> Result<(), Error> {
        let (facts, has_effect) = self.facts_of(trade).await?;
        self.record(trade.start, facts, has_effect);
        Ok(())
    }

    async fn try_repeat(&self, trade: &Trade) -> Result<(), Error> {
        let (facts, _) = self.facts_of(trade).await?;
        let is_recorded = self
            .events
            .borrow()
            .iter()
            .any(|event| event.start == trade.start && event.facts == facts);
        assert!(is_recorded, "a repeat had another answer: {facts:?}");
        Ok(())
    }

    async fn facts_of(&self, trade: &Trade) -> Result<(Vec<Fact>, bool), Error> {
        let mut facts = Vec::new();
        let outcomes = match self.world.commit(self.host(), trade.transaction.clone()).await {
            Ok(outcomes) => outcomes,
            Err(error) if error.kind() == ErrorKind::ConditionFailed => {
                let failed = error.step().unwrap();
                facts.extend(trade.facts[..failed].iter().flat_map(|(passed, _)| passed.clone()));
                facts.push(trade.facts[failed].1.clone().expect("only a condition fails"));
                return Ok((facts, false));
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown) =>
            {
                return Err(error);
            }
            Err(error) => panic!("a transaction failed: {error}"),
        };
        for (((passed, _), &place), outcome) in trade.facts.iter().zip(&trade.keys).zip(outcomes) {
            facts.extend(passed.clone());
            match outcome {
                // A get may show this transaction's own write, which a later step replaces.
                Outcome::Found(found) => {
                    facts.push(Fact::Has(place, found.as_ref().map(number_in)))
                }
                Outcome::Added(_, Scalar::Integer(sum)) => facts.push(Fact::Has(place, Some(sum))),
                _ => {}
            }
        }
        Ok((facts, true))
    }

    async fn put(&self) {
        let place = self.world.random(0..FIRST_COUNTER as u64) as usize;
        let (start, value) = (self.world.now(), self.next_number());
        let (condition, expected) = self.condition(place, true);
        let Step { table, key, .. } = step_on(place, None, Action::Get);
        let write = Operation::Write {
            table,
            key,
            content: Content::Value(value.to_string().into()),
            condition,
            expiry: None,
        };
        let mut facts = Vec::from_iter(expected.map(|value| Fact::Has(place, value)));
        facts.push(Fact::Becomes(place, Some(value)));
        match self.world.ask(self.host(), write).await.map_err(|error| error.kind()) {
            Ok(_) => self.record(start, facts, true),
            Err(ErrorKind::ConditionFailed) => {
                self.record(start, vec![Fact::Lacks(place, expected.unwrap())], false)
            }
            Err(ErrorKind::OutcomeUnknown) => self.puts_in_doubt.borrow_mut().push(Event {
                start,
                end: start,
                facts,
                has_effect: true,
            }),
            Err(kind) => assert_eq!(kind, ErrorKind::Unavailable),
        }
    }

    /// One read, of any kind.
    async fn look(&self) {
        let (world, host, start) = (self.world, self.host(), self.world.now());
        let place = world.random(0..KEYS as u64) as usize;
        let by_value = Range {
            by: Some("_value".to_owned()),
            reverse: world.random(0..2) == 0,
            ..Range::default()
        };
        let top_k = TopK {
            k: 100,
            by: world.pick(&["_value", "_value * 2"]).to_owned(),
            ascending: false,
            algorithm: Algorithm::Auto,
        };
        let facts = match world.random(0..10) {
            0..3 => self.read_one(place).await,
            3 => {
                self.read_together(&[
                    place,
                    world.random(0..KEYS as u64) as usize,
                    (place + 3) % KEYS,
                ])
                .await
            }
            4 => {
                self.query(
                    host,
                    world.pick(&["t", "u"]),
                    QueryKind::Range(Range::default()),
                    Isolation::Snapshot,
                )
                .await
            }
            5 => self.query(host, "u", QueryKind::Range(by_value), Isolation::Snapshot).await,
            6 => self.query(host, "u", QueryKind::TopK(top_k), Isolation::Snapshot).await,
            7 | 8 => self.join_tables(host).await,
            _ => return self.look_twice(host, by_value).await,
        };
        self.record_read(start, world.now(), facts);
    }

    /// Two queries that share a snapshot show the moment at which it was taken.
    async fn look_twice(&self, host: usize, by_value: Range) {
        let (world, start) = (self.world, self.world.now());
        let Ok(snapshot) = world.open_snapshot(host).await else { return };
        let end = world.now();
        let first = self.query(host, "t", QueryKind::Range(Range::default()), snapshot).await;
        sleep(world.millis(0..400)).await;
        let second = self.query(host, "u", QueryKind::Range(by_value), snapshot).await;
        world.close_snapshot(host, snapshot).await;
        self.record_read(start, end, first.and_then(|first| Ok([first, second?].concat())));
    }

    async fn read(&self, table: TableName, key: Key) -> Result<Option<Live>, Error> {
        match self.world.ask(self.host(), Operation::Get { table, key, stale: false }).await? {
            Answer::Value(found) => Ok(found),
            other => panic!("{other:?}"),
        }
    }

    async fn read_one(&self, place: usize) -> Result<Vec<Fact>, Error> {
        let Step { table, key, .. } = step_on(place, None, Action::Get);
        Ok(vec![self.saw(place, self.read(table, key).await?)])
    }

    async fn read_together(&self, places: &[usize]) -> Result<Vec<Fact>, Error> {
        let steps = places.iter().map(|&place| step_on(place, None, Action::Get)).collect();
        let fact = |(&place, outcome)| match outcome {
            Outcome::Found(found) => self.saw(place, found),
            other => panic!("{other:?}"),
        };
        Ok(places.iter().zip(self.world.transact(self.host(), steps).await?).map(fact).collect())
    }

    async fn query(
        &self,
        host: usize,
        table: &str,
        kind: QueryKind,
        isolation: Isolation,
    ) -> Result<Vec<Fact>, Error> {
        let rows = self
            .world
            .rows(host, &Query { table: table.parse().unwrap(), isolation, ..query(kind) })
            .await?;
        let values: BTreeMap<_, _> =
            rows.iter().map(|row| (text(&row.place.key), text(&row.value))).collect();
        assert!(values.len() == rows.len() && values.contains_key(ANCHOR), "{rows:?}");
        Ok(facts_of_table(table, |name| values.get(name).map(|value| value.parse().unwrap())))
    }

    async fn join_tables(&self, host: usize) -> Result<Vec<Fact>, Error> {
        let of_t = self.world.pick(&["t._key LIKE 'x%'", "t._key IN ('x0', 'x1', 'xa', 'xn')"]);
        let of_u = self.world.pick(&["", " AND u._value >= 0"]);
        let sql = format!("SELECT t._key, t._value, u._key, u._value FROM t, u WHERE {of_t}{of_u}");
        let rows = self.world.sql(host, Select { sql, ..Select::default() }).await?.rows;
        let value = |column: usize, name: &str| {
            let row =
                rows.iter().find(|row| row[column] == Scalar::Text(name.to_owned().into()))?;
            row[column + 1].exact_integer()?.try_into().ok()
        };
        Ok([facts_of_table("t", |name| value(0, name)), facts_of_table("u", |name| value(2, name))]
            .concat())
    }

    fn saw(&self, place: usize, found: Option<Live>) -> Fact {
        self.seen.borrow_mut()[place] = found.as_ref().map(|live| (live.version, number_in(live)));
        Fact::Has(place, found.as_ref().map(number_in))
    }

    fn record_read(&self, start: Duration, end: Duration, facts: Result<Vec<Fact>, Error>) {
        match facts {
            Ok(facts) => {
                self.events.borrow_mut().push(Event { start, end, facts, has_effect: false })
            }
            Err(error) => assert!(
                matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown),
                "{error}"
            ),
        }
    }

    fn record(&self, start: Duration, facts: Vec<Fact>, has_effect: bool) {
        self.events.borrow_mut().push(Event { start, end: self.world.now(), facts, has_effect });
    }

    fn host(&self) -> usize {
        self.world.chosen(self.world.random(0..u64::MAX))
    }

    fn next_number(&self) -> i64 {
        self.numbers.update(|number| number + 1);
        self.numbers.get()
    }
}

fn facts_of_table(table: &str, value_of: impl Fn(&str) -> Value) -> Vec<Fact> {
    let keys = NAMES.iter().enumerate().filter(|(_, (its_table, _))| *its_table == table);
    keys.map(|(place, (_, name))| Fact::Has(place, value_of(name))).collect()
}

fn describe(events: &[Event]) -> String {
    let mut events = events.to_vec();
    events.sort_by_key(|event| event.start);
    let line = |Event { start, end, facts, has_effect }| {
        format!("{start:.3?} to {end:.3?}, effect {has_effect}: {facts:?}\n")
    };
    events.into_iter().map(line).collect()
}
