use std::convert::Infallible;

use futures::executor::block_on;
use proptest::{
    collection::vec,
    option,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;

/// Each item's value in each list, and whether it passes the filter.
type Table = Vec<(Vec<Option<i32>>, bool)>;

struct Memory<'a> {
    table: &'a Table,
    score: Ceiling<'a>,
    unread: Vec<Vec<Item>>,
    /// How many items beyond those wanted a read brings.
    surplus: usize,
    looked_up: Vec<usize>,
}

fn key(item: usize) -> Key {
    Key::new(&[item as u8]).unwrap()
}

impl<'a> Memory<'a> {
    fn new(table: &'a Table, lists: usize, score: Ceiling<'a>, surplus: usize) -> Self {
        let list = |list: usize| {
            let item = |at: usize| Some(Item { key: key(at), value: table[at].0[list]?.into() });
            let mut items: Vec<_> = (0..table.len()).filter_map(item).collect();
            items.sort_by(|left, right| right.value.total_cmp(&left.value));
            items
        };
        Self {
            table,
            score,
            unread: (0..lists).map(list).collect(),
            surplus,
            looked_up: Vec::new(),
        }
    }

    fn score(&self, item: usize) -> Option<f64> {
        let (values, passes) = &self.table[item];
        let values: Option<Vec<_>> =
            values[..self.count()].iter().map(|value| value.map(f64::from)).collect();
        values.filter(|_| *passes).map(|values| (self.score)(&values))
    }

    fn best(&self, items: impl Iterator<Item = usize>, k: usize) -> Vec<usize> {
        let mut scored: Vec<_> =
            items.filter_map(|item| Some((-self.score(item)?, item))).collect();
        scored.sort_by(|left, right| left.partial_cmp(right).unwrap());
        scored.into_iter().take(k).map(|(_, item)| item).collect()
    }

    fn check(&self, k: usize) {
        assert_eq!(self.best(self.looked_up.iter().copied(), k), self.best(0..self.table.len(), k));
    }
}

impl Lists for Memory<'_> {
    type Error = Infallible;

    fn count(&self) -> usize {
        self.unread.len()
    }

    async fn read(&mut self, wanted: &[usize]) -> Result<Vec<Vec<Item>>, Infallible> {
        let page = |(unread, wanted): (&mut Vec<Item>, &usize)| {
            unread.drain(..unread.len().min(wanted + self.surplus)).collect()
        };
        Ok(self.unread.iter_mut().zip(wanted).map(page).collect())
    }

    async fn look_up(&mut self, keys: &[Key]) -> Result<Vec<Option<f64>>, Infallible> {
        let items = || keys.iter().map(|key| usize::from(key.bytes()[0]));
        assert!(!items().any(|item| self.looked_up.contains(&item)), "an item was looked up twice");
        self.looked_up.extend(items());
        Ok(items().map(|item| self.score(item)).collect())
    }
}

/// The depths of TA and BPA, once each has given the answer of a full sort.
fn depths(table: &Table, lists: usize, score: Ceiling, k: usize, surplus: usize) -> [usize; 2] {
    let [mut ta, mut bpa] =
        [(); 2].map(|()| Reader::new(Memory::new(table, lists, score, surplus), k));
    let (Ok(ta_depth), Ok(bpa_depth)) =
        (block_on(ta::run(&mut ta, score)), block_on(bpa::run(&mut bpa, score)));
    ta.lists.check(k);
    bpa.lists.check(k);
    [ta_depth, bpa_depth]
}

fn tables() -> impl Strategy<Value = Table> {
    let table = |spread: i32| {
        vec((vec(option::weighted(0.95, -spread..=spread), 3), prop::bool::weighted(0.8)), 0..120)
    };
    prop_oneof![table(1), table(5), table(1000)]
}

proptest! {
    #![proptest_config(Config { cases: 600, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn each_gives_the_answer_of_a_full_sort(
        table in tables(),
        weights in vec(prop_oneof![Just(0.0), Just(0.1), Just(1.0), Just(7.0)], 1..=3),
        constant in -50..50,
        k in prop_oneof![0..6_usize, 0..150_usize],
        surplus in 0..20_usize,
    ) {
        let sum = |values: &[f64]| values.iter().zip(&weights).map(|(value, weight)| value * weight).sum::<f64>() + f64::from(constant);
        let least = |values: &[f64]| values.iter().copied().fold(f64::INFINITY, f64::min);
        for score in [&sum as Ceiling, &least] {
            let [ta, bpa] = depths(&table, weights.len(), score, k, surplus);
            prop_assert!(bpa <= ta);
            prop_assert_eq!([ta, bpa], depths(&table, weights.len(), score, k, 0), "pages changed a depth");
        }
        let mut reader = Reader::new(Memory::new(&table, weights.len(), &sum, surplus), k);
        let Ok(phases) = block_on(tput::run(&mut reader, &sum, &weights));
        reader.lists.check(k);
        prop_assert!(reader.lists.looked_up.len() <= weights.len() * phases.top + phases.looked_up);
    }
}

#[test]
fn each_saves_what_its_paper_says() {
    // The six best items lead both lists, in opposite orders, and a gap parts them from the others.
    let leaders = (0..6).map(|item| [1000 + item + i32::from(item == 5), 1005 - item]);
    let others = (0..200).map(|item| [item * 37 % 200 * 5, item * 5]);
    let table: Table =
        leaders.chain(others).map(|values| (values.map(Some).into(), true)).collect();
    let sum = |values: &[f64]| values.iter().sum();
    assert_eq!(depths(&table, 2, &sum, 2, 0), [4, 3]);

    let mut reader = Reader::new(Memory::new(&table, 2, &sum, 0), 10);
    let Ok(phases) = block_on(tput::run(&mut reader, &sum, &[1.0, 1.0]));
    reader.lists.check(10);
    assert!(
        phases.top == 10 && 0 < phases.looked_up && phases.looked_up < phases.candidates,
        "{phases:?}"
    );
}
