//! Uses an index on `_value` while faults strike, and checks each answer against two scans.

use std::{cell::Cell, collections::BTreeSet};

use futures::future::{join_all, join3};
use kruh_proto::{
    Error,
    query::{Algorithm, QueryKind, Row, TopK},
};
use kruh_sql::plan::Order;
use tokio::time::sleep;

use super::{by, creation};
use crate::{client::query, world::World};

/// Besides the workload's keys. Their few values keep coming back, as its values never do.
const OWN_KEYS: u64 = 4;

pub struct Auditor<'a> {
    world: &'a World,
    /// The rows that an index had to give, and did.
    pub rows_checked: Cell<usize>,
}

impl<'a> Auditor<'a> {
    pub fn new(world: &'a World) -> Self {
        Self { world, rows_checked: Cell::new(0) }
    }

    pub async fn during(&self, meanwhile: impl Future<Output = ()>) {
        let (world, is_over) = (self.world, Cell::new(false));
        let host = || world.chosen(world.random(0..u64::MAX));
        let writer = async || {
            while !is_over.get() {
                sleep(world.millis(1..120)).await;
                let value = world.pick(&[None, Some("1"), Some("2"), Some("3")]);
                let _ = world
                    .write(host(), &format!("own{}", world.random(0..OWN_KEYS)), value, None)
                    .await;
            }
        };
        let reader = async {
            while !is_over.get() {
                sleep(world.millis(1..300)).await;
                let _ = match world.random(0..30) {
                    0 => world.drop_index("_value").await,
                    1..8 => world.index(creation("_value")).await.map(drop),
                    _ => self.audit(host()).await.map(drop),
                };
            }
        };
        let meanwhile = async {
            meanwhile.await;
            is_over.set(true);
        };
        join3(meanwhile, join_all([writer(), writer()]), reader).await;
    }

    pub async fn finish(&self) {
        self.world.create_index("_value").await;
        for host in self.world.running() {
            assert!(
                self.world.until(async || self.audit(host).await).await,
                "the index was not used"
            );
        }
    }

    /// A row with the same version before and after was not written meanwhile. Tells whether an
    /// index gave the answer.
    async fn audit(&self, host: usize) -> Result<bool, Error> {
        let (world, all) = (self.world, query(QueryKind::Range(Default::default())));
        let is_top_k = world.random(0..3) == 0;
        let top_k = TopK {
            k: 100,
            by: "_value * 2".to_owned(),
            ascending: false,
            algorithm: Algorithm::Auto,
        };
        let asked = if is_top_k { query(QueryKind::TopK(top_k)) } else { by("_value") };
        let before = world.rows(host, &all).await?;
        let page = world.page(host, &asked, None).await?;
        let is_indexed = ["index", "bpa"].contains(&&*page.explain.0.plan);
        let found = world.rest(host, &asked, page).await?;
        let after = world.rows(host, &all).await?;

        let keys: BTreeSet<_> = found.iter().map(|row| &row.place.key).collect();
        assert_eq!(keys.len(), found.len(), "a row came twice: {found:?}");
        let order = Order { values_descend: is_top_k, keys_descend: false };
        assert!(
            found
                .is_sorted_by(|row, next| order.sort_key(&row.place) < order.sort_key(&next.place)),
            "{found:?}"
        );
        let is_old = |row: &Row| {
            before.iter().any(|seen| seen.place.key == row.place.key && seen.version > row.version)
        };
        assert!(!found.iter().any(is_old), "{found:?} is older than {before:?}");
        let is_same = |row: &Row, other: &Row| {
            (&row.place.key, row.version) == (&other.place.key, other.version)
        };
        for steady in before.iter().filter(|row| after.contains(row)) {
            assert!(found.iter().any(|row| is_same(row, steady)), "{steady:?} is not in {found:?}");
            self.rows_checked.update(|rows| rows + usize::from(is_indexed));
        }
        Ok(is_indexed)
    }
}
