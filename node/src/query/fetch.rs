//! Fetches rows by their keys, from all keepers at once. The keepers apply the filter.

use std::ops::ControlFlow;

use kruh_proto::{
    Error, Key, RecordKey, limits,
    peer::{QueryRequest, Request, Response},
    query::{By, Examined, Fetch, Fetched, Sort, Stability},
};
use parking_lot::Mutex;

use super::{
    Queries, Work,
    columns::{
        Notes, {self},
    },
    merge::quota,
    runs::by_expression,
    scan::MOST_EXAMINED_BYTES,
};
use crate::{
    index::Upkeep,
    replication::{Kept, Traffic},
    seam::Failure,
    sql::{Expression, Fields},
};

impl Queries {
    /// Hands `take` what there is for each of `keys`, by its place and in order, until it breaks.
    pub(super) async fn fetch(
        &self,
        sort: &Sort,
        keys: &[Key],
        work: &mut Work,
        mut take: impl FnMut(usize, Fetched) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut next = 0;
        while next < keys.len() {
            let batch = &keys[next..keys.len().min(next + limits::KEYS_IN_REQUEST)];
            for fetched in
                self.fetch_some(sort, batch, work).await?.into_iter().map_while(|fetched| fetched)
            {
                if take(next, fetched).is_break() {
                    return Ok(());
                }
                next += 1;
            }
        }
        Ok(())
    }

    async fn fetch_some(
        &self,
        sort: &Sort,
        keys: &[Key],
        work: &mut Work,
    ) -> Result<Vec<Option<Fetched>>, Error> {
        let positions: Vec<_> =
            keys.iter().map(|key| RecordKey::new(&sort.table, key).position()).collect();
        let (seen, mut traffic) = (&Mutex::new(Examined::default()), Traffic::default());
        let ask = |keeper, places: &[usize]| {
            let request = Request::Query(QueryRequest::Fetch(Box::new(Fetch {
                table: sort.table.clone(),
                keys: places.iter().map(|&place| keys[place].clone()).collect(),
                by: sort.by.clone(),
                filter: sort.filter.clone(),
                bytes: quota(u64::MAX, places.len() as f64 / keys.len() as f64).bytes,
            })));
            async move {
                match self.overlay.call(&keeper, &request).await? {
                    Response::Fetched { rows, examined } => {
                        columns::combine(&mut seen.lock(), examined);
                        Ok(rows)
                    }
                    _ => Err(Failure::misfit()),
                }
            }
        };
        let rows =
            self.replication.gateway.scatter(&positions, work.deadline, &mut traffic, ask).await?;
        let examined = std::mem::take(&mut *seen.lock());
        traffic.rows = examined.rows;
        columns::combine(&mut work.fetched, examined);
        work.spent([traffic]);
        Ok(rows)
    }

    pub(super) async fn fetch_own(&self, mut fetch: Box<Fetch>) -> Result<Response, Failure> {
        fetch.keys.truncate(limits::KEYS_IN_REQUEST);
        let keys: Vec<_> = fetch.keys.iter().map(|key| RecordKey::new(&fetch.table, key)).collect();
        let mut kept = self.replication.kept(&keys);
        // Before any await, so that it is of the same moment as the rows.
        let upkeep: Vec<_> = kept
            .shards
            .iter()
            .map(|(keeper, _)| self.indexes.upkeep(keeper))
            .collect::<Result<_, _>>()?;
        kept.confirm().await;
        self.env.blocking(move || read(&fetch, &keys, &kept, &upkeep)).await
    }
}

fn read(
    fetch: &Fetch,
    keys: &[RecordKey],
    kept: &Kept,
    upkeep: &[Upkeep],
) -> Result<Response, Failure> {
    let (By::Column(text) | By::Expression(text)) = &fetch.by;
    let by = by_expression(&fetch.by)?;
    let filter = fetch.filter.as_deref().map(Expression::parse).transpose()?;
    let mut names = by.columns();
    let field = by.as_column().filter(|_| !names.is_empty());
    names.extend(filter.iter().flat_map(Expression::columns).chain([text.clone()]));
    let (mut notes, mut rows, mut bytes, mut examined_bytes) =
        (Notes::new(names), Vec::new(), 0, 0);
    for ((key, record_key), place) in fetch.keys.iter().zip(keys).zip(&kept.places) {
        if bytes >= (fetch.bytes as usize).clamp(1, limits::BATCH_BYTES)
            || examined_bytes >= MOST_EXAMINED_BYTES
        {
            break;
        }
        let Some(place) = *place else {
            rows.push(None);
            continue;
        };
        let ((keeper, latest), upkeep) = (&kept.shards[place], &upkeep[place]);
        let shard = keeper.shard().id.prefix;
        let mut fetched = Fetched {
            shard,
            issued: latest.last_version,
            ticket: upkeep.ticket,
            stability: Stability::Stable,
            found: None,
            value: None,
            expires_ms: None,
        };
        if let Some(record) = latest.record(record_key)?
            && let Some(value) = record.content.value()
        {
            let row = Fields::new(key.bytes(), value);
            notes.take(&row);
            let (sorted_by, holds) =
                (by.evaluate(&row), filter.as_ref().is_none_or(|filter| filter.holds(&row)));
            let has_spellings = field.is_some_and(|field| {
                row.names().filter(|name| name.eq_ignore_ascii_case(field)).count() > 1
            });
            if has_spellings || upkeep.moving.contains(key) {
                fetched.stability = Stability::Movable;
            } else if !upkeep.has_settled_doubts && record.rank.accepted != keeper.epoch() {
                fetched.stability = Stability::InDoubt;
            }
            examined_bytes += value.len() + row.work()?;
            bytes += sorted_by.size() + if holds { value.len() } else { 0 };
            (fetched.found, fetched.value) =
                (Some((record.rank, sorted_by)), holds.then(|| value.clone()));
            fetched.expires_ms = record.expires_ms;
        }
        rows.push(Some(fetched));
    }
    Ok(Response::Fetched { rows, examined: notes.examined })
}
