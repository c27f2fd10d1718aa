//! What every index path does: it walks tries, and fetches rows from their keepers.

use std::{ops::ControlFlow, time::Duration};

use kruh_messages::{
    engine::{FetchRows, Fetched},
    index::IndexId,
};
use kruh_proto::{Error, Key, Place, RecordKey, limits};
use kruh_sql::{
    order::Span,
    plan::{Order, PhysicalPlan, PlanSpec, Source},
};
use parking_lot::Mutex;

use crate::{
    engine::{
        Services,
        coordinator::Report,
        planning::{Observed, estimate_rows},
        view::{View, share_of_batch},
    },
    index::{Trie, Walk},
    router::Traffic,
};

/// Reads the table of one step of an attempt, and counts the work for it.
pub(crate) struct IndexReader<'a> {
    pub services: &'a Services,
    pub view: &'a View,
    pub spec: &'a PlanSpec,
    pub physical: &'a PhysicalPlan,
    pub step: usize,
    pub deadline: Duration,
    pub report: &'a mut Report,
    pub observed: &'a mut Observed,
    pub table_rows: Option<u64>,
}

impl<'a> IndexReader<'a> {
    pub fn source(&self) -> &'a Source {
        self.physical.source(self.step)
    }

    /// The order of the rows that are gathered, and how many of the first ones are wanted.
    pub fn leading(&self) -> (Order, Option<u64>) {
        self.physical
            .leading()
            .map_or((Order::default(), None), |leading| (leading.order, leading.rows))
    }

    /// The place behind which the answer starts.
    pub fn after(&self) -> Option<&'a Place> {
        match self.spec {
            PlanSpec::Records(query) => query.after.as_ref(),
            _ => None,
        }
    }

    /// An estimate of the table's size.
    pub async fn table_rows(&mut self) -> Result<u64, Error> {
        if let Some(rows) = self.table_rows {
            return Ok(rows);
        }
        let table = self.source().table.clone();
        let own = self.services.replicas.own_snapshot();
        let rows = self.services.env.blocking(move || estimate_rows(&table, &own)).await?;
        self.table_rows = Some(rows);
        Ok(rows)
    }

    pub fn walk(&self, index: IndexId, spans: Vec<Span>, is_backward: bool) -> Walk<'a> {
        Walk::new(Trie::new(self.view, index, self.deadline), spans, is_backward)
    }

    /// Hands `take` what there is for each of `keys`, by its place and in order, until it breaks.
    pub async fn fetch(
        &mut self,
        keys: &[Key],
        mut take: impl FnMut(usize, Fetched) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut next = 0;
        while next < keys.len() {
            let batch = &keys[next..keys.len().min(next + limits::KEYS_IN_REQUEST)];
            for fetched in self.fetch_some(batch).await?.into_iter().map_while(|fetched| fetched) {
                if take(next, fetched).is_break() {
                    return Ok(());
                }
                next += 1;
            }
        }
        Ok(())
    }

    async fn fetch_some(&mut self, keys: &[Key]) -> Result<Vec<Option<Fetched>>, Error> {
        let table = &self.source().table;
        let positions: Vec<_> = keys.iter().map(|key| RecordKey::position_in(table, key)).collect();
        let services = self.services;
        let spec = self.spec;
        let step = self.step as u8;
        let examined = &Mutex::new(Vec::new());
        let ask = |keeper, pin, places: &[usize]| {
            let bytes = share_of_batch(places.len(), keys.len());
            let keys = places.iter().map(|&place| keys[place].clone()).collect();
            async move {
                let fetch =
                    FetchRows { pin, table: table.clone(), plan: spec.clone(), step, keys, bytes };
                let reply = services.peers.call(&keeper, fetch).await?;
                examined.lock().push(reply.examined);
                Ok(reply.rows)
            }
        };
        let mut traffic = Traffic::default();
        let rows = self.view.scatter(&positions, self.deadline, &mut traffic, ask).await?;
        for examined in examined.lock().drain(..) {
            traffic.rows = traffic.rows.saturating_add(examined.rows);
            self.observed.add(self.physical.steps[self.step].table, examined);
        }
        self.report.spent([traffic]);
        Ok(rows)
    }
}
